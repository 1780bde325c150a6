//! Fast regions. Linux has them only for its own consumers, so a driver gets them only from a model.

use std::collections::HashMap;

use adverb_sys::lock::Lock;
use adverb_verbs::{Key, Operation, SendRequest, Window, WindowId};

/// A context's fast regions, by their keys less the tag.
#[derive(Default)]
pub struct FastRegions(Lock<HashMap<u32, WindowId>>);

impl FastRegions {
    pub(super) fn add(&self, window: Window) {
        self.0.lock().insert(index(window.rkey), window.id);
    }

    /// Returns whether it was one of them.
    pub(super) fn remove(&self, window: WindowId) -> bool {
        self.0.lock().extract_if(|_, id| *id == window).next().is_some()
    }

    /// Whether `request` registers or invalidates one of them. No request from C can.
    pub fn is_subject_of(&self, request: &SendRequest<'_>) -> bool {
        let key = match (request.operation, request.sges) {
            (Operation::Bind(bind), _) => bind.key,
            (Operation::LocalInvalidate(key), _) => key,
            (Operation::ReadWithInvalidate(_), [first, ..]) => first.key,
            _ => return false,
        };
        self.0.lock().contains_key(&index(key))
    }
}

fn index(key: Key) -> u32 {
    key.0 >> 8
}
