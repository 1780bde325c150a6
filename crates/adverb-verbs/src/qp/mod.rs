//! Queue pairs: their kinds, their attributes, their states, and what may be posted to them.

mod attributes;
mod posting;
mod transition;

pub use attributes::*;
pub use posting::*;
pub use transition::*;

use crate::{CqId, DcKey, Error, Operations, PdId, Result, SrqId, Token, XrcdId};

abi_enum! {
    /// A queue pair's transport.
    pub enum QpType {
        /// Reliable connection.
        Rc = 2 => "RC",
        /// Unreliable connection.
        Uc = 3 => "UC",
        /// Unreliable datagram.
        Ud = 4 => "UD",
        /// Whole Ethernet frames, which reach it by [flow rules](crate::FlowRule).
        Raw = 8 => "RAW_PACKET",
        /// The sending end of an extended reliable connection.
        XrcSend = 9 => "XRC_SEND",
        /// The receiving end of an extended reliable connection: the target.
        XrcRecv = 10 => "XRC_RECV",
        /// mlx5's dynamically connected initiator: reliable and ordered, to any DCT.
        Dci = 252 => "DCI",
        /// mlx5's dynamically connected target, which serves any DCI that has its key.
        Dct = 253 => "DCT",
        /// A work queue: the receiving half of a raw packet queue pair, which an indirection table
        /// feeds. It is ready in RTR. The ABI has separate verbs for it, and no number.
        Wq = 254 => "WQ",
        /// EFA's scalable reliable datagram: acknowledged, but with no connection and no order.
        Srd = 255 => "SRD",
    }
}

impl QpType {
    /// The type that the ABI numbers `raw`. Its number for a driver's own type gives SRD.
    pub fn from_abi(raw: u32) -> Option<Self> {
        Self::from_raw(raw).filter(|&kind| kind != Self::Wq && !kind.is_dynamic())
    }

    /// Its number in the ABI, where the types that are a driver's own share one.
    pub const fn abi_number(self) -> u8 {
        if self.is_dynamic() { Self::Srd as u8 } else { self as u8 }
    }

    /// Whether requests are acknowledged and retried.
    #[inline]
    pub const fn is_reliable(self) -> bool {
        !matches!(self, Self::Uc | Self::Ud | Self::Raw | Self::Wq)
    }

    /// Whether it has one peer.
    pub const fn is_connected(self) -> bool {
        matches!(self, Self::Rc | Self::Uc | Self::XrcSend | Self::XrcRecv)
    }

    /// Whether each request names its destination by an address handle.
    #[inline]
    pub const fn is_datagram(self) -> bool {
        matches!(self, Self::Ud | Self::Srd)
    }

    /// Whether it is either end of DC.
    #[inline]
    pub const fn is_dynamic(self) -> bool {
        matches!(self, Self::Dci | Self::Dct)
    }

    /// The operations that the transport defines.
    pub const fn operations(self) -> Operations {
        let local = Operations::LOCAL_INV.union(Operations::BIND_MW);
        match self {
            Self::Rc | Self::XrcSend => Operations::STANDARD.difference(Operations::TSO),
            Self::Dci => Operations::CARRYING.union(Operations::FETCHING).union(local),
            Self::Uc => Operations::CARRYING.union(local),
            Self::Ud => Operations::SEND.union(Operations::SEND_WITH_IMM),
            Self::Srd => Operations::CARRYING
                .difference(Operations::SEND_WITH_INV)
                .union(Operations::RDMA_READ),
            Self::Raw => Operations::SEND.union(Operations::TSO),
            Self::XrcRecv | Self::Dct | Self::Wq => Operations::empty(),
        }
    }
}

abi_enum! {
    /// A queue pair's state.
    #[derive(Default)]
    pub enum QpState {
        /// New, or wiped clean.
        #[default]
        Reset = 0 => "RESET",
        /// It accepts receives, but takes no messages.
        Init = 1 => "INIT",
        /// Ready to receive.
        Rtr = 2 => "RTR",
        /// Ready to send.
        Rts = 3 => "RTS",
        /// Its send queue finishes what it has started, and starts nothing.
        Sqd = 4 => "SQD",
        /// Its send queue has failed; an unreliable queue pair still receives.
        Sqe = 5 => "SQE",
        /// It has failed, and flushes every request.
        Error = 6 => "ERR",
    }
}

impl QpState {
    /// Whether a queue pair in this state takes messages.
    #[inline]
    pub const fn receives(self) -> bool {
        matches!(self, Self::Rtr | Self::Rts | Self::Sqd | Self::Sqe)
    }

    /// The states of a work queue, in the order in which the ABI numbers them.
    pub const OF_WQ: [Self; 3] = [Self::Reset, Self::Rtr, Self::Error];

    /// The state of a work queue that the ABI numbers `raw`.
    pub fn of_wq(raw: u32) -> Result<Self> {
        let state = Self::OF_WQ.get(raw as usize).copied();
        state.ok_or_else(|| Error::invalid(format!("a work queue's state cannot be {raw}")))
    }
}

/// The sizes of a queue pair's queues.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QpCapacities {
    /// The most requests in the send queue.
    pub max_send_wr: u32,
    /// The most requests in the receive queue.
    pub max_recv_wr: u32,
    /// The most SGEs in a send.
    pub max_send_sge: u32,
    /// The most SGEs in a receive.
    pub max_recv_sge: u32,
    /// The most bytes in an inline request.
    pub max_inline_data: u32,
}

/// A queue pair to create. Which handles it needs depends on its type.
#[derive(Clone, Copy, Debug)]
pub struct QpSpec {
    /// The value that its events carry.
    pub token: Token,
    /// Its transport.
    pub kind: QpType,
    /// Its protection domain. An XRC target has none.
    pub pd: Option<PdId>,
    /// The domain of an XRC target.
    pub xrcd: Option<XrcdId>,
    /// Where sends complete.
    pub send_cq: Option<CqId>,
    /// Where receives complete.
    pub recv_cq: Option<CqId>,
    /// The queue that it takes receives from in place of its own.
    pub srq: Option<SrqId>,
    /// The least sizes that it must have.
    pub capacities: QpCapacities,
    /// Whether every send is signaled.
    pub signal_all: bool,
    /// Operations that it must support, or not be created. It may support more.
    pub required: Operations,
    /// Whether it is spared the multicast datagrams that it sent itself.
    pub block_own_multicast: bool,
    /// Whether the frames that it receives lose their VLAN tag, which their completions then have.
    pub strip_vlan: bool,
    /// Whether a datagram that is too long for its receive is dropped, and the receive kept.
    /// Otherwise the device decides. Only the software NIC heeds this.
    pub drop_long_datagrams: bool,
    /// The longest header of a request that is cut into segments.
    pub max_tso_header: u16,
    /// The key of a DCT.
    pub dc_key: DcKey,
}

impl QpSpec {
    /// One of type `kind`, with no handles, sizes or options yet.
    pub fn new(kind: QpType) -> Self {
        Self {
            token: Token::default(),
            kind,
            pd: None,
            xrcd: None,
            send_cq: None,
            recv_cq: None,
            srq: None,
            capacities: QpCapacities::default(),
            signal_all: false,
            required: Operations::empty(),
            block_own_multicast: false,
            strip_vlan: false,
            drop_long_datagrams: false,
            max_tso_header: 0,
            dc_key: DcKey::default(),
        }
    }
}
