//! Scatter to CQE: a short message goes into its CQE, and the driver copies it to its buffer.
//!
//! The buffer stays untouched until then, as on the device. So the software NIC hands such a message
//! to the model, which holds it until the CQE is written.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use adverb_nic::SoftDevice;
use adverb_pin::{Owner, Pin, PinId, Terms};
use adverb_sys::lock::Lock;
use adverb_sys::protection::{self, Pages};
use adverb_uverbs::dma::DmaBuffer;
use adverb_verbs::{
    Key, Memory, PdId, RecvRequest, Region, RegionId, RegionSpec, Result, Sge, seam,
};
use zerocopy::IntoBytes;

use super::Mlx5Hardware;
use super::scratch::Scratch;
use crate::mlx5::rings::Message;

/// The most bytes of the response to a read or an atomic that a CQE holds.
const RESPONSE: usize = 32;

/// The regions whose messages may go into CQEs: those that are writable, that requests address as
/// the process does, and whose pages are sure to be there. A stock driver copies to the address in
/// the WQE, and checks nothing.
#[derive(Clone, Default)]
pub(super) struct PlainRegions(Arc<Listed>);

#[derive(Default)]
struct Listed(Lock<BTreeMap<u32, PlainRegion>>);

/// It is listed under its handle.
struct PlainRegion {
    lkey: Key,
    pd: PdId,
    range: Range<u64>,
    pin: Option<Pin>,
}

impl Owner for Listed {
    fn divert(&self, handle: u32, pin: PinId) {
        let mut regions = self.0.lock();
        if regions.get(&handle).and_then(|region| region.pin.as_ref()).map(Pin::id) == Some(pin) {
            regions.remove(&handle);
        }
    }
}

impl PlainRegions {
    /// Takes note of a region that has been registered, or re-registered.
    pub(super) fn update(&self, region: &Region, spec: &RegionSpec) {
        let (lkey, pd, start) = (region.lkey, spec.pd, spec.start());
        let is_own = matches!(spec.memory, Memory::Host { address } if address as u64 == start);
        self.remove(region.id);
        if let Some((pages, terms)) = Terms::of(spec).filter(|(_, terms)| is_own && terms.writable)
            && protection::check(pages.clone(), true) == Ok(Pages::Stable)
        {
            let (mut regions, owner) = (self.0.0.lock(), Arc::downgrade(&self.0));
            let (range, pin) =
                (start..start + spec.length, Pin::new(pages, terms, owner, region.id.0));
            regions.insert(region.id.0, PlainRegion { lkey, pd, range, pin });
        }
    }

    /// A driver skips the null key when it copies a message.
    pub(super) fn add_null(&self, region: &Region, pd: PdId) {
        let plain = PlainRegion { lkey: region.lkey, pd, range: 0..u64::MAX, pin: None };
        self.0.0.lock().insert(region.id.0, plain);
    }

    pub(super) fn remove(&self, region: RegionId) {
        self.0.0.lock().remove(&region.0);
    }

    /// Whether the first of `sges` takes `length` bytes into such a region of `pd`.
    fn admit(&self, pd: PdId, sges: &[Sge], length: u64) -> bool {
        let [sge, ..] = sges else { return false };
        self.0.0.lock().get(&SoftDevice::handle_of(sge.key)).is_some_and(|region| {
            (region.lkey, region.pd) == (sge.key, pd)
                && region.range.contains(&sge.address)
                && length <= (region.range.end - sge.address).min(sge.length.into())
        })
    }
}

/// The messages that a queue pair has received for CQEs that are yet to be written, oldest first,
/// each with the id of its receive.
#[derive(Default)]
pub(super) struct HeldMessages(Arc<Lock<VecDeque<(u64, Message)>>>);

impl HeldMessages {
    /// Has the NIC hand over the messages of up to `limit` bytes, for receives in `pd`.
    pub(super) fn collect(
        &self,
        nic: &dyn seam::QueuePair,
        limit: u32,
        regions: PlainRegions,
        pd: PdId,
    ) {
        let queue = self.0.clone();
        let sink = move |receive: &RecvRequest<'_>, bytes: &[u8]| {
            let is_plain = regions.admit(pd, receive.sges, bytes.len() as u64);
            if is_plain {
                let mut message = Message::default();
                message.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
                queue.lock().push_back((receive.id, message));
            }
            is_plain
        };
        nic.divert_short_messages(limit, Box::new(sink));
    }

    /// The message of a receive that has completed, if it is held.
    pub(super) fn take(&self, id: u64) -> Option<Message> {
        Some(self.0.lock().pop_front_if(|(oldest, _)| *oldest == id)?.1)
    }

    pub(super) fn clear(&self) {
        self.0.lock().clear();
    }
}

/// Room for the response to each read and atomic of a send queue, by its WQE's first block.
pub(super) struct HeldResponses(Scratch);

impl HeldResponses {
    pub(super) fn new(blocks: usize, pd: PdId) -> Result<Self> {
        let length = blocks * RESPONSE;
        Ok(Self(Scratch::new(DmaBuffer::private(length)?.area(0, length)?, pd)))
    }

    /// Points the `sges` of a request here if its response is to go into its CQE, and says so.
    pub(super) fn divert(&mut self, hardware: &Mlx5Hardware, block: u16, sges: &mut [Sge]) -> bool {
        let length = Sge::total(sges);
        if !(1..=RESPONSE as u64).contains(&length)
            || !hardware.regions.admit(self.0.pd, sges, length)
        {
            return false;
        }
        let Ok(key) = self.0.key(&hardware.nic) else { return false };
        sges[0] =
            Sge { address: self.0.area.address() + self.offset(block) as u64, key, ..sges[0] };
        true
    }

    pub(super) fn take(&self, block: u16) -> Message {
        let [a, b, c, d] = self.0.area.read(self.offset(block));
        [a, b, c, d, 0, 0, 0, 0]
    }

    fn offset(&self, block: u16) -> usize {
        usize::from(block) * RESPONSE % self.0.area.size()
    }
}
