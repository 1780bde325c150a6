//! What a responder does with a request, whichever transport brought it.
//!
//! A transport delivers the segments of each message once and in order. [`Request::execute`] checks
//! each, changes memory, completes a receive, and says what to send back.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use adverb_sys::span::Span;
use adverb_verbs::{
    Access, Completion, CompletionFlags, CompletionOpcode, EventKind, Failure, Key, Lid, PdId,
    QpNumber, QpType, RemoteAddress, RouteHeader, Statistic, Status,
};
use adverb_wire::roce::Rider;

use super::Objects;
use super::grant::{AccessError, Use};
use super::keys::{KeyIndex, windows};
use super::qp::Qp;
use super::receive_queue::Shortage;
use super::statistics::Class;

/// What a message asks, as far as its headers have told so far.
#[derive(Clone, Copy, Default)]
pub struct Request {
    pub opcode: Opcode,
    /// The memory of a write, a read or an atomic.
    pub remote: RemoteAddress,
    /// The bytes of that memory, or the least that a send turns out to have.
    pub length: u32,
    /// It takes effect with the last segment.
    pub rider: Rider,
    pub solicited: bool,
    pub origin: Origin,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Opcode {
    /// Also a datagram, or an Ethernet frame.
    #[default]
    Send,
    Write,
    Read,
    Atomic(Atomic),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Atomic {
    CompareSwap { compare: u64, swap: u64 },
    FetchAdd(u64),
    Write(u64),
}

/// What the CQE of a receive says about where its message came from.
#[derive(Clone, Copy, Default)]
pub struct Origin {
    pub qp: QpNumber,
    pub lid: Lid,
    pub service_level: u8,
    pub flags: CompletionFlags,
    /// See [`Completion::source_host`].
    pub host: u16,
    pub flow_tag: u32,
    /// The tag that was stripped from a frame.
    pub vlan: u16,
}

/// Consecutive bytes of a message. A datagram's offsets count the room for its GRH.
#[derive(Clone, Copy)]
pub struct Segment<'a> {
    pub offset: u32,
    pub payload: Span<'a>,
    pub last: bool,
}

/// What the requester is owed for a segment that has been carried out.
#[derive(Clone, Copy)]
pub enum Response {
    /// No data.
    Empty,
    /// What an atomic's word held.
    Value(u64),
    /// The bytes of a read. They are fetched as they are sent, and the key checked each time.
    Memory(Use),
}

/// Why a segment was not carried out.
pub enum Refusal {
    /// Nothing has changed, so it may come again.
    NoReceive(Shortage),
    /// The transport must [report](ResponderError::report) it.
    Error(ResponderError),
}

/// A request that can never be carried out.
pub struct ResponderError(Box<(Report, Failure)>);

/// How the responder's own program learns of an error.
enum Report {
    Event(EventKind),
    /// The receive that the message took completes with this status.
    Receive(Status),
}

impl Request {
    /// Carries out one of its segments on `qp`. A key that it invalidates is added to
    /// [`Objects::changed_keys`].
    #[inline(always)]
    pub fn execute(
        &self,
        qp: &mut Qp,
        objects: &mut Objects,
        segment: Segment<'_>,
    ) -> Result<Response, Refusal> {
        self.admit(qp, objects)?;
        if segment.end() > self.length.into() && !segment.payload.is_empty() {
            let reason = "a segment lies beyond the end of its message";
            return Err(ResponderError::invalid(reason).into());
        }
        let response = match self.opcode {
            Opcode::Send => place_send(qp, objects, self, segment).map(|()| Response::Empty),
            _ => access_memory(qp, objects, self, segment),
        }?;
        if segment.last && self.takes_receive() {
            if let Rider::Invalidate(key) = self.rider {
                invalidate(qp, objects, key)?;
            }
            let completion = self.completion(segment.end() as u32);
            qp.complete_receive(objects, completion, self.solicited);
        }
        if segment.last {
            qp.statistics.served(|| self.measure(qp.parts.kind, segment.end()));
        }
        Ok(response)
    }

    /// Its class and its bytes of payload, if its last segment has this `end`.
    #[inline(always)]
    fn measure(&self, kind: QpType, end: u64) -> (Class, u64) {
        let grh = if kind == QpType::Ud { RouteHeader::LEN as u64 } else { 0 };
        match self.opcode {
            Opcode::Send => (Class::Send, end.saturating_sub(grh)),
            Opcode::Write => (Class::Write, end),
            Opcode::Read => (Class::Read, self.length.into()),
            Opcode::Atomic(_) => (Class::Atomic, self.length.into()),
        }
    }

    /// The first half of [`execute`](Self::execute), for a segment whose bytes the transport moves
    /// itself: checks that the QP allows it, and takes the receive that it needs.
    #[inline(always)]
    pub fn admit(&self, qp: &mut Qp, objects: &mut Objects) -> Result<(), Refusal> {
        if !qp.established {
            qp.establish();
        }
        if self.opcode != Opcode::Send && !qp.remote_access().contains(self.need()) {
            forbid(qp, self.need(), self.length == 0 && !self.takes_receive())?;
        }
        if self.takes_receive() {
            qp.take_receive(objects).map_err(Refusal::NoReceive)?;
        }
        Ok(())
    }

    #[inline(always)]
    pub fn takes_receive(&self) -> bool {
        self.opcode == Opcode::Send || matches!(self.rider, Rider::Immediate(_))
    }

    /// The right that it needs, both of the QP and of its key.
    #[inline(always)]
    pub fn need(&self) -> Access {
        match self.opcode {
            Opcode::Send => Access::empty(),
            Opcode::Write | Opcode::Atomic(Atomic::Write(_)) => Access::REMOTE_WRITE,
            Opcode::Read => Access::REMOTE_READ,
            Opcode::Atomic(_) => Access::REMOTE_ATOMIC,
        }
    }

    /// What a one-sided request to the QP `via`, in `pd`, asks of its key. One for no bytes needs
    /// the QP's permission, but may name any key and address (InfiniBand volume 1, C9-88).
    #[inline(always)]
    pub fn key_use(&self, pd: PdId, via: QpNumber) -> Option<Use> {
        let (RemoteAddress { address, key }, length) = (self.remote, self.length.into());
        (length != 0).then_some(Use { key, address, length, need: self.need(), pd, via: Some(via) })
    }

    /// Whether its address suits an atomic.
    #[inline]
    pub fn is_aligned(&self) -> bool {
        self.remote.address.is_multiple_of(8)
    }

    /// The CQE of the receive that it took, for a message of `length` bytes.
    #[inline(always)]
    fn completion(&self, length: u32) -> Completion {
        let (flags, extra) = match self.rider {
            Rider::None => (CompletionFlags::empty(), self.origin.flow_tag),
            Rider::Immediate(data) => (CompletionFlags::WITH_IMM, u32::from_ne_bytes(data.0)),
            Rider::Invalidate(key) => (CompletionFlags::WITH_INV, key.0),
        };
        Completion {
            length,
            extra,
            source_qp: self.origin.qp,
            source_lid: self.origin.lid,
            service_level: self.origin.service_level,
            source_host: self.origin.host,
            partition: self.origin.vlan,
            flags: flags | self.origin.flags,
            opcode: match self.opcode {
                Opcode::Write => CompletionOpcode::RecvWriteImmediate,
                _ => CompletionOpcode::Recv,
            },
            ..Completion::default()
        }
    }
}

impl Atomic {
    /// Carries it out, and returns what the word held.
    #[inline]
    pub fn apply(self, word: &AtomicU64) -> u64 {
        match self {
            Self::CompareSwap { compare, swap } => {
                word.compare_exchange(compare, swap, SeqCst, SeqCst).unwrap_or_else(|held| held)
            }
            Self::FetchAdd(add) => word.fetch_add(add, SeqCst),
            Self::Write(value) => word.swap(value, SeqCst),
        }
    }

    /// What it leaves in a word that `held` this.
    #[inline]
    pub fn outcome(self, held: u64) -> u64 {
        match self {
            Self::CompareSwap { compare, .. } if held != compare => held,
            Self::CompareSwap { swap: value, .. } | Self::Write(value) => value,
            Self::FetchAdd(add) => held.wrapping_add(add),
        }
    }
}

impl<'a> Segment<'a> {
    /// All of a message.
    #[inline(always)]
    pub fn only(payload: Span<'a>) -> Self {
        Self { offset: 0, payload, last: true }
    }

    /// The last of a message that has had all its `length` bytes.
    pub fn empty(length: u32) -> Self {
        Self { offset: length, payload: Span::from(&mut [][..]), last: true }
    }

    #[inline(always)]
    pub fn end(&self) -> u64 {
        u64::from(self.offset) + self.payload.len() as u64
    }
}

impl ResponderError {
    /// The request breaks a rule of the transport.
    #[cold]
    pub fn invalid(reason: impl ToString) -> Self {
        Self::new(Report::Event(EventKind::QpRequestError), Status::RemoteInvalidRequest, reason)
    }

    /// A send on iWARP has found no receive (RFC 5041, section 7.2).
    #[cold]
    pub fn no_receive() -> Self {
        let reason = "a send found no receive posted, and iWARP does not try again";
        Self::new(Report::Event(EventKind::QpRequestError), Status::RemoteOperation, reason)
    }

    /// Tells the program of `qp`, and returns what to tell the requester. Whether the QP moves
    /// to ERR depends on its service (InfiniBand volume 1, section 9.9.3).
    #[cold]
    pub fn report(self, qp: &mut Qp, objects: &mut Objects) -> Failure {
        let (report, failure) = *self.0;
        if failure.status == Status::RemoteAccess {
            qp.statistics.count(Statistic::RefusedAccesses);
        }
        let (number, reason) = (qp.parts.number, failure.reason.clone());
        match (report, qp.parts.kind) {
            (Report::Receive(Status::LocalLength), QpType::Ud) if qp.parts.drop_long_datagrams => {
                log::warn!("QP {number}: a datagram was dropped: {reason}");
            }
            // Any sender could otherwise stop a QP that serves many.
            (Report::Receive(status @ Status::LocalLength), QpType::Ud)
            | (Report::Receive(status), QpType::Srd | QpType::Dct) => {
                qp.fail_receive(objects, &Failure { status, reason });
            }
            (Report::Receive(status), _) => {
                let own = Failure { status, reason };
                qp.fail_receive(objects, &own);
                qp.failure.get_or_insert(own);
                qp.enter_error(objects);
            }
            (Report::Event(_), QpType::Srd | QpType::Dct) => {}
            (Report::Event(event), kind) if kind.is_reliable() => qp.fail(objects, event, reason),
            (Report::Event(_), _) => {
                log::warn!("QP {number}: a peer's message was dropped: {reason}");
            }
        }
        failure
    }

    /// `status` is the requester's.
    #[cold]
    fn new(report: Report, status: Status, reason: impl ToString) -> Self {
        Self(Box::new((report, Failure { status, reason: reason.to_string() })))
    }
}

impl From<AccessError> for ResponderError {
    /// An rkey does not allow the request.
    #[cold]
    fn from(error: AccessError) -> Self {
        Self::new(Report::Event(EventKind::QpAccessError), Status::RemoteAccess, error)
    }
}

impl From<ResponderError> for Refusal {
    fn from(error: ResponderError) -> Self {
        Self::Error(error)
    }
}

/// The error for a request that needs a right which the QP does not give. On UC, dropping one
/// that would do nothing is the same as carrying it out.
#[cold]
fn forbid(qp: &Qp, need: Access, does_nothing: bool) -> Result<(), ResponderError> {
    if does_nothing && qp.parts.kind == QpType::Uc {
        return Ok(());
    }
    // A DCT has no such attribute.
    let has_no_resources = need != Access::REMOTE_WRITE
        && qp.attributes.responder_resources == 0
        && qp.parts.kind != QpType::Dct;
    Err(ResponderError::invalid(match has_no_resources {
        true => "its max_dest_rd_atomic is 0, so it serves no reads or atomics; with librdmacm, \
                 set responder_resources and initiator_depth in both ends' rdma_conn_param"
            .into(),
        false => format!("its qp_access_flags lack {need}"),
    }))
}

#[inline(always)]
fn place_send(
    qp: &Qp,
    objects: &Objects,
    request: &Request,
    Segment { offset, payload, .. }: Segment<'_>,
) -> Result<(), ResponderError> {
    if u64::from(request.length) > qp.receive.room {
        return Err(too_long(qp, request.length));
    }
    // So short a message is always one segment.
    if request.length <= qp.receive.short_limit && qp.receive.divert(payload) {
        return Ok(());
    }
    let pd = objects.receive_queues[qp.parts.receive_queue].pd;
    objects.keys.scatter(pd, qp.receive.sges(), offset as usize, payload).map_err(|error| {
        let report = Report::Receive(Status::LocalProtection);
        ResponderError::new(report, Status::RemoteOperation, format!("the receive's {error}"))
    })
}

#[cold]
fn too_long(qp: &Qp, length: u32) -> ResponderError {
    let size = match qp.parts.kind {
        QpType::Ud => {
            let length = length as usize - RouteHeader::LEN;
            format!("the datagram has {length} bytes, and 40 more go before it")
        }
        _ => format!("the message has {length} bytes"),
    };
    let reason = format!("{size}, but the receive has room for {}", qp.receive.room);
    let report = Report::Receive(Status::LocalLength);
    ResponderError::new(report, Status::RemoteInvalidRequest, reason)
}

#[inline(always)]
fn access_memory(
    qp: &Qp,
    objects: &Objects,
    request: &Request,
    Segment { offset, payload, .. }: Segment<'_>,
) -> Result<Response, ResponderError> {
    let Some(asked) = request.key_use(qp.parts.pd, qp.parts.number) else {
        return Ok(Response::Empty);
    };
    let place = objects.keys.resolve(asked).map_err(|error| deny(qp, *request, error))?;
    match request.opcode {
        Opcode::Read => Ok(Response::Memory(asked)),
        Opcode::Atomic(_) if !request.is_aligned() => Err(misaligned(asked.address)),
        Opcode::Atomic(atomic) => {
            let held = place.update(|word| atomic.apply(word)).map_err(AccessError::from)?;
            let held = held.ok_or_else(|| misaligned(asked.address))?;
            Ok(if let Atomic::Write(_) = atomic { Response::Empty } else { Response::Value(held) })
        }
        _ if payload.is_empty() => Ok(Response::Empty),
        _ => {
            place.part(offset as usize, payload.len()).write(payload).map_err(AccessError::from)?;
            Ok(Response::Empty)
        }
    }
}

/// An rkey does not allow `request`. If the packet at fault has an immediate, a connection reports
/// that through the receive which it took. Only a write's last packet has one.
#[cold]
fn deny(qp: &Qp, request: Request, error: AccessError) -> ResponderError {
    let is_one_packet = request.length <= qp.attributes.path_mtu.bytes();
    let is_connection = matches!(qp.parts.kind, QpType::Rc | QpType::XrcRecv);
    match request.takes_receive() && is_one_packet && is_connection {
        true => {
            ResponderError::new(Report::Receive(Status::LocalAccess), Status::RemoteAccess, error)
        }
        false => error.into(),
    }
}

#[inline(never)]
fn invalidate(qp: &Qp, objects: &mut Objects, key: Key) -> Result<(), ResponderError> {
    let status = Status::RemoteInvalidRequest;
    let invalidated =
        windows::invalidate(&mut objects.keys.registry(), qp.parts.pd, qp.parts.number, key);
    invalidated.map_err(|error| ResponderError::new(Report::Receive(status), status, error))?;
    objects.changed_keys.push(KeyIndex::of(key));
    Ok(())
}

#[cold]
fn misaligned(address: u64) -> ResponderError {
    ResponderError::invalid(format!(
        "an atomic needs an address that is aligned to 8 bytes, not {address:#x}"
    ))
}
