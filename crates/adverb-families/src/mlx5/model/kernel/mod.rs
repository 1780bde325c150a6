//! What Linux's driver makes of each command, after `drivers/infiniband/hw/mlx5` of Linux 7.2.
//!
//! It checks a request, works out the rings that this describes, and pins them. Each rule names the
//! function that has it. None comes from our driver, which these rules judge. Where Linux passes a
//! value on unchecked, the firmware's refusal is here too, as the `EINVAL` that it becomes.

pub mod context;
pub mod cq;
pub mod dc;
pub mod device;
pub mod modify;
pub mod qp;
pub mod srq;

use std::sync::Arc;

use adverb_uverbs::dma::{DmaBuffer, page_size};
use adverb_uverbs::{Call, Layout};
use adverb_verbs::{Result, ensure};

use crate::mlx5::layouts::record;

/// The driver's part of a request, which must have at least `least` bytes.
fn request<T: Layout>(call: &Call<'_>, least: usize) -> Result<T> {
    let length = call.driver_request.len();
    ensure!(length >= least, "the driver's part has {length} bytes, and needs {least}");
    call.driver_request()
}

/// `mlx5_umem_find_best_quantized_pgoff`: the device takes a ring's offset in 64ths of 4 KiB.
fn pin_ring(address: u64, length: usize) -> Result<Arc<DmaBuffer>> {
    ensure!(address.is_multiple_of(64), "the ring at {address:#x} is not aligned to 64 bytes");
    // SAFETY: the command that names a ring lends it for as long as its queue has it.
    unsafe { DmaBuffer::borrowed(address, length) }
}

/// `mlx5_ib_db_map_user_desc`: a doorbell record lies within a page, and all of that is pinned.
fn pin_record(address: u64) -> Result<Arc<DmaBuffer>> {
    let offset = address as usize % page_size();
    ensure!(offset + record::SIZE <= page_size(), "the record at {address:#x} spans two pages");
    // SAFETY: the command that names a record lends it until its queue is destroyed. The view of
    // its page is never used.
    unsafe {
        DmaBuffer::borrowed(address - offset as u64, page_size())?;
        DmaBuffer::borrowed(address, record::SIZE)
    }
}
