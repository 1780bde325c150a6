//! Umems: memory that a program has registered for its queues to lie in.

use std::sync::Arc;

use adverb_sys::protection;
use adverb_uverbs::dma::{DmaBuffer, page_size};
use adverb_verbs::{Access, Error, Result, ensure};
use slab::Slab;

use super::mailbox::{Field, Input, Refusal};
use crate::driver::foreign;
use crate::mlx5::methods::RegisterUmem;

pub const MAX_UMEMS: u32 = 1 << 20;

/// A umem's id is one more than its handle. Each queue that lies in one holds it.
#[derive(Default)]
pub struct Umems(Slab<Arc<Umem>>);

pub struct Umem {
    address: u64,
    length: u64,
    is_writable: bool,
}

/// A ring or a doorbell record, as a command places it.
pub struct Part {
    /// What it is, for messages.
    pub name: &'static str,
    pub umem: Field,
    pub offset: Field,
    pub length: usize,
    pub alignment: u64,
    /// Whether the device writes it.
    pub is_written: bool,
}

impl Umems {
    /// Follows the handler of `MLX5_IB_METHOD_DEVX_UMEM_REG`, and `ib_umem_get`.
    pub fn register(&mut self, method: &mut RegisterUmem) -> Result<()> {
        let RegisterUmem { address, length, page_sizes, .. } = *method;
        let access = Access::from_bits_retain(method.access.unwrap_or(0));
        let known = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_READ;
        let unknown = access - known - Access::RELAXED_ORDERING;
        ensure!(unknown.is_empty(), "a umem cannot have {unknown}");
        let is_writable = access.contains(Access::LOCAL_WRITE);
        ensure!(
            is_writable || !access.contains(Access::REMOTE_WRITE),
            "IBV_ACCESS_REMOTE_WRITE needs IBV_ACCESS_LOCAL_WRITE"
        );
        if method.dma_buf.is_some() {
            return Err(Error::unsupported("a umem in a dma-buf"));
        }
        let end = address.checked_add(length).filter(|_| length != 0);
        let end =
            end.ok_or_else(|| Error::invalid(format!("a umem cannot have {length} bytes")))?;
        protection::check(address as usize..end as usize, is_writable)?;
        // As in `devx_umem_find_best_pgsize`, for pages of which no two are adjacent.
        let usable = (2 * page_size() as u64 - 1) & !0xfff;
        ensure!(
            page_sizes.is_none_or(|sizes| sizes & usable != 0),
            "pgsz_bitmap lacks the size of a page"
        );
        if self.0.len() == MAX_UMEMS as usize {
            return Err(Error::exhausted(format!("a context may have {MAX_UMEMS} umems")));
        }
        method.handle = self.0.insert(Arc::new(Umem { address, length, is_writable })) as u32;
        method.id = method.handle + 1;
        Ok(())
    }

    pub fn deregister(&mut self, handle: u32) -> Result<()> {
        let umem = self.0.get(handle as usize).ok_or_else(|| foreign("umem"))?;
        if Arc::strong_count(umem) > 1 {
            return Err(Error::busy("a queue or its doorbell record still lies in it"));
        }
        self.0.remove(handle as usize);
        Ok(())
    }

    /// The memory of `part`, and the umem that its queue must hold.
    pub fn find(
        &self,
        input: Input<'_>,
        part: &Part,
    ) -> Result<(Arc<DmaBuffer>, Arc<Umem>), Refusal> {
        let Part { name, length, alignment, .. } = *part;
        let umem = input.get(part.umem).checked_sub(1).and_then(|key| self.0.get(key as usize));
        let umem = umem.ok_or_else(|| Refusal::missing(input, part.umem, "umem"))?;
        let offset = input.wide(part.offset);
        ensure!(
            offset.saturating_add(length as u64) <= umem.length,
            "{name} takes {length} bytes from {} {offset}, but its umem has {}",
            part.offset,
            umem.length
        );
        let address = umem.address + offset;
        ensure!(address.is_multiple_of(alignment), "{name} is not aligned to {alignment} bytes");
        ensure!(
            umem.is_writable || !part.is_written,
            "the device writes {name}, but its umem lacks IBV_ACCESS_LOCAL_WRITE"
        );
        // SAFETY: the umem is lent until it is deregistered, which the queue prevents.
        Ok((unsafe { DmaBuffer::borrowed(address, length) }?, umem.clone()))
    }
}
