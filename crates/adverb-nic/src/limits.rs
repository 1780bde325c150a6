//! What a device can do, and how much of it.

use std::env;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use adverb_sys::kernel_copy::read_on_demand;
use adverb_sys::span::Span;
use adverb_verbs::{
    AtomicScope, DeviceAttributes, DeviceCapabilities, Error, Moderation, OnDemandOperations,
    OnDemandPaging, Operations, QpAttributes, QpCapacities, QpType, RawPackets, Result, ensure,
};

use crate::port::{GUID, device_guid};
use crate::{Config, Link};

pub const MAX_SRD_SEND: u32 = 9 << 10;
pub const MAX_QP: u32 = 1 << 16;
pub const MAX_WR: u32 = 1 << 15;
pub const MAX_SRQ_WR: u32 = 1 << 18;
pub const MAX_SRQ: u32 = 1 << 16;
pub const MAX_RECEIVE_QUEUES: u32 = MAX_QP + MAX_SRQ;
pub const MAX_SGE: u32 = 32;
pub const MAX_INLINE: u32 = 1024;
/// NICs grant this much to a queue pair that asks for less, and some programs rely on it.
const LEAST_INLINE: u32 = 64;
pub const MAX_CQE: u32 = (1 << 22) - 1;
/// As on a ConnectX.
pub const MAX_MODERATION: Moderation = Moderation { count: u16::MAX, period: 0xfff };
/// Regions and windows together.
pub const MAX_KEYS: u32 = 1 << 18;
/// Of each other kind of object.
pub const MAX_OBJECTS: u32 = 1 << 18;
pub const MAX_DEVICE_MEMORY: u64 = 1 << 24;
pub const MAX_GROUPS: u32 = 1024;
pub const MAX_GROUP_MEMBERS: u32 = 256;
/// A jumbo frame, with its headers.
pub const MAX_FRAME: usize = 9216;
pub const MAX_TSO: u32 = 256 << 10;
pub const MAX_TSO_HEADER: u16 = 512;
pub const MAX_TABLE_SIZE: u32 = 2048;

const RAW_PACKETS: RawPackets = RawPackets {
    max_tso: MAX_TSO,
    max_wq: MAX_QP,
    max_tables: MAX_OBJECTS,
    max_table_size: MAX_TABLE_SIZE,
};

/// The reads that an SRD queue pair may have outstanding.
pub const SRD_READS: u8 = 64;
/// SRD's wait after finding no receive: 0.64 ms.
pub const SRD_RNR_TIMER: u8 = 12;

/// On iWARP a send that finds no receive ends the connection. But a program that has been posting
/// receives may only be waiting for a processor, so it first gets this many nanoseconds.
pub const IWARP_RECEIVE_WAIT: u64 = 500_000_000;
/// The longest that a program which sees a write in its memory is given to reply, in nanoseconds.
pub const REPLY_TIME: u64 = 100_000;

static HAS_TIMEOUT_FLOOR: AtomicBool = AtomicBool::new(true);

/// How long a requester goes on without progress before it fails, in nanoseconds.
///
/// A ConnectX raises a short timeout to about half a second, and programs have come to rely on that.
/// The project's own tests of failure set `ADVERB_TEST_NO_TIMEOUT_FLOOR`, to end sooner.
pub fn retry_limit(attributes: &QpAttributes) -> u64 {
    const FLOOR: u64 = 4096 << 17;
    let Some(timeout) = attributes.ack_timeout() else { return u64::MAX };
    let floor = if HAS_TIMEOUT_FLOOR.load(Relaxed) { FLOOR } else { 0 };
    (u64::from(attributes.retry_count) + 1) * floor.max(timeout.as_nanos() as u64)
}

/// Reads the variable that [`retry_limit`] heeds.
pub fn read_timeout_floor() {
    HAS_TIMEOUT_FLOOR.store(env::var_os("ADVERB_TEST_NO_TIMEOUT_FLOOR").is_none(), Relaxed);
}

/// What the device can do.
pub fn device_attributes(config: &Config) -> DeviceAttributes {
    let (link, mut all) = (config.link, common_attributes(device_guid(config.index), config.ports));
    all.on_demand = check_on_demand().ok().map(|()| on_demand(link));
    if link == Link::Iwarp {
        all.capabilities -= DeviceCapabilities::XRC
            | DeviceCapabilities::RC_RNR_NAK_GEN
            | DeviceCapabilities::ATOMIC_WRITE;
        (all.atomics, all.max_ah) = (AtomicScope::None, 0);
        (all.max_multicast_groups, all.max_multicast_members) = (0, 0);
    }
    if link == Link::Roce {
        all.capabilities |=
            DeviceCapabilities::RAW_IP_CSUM | DeviceCapabilities::MANAGED_FLOW_STEERING;
        all.raw_packets = Some(RAW_PACKETS);
    }
    all
}

fn common_attributes(guid: u64, ports: u8) -> DeviceAttributes {
    DeviceAttributes {
        firmware: env!("CARGO_PKG_VERSION").into(),
        guid,
        system_guid: guid,
        vendor_id: (GUID >> 40) as u32,
        part_id: 1,
        hardware_version: 0,
        ports,
        completion_vectors: 8,
        capabilities: DeviceCapabilities::BAD_QKEY_CNTR
            | DeviceCapabilities::CURR_QP_STATE_MOD
            | DeviceCapabilities::PORT_ACTIVE_EVENT
            | DeviceCapabilities::SYS_IMAGE_GUID
            | DeviceCapabilities::RC_RNR_NAK_GEN
            | DeviceCapabilities::SRQ_RESIZE
            | DeviceCapabilities::MEM_WINDOW
            | DeviceCapabilities::MEM_WINDOW_TYPE_2B
            | DeviceCapabilities::MEM_MGT_EXTENSIONS
            | DeviceCapabilities::XRC
            | DeviceCapabilities::ATOMIC_WRITE,
        atomics: AtomicScope::Global,
        on_demand: None,
        raw_packets: None,
        rate_limits: None,
        max_moderation: MAX_MODERATION,
        clock_khz: 1_000_000,
        timestamp_mask: u64::MAX,
        ack_delay: 15,
        page_sizes: !0xfff,
        max_region_size: u64::MAX,
        max_device_memory: MAX_DEVICE_MEMORY,
        max_pd: MAX_OBJECTS,
        max_region: MAX_KEYS,
        max_window: MAX_KEYS,
        max_ah: MAX_OBJECTS,
        max_cq: MAX_OBJECTS,
        max_cqe: MAX_CQE,
        max_qp: MAX_QP,
        max_qp_wr: MAX_WR,
        max_sge: MAX_SGE,
        max_read_sge: MAX_SGE,
        max_initiator_depth: 128,
        max_responder_resources: 128,
        max_total_responder_resources: 128 * MAX_QP,
        max_srq: MAX_SRQ,
        max_srq_wr: MAX_SRQ_WR,
        max_srq_sge: MAX_SGE,
        max_multicast_groups: MAX_GROUPS,
        max_multicast_members: MAX_GROUP_MEMBERS,
        max_pkeys: 1,
    }
}

/// On-demand regions are copied by a system call that some sandboxes refuse.
pub fn check_on_demand() -> std::io::Result<()> {
    let mut byte = [0];
    let byte = Span::from(&mut byte[..]);
    if read_on_demand(byte.address(), byte) { Ok(()) } else { Err(std::io::Error::last_os_error()) }
}

fn on_demand(link: Link) -> OnDemandPaging {
    type Paged = OnDemandOperations;
    let ud = Paged::SEND | Paged::RECV | Paged::SRQ_RECV;
    let uc = ud | Paged::WRITE;
    match link {
        Link::Iwarp => {
            OnDemandPaging { implicit: true, rc: uc | Paged::READ, ..Default::default() }
        }
        _ => OnDemandPaging { implicit: true, rc: Paged::all(), uc, ud, xrc: Paged::all() },
    }
}

pub fn check_tso_header(kind: QpType, asked: u16) -> Result<()> {
    if asked != 0 && kind != QpType::Raw {
        return Err(Error::unsupported(&format!("TSO on {kind}")));
    }
    ensure!(
        asked <= MAX_TSO_HEADER,
        "max_tso_header is {asked}, but the device allows {MAX_TSO_HEADER}"
    );
    Ok(())
}

/// Queues hold a power of two, as they do on a NIC.
pub fn grant_capacities(asked: &QpCapacities, receives: bool) -> Result<QpCapacities> {
    let within = |name: &str, value: u32, limit: u32| -> Result<u32> {
        ensure!(value <= limit, "{name} is {value}, but the device allows {limit}");
        Ok(value)
    };
    let depth = |name, value| {
        within(name, value, MAX_WR)
            .map(|value| if value == 0 { 0 } else { value.next_power_of_two() })
    };
    // No query reports this limit, so programs such as libfabric search for it.
    let inline = within("max_inline_data", asked.max_inline_data, MAX_INLINE);
    Ok(QpCapacities {
        max_send_wr: depth("max_send_wr", asked.max_send_wr)?,
        max_send_sge: within("max_send_sge", asked.max_send_sge, MAX_SGE)?.max(1),
        max_inline_data: inline.map_err(Error::routine)?.max(LEAST_INLINE),
        max_recv_wr: if receives { depth("max_recv_wr", asked.max_recv_wr)? } else { 0 },
        max_recv_sge: if receives {
            within("max_recv_sge", asked.max_recv_sge, MAX_SGE)?.max(1)
        } else {
            0
        },
    })
}

/// What that kind of queue pair can do on this kind of port.
pub fn operations(link: Link, kind: QpType) -> Operations {
    match link {
        Link::Iwarp => {
            let atomics = Operations::FETCHING_ATOMICS | Operations::ATOMIC_WRITE;
            kind.operations() - atomics - Operations::SEND_WITH_IMM
        }
        Link::Ib | Link::Roce => kind.operations(),
    }
}

/// Checks that this kind of port has that kind of queue pair.
pub fn check_offers(link: Link, kind: QpType) -> Result<()> {
    match (link, kind) {
        (Link::Ib, QpType::Raw | QpType::Wq) => {
            Err(Error::unsupported(&format!("{kind} without --link roce")))
        }
        (Link::Ib | Link::Roce, _) | (_, QpType::Rc) => Ok(()),
        _ => Err(Error::unsupported(&format!("{kind} on iWARP"))),
    }
}
