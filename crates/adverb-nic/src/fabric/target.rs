//! The state of an XRC target, which outlives the process that created it.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use adverb_verbs::{
    Access, AddressVector, Gid, GlobalRoute, Lid, Mtu, Psn, QpAttributes, QpNumber, QpState,
};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

#[repr(C, align(128))]
pub struct TargetRecord {
    domain: AtomicU64,
    state: AtomicU32,
    psn: AtomicU32,
    attributes: [AtomicU64; 7],
}

/// The attributes that a target has, as plain numbers.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Stored {
    access: u32,
    peer: u32,
    send_psn: u32,
    recv_psn: u32,
    flow_label: u32,
    lid: u16,
    pkey_index: u16,
    gid: [u8; 16],
    port: u8,
    path_mtu: u8,
    timeout: u8,
    min_rnr_timer: u8,
    responder_resources: u8,
    path_port: u8,
    service_level: u8,
    source_path_bits: u8,
    static_rate: u8,
    is_global: u8,
    source_index: u8,
    hop_limit: u8,
    traffic_class: u8,
    padding: [u8; 3],
}

impl TargetRecord {
    /// Makes it a new target in a domain, or with zero, none.
    pub fn create(&self, domain: u64) {
        self.set_attributes(&QpAttributes::default());
        self.domain.store(domain, Ordering::Release);
    }

    pub fn domain(&self) -> u64 {
        self.domain.load(Ordering::Acquire)
    }

    /// The sequence number that it expects next.
    pub fn psn(&self) -> Psn {
        Psn(self.psn.load(Ordering::Relaxed))
    }

    pub fn set_psn(&self, psn: Psn) {
        self.psn.store(psn.0, Ordering::Relaxed);
    }

    pub fn set_state(&self, state: QpState) {
        self.state.store(state as u32, Ordering::Release);
    }

    pub fn attributes(&self) -> QpAttributes {
        let state = QpState::from_raw(self.state.load(Ordering::Acquire)).unwrap_or(QpState::Error);
        let stored: Stored =
            transmute!(self.attributes.each_ref().map(|word| word.load(Ordering::Relaxed)));
        QpAttributes {
            state,
            access: Access::from_bits_retain(stored.access),
            pkey_index: stored.pkey_index,
            port: stored.port,
            path: stored.path(),
            path_mtu: Mtu::from_raw(stored.path_mtu.into()).unwrap_or_default(),
            peer: QpNumber(stored.peer),
            send_psn: Psn(stored.send_psn),
            recv_psn: Psn(stored.recv_psn),
            timeout: stored.timeout,
            min_rnr_timer: stored.min_rnr_timer,
            responder_resources: stored.responder_resources,
            ..QpAttributes::default()
        }
    }

    pub fn set_attributes(&self, attributes: &QpAttributes) {
        let words: [u64; 7] = transmute!(Stored::new(attributes));
        for (cell, word) in self.attributes.iter().zip(words) {
            cell.store(word, Ordering::Relaxed);
        }
        self.set_state(attributes.state);
    }
}

impl Stored {
    fn new(attributes: &QpAttributes) -> Self {
        let (path, route) = (attributes.path, attributes.path.global.unwrap_or_default());
        Self {
            access: attributes.access.bits(),
            peer: attributes.peer.0,
            send_psn: attributes.send_psn.0,
            recv_psn: attributes.recv_psn.0,
            flow_label: route.flow_label,
            lid: path.lid.0,
            pkey_index: attributes.pkey_index,
            gid: route.destination.0,
            port: attributes.port,
            path_mtu: attributes.path_mtu as u8,
            timeout: attributes.timeout,
            min_rnr_timer: attributes.min_rnr_timer,
            responder_resources: attributes.responder_resources,
            path_port: path.port,
            service_level: path.service_level,
            source_path_bits: path.source_path_bits,
            static_rate: path.static_rate,
            is_global: path.global.is_some().into(),
            source_index: route.source_index,
            hop_limit: route.hop_limit,
            traffic_class: route.traffic_class,
            padding: [0; 3],
        }
    }

    fn path(&self) -> AddressVector {
        let Self { source_index, flow_label, hop_limit, traffic_class, .. } = *self;
        let destination = Gid(self.gid);
        let route = GlobalRoute { destination, source_index, flow_label, hop_limit, traffic_class };
        AddressVector {
            port: self.path_port,
            lid: Lid(self.lid),
            global: (self.is_global != 0).then_some(route),
            service_level: self.service_level,
            source_path_bits: self.source_path_bits,
            static_rate: self.static_rate,
        }
    }
}
