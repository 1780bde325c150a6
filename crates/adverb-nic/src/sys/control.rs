//! The control messages that go with a datagram.

use std::ffi::c_int;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

#[derive(Clone, Copy, Default)]
pub struct Control {
    pub words: [usize; 24],
    /// The bytes of those that are in use.
    pub len: usize,
}

/// A `cmsghdr`.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    len: usize,
    level: c_int,
    kind: c_int,
}

impl Control {
    /// Adds one whose data is `parts`, one after another.
    pub fn push(&mut self, level: c_int, kind: c_int, parts: &[&[u8]]) {
        let len = size_of::<Header>() + parts.iter().map(|part| part.len()).sum::<usize>();
        for part in [Header { len, level, kind }.as_bytes()].iter().chain(parts) {
            self.words.as_mut_bytes()[self.len..][..part.len()].copy_from_slice(part);
            self.len += part.len();
        }
        self.len = self.len.next_multiple_of(size_of::<usize>());
    }

    /// The level, the type and the data of each.
    pub fn messages(&self) -> impl Iterator<Item = (c_int, c_int, &[u8])> {
        let mut rest = &self.words.as_bytes()[..self.len];
        std::iter::from_fn(move || {
            let (Header { len, level, kind }, _) = Header::read_from_prefix(rest).ok()?;
            let data = rest.get(size_of::<Header>()..len)?;
            rest = rest.get(len.next_multiple_of(size_of::<usize>())..).unwrap_or_default();
            Some((level, kind, data))
        })
    }
}
