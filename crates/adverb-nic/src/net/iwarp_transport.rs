//! iWARP on TCP: listening and connecting, the MPA exchange, and moving bytes between the sockets and
//! the protocol.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::mem::{self, MaybeUninit};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use adverb_sys::clock::clock;
use adverb_sys::fork::PrivateFd;
use adverb_verbs::cm::ReadLimits;
use adverb_verbs::{Error, EventKind, Failure, QpNumber, QpState, Result, Status};
use adverb_wire::Malformed;
use adverb_wire::iwarp::{MpaFrame, ReadyToReceive};
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::exit::DelayedAck;
use super::iwarp::{Connection, QpContext};
use super::stream::{Stage, Stream, StreamId};
use super::{Context, Look, Notice};
use crate::fabric::Fabric;
use crate::interface::Interface;
use crate::limits::IWARP_RECEIVE_WAIT;
use crate::objects::qp::QpIndex;
use crate::port::PortId;
use crate::sys::tcp::Tcp;

/// How long a client may take to send its MPA request, or a peer to close. In nanoseconds, like the
/// next two.
const PATIENCE: u64 = 10_000_000_000;
/// How long either end waits for a silent peer: see [`Connection::break_silence`]. siw overlooks the
/// FPDUs that come just after an MPA reply, until more do.
const SILENCE: u64 = 1_000_000_000;
/// How often a send that waits for a receive looks for one.
const STALL_CHECK: u64 = 1_000_000;
/// The most batches that one stream sends at a time.
const BURST: usize = 8;
/// Reports of ACKs take room in the receive buffer, so a program that only posts clears them too.
const MOST_ACK_REPORTS: u8 = 32;

pub struct IwarpTransport {
    fabric: Arc<Fabric>,
    port: PortId,
    interface: &'static Interface,
    /// It holds every socket here, and so is ready when any of them is.
    epoll: PrivateFd,
    streams: HashMap<StreamId, Stream>,
    by_qp: HashMap<QpIndex, StreamId>,
    listeners: HashMap<StreamId, (SocketAddr, Tcp)>,
    last_id: u64,
    /// When each stream that awaits an MPA request or a close gives up, soonest first.
    deadlines: VecDeque<(u64, StreamId, Stage)>,
    /// When each connection that has just opened has had its [`SILENCE`], soonest first.
    silences: VecDeque<(u64, StreamId)>,
    /// Those whose next FPDU waits for a receive.
    stalled: Vec<StreamId>,
    /// Those that have read bytes whose ACK the kernel may be delaying.
    unacknowledged: Vec<StreamId>,
    /// Held while there are any of those.
    delayed_ack: Option<DelayedAck>,
}

/// What the connection manager is told of a stream.
pub enum StreamEvent {
    /// A client's MPA request, after its address and the server's.
    Requested([SocketAddr; 2], MpaFrame),
    Answered(MpaFrame),
    /// With the error that ended it, if one did.
    Ended(Option<io::Error>),
}

impl IwarpTransport {
    pub(super) fn new(
        fabric: Arc<Fabric>,
        port: PortId,
        interface: &'static Interface,
    ) -> Result<Self> {
        let epoll = PrivateFd::open(|| epoll::create(CreateFlags::CLOEXEC));
        Ok(Self {
            fabric,
            port,
            interface,
            epoll: epoll.map_err(|error| Error::system("watching the network", error))?,
            streams: HashMap::new(),
            by_qp: HashMap::new(),
            listeners: HashMap::new(),
            last_id: 0,
            deadlines: VecDeque::new(),
            silences: VecDeque::new(),
            stalled: Vec::new(),
            unacknowledged: Vec::new(),
            delayed_ack: None,
        })
    }

    pub fn listen(&mut self, address: SocketAddr, ipv6_only: bool) -> Result<()> {
        let listening = Tcp::listen(address, self.interface.index, ipv6_only).and_then(|socket| {
            // If there is no file descriptor to accept with, the next client tries again for both.
            Ok((self.watch(&socket, EventFlags::IN | EventFlags::ET)?, socket))
        });
        let (id, socket) = listening
            .map_err(|error| Error::system(format_args!("listening on TCP {address}"), error))?;
        self.listeners.insert(id, (address, socket));
        Ok(())
    }

    pub fn stop_listening(&mut self, address: SocketAddr) {
        self.listeners.retain(|_, (own, _)| *own != address);
    }

    /// Starts a client's connection.
    pub fn connect(&mut self, from: SocketAddr, to: SocketAddr) -> Result<StreamId> {
        let connected = Tcp::connect(from, to, self.interface.index)
            .and_then(|socket| self.add(socket, Stage::AwaitingReply));
        connected.map_err(|error| Error::system(format_args!("connecting to {to}"), error))
    }

    /// Sends this end's MPA request or reply.
    ///
    /// A client asks for peer-to-peer mode (RFC 6581), without which Intel's NICs refuse it. Neither
    /// end asks for CRCs, as siw does not, and a reply follows its request in that.
    pub fn send_mpa_frame(&mut self, cx: &mut Context<'_>, id: StreamId, mut frame: MpaFrame) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        let MpaFrame { limits, crc, rtr: ReadyToReceive { write, read }, .. } = stream.peer_frame;
        frame.rtr = ReadyToReceive { write: true, read: false };
        if frame.reply {
            // RFC 6581, section 9.1: its ORD is at most the client's IRD.
            frame.limits = limits.zip(frame.limits).map(|(theirs, own)| ReadLimits {
                initiator_depth: own.initiator_depth.min(theirs.responder_resources),
                ..own
            });
            (frame.crc, frame.rtr) = (crc, ReadyToReceive { write, read: read && !write });
        }
        stream.output.push(&frame.encode());
        self.send(cx, id);
    }

    /// Gives a stream whose MPA exchange is over to a QP of this process.
    pub fn open(&mut self, cx: &mut Context<'_>, id: StreamId, number: QpNumber) {
        let found = cx.qps.index_of(number).map(|index| cx.qps.qp(index));
        let Some(qp) = found.filter(|qp| !qp.is_remote && qp.state().receives()) else {
            log::warn!(
                "an iWARP connection was closed: this process has no QP {number} that is ready for it"
            );
            return self.close(cx, id);
        };
        let index = qp.parts.index;
        let Some(stream) = self.streams.get_mut(&id).filter(|it| it.stage == Stage::Deciding)
        else {
            // The connection manager has been told that it ended.
            qp.enter_error(cx.objects);
            return cx.effects.halted.push(index);
        };
        let MpaFrame { reply: is_client, crc, limits, .. } = stream.peer_frame;
        let (depth, most) =
            (&mut qp.attributes.initiator_depth, limits.map(|it| it.responder_resources));
        (*depth, stream.output.has_crc) = (most.unwrap_or(u8::MAX).min(*depth), crc);
        let connection = Connection::new(self.interface.frame_payload(), !is_client);
        (stream.stage, stream.open, qp.is_remote) = (Stage::Open, Some((index, connection)), true);
        self.by_qp.insert(index, id);
        self.run(cx, id, |connection, cx, _| connection.send_rtr(cx));
        self.silences.push_back((clock() + SILENCE, id));
        self.set_alarm(cx);
        self.read(cx, id);
        self.send(cx, id);
        self.send_acks(cx);
    }

    /// Ends this side of a stream. Its QP is flushed, as on any iWARP device.
    pub fn close(&mut self, cx: &mut Context<'_>, id: StreamId) {
        let Some(stream) = self.streams.get_mut(&id).filter(|it| it.stage != Stage::Closing) else {
            return;
        };
        (stream.stage, stream.stalled_since, stream.filled) = (Stage::Closing, None, 0);
        if let Some((index, connection)) = stream.open.take() {
            // A siw that has overlooked every FPDU fails in the kernel when the stream then ends.
            let (qp, objects, out) = (cx.qps.qp(index), &mut *cx.objects, &mut stream.output);
            if qp.failure.is_none() {
                connection.send_rtr(&mut QpContext { qp, objects, out });
            }
            self.flush_qp(cx, index, None);
        }
        self.deadlines.push_back((clock() + PATIENCE, id, Stage::Closing));
        self.set_alarm(cx);
        self.send(cx, id);
    }

    /// Ends every stream if the port is down, since the kernel would go on carrying them.
    pub fn heed_port_state(&mut self, cx: &mut Context<'_>) {
        if let Err(down) = self.fabric.check_is_up(self.port) {
            for id in Vec::from_iter(self.streams.keys().copied()) {
                self.end(cx, id, io::Error::other(down.clone()));
            }
        }
    }

    /// Ends the connection of a remote QP.
    pub fn disconnect(&mut self, cx: &mut Context<'_>, index: QpIndex) {
        self.close(cx, self.by_qp[&index]);
    }

    pub(super) fn readiness(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    pub(super) fn transmit(&mut self, cx: &mut Context<'_>, index: QpIndex) {
        let id = self.by_qp[&index];
        self.streams.get_mut(&id).into_iter().for_each(|it| it.lone_write.note_post(clock()));
        self.send(cx, id);
    }

    pub(super) fn exchange(&mut self, cx: &mut Context<'_>, look: Look) {
        self.send_acks(cx);
        let mut room = [MaybeUninit::uninit(); 32];
        let ready = epoll::wait(&self.epoll, &mut room, Some(&Timespec::default()));
        let ready = ready.map(|(events, _)| events).unwrap_or_default().iter();
        let stalled = mem::take(&mut self.stalled).into_iter().map(|id| (id, EventFlags::IN));
        for (id, flags) in stalled.chain(ready.map(|it| (StreamId(it.data.u64()), it.flags))) {
            cx.effects.had_traffic = true;
            if self.listeners.contains_key(&id) {
                self.accept(cx, id);
                continue;
            }
            if flags.contains(EventFlags::ERR)
                && let Some(stream) = self.streams.get_mut(&id)
            {
                stream.clear_ack_reports();
            }
            if flags != EventFlags::OUT {
                self.read(cx, id);
            }
            self.send(cx, id);
        }
        if look != Look::PollingLoop {
            self.send_acks(cx);
        }
    }

    pub(super) fn expire(&mut self, cx: &mut Context<'_>, now: u64) {
        while let Some((_, id, stage)) = self.deadlines.pop_front_if(|(due, ..)| *due <= now) {
            if self.streams.get(&id).is_some_and(|stream| stream.stage == stage) {
                self.end(cx, id, io::ErrorKind::TimedOut.into());
            }
        }
        while let Some((_, id)) = self.silences.pop_front_if(|(due, _)| *due <= now) {
            self.run(cx, id, |connection, cx, _| connection.break_silence(cx));
            self.send(cx, id);
        }
        self.set_alarm(cx);
    }

    fn set_alarm(&self, cx: &mut Context<'_>) {
        let soonest = [self.deadlines.front().map(|it| it.0), self.silences.front().map(|it| it.0)];
        soonest.into_iter().flatten().for_each(|due| cx.effects.set_alarm(due));
    }

    /// Takes the clients that are waiting at a listener.
    fn accept(&mut self, cx: &mut Context<'_>, listener: StreamId) {
        let mut accept_all = || {
            while let Some(socket) = self.listeners[&listener].1.accept()? {
                let id = self.add(socket, Stage::AwaitingRequest)?;
                self.deadlines.push_back((clock() + PATIENCE, id, Stage::AwaitingRequest));
            }
            io::Result::Ok(())
        };
        if let Err(error) = accept_all() {
            log::warn!("an iWARP client must wait: {error}");
        }
        self.set_alarm(cx);
        self.heed_port_state(cx);
    }

    fn add(&mut self, socket: Tcp, stage: Stage) -> io::Result<StreamId> {
        let id = self.watch(&socket, EventFlags::IN)?;
        self.streams.insert(id, Stream::new(socket, stage));
        Ok(id)
    }

    fn watch(&mut self, socket: &Tcp, interest: EventFlags) -> io::Result<StreamId> {
        self.last_id += 1;
        epoll::add(&self.epoll, socket, EventData::new_u64(self.last_id), interest)?;
        Ok(StreamId(self.last_id))
    }

    /// Runs a step of the protocol, with the input, if the stream is open.
    fn run<T>(
        &mut self,
        cx: &mut Context<'_>,
        id: StreamId,
        step: impl FnOnce(&mut Connection, &mut QpContext<'_>, &mut [u8]) -> T,
    ) -> Option<T> {
        let Stream { open, output: out, input, filled, .. } = self.streams.get_mut(&id)?;
        let (index, connection) = open.as_mut()?;
        let (qp, objects) = (cx.qps.qp(*index), &mut *cx.objects);
        let result = step(connection, &mut QpContext { qp, objects, out }, &mut input[..*filled]);
        if qp.state() == QpState::Error {
            self.close(cx, id);
        }
        Some(result)
    }

    /// Sends what a stream has to send, as far as its socket has room.
    fn send(&mut self, cx: &mut Context<'_>, id: StreamId) {
        let mut bursts = 0..BURST;
        let has_more = loop {
            self.run(cx, id, |connection, cx, _| connection.produce(cx));
            let Some(stream) = self.streams.get_mut(&id) else { return };
            let (wanted, sent) = (stream.output.pending(), stream.send());
            if stream.stage == Stage::Closing && sent == wanted {
                stream.socket.finish();
            }
            if sent == 0 {
                break false;
            }
            if stream.sends >= MOST_ACK_REPORTS {
                stream.clear_ack_reports();
                self.take_acks(cx, id);
            }
            cx.counters.sent.add(sent);
            if sent < wanted || bursts.next().is_none() {
                cx.effects.streaming = true;
                break true;
            }
        };
        if let Some(stream) = self.streams.get_mut(&id) {
            stream.update_interest(&self.epoll, id, has_more);
        }
    }

    /// Sends the TCP ACKs that no reply has carried. The kernel would delay them by 40 ms or more,
    /// and the peers' sends complete only on them.
    fn send_acks(&mut self, cx: &mut Context<'_>) {
        let mut owed = mem::take(&mut self.unacknowledged);
        owed.retain(|&id| {
            let Some(stream) = self.streams.get_mut(&id).filter(|it| it.owes_ack) else {
                return false;
            };
            if let Some(due) = stream.lone_write.reply_due(clock()) {
                cx.effects.set_alarm(due);
                return true;
            }
            // The kernel sends it only if the receive buffer is empty, of reports too.
            stream.clear_ack_reports();
            stream.socket.acknowledge();
            stream.owes_ack = false;
            self.take_acks(cx, id);
            false
        });
        self.delayed_ack.take_if(|_| owed.is_empty());
        self.unacknowledged = owed;
    }

    /// Completes the requests that the peer's TCP has acknowledged. It must follow any clearing of
    /// the reports, or an ACK could go unnoticed.
    fn take_acks(&mut self, cx: &mut Context<'_>, id: StreamId) {
        if let Some(Stream { socket, output, .. }) = self.streams.get_mut(&id)
            && output.awaits_ack()
            && let Ok(len) = socket.unacknowledged()
        {
            output.acknowledge_all_but(len);
            self.run(cx, id, |connection, cx, _| connection.complete(cx));
            cx.effects.answered |= len == 0;
        }
    }

    /// Takes what has come.
    fn read(&mut self, cx: &mut Context<'_>, id: StreamId) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        let outcome = if stream.stalled_since.is_some() { Ok(0) } else { stream.fill() };
        if matches!(outcome, Ok(1..)) && !mem::replace(&mut stream.owes_ack, true) {
            self.unacknowledged.push(id);
            self.delayed_ack.get_or_insert_with(DelayedAck::new);
        }
        // A request completes before the reply to it does, and before the end of the stream.
        self.take_acks(cx, id);
        match outcome {
            Ok(0) => {}
            Ok(len) => cx.counters.received.add(len),
            Err(error) => return self.end(cx, id, error),
        }
        let Some(stream) = self.streams.get_mut(&id) else { return };
        match stream.stage {
            Stage::Open => self.take_fpdus(cx, id),
            Stage::AwaitingRequest | Stage::AwaitingReply => match take_mpa_frame(stream) {
                Ok(event) => {
                    cx.effects.notices.extend(event.map(|it| Notice::Stream(id, it.into())));
                }
                Err(error) => {
                    cx.counters.discarded.add(1);
                    self.end(cx, id, error);
                }
            },
            Stage::Deciding => {}
            Stage::Closing => stream.filled = 0,
        }
    }

    fn take_fpdus(&mut self, cx: &mut Context<'_>, id: StreamId) {
        let since = self.streams[&id].stalled_since;
        let may_stall = since.is_none_or(|since| clock() < since + IWARP_RECEIVE_WAIT);
        let taken =
            self.run(cx, id, |connection, cx, input| connection.consume(cx, input, may_stall));
        let stream = self.streams.get_mut(&id).filter(|stream| stream.stage == Stage::Open);
        let (Some(taken), Some(stream)) = (taken, stream) else { return };
        stream.discard(taken.len);
        if taken.len != 0 {
            stream.lone_write.note_request(taken.is_one_write, clock());
        }
        stream.stalled_since =
            taken.stalled.then(|| since.filter(|_| taken.len == 0).unwrap_or_else(clock));
        if taken.stalled && !self.stalled.contains(&id) {
            self.stalled.push(id);
            cx.effects.set_alarm(clock() + STALL_CHECK);
        }
        if taken.unannounced {
            cx.effects.one_sided = Some(taken.is_whole && stream.filled == 0);
        }
    }

    /// Forgets a stream that has ended or failed.
    fn end(&mut self, cx: &mut Context<'_>, id: StreamId, error: io::Error) {
        let Some(Stream { stage, open, send_error, .. }) = self.streams.remove(&id) else { return };
        let error =
            send_error.or(Some(error).filter(|it| it.kind() != io::ErrorKind::UnexpectedEof));
        if let Some((index, _)) = open {
            self.flush_qp(cx, index, error.as_ref());
        }
        if stage != Stage::AwaitingRequest {
            cx.effects.notices.push(Notice::Stream(id, StreamEvent::Ended(error).into()));
        }
    }

    /// Moves to ERR a QP that has lost its stream.
    fn flush_qp(&mut self, cx: &mut Context<'_>, index: QpIndex, error: Option<&io::Error>) {
        let qp = cx.qps.qp(index);
        match error.map(|error| format!("its TCP connection failed: {error}")) {
            None => qp.enter_error(cx.objects),
            Some(reason) if qp.sq.is_finished() => qp.fail(cx.objects, EventKind::QpFatal, reason),
            Some(reason) => {
                qp.fail_send(cx.objects, Failure { status: Status::RetryExceeded, reason });
            }
        }
        qp.is_remote = false;
        self.by_qp.remove(&index);
        cx.effects.halted.push(index);
    }
}

/// Reads the peer's MPA request or reply, if all of it has come (RFC 5044, section 7.1).
fn take_mpa_frame(stream: &mut Stream) -> io::Result<Option<StreamEvent>> {
    let is_client = stream.stage == Stage::AwaitingReply;
    match MpaFrame::parse(&stream.input[..stream.filled]) {
        Err(Malformed::Truncated) => Ok(None),
        Ok((MpaFrame { markers: true, .. }, _)) => {
            Err(io::Error::other("the peer wants MPA markers"))
        }
        Ok((frame, len)) if frame.reply == is_client => {
            stream.discard(len);
            (stream.stage, stream.peer_frame) = (Stage::Deciding, frame.clone());
            Ok(Some(match is_client {
                true => StreamEvent::Answered(frame),
                false => StreamEvent::Requested(stream.socket.ends()?, frame),
            }))
        }
        _ => Err(io::Error::other("the peer does not speak iWARP")),
    }
}
