//! Opening a context, and handing out its send doorbells.

use std::sync::Arc;

use adverb_uverbs::Call;
use adverb_uverbs::dma::page_size;
use adverb_verbs::{Error, Result, ensure};

use crate::mlx5::abi::{self, RegisterIndex};
use crate::mlx5::model::chip::{self, Chip};
use crate::mlx5::model::null;
use crate::model::Backend;

const MAX_REGISTERS: u32 = 512;
/// Linux allows twice as many, whose pages would lie beyond those that the model maps.
const DYNAMIC_REGISTERS: u32 = 512;
/// What a queue pair is told in place of a doorbell, if it has named its own.
const NO_REGISTER: RegisterIndex = RegisterIndex(1 << 31);

/// A queue pair counts as a user of its doorbell for as long as it keeps this.
pub type Lease = Arc<()>;

/// What Linux keeps for a context.
pub struct Context {
    pub cqe_version: u8,
    /// Whether it was opened for DEVX.
    pub has_devx: bool,
    /// The send doorbells. The first takes no whole WQEs, and those from `first_own` on are never
    /// shared.
    registers: Vec<Lease>,
    first_own: usize,
}

impl Context {
    /// `mlx5_ib_alloc_ucontext`. It allocates no doorbells for a library that does so by methods.
    pub fn open(chip: &Chip, backend: &Backend, call: &mut Call<'_>) -> Result<Self> {
        let request: abi::OpenContext = super::request(call, 16)?;
        if request.flags & !abi::DEVX != 0 || request.comp_mask != 0 || request.reserved != [0; 7] {
            return Err(Error::unsupported("these flags of a context"));
        }
        let has_devx = request.flags & abi::DEVX != 0;
        // `mlx5_ib_devx_create`. Drivers always ask, and then do without.
        if has_devx && !chip.has_devx {
            return Err(Error::invalid("the device has no DEVX").routine());
        }
        let (all, own) = match request.library_capabilities & abi::ALLOCATES_UARS {
            0 => (count_registers(&request)?, request.own_registers),
            _ => (0, 0),
        };
        let context = Self {
            cqe_version: request.max_cqe_version.min(chip.cqe_version),
            has_devx,
            registers: (0..all).map(|_| Lease::default()).collect(),
            first_own: (all - own) as usize,
        };
        let length = size_of::<abi::ContextOpened>().min(call.driver_response.len()) as u32;
        call.answer_driver(&abi::ContextOpened { length, ..context.describe(chip, backend) });
        Ok(context)
    }

    /// `set_ucontext_resp`.
    fn describe(&self, chip: &Chip, backend: &Backend) -> abi::ContextOpened {
        // A larger page would show registers that lie beyond the clock.
        let has_clock = page_size() <= 4096;
        abi::ContextOpened {
            max_qp: 1 << u16::BITS,
            register_size: if chip.has_blue_flame { chip::REGISTER_SIZE } else { 0 },
            registers: self.registers.len() as u32,
            cache_line: 64,
            send_size: chip::MAX_SEND_WQE as u16,
            recv_size: chip::MAX_RECV_WQE as u16,
            max_send_blocks: chip::MAX_RING,
            max_recv_wr: chip::MAX_RING,
            max_srq_wr: chip::MAX_RING,
            ports: backend.ports.into(),
            present: (abi::HAS_CLOCK * u32::from(has_clock))
                | (abi::HAS_NULL_KEY * u32::from(chip.has_null_key)),
            cqe_version: self.cqe_version,
            driver_data: abi::DATA_IN_QUERY_DEVICE | abi::DATA_IN_CREATE_AH,
            least_inline: match (super::device::is_ethernet(backend), chip.needs_inline_header) {
                (false, _) => 0,
                (true, false) => abi::NO_INLINE_HEADER,
                (true, true) => abi::INLINE_ETHERNET_HEADER,
            },
            clock_info_versions: 1,
            page_shift: page_size().ilog2(),
            doorbell_pages_per_page: 1,
            dynamic_registers: self.dynamic_registers(),
            null_key: if chip.has_null_key { null::KEY.0 } else { 0 },
            ..Default::default()
        }
    }

    /// `get_qp_user_index` and `get_srq_user_index`: a queue has an index of 24 bits if CQEs are of
    /// version 1, and otherwise none.
    pub fn index(&self, index: u32) -> Result<Option<u32>> {
        let is_indexed = self.cqe_version != 0;
        let is_valid = if is_indexed { index < abi::NO_INDEX } else { index == abi::NO_INDEX };
        ensure!(is_valid, "a queue's user index cannot be {index:#x}");
        Ok(is_indexed.then_some(index))
    }

    /// `_create_user_qp`: the doorbell that a new queue pair is told of.
    pub fn assign_register(
        &self,
        request: &abi::CreateQp,
    ) -> Result<(RegisterIndex, Option<Lease>)> {
        match request.flags & (abi::NAMES_REGISTER | abi::NAMES_UAR) {
            0 if !self.registers.is_empty() => {
                // `adjust_bfregn`: of the four doorbells in a page, the first two are in use.
                let place = self.choose_register();
                let index = RegisterIndex((place / 2 * 4 + place % 2) as u32);
                Ok((index, Some(self.registers[place].clone())))
            }
            abi::NAMES_REGISTER if request.register < self.dynamic_registers() => {
                Ok((NO_REGISTER, None))
            }
            abi::NAMES_UAR => Ok((NO_REGISTER, None)),
            _ => Err(Error::invalid("the QP names a doorbell that the context lacks")),
        }
    }

    /// Those that a library may map later, unless it allocates UARs by methods.
    fn dynamic_registers(&self) -> u32 {
        if self.registers.is_empty() { 0 } else { DYNAMIC_REGISTERS }
    }

    /// `alloc_bfreg`: a free one of those that are never shared, or else the least used of the others.
    fn choose_register(&self) -> usize {
        let users = |&place: &usize| Arc::strong_count(&self.registers[place]) - 1;
        let own = (self.first_own..self.registers.len()).find(|place| users(place) == 0);
        own.or_else(|| (1..self.first_own).min_by_key(users)).unwrap_or(0)
    }
}

/// `calc_total_bfregs`: whole pages of doorbells, of which at least one can be shared.
fn count_registers(request: &abi::OpenContext) -> Result<u32> {
    let (asked, own) = (request.registers, request.own_registers);
    if asked > MAX_REGISTERS {
        return Err(Error::exhausted(format!("a context may have {MAX_REGISTERS} send doorbells")));
    }
    let all = asked.next_multiple_of(2);
    ensure!(own < all, "a context cannot have {all} send doorbells, of which {own} are not shared");
    Ok(all)
}
