//! Why a responder did not carry out a request, and how a NAK says so.

use adverb_verbs::{Failure, Psn, QpNumber, QpState, QpType, Status};

use super::frame::Frame;
use crate::sys::span::Span;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Rejection {
    /// There is no receive. It asks for the wait of this RNR timer.
    NotReady(u8),
    /// The request has failed for good.
    Fatal(Box<Failure>),
    /// It could not use a loan, and wants the bytes in the ring.
    Unlent,
    // A real NIC would meet the rest with silence, and its requester would never learn why.
    NoQp,
    State(QpState),
    Kind(QpType),
    /// It is connected to this other queue pair.
    Peer(QpNumber),
    /// It expects this sequence number.
    Sequence(Psn),
    /// Its own path leads nowhere, so its acknowledgements would be lost.
    Astray,
}

impl Rejection {
    #[cold]
    pub fn fatal(status: Status, reason: impl ToString) -> Self {
        Self::Fatal(Box::new(Failure { status, reason: reason.to_string() }))
    }

    /// Completes `nak`, and returns its payload.
    pub fn encode(&self, nak: &mut Frame) -> &[u8] {
        let (code, value, text) = match self {
            Self::NotReady(timer) => (0, (*timer).into(), ""),
            Self::Fatal(failure) => (1, failure.status as u32, failure.reason.as_str()),
            Self::NoQp => (2, 0, ""),
            Self::State(state) => (3, *state as u32, ""),
            Self::Kind(kind) => (4, *kind as u32, ""),
            Self::Peer(peer) => (5, peer.0, ""),
            Self::Sequence(expected) => (6, expected.0, ""),
            Self::Astray => (7, 0, ""),
            Self::Unlent => (8, 0, ""),
        };
        (nak.key, nak.extra, nak.len) = (code, value, text.len() as u16);
        &text.as_bytes()[..nak.len.into()]
    }

    pub fn decode(nak: &Frame, payload: Span<'_>) -> Option<Self> {
        Some(match (nak.key, nak.extra) {
            (0, timer) => Self::NotReady(timer as u8),
            (1, status) => {
                let mut text = vec![0; payload.len()];
                payload.read(&mut text);
                Self::fatal(Status::from_raw(status)?, String::from_utf8_lossy(&text))
            }
            (3, state) => Self::State(QpState::from_raw(state)?),
            (4, kind) => Self::Kind(QpType::from_raw(kind)?),
            (5, peer) => Self::Peer(QpNumber(peer)),
            (6, expected) => Self::Sequence(Psn(expected)),
            (7, _) => Self::Astray,
            (8, _) => Self::Unlent,
            _ => Self::NoQp,
        })
    }

    /// Says what `responder` did about the request that had `psn`.
    pub fn explain(&self, responder: QpNumber, psn: Psn) -> String {
        let problem = match self {
            Self::NotReady(_) => "has no receive posted".into(),
            Self::Fatal(failure) => format!("refused it: {}", failure.reason),
            Self::Unlent => "could not reach its memory".into(),
            Self::NoQp => "does not exist: the number is wrong, or it has been destroyed".into(),
            Self::State(state @ (QpState::Reset | QpState::Init)) => {
                format!("is in {state}, and has not reached RTR")
            }
            Self::State(state) => format!("is in {state}"),
            Self::Kind(kind) => format!("is of another transport, {kind}"),
            Self::Peer(peer) => format!("is connected to another, QP {peer}"),
            Self::Sequence(expected) => {
                format!("expects PSN {expected}, not {psn}: its rq_psn must equal this sq_psn")
            }
            Self::Astray => "cannot answer: no port has the LID or GID in its own ah_attr".into(),
        };
        format!("the peer's QP {responder} {problem}")
    }
}
