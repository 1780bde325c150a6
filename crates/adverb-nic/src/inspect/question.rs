//! What an inspector asks of a process.

use adverb_verbs::QpNumber;
use zerocopy::{FromBytes, IntoBytes};

/// It tells a question from a greeting, and changes whenever questions or reports do.
const MARK: u64 = u64::from_be_bytes(*b"inspect1");

/// An event that hardware has, and a software NIC would not have by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Injection {
    /// The fabric's port goes down: whatever is sent is lost.
    PortDown,
    /// It comes back.
    PortUp,
    /// This queue pair fails, or else every one that is in use.
    QpError(Option<QpNumber>),
    /// Every open context fails, and must be opened again.
    DeviceFatal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Question {
    /// The answer comes with a file that holds a report.
    Describe,
    /// The answer is the number of events that were raised.
    Inject(Injection),
}

impl Question {
    pub fn encode(self) -> Vec<u8> {
        let (kind, qp) = match self {
            Self::Describe => (0, 0),
            Self::Inject(Injection::PortDown) => (1, 0),
            Self::Inject(Injection::PortUp) => (2, 0),
            Self::Inject(Injection::QpError(None)) => (3, 0),
            Self::Inject(Injection::QpError(Some(qp))) => (4, qp.0.into()),
            Self::Inject(Injection::DeviceFatal) => (5, 0),
        };
        [MARK, kind, qp].as_bytes().into()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        Some(match <[u64; 3]>::read_from_bytes(bytes).ok()? {
            [MARK, 0, _] => Self::Describe,
            [MARK, 1, _] => Self::Inject(Injection::PortDown),
            [MARK, 2, _] => Self::Inject(Injection::PortUp),
            [MARK, 3, _] => Self::Inject(Injection::QpError(None)),
            [MARK, 4, qp] => Self::Inject(Injection::QpError(Some(QpNumber(qp as u32)))),
            [MARK, 5, _] => Self::Inject(Injection::DeviceFatal),
            _ => return None,
        })
    }
}
