//! What every model shares: the kernel's side of the ABI, over the software NIC.
//!
//! A model only translates. A family implements [`Hardware`] for its part of each command,
//! [`WqeReader`] to turn WQEs into requests, and [`CqeWriter`] to turn completions into CQEs.
//! Objects, states, keys and transports are the software NIC's.

mod channel;
mod commands;
mod device;
mod gids;
mod interrupts;
mod machine;
mod memory;
mod own;
mod parts;
mod regions;
mod targets;
pub(crate) mod udata;
mod watch;

use std::fmt::Display;
use std::sync::Arc;

use adverb_nic::Config;
use adverb_uverbs::method::{self, Invocation};
use adverb_uverbs::{Call, abi};
use adverb_verbs::provider::Context;
use adverb_verbs::seam::{self, Work};
use adverb_verbs::{
    Access, AddressVector, AhId, Completion, CompletionOpcode, CqSpec, DeviceAttributes,
    DeviceMemoryId, Error, FlowRule, Gid, HashFields, HashKey, Memory, Notify, PdId,
    PortAttributes, QpAttributes, QpCapacities, QpMask, QpNumber, QpSpec, QpState, QpType,
    RecvRequest, Region, RegionId, RegionSpec, Result, SrqSpec, Status, Transport,
};
pub use device::{ModelDevice, Modelled};
pub(crate) use interrupts::Pipe;
pub use memory::{Block, DeviceMemory};
pub use own::{OwnEvent, OwnQp, OwnQueues, QpQueues};
pub use parts::trace;
pub(crate) use parts::{AhNumbers, Fetched, inline_sge};
pub use regions::bind;

use crate::driver::Driver;

/// What sysfs says of a device, and what a stock library chooses its driver by.
#[derive(Clone, Copy, Debug)]
pub struct Nameplate {
    /// The name of a device, without its number.
    pub prefix: &'static str,
    /// The name of its kernel driver.
    pub driver: &'static str,
    /// The version of that driver's part of the ABI.
    pub driver_abi: u32,
    /// Its PCI vendor and device ids.
    pub pci_id: (u16, u16),
    /// The protocols that it speaks.
    pub transport: Transport,
    /// The library of rdma-core that holds its stock driver.
    pub stock_library: &'static str,
    /// Whether that driver's completion queues all have the extended struct, with its functions.
    pub stock_extended_cqs: bool,
    /// The same for its queue pairs.
    pub stock_extended_qps: bool,
}

/// The ways in which a family needs special care under its stock driver.
#[derive(Clone, Copy, Debug)]
pub struct Quirks {
    /// One register rings every queue, so it is [read](Hardware::take_doorbell) whenever the model
    /// runs, and no two calls may ring it at once.
    pub one_doorbell: bool,
    /// Only the releases that modify by the extended command have extended queue pairs.
    pub late_extended_qps: bool,
    /// The driver replaces the function that completes a batch, whenever the state changes.
    pub replaces_complete: bool,
    /// The driver flushes a receive queue at its first failure, so a datagram that is too long must
    /// be dropped.
    pub failed_receive_flushes: bool,
    /// There is no SQE state: a failed send takes any queue pair to ERR.
    pub failed_send_ends_qp: bool,
    /// The driver may put an arming off until the next event has been taken.
    pub postpones_arming: bool,
}

impl Quirks {
    /// Those of a family that needs none.
    pub const NONE: Self = Self {
        one_doorbell: false,
        late_extended_qps: false,
        replaces_complete: false,
        failed_receive_flushes: false,
        failed_send_ends_qp: false,
        postpones_arming: false,
    };
}

/// The queue that a doorbell names. Those other than queue pairs go by their spec's token.
#[derive(Clone, Copy, Debug)]
pub enum DoorbellTarget {
    /// A queue pair's send queue.
    Send(QpNumber),
    /// A queue pair's receive queue.
    Recv(QpNumber),
    /// A shared receive queue.
    SharedRecv(u32),
    /// A completion queue.
    Completion(u32),
}

/// The software NIC under a context of a model.
pub struct Backend {
    /// Its context.
    pub nic: Arc<dyn Context>,
    /// How many ports it has.
    pub ports: u8,
    /// The first of them.
    pub port: PortAttributes,
    /// That port's first GID.
    pub address: Gid,
    /// Whether it reaches other hosts.
    pub is_networked: bool,
}

/// A NIC together with its kernel driver, as one context sees them.
///
/// A method that takes a [`Call`] reads the driver's part of the request, and answers it.
#[allow(unused_variables, reason = "the optional parts name their arguments for the reader")]
pub trait Hardware: Sized + Send + 'static {
    /// The Rust driver that runs on it.
    type Driver: Driver;
    /// Its view of a queue pair.
    type Qp: WqeReader<Self>;
    /// Its view of a completion queue.
    type Cq: CqeWriter<Self>;

    /// Who it is.
    const NAMEPLATE: Nameplate;
    /// What it reports as its vendor.
    const VENDOR_ID: u32 = Self::NAMEPLATE.pci_id.0 as u32;
    /// The version of its firmware, as its driver reads that.
    const FIRMWARE: u64 = 0;
    /// The attributes that its kernel driver lets a query of a queue pair ask for.
    const QUERIES: QpMask = QpMask::from_bits_retain(u32::MAX);
    /// Whether a region can be re-registered.
    const REREGISTERS: bool = false;
    /// Whether requests complete in order, so that a malformed one ends its queue pair.
    const ORDERED: bool = true;
    /// What special care it needs.
    const QUIRKS: Quirks = Quirks::NONE;

    /// The settings that the software NIC needs under it, given the user's.
    fn configure(config: Config) -> Config;

    /// Its PCI device id, if the environment may choose another chip than the nameplate's.
    fn part() -> u16 {
        Self::NAMEPLATE.pci_id.1
    }

    /// The version of that chip's firmware.
    fn firmware() -> u64 {
        Self::FIRMWARE
    }

    /// Its features and limits, given those of the software NIC that its driver could offer.
    fn attributes(nic: DeviceAttributes) -> DeviceAttributes;

    /// Its port, given that of the software NIC.
    fn port(nic: PortAttributes) -> PortAttributes {
        nic
    }

    /// Creates a context over one of the software NIC's.
    fn open(backend: Backend, memory: &mut DeviceMemory, call: &mut Call<'_>) -> Result<Self>;

    /// Brings up to date a clock that its driver can read.
    fn tick(&mut self, nic: &dyn Context) {}

    /// Completes the answer to a query of the device, whose common part is `device`.
    fn describe(device: &abi::DeviceEx, call: &mut Call<'_>) {}

    /// Answers a method of the driver's own.
    fn invoke(context: &mut OwnQueues<'_, Self>, invocation: &mut Invocation<'_>) -> Result<()> {
        Err(method::unknown())
    }

    /// Passes on these `events` of its [own queues](OwnQueues) and of the ports, and returns whether
    /// every one so far has reached the program.
    fn raise(&mut self, events: impl Iterator<Item = OwnEvent>) -> bool {
        true
    }

    /// Empties a register that queues share. Its value goes to the `note_doorbell` of the one
    /// named.
    fn take_doorbell(&mut self) -> Option<(DoorbellTarget, u64)> {
        None
    }

    /// Answers the driver's part of allocating a protection domain.
    fn add_pd(&mut self, pd: PdId, call: &mut Call<'_>) {}

    /// Checks a region that is about to be registered.
    fn check_region(&self, spec: &RegionSpec) -> Result<()> {
        if spec.access.contains(Access::ON_DEMAND) {
            return Err(Error::unsupported("on-demand paging"));
        }
        Ok(())
    }

    /// Checks a region of device memory, and returns where that lies in this process.
    fn locate(&self, memory: DeviceMemoryId, offset: u64, spec: &RegionSpec) -> Result<Memory> {
        Err(Error::unsupported("device memory"))
    }

    /// Takes note of a region. If this fails, the region is deregistered.
    fn add_region(&mut self, region: &Region, spec: &RegionSpec, call: &Call<'_>) -> Result<()> {
        Ok(())
    }

    /// Takes note that a region has been re-registered.
    fn change_region(&mut self, region: &Region, spec: &RegionSpec) {}

    /// Checks that a region may be re-registered, if the family [can](Self::REREGISTERS) do that.
    fn check_reregistration(&self, region: RegionId) -> Result<()> {
        Ok(())
    }

    /// Checks that a region may be deregistered.
    fn check_deregistration(&self, region: RegionId) -> Result<()> {
        Ok(())
    }

    /// Forgets a region.
    fn remove_region(&mut self, region: RegionId) {}

    /// Checks the path of an address handle that is about to be created.
    fn check_path(path: &AddressVector) -> Result<()> {
        Ok(())
    }

    /// Takes note of an address handle. If this fails, the handle is destroyed.
    fn add_ah(&mut self, ah: AhId, path: &AddressVector, call: &mut Call<'_>) -> Result<()>;

    /// Forgets an address handle.
    fn remove_ah(&mut self, ah: AhId) {}

    /// Sets up a completion queue, and makes `spec` say what the software NIC must hold for it.
    fn create_cq(
        &mut self,
        memory: &mut DeviceMemory,
        spec: &mut CqSpec,
        call: &mut Call<'_>,
    ) -> Result<Self::Cq>;

    /// Sets up a shared receive queue, and makes `spec` say what it is granted.
    fn create_srq(
        &mut self,
        memory: &mut DeviceMemory,
        spec: &mut SrqSpec,
        call: &mut Call<'_>,
    ) -> Result<Box<dyn SrqReader>> {
        Err(Error::unsupported("shared receive queues"))
    }

    /// Answers the driver for a shared receive queue that now exists. An XRC one has a `number`.
    fn number_srq(&mut self, token: u32, number: Option<u32>, call: &mut Call<'_>) {}

    /// What a queue pair is whose type the ABI leaves to the driver.
    fn own_kind(call: &Call<'_>) -> Result<QpType> {
        Ok(QpType::Srd)
    }

    /// Checks a queue pair that is about to be created, and makes `spec` say what it is granted.
    fn plan_qp(&self, spec: &mut QpSpec, call: &Call<'_>) -> Result<()>;

    /// What the software NIC must hold for a queue pair, whose rings may take more than was granted.
    fn backing(&self, spec: &QpSpec) -> QpCapacities {
        spec.capacities
    }

    /// Sets up a queue pair. If this fails, the queue pair is destroyed.
    fn create_qp(
        &mut self,
        memory: &mut DeviceMemory,
        spec: &QpSpec,
        number: QpNumber,
        call: &mut Call<'_>,
    ) -> Result<Self::Qp>;

    /// Finishes a new queue pair, given the software NIC's, the PD of its receives, and its send and
    /// receive CQs.
    fn attach_qp(
        &self,
        qp: &mut Self::Qp,
        nic: &dyn seam::QueuePair,
        recv_pd: PdId,
        cqs: [&Self::Cq; 2],
    ) {
    }

    /// Reads the hash of an RSS queue pair from the driver's request.
    fn plan_rss(table_size: usize, call: &Call<'_>) -> Result<(HashFields, HashKey)> {
        Err(Error::unsupported("RSS"))
    }

    /// Checks a flow rule that is about to be created.
    fn check_flow(rule: &FlowRule) -> Result<()> {
        Err(Error::unsupported("flow rules"))
    }

    /// Checks the driver's part of the modification of a queue pair that has rings.
    fn check_change(&self, kind: QpType, from: QpState, call: &Call<'_>) -> Result<()> {
        Ok(())
    }

    /// Turns a queue pair's attributes into those that a query for `mask` gives.
    fn report_qp(kind: QpType, mask: QpMask, attributes: &mut QpAttributes) -> Result<()> {
        Ok(())
    }

    /// Checks a modification, and adds to it what the device itself decides.
    fn plan_change(
        kind: QpType,
        from: QpState,
        attributes: &mut QpAttributes,
        mask: &mut QpMask,
    ) -> Result<()>;
}

/// The consuming end of a queue pair's rings. It trusts nothing that it reads there.
///
/// A request's `id` is the family's own, and holds whatever its CQE will need.
pub trait WqeReader<H>: Send {
    /// Decodes the next send that the driver has announced.
    fn next_send(&mut self, hardware: &H) -> Option<Result<Work<'_>, Malformed>>;

    /// Decodes the next receive that the driver has announced.
    fn next_recv(&mut self) -> Option<Result<RecvRequest<'_>, Malformed>>;

    /// Starts afresh, as the driver does after a reset.
    fn reset(&mut self);

    /// Checks a modification that names a state, against what only this queue pair knows.
    fn plan_move(&mut self, _from: QpState, _to: QpState) -> Result<()> {
        Ok(())
    }

    /// Corrects the answer to a query, where the kernel reports other values than it was given.
    fn describe(&self, _answer: &mut abi::Qp) {}

    /// Takes note of a modification that has left the queue pair in `state`, and answers the driver.
    fn changed(&mut self, _state: QpState, _call: &mut Call<'_>) {}

    /// Holds its sends to a rate, or with zero to none. The model's thread then processes it.
    fn limit_rate(&mut self, _kilobits_per_second: u32) {}

    /// Takes note of a [shared doorbell](Hardware::take_doorbell).
    fn note_doorbell(&mut self, _doorbell: u64) {}
}

/// The consuming end of a shared receive queue's ring. It trusts nothing that it reads there.
pub trait SrqReader: Send {
    /// Decodes the next receive that the driver has announced. A malformed one fails when it is used.
    fn next_recv(&mut self) -> Option<Result<RecvRequest<'_>, Malformed>>;

    /// Checks a limit that is about to be set.
    fn check_limit(&self, _limit: u32) -> Result<()> {
        Ok(())
    }

    /// Corrects the answer to a query, where the kernel reports other values than it was given.
    fn describe(&self, _answer: &mut abi::Srq) {}

    /// Takes note that an event of the queue is about to be raised.
    fn announce(&mut self) {}

    /// Takes note of a [shared doorbell](Hardware::take_doorbell).
    fn note_doorbell(&mut self, _doorbell: u64) {}
}

/// A WQE that is no request.
#[derive(Debug)]
pub struct Malformed {
    /// The failed completion that reports it. The core fills in the queue pair.
    pub completion: Completion,
    /// What is wrong with it.
    pub reason: String,
}

impl Malformed {
    /// The usual report of the request `id`, whose WQE has this `fault`.
    #[cold]
    pub(crate) fn new(id: u64, opcode: CompletionOpcode, fault: impl Display) -> Self {
        let status = Status::LocalQpOperation;
        Self {
            completion: Completion { id, opcode, status, ..Completion::default() },
            reason: format!("its WQE is malformed: {fault}"),
        }
    }
}

/// The producing end of a completion queue's ring.
pub trait CqeWriter<H: Hardware>: Send {
    /// The size to tell the driver.
    fn capacity(&self) -> u32;

    /// How many CQEs may be written now.
    fn room(&self) -> u32;

    /// Whether one more CQE is certain to overrun it.
    fn is_full(&self) -> bool {
        self.room() == 0
    }

    /// Encodes a completion of `qp`.
    fn write(&mut self, hardware: &H, qp: &mut H::Qp, completion: &Completion);

    /// Encodes a completion of an XRC queue, whose target has no rings.
    fn write_xrc(&mut self, _hardware: &H, _completion: &Completion) {}

    /// Publishes any CQEs that it has held back to write together.
    #[inline]
    fn finish(&mut self) {}

    /// Takes note that the program will read and arm it with no call.
    fn watch(&mut self) {}

    /// Moves to a ring of `capacity`, and returns what the software NIC must hold for it. Every
    /// completion that the old ring had room for is there.
    fn resize(&mut self, _hardware: &mut H, _capacity: u32, _call: &mut Call<'_>) -> Result<u32> {
        Err(Error::unsupported("resizing a CQ"))
    }

    /// Answers the command that polls the queue through the kernel, and so returns no CQEs.
    fn polled(&mut self) -> Result<()> {
        Err(Error::unsupported("polling through the kernel"))
    }

    /// Takes note of a [shared doorbell](Hardware::take_doorbell).
    fn note_doorbell(&mut self, _doorbell: u64) {}

    /// The driver's request for an event, if it has made one since the last look.
    fn take_arming(&mut self) -> Option<Arming>;

    /// Takes note that such an event is about to be raised.
    fn announce(&mut self) {}
}

/// A driver's request for an event.
#[derive(Clone, Copy, Debug)]
pub struct Arming {
    /// Which completion is to raise it.
    pub notify: Notify,
    /// Whether such a CQE was written that the driver had not yet read.
    pub due: bool,
}
