//! Memory on the device, as Linux's `dm.c` hands it out. A driver maps it from the device file.

use adverb_uverbs::dma::{Area, page_size};
use adverb_verbs::{Access, DeviceMemoryId, Error, Memory, RegionId, RegionSpec, Result, ensure};
use slab::Slab;

use crate::driver::foreign;
use crate::mlx5::abi::AllocDeviceMemory;

/// The pages through which it can be seen. Each allocation has its own.
pub const PAGES: usize = 256;
/// Lengths are rounded up to this.
const UNIT: u64 = 64;
/// The logarithm of the strictest alignment.
const MAX_ALIGNMENT: u32 = 12;

pub(super) struct OnDevice {
    pages: Area,
    /// The bytes that the chip has.
    size: u64,
    allocations: Slab<Allocation>,
}

struct Allocation {
    first_page: usize,
    length: u64,
    regions: Vec<RegionId>,
}

impl Allocation {
    fn end_page(&self) -> usize {
        self.first_page + (self.length as usize).div_ceil(page_size())
    }
}

impl OnDevice {
    pub(super) fn new(pages: Area, size: u64) -> Self {
        Self { pages, size, allocations: Slab::new() }
    }

    /// `mlx5_ib_alloc_dm` and `mlx5_cmd_alloc_memic`. It keeps whatever it held before.
    pub(super) fn allocate(&mut self, method: &mut AllocDeviceMemory) -> Result<()> {
        let AllocDeviceMemory { length, alignment, kind, .. } = *method;
        if self.size == 0 || kind.is_some_and(|kind| kind != 0) {
            return Err(Error::unsupported("this type of device memory"));
        }
        ensure!(length != 0, "length must be at least 1");
        ensure!(alignment <= MAX_ALIGNMENT, "device memory cannot be aligned to 2^{alignment}");
        let taken: u64 =
            self.allocations.iter().map(|(_, it)| it.length.next_multiple_of(UNIT)).sum();
        let free = self.size - taken;
        let first_page = (length <= free).then(|| self.find_pages(length)).flatten();
        let first_page = first_page.ok_or_else(|| {
            Error::exhausted(format!("the device has no room for {length} bytes, with {free} free"))
        })?;
        let allocation = Allocation { first_page, length, regions: Vec::new() };
        (method.handle, method.page) =
            (self.allocations.insert(allocation) as u32, first_page as u16);
        Ok(())
    }

    /// The first of enough free pages for `length` bytes.
    fn find_pages(&self, length: u64) -> Option<usize> {
        let count = (length as usize).div_ceil(page_size());
        (0..=PAGES.checked_sub(count)?).find(|&first| {
            let is_clear =
                |it: &Allocation| it.end_page() <= first || first + count <= it.first_page;
            self.allocations.iter().all(|(_, it)| is_clear(it))
        })
    }

    /// `uverbs_free_dm`.
    pub(super) fn free(&mut self, id: DeviceMemoryId) -> Result<()> {
        if !self.get(id)?.regions.is_empty() {
            return Err(Error::busy("a region still lies in the device memory"));
        }
        self.allocations.remove(id.0 as usize);
        Ok(())
    }

    /// `mlx5_ib_reg_dm_mr`.
    pub(super) fn locate(
        &self,
        id: DeviceMemoryId,
        offset: u64,
        spec: &RegionSpec,
    ) -> Result<Memory> {
        let (allocation, length) = (self.get(id)?, spec.length);
        ensure!(
            offset.checked_add(length).is_some_and(|end| end <= allocation.length),
            "{length} bytes at offset {offset} do not fit in {} bytes of device memory",
            allocation.length
        );
        let refused = spec.access - (Access::LOCAL_WRITE | Access::REMOTE | Access::ZERO_BASED);
        ensure!(refused.is_empty(), "a region of device memory cannot have {refused}");
        let start = self.pages.address() as usize + allocation.first_page * page_size();
        Ok(Memory::Host { address: start + offset as usize })
    }

    pub(super) fn add_region(&mut self, region: RegionId, spec: &RegionSpec) {
        if let Memory::Device { id, .. } = spec.memory {
            self.allocations[id.0 as usize].regions.push(region);
        }
    }

    pub(super) fn remove_region(&mut self, region: RegionId) {
        self.allocations.iter_mut().for_each(|(_, it)| it.regions.retain(|&known| known != region));
    }

    fn get(&self, id: DeviceMemoryId) -> Result<&Allocation> {
        self.allocations.get(id.0 as usize).ok_or_else(|| foreign("device memory"))
    }
}
