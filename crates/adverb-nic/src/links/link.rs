//! The socket between this process and one other.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use adverb_sys::fork::PrivateFd;
use adverb_sys::kernel_copy::MemoryFile;
use rustix::event::epoll::EventFlags;
use serde::{Deserialize, Serialize};

use super::Alarm;
use crate::fabric::NodeId;
use crate::fabric::socket::{self, Received};
use crate::poller::{Wakeup, wake};

/// It changes whenever the messages, the rings or the exported tables do.
const VERSION: u8 = 10;

/// The wait before trying again to pass descriptors, in nanoseconds.
const RETRY: u64 = 2_000_000;

/// A file that goes with a message.
pub type Enclosure = Arc<dyn AsFd + Send + Sync>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Message {
    /// The first on a socket, from the end that connected it.
    Hello { from: NodeId, to: NodeId },
    /// The sender's earlier messages are on a socket of its own, which it has now given up.
    Switched,
    /// The sender has no more use for the link. It closes once both ends have said so.
    Release,
    /// The answer to a release, from an end that has a use for the link.
    Keep,
    /// It only wakes the service thread, for a process that does not have its eventfd.
    Wake,
    /// For the connection manager.
    Cm(Vec<u8>),
    /// From the transport in one slot to that in another.
    Transport { from: u8, to: u8, bytes: Vec<u8> },
}

pub struct ProcessLink {
    pub node: NodeId,
    /// The other process's id, unless that is of another namespace.
    pub pid: Option<u32>,
    /// The other's effective user, as it was when that connected or began to listen.
    pub user: u32,
    /// What wakes the other's service thread, if it is trusted and has sent that.
    pub eventfd: OnceLock<PrivateFd>,
    /// The other's `/proc/PID/mem`, while any transport here has that.
    memory: Mutex<Weak<MemoryFile>>,
    /// A bit for each slot whose transport has a ring on it.
    slots: AtomicU64,
    /// Whether anyone has asked for it since the search for unused links began.
    pub(super) wanted: AtomicBool,
    alarm: Arc<Alarm>,
    state: Mutex<State>,
}

pub(super) struct State {
    pub phase: Phase,
    /// It has none once it is closed.
    socket: Option<PrivateFd>,
    /// A second socket, which holds messages that come before those on the first.
    earlier: Option<PrivateFd>,
    /// Only the service thread sends these, so it knows when they have all gone.
    backlog: VecDeque<(Message, Vec<Enclosure>)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Open,
    /// This end has sent a release, and sends nothing more until that is answered.
    Releasing,
    /// The other end has sent one, and awaits the answer.
    Asked,
    Closed,
}

/// Why a message must wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Blocked {
    /// The socket is full.
    Room,
    /// This user has as many descriptors in flight as its `ulimit -n`.
    Descriptors,
}

impl Message {
    fn encode(&self) -> Vec<u8> {
        postcard::to_allocvec(&(VERSION, self)).expect("all of it has a known length")
    }

    /// Returns `None` for what another version sent.
    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes.strip_prefix(&[VERSION])?).ok()
    }
}

impl ProcessLink {
    /// A link over a socket that the poller is watching.
    pub(super) fn new(node: NodeId, socket: PrivateFd, alarm: Arc<Alarm>) -> Self {
        let (pid, user) = (socket::peer_pid(&socket), socket::peer_user(&socket));
        let (eventfd, memory, slots, earlier, backlog) = Default::default();
        let state = State { phase: Phase::Open, socket: Some(socket), earlier, backlog }.into();
        Self { node, pid, user, eventfd, memory, slots, wanted: true.into(), alarm, state }
    }

    /// Sends it now if it can, and otherwise later. It never blocks.
    pub fn send(&self, message: Message, enclosures: Vec<Enclosure>) {
        let mut state = self.state();
        if !state.is_ready() || self.write(&state, &message, &enclosures).is_err() {
            state.backlog.push_back((message, enclosures));
        }
    }

    /// Wakes the other's service thread.
    #[cold]
    pub fn wake(&self) {
        if let Some(eventfd) = self.eventfd.get() {
            wake(eventfd);
        } else if let Some(socket) = &self.state().socket {
            // A socket that is full has woken it already.
            let _ = socket::send(socket, &Message::Wake.encode(), &[]);
        }
    }

    /// Takes the other's `/proc/PID/mem`. One copy serves every transport here.
    pub fn share_memory(&self, file: PrivateFd) -> Arc<MemoryFile> {
        let mut shared = self.memory.lock().unwrap_or_else(PoisonError::into_inner);
        let memory = shared.upgrade().unwrap_or_else(|| Arc::new(MemoryFile(file)));
        *shared = Arc::downgrade(&memory);
        memory
    }

    /// Whether all that was sent has reached the kernel, and so arrives even if this process exits.
    /// If not, an [event](super::Event::Ready) says when it has.
    pub fn is_ready(&self) -> bool {
        self.state().is_ready()
    }

    /// Whether the other end is gone, though it may have left something to read.
    pub fn has_hung_up(&self) -> bool {
        self.state().socket.as_ref().is_none_or(socket::has_hung_up)
    }

    /// Records that the transport in `slot` must hear of what happens to it.
    pub fn subscribe(&self, slot: u8) {
        self.slots.fetch_or(1 << slot, Ordering::SeqCst);
    }

    /// The slots of those transports, as bits.
    pub fn subscribers(&self) -> u64 {
        self.slots.load(Ordering::SeqCst)
    }

    /// Sends its backlog. Returns whether that has made it ready.
    pub(super) fn flush(&self) -> Result<bool, Blocked> {
        let mut state = self.state();
        if state.backlog.is_empty() || matches!(state.phase, Phase::Releasing | Phase::Closed) {
            return Ok(false);
        }
        while let Some((message, enclosures)) = state.backlog.front() {
            self.write(&state, message, enclosures)?;
            state.backlog.pop_front();
        }
        self.watch(&state, EventFlags::IN);
        Ok(true)
    }

    /// Offers to close it, or agrees to, unless it has something to send. Returns whether both ends
    /// have now released it.
    pub(super) fn release(&self) -> bool {
        let mut state = self.state();
        let is_sent = state.is_ready() && self.write(&state, &Message::Release, &[]).is_ok();
        is_sent && std::mem::replace(&mut state.phase, Phase::Releasing) == Phase::Asked
    }

    /// Refuses the other end's release, if one awaits an answer.
    pub(super) fn keep(&self) {
        if self.change_phase(Phase::Asked, Phase::Open) {
            self.send(Message::Keep, Vec::new());
        }
    }

    /// Returns whether it was in the phase `from`.
    pub(super) fn change_phase(&self, from: Phase, to: Phase) -> bool {
        let phase = &mut self.state().phase;
        let changes = *phase == from;
        if changes {
            *phase = to;
        }
        changes
    }

    /// Gives up its socket for one that the other end connected at the same time.
    pub(super) fn switch_to(&self, socket: PrivateFd) {
        let mut state = self.state();
        state.socket = Some(socket);
        if self.write(&state, &Message::Switched, &[]).is_err() {
            state.backlog.push_front((Message::Switched, Vec::new()));
        }
    }

    /// Takes a socket that the other end connected at the same time, and will give up.
    pub(super) fn add_earlier(&self, socket: PrivateFd) {
        self.state().earlier = Some(socket);
    }

    pub(super) fn receive(&self) -> Received {
        let mut state = self.state();
        match state.earlier.as_ref().map(socket::receive) {
            Some(message @ Received::Message(..)) => return message,
            Some(Received::End) => state.earlier = None,
            Some(Received::Nothing) | None => {}
        }
        state.socket.as_ref().map_or(Received::Nothing, socket::receive)
    }

    /// Returns the messages that it had not sent.
    pub(super) fn close(&self) -> Vec<Message> {
        let mut state = self.state();
        (state.phase, state.socket, state.earlier) = (Phase::Closed, None, None);
        state.backlog.drain(..).map(|(message, _)| message).collect()
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// If it is blocked, this sees that the service thread tries again. A message to a process that
    /// has gone counts as sent.
    fn write(&self, state: &State, message: &Message, files: &[Enclosure]) -> Result<(), Blocked> {
        let Some(socket) = &state.socket else { return Ok(()) };
        let files = Vec::from_iter(files.iter().map(|file| file.as_fd()));
        match socket::send(socket, &message.encode(), &files) {
            Ok(true) => {}
            Ok(false) => {
                // Only now is it worth waking the thread each time that the other end reads.
                self.watch(state, EventFlags::IN | EventFlags::OUT);
                return Err(Blocked::Room);
            }
            Err(error) if error.raw_os_error() == Some(libc::ETOOMANYREFS) => {
                self.alarm.retry.set(&self.alarm.poller, RETRY);
                return Err(Blocked::Descriptors);
            }
            Err(_) if socket::has_hung_up(socket) => {}
            Err(error) => {
                log::warn!("the link to another process is lost: sending: {error}");
                socket::hang_up(socket);
            }
        }
        Ok(())
    }

    fn watch(&self, state: &State, interest: EventFlags) {
        if let Some(socket) = &state.socket {
            self.alarm.poller.change(socket, Wakeup::Link(self.node), interest);
        }
    }
}

impl State {
    fn is_ready(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Asked) && self.backlog.is_empty()
    }
}
