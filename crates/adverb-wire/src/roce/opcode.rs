//! The opcode of the base transport header (InfiniBand volume 1, section 9.2.1).

use adverb_verbs::{Immediate, Key, QpType};

/// The transport service: the opcode's top three bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Service {
    /// Reliable connection.
    #[default]
    Rc = 0x00,
    /// Unreliable connection.
    Uc = 0x20,
    /// Unreliable datagram.
    Ud = 0x60,
    /// Extended reliable connection.
    Xrc = 0xa0,
    /// Scalable reliable datagram. EFA's own format is not public, so this is adverb's, in the range
    /// that the standard leaves to manufacturers.
    Srd = 0xc0,
}

/// What a packet asks or answers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Op {
    /// Part of a send.
    #[default]
    Send,
    /// Part of an RDMA write.
    Write,
    /// A request for an RDMA read.
    Read,
    /// A compare and swap.
    CompareSwap,
    /// A fetch and add.
    FetchAdd,
    /// An atomic write. Its payload is the word, and an empty read response answers it.
    AtomicWrite,
    /// Part of the data of a read.
    ReadResponse,
    /// An ACK or a NAK.
    Acknowledge,
    /// The result of an atomic.
    AtomicAcknowledge,
    /// A CNP: packets of the QP that it is for have met congestion (annex A17.9.3).
    Congestion,
}

/// The opcode of a CNP, which is of no service.
const CNP: u8 = 0x81;

/// Where a packet is in its message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Place {
    /// More follow.
    First,
    /// Neither first nor last.
    Middle,
    /// Others came before.
    Last,
    /// It is the whole message.
    #[default]
    Only,
}

/// What the last packet of a message may carry besides its payload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Rider {
    /// Nothing.
    #[default]
    None,
    /// An immediate.
    Immediate(Immediate),
    /// A key to invalidate.
    Invalidate(Key),
}

impl From<QpType> for Service {
    /// UD is the nearest to those that send no RoCE packets, and RC to DC, whose own are not public.
    #[inline]
    fn from(kind: QpType) -> Self {
        match kind {
            QpType::Rc | QpType::Dci | QpType::Dct => Self::Rc,
            QpType::Uc => Self::Uc,
            QpType::Ud | QpType::Raw | QpType::Wq => Self::Ud,
            QpType::Srd => Self::Srd,
            QpType::XrcSend | QpType::XrcRecv => Self::Xrc,
        }
    }
}

impl Op {
    /// Whether it is for a responder to carry out.
    #[inline]
    pub fn is_request(self) -> bool {
        !self.is_response() && self != Self::Congestion
    }

    /// Whether a responder sends it.
    #[inline]
    pub fn is_response(self) -> bool {
        matches!(self, Self::ReadResponse | Self::Acknowledge | Self::AtomicAcknowledge)
    }

    #[inline]
    pub(super) fn has_payload(self) -> bool {
        matches!(self, Self::Send | Self::Write | Self::AtomicWrite | Self::ReadResponse)
    }
}

impl Place {
    /// The place of a packet that is, or is not, the first and the last.
    #[inline]
    pub fn new(first: bool, last: bool) -> Self {
        match (first, last) {
            (true, false) => Self::First,
            (false, false) => Self::Middle,
            (false, true) => Self::Last,
            (true, true) => Self::Only,
        }
    }

    /// Whether it begins a message.
    #[inline]
    pub fn is_first(self) -> bool {
        matches!(self, Self::First | Self::Only)
    }

    /// Whether it ends a message.
    #[inline]
    pub fn is_last(self) -> bool {
        matches!(self, Self::Last | Self::Only)
    }
}

/// Writes the table of the low five bits once, for both directions.
macro_rules! opcodes {
    ($($code:literal => $op:ident $place:ident $rider:ident $(($blank:expr))?,)+) => {
        #[inline]
        fn low_bits(op: Op, place: Place, rider: Rider) -> Option<u8> {
            match (op, place, rider) {
                $((Op::$op, Place::$place, Rider::$rider { .. }) => Some($code),)+
                _ => None,
            }
        }

        #[inline]
        fn meaning(low_bits: u8) -> Option<(Op, Place, Rider)> {
            match low_bits {
                $($code => Some((Op::$op, Place::$place, Rider::$rider $(($blank))?)),)+
                _ => None,
            }
        }
    };
}

opcodes! {
    0x00 => Send First None,
    0x01 => Send Middle None,
    0x02 => Send Last None,
    0x03 => Send Last Immediate(Immediate::default()),
    0x04 => Send Only None,
    0x05 => Send Only Immediate(Immediate::default()),
    0x06 => Write First None,
    0x07 => Write Middle None,
    0x08 => Write Last None,
    0x09 => Write Last Immediate(Immediate::default()),
    0x0a => Write Only None,
    0x0b => Write Only Immediate(Immediate::default()),
    0x0c => Read Only None,
    0x0d => ReadResponse First None,
    0x0e => ReadResponse Middle None,
    0x0f => ReadResponse Last None,
    0x10 => ReadResponse Only None,
    0x11 => Acknowledge Only None,
    0x12 => AtomicAcknowledge Only None,
    0x13 => CompareSwap Only None,
    0x14 => FetchAdd Only None,
    0x16 => Send Last Invalidate(Key::default()),
    0x17 => Send Only Invalidate(Key::default()),
    0x1d => AtomicWrite Only None,
}

#[inline]
pub(super) fn encode(service: Service, op: Op, place: Place, rider: Rider) -> u8 {
    match op {
        Op::Congestion => CNP,
        _ => service as u8 | low_bits(op, place, rider).expect("the operation has such a packet"),
    }
}

/// The rider comes back blank.
#[inline]
pub(super) fn decode(opcode: u8) -> Option<(Service, Op, Place, Rider)> {
    let (op, place, rider) = meaning(opcode & 0x1f)?;
    let service = match opcode {
        0x00..=0x1f => Service::Rc,
        0x20..=0x2b => Service::Uc,
        0x64..=0x65 => Service::Ud,
        0xa0..=0xbf => Service::Xrc,
        0xc0..=0xd1 => Service::Srd,
        CNP => return Some((Service::default(), Op::Congestion, Place::Only, Rider::None)),
        _ => return None,
    };
    Some((service, op, place, rider))
}
