//! What may be posted to a queue.

use std::fmt;

use crate::{Error, Operations, QpState, QpType, Sge};

/// A rule that a request broke. Devices agree on the rules, but not on the errno for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The queue takes no requests in this state.
    State(QpState),
    /// Every slot holds a request whose completion has not been polled.
    Full,
    /// The queue pair lacks this operation.
    Operation(Operations),
    /// The destination does not suit the transport.
    Destination(QpType),
    /// It has too many SGEs.
    Sges {
        /// How many it has.
        given: usize,
        /// How many the queue allows.
        limit: u32,
    },
    /// It has too much inline data.
    Inline {
        /// How many bytes it has.
        given: u64,
        /// How many the queue allows.
        limit: u32,
    },
    /// The header of its segments is too long.
    Header {
        /// How many bytes it has.
        given: u16,
        /// How many the queue allows.
        limit: u16,
    },
    /// An atomic's result does not have exactly 8 bytes to land in.
    AtomicLength(u64),
}

impl Refusal {
    /// The error for this refusal on a device that reports it as `errno`.
    #[cold]
    pub fn with_errno(self, errno: i32) -> Error {
        match self {
            // Some programs post until they meet this, so it allocates nothing.
            Self::Full => Error::new(errno, FULL).routine(),
            _ => Error::new(errno, self.to_string()),
        }
    }
}

const FULL: &str = "the queue is full: a slot frees when its completion, or a later one, is polled";

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        refusal.with_errno(if refusal == Refusal::Full { libc::ENOMEM } else { libc::EINVAL })
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::State(state) => {
                write!(f, "the QP is in {state}, where this queue takes no requests")
            }
            Self::Full => f.write_str(FULL),
            Self::Operation(operation @ Operations::SEND_WITH_IMM) => {
                write!(f, "this QP does not support {operation}, which iWARP and raw packets lack")
            }
            Self::Operation(operation) => write!(f, "this QP does not support {operation}"),
            Self::Destination(QpType::Ud | QpType::Srd) => {
                f.write_str("a datagram needs an address handle")
            }
            Self::Destination(QpType::XrcSend) => f.write_str("an XRC request needs an SRQ number"),
            Self::Destination(QpType::Dci) => f.write_str(
                "a request on a DCI needs an address handle, a DCT number and a key, which only \
                 mlx5dv_wr_set_dc_addr can give",
            ),
            Self::Destination(kind) => write!(f, "a request on {kind} takes no destination"),
            Self::Sges { given, limit } => {
                write!(f, "num_sge is {given}, but the queue's max_sge is {limit}")
            }
            Self::Inline { given, limit } => {
                write!(f, "the request has {given} inline bytes, but max_inline_data is {limit}")
            }
            Self::Header { given, limit } => {
                write!(f, "the TSO header has {given} bytes, but max_tso_header is {limit}")
            }
            Self::AtomicLength(given) => {
                write!(f, "an atomic needs an 8-byte SGE, not {given} bytes")
            }
        }
    }
}

/// Checks the number of SGEs in a request.
#[inline]
pub fn check_sges(sges: &[Sge], limit: u32) -> Result<(), Refusal> {
    if sges.len() > limit as usize {
        return Err(Refusal::Sges { given: sges.len(), limit });
    }
    Ok(())
}
