//! The shadow of a queue pair.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use adverb_verbs::provider::QueuePair;
use adverb_verbs::seam::Work;
use adverb_verbs::{
    Completion, Error, Operations, QpAttributes, QpCapacities, QpMask, QpSpec, QpState, QpType,
    RecvRequest, Refusal, Result, SendFlags, SendRequest, Status, check_sges,
};
use fastrand::Rng;

use super::queues::seam_of;
use super::request::{Request, is_send};
use super::session::Surroundings;
use crate::capture::Trace;
use crate::fault::{Fate, Plan};
use crate::memory::Memory;

pub struct Sender {
    device: Arc<dyn QueuePair>,
    pub spec: QpSpec,
    /// What the program is told that it has.
    capacities: QpCapacities,
    /// As the program has set them.
    attributes: QpAttributes,
    dice: Rng,
    serial: u32,
    /// Requests that the device does not have yet, soonest first.
    held: VecDeque<Request>,
    /// Those that it has, in the order in which it got them.
    started: VecDeque<Request>,
    /// The slots of its own receive queue that are taken.
    receives: u32,
    trace: Trace,
}

impl Sender {
    pub fn new(
        device: Arc<dyn QueuePair>,
        spec: &QpSpec,
        capacities: QpCapacities,
        dice: Rng,
    ) -> Self {
        Self {
            trace: Trace::new(spec.kind, device.number()),
            device,
            spec: *spec,
            capacities,
            attributes: QpAttributes::default(),
            dice,
            serial: 0,
            held: VecDeque::new(),
            started: VecDeque::new(),
            receives: 0,
        }
    }

    /// Follows a modification that the device has made.
    pub fn modified(&mut self, new: &QpAttributes, mask: QpMask, around: &mut Surroundings) {
        self.attributes.update(new, mask);
        if mask.contains(QpMask::SQ_PSN) {
            self.trace.start_at(self.attributes.send_psn);
        }
        match self.attributes.state {
            QpState::Reset => {
                (self.held, self.started, self.receives) = Default::default();
                self.attributes = QpAttributes::default();
            }
            QpState::Error => self.release(None, around),
            _ => {}
        }
    }

    /// Makes the checks of a post, for a request that follows `earlier` others of its list.
    pub fn check_send(
        &self,
        work: &Work<'_>,
        earlier: &[SendRequest<'_>],
        plan: &Plan,
    ) -> Result<()> {
        let outstanding = self.held.len() + self.started.len() + earlier.len();
        if outstanding >= self.capacities.max_send_wr as usize {
            return Err(self.full(earlier, plan.settings.strict));
        }
        seam_of(&*self.device)?.validate(work)?;
        work.request.check(self.spec.kind, Operations::all(), &self.capacities).map_err(beyond)?;
        Ok(())
    }

    /// Takes a request that has been checked, and decides when and how it goes on.
    ///
    /// # Safety
    ///
    /// As for [`QueuePair::post_send`].
    pub unsafe fn hold(&mut self, work: &Work<'_>, around: &mut Surroundings) {
        self.serial = self.serial.wrapping_add(1);
        // SAFETY: by this function's contract.
        let mut request = unsafe { Request::new(work, self.serial) };
        let (plan, payload) = (&around.plan, request.payload(&around.memory));
        let bytes = payload.len();
        if plan.settings.strict && request.lends_buffer() {
            request.fingerprint = payload.fingerprint();
        }
        if !request.operation.is_local() && self.attributes.state != QpState::Error {
            let (fate, delay) = plan.request(self.spec.kind, &self.attributes, &mut self.dice);
            around.link_free = around.link_free.max(request.due) + plan.transmission(bytes);
            (request.fate, request.due) = (fate, around.link_free + delay);
        }
        if self.spec.kind != QpType::Srd {
            request.due = self.held.back().map_or(request.due, |last| last.due.max(request.due));
        }
        self.held.insert(self.held.partition_point(|other| other.due <= request.due), request);
    }

    /// When its next request is due.
    pub fn due(&self) -> Option<Instant> {
        self.held.front().map(|request| request.due)
    }

    /// Gives the device the requests that are due by `now`, or else all.
    pub fn release(&mut self, now: Option<Instant>, around: &mut Surroundings) {
        while let Some(mut request) = self.held.pop_front_if(|r| now.is_none_or(|now| r.due <= now))
        {
            self.watch_buffer(&mut request, &around.memory);
            if let Some(capture) = &mut around.capture
                && !matches!(request.fate, Fate::Fails(_))
                && let Ok(attributes @ QpAttributes { state: QpState::Rts | QpState::Sqd, .. }) =
                    self.device.query()
            {
                self.trace.request(&request, &attributes, &around.memory, capture);
            }
            if let Err(error) = request.post(&*self.device, self.spec.kind) {
                // It was acceptable when it was posted, so something that it names has gone.
                log::warn!("QP {}: a request can no longer be sent: {error}", self.device.number());
                request.fate = Fate::Fails(Status::LocalQpOperation);
                let _ = request.post(&*self.device, self.spec.kind);
            }
            self.started.push_back(request);
        }
    }

    /// Makes the checks of a post, for a receive that follows `earlier` others of its list.
    pub fn check_receive(&self, request: &RecvRequest<'_>, earlier: usize) -> Result<()> {
        let QpCapacities { max_recv_wr, max_recv_sge, .. } = self.capacities;
        // The device has a better reason to refuse these.
        if self.spec.srq.is_some() || self.attributes.state == QpState::Reset {
            return Ok(());
        }
        check_sges(request.sges, max_recv_sge).map_err(beyond)?;
        if self.receives as usize + earlier >= max_recv_wr as usize {
            return Err(Error::exhausted(format!(
                "the receive queue is full: max_recv_wr is {max_recv_wr}, and as many receives \
                 are waiting or unpolled"
            )));
        }
        Ok(())
    }

    pub fn receives_posted(&mut self, count: usize) {
        self.receives = self.receives.wrapping_add(count as u32);
    }

    /// Frees the slots that polling `completion` does, and returns it as the program is to see it.
    pub fn retire(&mut self, completion: Completion, around: &mut Surroundings) -> Completion {
        let position = || self.started.iter().position(|request| request.alias == completion.id);
        let Some(last) = is_send(&completion).then(position).flatten() else {
            self.receives = self.receives.saturating_sub(1);
            return completion;
        };
        let restored = self.started[last].restore(completion);
        // SRD's completions say nothing of earlier requests.
        let first = if self.spec.kind == QpType::Srd { last } else { 0 };
        for mut request in Vec::from_iter(self.started.drain(first..=last)) {
            let status = (request.alias == completion.id).then_some(restored.status);
            if restored.status == Status::Success {
                self.watch_buffer(&mut request, &around.memory);
            }
            if let Some(capture) = &mut around.capture {
                self.trace.response(&request, status, &around.memory, capture);
            }
        }
        restored
    }

    fn watch_buffer(&self, request: &mut Request, memory: &Memory) {
        let Some(posted) = request.fingerprint else { return };
        if request.payload(memory).fingerprint().is_some_and(|now| now != posted) {
            request.fingerprint = None;
            adverb_sys::tally::finding(format_args!(
                "QP {}: the buffer of {} with wr_id {:#x} changed before its completion \
                 was polled: a NIC may read it until then, unless it is IBV_SEND_INLINE",
                self.device.number(),
                request.operation.kind(),
                request.id
            ));
        }
    }

    /// Some programs rely on a full queue, so that is routine if a poll will free a slot.
    fn full(&self, earlier: &[SendRequest<'_>], is_strict: bool) -> Error {
        let posted = self.held.iter().chain(&self.started).map(|request| request.flags);
        let all: Vec<_> = posted.chain(earlier.iter().map(|request| request.flags)).collect();
        let signals =
            |flags: &&SendFlags| self.spec.signal_all || flags.contains(SendFlags::SIGNALED);
        let (outstanding, signaled) = (all.len(), all.iter().filter(signals).count());
        if !is_strict && signaled != 0 {
            return Refusal::Full.into();
        }
        Error::exhausted(format!(
            "the send queue is full: max_send_wr is {}, and {outstanding} requests are \
             outstanding: {} unsignaled, and {signaled} signaled but unpolled",
            self.capacities.max_send_wr,
            outstanding - signaled
        ))
    }
}

/// The refusal of what the device itself would have taken.
fn beyond(refusal: Refusal) -> Error {
    Error::invalid(format!("{refusal}; --strict grants no more than was asked for"))
}
