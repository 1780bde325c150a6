//! Registrations, and the parts of them that requests name.

use std::ops::RangeBounds;
use std::sync::Arc;
use std::{fmt, mem};

use adverb_verbs::{Access, Key, Memory, RegionId, RegionSpec, Sge, WindowType};

use super::{FastRegion, Remote, Window, within};
use crate::Result;
use crate::domain::Pd;
use crate::error::destroyed;
use crate::request::Flaw;

/// Registered memory that the program has no slice of, so that any number of requests and peers
/// may use it at once.
///
/// Peers lose their access when it is dropped, or later if a [`Window`] lies in it or a request
/// that uses it has yet to come back from its completion queue.
pub struct Region(pub(crate) Arc<Registration>);

pub(crate) struct Registration {
    pub pd: Arc<Pd>,
    region: adverb_verbs::Region,
    /// The address that requests use for its first byte.
    start: u64,
    len: usize,
    /// What keeps the memory valid.
    owner: Option<Owner>,
}

type Owner = Box<dyn Send + Sync>;

/// A range of a [`Region`], for a request to send from or to fill.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub(crate) registration: &'a Arc<Registration>,
    pub(crate) address: u64,
    pub(crate) len: usize,
}

impl Region {
    /// # Safety
    ///
    /// For as long as `owner` lives, the memory must be as [`Domain::register`] requires.
    ///
    /// [`Domain::register`]: crate::Domain::register
    pub(crate) unsafe fn new(
        pd: &Arc<Pd>,
        memory: Memory,
        len: usize,
        access: Access,
        owner: Option<Owner>,
    ) -> Result<Self> {
        let iova = memory.address();
        let spec = RegionSpec { pd: pd.id, memory, length: len as u64, iova, access };
        // SAFETY: the registration keeps `owner` until it has been deregistered.
        let region = unsafe { pd.device.context().register(&spec) }?;
        let (pd, start) = (Arc::clone(pd), spec.start());
        Ok(Self(Arc::new(Registration { pd, region, start, len, owner })))
    }

    /// # Safety
    ///
    /// As for [`Domain::dma_region`](crate::Domain::dma_region).
    pub(crate) unsafe fn dma(pd: &Arc<Pd>, access: Access) -> Result<Self> {
        // SAFETY: by this function's contract.
        let region = unsafe { pd.device.context().register_dma(pd.id, access) }?;
        let pd = Arc::clone(pd);
        Ok(Self(Arc::new(Registration { pd, region, start: 0, len: usize::MAX, owner: None })))
    }

    /// Its length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether its length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What a peer needs in order to use it.
    pub fn remote(&self) -> Remote {
        Remote { address: self.0.start, len: self.len() as u64, key: self.0.region.rkey }
    }

    /// Some of it, for a request.
    ///
    /// # Panics
    ///
    /// If `range` is not within it.
    #[inline]
    #[track_caller]
    pub fn part(&self, range: impl RangeBounds<usize>) -> Part<'_> {
        let range = within(range, self.len());
        Part { registration: &self.0, address: self.0.start + range.start as u64, len: range.len() }
    }

    /// The key for the SGEs of a raw request.
    pub fn local_key(&self) -> Key {
        self.0.region.lkey
    }

    /// Allocates a window, through which a peer can be lent part of this region for a while. The
    /// region needs [`Access::MW_BIND`].
    pub fn window(&self, kind: WindowType) -> Result<Window> {
        Window::new(self, kind)
    }

    /// Allocates a key that a request can point at up to `max_pages` of this region's pages. Only
    /// the software NIC and the model of qedr have these, and only for shared memory, device memory
    /// and file descriptors.
    pub fn fast_region(&self, max_pages: u32) -> Result<FastRegion> {
        FastRegion::new(self, max_pages)
    }
}

impl Part<'_> {
    /// Brings in its pages ahead of their use, for writing if `write`. Its region must have been
    /// registered with [`Access::ON_DEMAND`].
    pub fn prefetch(self, write: bool) -> Result<()> {
        let pd = &self.registration.pd;
        Ok(pd.device.context().prefetch(
            pd.id,
            &[self.entry().map_err(Flaw::into_error)?],
            write,
        )?)
    }

    /// Its SGE, unless it is too long for one.
    #[inline]
    pub(crate) fn entry(self) -> Result<Sge, Flaw> {
        let length = self.len.try_into().map_err(|_| Flaw::Length(self.len))?;
        Ok(Sge { address: self.address, length, key: self.registration.region.lkey })
    }
}

impl Registration {
    pub fn id(&self) -> RegionId {
        self.region.id
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if !destroyed("a region", self.pd.device.context().deregister(self.id())) {
            // The device can still reach the memory, so it must never be reused.
            mem::forget(self.owner.take());
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Region").field(&self.remote()).finish()
    }
}

impl fmt::Debug for Part<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Part").field("address", &self.address).field("len", &self.len).finish()
    }
}
