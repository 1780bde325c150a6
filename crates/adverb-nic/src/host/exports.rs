//! What this process opens to the peers that access its memory themselves.
//!
//! They apply the same checks as the responder, to its keys and to copies of its queue pairs.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use adverb_sys::fork::PrivateFd;
use adverb_sys::kernel_copy::{Beacon, MemoryFile};
use adverb_sys::mapping::{Overlay, Shared};
use adverb_sys::own_files::OwnFiles;
use adverb_sys::random::random;
use adverb_verbs::{
    Access, Error, Key, Mtu, PdId, Psn, QKey, QpAttributes, QpNumber, QpState, QpType, Result,
};

use super::message::{Message, Offer};
use super::realm::Realm;
use crate::limits::MAX_QP;
use crate::links::{Enclosure, ProcessLink};
use crate::objects::grant::{Segment, SegmentId};
use crate::objects::keys::{KeyIndex, KeyTable, Keys};
use crate::objects::numbers::{BLOCKS, block_of, index_in};
use crate::objects::qp::{Parts, Qp, QpIndex};
use crate::objects::revocation::Accessor;
use crate::objects::row::Row;

/// What a device gives each peer that it invites.
pub struct Exports {
    tables: Shared<Tables>,
    file: Arc<PrivateFd>,
    memory: Arc<MemoryFile>,
    beacon: Option<Beacon>,
}

#[repr(C)]
pub struct Tables {
    /// They come first, where [`Keys`] maps them.
    pub keys: KeyTable,
    qps: [Row<2>; MAX_QP as usize],
    /// For each block of queue numbers, its place among this process's.
    blocks: [AtomicU16; BLOCKS],
}

// SAFETY: it is all atomics.
unsafe impl Overlay for Tables {}

/// A queue pair that takes one-sided requests.
#[derive(Clone, Copy)]
pub struct ExportedQp {
    pub number: QpNumber,
    pub initiator: Initiator,
    pub pd: PdId,
    pub access: Access,
}

/// The peer QP that may access an exported QP directly.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Initiator {
    kind: u8,
    mtu: u8,
    number: QpNumber,
    psn_or_qkey: u32,
}

/// What a peer's access depends on, as its guard says.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Subject(pub u64);

/// What is being taken from peers.
#[derive(Clone, Copy)]
pub enum Revoked {
    Qp(QpIndex, QpNumber),
    Key(KeyIndex),
}

/// What one peer has been given.
#[derive(Default)]
pub struct Admission {
    /// The realm that the two share. Without one it gets nothing, and nothing of its is taken.
    pub realm: Option<Realm>,
    /// It has this if it may be accessing this process's memory.
    pub accessor: Option<Arc<Accessor>>,
    /// Whether a queue pair has granted it remote access.
    is_due: bool,
    is_invited: bool,
    /// By the indices of their ids.
    offered: Vec<Offered>,
}

/// The segment that a peer was last offered at some index.
#[derive(Clone, Copy, Default)]
struct Offered {
    /// It is zero if there was none.
    serial: u32,
    is_mapped: bool,
}

impl Exports {
    /// Fails where this process's memory cannot be written through a file descriptor.
    pub fn new() -> Result<Self> {
        Self::open().map_err(|error| Error::system("direct access needs /proc/self/mem", error))
    }

    pub fn file(&self) -> &PrivateFd {
        &self.file
    }

    pub fn beacon(&self) -> Option<usize> {
        self.beacon.as_ref().map(Beacon::address)
    }

    /// Brings a queue pair's row up to date. Returns whether it takes one-sided requests.
    pub fn export(&self, qp: &Qp, is_reachable: bool) -> bool {
        let (Parts { index, kind, number, pd, .. }, attributes) = (qp.parts, &qp.attributes);
        let (row, access) = (&self.tables.qps[index.0 as usize], qp.remote_access());
        let is_open = qp.state().receives() && !access.is_empty() && is_reachable;
        let QpAttributes { peer, recv_psn, path_mtu, qkey, .. } = *attributes;
        let initiator = Initiator::new(kind, peer, recv_psn, path_mtu, qkey);
        // The first request to a connection in RTR raises an event, so it comes by the ring.
        let is_ready = kind == QpType::Srd || qp.established || qp.state() != QpState::Rtr;
        match initiator {
            Some(initiator) if is_open && is_ready => {
                let place = &self.tables.blocks[usize::from(block_of(number))];
                place.store((index.0 >> 8) as u16, Ordering::Relaxed);
                row.publish(ExportedQp { number, initiator, pd, access }.encode());
            }
            _ => row.withdraw(),
        }
        is_open && initiator.is_some()
    }

    fn open() -> io::Result<Self> {
        let (memory, (tables, file)) = (OwnFiles::memory()?, Shared::create("adverb-tables")?);
        let beacon = Beacon::new(random()).ok();
        Ok(Self { tables, file: Arc::new(file), memory, beacon })
    }
}

impl Tables {
    #[inline(always)]
    pub fn qp(&self, number: QpNumber) -> Option<ExportedQp> {
        let place = self.blocks[usize::from(block_of(number))].load(Ordering::Relaxed);
        let qp = ExportedQp::decode(self.qps.get(index_in(place, number).0 as usize)?.read()?);
        (qp.number == number).then_some(qp)
    }
}

impl ExportedQp {
    fn encode(self) -> [u64; 2] {
        let Initiator { kind, mtu, number, psn_or_qkey } = self.initiator;
        let rights = u64::from(self.access.bits()) << 5 | u64::from(mtu) << 2 | u64::from(kind);
        [
            rights << 48 | u64::from(number.0) << 24 | u64::from(self.number.0),
            u64::from(psn_or_qkey) << 32 | u64::from(self.pd.0),
        ]
    }

    #[inline(always)]
    fn decode([first, second]: [u64; 2]) -> Self {
        let number = |bits: u64| QpNumber(bits as u32 & 0xff_ffff);
        let (kind, psn_or_qkey) = ((first >> 48) as u8 & 3, (second >> 32) as u32);
        let mtu = (first >> 50) as u8 & 7;
        Self {
            number: number(first),
            initiator: Initiator { kind, mtu, number: number(first >> 24), psn_or_qkey },
            pd: PdId(second as u32),
            access: Access::from_bits_retain((first >> 53) as u32),
        }
    }
}

impl Initiator {
    /// The queue pair `number`, if it has this type; on a connection, this MTU; and on RC this first
    /// PSN, or on SRD this Q_Key.
    #[inline(always)]
    pub fn new(kind: QpType, number: QpNumber, psn: Psn, mtu: Mtu, qkey: QKey) -> Option<Self> {
        let (kind, mtu, number, psn_or_qkey) = match kind {
            QpType::Rc => (0, mtu as u8, number, psn.0),
            QpType::Uc => (1, mtu as u8, number, 0),
            QpType::Srd => (2, 0, QpNumber(0), qkey.0),
            _ => return None,
        };
        Some(Self { kind, mtu, number, psn_or_qkey })
    }
}

impl Subject {
    /// Either half of a rendezvous. No QP has this number.
    pub const RENDEZVOUS: Self = Self(u64::MAX);

    #[inline(always)]
    pub fn direct(qp: QpNumber, key: Key) -> Self {
        Self(u64::from(key.0) << 32 | u64::from(qp.0))
    }

    /// Whether a direct access with this subject depends on what is `revoked`.
    pub fn names(self, revoked: Revoked) -> bool {
        match revoked {
            Revoked::Qp(_, number) => self.0 as u32 == number.0,
            Revoked::Key(index) => KeyIndex::of(Key((self.0 >> 32) as u32)) == index,
        }
    }
}

impl Admission {
    #[inline]
    pub fn is_invited(&self) -> bool {
        self.is_invited
    }

    /// Notes that it should be invited, as soon as it is known to be of this realm.
    #[inline]
    pub fn make_due(&mut self) {
        self.is_due = true;
    }

    /// Gives it nothing more. Returns whether that is a change.
    pub fn close(&mut self) -> bool {
        (self.is_invited, self.offered) = Default::default();
        self.realm.take().is_some()
    }

    /// Whether it may be given more, by way of `link`.
    fn is_open(&self, link: &ProcessLink) -> bool {
        self.accessor.is_some() && self.realm.is_some_and(|realm| realm.has_users_of(link))
    }

    /// The message that invites it, if now is the time for that.
    pub fn invitation(
        &mut self,
        exports: &Exports,
        link: &ProcessLink,
    ) -> Option<(Message, Vec<Enclosure>)> {
        (self.is_due && !self.is_invited && self.is_open(link)).then(|| {
            self.is_invited = true;
            (Message::Invitation, vec![exports.file.clone() as Enclosure, exports.memory.clone()])
        })
    }

    /// The message that lets it map a segment, if it is invited and has not had that.
    pub fn offer(
        &mut self,
        id: SegmentId,
        keys: &Keys,
        link: &ProcessLink,
    ) -> Option<(Message, Vec<Enclosure>)> {
        let place = id.index as usize;
        if !self.is_invited || self.offered(id).is_some() || !self.is_open(link) {
            return None;
        }
        let (offer, file) = describe(id, keys)?;
        self.offered.resize(self.offered.len().max(place + 1), Offered::default());
        self.offered[place] = Offered { serial: id.serial, is_mapped: false };
        Some((Message::Offer(offer), vec![file]))
    }

    /// The message that tells it to unmap a segment, if it was offered that.
    pub fn take_back(&mut self, id: SegmentId) -> Option<Message> {
        self.offered(id)?;
        self.offered[id.index as usize] = Offered::default();
        Some(Message::Forget(id))
    }

    pub fn note_mapped(&mut self, id: SegmentId) {
        if self.offered(id).is_some() {
            self.offered[id.index as usize].is_mapped = true;
        }
    }

    /// Whether it has said that it has mapped a segment.
    #[inline]
    pub fn has_mapped(&self, id: SegmentId) -> bool {
        self.offered(id).is_some_and(|offered| offered.is_mapped)
    }

    #[inline]
    fn offered(&self, id: SegmentId) -> Option<&Offered> {
        self.offered.get(id.index as usize).filter(|offered| offered.serial == id.serial)
    }
}

/// A segment and its file, if it still exists.
fn describe(id: SegmentId, keys: &Keys) -> Option<(Offer, Enclosure)> {
    match id.segment() {
        Segment::Region(index) => {
            let (region, file, offset) = keys.registry().segment(KeyIndex(index), id)?;
            let (len, writable) =
                (region.length as usize, region.access.contains(Access::LOCAL_WRITE));
            Some((Offer { id, host: region.host, offset, len, writable }, file))
        }
        // It is never taken back. Its pages go with it, and a later arena takes its index.
        Segment::Arena(index) => {
            let arena = adverb_blocks::arena(index).filter(|arena| arena.serial == id.serial)?;
            let (host, len) = (arena.addresses.start, arena.addresses.len());
            Some((Offer { id, host, offset: arena.offset, len, writable: true }, arena))
        }
    }
}
