//! Objects that the software NIC needs for a request, where a descriptor names none.

use std::sync::Arc;

use adverb_uverbs::dma::Area;
use adverb_verbs::provider::Context;
use adverb_verbs::{
    Access, AddressVector, AhId, Bind, Key, Memory, Operation, PdId, Region, RegionSpec, Result,
    Window, WindowType,
};

/// Those of one queue pair. Each is made when it is first needed, and goes with the queue pair.
pub struct Standins {
    nic: Arc<dyn Context>,
    pd: PdId,
    path: Option<(AddressVector, AhId)>,
    window: Option<Window>,
    ring: Option<Region>,
}

impl Standins {
    pub(super) fn new(nic: Arc<dyn Context>, pd: PdId) -> Self {
        Self { nic, pd, path: None, window: None, ring: None }
    }

    /// An address handle for `path`. It lasts until another path is asked for, which is long
    /// enough: the NIC copies the path when a request is posted.
    #[inline]
    pub fn handle_of(&mut self, path: &AddressVector) -> Result<AhId> {
        match self.path {
            Some((ref known, ah)) if known == path => Ok(ah),
            _ => {
                let ah = self.nic.create_ah(self.pd, path)?;
                self.path
                    .replace((*path, ah))
                    .map_or(Ok(()), |(_, old)| self.nic.destroy_ah(old))?;
                Ok(ah)
            }
        }
    }

    /// An operation that does nothing but complete in its turn: it unbinds an unbound window.
    pub fn nothing(&mut self) -> Result<Operation> {
        let window =
            self.window.map_or_else(|| self.nic.alloc_window(self.pd, WindowType::Type1), Ok)?;
        let &mut Window { id: window, rkey: key } = self.window.insert(window);
        Ok(Operation::Bind(Bind {
            window,
            key,
            region: None,
            address: 0,
            length: 0,
            access: Access::empty(),
        }))
    }

    /// A key by which requests can read the queue pair's send ring.
    ///
    /// # Safety
    ///
    /// `ring` must always be the same, and stay mapped until the queue pair is destroyed.
    pub unsafe fn key_of(&mut self, ring: &Area) -> Result<Key> {
        let (iova, length) = (ring.address(), ring.size() as u64);
        let memory = Memory::Host { address: iova as usize };
        let spec = RegionSpec { pd: self.pd, memory, length, iova, access: Access::empty() };
        // SAFETY: the caller's promise.
        let region = self.ring.map_or_else(|| unsafe { self.nic.register(&spec) }, Ok)?;
        Ok(self.ring.insert(region).lkey)
    }
}

impl Drop for Standins {
    /// Nothing else uses them, so the NIC has no cause to refuse.
    fn drop(&mut self) {
        let _ = self.path.map(|(_, ah)| self.nic.destroy_ah(ah));
        let _ = self.window.map(|window| self.nic.dealloc_window(window.id));
        let _ = self.ring.map(|region| self.nic.deregister(region.id));
    }
}
