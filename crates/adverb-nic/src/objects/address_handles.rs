//! Address handles, which belong to the device and are read by every post of a datagram.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use adverb_verbs::{AddressVector, AhId, Gid, PdId, Result};

use super::table::{Owner, Table};
use crate::limits::MAX_OBJECTS;

/// The device's address handles. Each clone remembers those that it has looked up, so that shards
/// share no lock when they post.
#[derive(Clone)]
pub struct AddressHandles {
    all: Arc<Mutex<Table<AhId, Arc<Ah>>>>,
    seen: Vec<Option<Arc<Ah>>>,
    /// The handles that were found for initiators, on a device that checks those.
    initiators: Option<HashMap<(PdId, Gid), Arc<Ah>>>,
}

struct Ah {
    owner: Owner,
    pd: PdId,
    path: AddressVector,
    is_destroyed: AtomicBool,
}

impl AddressHandles {
    pub fn new(known_initiators: bool) -> Self {
        Self {
            all: Arc::new(Table::new("address handle", MAX_OBJECTS).into()),
            seen: Vec::new(),
            initiators: known_initiators.then(HashMap::new),
        }
    }

    pub fn insert(&self, owner: Owner, pd: PdId, path: AddressVector) -> Result<AhId> {
        self.all().insert(owner, Arc::new(Ah { owner, pd, path, is_destroyed: false.into() }))
    }

    /// Returns its protection domain.
    pub fn remove(&self, owner: Owner, id: AhId) -> Result<PdId> {
        let ah = self.all().remove(owner, id)?;
        ah.is_destroyed.store(true, Ordering::Relaxed);
        Ok(ah.pd)
    }

    pub fn owned_by(&self, owner: Owner) -> Vec<AhId> {
        self.all().owned_by(owner)
    }

    #[inline]
    pub fn path(&mut self, owner: Owner, id: AhId) -> Result<&AddressVector> {
        let is_current = |ah: &Ah| ah.owner == owner && !ah.is_destroyed.load(Ordering::Relaxed);
        if !self.seen.get(id.0 as usize).is_some_and(|ah| ah.as_deref().is_some_and(is_current)) {
            self.look_up(owner, id)?;
        }
        Ok(&self.seen[id.0 as usize].as_ref().expect("it was just found").path)
    }

    /// Whether an SRD QP serves only the initiators that its PD has a handle for.
    #[inline]
    pub fn checks_initiators(&self) -> bool {
        self.initiators.is_some()
    }

    /// Checks that an SRD QP in `pd` may serve a write or a read of `initiator`.
    pub fn check_initiator(&mut self, pd: PdId, initiator: Gid) -> Result<(), String> {
        let is_live = |ah: &Arc<Ah>| !ah.is_destroyed.load(Ordering::Relaxed);
        if self.initiators.as_ref().is_none_or(|all| all.get(&(pd, initiator)).is_some_and(is_live))
        {
            return Ok(());
        }
        let leads_back = |ah: &&Arc<Ah>| {
            ah.pd == pd && ah.path.global.is_some_and(|route| route.destination == initiator)
        };
        let ah = self.all().values().find(leads_back).cloned().ok_or_else(|| {
            format!("its PD has no address handle for {initiator}, which a write or a read needs")
        })?;
        self.initiators.get_or_insert_default().insert((pd, initiator), ah);
        Ok(())
    }

    #[cold]
    fn look_up(&mut self, owner: Owner, id: AhId) -> Result<()> {
        let (ah, index) = (self.all().get(owner, id)?.clone(), id.0 as usize);
        self.seen.resize(self.seen.len().max(index + 1), None);
        self.seen[index] = Some(ah);
        Ok(())
    }

    fn all(&self) -> MutexGuard<'_, Table<AhId, Arc<Ah>>> {
        self.all.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
