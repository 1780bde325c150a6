//! The commands of `rdma/ib_user_verbs.h`, version 6.
//!
//! A request leaves out the address of its response, which belongs to the [framing](crate::Call).

use crate::Layout;
use crate::steering::*;

/// The version in `/sys/class/infiniband_verbs/abi_version`.
pub const VERSION: u32 = 6;

/// Marks the number of a command that has the extended framing.
pub const EXTENDED: u32 = 1 << 31;

/// Among the changes of a re-registration: the address, length and iova.
pub const CHANGE_RANGE: u32 = 1 << 0;
/// Among the changes of a re-registration: the protection domain.
pub const CHANGE_PD: u32 = 1 << 1;
/// Among the changes of a re-registration: the access.
pub const CHANGE_ACCESS: u32 = 1 << 2;

/// Among the flags of a completion queue: its CQEs have timestamps.
pub const CQ_TIMESTAMPS: u32 = 1 << 0;
/// Among the flags of a completion queue: an overrun is no error.
pub const CQ_IGNORES_OVERRUN: u32 = 1 << 1;
/// Among the changes to a completion queue: its moderation.
pub const CQ_MODERATE: u32 = 1 << 0;
/// Among the flags of a queue pair: it is spared its own multicast.
pub const QP_BLOCKS_OWN_MULTICAST: u32 = 1 << 1;
/// Among the flags of a raw packet queue pair: frames lose their VLAN tags.
pub const QP_STRIPS_VLAN: u32 = 1 << 9;
/// The type of an XRC shared receive queue.
pub const SRQ_XRC: u32 = 1;

/// A request that a kernel answers.
pub trait Command: Layout {
    /// Its number.
    const NUMBER: u32;
    /// What it does, for messages.
    const DOING: &str;
    /// Its answer.
    type Response: Layout;
}

/// A command whose extended form adds flags. The answer to that starts as its own does.
pub trait Extensible: Command {
    /// That form.
    type Extended: Command;

    /// The same request, with `flags`.
    fn extend(self, flags: u32) -> Self::Extended;
}

macro_rules! commands {
    ($($request:ident = $number:expr, $doing:literal -> $response:ty;)+) => {
        $(impl Command for $request {
            const NUMBER: u32 = $number;
            const DOING: &str = $doing;
            type Response = $response;
        })+

        /// The sizes of a command's request and response, without the driver's parts.
        pub(crate) fn sizes(number: u32) -> Option<(usize, usize)> {
            match number {
                $($request::NUMBER => Some((size_of::<$request>(), size_of::<$response>())),)+
                _ => None,
            }
        }
    };
}

commands! {
    GetContext = 0, "opening the device" -> ContextCreated;
    QueryDevice = 1, "querying the device" -> Device;
    QueryDeviceEx = EXTENDED | 1, "querying the device" -> DeviceEx;
    QueryPort = 2, "querying a port" -> Port;
    AllocPd = 3, "allocating a PD" -> u32;
    DeallocPd = 4, "freeing a PD" -> ();
    CreateAh = 5, "creating an address handle" -> u32;
    DestroyAh = 8, "destroying an address handle" -> ();
    RegisterRegion = 9, "registering memory" -> RegionCreated;
    ReregisterRegion = 11, "re-registering memory" -> [u32; 2];
    DeregisterRegion = 13, "deregistering memory" -> ();
    AllocWindow = 14, "allocating a window" -> WindowCreated;
    DeallocWindow = 16, "freeing a window" -> ();
    CreateChannel = 17, "creating a completion channel" -> i32;
    CreateCq = 18, "creating a CQ" -> CqCreated;
    CreateCqEx = EXTENDED | 18, "creating a CQ" -> CqCreatedEx;
    ResizeCq = 19, "resizing a CQ" -> CqResized;
    ModifyCq = EXTENDED | 57, "moderating a CQ" -> ();
    DestroyCq = 20, "destroying a CQ" -> CqDestroyed;
    PollCq = 21, "polling a CQ" -> [u32; 2];
    ArmCq = 23, "arming a CQ" -> ();
    CreateQp = 24, "creating a QP" -> QpCreated;
    CreateQpEx = EXTENDED | 24, "creating a QP" -> QpCreatedEx;
    QueryQp = 25, "querying a QP" -> Qp;
    ModifyQp = 26, "modifying a QP" -> ();
    ModifyQpEx = EXTENDED | 26, "modifying a QP" -> QpModified;
    DestroyQp = 27, "destroying a QP" -> u32;
    PostSend = 28, "posting a send" -> u32;
    Attach = 30, "joining a multicast group" -> ();
    Detach = 31, "leaving a multicast group" -> ();
    CreateSrq = 32, "creating an SRQ" -> SrqCreated;
    ModifySrq = 33, "modifying an SRQ" -> ();
    QuerySrq = 34, "querying an SRQ" -> Srq;
    DestroySrq = 35, "destroying an SRQ" -> u32;
    CreateFlow = EXTENDED | 50, "creating a flow rule" -> FlowCreated;
    DestroyFlow = EXTENDED | 51, "destroying a flow rule" -> ();
    CreateWq = EXTENDED | 52, "creating a work queue" -> WqCreated;
    ModifyWq = EXTENDED | 53, "modifying a work queue" -> ();
    DestroyWq = EXTENDED | 54, "destroying a work queue" -> WqDestroyed;
    CreateTable = EXTENDED | 55, "creating an indirection table" -> TableCreated;
    DestroyTable = EXTENDED | 56, "destroying an indirection table" -> ();
    OpenXrcd = 37, "opening an XRC domain" -> u32;
    CloseXrcd = 38, "closing an XRC domain" -> ();
    CreateXrcSrq = 39, "creating an SRQ" -> SrqCreated;
    OpenQp = 40, "opening a QP" -> QpCreated;
}

layouts! {
    /// Makes the file a context.
    GetContext[0] {}
    /// The answer to [`GetContext`].
    ContextCreated[8] { async_fd: i32, completion_vectors: u32 }

    /// Asks for the original set of attributes.
    QueryDevice[0] {}
    /// The answer to [`QueryDevice`]. The GUIDs are big-endian.
    Device[176] {
        firmware: u64, guid: u64, system_guid: u64, max_region_size: u64, page_sizes: u64,
        vendor_id: u32, part_id: u32, hardware_version: u32, max_qp: u32, max_qp_wr: u32,
        capabilities: u32, max_sge: u32, max_read_sge: u32, max_cq: u32, max_cqe: u32,
        max_region: u32, max_pd: u32, max_responder_resources: u32, max_ee_responder_resources: u32,
        max_total_responder_resources: u32, max_initiator_depth: u32, max_ee_initiator_depth: u32,
        atomics: u32, max_ee: u32, max_rdd: u32, max_window: u32, max_raw_qp: [u32; 2],
        max_multicast_groups: u32, max_multicast_members: u32, max_total_multicast_members: u32,
        max_ah: u32, max_fmr: [u32; 2], max_srq: u32, max_srq_wr: u32, max_srq_sge: u32,
        max_pkeys: u16, ack_delay: u8, ports: u8, reserved: u32,
    }
    /// Asks for all the attributes, and the driver's.
    QueryDeviceEx[8] { comp_mask: u32, reserved: u32 }
    /// The answer to [`QueryDeviceEx`].
    DeviceEx[304] {
        base: Device, comp_mask: u32, length: u32, on_demand: OnDemand, timestamp_mask: u64,
        clock_khz: u64, capabilities: u64, steering: Steering, tag_matching: [u32; 6],
        max_moderation_count: u16, max_moderation_period: u16, padding: u32,
        max_device_memory: u64, xrc_on_demand: u32, reserved: u32,
    }
    /// Whether a device pages on demand (bit 0 of `general`) and has implicit regions (bit 1), and
    /// the operations of each transport that may touch such memory.
    OnDemand[24] { general: u64, rc: u32, uc: u32, ud: u32, reserved: u32 }

    /// An entry of a GID table.
    GidEntry[32] { gid: [u8; 16], index: u32, port: u32, kind: u32, interface: u32 }

    /// Asks for a port's attributes.
    QueryPort[8] { port: u8, reserved: [u8; 7] }
    /// The answer to [`QueryPort`].
    Port[40] {
        capabilities: u32, max_message_size: u32, pkey_violations: u32, qkey_violations: u32,
        gid_table_len: u32, pkey_table_len: u16, lid: u16, sm_lid: u16, state: u8, max_mtu: u8,
        active_mtu: u8, lmc: u8, virtual_lanes: u8, sm_service_level: u8, subnet_timeout: u8,
        init_type_reply: u8, width: u8, speed: u8, physical_state: u8, link_layer: u8, flags: u8,
        reserved: u8,
    }

    /// Allocates a protection domain, and is answered with its handle.
    AllocPd[0] {}
    /// Frees a protection domain.
    DeallocPd[4] { handle: u32 }

    /// A path, as address handles hold it.
    Address[32] {
        gid: [u8; 16], flow_label: u32, source_index: u8, hop_limit: u8, traffic_class: u8,
        reserved: u8, lid: u16, service_level: u8, source_path_bits: u8, static_rate: u8,
        is_global: u8, port: u8, padding: u8,
    }
    /// Creates an address handle, and is answered with its handle.
    CreateAh[48] { token: u64, pd: u32, reserved: u32, address: Address }
    /// Destroys an address handle.
    DestroyAh[4] { handle: u32 }

    /// Lends memory to the device.
    RegisterRegion[32] { address: u64, length: u64, iova: u64, pd: u32, access: u32 }
    /// The answer to [`RegisterRegion`].
    RegionCreated[12] { handle: u32, lkey: u32, rkey: u32 }
    /// Sets the parts of a region that `changes` names, and is answered with its lkey and rkey.
    ReregisterRegion[40] { handle: u32, changes: u32, region: RegisterRegion }
    /// Takes memory back from the device.
    DeregisterRegion[4] { handle: u32 }
    /// Bytes of a region.
    Sge[16] { address: u64, length: u32, key: u32 }
    /// Allocates a memory window.
    AllocWindow[8] { pd: u32, kind: u8, reserved: [u8; 3] }
    /// The answer to [`AllocWindow`].
    WindowCreated[8] { handle: u32, rkey: u32 }
    /// Frees a memory window.
    DeallocWindow[4] { handle: u32 }

    /// Creates a completion channel, and is answered with its file descriptor.
    CreateChannel[0] {}
    /// Creates a completion queue. `channel` is a file descriptor, or -1.
    CreateCq[24] { token: u64, capacity: u32, vector: u32, channel: i32, reserved: u32 }
    /// The answer to [`CreateCq`].
    CqCreated[8] { handle: u32, capacity: u32 }
    /// Creates a completion queue that has flags.
    CreateCqEx[32] { base: CreateCq, flags: u32, reserved: u32 }
    /// The answer to [`CreateCqEx`].
    CqCreatedEx[16] { base: CqCreated, comp_mask: u32, length: u32 }
    /// Resizes a completion queue.
    ResizeCq[8] { handle: u32, capacity: u32 }
    /// The answer to [`ResizeCq`].
    CqResized[8] { capacity: u32, reserved: u32 }
    /// Sets a completion queue's moderation, if `mask` is [`CQ_MODERATE`].
    ModifyCq[16] { handle: u32, mask: u32, count: u16, period: u16, reserved: u32 }
    /// Polls a completion queue through the kernel, and is answered with a count, then CQEs.
    PollCq[8] { handle: u32, limit: u32 }
    /// Arms a completion queue that has no doorbell.
    ArmCq[8] { handle: u32, solicited_only: u32 }
    /// Destroys a completion queue.
    DestroyCq[8] { handle: u32, reserved: u32 }
    /// The answer to [`DestroyCq`]: how many of its events were read.
    CqDestroyed[8] { completion_events: u32, async_events: u32 }

    /// The sizes of a queue pair's queues.
    Capacities[20] {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32,
        max_inline_data: u32,
    }
    /// Creates a queue pair. An XRC target has its domain as its `pd`.
    CreateQp[48] {
        token: u64, pd: u32, send_cq: u32, recv_cq: u32, srq: u32, capacities: Capacities,
        signal_all: u8, kind: u8, has_srq: u8, reserved: u8,
    }
    /// The answer to [`CreateQp`].
    QpCreated[32] { handle: u32, number: u32, capacities: Capacities, reserved: u32 }
    /// Creates a queue pair that has flags. `comp_mask` says whether it has an indirection `table`.
    CreateQpEx[64] { base: CreateQp, comp_mask: u32, flags: u32, table: u32, source_qp: u32 }
    /// The answer to [`CreateQpEx`].
    QpCreatedEx[40] { base: QpCreated, comp_mask: u32, length: u32 }
    /// A path, as queue pairs hold it.
    Path[32] {
        gid: [u8; 16], flow_label: u32, lid: u16, reserved: u16, source_index: u8, hop_limit: u8,
        traffic_class: u8, service_level: u8, source_path_bits: u8, static_rate: u8, is_global: u8,
        port: u8,
    }
    /// The attributes that queries and modifications lay out alike. `drain` asks for the event
    /// in a modification, and reports that draining goes on in a query.
    Attributes[40] {
        qkey: u32, recv_psn: u32, send_psn: u32, peer: u32, access: u32, pkey_index: u16,
        alternate_pkey_index: u16, state: u8, current_state: u8, path_mtu: u8, migration: u8,
        drain: u8, initiator_depth: u8, responder_resources: u8, min_rnr_timer: u8, port: u8,
        timeout: u8, retry_count: u8, rnr_retry: u8, alternate_port: u8, alternate_timeout: u8,
        signal_all: u8, reserved: u8,
    }
    /// Asks for a queue pair's attributes.
    QueryQp[8] { handle: u32, mask: u32 }
    /// The answer to [`QueryQp`].
    Qp[128] {
        path: Path, alternate: Path, capacities: Capacities, attributes: Attributes, reserved: u32,
    }
    /// Sets a queue pair's attributes.
    ModifyQp[112] { path: Path, alternate: Path, handle: u32, mask: u32, attributes: Attributes }
    /// Sets a queue pair's attributes, with room for an answer.
    ModifyQpEx[120] { base: ModifyQp, rate_limit: u32, reserved: u32 }
    /// The answer to [`ModifyQpEx`].
    QpModified[8] { comp_mask: u32, length: u32 }
    /// Destroys a queue pair, and is answered with how many of its events were read.
    DestroyQp[8] { handle: u32, reserved: u32 }
    /// With no requests, it is the doorbell of a device that the kernel emulates.
    PostSend[16] { handle: u32, requests: u32, sges: u32, request_size: u32 }
    /// Joins a multicast group.
    Attach[24] { gid: [u8; 16], handle: u32, lid: u16, reserved: u16 }
    /// Leaves a multicast group.
    Detach[24] { gid: [u8; 16], handle: u32, lid: u16, reserved: u16 }

    /// Creates a shared receive queue.
    CreateSrq[24] { token: u64, pd: u32, max_wr: u32, max_sge: u32, limit: u32 }
    /// The answer to [`CreateSrq`].
    SrqCreated[16] { handle: u32, max_wr: u32, max_sge: u32, number: u32 }
    /// Sets a shared receive queue's size (bit 0 of `mask`) or limit (bit 1).
    ModifySrq[16] { handle: u32, mask: u32, max_wr: u32, limit: u32 }
    /// Asks for a shared receive queue's attributes.
    QuerySrq[8] { handle: u32, reserved: u32 }
    /// The answer to [`QuerySrq`].
    Srq[16] { max_wr: u32, max_sge: u32, limit: u32, reserved: u32 }
    /// Destroys a shared receive queue, and is answered with how many of its events were read.
    DestroySrq[8] { handle: u32, reserved: u32 }

    /// Opens the XRC domain of a file descriptor, or with -1 a private one. `flags` are those of
    /// `open`.
    OpenXrcd[8] { file: i32, flags: i32 }
    /// Closes an XRC domain.
    CloseXrcd[4] { handle: u32 }
    /// Creates a shared receive queue of any type.
    CreateXrcSrq[40] {
        token: u64, kind: u32, pd: u32, max_wr: u32, max_sge: u32, limit: u32, max_tags: u32,
        xrcd: u32, cq: u32,
    }
    /// Opens an XRC target.
    OpenQp[24] { token: u64, xrcd: u32, number: u32, kind: u8, reserved: [u8; 7] }

    /// A record in a context's event file. `subject` is a token, or a port's number.
    Event[16] { subject: u64, kind: u32, reserved: u32 }
}

impl Extensible for CreateCq {
    type Extended = CreateCqEx;

    fn extend(self, flags: u32) -> CreateCqEx {
        CreateCqEx { base: self, flags, reserved: 0 }
    }
}

impl Extensible for CreateQp {
    type Extended = CreateQpEx;

    fn extend(self, flags: u32) -> CreateQpEx {
        CreateQpEx { base: self, flags, ..Default::default() }
    }
}

impl PostSend {
    /// The doorbell of a queue pair. The kernel insists on room for a whole request all the same.
    pub fn doorbell(handle: u32) -> Self {
        Self { handle, requests: 0, sges: 0, request_size: 56 }
    }
}
