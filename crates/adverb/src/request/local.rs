//! The local memory of a request.

use std::sync::Arc;

use adverb_verbs::{CompletionOpcode, Error, Key, Sge};

use crate::completion::Held;
use crate::{Buffer, Part};

/// What a request can send from.
///
/// | | The bytes |
/// |---|---|
/// | [`Buffer`] | move into the queue, and come back with the completion |
/// | [`Part`] of a region | stay where they are, and the queue keeps the region alive |
/// | `&[u8]`, `&[u8; N]` | are copied as they are posted, up to the [inline] limit |
///
/// [inline]: crate::QpBuilder::inline
#[diagnostic::on_unimplemented(
    message = "a request cannot send from `{Self}`",
    note = "pass a `Buffer` by value, a `Part` of a region, or a short `&[u8]` to be copied"
)]
pub trait Source<'a>: IntoLocal<'a> {}

/// What a request can fill: a [`Buffer`], or a [`Part`] of a region.
#[diagnostic::on_unimplemented(
    message = "a request cannot fill `{Self}`",
    note = "the device writes after the call returns: pass a `Buffer` by value, or a `Part`"
)]
pub trait Sink<'a>: IntoLocal<'a> {}

/// It cannot be named outside the crate, so nothing else can pose as registered memory.
pub trait IntoLocal<'a> {
    fn into_local(self) -> Local<'a>;
}

#[derive(Debug)]
pub enum Local<'a> {
    Buffer(Buffer),
    Part(Part<'a>),
    Inline(&'a [u8]),
    /// Only the `unsafe` constructors give it any entries.
    Raw(&'a [Sge]),
}

/// Which bytes of a [`Buffer`] a request uses.
#[derive(Clone, Copy)]
pub enum Extent {
    Contents,
    Room,
}

impl Local<'_> {
    /// Appends its entries to `list`, and returns their length. Empty ones are left out: some
    /// devices take them for 2 GiB.
    #[inline(always)]
    pub(super) fn describe(&self, extent: Extent, list: &mut Vec<Sge>) -> Result<u64, Error> {
        let mut length = 0;
        let mut push = |entry: Sge| {
            if entry.length != 0 {
                length += u64::from(entry.length);
                list.push(entry);
            }
        };
        match (self, extent) {
            (Self::Buffer(buffer), Extent::Contents) => buffer.contents().for_each(push),
            (Self::Buffer(buffer), Extent::Room) => buffer.room().for_each(push),
            (Self::Part(part), _) => push(part.entry()?),
            (Self::Inline(bytes), _) => push(Sge {
                address: bytes.as_ptr().expose_provenance() as u64,
                // Anything this long is over the inline limit.
                length: bytes.len().try_into().unwrap_or(u32::MAX),
                key: Key(0),
            }),
            (Self::Raw(entries), _) => entries.iter().copied().for_each(push),
        }
        Ok(length)
    }

    /// What its queue must keep until the request comes back.
    #[inline(always)]
    pub(super) fn hold(self, id: u64, opcode: CompletionOpcode, length: u32) -> Held {
        let (buffer, _region) = match self {
            Self::Buffer(buffer) => (Some(buffer), None),
            Self::Part(part) => (None, Some(Arc::clone(part.registration))),
            Self::Inline(_) | Self::Raw(_) => (None, None),
        };
        Held { id, length, opcode, buffer, _region, _path: None }
    }
}

impl Source<'_> for Buffer {}
impl Sink<'_> for Buffer {}
impl<'a> IntoLocal<'a> for Buffer {
    #[inline]
    fn into_local(self) -> Local<'a> {
        Local::Buffer(self)
    }
}

impl<'a> Source<'a> for Part<'a> {}
impl<'a> Sink<'a> for Part<'a> {}
impl<'a> IntoLocal<'a> for Part<'a> {
    #[inline]
    fn into_local(self) -> Local<'a> {
        Local::Part(self)
    }
}

impl<'a> Source<'a> for &'a [u8] {}
impl<'a> IntoLocal<'a> for &'a [u8] {
    #[inline]
    fn into_local(self) -> Local<'a> {
        Local::Inline(self)
    }
}

impl<'a, const N: usize> Source<'a> for &'a [u8; N] {}
impl<'a, const N: usize> IntoLocal<'a> for &'a [u8; N] {
    #[inline]
    fn into_local(self) -> Local<'a> {
        Local::Inline(self)
    }
}
