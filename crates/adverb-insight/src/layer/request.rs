//! A request that has been posted, and whose slot is not yet free.

use std::time::Instant;

use adverb_verbs::provider::QueuePair;
use adverb_verbs::{
    Batch, Completion, Destination, Key, Operation, Operations, QpNumber, RemoteAddress, Result,
    SendFlags, SendRequest, Sge, Status,
};

use crate::fault::Fate;
use crate::memory::{Memory, Payload};

/// The top half of the id that the device sees. A failed completion has no valid opcode, so only
/// this tells a send's from a receive's.
const MARK: u64 = 0xad7e_5b5e << 32;
/// No queue pair has this number: it lies among the special ones of InfiniBand.
const NOBODY: QpNumber = QpNumber(2);

pub struct Request {
    /// The program's id, and the one that the device sees.
    pub id: u64,
    pub alias: u64,
    pub operation: Operation,
    pub flags: SendFlags,
    pub destination: Destination,
    sges: Vec<Sge>,
    inline: Option<Vec<u8>>,
    pub fate: Fate,
    /// When the device is to get it.
    pub due: Instant,
    /// That of its buffer as it was posted, while that is being watched.
    pub fingerprint: Option<u64>,
}

/// Whether it is the completion of a [`Request`], and not of a receive.
pub fn is_send(completion: &Completion) -> bool {
    completion.id >> 32 == MARK >> 32
}

impl Request {
    /// # Safety
    ///
    /// The entries of an inline request must be readable memory.
    pub unsafe fn new(request: &SendRequest<'_>, serial: u32) -> Self {
        let inline = request.is_inline().then(|| {
            let mut bytes = Vec::new();
            for sge in request.sges.iter().filter(|sge| sge.length != 0) {
                let (from, len) = (sge.address as usize, sge.length as usize);
                let start = bytes.len();
                bytes.resize(start + len, 0);
                let from = std::ptr::with_exposed_provenance(from);
                // SAFETY: the source is readable by this function's contract, and there is room.
                unsafe { bytes[start..].as_mut_ptr().copy_from_nonoverlapping(from, len) };
            }
            bytes
        });
        Self {
            id: request.id,
            alias: MARK | u64::from(serial),
            operation: request.operation,
            flags: request.flags,
            destination: request.destination,
            sges: request.sges.into(),
            inline,
            fate: Fate::Carried,
            due: Instant::now(),
            fingerprint: None,
        }
    }

    /// Whether it concerns no peer.
    pub fn is_local(&self) -> bool {
        matches!(self.operation, Operation::Bind(_) | Operation::LocalInvalidate(_))
    }

    /// Whether the device reads its entries, some time after it is posted.
    pub fn lends_buffer(&self) -> bool {
        self.inline.is_none() && Operations::CARRYING.contains(self.operation.kind())
    }

    pub fn payload<'a>(&'a self, memory: &'a Memory) -> Payload<'a> {
        self.inline.as_deref().map_or(Payload::Registered(memory, &self.sges), Payload::Inline)
    }

    /// Posts it, or something that meets its fate. Either way the device itself completes it, in
    /// order, with the events and the flush that go with that.
    pub fn post(&self, device: &dyn QueuePair) -> Result<()> {
        let Self { alias: id, operation, flags, destination, .. } = *self;
        let mut request = SendRequest { id, operation, flags, sges: &self.sges, destination };
        let entry;
        if let Fate::Fails(status) = self.fate {
            entry = [Sge::doomed(status)];
            (request.operation, request.sges) = (Operation::Send, &entry);
            request.flags.remove(SendFlags::INLINE);
        } else if let Some(bytes) = &self.inline {
            let address = bytes.as_ptr().expose_provenance() as u64;
            entry = [Sge { address, length: bytes.len() as u32, key: Key(0) }];
            request.sges = &entry;
        }
        match (self.fate, &mut request.destination) {
            (Fate::Lost, Destination::Datagram { qp, .. }) => *qp = NOBODY,
            (Fate::Lost, _) => {
                (request.operation, request.sges) =
                    (Operation::Write(RemoteAddress::default()), &[]);
            }
            _ => {}
        }
        // SAFETY: inline bytes are this request's own, and the program lent the device any others.
        unsafe { device.post_send(&[request], Batch::Prefix) }.map_err(|refusal| refusal.error)
    }

    /// The completion that the program sees for the one that the device gave.
    pub fn restore(&self, completion: Completion) -> Completion {
        let status = match self.fate {
            Fate::Fails(status) if completion.status != Status::Flushed => status,
            _ => completion.status,
        };
        Completion { id: self.id, status, opcode: self.operation.completion_opcode(), ..completion }
    }
}
