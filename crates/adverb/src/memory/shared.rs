//! Memory that peers may read and write while the program does.

use std::ops::{Deref, Range};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::{fmt, slice};

use adverb_verbs::{Access, ensure};

use super::arena::Heap;
use super::{Region, within};
use crate::Result;
use crate::domain::Pd;

const WORD: usize = size_of::<u64>();

/// Memory that peers may read and write at any moment. It offers copies and atomics, and no slices.
///
/// A copy that races with a write may see some of it, but sees each aligned word whole. Peers on the
/// same host map this memory, so their writes, reads and atomics take no system call and none of this
/// process's time.
pub struct SharedMemory {
    region: Region,
    start: NonNull<AtomicU64>,
}

// SAFETY: the region keeps the memory, and this type reaches it only through atomic words. NICs and
// the kernel are outside Rust's model, and the software NIC copies in assembly (`adverb_sys::words`).
unsafe impl Send for SharedMemory {}
// SAFETY: as above.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    pub(crate) fn new(pd: &Arc<Pd>, heap: &Heap, len: usize, access: Access) -> Result<Self> {
        ensure!(len != 0, "shared memory cannot be empty");
        let block = heap.allocate(len, None)?;
        let (start, memory, access) = (block.start(), block.memory(), access | Access::LOCAL_WRITE);
        // SAFETY: the region keeps the block, which the program reaches only through atomics.
        let region = unsafe { Region::new(pd, memory, len, access, Some(Box::new(block))) }?;
        Ok(Self { region, start: start.cast() })
    }

    /// Fills `bytes` from `offset` on. What is read afterwards is at least as new.
    ///
    /// # Panics
    ///
    /// If the range is not within it.
    #[track_caller]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        read(self.words(), self.range(offset, bytes.len()).start, bytes);
        fence(Acquire);
    }

    /// Copies `bytes` to `offset`. Whoever sees them also sees what was written before.
    ///
    /// # Panics
    ///
    /// If the range is not within it.
    #[track_caller]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        fence(Release);
        write(self.words(), self.range(offset, bytes.len()).start, bytes);
    }

    /// A copy of all of it.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len()];
        self.read(0, &mut bytes);
        bytes
    }

    /// The word at byte `offset`. It is atomic against peers' atomics too if the device's
    /// [`atomics`](crate::verbs::DeviceAttributes::atomics) are global, as the software NIC's are.
    ///
    /// # Panics
    ///
    /// If `offset` is not a multiple of 8, or the word is not within it.
    #[inline]
    #[track_caller]
    pub fn atomic(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(WORD), "the offset {offset} is not a multiple of {WORD}");
        &self.words()[self.range(offset, WORD).start / WORD]
    }

    #[inline]
    #[track_caller]
    fn range(&self, offset: usize, len: usize) -> Range<usize> {
        within(offset..offset.saturating_add(len), self.len())
    }

    #[inline]
    fn words(&self) -> &[AtomicU64] {
        // SAFETY: a block is initialised, aligned, and a whole number of words long.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len().div_ceil(WORD)) }
    }
}

impl Deref for SharedMemory {
    type Target = Region;

    #[inline]
    fn deref(&self) -> &Region {
        &self.region
    }
}

impl fmt::Debug for SharedMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedMemory").field(&self.remote()).finish()
    }
}

// Rust forbids racing atomics of different sizes, so even the ragged ends of a copy use words.

fn read(words: &[AtomicU64], offset: usize, bytes: &mut [u8]) {
    let load = |at: usize, part: &mut [u8]| {
        if !part.is_empty() {
            let word = words[at / WORD].load(Relaxed).to_ne_bytes();
            part.copy_from_slice(&word[at % WORD..][..part.len()]);
        }
    };
    let (end, aligned) = (offset + bytes.len(), offset.next_multiple_of(WORD));
    let (head, rest) = bytes.split_at_mut(aligned.min(end) - offset);
    let (body, tail) = rest.as_chunks_mut();
    load(offset, head);
    for (chunk, word) in body.iter_mut().zip(&words[aligned / WORD..]) {
        *chunk = word.load(Relaxed).to_ne_bytes();
    }
    load(end - tail.len(), tail);
}

fn write(words: &[AtomicU64], offset: usize, bytes: &[u8]) {
    let merge = |at: usize, part: &[u8]| {
        if !part.is_empty() {
            // The closure never declines, so this cannot fail.
            let _ = words[at / WORD].fetch_update(Relaxed, Relaxed, |word| {
                let mut word = word.to_ne_bytes();
                word[at % WORD..][..part.len()].copy_from_slice(part);
                Some(u64::from_ne_bytes(word))
            });
        }
    };
    let (end, aligned) = (offset + bytes.len(), offset.next_multiple_of(WORD));
    let (head, rest) = bytes.split_at(aligned.min(end) - offset);
    let (body, tail) = rest.as_chunks();
    merge(offset, head);
    for (chunk, word) in body.iter().zip(&words[aligned / WORD..]) {
        word.store(u64::from_ne_bytes(*chunk), Relaxed);
    }
    merge(end - tail.len(), tail);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_range_is_copied_exactly() {
        const LEN: usize = 4 * WORD;
        let message: Vec<u8> = (1..=LEN as u8).collect();
        for (start, end) in (0..=LEN).flat_map(|end| (0..=end).map(move |start| (start, end))) {
            let words = [const { AtomicU64::new(u64::MAX) }; LEN / WORD];
            write(&words, start, &message[start..end]);
            let mut expected = [0xff; LEN];
            expected[start..end].copy_from_slice(&message[start..end]);
            let stored = words.each_ref().map(|word| word.load(Relaxed).to_ne_bytes());
            assert_eq!(stored.as_flattened(), expected);

            let mut copy = vec![0; end - start];
            read(&words, start, &mut copy);
            assert_eq!(copy, message[start..end]);
        }
    }
}
