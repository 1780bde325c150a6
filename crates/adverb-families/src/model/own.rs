//! Queues that a family makes by methods of its own, and that no driver of verbs knows.
//!
//! The program works their rings with no call, so they are watched from the start. Their events go
//! to [`Hardware::raise`], under the number that the family gave as their `owner`.

use adverb_uverbs::{Call, Queue};
use adverb_verbs::provider::Device;
use adverb_verbs::{
    CqSpec, DeviceAttributes, EventKind, QpAttributes, QpMask, QpNumber, QpSpec, Result, SrqSpec,
    Token,
};

use super::commands::{Commands, find};
use super::interrupts::QueueEvents;
use super::machine::Machine;
use super::{DeviceMemory, Hardware, SrqReader};

/// A context, as a method of the family's own sees it. Queues go by the handles that commands use.
pub struct OwnQueues<'a, H: Hardware> {
    pub(super) machine: &'a mut Machine<H>,
    pub(super) device: &'a dyn Device,
}

/// An event of a queue that has this owner, or of a port.
#[derive(Clone, Copy, Debug)]
pub enum OwnEvent {
    /// An armed CQ has a CQE.
    Completion(u32),
    /// An asynchronous event of a queue.
    Queue(u32, EventKind),
    /// One of the port with this number, which the driver is told too.
    Port(u8, EventKind),
}

/// The handles of the queues that a queue pair works with.
#[derive(Clone, Copy, Debug)]
pub struct QpQueues {
    /// The CQ of its sends.
    pub send_cq: u32,
    /// The CQ of its receives.
    pub recv_cq: u32,
    /// Where its receives come from, if it has none of its own.
    pub srq: Option<u32>,
}

/// A queue pair as it is now.
pub struct OwnQp {
    /// Its number.
    pub number: QpNumber,
    /// What it was granted.
    pub spec: QpSpec,
    /// What it works with.
    pub queues: QpQueues,
    /// Its attributes.
    pub attributes: QpAttributes,
}

impl<H: Hardware> OwnQueues<'_, H> {
    /// The family's part.
    pub fn hardware(&self) -> &H {
        &self.machine.hardware
    }

    /// The same, to change.
    pub fn hardware_mut(&mut self) -> &mut H {
        &mut self.machine.hardware
    }

    /// The same, with the memory that a driver maps.
    pub fn with_memory(&mut self) -> (&mut H, &mut DeviceMemory) {
        (&mut self.machine.hardware, &mut self.machine.memory)
    }

    /// The device, for the state of its ports.
    pub fn device(&self) -> &dyn Device {
        self.device
    }

    /// The device's features and limits.
    pub fn limits(&self) -> &DeviceAttributes {
        &self.machine.limits
    }

    /// Whether there is such a queue.
    pub fn has(&self, queue: Queue) -> bool {
        match queue {
            Queue::Send(qp) | Queue::Recv(qp) => self.machine.qps.contains(qp as usize),
            Queue::SharedRecv(srq) => self.machine.srqs.contains(srq as usize),
            Queue::Completion(cq) => self.machine.cqs.contains(cq as usize),
            Queue::Clock | Queue::Any => false,
        }
    }

    /// Creates a completion queue, whatever token and channel `spec` has.
    pub fn create_cq(&mut self, owner: u32, spec: CqSpec, ring: H::Cq) -> Result<u32> {
        let token = Token(self.machine.cqs.vacant_key() as u64);
        let spec = CqSpec { token, channel: Some(self.machine.wake.id()), ..spec };
        let handle = Commands(self.machine).add_cq(&spec, ring, QueueEvents::owned(owner))?;
        self.machine.watch(Queue::Completion(handle));
        Ok(handle)
    }

    /// Creates a shared receive queue, for whose handle `ring` makes the reader.
    pub fn create_srq(
        &mut self,
        owner: u32,
        spec: SrqSpec,
        ring: impl FnOnce(&mut H, u32) -> Result<Box<dyn SrqReader>>,
    ) -> Result<u32> {
        let handle = self.machine.srqs.vacant_key() as u32;
        let (spec, ring) =
            (SrqSpec { token: Token(handle.into()), ..spec }, ring(self.hardware_mut(), handle)?);
        Commands(self.machine).add_srq(
            &spec,
            ring,
            QueueEvents::owned(owner),
            &mut Call::default(),
        )?;
        self.machine.watch(Queue::SharedRecv(handle));
        Ok(handle)
    }

    /// Creates a queue pair on `queues`, whatever token and queues `spec` has.
    pub fn create_qp(
        &mut self,
        owner: u32,
        spec: QpSpec,
        queues: QpQueues,
        rings: impl FnOnce(&H, &QpSpec, QpNumber) -> Result<H::Qp>,
    ) -> Result<(u32, QpNumber)> {
        let mut commands = Commands(self.machine);
        let spec = commands.place_qp(spec, queues)?;
        let (handle, number) =
            commands.insert_qp(spec, queues, QueueEvents::owned(owner), |machine, number| {
                rings(&machine.hardware, &spec, number)
            })?;
        self.machine.watch(Queue::Recv(handle));
        self.machine.watch(Queue::Send(handle));
        Ok((handle, number))
    }

    /// Reads a queue pair, which may be one of verbs.
    pub fn qp(&mut self, handle: u32) -> Result<OwnQp> {
        let qp = find(&mut self.machine.qps, handle, "QP")?;
        let srq = self.machine.srqs.iter().find(|(_, srq)| Some(srq.nic.id()) == qp.spec.srq);
        let (send_cq, recv_cq) = (qp.send_cq as u32, qp.recv_cq as u32);
        let queues = QpQueues { send_cq, recv_cq, srq: srq.map(|(handle, _)| handle as u32) };
        Ok(OwnQp { number: qp.nic.number(), spec: qp.spec, queues, attributes: qp.nic.query()? })
    }

    /// Modifies a queue pair, which may be one of verbs, with none of the kernel's checks.
    pub fn modify_qp(&mut self, handle: u32, attributes: QpAttributes, mask: QpMask) -> Result<()> {
        // A doorbell is for the queue as it was when it rang.
        self.machine.run(Queue::Recv(handle));
        self.machine.run(Queue::Send(handle));
        Commands(self.machine).apply_change(handle, attributes, mask, false, &mut Call::default())
    }

    /// Destroys a queue, or the queue pair that has it.
    pub fn destroy(&mut self, queue: Queue) -> Result<()> {
        let mut commands = Commands(self.machine);
        match queue {
            Queue::Send(qp) | Queue::Recv(qp) => commands.destroy_qp(qp).map(drop),
            Queue::SharedRecv(srq) => commands.destroy_srq(srq).map(drop),
            Queue::Completion(cq) => commands.destroy_cq(cq).map(drop),
            Queue::Clock | Queue::Any => Ok(()),
        }
    }
}
