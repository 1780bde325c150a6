//! A family's own numbers for how a request ended.

use adverb_verbs::Status;

/// Statuses, each at the index that is its code.
pub struct Codes(pub &'static [Status]);

impl Codes {
    /// The status with this code.
    pub fn status(&self, code: u8) -> Status {
        self.0.get(usize::from(code)).copied().unwrap_or(Status::General)
    }

    /// The code of a status, or `u8::MAX` if it has none.
    #[inline]
    pub fn code(&self, status: Status) -> u8 {
        self.0.iter().position(|&known| known == status).map_or(u8::MAX, |code| code as u8)
    }
}
