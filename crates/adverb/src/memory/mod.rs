//! Registered memory, by who may touch it.

mod arena;
mod buffer;
mod fast;
mod on_device;
mod region;
mod remote;
mod shared;
mod window;

pub(crate) use arena::Heap;
pub use buffer::Buffer;
pub(crate) use buffer::Extent;
pub use fast::FastRegion;
pub use on_device::DeviceMemory;
pub(crate) use region::Registration;
pub use region::{Part, Region};
pub use remote::Remote;
pub use shared::SharedMemory;
pub use window::Window;

use std::ops::{Bound, Range, RangeBounds};

/// The offsets that `range` stands for in something of `len` bytes.
///
/// # Panics
///
/// If they are not within it, as indexing a slice would.
#[inline]
#[track_caller]
fn within(range: impl RangeBounds<usize>, len: usize) -> Range<usize> {
    let start = match range.start_bound() {
        Bound::Included(&start) => Some(start),
        Bound::Excluded(before) => before.checked_add(1),
        Bound::Unbounded => Some(0),
    };
    let end = match range.end_bound() {
        Bound::Included(last) => last.checked_add(1),
        Bound::Excluded(&end) => Some(end),
        Bound::Unbounded => Some(len),
    };
    let (start, end) = start.zip(end).expect("the range ends past usize::MAX");
    assert!(start <= end && end <= len, "the range {start}..{end} is not within {len} bytes");
    start..end
}
