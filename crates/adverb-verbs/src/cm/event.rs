//! What a connection manager reports.

use std::io;

use super::{Destination, Id, LookupFailure, Parameters, RejectReason};
use crate::{Error, Result, Token};

abi_enum! {
    /// What happened to an identifier.
    pub enum EventKind {
        /// It has a device and a port.
        AddressResolved = 0 => "RDMA_CM_EVENT_ADDR_RESOLVED",
        /// No device reaches the address.
        AddressError = 1 => "RDMA_CM_EVENT_ADDR_ERROR",
        /// It has a path.
        RouteResolved = 2 => "RDMA_CM_EVENT_ROUTE_RESOLVED",
        /// There is no path.
        RouteError = 3 => "RDMA_CM_EVENT_ROUTE_ERROR",
        /// A client asks to connect.
        Request = 4 => "RDMA_CM_EVENT_CONNECT_REQUEST",
        /// The server has accepted, and waits to hear that the client is ready.
        Response = 5 => "RDMA_CM_EVENT_CONNECT_RESPONSE",
        /// The connection could not be completed.
        ConnectError = 6 => "RDMA_CM_EVENT_CONNECT_ERROR",
        /// The peer does not answer, or a datagram service refused.
        Unreachable = 7 => "RDMA_CM_EVENT_UNREACHABLE",
        /// The peer refused.
        Rejected = 8 => "RDMA_CM_EVENT_REJECTED",
        /// The connection is ready, or a datagram service has given its destination.
        Established = 9 => "RDMA_CM_EVENT_ESTABLISHED",
        /// The connection has ended.
        Disconnected = 10 => "RDMA_CM_EVENT_DISCONNECTED",
        /// Its device is gone.
        DeviceRemoved = 11 => "RDMA_CM_EVENT_DEVICE_REMOVAL",
        /// It has joined a multicast group.
        Joined = 12 => "RDMA_CM_EVENT_MULTICAST_JOIN",
        /// It could not join a group, or has dropped out of one.
        JoinError = 13 => "RDMA_CM_EVENT_MULTICAST_ERROR",
        /// Its network interface has a new hardware address.
        AddressChanged = 14 => "RDMA_CM_EVENT_ADDR_CHANGE",
        /// No packet of the ended connection is still under way, so its queue pair may be reused.
        TimewaitExit = 15 => "RDMA_CM_EVENT_TIMEWAIT_EXIT",
        /// A host and a service have been looked up by name.
        NameResolved = 16 => "RDMA_CM_EVENT_ADDRINFO_RESOLVED",
        /// They could not be.
        NameError = 17 => "RDMA_CM_EVENT_ADDRINFO_ERROR",
        /// Whatever the program that posted it means.
        User = 18 => "RDMA_CM_EVENT_USER",
    }
}

impl EventKind {
    /// Whether a program may [`post`](super::Channel::post) it.
    pub fn is_local(self) -> bool {
        matches!(self, Self::NameResolved | Self::NameError | Self::User)
    }
}

/// Something that happened to an identifier.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// What happened.
    pub kind: EventKind,
    /// The identifier. For a request it is a new one, which the program must destroy.
    pub id: Id,
    /// The identifier's token; for a request the listener's, and for a join the membership's.
    /// The event counts as handed out for that one, and a membership's for its identifier too.
    pub token: Token,
    /// Zero, a negated errno, a [`RejectReason`] or a [`LookupFailure`].
    pub status: i32,
    /// The peer's terms in a request or a response. Other events have at most private data.
    pub parameters: Parameters,
    /// The datagram service that was found, or the group that was joined.
    pub destination: Option<Destination>,
}

impl Event {
    /// An event that reports success and carries nothing.
    pub fn new(kind: EventKind, id: Id, token: Token) -> Self {
        Self { kind, id, token, status: 0, parameters: Parameters::default(), destination: None }
    }

    /// The failure that it reports, if any, for a caller that waited for it.
    pub fn outcome(&self) -> Result<()> {
        let (kind, status) = (self.kind, self.status);
        let refused = |reason: String| Error::new(libc::ECONNREFUSED, reason);
        let error = match (kind, u16::try_from(status)) {
            (EventKind::DeviceRemoved, _) => Error::new(libc::ENODEV, "the device was removed"),
            (_, Ok(0)) => return Ok(()),
            (EventKind::Rejected, Ok(reason)) => refused(RejectReason(reason).to_string()),
            (EventKind::Rejected, Err(_)) => refused(RejectReason::CONSUMER.to_string()),
            (EventKind::Unreachable, Ok(failure)) => refused(
                LookupFailure::from_raw(failure.into())
                    .unwrap_or(LookupFailure::Rejected)
                    .to_string(),
            ),
            _ => Error::system(kind, io::Error::from_raw_os_error(status.saturating_abs())),
        };
        Err(error.routine())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_is_read_by_the_kind_of_its_event() {
        let outcome =
            |kind, status| Event { status, ..Event::new(kind, Id(0), Token(0)) }.outcome();
        assert_eq!(outcome(EventKind::Established, 0), Ok(()));
        for (kind, status) in [(EventKind::Rejected, 8), (EventKind::Unreachable, 1)] {
            let error = outcome(kind, status).unwrap_err();
            assert_eq!(error.errno(), libc::ECONNREFUSED);
            assert_eq!(error.reason(), "nothing listens on that address and port");
        }
        let silent = outcome(EventKind::Unreachable, -libc::ETIMEDOUT);
        assert_eq!(silent.unwrap_err().errno(), libc::ETIMEDOUT);
    }
}
