//! The structs and ioctls of `ib_user_mad.h`, and the MAD itself.

use zerocopy::{FromBytes, Immutable, IntoBytes, big_endian as be};

/// The version in `/sys/class/infiniband_mad/abi_version`.
pub const ABI_VERSION: u32 = 5;

/// `struct ib_user_mad_hdr`, which comes before each MAD that is read or written.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Envelope {
    pub agent: u32,
    pub status: u32,
    pub timeout_ms: u32,
    pub retries: u32,
    pub length: u32,
    pub qp: be::U32,
    pub qkey: be::U32,
    pub lid: be::U16,
    pub service_level: u8,
    pub path_bits: u8,
    pub has_grh: u8,
    pub gid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub gid: [u8; 16],
    pub flow_label: be::U32,
    pub pkey_index: u16,
    pub reserved: [u8; 6],
}

impl Envelope {
    /// Its size on a file that has not asked for the P_Key index.
    pub const OLD_SIZE: usize = std::mem::offset_of!(Self, pkey_index);
}

/// `struct ib_user_mad_reg_req`.
#[derive(FromBytes)]
#[repr(C)]
pub struct Registration {
    _agent: u32,
    pub methods: [u8; 16],
    pub qp: u8,
    pub class: u8,
    pub class_version: u8,
    pub oui: [u8; 3],
    _rmpp_version: u8,
}

/// `struct ib_user_mad_reg_req2`.
#[derive(FromBytes)]
#[repr(C)]
pub struct Registration2 {
    _agent: u32,
    pub qp: u32,
    pub class: u8,
    pub class_version: u8,
    pub flags: u32,
    pub methods: [u8; 16],
    pub oui: u32,
    _rmpp_version: u8,
}

/// The ioctls of a umad file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Ioctl {
    /// `IB_USER_MAD_REGISTER_AGENT`.
    Register = 0xc01c_1b01,
    /// `IB_USER_MAD_UNREGISTER_AGENT`.
    Unregister = 0x4004_1b02,
    /// `IB_USER_MAD_ENABLE_PKEY`.
    EnablePkey = 0x0000_1b03,
    /// `IB_USER_MAD_REGISTER_AGENT2`.
    Register2 = 0xc028_1b04,
}

impl Ioctl {
    /// The one with this request number.
    #[inline]
    pub fn from_number(number: u32) -> Option<Self> {
        let all = [Self::Register, Self::Unregister, Self::EnablePkey, Self::Register2];
        all.into_iter().find(|&ioctl| ioctl as u32 == number)
    }

    /// The bytes that its argument points to.
    pub fn argument_size(self) -> usize {
        self as usize >> 16 & 0x3fff
    }
}

/// A management datagram (InfiniBand volume 1, section 13.4.2).
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Mad {
    pub base_version: u8,
    pub class: u8,
    pub class_version: u8,
    pub method: u8,
    pub status: be::U16,
    pub hop_pointer: u8,
    pub hop_count: u8,
    /// The upper half of the transaction id, which names the agent that asked.
    pub requester: be::U32,
    pub transaction: be::U32,
    pub attribute: be::U16,
    _reserved: [u8; 2],
    pub modifier: be::U32,
    /// What the class puts before its data.
    pub class_header: [u8; 40],
    pub data: [u8; 192],
}

impl Mad {
    pub const COMMON_HEADER: usize = 24;

    pub const GET: u8 = 1;
    pub const SET: u8 = 2;
    const TRAP_REPRESS: u8 = 7;
    const RESPONSE: u8 = 0x80;

    pub const LID_ROUTED: u8 = 0x01;
    pub const PERFORMANCE: u8 = 0x04;
    pub const DIRECTED_ROUTE: u8 = 0x81;

    pub fn is_response(&self) -> bool {
        self.method & Self::RESPONSE != 0 || self.method == Self::TRAP_REPRESS
    }

    pub fn is_smp(class: u8) -> bool {
        matches!(class, Self::LID_ROUTED | Self::DIRECTED_ROUTE)
    }

    /// Whether a class is of the second range for vendors, whose MADs have an OUI.
    pub fn has_oui(class: u8) -> bool {
        (0x30..=0x4f).contains(&class)
    }

    pub fn oui(&self) -> u32 {
        // It follows the RMPP header and a reserved byte.
        self.class_header[13..16].iter().fold(0, |oui, &byte| oui << 8 | u32::from(byte))
    }

    /// The response to this get or set, with some data or the reason that there is none.
    pub fn response(&self, outcome: Result<[u8; 192], Refusal>) -> Self {
        const RETURNING: u16 = 1 << 15;
        let direction = if self.class == Self::DIRECTED_ROUTE { RETURNING } else { 0 };
        let status = outcome.err().map_or(0, |refusal| refusal as u16) | direction;
        let data = outcome.unwrap_or(self.data);
        Self { method: Self::GET | Self::RESPONSE, status: status.into(), data, ..*self }
    }
}

/// The status of a request that is refused (section 13.4.7).
#[derive(Clone, Copy)]
pub enum Refusal {
    BadVersion = 1 << 2,
    Unsupported = 3 << 2,
    InvalidValue = 7 << 2,
}

const _: () = assert!(size_of::<Envelope>() == 64 && size_of::<Mad>() == 256);
const _: () = assert!(size_of::<Registration>() == 28 && size_of::<Registration2>() == 40);
