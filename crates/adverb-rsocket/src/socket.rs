//! A socket of either type, as the calls of `rsocket.h` see it.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use adverb_sys::lock::Lock;
use adverb_sys::span::Span;
use adverb_verbs::cm::Event;
use adverb_verbs::{Error, Result, Token, ensure};
use rustix::net::AddressFamily;

use crate::datagram::Datagram;
use crate::options::{self, Name, Options, Value};
use crate::queue::Queue;
use crate::stream::{Connection, Stream};
use crate::{Stack, Waiters, Waker, routine, would_block};

/// An rsocket. Every method may be called from any thread, and none waits for a peer.
pub struct Socket {
    stack: &'static Stack,
    token: Token,
    state: Lock<State>,
}

/// What a receive has taken.
#[derive(Clone, Copy, Debug)]
pub struct Received {
    /// How many bytes. On a stream, zero is its end.
    pub length: usize,
    /// The source, if it was a datagram.
    pub source: Option<SocketAddr>,
}

struct State {
    kind: Kind,
    /// The address that it has before it is bound.
    wildcard: SocketAddr,
    options: Options,
    waiters: Waiters,
}

enum Kind {
    Stream(Stream),
    Datagram(Datagram),
}

impl Socket {
    /// Creates a stream socket.
    pub fn stream(stack: &'static Stack, ipv6: bool) -> Result<Arc<Self>> {
        Self::new(stack, ipv6, Options::default(), |token| {
            Stream::new(stack, token).map(Kind::Stream)
        })
    }

    /// Creates a datagram socket.
    pub fn datagram(stack: &'static Stack, ipv6: bool) -> Result<Arc<Self>> {
        let family = if ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
        let make = |token| Datagram::new(stack, token, family).map(Kind::Datagram);
        Self::new(stack, ipv6, Options::default(), make)
    }

    /// Creates the socket for a listener's connection request.
    pub(crate) fn answer(
        stack: &'static Stack,
        request: &Event,
        options: &Options,
    ) -> Result<Arc<Self>> {
        Self::new(stack, false, options.clone(), |token| {
            let mut stream = Stream::answer(stack, token, request, options)?;
            stream.apply(options::KEEPALIVE, options).map(|()| Kind::Stream(stream))
        })
    }

    fn new(
        stack: &'static Stack,
        ipv6: bool,
        options: Options,
        make: impl FnOnce(Token) -> Result<Kind>,
    ) -> Result<Arc<Self>> {
        let any = if ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        stack.add(|token| {
            let (wildcard, waiters) = (SocketAddr::new(any, 0), Waiters::default());
            let state = Lock::new(State { kind: make(token)?, wildcard, options, waiters });
            Ok(Self { stack, token, state })
        })
    }

    /// Binds it to a local address.
    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        match &self.state.lock().kind {
            Kind::Stream(stream) => stream.bind(address),
            Kind::Datagram(datagram) => datagram.bind(address),
        }
    }

    /// Starts to take connections.
    pub fn listen(&self, backlog: u32) -> Result<()> {
        self.state.lock().stream()?.listen(backlog)
    }

    /// Takes the next connection.
    pub fn accept(&self) -> Result<Arc<Self>> {
        self.state.lock().stream()?.accept()
    }

    /// Starts to connect, or says how that is going.
    pub fn connect(&self, peer: SocketAddr) -> Result<()> {
        let State { kind, options, waiters, .. } = &mut *self.state.lock();
        match kind {
            Kind::Stream(stream) => stream.connect(peer),
            // A thread that waits to receive must arm the new CQ.
            Kind::Datagram(datagram) => {
                datagram.connect(peer, options).inspect(|()| waiters.wake())
            }
        }
    }

    /// Its own address.
    pub fn local_address(&self) -> Result<SocketAddr> {
        let state = self.state.lock();
        Ok(state.addresses()?[0].unwrap_or(state.wildcard))
    }

    /// The address that it is connected to.
    pub fn peer_address(&self) -> Result<SocketAddr> {
        self.state.lock().addresses()?[1].ok_or_else(|| routine(libc::ENOTCONN))
    }

    /// Sends a datagram, or as much of a stream as there is room for, and returns how many bytes.
    pub fn send<'a>(
        &self,
        pieces: impl Iterator<Item = Span<'a>>,
        to: Option<SocketAddr>,
    ) -> Result<usize> {
        let State { kind, options, waiters, .. } = &mut *self.state.lock();
        match kind {
            Kind::Stream(_) if to.is_some() => Err(routine(libc::EISCONN)),
            Kind::Stream(stream) => send_stream(stream.connection()?, pieces),
            Kind::Datagram(datagram) => {
                let (mut payload, queues) = (Vec::new(), datagram.queues().count());
                for piece in pieces {
                    let start = payload.len();
                    payload.resize(start + piece.len(), 0);
                    piece.read(&mut payload[start..]);
                }
                let sent = datagram.send(&payload, to, options);
                if datagram.queues().count() != queues {
                    waiters.wake();
                }
                sent.map(|()| payload.len())
            }
        }
    }

    /// Receives a datagram, or what a stream has. With `peek`, that stays to be received again.
    pub fn receive<'a>(
        &self,
        pieces: impl Iterator<Item = Span<'a>>,
        peek: bool,
    ) -> Result<Received> {
        let State { kind, options, .. } = &mut *self.state.lock();
        match kind {
            Kind::Stream(stream) => {
                let connection = stream.connection()?;
                let mut pieces = pieces.filter(|piece| !piece.is_empty()).peekable();
                if pieces.peek().is_some() && !connection.can_receive() {
                    return Err(would_block());
                }
                let length = pieces.fold(0, |done, piece| done + connection.peek(done, piece));
                connection.consume(if peek { 0 } else { length });
                Ok(Received { length, source: None })
            }
            Kind::Datagram(datagram) => {
                let (source, payload) = datagram.receive(peek, options)?;
                let length = pieces.fold(0, |done, piece| {
                    let length = piece.len().min(payload.len() - done);
                    piece.part(0, length).write(&payload[done..][..length]);
                    done + length
                });
                Ok(Received { length, source: Some(source) })
            }
        }
    }

    /// Ends either direction of a stream, or both.
    pub fn shut_down(&self, reading: bool, writing: bool) -> Result<()> {
        let mut state = self.state.lock();
        match state.stream()?.connection() {
            Ok(connection) => connection.shut_down(reading, writing),
            Err(error) if error.errno() == libc::EAGAIN => return Err(error),
            // rdma-core lets any other socket be shut down, with no effect.
            Err(_) => {}
        }
        state.waiters.wake();
        Ok(())
    }

    /// Succeeds once all that was sent has left, or never can.
    pub fn drain(&self) -> Result<()> {
        let State { kind, options, .. } = &mut *self.state.lock();
        let is_drained = match kind {
            Kind::Stream(stream) => stream.connection().map_or(true, |it| it.is_drained()),
            Kind::Datagram(datagram) => datagram.is_drained(options),
        };
        is_drained.then_some(()).ok_or_else(would_block)
    }

    /// Registers `length` bytes at `address`. With an `offset`, the peer may write them by that.
    ///
    /// # Safety
    ///
    /// The memory is the device's until it is unmapped, or the socket closes.
    pub unsafe fn map(&self, address: usize, length: usize, offset: Option<u64>) -> Result<()> {
        let mut state = self.state.lock();
        let connection = state.mappable()?;
        // SAFETY: the caller's promise.
        unsafe { connection.mappings.map(&connection.queue.device, (address, length), offset) }
    }

    /// Takes back what [`map`](Self::map) has given.
    pub fn unmap(&self, address: usize, length: usize) -> Result<()> {
        self.state.lock().mappable()?.mappings.unmap((address, length))
    }

    /// Writes to the peer's mappings from `offset`, and returns how many bytes they took.
    pub fn write_mapped(&self, data: Span<'_>, offset: u64) -> Result<usize> {
        writable(self.state.lock().stream()?.connection()?)?.write_mapped(data, offset)
    }

    /// The value of an option.
    pub fn option(&self, name: Name) -> Result<Value> {
        let State { kind, options, .. } = &mut *self.state.lock();
        match (name, kind) {
            ((libc::SOL_SOCKET, libc::SO_ERROR), Kind::Stream(stream)) => Ok(stream.take_error()),
            ((libc::SOL_SOCKET, libc::SO_ERROR), _) => Ok(0),
            _ => options.get(name),
        }
    }

    /// Sets an option. A datagram socket passes it on to its UDP socket, by `set_on_udp`.
    pub fn set_option(
        &self,
        name: Name,
        value: Value,
        set_on_udp: impl FnOnce(BorrowedFd<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut state = self.state.lock();
        let is_rdma = name.0 == options::SOL_RDMA;
        let has_qp = state.queues().next().is_some();
        ensure!(
            !(is_rdma && has_qp),
            "the options of SOL_RDMA must be set before the rsocket connects"
        );
        let State { kind, options, .. } = &mut *state;
        match kind {
            Kind::Datagram(datagram) if !is_rdma => set_on_udp(datagram.udp().as_fd())?,
            _ => {}
        }
        // Its buffers keep their sizes once they exist.
        if !(has_qp && matches!(name, options::SEND_BUFFER | options::RECEIVE_BUFFER)) {
            options.set(name, value)?;
        }
        match kind {
            Kind::Stream(stream) => stream.apply(name, options),
            Kind::Datagram(_) => Ok(()),
        }
    }

    /// The events of `poll` that it has.
    pub fn readiness(&self) -> i16 {
        let State { kind, options, .. } = &mut *self.state.lock();
        match kind {
            Kind::Stream(stream) => stream.readiness(),
            Kind::Datagram(datagram) => datagram.readiness(options),
        }
    }

    /// Has `waker` woken at the socket's next change. Its thread must try once more before it sleeps.
    pub fn subscribe(&self, waker: &Arc<Waker>) -> Result<()> {
        let mut state = self.state.lock();
        state.waiters.add(waker);
        state.queues().try_for_each(Queue::arm)
    }

    /// Takes an event of the connection manager.
    pub(crate) fn handle(&self, event: &Event) {
        let State { kind, options, waiters, .. } = &mut *self.state.lock();
        if let Kind::Stream(stream) = kind {
            stream.handle(event, options);
        }
        waiters.wake();
    }

    /// Takes the event of one of its CQs.
    pub(crate) fn notify(&self) {
        let mut state = self.state.lock();
        state.queues().for_each(Queue::disarm);
        state.waiters.wake();
    }

    /// Serves its own file descriptor: the keepalive timer, or the UDP socket.
    pub(crate) fn attend(&self) {
        let State { kind, options, waiters, .. } = &mut *self.state.lock();
        match kind {
            Kind::Stream(stream) => stream.keep_alive(),
            Kind::Datagram(datagram) => datagram.take_introductions(options),
        }
        waiters.wake();
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.stack.forget(self.token);
    }
}

impl State {
    fn stream(&mut self) -> Result<&mut Stream> {
        match &mut self.kind {
            Kind::Stream(stream) => Ok(stream),
            Kind::Datagram(_) => Err(routine(libc::EOPNOTSUPP)),
        }
    }

    fn mappable(&mut self) -> Result<&mut Connection> {
        let unconnected = || Error::invalid("only a connected rsocket has mappings");
        self.stream()?.early_connection().ok_or_else(unconnected)
    }

    fn addresses(&self) -> Result<[Option<SocketAddr>; 2]> {
        match &self.kind {
            Kind::Stream(stream) => stream.addresses(),
            Kind::Datagram(datagram) => datagram.addresses(),
        }
    }

    fn queues(&mut self) -> impl Iterator<Item = &mut Queue> {
        let (stream, datagram) = match &mut self.kind {
            Kind::Stream(stream) => (stream.early_connection().map(|it| &mut it.queue), None),
            Kind::Datagram(datagram) => (None, Some(datagram.queues())),
        };
        stream.into_iter().chain(datagram.into_iter().flatten())
    }
}

fn writable(connection: &mut Connection) -> Result<&mut Connection> {
    if connection.is_writable { Ok(connection) } else { Err(routine(libc::ECONNRESET)) }
}

fn send_stream<'a>(
    connection: &mut Connection,
    pieces: impl Iterator<Item = Span<'a>>,
) -> Result<usize> {
    let (connection, mut done) = (writable(connection)?, 0);
    for piece in pieces {
        let sent = connection.send(piece)?;
        done += sent;
        if sent < piece.len() {
            return if done == 0 { Err(would_block()) } else { Ok(done) };
        }
    }
    Ok(done)
}
