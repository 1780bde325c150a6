//! The driver's parts of the commands, from `rdma/bnxt_re-abi.h`.

use adverb_uverbs::method::{DRIVERS_OWN as OWN, Method, Role, Value};
use adverb_uverbs::{layouts, methods};

/// The number by which methods name the kernel's driver.
pub const DRIVER: u32 = 6;
/// In [`OpenContext::understood`]: the driver can wrap a ring at any size.
pub const WRAPS_ANYWHERE: u64 = 1 << 0;
/// In [`OpenContext::understood`]: the driver can pack sends of any size.
pub const PACKS_SENDS: u64 = 1 << 1;
/// In [`ContextOpened::features`].
pub const HAS_CHIP: u64 = 1 << 0;
/// In [`ContextOpened::features`].
pub const HAS_MODE: u64 = 1 << 1;
/// In [`ContextOpened::features`]: a context can have a page to push sends through.
pub const PUSH_PAGE: u64 = 1 << 2;
/// In [`ContextOpened::features`]: drivers must slow down when the doorbell FIFO fills.
pub const PACING: u64 = 1 << 3;
/// In [`ContextOpened::features`]: the kernel rounds no ring up to a power of two.
pub const EXACT_DEPTHS: u64 = 1 << 4;
/// In [`ContextOpened::features`]: the device retransmits by itself, from a table of messages.
pub const MSN_TABLE: u64 = 1 << 6;
/// As [`ContextOpened::mode`].
pub const VARIABLE: u32 = 1;
/// In the `features` of a CQ or an SRQ: arming must echo two bits that its latest event left in a page.
pub const TOGGLE_PAGE: u64 = 1 << 0;
/// As [`AllocPage::kind`].
pub const FOR_PUSH: u64 = 0;
/// As [`AllocPage::kind`]: the device's register that gives the room in its doorbell FIFO.
pub const FOR_FIFO: u64 = 1;
/// As [`AllocPage::kind`]: the kernel's page of [`pacing`] values.
pub const FOR_PACING: u64 = 2;
/// As [`FindToggle::kind`].
pub const OF_CQ: u64 = 0;
/// As [`FindToggle::kind`].
pub const OF_SRQ: u64 = 1;
/// Where the page with key zero holds the number of the latest address handle.
pub const AH_NUMBER_AT: usize = 0x10;

/// Where each word of the pacing page lies, from Linux's `struct bnxt_qplib_db_pacing_data`.
pub mod pacing {
    /// How many doorbells in 65,536 must look at the FIFO first.
    pub const SHARE: usize = 0;
    /// The doorbells in the FIFO above which a driver waits.
    pub const WAIT_ABOVE: usize = 4;
    /// Those above which it alerts the kernel, or zero for never.
    pub const ALERT_ABOVE: usize = 8;
    pub const FIFO_DEPTH: usize = 12;
    /// The bits of the register that give the room in the FIFO.
    pub const ROOM_MASK: usize = 16;
    pub const ROOM_SHIFT: usize = 20;
    /// Where the register lies in the device's BAR.
    pub const REGISTER_AT: usize = 24;
}

layouts! {
    OpenContext[8] { understood: u64 }
    ContextOpened[48] {
        device: u32, max_qp: u32, page_size: u32, cqe_size: u32, max_cqe: u32, reserved: u32,
        features: u64, chip: u16, revision: [u8; 6], mode: u32, padding: u32,
    }
    PdAllocated[16] { number: u32, doorbell_index: u32, doorbell_key: u64 }

    CreateCq[24] { ring: u64, handle: u64, comp_mask: u64 }
    CqCreated[24] { number: u32, tail: u32, phase: u32, reserved: u32, features: u64 }
    ResizeCq[8] { ring: u64 }

    /// The device puts `handle` in each of its CQEs.
    CreateQp[40] {
        send_ring: u64, recv_ring: u64, handle: u64, comp_mask: u64, send_slots: u32, reserved: u32,
    }
    QpCreated[8] { number: u32, reserved: u32 }

    CreateSrq[16] { ring: u64, handle: u64 }
    SrqCreated[16] { number: u32, reserved: u32, features: u64 }
}

methods! {
    /// Push doorbells name the page by its `index`.
    AllocPage = (OWN, OWN), OWN, "allocating a page of the device" {
        Made handle: u32, Given kind: u64, Answer index: u32, Answer key: u64, Answer length: u32,
    }
    FindToggle = (OWN + 2, OWN), OWN, "finding a toggle page" {
        Made handle: u32, Given kind: u64, Given queue: u32, Answer key: u64, Answer offset: u32,
        Answer length: u32,
    }
    ReleaseToggle = (OWN + 2, OWN + 1), OWN, "releasing a toggle page" { Named handle: u32 }
}

/// Tells the kernel that the doorbell FIFO is close to overflowing.
#[derive(Default)]
pub struct Alert;

impl Method for Alert {
    const NUMBERS: (u16, u16) = (OWN + 1, OWN);
    const DOING: &str = "reporting congested doorbells";

    fn attributes(&mut self) -> impl Iterator<Item = (u16, Role, &mut dyn Value)> {
        std::iter::empty()
    }
}
