//! Creating and resizing completion queues.

use adverb_uverbs::Call;
use adverb_verbs::{CqSpec, Error, Result, ensure};

use super::{pin_record, pin_ring};
use crate::mlx5::model::chip::{Chip, MAX_CQ_RING};
use crate::mlx5::model::completions::CompletionRing;
use crate::mlx5::rings::{CqRing, CqShape};
use crate::mlx5::{FAMILY, abi};

/// The formats of compressed CQEs, by what each keeps besides a length.
pub const WITH_HASH: u8 = 1 << 0;
pub const WITH_CHECKSUM: u8 = 1 << 1;
const WITH_STRIDE: u8 = 1 << 2;

/// `mlx5_ib_create_user_cq` and `create_cq_user`.
pub fn create(chip: &Chip, spec: &CqSpec, call: &Call<'_>) -> Result<CompletionRing> {
    let entries = entries(spec.capacity)?;
    let request: abi::CreateCq = super::request(call, 22)?;
    let abi::CreateCq { flags, cqe_size, .. } = request;
    let known = abi::CQ_PADDED | abi::CQ_NAMES_UAR | abi::CQ_REAL_TIME;
    ensure!(flags & !known == 0 && request.reserved == [0; 3], "a CQ has flags unknown here");
    ensure!(matches!(cqe_size, 64 | 128), "a CQE has 64 or 128 bytes, not {cqe_size}");
    let (ring, record) = (pin(request.ring, entries, cqe_size)?, pin_record(request.record)?);
    let mut queue = CompletionRing::new(ring, &record, spec.ignore_overrun)?;
    if request.compresses == 1 {
        check_compression(chip, &request)?;
        queue.compress();
    }
    if flags & (abi::CQ_PADDED | abi::CQ_REAL_TIME) != 0 {
        return Err(Error::unsupported("padded CQEs, or times of day in them"));
    }
    Ok(queue)
}

/// `mlx5_ib_resize_cq` and `resize_user`. A size that rounds to the present one changes nothing.
pub fn resize(present: CqShape, capacity: u32, call: &Call<'_>) -> Result<Option<CqRing>> {
    let entries = entries(capacity)?;
    if entries == present.entries {
        return Ok(None);
    }
    let request: abi::ResizeCq = super::request(call, size_of::<abi::ResizeCq>())?;
    ensure!(request.reserved == [0; 3], "the request's reserved bytes are not zero");
    // The firmware is not told of another size, and would overrun the ring.
    ensure!(u32::from(request.cqe_size) == present.cqe_size, "a CQ keeps the size of its CQEs");
    pin(request.ring, entries, present.cqe_size).map(Some)
}

/// A ring has a power of two of CQEs, and more than were asked for.
fn entries(capacity: u32) -> Result<u32> {
    FAMILY.check_cqe(capacity, MAX_CQ_RING - 1)?;
    Ok(2 << capacity.ilog2())
}

fn pin(address: u64, entries: u32, cqe_size: u32) -> Result<CqRing> {
    let memory = pin_ring(address, entries as usize * cqe_size as usize)?;
    CqRing::new(&memory, CqShape { entries, cqe_size })
}

/// `mini_cqe_res_format_to_hw`: it takes one format, and only for CQEs of 64 bytes.
fn check_compression(chip: &Chip, request: &abi::CreateCq) -> Result<()> {
    match request.compression_format {
        _ if !chip.compresses_cqes || request.cqe_size != 64 => {
            Err(Error::unsupported("compressing CQEs of this size"))
        }
        WITH_HASH | WITH_CHECKSUM => Ok(()),
        WITH_STRIDE => Err(Error::unsupported("compressed CQEs with a stride")),
        format => Err(Error::invalid(format!("{format:#x} is no format of compressed CQEs"))),
    }
}
