//! The pages of doorbells that a driver allocates one at a time.

use adverb_uverbs::dma::page_size;
use adverb_verbs::{Error, Result};
use slab::Slab;

use super::chip::Chip;
use crate::driver::foreign;
use crate::mlx5::methods::{AllocUar, BLUE_FLAME, UNCACHED};
use crate::model::{Block, DeviceMemory};

/// The firmware's number for the first. Those before it come with a context, or are the kernel's.
const FIRST_PAGE: u32 = 0x400;
/// A BAR of 32 MiB has room for this many.
const MOST: usize = 8192;

/// By their handles.
#[derive(Default)]
pub(super) struct Uars(Slab<Block>);

impl Uars {
    /// Follows the handler of `MLX5_IB_METHOD_UAR_OBJ_ALLOC`.
    pub(super) fn alloc(
        &mut self,
        chip: &Chip,
        memory: &mut DeviceMemory,
        method: &mut AllocUar,
    ) -> Result<()> {
        if method.kind != UNCACHED && (method.kind != BLUE_FLAME || !chip.has_blue_flame) {
            return Err(Error::unsupported(&format!("UARs of type {}", method.kind)));
        }
        if self.0.len() == MOST {
            return Err(Error::exhausted(format!("a context may have {MOST} UARs")));
        }
        let block = memory.allocate(page_size())?;
        (method.key, method.length) = (block.key, page_size() as u32);
        method.handle = self.0.insert(block) as u32;
        method.page = FIRST_PAGE + method.handle;
        Ok(())
    }

    pub(super) fn free(&mut self, handle: u32) -> Result<()> {
        self.0.try_remove(handle as usize).map(drop).ok_or_else(|| foreign("UAR"))
    }

    /// Whether the firmware's number `page` is one of them.
    pub(super) fn has(&self, page: u32) -> bool {
        page.checked_sub(FIRST_PAGE).is_some_and(|handle| self.0.contains(handle as usize))
    }
}
