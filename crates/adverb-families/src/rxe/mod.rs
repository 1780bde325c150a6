//! Linux's Soft-RoCE. The kernel is its device, so it has a driver here and no model.

mod layouts;
mod queues;

use adverb_uverbs::{Channel, abi};
use adverb_verbs::{
    DeviceAttributes, DeviceCapabilities, Error, Operations, QpMask, QpSpec, QpType, Result,
};
use layouts::Place;
use queues::{RecvQueue, RxeCompletions, SendQueue, SharedRing};

use crate::driver::{Creation, Driver, EventCount, Grant, Queues};
use crate::family::Family;

const FAMILY: Family = Family("rxe");
/// The version of its part of the ABI.
pub const DRIVER_ABI: u32 = 2;

/// The rxe driver.
pub struct Rxe {
    attributes: DeviceAttributes,
}

impl Driver for Rxe {
    type SendQueue = SendQueue;
    type RecvQueue = RecvQueue;
    type Completions = RxeCompletions;
    type CqOptions = ();
    type QpOptions = ();

    const QUERY: QpMask = QpMask::all().difference(QpMask::RATE_LIMIT);

    fn open(channel: &dyn Channel) -> Result<(Self, abi::ContextCreated)> {
        let created = channel.call(&abi::GetContext {})?;
        let all = Self::claimed(&channel.call(&abi::QueryDeviceEx::default())?);
        // The device has these, but this driver does not.
        let undriven = DeviceCapabilities::MEM_WINDOW
            | DeviceCapabilities::MEM_WINDOW_TYPE_2B
            | DeviceCapabilities::MEM_MGT_EXTENSIONS;
        let attributes =
            DeviceAttributes { capabilities: all.capabilities - undriven, max_window: 0, ..all };
        Ok((Self { attributes }, created))
    }

    fn firmware(version: u64) -> String {
        let [patch, minor, major] = [0, 16, 32].map(|shift| (version >> shift) as u16);
        format!("{major}.{minor}.{patch}")
    }

    fn attributes(&self) -> DeviceAttributes {
        self.attributes.clone()
    }

    fn create_ah(&self, creation: &mut Creation<'_, abi::CreateAh>) -> Result<u16> {
        let (_, [number, _]): (_, [u32; 2]) = creation.execute(&())?;
        let number = u16::try_from(number).ok().filter(|&number| number != 0);
        number.ok_or_else(|| {
            Error::new(
                libc::EPROTO,
                "the kernel's rxe gave no 16-bit number for the address handle",
            )
        })
    }

    fn create_cq(
        &self,
        creation: &mut Creation<'_, abi::CreateCq>,
        _: EventCount,
        (): (),
    ) -> Result<RxeCompletions> {
        let (created, place) = creation.execute(&())?;
        Ok(RxeCompletions::new(SharedRing::map(creation.channel, place)?, created.handle))
    }

    fn create_qp(
        &self,
        creation: &mut Creation<'_, abi::CreateQp>,
        spec: &QpSpec,
        (): (),
    ) -> Result<Queues<Self>> {
        let offered = spec.kind.operations() & (Operations::CARRYING | Operations::FETCHING);
        let operations = FAMILY
            .check_kind(spec.kind, &[QpType::Rc, QpType::Uc, QpType::Ud])
            .and_then(|()| FAMILY.offer(offered, spec))
            .map_err(Error::routine)?;
        let (created, [recv, send]): (_, [Place; 2]) = creation.execute(&())?;
        let grant = Grant::new(spec, operations, created.capacities.into());
        let recv = spec
            .srq
            .is_none()
            .then(|| RecvQueue::map(creation.channel, recv, grant.capacities.max_recv_sge));
        let send = SendQueue::map(creation.channel, send, created.handle, grant)?;
        Ok(Queues { send, recv: recv.transpose()?, tracker: () })
    }

    fn create_srq(&self, creation: &mut Creation<'_, abi::CreateSrq>) -> Result<RecvQueue> {
        let (created, layouts::SrqCreated { place, .. }) = creation.execute(&())?;
        RecvQueue::map(creation.channel, place, created.max_sge)
    }

    fn modify_srq(
        channel: &dyn Channel,
        request: &abi::ModifySrq,
        queue: &mut RecvQueue,
    ) -> Result<()> {
        let mut place = Place::default();
        let address = (&raw mut place).expose_provenance() as u64;
        // SAFETY: the kernel writes `place` during the command, and only if the ring has moved.
        unsafe { channel.lend::<_, ()>(request, &address) }?;
        if place.size != 0 {
            *queue = RecvQueue::map(channel, place, queue.max_sge())?;
        }
        Ok(())
    }
}
