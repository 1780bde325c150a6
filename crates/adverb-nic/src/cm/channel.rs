//! An event channel, through which the program calls the manager.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use adverb_verbs::cm::{
    self, Address, Event, EventKind, Id, MembershipId, Parameters, PortSpace, ReadLimits,
    RejectReason, Route, Setting,
};
use adverb_verbs::provider::EventSource;
use adverb_verbs::{Error, QpAttributes, QpMask, QpNumber, QpState, QpType, Result, Token, ensure};

use super::connection::{Connection, Step};
use super::endpoint::Endpoint;
use super::events::Queue;
use super::manager::Notice;
use super::shared::{SharedManager, State};
use crate::device::Device;
use crate::runtime::OpenDevice;
use crate::{Config, Link};

pub fn create_channel(config: &Config) -> Result<Arc<dyn cm::Channel>> {
    let device = OpenDevice::open(config)?;
    Ok(Arc::new(Channel {
        shared: SharedManager::of(&device)?,
        queue: Arc::new(Queue::new()?),
        device,
    }))
}

struct Channel {
    shared: Arc<SharedManager>,
    queue: Arc<Queue>,
    device: OpenDevice,
}

impl Channel {
    fn with<T>(&self, action: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        // A forked child may have inherited the lock while it was held.
        self.device.get().and_then(|_| self.shared.with(action))
    }

    fn on<T>(&self, id: Id, action: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        self.with(|state| state.events.check(id, self.as_fd()).and_then(|()| action(state)))
    }

    /// The identifier's device if that is iWARP, where a connection needs a QP of this process.
    fn iwarp_device(&self, id: Id) -> Result<Option<Arc<Device>>> {
        let own = self.device.get()?;
        self.on(id, |state| {
            let Endpoint { nic_port, kind, .. } = *state.manager.endpoint(id)?;
            let iwarp = nic_port.filter(|port| port.link == Link::Iwarp && !kind.is_datagram());
            // A Rust program may open several models under one index.
            Ok(iwarp.map(|port| match port.id.device() == own.config.index {
                true => own.clone(),
                false => state.manager.network.device_of(port.id).clone(),
            }))
        })
    }

    /// An iWARP device moves a QP to RTS itself, from whatever state the program left it in.
    /// A server's `limits` override the manager's, which gets them only in `accept`.
    fn start_qp(&self, id: Id, qp: QpNumber, limits: Option<ReadLimits>) -> Result<()> {
        let Some(device) = self.iwarp_device(id)? else { return Ok(()) };
        loop {
            let (owner, index, state) = device.find_qp(qp).ok_or_else(|| missing(qp))?;
            let next = match state {
                QpState::Reset => QpState::Init,
                QpState::Init => QpState::Rtr,
                QpState::Rtr => QpState::Rts,
                _ => return Ok(()),
            };
            let (mut attributes, mask) =
                self.on(id, |state| state.manager.qp_attributes(id, next))?;
            if let Some(limits) = limits {
                attributes.responder_resources = limits.responder_resources;
                attributes.initiator_depth = limits.initiator_depth;
            }
            device.modify_qp(owner, index, &attributes, mask)?;
        }
    }

    fn act(&self, id: Id, action: impl FnOnce(&mut Connection) -> Result<Step>) -> Result<()> {
        self.on(id, |state| state.manager.act(id, action))
    }
}

impl cm::Channel for Channel {
    fn create_id(&self, token: Token, space: PortSpace, kind: QpType) -> Result<Id> {
        self.with(|state| {
            let id = state.manager.create(space, kind)?;
            state.events.add(id, &self.queue, Some(token));
            Ok(id)
        })
    }

    fn destroy_id(&self, id: Id) -> Result<u32> {
        self.on(id, |state| destroy(state, id))
    }

    fn adopt(&self, id: Id, from: &dyn cm::Channel) -> Result<u32> {
        self.with(|state| {
            state.events.check(id, from.as_fd())?;
            state.events.migrate(id, &self.queue)
        })
    }

    fn set(&self, id: Id, setting: Setting) -> Result<()> {
        self.on(id, |state| state.manager.endpoint(id)?.set(setting))
    }

    fn bind(&self, id: Id, address: Address) -> Result<()> {
        self.on(id, |state| state.manager.bind(id, address))
    }

    /// Linux drops a REQ beyond the backlog, and the client retransmits it. Here it just waits.
    fn listen(&self, id: Id, _backlog: u32) -> Result<()> {
        self.on(id, |state| state.manager.listen(id))
    }

    fn resolve_address(
        &self,
        id: Id,
        source: Option<Address>,
        destination: Address,
        timeout: Duration,
    ) -> Result<()> {
        self.on(id, |state| state.manager.resolve_address(id, source, destination, timeout))
    }

    fn resolve_route(&self, id: Id, _timeout: Duration) -> Result<()> {
        self.on(id, |state| state.manager.resolve_route(id))
    }

    fn route(&self, id: Id) -> Result<Route> {
        self.on(id, |state| state.manager.route(id))
    }

    fn qp_attributes(&self, id: Id, to: QpState) -> Result<(QpAttributes, QpMask)> {
        let (attributes, mask) = self.on(id, |state| state.manager.qp_attributes(id, to))?;
        // As in Linux's `iwcm_init_qp_rts_attr`, since the device takes that step.
        let is_the_devices = to == QpState::Rts && self.iwarp_device(id)?.is_some();
        Ok((attributes, if is_the_devices { QpMask::empty() } else { mask }))
    }

    fn connect(&self, id: Id, parameters: &Parameters) -> Result<()> {
        if let Some(device) = self.iwarp_device(id)? {
            device.find_qp(parameters.qp).ok_or_else(|| missing(parameters.qp))?;
        }
        self.on(id, |state| state.manager.connect(id, parameters))
    }

    fn accept(&self, id: Id, token: Token, parameters: &Parameters) -> Result<()> {
        self.start_qp(id, parameters.qp, Some(parameters.into()))?;
        self.on(id, |state| {
            state.manager.act(id, |connection| connection.accept(parameters))?;
            state.events.set_token(id, token)
        })
    }

    fn establish(&self, id: Id) -> Result<()> {
        let qp = self.on(id, |state| Ok(state.manager.connection(id)?.qp()))?;
        self.start_qp(id, qp, None)?;
        self.act(id, Connection::establish)
    }

    fn reject(&self, id: Id, reason: RejectReason, private_data: &[u8]) -> Result<()> {
        self.act(id, |connection| connection.reject(reason, private_data))
    }

    fn notify_established(&self, id: Id) -> Result<()> {
        self.act(id, Connection::notify_established)
    }

    fn disconnect(&self, id: Id) -> Result<()> {
        self.act(id, |connection| Ok(connection.disconnect()))
    }

    fn join(&self, id: Id, token: Token, group: Address, _send_only: bool) -> Result<MembershipId> {
        self.on(id, |state| {
            let destination = Some(state.manager.group(id, group)?);
            state.events.join(Event { destination, ..Event::new(EventKind::Joined, id, token) })
        })
    }

    fn leave(&self, membership: MembershipId) -> Result<u32> {
        self.with(|state| state.events.leave(membership))
    }

    fn post(&self, event: Event) -> Result<()> {
        ensure!(event.kind.is_local(), "a program cannot post {}", event.kind);
        self.on(event.id, |state| {
            state.events.push(Notice { to: event.id, event });
            Ok(())
        })
    }
}

impl EventSource<Event> for Channel {
    fn try_next(&self) -> Result<Option<Event>> {
        self.with(|state| state.events.take(&self.queue))
    }

    fn wait(&self) -> io::Result<()> {
        self.queue.wait()
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // This fails only in a forked child, where the identifiers are still the parent's.
        let _ = self.with(|state| {
            let ids = state.events.ids_on(self.as_fd());
            ids.into_iter().try_for_each(|id| destroy(state, id).map(drop))
        });
    }
}

fn missing(qp: QpNumber) -> Error {
    Error::invalid(format!("qp_num is {qp}, but this process has no such QP on the id's device"))
}

fn destroy(state: &mut State, id: Id) -> Result<u32> {
    let (handed_out, unseen) = state.events.remove(id)?;
    unseen.into_iter().chain([id]).for_each(|id| state.manager.destroy(id));
    state.manager.network.links.note_disuse();
    Ok(handed_out)
}
