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
    small: [u8; 16],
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
        let [
            port,
            mtu,
            timeout,
            min_rnr_timer,
            responder_resources,
            path_port,
            service_level,
            source_path_bits,
            static_rate,
            global,
            source_index,
            hop_limit,
            traffic_class,
            ..,
        ] = stored.small;
        let route = GlobalRoute {
            destination: Gid(stored.gid),
            source_index,
            flow_label: stored.flow_label,
            hop_limit,
            traffic_class,
        };
        let global = (global != 0).then_some(route);
        QpAttributes {
            state,
            access: Access::from_bits_retain(stored.access),
            pkey_index: stored.pkey_index,
            port,
            path: AddressVector {
                port: path_port,
                lid: Lid(stored.lid),
                global,
                service_level,
                source_path_bits,
                static_rate,
            },
            path_mtu: Mtu::from_raw(mtu.into()).unwrap_or_default(),
            peer: QpNumber(stored.peer),
            send_psn: Psn(stored.send_psn),
            recv_psn: Psn(stored.recv_psn),
            timeout,
            min_rnr_timer,
            responder_resources,
            ..QpAttributes::default()
        }
    }

    pub fn set_attributes(&self, attributes: &QpAttributes) {
        let QpAttributes {
            port, path, path_mtu, timeout, min_rnr_timer, responder_resources, ..
        } = *attributes;
        let route = path.global.unwrap_or_default();
        let stored = Stored {
            access: attributes.access.bits(),
            peer: attributes.peer.0,
            send_psn: attributes.send_psn.0,
            recv_psn: attributes.recv_psn.0,
            flow_label: route.flow_label,
            lid: path.lid.0,
            pkey_index: attributes.pkey_index,
            gid: route.destination.0,
            small: [
                port,
                path_mtu as u8,
                timeout,
                min_rnr_timer,
                responder_resources,
                path.port,
                path.service_level,
                path.source_path_bits,
                path.static_rate,
                path.global.is_some().into(),
                route.source_index,
                route.hop_limit,
                route.traffic_class,
                0,
                0,
                0,
            ],
        };
        let words: [u64; 7] = transmute!(stored);
        for (cell, word) in self.attributes.iter().zip(words) {
            cell.store(word, Ordering::Relaxed);
        }
        self.set_state(attributes.state);
    }
}
