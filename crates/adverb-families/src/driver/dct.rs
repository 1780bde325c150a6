//! A DCT. It has no queues, and the device makes and numbers it only as it enters RTR.

use std::sync::{Arc, OnceLock};

use adverb_sys::lock::Lock;
use adverb_uverbs::abi;
use adverb_verbs::provider::QueuePair;
use adverb_verbs::{
    Batch, Error, EventsDelivered, PostError, QpAttributes, QpCapacities, QpMask, QpNumber, QpSpec,
    QpState, RecvRequest, Result, SendRequest,
};

use super::context::Cqs;
use super::object::Object;
use super::qp::{creation, modification};
use super::reader::Reader;
use super::{Completions, Creation, Driver, DriverContext, foreign};

pub(super) struct DriverDct<D: Driver> {
    object: Object,
    number: OnceLock<QpNumber>,
    capacities: QpCapacities,
    /// The polling side of its SRQ, which its CQ lists under its number.
    tracker: Lock<<D::Completions as Completions>::Tracker>,
    cq: Arc<Lock<Reader<D::Completions>>>,
    table: Arc<Cqs<D>>,
}

impl<D: Driver> DriverDct<D> {
    pub(super) fn create(
        context: &DriverContext<D>,
        spec: &QpSpec,
        options: D::QpOptions,
    ) -> Result<Self> {
        let (Some(pd), Some(send_cq), Some(recv_cq)) = (spec.pd, spec.send_cq, spec.recv_cq) else {
            return Err(Error::invalid("a DCT needs a PD, a send CQ and a receive CQ"));
        };
        let cq = context.cqs()?.get(&recv_cq).cloned().ok_or_else(|| foreign("CQ"))?;
        let (created, tracker) = Creation::run(
            context.channel(),
            creation(spec, pd, [send_cq, recv_cq]),
            |creation| context.driver.create_dct(creation, spec, options),
            |created| abi::DestroyQp { handle: created.handle, reserved: 0 },
        )?;
        Ok(Self {
            object: Object::new(&context.channel, "QP", created.handle),
            number: OnceLock::new(),
            capacities: created.capacities.into(),
            tracker: Lock::new(tracker),
            cq,
            table: context.cqs.clone(),
        })
    }
}

impl<D: Driver> QueuePair for DriverDct<D> {
    fn number(&self) -> QpNumber {
        self.number.get().copied().unwrap_or_default()
    }

    fn capacities(&self) -> QpCapacities {
        self.capacities
    }

    fn query(&self) -> Result<QpAttributes> {
        self.object.query_qp(QpMask::OF_DCT)
    }

    fn modify(&self, attributes: &QpAttributes, mask: QpMask) -> Result<()> {
        let channel = self.object.channel()?;
        let request = modification(self.object.handle, attributes, mask)?;
        // Its number may be that of a QP which is just being destroyed.
        let _table = self.table.lock();
        let number = D::modify_dct(channel, &request)?;
        if attributes.state == QpState::Rtr && self.number.set(number).is_ok() {
            self.cq.lock().qps.insert(number, self.tracker.lock().clone());
        }
        Ok(())
    }

    unsafe fn post_send(&self, _: &[SendRequest<'_>], _: Batch) -> Result<(), PostError> {
        Err(Error::invalid("a DCT has no send queue; post to a DCI").into())
    }

    unsafe fn post_recv(&self, _: &[RecvRequest<'_>], _: Batch) -> Result<(), PostError> {
        Err(Error::invalid("a DCT takes its receives from an SRQ; post to that").into())
    }

    fn destroy(&self) -> Result<EventsDelivered> {
        self.object.channel()?;
        // Its number may be given out again at once, so no other QP is made until it is forgotten.
        let _table = self.table.lock();
        let delivered = self.object.destroy_qp()?;
        if let Some(&number) = self.number.get() {
            let mut cq = self.cq.lock();
            cq.purge(number);
            cq.qps.remove(number);
        }
        Ok(delivered)
    }
}
