//! The orders that `adverb bench` gives its two sides. Each, and its reply, is a line of JSON.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// What a side is told to do.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Order {
    /// Opens the device, with room for messages of this many bytes. The reply is an [`Address`].
    Open(u32, Memory),
    /// Connects to the other side.
    Connect(Address),
    /// Calls `process_vm_readv` on the other side. The reply is the errno, if that is refused.
    TryCrossMemoryAttach,
    /// Sets up its memory and its requests.
    Prepare(Work),
    /// Runs this many rounds. The reply is the seconds that it took.
    Run(Work, u64),
    /// Checks that the right bytes arrived.
    Check(Work),
}

/// What one side must know of the other.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Address {
    pub process: u32,
    pub lid: u16,
    pub gid: [u8; 16],
    pub qp: u32,
    /// On iWARP, the port at which it listens.
    pub port: Option<u16>,
    pub key: u32,
    /// Where its outbox and its inbox start.
    pub boxes: [u64; 2],
    pub has_atomics: bool,
    /// Whether peers can map its memory.
    pub is_shareable: bool,
}

/// Where a side's memory comes from.
#[derive(Clone, Copy, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Memory {
    /// `posix_memalign`, as in most verbs programs
    PageAligned,
    /// `malloc`
    Heap,
}

/// One thing to time.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Work {
    pub operation: Operation,
    pub bytes: u32,
    pub pace: Pace,
}

/// How requests follow each other.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Pace {
    /// Each waits for the answer to the last.
    OneAtATime,
    /// The queue is kept full.
    Stream,
}

/// A kind of request.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Operation {
    Send,
    Write,
    Read,
    /// Fetch and add.
    Atomic,
}

impl Operation {
    /// The size of every atomic operation.
    pub const WORD: u32 = 8;
}

impl Work {
    /// Whether the target answers each request with one of its own.
    pub fn is_echoed(self) -> bool {
        self.pace == Pace::OneAtATime
            && matches!(self.operation, Operation::Send | Operation::Write)
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
