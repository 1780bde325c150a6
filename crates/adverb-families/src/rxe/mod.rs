//! Linux's Soft-RoCE. The kernel is its device, so it has a driver here and no model.

mod layouts;
mod queues;

use adverb_uverbs::{Channel, abi};
use adverb_verbs::{
    DeviceAttributes, DeviceCapabilities, Error, Operations, QpMask, QpSpec, QpType, Result,
};
use layouts::Place;
use queues::{RecvQueue, RxeCompletions, SendQueue, Shared};

use crate::driver::{Creation, Driver, EventCount, Queues};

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
        let device = channel.call(&abi::QueryDeviceEx::default())?;
        let [patch, minor, major] = [0, 16, 32].map(|shift| (device.base.firmware >> shift) as u16);
        let all = DeviceAttributes::from(&device);
        // The device has these, but this driver does not.
        let undriven = DeviceCapabilities::MEM_WINDOW
            | DeviceCapabilities::MEM_WINDOW_TYPE_2B
            | DeviceCapabilities::MEM_MGT_EXTENSIONS;
        let attributes = DeviceAttributes {
            firmware: format!("{major}.{minor}.{patch}"),
            capabilities: all.capabilities - undriven,
            max_window: 0,
            ..all
        };
        Ok((Self { attributes }, created))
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
        Ok(RxeCompletions::new(Shared::map(creation.channel, place)?, created.handle))
    }

    fn create_qp(
        &self,
        creation: &mut Creation<'_, abi::CreateQp>,
        spec: &QpSpec,
        (): (),
    ) -> Result<Queues<Self>> {
        if !matches!(spec.kind, QpType::Rc | QpType::Uc | QpType::Ud) {
            return Err(Error::unsupported(&format!("{} QPs", spec.kind)));
        }
        let operations = spec.kind.operations() & (Operations::CARRYING | Operations::FETCHING);
        if !operations.contains(spec.required) {
            return Err(Error::unsupported(&(spec.required - operations).to_string()));
        }
        let (created, [recv, send]): (_, [Place; 2]) = creation.execute(&())?;
        let granted =
            QpSpec { capacities: created.capacities.into(), required: operations, ..*spec };
        let recv = spec
            .srq
            .is_none()
            .then(|| RecvQueue::map(creation.channel, recv, granted.capacities.max_recv_sge));
        let send = SendQueue::map(creation.channel, send, created.handle, &granted)?;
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
