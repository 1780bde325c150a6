//! A pin, and access to its pages wherever they are.

use std::ops::Range;
use std::sync::Weak;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use adverb_sys::fork::Generation;
use adverb_sys::kernel_copy::touch_for_writing;
use adverb_sys::span::Span;
use adverb_verbs::{Access, Memory, RegionSpec};

use crate::kernel;
use crate::registry::{Entry, Locked, Piece, whole_pages};

static WATCHED: AtomicBool = AtomicBool::new(false);

/// Promises to pass this process's releases of memory through this crate. Until then there are
/// no pins.
pub fn watch() {
    WATCHED.store(true, Ordering::Relaxed);
}

/// Who uses the addresses of pinned pages.
pub trait Owner: Send + Sync {
    /// Returns once all access to the pages goes through `pin`, by this process and by its peers.
    ///
    /// It may be called twice, or for a pin that has just been dropped. It may be called from
    /// inside the program's allocator, and so must not wait for anything that needs that.
    fn divert(&self, token: u32, pin: PinId);
}

/// How pinned pages are used.
#[derive(Clone, Copy, Debug, Default)]
pub struct Terms {
    /// They may be written.
    pub writable: bool,
    /// Some belong to a file, which any process may truncate.
    pub truncatable: bool,
    /// The first access to one that the program has released is logged.
    pub strict: bool,
}

/// Keeps some pages for as long as it lives. Pins may overlap, and then share the pages.
#[derive(Debug)]
pub struct Pin {
    id: PinId,
    generation: Generation,
}

/// Names a pin, and reaches its bytes by the addresses that they had when it was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PinId(pub u32);

/// A page cannot be had, as when its file has been truncated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault;

impl Terms {
    /// What a region pins, and how it uses that. An on-demand region pins nothing.
    pub fn of(spec: &RegionSpec) -> Option<(Range<usize>, Self)> {
        let (Memory::Host { address } | Memory::Shared { address, .. }) = spec.memory else {
            return None;
        };
        let terms = Self { writable: spec.access.contains(Access::LOCAL_WRITE), ..Self::default() };
        let range = address..address.checked_add(spec.length as usize)?;
        (!spec.access.contains(Access::ON_DEMAND)).then_some((range, terms))
    }
}

impl Pin {
    /// Pins the pages of `range`, which are mapped, unless nobody watches the process.
    ///
    /// `token` is passed to [`Owner::divert`].
    pub fn new(
        range: Range<usize>,
        terms: Terms,
        owner: Weak<dyn Owner>,
        token: u32,
    ) -> Option<Self> {
        (WATCHED.load(Ordering::Relaxed) && !range.is_empty()).then(|| {
            let entry = Entry::new(terms, owner, token);
            let id = Locked::for_adding().insert(entry, whole_pages(range));
            Self { id, generation: Generation::current() }
        })
    }

    /// Pins pages that will be reached through the pin alone.
    pub fn unowned(range: Range<usize>, terms: Terms) -> Option<Self> {
        struct Nobody;
        impl Owner for Nobody {
            fn divert(&self, _: u32, _: PinId) {}
        }
        Self::new(range, terms, Weak::<Nobody>::new(), 0)
    }

    /// Its name, which a later pin may get.
    pub fn id(&self) -> PinId {
        self.id
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        if !self.generation.is_inherited() {
            Locked::new().remove(self.id);
        }
    }
}

impl PinId {
    /// Fills `into` with the bytes from `address` on.
    #[cold]
    pub fn read(self, address: usize, into: Span<'_>) -> Result<(), Fault> {
        self.visit(address, into.len(), |offset, bytes| bytes.read(into.part(offset, bytes.len)))
    }

    /// Stores `from` at `address`.
    ///
    /// # Safety
    ///
    /// The pin must be writable, and no Rust reference may cover those bytes.
    #[cold]
    pub unsafe fn write(self, address: usize, from: Span<'_>) -> Result<(), Fault> {
        // SAFETY: the caller's promise.
        self.visit(address, from.len(), |offset, bytes| unsafe {
            bytes.write(from.part(offset, bytes.len))
        })
    }

    /// Applies an atomic `operation` to the aligned word at `address`.
    ///
    /// # Safety
    ///
    /// As for [`write`](Self::write).
    #[cold]
    pub unsafe fn update(
        self,
        address: usize,
        operation: &dyn Fn(&AtomicU64) -> u64,
    ) -> Result<u64, Fault> {
        assert!(address.is_multiple_of(8));
        let mut result = 0;
        self.visit(address, 8, |_, bytes| {
            // SAFETY: the caller's promise.
            unsafe { bytes.update(operation) }.map(|found| result = found)
        })?;
        Ok(result)
    }

    /// Calls `access` with each piece of a range, and its offset in the range.
    fn visit(
        self,
        address: usize,
        len: usize,
        mut access: impl FnMut(usize, Bytes) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let mut registry = Locked::when(|registry| {
            !registry.entry(self).is_some_and(Entry::is_changing_elsewhere)
        });
        let entry = registry.entry_mut(self).ok_or(Fault)?;
        let (mut offset, mut released) = (0, None);
        while offset < len {
            let (piece, skipped) = entry.piece_at(address + offset).ok_or(Fault)?;
            let bytes = Bytes::new(piece, entry.terms, skipped, len - offset);
            access(offset, bytes)?;
            released = released.or(piece.released.then_some(address + offset));
            offset += bytes.len;
        }
        let finding = released.filter(|_| std::mem::take(&mut entry.terms.strict));
        drop(registry);
        if let Some(address) = finding {
            adverb_sys::tally::finding(format_args!(
                "a request used the memory at {address:#x}, which was freed, unmapped or \
                 moved while it was registered"
            ));
        }
        Ok(())
    }
}

/// Part of a piece, which stays as it is while the registry is locked.
#[derive(Clone, Copy)]
struct Bytes {
    address: usize,
    len: usize,
    /// Whether a load or a store might raise a signal.
    may_fault: bool,
}

impl Bytes {
    fn new(piece: &Piece, terms: Terms, skipped: usize, most: usize) -> Self {
        Self {
            address: piece.address + skipped,
            len: most.min(piece.len - skipped),
            may_fault: piece.protected || terms.truncatable,
        }
    }

    fn span<'a>(self) -> Span<'a> {
        // SAFETY: the pages are mapped, and callers have seen that they cannot fault.
        unsafe { Span::new(self.address, self.len) }
    }

    fn read(self, into: Span<'_>) -> Result<(), Fault> {
        if self.may_fault {
            return kernel::read(self.address, into);
        }
        self.span().read_words(into);
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`PinId::write`].
    unsafe fn write(self, from: Span<'_>) -> Result<(), Fault> {
        if self.may_fault {
            // SAFETY: the caller's promise.
            return unsafe { kernel::write(self.address, from) };
        }
        self.span().write_words(from);
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`PinId::write`].
    unsafe fn update(self, operation: &dyn Fn(&AtomicU64) -> u64) -> Result<u64, Fault> {
        if !self.may_fault || touch_for_writing(self.address).is_ok() {
            return self.span().word().map(operation).ok_or(Fault);
        }
        // The program cannot write this page, and every pin that can waits for the registry.
        let mut bytes = [0; 8];
        self.read(Span::from(&mut bytes[..]))?;
        let word = AtomicU64::new(u64::from_ne_bytes(bytes));
        let found = operation(&word);
        // SAFETY: the caller's promise.
        unsafe { self.write(Span::from(&mut word.into_inner().to_ne_bytes()[..])) }?;
        Ok(found)
    }
}
