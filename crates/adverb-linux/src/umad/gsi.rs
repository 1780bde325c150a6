//! The UD QP that carries one file's MADs.
//!
//! Linux has one GSI QP for a port, and shares it among agents. Here no process is in charge, so
//! each file has a QP of its own, which programs know as QP 1.

use std::cell::UnsafeCell;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use adverb_verbs::provider::{CompletionChannel, CompletionQueue, Context, Device, QueuePair};
use adverb_verbs::{
    Access, AddressVector, Batch, Completion, CompletionFlags, CqSpec, Destination, Key, Memory,
    Notify, Operation, PdId, QKey, QpAttributes, QpCapacities, QpMask, QpNumber, QpSpec, QpState,
    QpType, RecvRequest, RegionSpec, Result, RouteHeader, SendFlags, SendRequest, Sge, Status,
};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::abi::Mad;

/// The GSI's, without the bit that makes it privileged.
const QKEY: QKey = QKey(0x0001_0000);
const DEPTH: u32 = 128;
/// The id of every send. That of a receive is the index of its slot.
const SEND: u64 = u64::MAX;

#[derive(FromBytes)]
#[repr(C)]
struct Slot {
    grh: [u8; RouteHeader::LEN],
    mad: Mad,
}

/// A MAD that has come.
pub struct Arrival {
    pub mad: Mad,
    pub completion: Completion,
    pub grh: Option<RouteHeader>,
}

pub struct Gsi {
    qp: Box<dyn QueuePair>,
    cq: Box<dyn CompletionQueue>,
    channel: Arc<dyn CompletionChannel>,
    context: Arc<dyn Context>,
    pd: PdId,
    key: Key,
    /// The NIC writes them until the QP is destroyed.
    slots: Box<[UnsafeCell<Slot>]>,
}

/// What can be polled for arrivals, with no lock on the QP.
pub struct Doorbell(Arc<dyn CompletionChannel>);

impl Gsi {
    pub fn open(nic: &dyn Device, port: u8) -> Result<Self> {
        let slots: Box<[_]> = (0..DEPTH).map(|_| UnsafeCell::new(Slot::new_zeroed())).collect();
        let context = nic.open()?;
        let (pd, channel) =
            (context.alloc_pd()?, Arc::<dyn CompletionChannel>::from(context.create_channel()?));
        let (address, length) = (slots.as_ptr() as usize, size_of_val(&*slots) as u64);
        let (memory, access) = (Memory::Host { address }, Access::LOCAL_WRITE);
        // SAFETY: only the QP's receives name the region, and the slots outlive the QP.
        let region = unsafe {
            context.register(&RegionSpec { pd, memory, length, iova: address as u64, access })
        }?;
        let cq = context.create_cq(&CqSpec {
            capacity: 2 * DEPTH,
            channel: Some(channel.id()),
            ..CqSpec::default()
        })?;
        let capacities = QpCapacities {
            max_send_wr: DEPTH,
            max_recv_wr: DEPTH,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: size_of::<Mad>() as u32,
        };
        let qp = context.create_qp(&QpSpec {
            pd: Some(pd),
            send_cq: Some(cq.id()),
            recv_cq: Some(cq.id()),
            capacities,
            signal_all: true,
            ..QpSpec::new(QpType::Ud)
        })?;
        let gsi = Self { qp, cq, channel, context, pd, key: region.lkey, slots };
        gsi.start(port).map(|()| gsi)
    }

    fn start(&self, port: u8) -> Result<()> {
        for (state, mask) in [
            (QpState::Init, QpMask::PKEY_INDEX | QpMask::PORT | QpMask::QKEY),
            (QpState::Rtr, QpMask::empty()),
            (QpState::Rts, QpMask::SQ_PSN),
        ] {
            let attributes = QpAttributes { state, port, qkey: QKEY, ..QpAttributes::default() };
            self.qp.modify(&attributes, mask | QpMask::STATE)?;
        }
        (0..DEPTH.into()).try_for_each(|slot| self.offer(slot))?;
        self.cq.arm(Notify::Next)
    }

    pub fn number(&self) -> QpNumber {
        self.qp.number()
    }

    pub fn doorbell(&self) -> Doorbell {
        Doorbell(self.channel.clone())
    }

    /// Checks that the port can send along a path.
    pub fn check_path(&self, path: &AddressVector) -> Result<()> {
        self.context.destroy_ah(self.context.create_ah(self.pd, path)?)
    }

    pub fn send(&self, path: &AddressVector, qp: QpNumber, mad: &Mad) -> Result<()> {
        let (ah, bytes) = (self.context.create_ah(self.pd, path)?, mad.as_bytes());
        let sge = Sge { address: bytes.as_ptr() as u64, length: bytes.len() as u32, key: self.key };
        let request = SendRequest {
            id: SEND,
            operation: Operation::Send,
            flags: SendFlags::INLINE,
            sges: &[sge],
            destination: Destination::Datagram { ah, qp, qkey: QKEY },
        };
        // SAFETY: the bytes are readable, and are copied during the call.
        let posted = unsafe { self.qp.post_send(&[request], Batch::Whole) };
        self.context.destroy_ah(ah)?;
        posted.map_err(|refusal| refusal.error)
    }

    /// Takes what has come, and has the doorbell ring for what comes next.
    pub fn receive(&self) -> Result<Vec<Arrival>> {
        while self.channel.try_next()?.is_some() {}
        self.cq.arm(Notify::Next)?;
        let (mut completions, mut arrivals) = (Vec::new(), Vec::new());
        while self.cq.poll(DEPTH as usize, &mut |completion| completions.push(*completion))? != 0 {}
        completions.retain(|it| it.id != SEND && it.status != Status::Flushed);
        for completion in completions {
            if (completion.status, completion.length as usize)
                == (Status::Success, size_of::<Slot>())
            {
                // SAFETY: its receive has completed, so the NIC has finished with the slot.
                let Slot { grh, mad } = unsafe { self.slots[completion.id as usize].get().read() };
                let has_grh = completion.flags.contains(CompletionFlags::GRH);
                let grh = RouteHeader::parse(&grh).filter(|_| has_grh);
                arrivals.push(Arrival { mad, completion, grh });
            }
            self.offer(completion.id)?;
        }
        Ok(arrivals)
    }

    fn offer(&self, id: u64) -> Result<()> {
        let (address, length) = (self.slots[id as usize].get() as u64, size_of::<Slot>() as u32);
        let sges = &[Sge { address, length, key: self.key }];
        // SAFETY: the slot is read only after this receive has completed.
        let posted = unsafe { self.qp.post_recv(&[RecvRequest { id, sges }], Batch::Whole) };
        posted.map_err(|refusal| refusal.error)
    }
}

impl Drop for Gsi {
    fn drop(&mut self) {
        if self.qp.destroy().is_err() {
            std::mem::forget(std::mem::take(&mut self.slots));
        }
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
