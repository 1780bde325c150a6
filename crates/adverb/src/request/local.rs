//! The local memory of a request.

use std::sync::Arc;

use adverb_verbs::{Error, Key, Sge};

use crate::completion::Held;
use crate::memory::Extent;
use crate::{Buffer, Device, Part};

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
    fn into_local(self) -> Owning<Local<'a>>;
}

/// A description, and the buffer that it may refer to.
///
/// The two are parted before anything can panic. A value that needs dropping has to stay in
/// memory, and copying a request through memory would cost more than all the rest of posting.
#[derive(Debug)]
pub struct Owning<T> {
    pub buffer: Option<Buffer>,
    pub plain: T,
}

#[derive(Clone, Copy, Debug)]
pub enum Local<'a> {
    /// The buffer that it comes with.
    Buffer,
    Part(Part<'a>),
    /// The pages of a fast region, which has this key, within the part's region.
    Fast(Part<'a>, Key),
    Inline(&'a [u8]),
    /// Only the `unsafe` constructors give it any SGEs.
    Raw(&'a [Sge]),
}

/// Why a request cannot be put to the device.
#[derive(Clone, Copy)]
pub enum Flaw {
    Foreign(&'static str),
    Length(usize),
    Pieces { limit: usize },
    Reach { length: u64, reach: u64 },
}

impl<'a> Local<'a> {
    pub(super) const NONE: Owning<Self> = Self::Raw(&[]).borrowed();

    #[inline]
    pub(super) const fn borrowed(self) -> Owning<Self> {
        Owning { buffer: None, plain: self }
    }

    /// Has `held` keep its memory, lists its SGEs in `room`, and returns them with their length.
    /// Empty ones are left out: some devices take them for 2 GiB.
    #[inline(always)]
    pub(super) fn describe<'e>(
        self,
        held: &mut Held,
        device: &Device,
        extent: Extent,
        room: &'e mut [Sge],
    ) -> Result<(&'e [Sge], u64), Flaw> {
        if let (Self::Buffer, Some(buffer)) = (self, &held.buffer) {
            if let Some(entry) = buffer.lone_sge(extent) {
                room[0] = entry;
                return Ok((&room[..1], entry.length.into()));
            }
            adverb_verbs::cold_path();
        }
        let (mut count, mut length, limit) = (0, 0, room.len());
        let mut push = |entry: Sge| {
            if entry.length != 0 {
                *room.get_mut(count).ok_or(Flaw::Pieces { limit })? = entry;
                (count, length) = (count + 1, length + u64::from(entry.length));
            }
            Ok(())
        };
        match self {
            Self::Buffer => Buffer::entries(held.buffer.as_ref(), extent).try_for_each(push),
            Self::Part(part) | Self::Fast(part, _) => {
                // A part of a null region has any address, and its key might be a buffer's here.
                device.owns("the region", &part.registration.pd.device)?;
                held.region = Some(Arc::clone(part.registration));
                let entry = part.entry()?;
                push(if let Self::Fast(_, key) = self { Sge { key, ..entry } } else { entry })
            }
            Self::Inline(bytes) => push(Sge {
                address: bytes.as_ptr().expose_provenance() as u64,
                length: bytes.len().try_into().map_err(|_| Flaw::Length(bytes.len()))?,
                key: Key(0),
            }),
            Self::Raw(entries) => entries.iter().copied().try_for_each(push),
        }?;
        Ok((&room[..count], length))
    }
}

impl Flaw {
    #[cold]
    pub fn into_error(self) -> Error {
        Error::invalid(match self {
            Self::Foreign(what) => {
                format!("{what} was made from another Device; clone one to share it")
            }
            Self::Length(length) => format!("{length} bytes is too many for a request"),
            Self::Pieces { limit } => {
                format!("the request has more pieces than the queue's {limit}")
            }
            Self::Reach { length, reach } => {
                format!("the request is for {length} bytes, but the remote range has {reach}")
            }
        })
    }
}

impl Source<'_> for Buffer {}
impl Sink<'_> for Buffer {}
impl<'a> IntoLocal<'a> for Buffer {
    #[inline]
    fn into_local(self) -> Owning<Local<'a>> {
        Owning { buffer: Some(self), plain: Local::Buffer }
    }
}

impl<'a> Source<'a> for Part<'a> {}
impl<'a> Sink<'a> for Part<'a> {}
impl<'a> IntoLocal<'a> for Part<'a> {
    #[inline]
    fn into_local(self) -> Owning<Local<'a>> {
        Local::Part(self).borrowed()
    }
}

impl<'a> Source<'a> for &'a [u8] {}
impl<'a> IntoLocal<'a> for &'a [u8] {
    #[inline]
    fn into_local(self) -> Owning<Local<'a>> {
        Local::Inline(self).borrowed()
    }
}

impl<'a, const N: usize> Source<'a> for &'a [u8; N] {}
impl<'a, const N: usize> IntoLocal<'a> for &'a [u8; N] {
    #[inline]
    fn into_local(self) -> Owning<Local<'a>> {
        Local::Inline(self).borrowed()
    }
}
