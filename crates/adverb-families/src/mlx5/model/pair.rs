//! A queue pair's rings.

use std::sync::Arc;

use adverb_uverbs::Call;
use adverb_uverbs::dma::DmaBuffer;
use adverb_verbs::seam::Work;
use adverb_verbs::{PdId, QpNumber, QpSpec, QpState, QpType, RecvRequest, Result, seam};

use super::Mlx5Hardware;
use super::kernel::context::Lease;
use super::null::NullRegion;
use super::receives::OwnRing;
use super::scatter::{HeldMessages, HeldResponses, PlainRegions};
use super::sends::{Pace, SendReader};
use crate::mlx5::abi;
use crate::mlx5::layouts::{BLOCK, record};
use crate::mlx5::rings::{Count, RecvRing, SendRing};
use crate::model::{Malformed, WqeReader};

/// What the firmware is given for a queue pair, or for a work queue.
pub struct QpContext {
    pub send: Option<SendRing>,
    pub recv: Option<RecvRing>,
    /// Its doorbell record.
    pub record: Arc<DmaBuffer>,
    /// What its CQEs of version 1 carry.
    pub index: Option<u32>,
    /// Whether its sends are signed. The shape of its receive ring says that for receives.
    pub signed: bool,
    /// Whether short messages go into their CQEs.
    pub scatters_receives: bool,
    /// Whether the responses to reads and atomics do.
    pub scatters_responses: bool,
}

/// What the firmware is given for a DCT, besides its attributes. It has no rings.
pub struct DctContext {
    /// What its CQEs of version 1 carry.
    pub index: Option<u32>,
    /// Whether short messages go into their CQEs, if those have 128 bytes.
    pub scatters: bool,
}

pub struct WorkRings {
    pub(super) send: Option<SendReader>,
    pub(super) recv: Option<OwnRing>,
    /// What its CQEs of version 1 carry.
    pub(super) index: Option<u32>,
    /// It has these if short messages go into their CQEs.
    pub(super) messages: Option<HeldMessages>,
    pub(super) takes_frames: bool,
    /// Its number, if it is a DCT.
    dct: Option<QpNumber>,
    _register: Option<Lease>,
}

impl WorkRings {
    pub(super) fn new(
        hardware: &Mlx5Hardware,
        context: QpContext,
        spec: &QpSpec,
        number: QpNumber,
        register: Option<Lease>,
    ) -> Result<Self> {
        let pd = spec.pd.unwrap_or(PdId(0));
        let count = |which| Count::new(&context.record, which);
        let send = context.send.map(|ring| -> Result<_> {
            let (blocks, null) = (ring.bytes.size() / BLOCK, NullRegion::new(hardware, pd));
            let record = count(record::SEND_BLOCKS)?;
            let mut reader = SendReader::new(ring, record, null, spec, number, context.signed);
            if context.scatters_responses {
                reader.responses = Some(HeldResponses::new(blocks, pd)?);
            }
            Ok(reader)
        });
        let recv = context.recv.map(|ring| -> Result<_> {
            Ok(OwnRing::new(ring, count(record::RECEIVES)?, NullRegion::new(hardware, pd), number))
        });
        Ok(Self {
            send: send.transpose()?,
            recv: recv.transpose()?,
            index: context.index,
            messages: context.scatters_receives.then(HeldMessages::default),
            takes_frames: matches!(spec.kind, QpType::Raw | QpType::Wq),
            dct: None,
            _register: register,
        })
    }

    pub(super) fn of_dct(context: &DctContext, number: QpNumber) -> Self {
        Self {
            send: None,
            recv: None,
            index: context.index,
            messages: context.scatters.then(HeldMessages::default),
            takes_frames: false,
            dct: Some(number),
            _register: None,
        }
    }

    /// Starts to scatter to CQEs, given how many bytes those of its two CQs hold.
    pub(super) fn start_scattering(
        &mut self,
        nic: &dyn seam::QueuePair,
        regions: PlainRegions,
        recv_pd: PdId,
        [sends, receives]: [u32; 2],
    ) {
        self.messages.take_if(|_| self.dct.is_some() && receives != 64);
        if let Some(messages) = &self.messages {
            messages.collect(nic, receives, regions, recv_pd);
        }
        // rdma-core 44 would look for a response in the wrong half of a 128-byte CQE.
        if let Some(send) = self.send.as_mut().filter(|_| sends != 32) {
            send.responses = None;
        }
    }
}

impl WqeReader<Mlx5Hardware> for WorkRings {
    #[inline]
    fn next_send(&mut self, hardware: &Mlx5Hardware) -> Option<Result<Work<'_>, Malformed>> {
        self.send.as_mut()?.next(hardware)
    }

    #[inline]
    fn next_recv(&mut self) -> Option<Result<RecvRequest<'_>, Malformed>> {
        self.recv.as_mut()?.next()
    }

    fn reset(&mut self) {
        self.send.iter_mut().for_each(SendReader::reset);
        self.recv.iter_mut().for_each(OwnRing::reset);
        self.messages.iter().for_each(HeldMessages::clear);
    }

    fn changed(&mut self, state: QpState, call: &mut Call<'_>) {
        match (state, self.dct) {
            // Nothing holds up a flush.
            (QpState::Error | QpState::Reset, _) => self.limit_rate(0),
            (QpState::Rtr, Some(QpNumber(number))) => {
                let length = size_of::<abi::DctModified>() as u32;
                call.answer_driver(&abi::DctModified { length, number });
            }
            _ => {}
        }
    }

    fn limit_rate(&mut self, kilobits_per_second: u32) {
        self.send.iter_mut().for_each(|send| send.pace = Pace::new(kilobits_per_second));
    }
}
