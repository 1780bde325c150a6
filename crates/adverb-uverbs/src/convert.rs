//! Between the ABI's structures and the vocabulary of verbs, in both directions.

use adverb_verbs::{
    Access, AddressVector, AsyncEvent, AtomicScope, DeviceAttributes, DeviceCapabilities, Error,
    EventKind, Gid, GlobalRoute, Key, Lid, LinkLayer, Moderation, Mtu, OnDemandOperations,
    OnDemandPaging, PortAttributes, PortState, Psn, QKey, QpAttributes, QpCapacities, QpMask,
    QpNumber, QpState, Result, Sge, Subject, Token,
};

use crate::abi;

macro_rules! device {
    ($($type:ident)::+, $from:ident, $($rest:tt)*) => {
        alike!($($type)::+, $from, [
            max_region_size page_sizes vendor_id part_id hardware_version max_qp max_qp_wr max_sge
            max_read_sge max_cq max_cqe max_region max_pd max_responder_resources
            max_total_responder_resources max_initiator_depth max_window max_multicast_groups
            max_multicast_members max_ah max_srq max_srq_wr max_srq_sge max_pkeys ack_delay ports
        ] $($rest)*)
    };
}

/// The firmware's version is the driver's to spell.
impl From<&abi::DeviceEx> for DeviceAttributes {
    fn from(device: &abi::DeviceEx) -> Self {
        let base = &device.base;
        device! { Self, base,
            guid: u64::from_be(base.guid),
            system_guid: u64::from_be(base.system_guid),
            capabilities: DeviceCapabilities::from_bits_retain(device.capabilities | u64::from(base.capabilities)),
            atomics: AtomicScope::from_raw(base.atomics).unwrap_or_default(),
            clock_khz: device.clock_khz,
            timestamp_mask: device.timestamp_mask,
            raw_packets: device.steering.decode(),
            max_moderation: Moderation { count: device.max_moderation_count, period: device.max_moderation_period },
            on_demand: on_demand(device),
            max_device_memory: device.max_device_memory,
            ..Self::default()
        }
    }
}

impl From<&DeviceAttributes> for abi::DeviceEx {
    fn from(device: &DeviceAttributes) -> Self {
        let base = device! { abi::Device, device,
            guid: device.guid.to_be(),
            system_guid: device.system_guid.to_be(),
            capabilities: device.capabilities.bits() as u32,
            atomics: device.atomics as u32,
            max_total_multicast_members: device.max_multicast_groups.saturating_mul(device.max_multicast_members),
            ..Default::default()
        };
        let OnDemandPaging { implicit, rc, uc, ud, xrc } = device.on_demand.unwrap_or_default();
        let general = u64::from(device.on_demand.is_some()) | u64::from(implicit) << 1;
        let [rc, uc, ud, xrc_on_demand] = [rc, uc, ud, xrc].map(|operations| operations.bits());
        alike!(Self, device, [clock_khz timestamp_mask max_device_memory] base,
            on_demand: abi::OnDemand { general, rc, uc, ud, reserved: 0 },
            xrc_on_demand,
            length: size_of::<Self>() as u32,
            capabilities: device.capabilities.bits(),
            steering: device.raw_packets.map(Into::into).unwrap_or_default(),
            max_moderation_count: device.max_moderation.count,
            max_moderation_period: device.max_moderation.period,
            ..Self::default()
        )
    }
}

impl From<Sge> for abi::Sge {
    fn from(Sge { address, length, key }: Sge) -> Self {
        Self { address, length, key: key.0 }
    }
}

impl From<abi::Sge> for Sge {
    fn from(abi::Sge { address, length, key }: abi::Sge) -> Self {
        Self { address, length, key: Key(key) }
    }
}

fn on_demand(device: &abi::DeviceEx) -> Option<OnDemandPaging> {
    let abi::OnDemand { general, rc, uc, ud, .. } = device.on_demand;
    let [rc, uc, ud, xrc] =
        [rc, uc, ud, device.xrc_on_demand].map(OnDemandOperations::from_bits_truncate);
    (general & 1 != 0).then_some(OnDemandPaging { implicit: general & 2 != 0, rc, uc, ud, xrc })
}

const GLOBAL_ROUTE_REQUIRED: u8 = 1;

macro_rules! port {
    ($from:ident, $($rest:tt)*) => {
        alike!(Self, $from, [
            physical_state max_message_size capabilities width speed gid_table_len pkey_table_len
            qkey_violations
        ] $($rest)*)
    };
}

impl From<&abi::Port> for PortAttributes {
    fn from(port: &abi::Port) -> Self {
        let link_layer =
            LinkLayer::from_raw(port.link_layer.into()).unwrap_or(LinkLayer::Unspecified);
        port! { port,
            state: PortState::from_raw(port.state.into()).unwrap_or(PortState::Down),
            link_layer,
            requires_global_route: port.flags & GLOBAL_ROUTE_REQUIRED != 0 || link_layer == LinkLayer::Ethernet,
            max_mtu: Mtu::from_raw(port.max_mtu.into()).unwrap_or_default(),
            active_mtu: Mtu::from_raw(port.active_mtu.into()).unwrap_or_default(),
            lid: Lid(port.lid),
            sm_lid: Lid(port.sm_lid),
        }
    }
}

impl From<&PortAttributes> for abi::Port {
    fn from(port: &PortAttributes) -> Self {
        port! { port,
            state: port.state as u8,
            link_layer: port.link_layer as u8,
            flags: if port.requires_global_route { GLOBAL_ROUTE_REQUIRED } else { 0 },
            max_mtu: port.max_mtu as u8,
            active_mtu: port.active_mtu as u8,
            lid: port.lid.0,
            sm_lid: port.sm_lid.0,
            virtual_lanes: 1,
            ..Self::default()
        }
    }
}

macro_rules! paths {
    ($($type:ty),+) => {$(
        impl From<&$type> for AddressVector {
            fn from(path: &$type) -> Self {
                let route = alike!(GlobalRoute, path, [source_index flow_label hop_limit traffic_class]
                    destination: Gid(path.gid));
                alike!(Self, path, [port service_level source_path_bits static_rate]
                    lid: Lid(path.lid), global: (path.is_global != 0).then_some(route))
            }
        }

        impl From<&AddressVector> for $type {
            fn from(path: &AddressVector) -> Self {
                let route = path.global.unwrap_or_default();
                let global = alike!(Self, route, [source_index flow_label hop_limit traffic_class]
                    gid: route.destination.0, ..Self::default());
                alike!(Self, path, [port service_level source_path_bits static_rate]
                    lid: path.lid.0, is_global: path.global.is_some().into(), ..global)
            }
        }
    )+};
}
paths!(abi::Address, abi::Path);

macro_rules! capacities {
    ($($from:ty => $to:ty),+) => {$(
        impl From<$from> for $to {
            fn from(from: $from) -> Self {
                alike!(Self, from, [max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline_data])
            }
        }
    )+};
}
capacities!(abi::Capacities => QpCapacities, QpCapacities => abi::Capacities);

macro_rules! attributes {
    ($($type:ident)::+, $from:ident, $($rest:tt)*) => {
        alike!($($type)::+, $from, [
            pkey_index port timeout retry_count rnr_retry min_rnr_timer initiator_depth
            responder_resources
        ] $($rest)*)
    };
}

impl From<&QpAttributes> for abi::Attributes {
    fn from(qp: &QpAttributes) -> Self {
        attributes! { Self, qp,
            state: qp.state as u8,
            current_state: qp.current_state as u8,
            drain: (qp.notify_drained || qp.draining).into(),
            access: qp.access.bits(),
            qkey: qp.qkey.0,
            path_mtu: qp.path_mtu as u8,
            peer: qp.peer.0,
            send_psn: qp.send_psn.0,
            recv_psn: qp.recv_psn.0,
            ..Self::default()
        }
    }
}

impl abi::Attributes {
    /// The attributes of a queue pair with this `path`. What is out of range becomes the default.
    pub fn with_path(&self, path: AddressVector) -> QpAttributes {
        attributes! { QpAttributes, self,
            path,
            state: QpState::from_raw(self.state.into()).unwrap_or_default(),
            current_state: QpState::from_raw(self.current_state.into()).unwrap_or_default(),
            access: Access::from_bits_retain(self.access),
            qkey: QKey(self.qkey),
            path_mtu: Mtu::from_raw(self.path_mtu.into()).unwrap_or_default(),
            peer: QpNumber(self.peer),
            send_psn: Psn(self.send_psn),
            recv_psn: Psn(self.recv_psn),
            ..QpAttributes::default()
        }
    }
}

impl From<&abi::Qp> for QpAttributes {
    fn from(qp: &abi::Qp) -> Self {
        Self { draining: qp.attributes.drain != 0, ..qp.attributes.with_path((&qp.path).into()) }
    }
}

impl TryFrom<&abi::ModifyQp> for QpAttributes {
    type Error = Error;

    fn try_from(request: &abi::ModifyQp) -> Result<Self> {
        let abi::Attributes { state, drain, .. } = request.attributes;
        if request.mask & QpMask::STATE.bits() != 0 && QpState::from_raw(state.into()).is_none() {
            return Err(Error::invalid(format!("{state} is not a QP state")));
        }
        Ok(Self {
            notify_drained: drain != 0,
            ..request.attributes.with_path((&request.path).into())
        })
    }
}

impl abi::Event {
    /// The event, unless it is of a kind unknown here.
    pub fn decode(&self) -> Option<AsyncEvent> {
        use EventKind::*;
        let (kind, token) = (EventKind::from_raw(self.kind)?, Token(self.subject));
        let subject = match kind {
            CqError => Subject::Cq(token),
            SrqError | SrqLimitReached => Subject::Srq(token),
            WqFatal => Subject::Wq(token),
            QpFatal | QpRequestError | QpAccessError | Established | SqDrained | PathMigrated
            | PathMigrationError | LastRequestReached => Subject::Qp(token),
            PortActive | PortError | LidChange | PkeyChange | SmChange | ClientReregister
            | GidChange => Subject::Port(self.subject as u8),
            DeviceFatal => Subject::Device,
        };
        Some(AsyncEvent { kind, subject })
    }
}

impl From<AsyncEvent> for abi::Event {
    fn from(event: AsyncEvent) -> Self {
        let subject = match event.subject {
            Subject::Cq(token) | Subject::Qp(token) | Subject::Srq(token) | Subject::Wq(token) => {
                token.0
            }
            Subject::Port(port) => port.into(),
            Subject::Device => 0,
        };
        Self { subject, kind: event.kind as u32, reserved: 0 }
    }
}
