//! Memory on the device, which the driver maps and copies through.

use std::collections::HashMap;
use std::sync::Arc;

use adverb_sys::fork::Generation;
use adverb_sys::lock::Lock;
use adverb_uverbs::Channel;
use adverb_uverbs::dma::{Direction, DmaBuffer, Register, page_size};
use adverb_uverbs::method::FreeDeviceMemory;
use adverb_verbs::provider::DeviceMemory;
use adverb_verbs::{DeviceMemoryId, Error, Result, ensure};

use super::NUMBER;
use crate::driver::foreign;
use crate::mlx5::abi::{AllocDeviceMemory, Page};

/// The device takes only accesses of whole words of this size.
const WORD: usize = size_of::<u32>();

/// A context's allocations.
#[derive(Clone, Default)]
pub struct Allocations(Arc<Lock<HashMap<DeviceMemoryId, Mapped>>>);

#[derive(Clone)]
struct Mapped {
    pages: Arc<DmaBuffer>,
    start: usize,
    length: u64,
}

struct Allocation {
    id: DeviceMemoryId,
    channel: Arc<dyn Channel>,
    all: Allocations,
    generation: Generation,
}

impl Allocations {
    pub fn allocate(
        &self,
        channel: &Arc<dyn Channel>,
        length: u64,
        most: u64,
    ) -> Result<Box<dyn DeviceMemory>> {
        if most == 0 {
            return Err(Error::unsupported("device memory"));
        }
        ensure!((1..=most).contains(&length), "length is {length}, but must be from 1 to {most}");
        let request = AllocDeviceMemory { length, ..Default::default() };
        // SAFETY: it names no memory.
        let made = unsafe { channel.perform(NUMBER, request) }?;
        let (id, start) = (DeviceMemoryId(made.handle), made.start as usize % page_size());
        let key = Page::DeviceMemory.offset_of(made.page) as u64;
        let pages = channel.map(key, start + length as usize, Direction::Both);
        let pages = pages.inspect_err(|_| drop(free(&**channel, id)))?;
        // The device keeps what an earlier owner left.
        for offset in (0..length as usize).step_by(WORD) {
            pages.register(start + offset)?.write(0);
        }
        self.0.lock().insert(id, Mapped { pages, start, length });
        let (channel, generation) = (channel.clone(), Generation::current());
        Ok(Box::new(Allocation { id, channel, all: self.clone(), generation }))
    }

    /// Where an allocation is mapped, and its length.
    pub fn place(&self, id: DeviceMemoryId) -> Result<(u64, u64)> {
        self.get(id).map(|mapped| (mapped.pages.address() + mapped.start as u64, mapped.length))
    }

    fn get(&self, id: DeviceMemoryId) -> Result<Mapped> {
        self.0.lock().get(&id).cloned().ok_or_else(|| foreign("device memory"))
    }
}

fn free(channel: &dyn Channel, id: DeviceMemoryId) -> Result<()> {
    // SAFETY: it names no memory.
    unsafe { channel.perform(NUMBER, FreeDeviceMemory { handle: id.0 }) }.map(drop)
}

impl Allocation {
    /// The words that hold `count` bytes at `offset`.
    fn words(&self, offset: u64, count: usize) -> Result<impl Iterator<Item = Register>> {
        self.generation.check()?;
        let Mapped { pages, start, length } = self.all.get(self.id)?;
        if offset.checked_add(count as u64).is_none_or(|end| end > length) {
            let reason = format!("{count} bytes at offset {offset} do not fit in {length}");
            return Err(Error::new(libc::EFAULT, reason));
        }
        let offset = offset as usize;
        ensure!(
            (offset | count).is_multiple_of(WORD),
            "device memory is copied in multiples of 4 bytes, not {count} bytes at offset {offset}"
        );
        Ok((offset..offset + count).step_by(WORD).flat_map(move |at| pages.register(start + at)))
    }
}

impl DeviceMemory for Allocation {
    fn id(&self) -> DeviceMemoryId {
        self.id
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        for (word, bytes) in self.words(offset, bytes.len())?.zip(bytes.as_chunks().0) {
            word.write(u32::from_ne_bytes(*bytes));
        }
        Ok(())
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        for (word, bytes) in self.words(offset, bytes.len())?.zip(bytes.as_chunks_mut().0) {
            *bytes = word.read().to_ne_bytes();
        }
        Ok(())
    }

    fn destroy(&self) -> Result<()> {
        self.generation.check()?;
        // The handle may be given out again at once, so it leaves the table in the same step.
        let mut all = self.all.0.lock();
        free(&*self.channel, self.id).map(|()| _ = all.remove(&self.id))
    }
}
