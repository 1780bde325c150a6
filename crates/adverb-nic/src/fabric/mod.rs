//! The fabric: a directory in which processes find each other.
//!
//! It holds a socket for each process, the [`board`], and a table for each network
//! [`namespace`]. No process is in charge, and whatever a process holds there is released by its
//! death. A process joins by the [`entrance`], or by [`descent`].

pub mod board;
mod claims;
pub mod descent;
mod directory;
pub mod doorbell;
mod entrance;
pub mod namespace;
pub mod socket;
pub mod tally;
pub mod target;

use std::collections::BTreeSet;
use std::fmt;
use std::io::ErrorKind;
use std::num::NonZeroU32;
use std::sync::atomic::{self, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use adverb_sys::fork::PrivateFd;
use adverb_sys::own_files::OwnFiles;
use adverb_sys::part::Part;
use adverb_verbs::{Error, Gid, Result};
use serde::{Deserialize, Serialize};

use self::board::{Counters, SLOTS, Seat};
pub use self::claims::{Claim, Claims, Group};
pub use self::directory::{Directory, private_path};
use self::doorbell::Doorbell;
use self::namespace::Namespace;
use crate::port::PortId;
use crate::sys::interfaces;

/// A process on the fabric: its seat, and random bits that tell it from those who sat there before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(NonZeroU32);

impl NodeId {
    pub fn from_raw(raw: u32) -> Option<Self> {
        NonZeroU32::new(raw).map(Self)
    }

    pub fn raw(self) -> u32 {
        self.0.get()
    }

    fn seat(self) -> u32 {
        self.raw() % board::SEATS
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// A transport on the fabric: its process, and its slot in that process's seat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    pub node: NodeId,
    pub slot: u8,
}

/// This process's membership of a fabric.
pub struct Fabric {
    pub id: NodeId,
    pub directory: Directory,
    pub board: board::Board,
    pub claims: Claims,
    /// The network namespace in which it joined.
    pub namespace: Namespace,
    pub listener: PrivateFd,
    /// Those that [`Self::has_address`] has found, so that a datagram reads no file.
    known_addresses: Mutex<BTreeSet<Gid>>,
    _own_files: Arc<OwnFiles>,
}

/// One transport's place on the fabric, which is free again when this is dropped.
pub struct Attachment {
    pub fabric: Arc<Fabric>,
    pub slot: u8,
}

impl Fabric {
    pub fn join(directory: Directory) -> Result<Self> {
        // They list the memory that may be registered.
        let _own_files = OwnFiles::hold().map_err(|error| match error.kind() {
            ErrorKind::NotFound => {
                let reason = "/proc is not mounted, or is that of another PID namespace: mount it";
                Error::new(libc::ENOENT, reason)
            }
            _ => Error::system("opening /proc/self/maps", error),
        })?;
        directory.exempt_from_aging();
        let board = board::Board::open(&directory)?;
        let claims = Claims::take_seat(&directory)?;
        let namespace = Namespace::open(&directory, &board, interfaces::namespace().unwrap_or(0))?;
        let id = claims.id();
        board.occupy(id)?;
        let listener = socket::listen(&directory, &socket::name(&board, id))
            .map_err(|error| Error::system(format_args!("listening in {directory}"), error))?;
        let known_addresses = Mutex::default();
        Ok(Self { id, directory, board, claims, namespace, listener, known_addresses, _own_files })
    }

    /// Takes consecutive slots, one for each of `ports`, from those below `end`.
    ///
    /// A slot keeps its counters while it keeps its port, so it prefers those.
    pub fn attach(self: &Arc<Self>, ports: &[PortId], end: usize) -> Option<Vec<Attachment>> {
        let bits = |first: usize| ((1 << ports.len()) - 1) << first;
        let suits = |&first: &usize| {
            let mut slots = self.seat().slots[first..].iter().zip(ports);
            slots.all(|(slot, &port)| slot.port().is_none_or(|last| last == port))
        };
        let mut first = 0;
        let take = |taken: u64| {
            let mut free = (0..=end.min(SLOTS) - ports.len()).filter(|&at| taken & bits(at) == 0);
            first = free.clone().find(suits).or_else(|| free.next())?;
            Some(taken | bits(first))
        };
        self.seat().taken.fetch_update(Ordering::AcqRel, Ordering::Acquire, take).ok()?;
        let attach = |(slot, &port)| {
            self.board.assign(self.id, slot, port);
            Attachment { fabric: self.clone(), slot: slot as u8 }
        };
        Some((first..).zip(ports).map(attach).collect())
    }

    /// Tells the processes of other network namespaces which addresses this one has.
    pub fn publish_addresses(&self) -> Result<()> {
        if interfaces::namespace() != Some(self.namespace.id) {
            return Ok(());
        }
        let all = interfaces::list().map_err(|error| Error::system("listing addresses", error))?;
        self.namespace
            .set_addresses(all.iter().filter_map(|entry| entry.address).map(Into::into))?;
        self.seat().namespace.store(self.namespace.id, Ordering::Release);
        Ok(())
    }

    /// The other network namespaces in which a living process has published the addresses.
    pub fn other_namespaces(&self) -> impl Iterator<Item = Result<Namespace>> {
        // A process that has just joined may not have started its service thread yet.
        let lives = |node| self.board.is_alive(node) || self.claims.is_seated(node) == Ok(true);
        let all = self.board.namespaces().filter(|(_, id)| ![0, self.namespace.id].contains(id));
        let others = BTreeSet::from_iter(all.filter(|&(node, _)| lives(node)).map(|(_, id)| id));
        others.into_iter().map(|id| Namespace::open(&self.directory, &self.board, id))
    }

    /// Whether any network namespace has published `address`.
    #[cold]
    pub fn has_address(&self, address: Gid) -> bool {
        let mut known = self.known_addresses.lock().unwrap_or_else(PoisonError::into_inner);
        let is_in = |namespace: &Namespace| namespace.has_address(address) == Ok(true);
        let is_published =
            || is_in(&self.namespace) || self.other_namespaces().flatten().any(|it| is_in(&it));
        known.contains(&address)
            || address != Gid::default() && is_published() && known.insert(address)
    }

    /// No route is known while a port is down.
    pub fn check_is_up(&self, port: PortId) -> Result<()> {
        if self.board.is_down(port) {
            let port = self.board.describe(port);
            let reason = format!("{port} is down; `adverb inject port-up` brings it back");
            return Err(Error::new(libc::ENETDOWN, reason));
        }
        Ok(())
    }

    #[inline]
    pub fn seat(&self) -> &Seat {
        self.board.seat(self.id)
    }

    pub fn doorbell(self: &Arc<Self>, Address { node, slot }: Address) -> Part<Doorbell> {
        Part::of(self, |fabric| &fabric.board.seat(node).slot(slot).doorbell)
    }
}

impl Attachment {
    pub fn doorbell(&self) -> Part<Doorbell> {
        self.fabric.doorbell(Address { node: self.fabric.id, slot: self.slot })
    }

    pub fn counters(&self) -> Part<Counters> {
        Part::of(&self.fabric, |fabric| fabric.seat().counters(self.slot))
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.fabric.seat().taken.fetch_and(!(1 << self.slot), Ordering::Release);
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        // The seat is still ours, so the name is too. A killed process leaves it to the next.
        socket::unlink(&self.directory, &socket::name(&self.board, self.id));
    }
}
