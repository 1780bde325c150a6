//! The commands that make, change and destroy objects, answered as Linux answers them.

use std::collections::VecDeque;
use std::os::fd::{BorrowedFd, IntoRawFd, RawFd};

use adverb_uverbs::abi::{self, Command, Extensible};
use adverb_uverbs::steering::*;
use adverb_uverbs::{Call, Queue, copy_prefix};
use adverb_verbs::{
    AddressVector, AhId, CqId, CqSpec, DeviceCapabilities, Error, FlowId, Gid, Lid, Moderation,
    PdId, QpAttributes, QpMask, QpNumber, QpSpec, QpState, QpType, RegionId, Result, RssSpec,
    SrqSpec, TableId, Token, WindowId, WindowType, XrcdId, XrcdSpec, ensure,
};
use slab::Slab;
use zerocopy::IntoBytes;

use super::interrupts::QueueEvents;
use super::machine::{Cq, Machine, Qp, Srq};
use super::targets::Targets;
use super::{CqeWriter, Hardware, QpQueues, SrqReader, WqeReader, trace};
use crate::driver::{Driver, Extras, foreign};

const MODIFIED: abi::QpModified =
    abi::QpModified { comp_mask: 0, length: size_of::<abi::QpModified>() as u32 };

const CQ_CREATED: u32 = size_of::<abi::CqCreatedEx>() as u32;
const QP_CREATED: u32 = size_of::<abi::QpCreatedEx>() as u32;

/// Decodes the common part of a request, and encodes that of the response that `handle` gives.
pub(super) fn answer<C: Command>(
    call: &mut Call<'_>,
    handle: impl FnOnce(C, &mut Call<'_>) -> Result<C::Response>,
) -> Result<()> {
    call.response.fill(0);
    call.driver_response.fill(0);
    let response = handle(C::from_prefix(call.request), call)?;
    copy_prefix(call.response, response.as_bytes());
    Ok(())
}

/// The kernel's side of a [`Machine`].
pub(super) struct Commands<'a, H: Hardware>(pub(super) &'a mut Machine<H>);

impl<H: Hardware> Commands<'_, H> {
    /// # Safety
    ///
    /// As for [`Channel::execute`](adverb_uverbs::Channel::execute).
    pub(super) unsafe fn execute(&mut self, call: &mut Call<'_>) -> Result<()> {
        macro_rules! commands {
            ($($type:ident($request:pat, $call:pat) => $body:expr,)+) => {
                match call.number {
                    $(abi::$type::NUMBER => answer::<abi::$type>(call, |$request, $call| $body),)+
                    _ => self.steer(call),
                }
            };
        }
        // A doorbell is for the queue as it was when it rang.
        self.0.process(Queue::Any);
        self.0.hardware.tick(&*self.0.nic);
        commands! {
            AllocPd(_, call) => self.alloc_pd(call),
            DeallocPd(request, _) => self.0.nic.dealloc_pd(PdId(request.handle)).map(|()| self.0.pds -= 1),
            // SAFETY: the caller's promise.
            RegisterRegion(request, call) => unsafe { self.0.regions.register(&mut self.0.hardware, &request, call) },
            // SAFETY: the caller's promise.
            ReregisterRegion(request, call) => unsafe { self.0.regions.reregister(&mut self.0.hardware, &request, call) },
            DeregisterRegion(request, _) => self.0.regions.deregister(&mut self.0.hardware, RegionId(request.handle)),
            AllocWindow(request, _) => self.alloc_window(&request),
            DeallocWindow(request, _) => self.0.nic.dealloc_window(WindowId(request.handle)),
            CreateAh(request, call) => self.create_ah(&request, call),
            DestroyAh(request, _) => self.destroy_ah(AhId(request.handle)),
            CreateChannel(_, _) => self.create_channel(),
            CreateCq(request, call) => self.create_cq(&request.extend(0), call),
            CreateCqEx(request, call) => self.create_cq(&request, call).map(|base| abi::CqCreatedEx { base, comp_mask: 0, length: CQ_CREATED }),
            ResizeCq(request, call) => self.resize_cq(&request, call),
            ModifyCq(request, _) => self.modify_cq(&request),
            DestroyCq(request, _) => self.destroy_cq(request.handle),
            PollCq(request, _) => self.poll_cq(&request),
            CreateSrq(request, call) => self.create_srq(&request, None, call),
            ModifySrq(request, _) => self.modify_srq(&request),
            QuerySrq(request, _) => self.query_srq(request.handle),
            DestroySrq(request, _) => self.destroy_srq(request.handle),
            OpenXrcd(request, _) => self.open_xrcd(&request),
            CloseXrcd(request, _) => self.0.nic.close_xrcd(XrcdId(request.handle)),
            CreateXrcSrq(request, call) => self.create_xrc_srq(&request, call),
            OpenQp(request, _) => self.0.targets.open(&*self.0.nic, &request),
            CreateQp(request, call) => self.create_qp(&request.extend(0), call),
            CreateQpEx(request, call) => self.create_qp(&request, call).map(|base| abi::QpCreatedEx { base, comp_mask: 0, length: QP_CREATED }),
            QueryQp(request, _) => self.query_qp(&request),
            ModifyQp(request, call) => self.modify_qp(&request, 0, call),
            ModifyQpEx(request, call) => self.modify_qp(&request.base, request.rate_limit, call).map(|()| MODIFIED),
            Attach(request, _) => self.attach(request.handle, Gid(request.gid), Lid(request.lid)),
            Detach(request, _) => self.detach(request.handle, Gid(request.gid), Lid(request.lid)),
            DestroyQp(request, _) => self.destroy_qp(request.handle),
        }
    }

    fn alloc_pd(&mut self, call: &mut Call<'_>) -> Result<u32> {
        check_room("max_pd", self.0.pds, self.0.limits.max_pd)?;
        let pd = self.0.nic.alloc_pd()?;
        self.0.pds += 1;
        self.0.hardware.add_pd(pd, call);
        Ok(pd.0)
    }

    fn alloc_window(&self, request: &abi::AllocWindow) -> Result<abi::WindowCreated> {
        if self.0.limits.max_window == 0 {
            return Err(Error::unsupported("memory windows"));
        }
        let kind = WindowType::from_raw(request.kind.into())
            .ok_or_else(|| Error::invalid("a window is of type 1 or 2"))?;
        let window = self.0.nic.alloc_window(PdId(request.pd), kind)?;
        Ok(abi::WindowCreated { handle: window.id.0, rkey: window.rkey.0 })
    }

    fn create_ah(&mut self, request: &abi::CreateAh, call: &mut Call<'_>) -> Result<u32> {
        let path = AddressVector::from(&request.address);
        H::check_path(&path)?;
        let ah = self.0.nic.create_ah(PdId(request.pd), &path)?;
        self.0.hardware.add_ah(ah, &path, call).inspect_err(|_| drop(self.0.nic.destroy_ah(ah)))?;
        Ok(ah.0)
    }

    fn destroy_ah(&mut self, ah: AhId) -> Result<()> {
        self.0.nic.destroy_ah(ah).map(|()| self.0.hardware.remove_ah(ah))
    }

    fn create_channel(&mut self) -> Result<RawFd> {
        let reader = self.0.event_files.create_channel()?;
        self.0.wake.seam().inspect(|wake| wake.stand_for(self.0.event_files.channel_counter()));
        Ok(reader.into_raw_fd())
    }

    fn create_cq(
        &mut self,
        &abi::CreateCqEx { base: request, flags, .. }: &abi::CreateCqEx,
        call: &mut Call<'_>,
    ) -> Result<abi::CqCreated> {
        let [timestamps, ignore_overrun] =
            [abi::CQ_TIMESTAMPS, abi::CQ_IGNORES_OVERRUN].map(|flag| flags & flag != 0);
        H::Driver::EXTRAS.check(Extras::TIMESTAMPS, timestamps)?;
        H::Driver::EXTRAS.check(Extras::IGNORING_OVERRUN, ignore_overrun)?;
        let channel = (request.channel >= 0).then_some(request.channel);
        channel.map_or(Ok(()), |channel| self.0.event_files.check_channel(channel))?;
        check_room("max_cq", self.0.cqs.len(), self.0.limits.max_cq)?;
        let handle = self.0.cqs.vacant_key();
        let mut spec = CqSpec {
            token: Token(handle as u64),
            capacity: request.capacity,
            channel: Some(self.0.wake.id()),
            vector: request.vector,
            timestamps,
            ignore_overrun,
        };
        let ring = self.0.hardware.create_cq(&mut self.0.memory, &mut spec, call)?;
        let (capacity, events) = (ring.capacity(), QueueEvents::new(request.token, channel));
        Ok(abi::CqCreated { handle: self.add_cq(&spec, ring, events)?, capacity })
    }

    /// The spec's token must be the next handle, which this returns.
    pub(super) fn add_cq(
        &mut self,
        spec: &CqSpec,
        ring: H::Cq,
        events: QueueEvents,
    ) -> Result<u32> {
        let nic = self.0.nic.create_cq(spec)?;
        Ok(self.0.cqs.insert(Cq {
            ring,
            nic,
            armed: None,
            armings: 0,
            has_new_cqes: false,
            is_moderated: false,
            has_overrun: false,
            events,
        }) as u32)
    }

    fn resize_cq(
        &mut self,
        request: &abi::ResizeCq,
        call: &mut Call<'_>,
    ) -> Result<abi::CqResized> {
        self.0.report(request.handle as usize);
        let cq = find(&mut self.0.cqs, request.handle, "CQ")?;
        let backing = cq.ring.resize(&mut self.0.hardware, request.capacity, call)?;
        // The ring has moved. If the NIC holds too much to shrink, it keeps its size.
        let _ = cq.nic.resize(backing);
        Ok(abi::CqResized { capacity: cq.ring.capacity(), reserved: 0 })
    }

    fn modify_cq(&mut self, request: &abi::ModifyCq) -> Result<()> {
        let abi::ModifyCq { handle, mask, count, period, reserved } = *request;
        ensure!(mask != 0 && reserved == 0, "a change to a CQ needs a mask, and no reserved bits");
        if mask != abi::CQ_MODERATE {
            return Err(Error::unsupported("this change to a CQ"));
        }
        let (cq, moderation) = (find(&mut self.0.cqs, handle, "CQ")?, Moderation { count, period });
        H::Driver::EXTRAS.check(Extras::MODERATION, true)?;
        cq.nic.moderate(moderation)?;
        // An event that the NIC held is released under the old setting.
        cq.is_moderated = true;
        self.0.process_armed();
        self.0.cqs[handle as usize].is_moderated = moderation.is_on();
        Ok(())
    }

    /// `ib_uverbs_poll_cq` calls the driver once for each CQE that is wanted.
    fn poll_cq(&mut self, request: &abi::PollCq) -> Result<[u32; 2]> {
        let cq = find(&mut self.0.cqs, request.handle, "CQ")?;
        if request.limit != 0 {
            cq.ring.polled()?;
        }
        Ok([0; 2])
    }

    pub(super) fn destroy_cq(&mut self, handle: u32) -> Result<abi::CqDestroyed> {
        find(&mut self.0.cqs, handle, "CQ")?.nic.destroy()?;
        self.0.watch.remove(Queue::Completion(handle));
        Ok(self.0.event_files.close(&self.0.cqs.remove(handle as usize).events))
    }

    fn create_srq(
        &mut self,
        request: &abi::CreateSrq,
        xrc: Option<(XrcdId, CqId)>,
        call: &mut Call<'_>,
    ) -> Result<abi::SrqCreated> {
        let abi::CreateSrq { token, pd, max_wr, max_sge, .. } = *request;
        let handle = self.0.srqs.vacant_key() as u32;
        let mut spec = SrqSpec { token: Token(handle.into()), pd: PdId(pd), max_wr, max_sge, xrc };
        let ring = self.0.hardware.create_srq(&mut self.0.memory, &mut spec, call)?;
        self.add_srq(&spec, ring, QueueEvents::new(token, None), call)
    }

    /// The spec's token must be the next handle.
    pub(super) fn add_srq(
        &mut self,
        spec: &SrqSpec,
        ring: Box<dyn SrqReader>,
        events: QueueEvents,
        call: &mut Call<'_>,
    ) -> Result<abi::SrqCreated> {
        check_room("max_srq", self.0.srqs.len(), self.0.limits.max_srq)?;
        let nic = self.0.nic.create_srq(spec)?;
        let number = nic.number().map(|number| number.0);
        let handle = self.0.srqs.insert(Srq { ring, nic, pd: spec.pd, events }) as u32;
        self.0.hardware.number_srq(handle, number, call);
        Ok(abi::SrqCreated {
            handle,
            max_wr: spec.max_wr,
            max_sge: spec.max_sge,
            number: number.unwrap_or(handle),
        })
    }

    fn modify_srq(&mut self, request: &abi::ModifySrq) -> Result<()> {
        let abi::ModifySrq { handle, mask, max_wr, limit } = *request;
        let (max_wr, limit) = ((mask & 1 != 0).then_some(max_wr), (mask & 2 != 0).then_some(limit));
        let resizes = self.0.limits.capabilities.contains(DeviceCapabilities::SRQ_RESIZE);
        ensure!(max_wr.is_none() || resizes, "{} cannot resize an SRQ", H::NAMEPLATE.driver);
        let srq = find(&mut self.0.srqs, handle, "SRQ")?;
        limit.map_or(Ok(()), |limit| srq.ring.check_limit(limit))?;
        srq.nic.modify(max_wr, limit)
    }

    fn query_srq(&mut self, handle: u32) -> Result<abi::Srq> {
        let Srq { ring, nic, .. } = find(&mut self.0.srqs, handle, "SRQ")?;
        let srq = nic.query()?;
        let mut answer =
            abi::Srq { max_wr: srq.max_wr, max_sge: srq.max_sge, limit: srq.limit, reserved: 0 };
        ring.describe(&mut answer);
        Ok(answer)
    }

    pub(super) fn destroy_srq(&mut self, handle: u32) -> Result<u32> {
        find(&mut self.0.srqs, handle, "SRQ")?.nic.destroy()?;
        self.0.watch.remove(Queue::SharedRecv(handle));
        Ok(self.0.event_files.close(&self.0.srqs.remove(handle as usize).events).async_events)
    }

    /// Reports what a queue pair has taken from its SRQ, before a reset or its destruction drops
    /// those completions. The driver frees a request's place only when it sees one.
    fn settle_shared(&mut self, qp: u32) {
        if let Some(qp) = self.0.qps.get(qp as usize).filter(|qp| qp.spec.srq.is_some()) {
            self.0.report(qp.recv_cq);
        }
    }

    fn open_xrcd(&mut self, &abi::OpenXrcd { file, flags }: &abi::OpenXrcd) -> Result<u32> {
        H::Driver::EXTRAS.check(Extras::XRC, true)?;
        ensure!(file >= -1, "{file} is not a file descriptor");
        // SAFETY: the caller keeps it for the length of the command. If it is not open, the NIC's
        // attempt to duplicate it fails.
        let file = (file >= 0).then(|| unsafe { BorrowedFd::borrow_raw(file) });
        let (create, exclusive) = (flags & libc::O_CREAT != 0, flags & libc::O_EXCL != 0);
        Ok(self.0.nic.open_xrcd(&XrcdSpec { file, create, exclusive })?.0)
    }

    fn create_xrc_srq(
        &mut self,
        request: &abi::CreateXrcSrq,
        call: &mut Call<'_>,
    ) -> Result<abi::SrqCreated> {
        let abi::CreateXrcSrq { token, kind, pd, max_wr, max_sge, limit, xrcd, cq, .. } = *request;
        let xrc = match kind {
            0 => None,
            abi::SRQ_XRC => Some((XrcdId(xrcd), find(&mut self.0.cqs, cq, "CQ")?.nic.id())),
            _ => return Err(Error::unsupported("tag matching")),
        };
        self.create_srq(&abi::CreateSrq { token, pd, max_wr, max_sge, limit }, xrc, call)
    }

    /// `spec`, with the next handle as its token and with the software NIC's names for `queues`.
    pub(super) fn place_qp(&mut self, spec: QpSpec, queues: QpQueues) -> Result<QpSpec> {
        let srq = queues.srq.map(|srq| find(&mut self.0.srqs, srq, "SRQ")).transpose()?;
        Ok(QpSpec {
            srq: srq.map(|srq| srq.nic.id()),
            token: Token(self.0.qps.vacant_key() as u64),
            send_cq: Some(find(&mut self.0.cqs, queues.send_cq, "CQ")?.nic.id()),
            recv_cq: Some(find(&mut self.0.cqs, queues.recv_cq, "CQ")?.nic.id()),
            ..spec
        })
    }

    fn create_qp(
        &mut self,
        &abi::CreateQpEx { base: mut request, comp_mask, flags, table, .. }: &abi::CreateQpEx,
        call: &mut Call<'_>,
    ) -> Result<abi::QpCreated> {
        if (comp_mask, flags, request.kind) == (QP_HAS_TABLE, 0, QpType::Raw as u8) {
            return self.create_rss_qp(&request, table, call);
        }
        let is_plain =
            comp_mask == 0 && flags & !(abi::QP_BLOCKS_OWN_MULTICAST | abi::QP_STRIPS_VLAN) == 0;
        let kind = QpType::from_abi(request.kind.into()).filter(|_| is_plain);
        let kind = kind.ok_or_else(|| Error::unsupported("this type of QP, or its flags"))?;
        let kind = if kind == QpType::Srd { H::own_kind(call)? } else { kind };
        match kind {
            QpType::XrcRecv => return self.0.targets.create(&*self.0.nic, &request),
            QpType::XrcSend => request.recv_cq = request.send_cq,
            _ => {}
        }
        self.add_qp(&request, kind, flags, call)
    }

    /// Creates a queue pair that has rings, or a work queue.
    fn add_qp(
        &mut self,
        request: &abi::CreateQp,
        kind: QpType,
        flags: u32,
        call: &mut Call<'_>,
    ) -> Result<abi::QpCreated> {
        let [block_own_multicast, strip_vlan] =
            [abi::QP_BLOCKS_OWN_MULTICAST, abi::QP_STRIPS_VLAN].map(|flag| flags & flag != 0);
        H::Driver::EXTRAS.check(Extras::BLOCKING_OWN_MULTICAST, block_own_multicast)?;
        let abi::CreateQp { token, pd, send_cq, recv_cq, srq, has_srq, .. } = *request;
        let queues = QpQueues { send_cq, recv_cq, srq: (has_srq != 0).then_some(srq) };
        let asked = QpSpec {
            pd: Some(PdId(pd)),
            capacities: request.capacities.into(),
            signal_all: request.signal_all != 0,
            block_own_multicast,
            strip_vlan,
            drop_long_datagrams: H::QUIRKS.failed_receive_flushes,
            ..QpSpec::new(kind)
        };
        let mut spec = self.place_qp(asked, queues)?;
        self.0.hardware.plan_qp(&mut spec, call)?;
        let (handle, QpNumber(number)) =
            self.insert_qp(spec, queues, QueueEvents::new(token, None), |machine, number| {
                machine.hardware.create_qp(&mut machine.memory, &spec, number, call)
            })?;
        // Its driver learns a DCT's number only in RTR.
        let number = if kind == QpType::Dct { 0 } else { number };
        Ok(abi::QpCreated { handle, number, capacities: spec.capacities.into(), reserved: 0 })
    }

    /// Creates a queue pair whose spec has been [placed](Self::place_qp), and has its `rings` made.
    pub(super) fn insert_qp(
        &mut self,
        spec: QpSpec,
        queues: QpQueues,
        events: QueueEvents,
        rings: impl FnOnce(&mut Machine<H>, QpNumber) -> Result<H::Qp>,
    ) -> Result<(u32, QpNumber)> {
        check_room("max_qp", self.0.qps.len(), self.0.limits.max_qp)?;
        let nic =
            self.0.nic.create_qp(&QpSpec { capacities: self.0.hardware.backing(&spec), ..spec })?;
        let number = nic.number();
        let mut rings = rings(self.0, number).inspect_err(|_| drop(nic.destroy()))?;
        let (send_cq, recv_cq) = (queues.send_cq as usize, queues.recv_cq as usize);
        let recv_pd = queues.srq.map(|srq| self.0.srqs[srq as usize].pd).or(spec.pd);
        if let Some((nic, recv_pd)) = nic.seam().zip(recv_pd) {
            let cqs = [send_cq, recv_cq].map(|cq| &self.0.cqs[cq].ring);
            self.0.hardware.attach_qp(&mut rings, nic, recv_pd, cqs);
        }
        let (state, failures, groups) = (QpState::Reset, VecDeque::new(), Vec::new());
        let handle = self.0.qps.insert(Qp {
            state,
            rings,
            nic,
            failures,
            groups,
            spec,
            send_cq,
            recv_cq,
            events,
        });
        self.0.numbers.insert(number, handle);
        Ok((handle as u32, number))
    }

    fn query_qp(&mut self, request: &abi::QueryQp) -> Result<abi::Qp> {
        let unknown = QpMask::from_bits_retain(request.mask) - H::QUERIES;
        if !unknown.is_empty() {
            return Err(Error::unsupported(&format!("querying {unknown}")));
        }
        let (mut attributes, spec) = match Targets::owns(request.handle) {
            true => (self.0.targets.get(request.handle)?.nic.query()?, None),
            false => find(&mut self.0.qps, request.handle, "QP")
                .and_then(|qp| Ok((qp.nic.query()?, Some(qp.spec))))?,
        };
        let kind = spec.map_or(QpType::XrcRecv, |spec| spec.kind);
        H::report_qp(kind, QpMask::from_bits_retain(request.mask), &mut attributes)?;
        let mut answer = abi::Qp {
            path: (&attributes.path).into(),
            capacities: spec.map(|spec| spec.capacities).unwrap_or_default().into(),
            attributes: abi::Attributes {
                signal_all: spec.is_some_and(|spec| spec.signal_all).into(),
                ..(&attributes).into()
            },
            ..Default::default()
        };
        self.0.qps.get(request.handle as usize).inspect(|qp| qp.rings.describe(&mut answer));
        Ok(answer)
    }

    fn modify_qp(
        &mut self,
        request: &abi::ModifyQp,
        rate_limit: u32,
        call: &mut Call<'_>,
    ) -> Result<()> {
        let mut attributes = QpAttributes { rate_limit, ..QpAttributes::try_from(request)? };
        let mut mask = QpMask::from_bits_retain(request.mask);
        if !Targets::owns(request.handle) {
            return self.change_qp(request.handle, attributes, mask, call);
        }
        let nic = &self.0.targets.get(request.handle)?.nic;
        H::plan_change(QpType::XrcRecv, nic.query()?.state, &mut attributes, &mut mask)?;
        nic.modify(&attributes, mask)
    }

    /// Modifies a queue pair that has rings, or a work queue.
    fn change_qp(
        &mut self,
        handle: u32,
        mut attributes: QpAttributes,
        mut mask: QpMask,
        call: &mut Call<'_>,
    ) -> Result<()> {
        let is_paced = mask.contains(QpMask::RATE_LIMIT);
        H::Driver::EXTRAS.check(Extras::RATE_LIMITS, is_paced)?;
        let qp = find(&mut self.0.qps, handle, "QP")?;
        self.0.hardware.check_change(qp.spec.kind, qp.state, call)?;
        let from = qp.nic.query()?.state;
        H::plan_change(qp.spec.kind, from, &mut attributes, &mut mask)?;
        if mask.contains(QpMask::STATE) {
            qp.rings.plan_move(from, attributes.state)?;
        }
        self.apply_change(handle, attributes, mask, is_paced, call)
    }

    /// Makes a change that the kernel has passed. The model keeps a rate limit itself.
    pub(super) fn apply_change(
        &mut self,
        handle: u32,
        attributes: QpAttributes,
        mask: QpMask,
        is_paced: bool,
        call: &mut Call<'_>,
    ) -> Result<()> {
        self.settle_shared(handle);
        let qp = find(&mut self.0.qps, handle, "QP")?;
        if !(is_paced && mask.is_empty()) {
            qp.nic.modify(&QpAttributes { rate_limit: 0, ..attributes }, mask)?;
        }
        if mask.contains(QpMask::STATE) && attributes.state == QpState::Reset {
            trace("reset", 0, &[]);
            qp.rings.reset();
            qp.failures.clear();
        }
        qp.state = qp.nic.query()?.state;
        qp.rings.changed(qp.state, call);
        if (qp.spec.kind, qp.state) == (QpType::Raw, QpState::Rtr) {
            self.0.unannounced.push(handle as usize);
        }
        if is_paced {
            qp.rings.limit_rate(attributes.rate_limit);
            self.0.watch(Queue::Send(handle));
        }
        self.0.fetch_receives(handle as usize);
        self.0.fetch_sends(handle as usize);
        Ok(())
    }

    fn attach(&mut self, handle: u32, group: Gid, lid: Lid) -> Result<()> {
        let most = self.0.limits.max_multicast_members as usize;
        let members = self.0.qps.iter().filter(|(_, qp)| qp.groups.contains(&group)).count();
        let qp = self.member(handle)?;
        let is_new = !qp.groups.contains(&group);
        if is_new && members >= most {
            return Err(Error::exhausted(format!("a multicast group may have {most} QPs")));
        }
        qp.nic.attach(group, lid).map(|()| qp.groups.extend(is_new.then_some(group)))
    }

    fn detach(&mut self, handle: u32, group: Gid, lid: Lid) -> Result<()> {
        let qp = self.member(handle)?;
        qp.nic.detach(group, lid).map(|()| qp.groups.retain(|&joined| joined != group))
    }

    /// A queue pair that is to join or leave a multicast group.
    fn member(&mut self, handle: u32) -> Result<&mut Qp<H>> {
        if self.0.limits.max_multicast_groups == 0 {
            return Err(Error::unsupported("multicast"));
        }
        find(&mut self.0.qps, handle, "QP")
    }

    pub(super) fn destroy_qp(&mut self, handle: u32) -> Result<u32> {
        if Targets::owns(handle) {
            return self.0.targets.destroy(handle, &mut self.0.event_files);
        }
        self.settle_shared(handle);
        find(&mut self.0.qps, handle, "QP")?.nic.destroy()?;
        let qp = self.0.qps.remove(handle as usize);
        self.0.numbers.remove(qp.nic.number());
        self.0.watch.remove(Queue::Send(handle));
        self.0.watch.remove(Queue::Recv(handle));
        Ok(self.0.event_files.close(&qp.events).async_events)
    }

    /// Answers the commands for flow rules, work queues and RSS, and refuses any other.
    fn steer(&mut self, call: &mut Call<'_>) -> Result<()> {
        let is_offered = H::Driver::EXTRAS.contains(Extras::RAW_PACKETS);
        match Some(call.number).filter(|_| is_offered) {
            Some(CreateFlow::NUMBER) => {
                answer(call, |request, call| self.create_flow(&request, call))
            }
            Some(DestroyFlow::NUMBER) => {
                answer(call, |flow: DestroyFlow, _| self.0.nic.destroy_flow(FlowId(flow.handle)))
            }
            Some(CreateWq::NUMBER) => answer(call, |request, call| self.create_wq(&request, call)),
            Some(ModifyWq::NUMBER) => answer(call, |request: ModifyWq, call| {
                let (attributes, mask) = request.decode()?;
                self.change_qp(request.handle, attributes, mask, call)
            }),
            Some(DestroyWq::NUMBER) => answer(call, |wq: DestroyWq, _| {
                let (events, length) =
                    (self.destroy_qp(wq.handle)?, size_of::<WqDestroyed>() as u32);
                Ok(WqDestroyed { length, events, ..Default::default() })
            }),
            Some(CreateTable::NUMBER) => {
                answer(call, |request, call| self.create_table(&request, call))
            }
            Some(DestroyTable::NUMBER) => answer(call, |table: DestroyTable, _| {
                self.0.nic.destroy_table(TableId(table.handle))
            }),
            _ => Err(Error::unsupported("this verb")),
        }
    }

    fn create_rss_qp(
        &mut self,
        request: &abi::CreateQp,
        table: u32,
        call: &Call<'_>,
    ) -> Result<abi::QpCreated> {
        let (fields, key) =
            H::plan_rss(self.0.table_sizes.get(&table).map_or(0, |&size| size), call)?;
        let nic = self.0.nic.create_rss_qp(&RssSpec {
            pd: PdId(request.pd),
            table: TableId(table),
            fields,
            key,
        })?;
        Ok(self.0.targets.add(nic, request.token))
    }

    fn create_flow(&mut self, request: &CreateFlow, call: &Call<'_>) -> Result<FlowCreated> {
        let rule = request.decode(rest::<CreateFlow>(call))?;
        H::check_flow(&rule)?;
        self.0.fetch_unannounced();
        let qp = match Targets::owns(request.qp) {
            true => &self.0.targets.get(request.qp)?.nic,
            false => &find(&mut self.0.qps, request.qp, "QP")?.nic,
        };
        Ok(FlowCreated { comp_mask: 0, handle: qp.create_flow(&rule)?.0 })
    }

    fn create_wq(&mut self, request: &CreateWq, call: &mut Call<'_>) -> Result<WqCreated> {
        let CreateWq { token, pd, cq, max_wr: max_recv_wr, max_sge: max_recv_sge, .. } = *request;
        if (request.kind, request.flags & !WQ_STRIPS_VLAN) != (0, 0) {
            return Err(Error::unsupported("this type of work queue, or its flags"));
        }
        let flags = if request.flags == 0 { 0 } else { abi::QP_STRIPS_VLAN };
        let capacities = abi::Capacities { max_recv_wr, max_recv_sge, ..Default::default() };
        let request =
            abi::CreateQp { token, pd, send_cq: cq, recv_cq: cq, capacities, ..Default::default() };
        let abi::QpCreated { handle, number, capacities, .. } =
            self.add_qp(&request, QpType::Wq, flags, call)?;
        let (max_wr, max_sge) = (capacities.max_recv_wr, capacities.max_recv_sge);
        Ok(WqCreated {
            comp_mask: 0,
            length: size_of::<WqCreated>() as u32,
            handle,
            max_wr,
            max_sge,
            number,
        })
    }

    fn create_table(&mut self, request: &CreateTable, call: &Call<'_>) -> Result<TableCreated> {
        let queues = request.queues(rest::<CreateTable>(call))?.into_iter();
        let queues = queues.map(|wq| Ok(find(&mut self.0.qps, wq, "work queue")?.nic.number()));
        let queues = queues.collect::<Result<Vec<_>>>()?;
        let TableId(handle) = self.0.nic.create_table(&queues)?;
        self.0.table_sizes.insert(handle, queues.len());
        Ok(TableCreated {
            comp_mask: 0,
            length: size_of::<TableCreated>() as u32,
            handle,
            number: handle,
        })
    }
}

/// Refuses another object of a kind that the context has `count` of, if that is the device's limit.
fn check_room(name: &str, count: usize, limit: u32) -> Result<()> {
    if count < limit as usize {
        return Ok(());
    }
    Err(Error::exhausted(format!("the context has reached the device's {name} of {limit}")))
}

/// What follows the fixed part of a request.
fn rest<'a, C: Command>(call: &Call<'a>) -> &'a [u8] {
    call.request.get(size_of::<C>()..).unwrap_or_default()
}

pub(super) fn find<'a, T>(table: &'a mut Slab<T>, handle: u32, noun: &str) -> Result<&'a mut T> {
    table.get_mut(handle as usize).ok_or_else(|| foreign(noun))
}
