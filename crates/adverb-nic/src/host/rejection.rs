//! Why a responder did not carry out a request, and how a NAK says so.

use adverb_sys::span::Span;
use adverb_verbs::{Failure, Psn, QpNumber, QpState, QpType, Status};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rejection {
    /// There is no receive. It asks for the wait of this RNR timer.
    NotReady(u8),
    /// The request has failed for good.
    Fatal(Box<Failure>),
    /// It could not copy a piece by rendezvous, and wants the bytes in the ring.
    NoRendezvous,
    // A real NIC would meet the rest with silence, and its requester would never learn why.
    NoQp,
    State(QpState),
    Kind(QpType),
    /// It is connected to this other queue pair.
    Peer(QpNumber),
    /// It expects this sequence number.
    Sequence(Psn),
    /// Its own path leads nowhere, so its acknowledgements would be lost.
    Unreachable,
    /// It is a DCT, and was presented with this key, which is not its own.
    DcKey(u64),
}

impl Rejection {
    #[cold]
    pub fn fatal(status: Status, reason: impl ToString) -> Self {
        Self::Fatal(Box::new(Failure { status, reason: reason.to_string() }))
    }

    /// The payload of its NAK.
    #[cold]
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_allocvec(self).expect("all of it has a known length")
    }

    pub fn decode(payload: Span<'_>) -> Option<Self> {
        let mut bytes = vec![0; payload.len()];
        payload.read(&mut bytes);
        postcard::from_bytes(&bytes).ok()
    }

    /// Says what `responder` did about the request that had `psn`.
    pub fn explain(&self, responder: QpNumber, psn: Psn) -> String {
        let problem = match self {
            Self::NotReady(_) => "has no receive posted".into(),
            Self::Fatal(failure) => format!("refused it: {}", failure.reason),
            Self::NoRendezvous => "could not reach its memory".into(),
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
            Self::DcKey(sent) => format!("is a DCT whose key is not {sent:#x}"),
            Self::Unreachable => {
                "cannot answer: no port has the LID or GID in its own ah_attr".into()
            }
        };
        format!("the peer's QP {responder} {problem}")
    }
}
