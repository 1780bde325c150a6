//! The buffers of `riomap`: this end's, which the peer may write, and the peer's.

use std::collections::VecDeque;
use std::sync::Arc;

use adverb_verbs::{Access, Error, Memory, RemoteAddress, Result, ensure};

use crate::device::{Device, Region};
use crate::wire::{Buffer, Mapping};

pub struct Mappings {
    /// A copy of this end's table, which the peer writes.
    peers: Vec<Mapping>,
    /// How many entries the peer's table has.
    allowed: usize,
    own: Vec<Own>,
    /// The entries of the peer's table that have yet to be written.
    unannounced: VecDeque<(u16, Mapping)>,
}

struct Own {
    address: usize,
    length: usize,
    /// Its entry in the peer's table. One that the peer may not write has none.
    index: Option<u16>,
    _region: Region,
}

impl Mappings {
    pub fn new(table_len: u32) -> Self {
        let peers = vec![Mapping::default(); table_len as usize];
        Self { peers, allowed: 0, own: Vec::new(), unannounced: VecDeque::new() }
    }

    pub fn table_len(&self) -> u32 {
        self.peers.len() as u32
    }

    /// Notes the size of the peer's table.
    pub fn allow(&mut self, entries: u32) {
        self.allowed = entries as usize;
    }

    /// Copies an entry that the peer has written, if the table has it.
    pub fn learn(&mut self, index: usize, read: impl FnOnce(usize) -> Mapping) {
        if let Some(entry) = self.peers.get_mut(index) {
            *entry = read(index);
        }
    }

    /// Where an offset lies at the peer, and how many bytes of its mapping start there.
    pub fn find(&self, offset: u64) -> Option<(RemoteAddress, usize)> {
        self.peers.iter().find_map(|Mapping { offset: start, buffer }| {
            let within = offset.checked_sub(*start).filter(|&it| it < buffer.length.into())?;
            Some((buffer.at(within), buffer.length as usize - within as usize))
        })
    }

    /// Registers a buffer. With an `offset`, the peer may write it by that.
    ///
    /// # Safety
    ///
    /// The memory is the device's until it is unmapped, or the socket closes.
    pub unsafe fn map(
        &mut self,
        device: &Arc<Device>,
        (address, length): (usize, usize),
        offset: Option<u64>,
    ) -> Result<()> {
        ensure!(u32::try_from(length).is_ok(), "a mapping is shorter than 4 GiB");
        let index = offset.map(|_| self.free_index()).transpose()?;
        let access = if offset.is_some() { Access::REMOTE_WRITE } else { Access::empty() };
        // SAFETY: the caller's promise.
        let region = unsafe { Region::new(device, Memory::Host { address }, length, access) }?;
        let buffer =
            Buffer { address: address as u64, key: region.keys.rkey, length: length as u32 };
        self.unannounced.extend(index.zip(offset.map(|offset| Mapping { offset, buffer })));
        self.own.push(Own { address, length, index, _region: region });
        Ok(())
    }

    pub fn unmap(&mut self, range: (usize, usize)) -> Result<()> {
        let at = self.own.iter().position(|it| (it.address, it.length) == range);
        let at = at.ok_or_else(|| Error::invalid("riomap has not mapped exactly these bytes"))?;
        let gone = self.own.swap_remove(at);
        self.unannounced.retain(|&(index, _)| Some(index) != gone.index);
        Ok(())
    }

    pub fn has_unannounced(&self) -> bool {
        !self.unannounced.is_empty()
    }

    pub fn next_unannounced(&mut self) -> Option<(u16, Mapping)> {
        self.unannounced.pop_front()
    }

    fn free_index(&self) -> Result<u16> {
        let mut is_taken = vec![false; self.allowed];
        self.own.iter().filter_map(|it| it.index).for_each(|it| is_taken[usize::from(it)] = true);
        let free = is_taken.iter().position(|taken| !taken).map(|index| index as u16);
        let full =
            || format!("the peer's RDMA_IOMAPSIZE is {}, and that many are mapped", self.allowed);
        free.ok_or_else(|| Error::exhausted(full()))
    }
}
