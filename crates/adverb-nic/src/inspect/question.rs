//! What an inspector asks of a process, and the form in which questions and answers cross.
//!
//! Each message starts with its sender's [`VERSION`], in every version. So two ends that cannot
//! understand each other can at least say why.

use adverb_verbs::QpNumber;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The last number changes whenever questions or reports do.
const VERSION: &str = concat!("adverb ", env!("CARGO_PKG_VERSION"), ", format 4");

/// An event that hardware has, and a software NIC would not have by itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Injection {
    /// Ports go down: whatever is sent through them is lost.
    PortDown,
    /// They come back.
    PortUp,
    /// This queue pair fails, or else every one that is in use.
    QpError(Option<QpNumber>),
    /// Every open context fails, and must be opened again.
    DeviceFatal,
    /// Each device that [takes faults](super::take_faults) has this list in place of its own.
    Fault(String),
}

impl Injection {
    /// The most bytes in a list of faults.
    pub const LONGEST_FAULTS: usize = 900;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Question {
    /// The answer is empty, and comes with a file that holds a report.
    Describe,
    /// It is for the ports with these bits. The answer is the number of events that were raised.
    Inject(Injection, u64),
}

/// Why a message was not understood.
#[derive(Debug, PartialEq, Eq)]
pub enum Unread {
    /// It is no part of an inspection.
    Foreign,
    /// It is from this other version.
    Version(String),
}

pub fn encode(body: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(&(VERSION, body)).expect("all of it has a known length")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Unread> {
    match postcard::take_from_bytes::<&str>(bytes) {
        Ok((VERSION, body)) => postcard::from_bytes(body).map_err(|_| Unread::Foreign),
        Ok((other, _)) if other.starts_with("adverb ") => Err(Unread::Version(other.into())),
        _ => Err(Unread::Foreign),
    }
}
