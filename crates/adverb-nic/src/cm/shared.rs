//! The one manager that a process's channels share: its lock, and the thread for its timers.

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::Instant;

use adverb_sys::worker::{Paused, Worker, checkpoint};
use adverb_verbs::{QpNumber, Result};

use super::events::Events;
use super::manager::Manager;
use super::message::Message;
use super::network::Input;
use super::transport::{Peer, Transport};
use crate::fabric::NodeId;
use crate::net::Notice;
use crate::port::{DevicePort, PortId};
use crate::runtime::{OpenDevice, Recipient};

pub struct SharedManager {
    this: Weak<Self>,
    state: Mutex<State>,
}

pub struct State {
    pub manager: Manager<Transport>,
    pub events: Events,
    /// The timer thread, if there are deadlines, and when it next wakes.
    timer: Option<(Worker, Instant)>,
}

impl SharedManager {
    /// This process's, which from now on serves that device too.
    pub fn of(open: &OpenDevice) -> Result<Arc<Self>> {
        let device = open.get()?;
        let shared = open.recipient(|| {
            let manager = Manager::new(Transport::new(device.links.clone()));
            let state = Mutex::new(State { manager, events: Events::default(), timer: None });
            Arc::new_cyclic(|this| Self { this: this.clone(), state })
        });
        for nic_port in DevicePort::all(&device.config)? {
            let manager = &mut shared.state().manager;
            manager.network.add(device, nic_port);
            manager.resolver.add(nic_port);
        }
        Ok(shared)
    }

    /// Runs `action`, then queues the events and sends the MADs that it led to.
    pub fn with<T>(&self, action: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state();
        let result = action(&mut state);
        while let Some((peer, input)) = state.manager.network.inputs.pop_front() {
            state.manager.receive(peer, input);
        }
        while let Some(notice) = state.manager.next_notice() {
            state.events.push(notice);
        }
        state.manager.network.send_mads();
        match (state.deadline(), &state.timer) {
            (Some(deadline), Some((thread, wakes))) if deadline < *wakes => thread.unpark(),
            (Some(deadline), None) => {
                let this = self.this.clone();
                // If no thread can be started, the next call or message tries again.
                let spawned = Worker::start("adverb-cm", || {}, move || run_timers(&this)).ok();
                state.timer = spawned.map(|spawned| (spawned, deadline));
            }
            _ => {}
        }
        result
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn deadline(&self) -> Option<Instant> {
        self.manager.network.deadline().into_iter().chain(self.manager.deadline()).min()
    }
}

/// The timer thread, which ends when no deadline is left.
fn run_timers(shared: &Weak<SharedManager>) -> ControlFlow<Paused> {
    let tick = |state: &mut State| {
        state.manager.expire();
        state.manager.network.expire();
        state.timer = state.timer.take().map(|(worker, _)| worker).zip(state.deadline());
        state.deadline()
    };
    while let Some(deadline) = shared.upgrade().and_then(|shared| shared.with(tick)) {
        checkpoint()?;
        thread::park_timeout(deadline.saturating_duration_since(Instant::now()));
    }
    ControlFlow::Continue(())
}

impl Recipient for SharedManager {
    fn receive(&self, from: NodeId, bytes: &[u8]) {
        match Message::decode(bytes) {
            Some(message) => self
                .with(|state| state.manager.receive(Peer::Process(from), Input::Message(message))),
            None => log::warn!("a process on the fabric sent a malformed connection message"),
        }
    }

    fn qp_stopped(&self, qps: [QpNumber; 2]) {
        self.with(|state| state.manager.disconnect_qp(qps));
    }

    fn departed(&self, node: NodeId) {
        self.with(|state| state.manager.receive(Peer::Process(node), Input::Departed));
    }

    fn device_failed(&self, index: u8) {
        self.with(|state| state.manager.remove_device(index));
    }

    fn peers(&self) -> Vec<NodeId> {
        let is_process = |peer| if let Peer::Process(node) = peer { Some(node) } else { None };
        self.state().manager.peers().filter_map(is_process).collect()
    }

    fn receive_remote(&self, port: PortId, notice: Notice) {
        self.with(|state| state.manager.network.receive(port, notice));
    }
}
