//! A stream socket, from its creation to its connection.

mod connection;
mod mappings;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use adverb_sys::fork::PrivateFd;
use adverb_verbs::cm::{
    Address, Event, EventKind, Id, Parameters, PortSpace, ReadLimits, RejectReason, Setting,
};
use adverb_verbs::{Error, QpType, Result, Token, Transport};
use libc::{POLLERR, POLLHUP, POLLIN, POLLOUT};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

pub use self::connection::Connection;
use crate::options::{self, Name, Options};
use crate::stack::{RESOLVE_TIMEOUT, Stack};
use crate::{Socket, routine, would_block};

pub struct Stream {
    stack: &'static Stack,
    token: Token,
    id: Id,
    phase: Phase,
    /// The failure of its connection, until the program has been told.
    error: Option<Error>,
    keepalive: Option<PrivateFd>,
}

enum Phase {
    Idle,
    /// It answers each request at once, as TCP does, and keeps the sockets for `accept`.
    Listening(VecDeque<Arc<Socket>>),
    Resolving,
    Connecting(Box<Connection>),
    Connected(Box<Connection>),
    Failed,
}

impl Stream {
    pub fn new(stack: &'static Stack, token: Token) -> Result<Self> {
        Ok(Self::with_id(stack, token, stack.cm.create_id(token, PortSpace::Tcp, QpType::Rc)?))
    }

    /// Accepts a connection request. A failure rejects it.
    pub fn answer(
        stack: &'static Stack,
        token: Token,
        request: &Event,
        options: &Options,
    ) -> Result<Self> {
        let mut this = Self::with_id(stack, token, request.id);
        let accept = || {
            let mut connection = this.prepare(options)?;
            connection.meet(&request.parameters.private_data)?;
            let (queue, asked) = (&connection.queue, &request.parameters);
            let terms =
                Parameters { qp: queue.number(), private_data: connection.hello(), ..*asked };
            let limits = ReadLimits::from(&queue.device.attributes);
            queue.step(&*stack.cm, this.id, |step| {
                step.accept(token, terms, asked.into(), limits)
            })?;
            Ok(connection)
        };
        let reject = |_: &Error| drop(stack.cm.reject(request.id, RejectReason::CONSUMER, &[]));
        this.phase = Phase::Connecting(accept().inspect_err(reject)?);
        Ok(this)
    }

    fn with_id(stack: &'static Stack, token: Token, id: Id) -> Self {
        Self { stack, token, id, phase: Phase::Idle, error: None, keepalive: None }
    }

    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        self.stack.cm.bind(self.id, address.into())
    }

    pub fn listen(&mut self, backlog: u32) -> Result<()> {
        if !matches!(self.phase, Phase::Listening(_)) {
            self.stack.cm.listen(self.id, backlog)?;
            self.phase = Phase::Listening(VecDeque::new());
        }
        Ok(())
    }

    pub fn accept(&mut self) -> Result<Arc<Socket>> {
        match &mut self.phase {
            Phase::Listening(queue) => queue.pop_front().ok_or_else(would_block),
            _ => Err(Error::invalid("the rsocket does not listen")),
        }
    }

    /// Starts to connect, or says how that is going.
    pub fn connect(&mut self, server: SocketAddr) -> Result<()> {
        match self.phase {
            Phase::Idle => {
                self.stack.cm.resolve_address(self.id, None, server.into(), RESOLVE_TIMEOUT)?;
                self.phase = Phase::Resolving;
                Err(would_block())
            }
            Phase::Listening(_) => Err(Error::invalid("the rsocket listens")),
            _ => self.connection().map(drop),
        }
    }

    /// Its connection, brought up to date.
    pub fn connection(&mut self) -> Result<&mut Connection> {
        match &mut self.phase {
            Phase::Connected(connection) => {
                connection.progress();
                Ok(connection)
            }
            Phase::Resolving | Phase::Connecting(_) => Err(would_block()),
            _ => Err(self.error.take().unwrap_or_else(|| routine(libc::ENOTCONN))),
        }
    }

    /// Its connection from when that has a QP, which may be before the peer has confirmed it.
    pub fn early_connection(&mut self) -> Option<&mut Connection> {
        match &mut self.phase {
            Phase::Connecting(connection) | Phase::Connected(connection) => Some(connection),
            _ => None,
        }
    }

    /// Its own address and its peer's.
    pub fn addresses(&self) -> Result<[Option<SocketAddr>; 2]> {
        let route = self.stack.cm.route(self.id)?;
        Ok([route.source, route.destination].map(|end| end.and_then(Address::as_ip)))
    }

    /// The events of `poll` that it has.
    pub fn readiness(&mut self) -> i16 {
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        match &mut self.phase {
            Phase::Listening(queue) => flag(!queue.is_empty(), POLLIN),
            Phase::Connected(it) => {
                it.progress();
                // Programs give up at these, so they wait until all has been read.
                let end = it
                    .end
                    .filter(|_| !it.has_unread())
                    .map_or(0, |errno| if errno == 0 { POLLHUP } else { POLLERR });
                flag(it.can_receive(), POLLIN) | flag(it.can_send(), POLLOUT) | end
            }
            Phase::Failed => POLLIN | POLLOUT | POLLERR,
            _ => 0,
        }
    }

    /// The value of `SO_ERROR`.
    pub fn take_error(&mut self) -> i32 {
        let broken = self.early_connection().and_then(|connection| connection.end);
        self.error.take().map(|error| error.errno()).or(broken).unwrap_or(0)
    }

    /// Carries out an option that has been set.
    pub fn apply(&mut self, name: Name, options: &Options) -> Result<()> {
        let (value, is_idle) = (options.get(name)?, matches!(self.phase, Phase::Idle));
        let setting = match name {
            options::KEEPALIVE | options::KEEPALIVE_SECONDS => return self.time_keepalive(options),
            options::REUSE_ADDRESS if is_idle => Setting::ReuseAddress(value != 0),
            options::TYPE_OF_SERVICE if is_idle => Setting::TypeOfService(value as u8),
            options::IPV6_ONLY => Setting::Ipv6Only(value != 0),
            _ => return Ok(()),
        };
        self.stack.cm.set(self.id, setting)
    }

    /// Probes the peer, if the keepalive timer has expired.
    pub fn keep_alive(&mut self) {
        let has_expired = |timer| rustix::io::read(timer, &mut [0; 8]).is_ok();
        if self.keepalive.as_ref().is_some_and(has_expired)
            && let Phase::Connected(connection) = &mut self.phase
        {
            connection.probe();
        }
    }

    /// Takes an event of the connection manager.
    pub fn handle(&mut self, event: &Event, options: &Options) {
        let Err(error) = self.advance(event, options) else { return };
        match &mut self.phase {
            Phase::Connected(connection) => connection.finish(error.errno()),
            Phase::Listening(_) if error.is_routine() => {}
            Phase::Listening(_) => log::warn!("an rsocket has refused a connection: {error}"),
            _ => (self.phase, self.error) = (Phase::Failed, Some(error)),
        }
    }

    fn advance(&mut self, event: &Event, options: &Options) -> Result<()> {
        event.outcome()?;
        let (cm, id) = (&*self.stack.cm, self.id);
        match (event.kind, &mut self.phase) {
            (EventKind::Request, Phase::Listening(queue)) => {
                queue.push_back(Socket::answer(self.stack, event, options)?);
            }
            (EventKind::AddressResolved, _) => cm.resolve_route(id, RESOLVE_TIMEOUT)?,
            (EventKind::RouteResolved, _) => self.phase = Phase::Connecting(self.request(options)?),
            (EventKind::Response, Phase::Connecting(connection)) => {
                connection.meet(&event.parameters.private_data)?;
                connection.queue.step(cm, id, |step| step.establish())?;
                self.establish();
            }
            (EventKind::Established, _) => self.establish(),
            (EventKind::Disconnected, Phase::Connecting(_) | Phase::Connected(_)) => {
                self.establish();
                if let Phase::Connected(connection) = &mut self.phase {
                    connection.take_last();
                    let transport = connection.queue.device.transport();
                    connection.queue.step(cm, id, |step| step.disconnect(transport))?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn prepare(&self, options: &Options) -> Result<Box<Connection>> {
        let device = self.stack.device_of(&self.stack.cm.route(self.id)?)?;
        let connection = Box::new(Connection::new(device, options, self.token)?);
        connection.queue.prepare(&*self.stack.cm, self.id)?;
        Ok(connection)
    }

    fn request(&self, options: &Options) -> Result<Box<Connection>> {
        let connection = self.prepare(options)?;
        let queue = &connection.queue;
        let terms = Parameters {
            qp: queue.number(),
            responder_resources: 0,
            // An iWARP device may open its connection with a read.
            initiator_depth: (queue.device.transport() == Transport::Iwarp).into(),
            flow_control: true,
            private_data: connection.hello(),
            ..Parameters::generous()
        };
        let limits = ReadLimits::from(&queue.device.attributes);
        queue.step(&*self.stack.cm, self.id, |step| step.connect(terms, limits))?;
        Ok(connection)
    }

    fn establish(&mut self) {
        self.phase = match std::mem::replace(&mut self.phase, Phase::Failed) {
            Phase::Connecting(connection) => Phase::Connected(connection),
            other => other,
        };
    }

    fn time_keepalive(&mut self, options: &Options) -> Result<()> {
        self.keepalive = None;
        if options.number(options::KEEPALIVE) == 0 {
            return Ok(());
        }
        let period = Duration::from_secs(options.number(options::KEEPALIVE_SECONDS).into());
        let period = Timespec::try_from(period).expect("it came from 32 bits");
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let start = || {
            let timer = PrivateFd::open(|| timerfd_create(TimerfdClockId::Monotonic, flags))?;
            let times = Itimerspec { it_interval: period, it_value: period };
            timerfd_settime(&timer, TimerfdTimerFlags::empty(), &times).map(|_| timer)
        };
        let timer =
            start().map_err(|error| Error::system("starting the keepalive timer", error))?;
        self.stack.watch(&timer, self.token)?;
        self.keepalive = Some(timer);
        Ok(())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // This disconnects the peer. It fails only for an id that does not exist.
        let _ = self.stack.cm.destroy_id(self.id);
    }
}
