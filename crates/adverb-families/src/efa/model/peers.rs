//! Address numbers. All of a context's handles for one GID share one.

use adverb_verbs::{AhId, Error, Gid, Result};
use slab::Slab;

use crate::efa::layouts::UNKNOWN_SENDER;

pub struct Peers {
    /// By number: a GID, and the software NIC's handles for it.
    known: Slab<(Gid, Vec<AhId>)>,
    /// The GID of the fabric's one port, which every message comes from.
    pub(super) sender: Gid,
    pub(super) sender_number: u16,
}

impl Peers {
    pub(super) fn new(sender: Gid) -> Self {
        Self { known: Slab::new(), sender, sender_number: UNKNOWN_SENDER }
    }

    pub(super) fn add(&mut self, gid: Gid, ah: AhId) -> Result<u16> {
        let number = self.number(gid);
        if number.is_none() && self.known.len() == usize::from(UNKNOWN_SENDER) {
            return Err(Error::exhausted("EFA's 16-bit address numbers are all in use"));
        }
        let number = number.unwrap_or_else(|| self.known.insert((gid, Vec::new())));
        self.known[number].1.push(ah);
        if gid == self.sender {
            self.sender_number = number as u16;
        }
        Ok(number as u16)
    }

    pub(super) fn remove(&mut self, ah: AhId) {
        self.known.retain(|_, (_, handles)| {
            handles.retain(|&handle| handle != ah);
            !handles.is_empty()
        });
        self.sender_number =
            self.number(self.sender).map_or(UNKNOWN_SENDER, |number| number as u16);
    }

    #[inline]
    pub(super) fn handle(&self, number: u16) -> Option<AhId> {
        self.known.get(number.into())?.1.first().copied()
    }

    fn number(&self, gid: Gid) -> Option<usize> {
        self.known.iter().find_map(|(number, peer)| (peer.0 == gid).then_some(number))
    }
}
