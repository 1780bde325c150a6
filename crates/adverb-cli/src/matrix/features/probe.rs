//! Asking a device what it has.

use std::sync::Arc;

use adverb_verbs::QpState::{Init, Reset, Rtr, Rts};
use adverb_verbs::provider::{Context, Device};
use adverb_verbs::*;

pub const CQ: CqSpec = CqSpec {
    token: Token(0),
    capacity: 64,
    channel: None,
    vector: 0,
    timestamps: false,
    ignore_overrun: false,
};
pub const LEAST: QpCapacities = QpCapacities {
    max_send_wr: 1,
    max_recv_wr: 1,
    max_send_sge: 1,
    max_recv_sge: 1,
    max_inline_data: 0,
};

/// An open device. Whatever is made on it goes with its context.
pub struct Probe {
    pub device: DeviceAttributes,
    pub port: PortAttributes,
    pub context: Arc<dyn Context>,
    pub pd: PdId,
    path: AddressVector,
    cq: CqId,
    /// A state that takes sends. On iWARP only a connection leads to RTS.
    posting_state: QpState,
}

impl Probe {
    pub fn new(device: &dyn Device) -> Self {
        let context = device.open().unwrap();
        let (pd, cq) = (context.alloc_pd().unwrap(), context.create_cq(&CQ).unwrap().id());
        let destination = device.gid(1, 0).unwrap().unwrap().gid;
        let global = Some(GlobalRoute { destination, hop_limit: 1, ..GlobalRoute::default() });
        let path = AddressVector { port: 1, global, ..AddressVector::default() };
        let is_iwarp = device.identity().transport == Transport::Iwarp;
        Self {
            posting_state: if is_iwarp { QpState::Error } else { Rts },
            path,
            device: device.attributes().unwrap(),
            port: device.port(1).unwrap(),
            context,
            pd,
            cq,
        }
    }

    pub fn qp(&self, kind: QpType, required: Operations) -> QpSpec {
        QpSpec {
            token: Token(0),
            kind,
            pd: Some(self.pd),
            xrcd: None,
            send_cq: Some(self.cq),
            recv_cq: Some(self.cq),
            srq: None,
            capacities: LEAST,
            signal_all: false,
            required,
            block_own_multicast: false,
            strip_vlan: false,
            drop_long_datagrams: false,
            dc_key: Default::default(),
            max_tso_header: if kind == QpType::Raw { 64 } else { 0 },
        }
    }

    /// A queue pair of its reliable transport.
    pub fn reliable(&self, required: Operations) -> QpSpec {
        self.qp(if self.has(QpType::Rc) { QpType::Rc } else { QpType::Srd }, required)
    }

    pub fn creates(&self, spec: QpSpec) -> bool {
        self.context.create_qp(&spec).map(|qp| qp.destroy().unwrap()).is_ok()
    }

    pub fn has(&self, kind: QpType) -> bool {
        self.creates(self.qp(kind, Operations::empty()))
    }

    /// Programs reach DC only by mlx5's direct verbs.
    pub fn has_dc(&self) -> bool {
        let capacities = QpCapacities { max_recv_wr: 0, max_recv_sge: 0, ..LEAST };
        self.device.vendor_id == adverb_families::mlx5::VENDOR_ID
            && self.creates(QpSpec { capacities, ..self.qp(QpType::Dci, Operations::empty()) })
    }

    /// Whether a queue pair that is connected to itself lets `operation` be posted.
    pub fn takes(&self, operation: Operation) -> bool {
        let spec = self.reliable(Operations::empty());
        let (kind, qp) = (spec.kind, self.context.create_qp(&spec).unwrap());
        let (peer, path) = (qp.number(), self.path);
        for [from, state] in [[Reset, Init], [Init, Rtr], [Rtr, self.posting_state]] {
            let attributes = QpAttributes { state, port: 1, peer, path, ..QpAttributes::default() };
            let mask = Transition::between(kind, from, state).unwrap().required | QpMask::STATE;
            qp.modify(&attributes, mask).unwrap();
        }
        let destination = match kind.is_datagram() {
            true => {
                let ah = self.context.create_ah(self.pd, &path).unwrap();
                Destination::Datagram { ah, qp: peer, qkey: QKey(0) }
            }
            false => Destination::Connected,
        };
        let (flags, sges) = (SendFlags::SIGNALED, &[Sge { length: 8, ..Sge::default() }]);
        let request = SendRequest { id: 0, operation, flags, sges, destination };
        // SAFETY: it is not inline, and its SGE names no region.
        let outcome = unsafe { qp.post_send(&[request], Batch::Prefix) };
        qp.destroy().unwrap();
        outcome.is_ok()
    }

    /// The largest number that it grants in some capacities.
    pub fn most(&self, with: fn(u32) -> QpCapacities) -> u32 {
        let spec = self.reliable(Operations::empty());
        let is_granted = |&number: &u32| self.creates(QpSpec { capacities: with(number), ..spec });
        Vec::from_iter(1..1 << 16).partition_point(is_granted) as u32
    }

    pub fn has_srqs(&self) -> bool {
        let spec = SrqSpec { token: Token(0), pd: self.pd, max_wr: 8, max_sge: 1, xrc: None };
        self.context.create_srq(&spec).is_ok()
    }

    pub fn reregisters(&self) -> bool {
        static BYTE: u8 = 0;
        let memory = Memory::Host { address: (&raw const BYTE).expose_provenance() };
        let iova = (&raw const BYTE).addr() as u64;
        let spec = RegionSpec { pd: self.pd, memory, length: 1, iova, access: Access::empty() };
        // SAFETY: the byte lasts for ever, and the region allows only reading it.
        unsafe { self.context.reregister(self.context.register(&spec).unwrap().id, &spec).is_ok() }
    }
}
