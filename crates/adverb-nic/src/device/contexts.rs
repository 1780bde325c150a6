//! The contexts that have a device open, and the events that go to them all.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use adverb_verbs::{AsyncEvent, Error, EventKind, Result, Subject};

use crate::events::EventQueue;
use crate::objects::notifier::Notifier;
use crate::objects::table::Owner;

#[derive(Default)]
pub struct Contexts(Mutex<Vec<Weak<Creator>>>);

/// The context that creates an object.
pub struct Creator {
    pub owner: Owner,
    pub events: Arc<EventQueue<AsyncEvent>>,
    has_failed: AtomicBool,
}

impl Contexts {
    pub fn open(&self) -> Result<Arc<Creator>> {
        static OWNERS: AtomicU64 = AtomicU64::new(0);
        let (owner, events) = (Owner(OWNERS.fetch_add(1, Ordering::Relaxed)), EventQueue::new()?);
        let creator = Arc::new(Creator { owner, events: events.into(), has_failed: false.into() });
        let mut contexts = self.lock();
        contexts.retain(|context| context.strong_count() != 0);
        contexts.push(Arc::downgrade(&creator));
        Ok(creator)
    }

    /// Raises an event in every context that has not failed, and returns how many those are.
    pub fn announce(&self, kind: EventKind, subject: Subject) -> u32 {
        let sound = self.all().into_iter().filter(|it| !it.has_failed.load(Ordering::Relaxed));
        sound.map(|context| context.events.push(AsyncEvent { kind, subject })).count() as u32
    }

    /// Fails them all, and returns how many had not failed already.
    pub fn fail(&self) -> u32 {
        let event = AsyncEvent { kind: EventKind::DeviceFatal, subject: Subject::Device };
        let sound =
            self.all().into_iter().filter(|it| !it.has_failed.swap(true, Ordering::Relaxed));
        sound.map(|context| context.events.push(event)).count() as u32
    }

    /// Refuses to bring a queue pair into use in a context that has failed.
    pub fn check_sound(&self, owner: Owner) -> Result<()> {
        if self.all().iter().any(|it| it.owner == owner && it.has_failed.load(Ordering::Relaxed)) {
            let reason = "the device has failed (IBV_EVENT_DEVICE_FATAL); close and open it again";
            return Err(Error::new(libc::EIO, reason));
        }
        Ok(())
    }

    pub fn count(&self) -> u32 {
        self.all().len() as u32
    }

    fn all(&self) -> Vec<Arc<Creator>> {
        self.lock().iter().filter_map(Weak::upgrade).collect()
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Weak<Creator>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Creator {
    pub fn notifier(&self, subject: Subject) -> Notifier {
        Notifier::new(&self.events, subject)
    }
}
