//! The commands that make, change and destroy objects, answered as Linux answers them.

use std::os::fd::IntoRawFd;

use adverb_uverbs::abi::{self, Command};
use adverb_uverbs::dma::page_size;
use adverb_uverbs::{Call, copy_prefix};
use adverb_verbs::{
    Access, AddressVector, AhId, CqSpec, Error, Memory, Operations, PdId, QpAttributes, QpMask,
    QpSpec, QpState, QpType, RegionId, RegionSpec, Result, Token, ensure,
};
use slab::Slab;
use zerocopy::IntoBytes;

use super::interrupts::Source;
use super::queues::{Cq, Machine, Qp};
use super::{Descriptors, Hardware, Reporter, trace};
use crate::driver::{Driver, foreign};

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

impl<H: Hardware> Machine<H> {
    /// # Safety
    ///
    /// As for [`Channel::execute`](adverb_uverbs::Channel::execute).
    pub(super) unsafe fn execute(&mut self, call: &mut Call<'_>) -> Result<()> {
        macro_rules! commands {
            ($($type:ident($request:pat, $call:pat) => $body:expr,)+) => {
                match call.number {
                    $(abi::$type::NUMBER => answer::<abi::$type>(call, |$request, $call| $body),)+
                    _ => Err(Error::unsupported("this verb")),
                }
            };
        }
        commands! {
            AllocPd(_, _) => self.nic.alloc_pd().map(|pd| pd.0),
            DeallocPd(request, _) => self.nic.dealloc_pd(PdId(request.handle)),
            // SAFETY: the caller's promise.
            RegisterRegion(request, _) => unsafe { self.register(&request) },
            DeregisterRegion(request, _) => self.nic.deregister(RegionId(request.handle)),
            CreateAh(request, call) => self.create_ah(&request, call),
            DestroyAh(request, _) => self.destroy_ah(AhId(request.handle)),
            CreateChannel(_, _) => self.outlets.create_channel().map(IntoRawFd::into_raw_fd),
            CreateCq(request, call) => self.create_cq(&request, call),
            DestroyCq(request, _) => self.destroy_cq(request.handle),
            CreateQp(request, call) => self.create_qp(&request, call),
            QueryQp(request, _) => self.query_qp(&request),
            ModifyQp(request, _) => self.modify_qp(&request),
            DestroyQp(request, _) => self.destroy_qp(request.handle),
        }
    }

    unsafe fn register(&mut self, request: &abi::RegisterRegion) -> Result<abi::RegionCreated> {
        let abi::RegisterRegion { address, length, iova, pd, access } = *request;
        ensure!(
            (address ^ iova).is_multiple_of(page_size() as u64),
            "the address {address:#x} and the iova {iova:#x} lie at different offsets in their pages"
        );
        let (memory, access) =
            (Memory::Host { address: address as usize }, Access::from_bits_retain(access));
        let spec = RegionSpec { pd: PdId(pd), memory, length, iova, access };
        spec.check()?;
        self.hardware.check_region(&spec)?;
        // SAFETY: the caller's promise.
        let region = unsafe { self.nic.register(&spec) }?;
        self.hardware.add_region(&region).inspect_err(|_| drop(self.nic.deregister(region.id)))?;
        Ok(abi::RegionCreated { handle: region.id.0, lkey: region.lkey.0, rkey: region.rkey.0 })
    }

    fn create_ah(&mut self, request: &abi::CreateAh, call: &mut Call<'_>) -> Result<u32> {
        let path = AddressVector::from(&request.address);
        H::check_path(&path)?;
        let ah = self.nic.create_ah(PdId(request.pd), &path)?;
        self.hardware.add_ah(ah, &path, call).inspect_err(|_| drop(self.nic.destroy_ah(ah)))?;
        Ok(ah.0)
    }

    fn destroy_ah(&mut self, ah: AhId) -> Result<()> {
        self.nic.destroy_ah(ah).map(|()| self.hardware.remove_ah(ah))
    }

    fn create_cq(
        &mut self,
        request: &abi::CreateCq,
        call: &mut Call<'_>,
    ) -> Result<abi::CqCreated> {
        let channel = (request.channel >= 0).then_some(request.channel);
        channel.map_or(Ok(()), |channel| self.outlets.check_channel(channel))?;
        let handle = self.cqs.vacant_key();
        let mut spec = CqSpec {
            token: Token(handle as u64),
            capacity: request.capacity,
            channel: Some(self.wake.id()),
            vector: request.vector,
            ..CqSpec::default()
        };
        let ring = self.hardware.create_cq(&mut self.memory, &mut spec, call)?;
        let (nic, capacity) = (self.nic.create_cq(&spec)?, ring.capacity());
        self.cqs.insert(Cq { ring, nic, armed: None, source: Source::new(request.token, channel) });
        Ok(abi::CqCreated { handle: handle as u32, capacity })
    }

    fn destroy_cq(&mut self, handle: u32) -> Result<abi::CqDestroyed> {
        find(&mut self.cqs, handle, "CQ")?.nic.destroy()?;
        Ok(self.outlets.close(&self.cqs.remove(handle as usize).source))
    }

    fn create_qp(
        &mut self,
        request: &abi::CreateQp,
        call: &mut Call<'_>,
    ) -> Result<abi::QpCreated> {
        let kind = QpType::from_raw(request.kind.into())
            .ok_or_else(|| Error::unsupported("this type of QP"))?;
        if request.has_srq != 0 {
            return Err(Error::unsupported("shared receive queues"));
        }
        let handle = self.qps.vacant_key();
        let mut spec = QpSpec {
            token: Token(handle as u64),
            kind,
            pd: Some(PdId(request.pd)),
            xrcd: None,
            send_cq: Some(find(&mut self.cqs, request.send_cq, "CQ")?.nic.id()),
            recv_cq: Some(find(&mut self.cqs, request.recv_cq, "CQ")?.nic.id()),
            srq: None,
            capacities: request.capacities.into(),
            signal_all: request.signal_all != 0,
            required: Operations::empty(),
            block_own_multicast: false,
        };
        self.hardware.plan_qp(&mut spec, call)?;
        let nic = self.nic.create_qp(&spec)?;
        let number = nic.number();
        let rings = self
            .hardware
            .create_qp(&mut self.memory, &spec, number, call)
            .inspect_err(|_| drop(nic.destroy()))?;
        let (send_cq, recv_cq) = (request.send_cq as usize, request.recv_cq as usize);
        self.qps.insert(Qp {
            rings,
            nic,
            spec,
            send_cq,
            recv_cq,
            source: Source::new(request.token, None),
        });
        Ok(abi::QpCreated {
            handle: handle as u32,
            number: number.0,
            capacities: spec.capacities.into(),
            reserved: 0,
        })
    }

    fn query_qp(&mut self, request: &abi::QueryQp) -> Result<abi::Qp> {
        let unknown = QpMask::from_bits_retain(request.mask) - H::Driver::QUERY;
        if !unknown.is_empty() {
            return Err(Error::unsupported(&format!("querying {unknown}")));
        }
        let qp = find(&mut self.qps, request.handle, "QP")?;
        let attributes = qp.nic.query()?;
        Ok(abi::Qp {
            path: (&attributes.path).into(),
            capacities: qp.spec.capacities.into(),
            attributes: abi::Attributes {
                signal_all: qp.spec.signal_all.into(),
                ..(&attributes).into()
            },
            ..Default::default()
        })
    }

    fn modify_qp(&mut self, request: &abi::ModifyQp) -> Result<()> {
        let qp = find(&mut self.qps, request.handle, "QP")?;
        let (mut attributes, mut mask) =
            (QpAttributes::try_from(request)?, QpMask::from_bits_retain(request.mask));
        H::plan_change(qp.spec.kind, qp.nic.query()?.state, &mut attributes, &mut mask)?;
        qp.nic.modify(&attributes, mask)?;
        if mask.contains(QpMask::STATE) && attributes.state == QpState::Reset {
            trace("reset", 0, &[]);
            qp.rings.reset();
        }
        Ok(())
    }

    fn destroy_qp(&mut self, handle: u32) -> Result<u32> {
        find(&mut self.qps, handle, "QP")?.nic.destroy()?;
        Ok(self.outlets.close(&self.qps.remove(handle as usize).source).async_events)
    }
}

fn find<'a, T>(table: &'a mut Slab<T>, handle: u32, noun: &str) -> Result<&'a mut T> {
    table.get_mut(handle as usize).ok_or_else(|| foreign(noun))
}
