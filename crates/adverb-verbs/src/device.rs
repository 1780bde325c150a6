//! What a device and its ports say about themselves.

use bitflags::bitflags;

use crate::{AddressVector, Lid, Moderation, RawPackets, Result, ensure};

/// What is known of a device before it is opened.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    /// The name that programs select it by.
    pub name: String,
    /// The node GUID.
    pub guid: u64,
    /// The family of protocols that it speaks.
    pub transport: Transport,
}

abi_enum! {
    /// A family of RDMA protocols.
    pub enum Transport {
        /// InfiniBand's transport layer, which RoCE shares.
        Ib = 0 => "InfiniBand",
        /// RDMA over TCP.
        Iwarp = 1 => "iWARP",
        /// A vendor's own.
        Unspecified = 4 => "unspecified",
    }
}

bitflags! {
    /// Optional features of a device.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct DeviceCapabilities: u64 {
        /// It counts datagrams that had the wrong Q_Key.
        const BAD_QKEY_CNTR = 1 << 2;
        /// A modification may state the queue pair's current state.
        const CURR_QP_STATE_MOD = 1 << 7;
        /// It raises an event when a port becomes active.
        const PORT_ACTIVE_EVENT = 1 << 10;
        /// It reports a system image GUID.
        const SYS_IMAGE_GUID = 1 << 11;
        /// Its responder sends receiver-not-ready NAKs.
        const RC_RNR_NAK_GEN = 1 << 12;
        /// Shared receive queues can be resized.
        const SRQ_RESIZE = 1 << 13;
        /// Memory windows of type 1.
        const MEM_WINDOW = 1 << 17;
        /// The XRC transport.
        const XRC = 1 << 20;
        /// Local invalidate, and send with invalidate.
        const MEM_MGT_EXTENSIONS = 1 << 21;
        /// Memory windows of type 2, tied to a queue pair and a protection domain.
        const MEM_WINDOW_TYPE_2B = 1 << 24;
        /// Raw packet queue pairs fill in checksums, and check them.
        const RAW_IP_CSUM = 1 << 26;
        /// Flow rules.
        const MANAGED_FLOW_STEERING = 1 << 29;
        /// Atomic writes.
        const ATOMIC_WRITE = 1 << 40;
        // A device may report any other bit of the ABI.
        const _ = !0;
    }

    /// The operations that may touch on-demand memory, on one transport.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct OnDemandOperations: u32 {
        /// Sending from it.
        const SEND = 1 << 0;
        /// Receiving into it.
        const RECV = 1 << 1;
        /// RDMA writes.
        const WRITE = 1 << 2;
        /// RDMA reads.
        const READ = 1 << 3;
        /// Atomics.
        const ATOMIC = 1 << 4;
        /// Receiving into it through a shared receive queue.
        const SRQ_RECV = 1 << 5;
        /// Atomic writes.
        const ATOMIC_WRITE = 1 << 7;
    }
}

/// A device's support for regions whose pages need not exist when they are registered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OnDemandPaging {
    /// Whether one region may cover the whole address space.
    pub implicit: bool,
    /// What works on reliable connections.
    pub rc: OnDemandOperations,
    /// What works on unreliable connections.
    pub uc: OnDemandOperations,
    /// What works with datagrams.
    pub ud: OnDemandOperations,
    /// What works on XRC.
    pub xrc: OnDemandOperations,
}

abi_enum! {
    /// What a device's atomic operations are atomic against.
    #[derive(Default)]
    pub enum AtomicScope {
        /// It has none.
        #[default]
        None = 0 => "ATOMIC_NONE",
        /// Its own other atomics.
        Device = 1 => "ATOMIC_HCA",
        /// The processor's too.
        Global = 2 => "ATOMIC_GLOB",
    }
}

/// The rates that a device can hold a send queue to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RateLimits {
    /// The lowest, in kbit/s.
    pub least: u32,
    /// The highest, in kbit/s.
    pub most: u32,
    /// The types of queue pair that can have one, each as the bit of its number.
    pub types: u32,
}

/// A device's identity, features and limits. A limit of zero means that the feature is absent.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceAttributes {
    /// The firmware's version.
    pub firmware: String,
    /// The node GUID.
    pub guid: u64,
    /// The GUID shared by the devices of one system.
    pub system_guid: u64,
    /// The vendor's identifier.
    pub vendor_id: u32,
    /// The vendor's number for this part.
    pub part_id: u32,
    /// The hardware revision.
    pub hardware_version: u32,
    /// How many ports it has.
    pub ports: u8,
    /// How many completion vectors a completion queue can choose from.
    pub completion_vectors: u32,
    /// Its optional features.
    pub capabilities: DeviceCapabilities,
    /// The reach of its atomics.
    pub atomics: AtomicScope,
    /// Its support for on-demand paging.
    pub on_demand: Option<OnDemandPaging>,
    /// Its support for Ethernet frames.
    pub raw_packets: Option<RawPackets>,
    /// Its support for rate limits.
    pub rate_limits: Option<RateLimits>,
    /// The most that it can moderate a completion queue's events.
    pub max_moderation: Moderation,
    /// The rate of the clock that stamps completions, in kHz.
    pub clock_khz: u64,
    /// The valid bits of a completion's timestamp.
    pub timestamp_mask: u64,
    /// The longest that it takes to acknowledge, as an exponent of 4.096 µs.
    pub ack_delay: u8,
    /// The page sizes that it can map, one bit each.
    pub page_sizes: u64,
    /// The longest region, in bytes.
    pub max_region_size: u64,
    /// Bytes of device memory.
    pub max_device_memory: u64,
    /// The most protection domains.
    pub max_pd: u32,
    /// The most memory regions.
    pub max_region: u32,
    /// The most memory windows.
    pub max_window: u32,
    /// The most address handles.
    pub max_ah: u32,
    /// The most completion queues.
    pub max_cq: u32,
    /// The most CQEs in a completion queue.
    pub max_cqe: u32,
    /// The most queue pairs.
    pub max_qp: u32,
    /// The most requests in a send or receive queue.
    pub max_qp_wr: u32,
    /// The most SGEs in a request.
    pub max_sge: u32,
    /// The most SGEs in an RDMA read.
    pub max_read_sge: u32,
    /// The most reads and atomics that one queue pair may have outstanding.
    pub max_initiator_depth: u32,
    /// The most reads and atomics that one queue pair may be serving.
    pub max_responder_resources: u32,
    /// The most reads and atomics that the whole device may be serving.
    pub max_total_responder_resources: u32,
    /// The most shared receive queues.
    pub max_srq: u32,
    /// The most requests in a shared receive queue.
    pub max_srq_wr: u32,
    /// The most SGEs in a shared receive.
    pub max_srq_sge: u32,
    /// The most multicast groups.
    pub max_multicast_groups: u32,
    /// The most queue pairs attached to one group.
    pub max_multicast_members: u32,
    /// The most entries in a P_Key table.
    pub max_pkeys: u16,
}

abi_enum! {
    /// The largest payload of one packet.
    #[derive(Default, PartialOrd, Ord)]
    pub enum Mtu {
        /// 256 bytes.
        #[default]
        Mtu256 = 1 => "256",
        /// 512 bytes.
        Mtu512 = 2 => "512",
        /// 1,024 bytes.
        Mtu1024 = 3 => "1024",
        /// 2,048 bytes.
        Mtu2048 = 4 => "2048",
        /// 4,096 bytes.
        Mtu4096 = 5 => "4096",
    }
}

impl Mtu {
    /// The size in bytes.
    pub const fn bytes(self) -> u32 {
        128 << self as u32
    }
}

abi_enum! {
    /// The logical state of a port.
    pub enum PortState {
        /// There is no link.
        Down = 1 => "DOWN",
        /// The link is up, and awaits the subnet manager.
        Init = 2 => "INIT",
        /// It is configured, and may receive.
        Armed = 3 => "ARMED",
        /// It carries traffic.
        Active = 4 => "ACTIVE",
    }
}

abi_enum! {
    /// What a port is plugged into.
    pub enum LinkLayer {
        /// A vendor's own network.
        Unspecified = 0 => "Unknown",
        /// An InfiniBand subnet.
        InfiniBand = 1 => "InfiniBand",
        /// Ethernet.
        Ethernet = 2 => "Ethernet",
    }
}

/// A port's state and addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortAttributes {
    /// Its logical state.
    pub state: PortState,
    /// Its physical state, as the ABI encodes it; 5 is "link up".
    pub physical_state: u8,
    /// What it is plugged into.
    pub link_layer: LinkLayer,
    /// Whether every address vector needs a global route.
    pub requires_global_route: bool,
    /// The largest MTU that it supports.
    pub max_mtu: Mtu,
    /// The MTU in use.
    pub active_mtu: Mtu,
    /// The longest message, in bytes.
    pub max_message_size: u32,
    /// Its LID.
    pub lid: Lid,
    /// The subnet manager's LID.
    pub sm_lid: Lid,
    /// Its capability mask, as the ABI encodes it.
    pub capabilities: u32,
    /// The number of lanes, as the ABI encodes it.
    pub width: u8,
    /// The speed of a lane, as the ABI encodes it.
    pub speed: u8,
    /// Entries in its GID table, counting empty ones.
    pub gid_table_len: u32,
    /// Entries in its P_Key table.
    pub pkey_table_len: u16,
    /// Datagrams dropped for having the wrong Q_Key.
    pub qkey_violations: u32,
}

impl PortAttributes {
    /// Checks that this port can send along `path`.
    pub fn check_path(&self, path: &AddressVector) -> Result<()> {
        let (port, entries) = (path.port, self.gid_table_len);
        let Some(route) = &path.global else {
            ensure!(
                !self.requires_global_route,
                "port {port} is {} and needs a GRH: set is_global to 1, grh.dgid to the peer's \
                 GID and grh.sgid_index to an index below {entries}",
                self.link_layer
            );
            return Ok(());
        };
        let index = u32::from(route.source_index);
        ensure!(index < entries, "grh.sgid_index is {index}, but port {port} has {entries} GIDs");
        Ok(())
    }
}
