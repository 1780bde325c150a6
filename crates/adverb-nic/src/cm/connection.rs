//! The state machine of one end of a connection (InfiniBand volume 1, section 12.9).
//!
//! It takes the program's calls and the peer's messages, and answers each with a [`Step`]. It
//! expects messages to arrive once and in order; a transport that loses them repeats them itself.

use adverb_verbs::cm::{Carrier, EventKind, LookupFailure, Parameters, ReadLimits, RejectReason};
use adverb_verbs::{Access, Error, Psn, QpAttributes, QpNumber, QpType, Result};

use super::message::{Body, Offer, Service};

pub struct Connection {
    state: State,
    datagrams: bool,
    recv_psn: Psn,
    send_psn: Psn,
    qp: QpNumber,
    peer: QpNumber,
    limits: ReadLimits,
    retry_count: u8,
    rnr_retry: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    RequestSent,
    RequestReceived,
    /// Data can overtake the client's word, so the server may be `closing` before it hears it.
    ResponseSent {
        closing: bool,
    },
    ResponseReceived,
    Established,
    DisconnectSent,
    /// The peer is gone, but this end's queue pair may still be sending.
    DisconnectReceived,
    Timewait,
    /// It was refused, or was a datagram service's exchange.
    Closed,
}

/// What follows from a call or a message.
#[derive(Debug, Default)]
pub struct Step {
    pub send: Option<Body>,
    pub report: Option<Report>,
    /// Whether the wait for stray packets starts now.
    pub timewait: bool,
}

/// The part of an event that the connection knows.
#[derive(Debug)]
pub struct Report {
    pub kind: EventKind,
    pub status: i32,
    pub parameters: Parameters,
}

impl Connection {
    /// The client's end, which first expects `psn`, and its request.
    pub fn request(service: Service, terms: &Parameters, psn: Psn) -> Result<(Self, Body)> {
        let carrier = match (service.kind, service.server.as_ip()) {
            (QpType::Ud, Some(_)) => Carrier::Lookup,
            (QpType::Ud, None) => Carrier::NativeLookup,
            (_, Some(_)) => Carrier::Request,
            (_, None) => Carrier::NativeRequest,
        };
        let mut connection = Self::new(State::RequestSent, service.kind, psn);
        let offer = connection.offer(terms, carrier)?;
        connection.retry_count = offer.terms.retry_count;
        Ok((connection, Body::Request(service, offer)))
    }

    /// The server's end, which first expects `psn`, and the terms to show its program.
    pub fn requested(kind: QpType, offer: Offer, psn: Psn) -> (Self, Parameters) {
        let mut connection = Self::new(State::RequestReceived, kind, psn);
        connection.retry_count = offer.terms.retry_count;
        let terms = connection.learn(offer);
        (connection, terms)
    }

    pub fn accept(&mut self, terms: &Parameters) -> Result<Step> {
        self.expect(State::RequestReceived, "accept")?;
        let (carrier, next) = match self.datagrams {
            true => (Carrier::LookupAnswer, State::Closed),
            false => (Carrier::Response, State::ResponseSent { closing: false }),
        };
        let mut offer = self.offer(terms, carrier)?;
        offer.terms.retry_count = 0;
        self.state = next;
        Ok(Step::sending(Body::Response(offer)))
    }

    pub fn establish(&mut self) -> Result<Step> {
        self.expect(State::ResponseReceived, "establish")?;
        self.state = State::Established;
        Ok(Step::sending(Body::Ready))
    }

    pub fn reject(&mut self, reason: RejectReason, private_data: &[u8]) -> Result<Step> {
        if !self.is_being_made() {
            return Err(self.out_of_turn("reject"));
        }
        let rejection = rejection(self.datagrams, reason, private_data)?;
        self.state = State::Closed;
        Ok(Step::sending(rejection))
    }

    pub fn notify_established(&mut self) -> Result<Step> {
        match self.state {
            State::ResponseSent { .. } => Ok(self.receive(Body::Ready)),
            State::Established => {
                Err(Error::new(libc::EISCONN, "the connection is established already").routine())
            }
            _ => Err(self.out_of_turn("establish")),
        }
    }

    pub fn disconnect(&mut self) -> Step {
        let (next, step) = match self.state {
            State::ResponseSent { .. } => (State::ResponseSent { closing: true }, Step::default()),
            State::Established => (State::DisconnectSent, Step::sending(Body::Disconnect)),
            State::DisconnectReceived => {
                (State::Timewait, Step { timewait: true, ..Step::default() })
            }
            unchanged => (unchanged, Step::default()),
        };
        self.state = next;
        step
    }

    /// Ends it for good, as its identifier is destroyed.
    pub fn close(&mut self) -> Option<Body> {
        let reason = match self.state {
            State::Established => return self.disconnect().send,
            State::RequestSent => RejectReason::TIMEOUT,
            _ => RejectReason::CONSUMER,
        };
        self.reject(reason, &[]).ok()?.send
    }

    /// Takes a message. One that crossed ours on the way, and no longer applies, is dropped.
    pub fn receive(&mut self, body: Body) -> Step {
        let disconnected = || Step::reporting(EventKind::Disconnected);
        let (next, step) = match (self.state, body) {
            (State::RequestSent, Body::Response(offer)) => self.on_response(offer),
            (State::ResponseSent { closing }, Body::Ready) => {
                let next = if closing { State::DisconnectSent } else { State::Established };
                let send = closing.then_some(Body::Disconnect);
                (next, Step { send, ..Step::reporting(EventKind::Established) })
            }
            (_, Body::Reject(reason, private_data)) if self.is_being_made() => {
                (State::Closed, self.on_rejection(reason, private_data))
            }
            // Linux answers only when its program disconnects too, and the peer may wait a minute.
            (
                State::Established | State::ResponseSent { .. } | State::ResponseReceived,
                Body::Disconnect | Body::Reject(..),
            ) => {
                let send = Some(Body::Disconnected);
                (State::DisconnectReceived, Step { send, ..disconnected() })
            }
            (State::DisconnectSent, Body::Disconnect | Body::Disconnected | Body::Reject(..)) => {
                (State::Timewait, Step { timewait: true, ..disconnected() })
            }
            (unchanged, _) => (unchanged, Step::default()),
        };
        self.state = next;
        step
    }

    /// The peer's host has not answered, for so long that it never will.
    pub fn time_out(&mut self) -> Step {
        if !self.is_being_made() {
            return Step { send: None, ..self.receive(Body::Disconnect) };
        }
        self.state = State::Closed;
        let (kind, status) = (EventKind::Unreachable, -libc::ETIMEDOUT);
        Report { kind, status, parameters: Parameters::default() }.into()
    }

    pub fn awaits_answer(&self) -> bool {
        self.state == State::RequestSent
    }

    /// The queue pair that this end has offered.
    pub fn qp(&self) -> QpNumber {
        self.qp
    }

    /// What the peer may do to this end's queue pair.
    pub fn access(&self) -> Access {
        if self.limits.responder_resources == 0 { Access::REMOTE_WRITE } else { Access::REMOTE }
    }

    /// The attributes that the two ends have agreed on.
    pub fn attributes(&self) -> Result<QpAttributes> {
        if self.state == State::RequestSent || !self.is_being_made() {
            self.expect(State::Established, "ready a QP")?;
        }
        Ok(QpAttributes {
            peer: self.peer,
            recv_psn: self.recv_psn,
            send_psn: self.send_psn,
            responder_resources: self.limits.responder_resources,
            initiator_depth: self.limits.initiator_depth,
            retry_count: self.retry_count,
            rnr_retry: self.rnr_retry,
            ..QpAttributes::default()
        })
    }

    fn new(state: State, kind: QpType, recv_psn: Psn) -> Self {
        Self {
            state,
            datagrams: kind == QpType::Ud,
            recv_psn,
            send_psn: Psn::default(),
            qp: QpNumber::default(),
            peer: QpNumber::default(),
            limits: ReadLimits::default(),
            retry_count: 0,
            rnr_retry: 0,
        }
    }

    /// Fits this end's terms to a message, and adopts them.
    fn offer(&mut self, terms: &Parameters, carrier: Carrier) -> Result<Offer> {
        let terms = Parameters {
            private_data: carrier.pad(&terms.private_data)?,
            retry_count: terms.retry_count.min(7),
            rnr_retry: terms.rnr_retry.min(7),
            ..*terms
        };
        (self.qp, self.limits) = (terms.qp, ReadLimits::from(&terms));
        Ok(Offer { terms, psn: self.recv_psn })
    }

    /// Adopts the peer's terms, and returns them as seen from this end.
    fn learn(&mut self, Offer { mut terms, psn }: Offer) -> Parameters {
        std::mem::swap(&mut terms.responder_resources, &mut terms.initiator_depth);
        (self.peer, self.send_psn) = (terms.qp, psn);
        (self.limits, self.rnr_retry) = (ReadLimits::from(&terms), terms.rnr_retry);
        terms
    }

    fn on_response(&mut self, offer: Offer) -> (State, Step) {
        let (next, kind) = match self.datagrams {
            true => (State::Closed, EventKind::Established),
            false => (State::ResponseReceived, EventKind::Response),
        };
        (next, Report { kind, status: 0, parameters: self.learn(offer) }.into())
    }

    fn on_rejection(&self, reason: RejectReason, private_data: Vec<u8>) -> Step {
        let (kind, status) = match self.datagrams {
            false => (EventKind::Rejected, reason.0.into()),
            true => (EventKind::Unreachable, LookupFailure::from(reason) as i32),
        };
        Report { kind, status, parameters: Parameters { private_data, ..Parameters::default() } }
            .into()
    }

    fn is_being_made(&self) -> bool {
        use State::{RequestReceived, RequestSent, ResponseReceived, ResponseSent};
        matches!(self.state, RequestSent | RequestReceived | ResponseSent { .. } | ResponseReceived)
    }

    fn expect(&self, state: State, action: &str) -> Result<()> {
        if self.state == state { Ok(()) } else { Err(self.out_of_turn(action)) }
    }

    fn out_of_turn(&self, action: &str) -> Error {
        let refusal = |situation| Error::invalid(format!("cannot {action}: {situation}"));
        match self.state {
            State::RequestSent => refusal("the server has not answered yet"),
            State::RequestReceived => refusal("the request has not been accepted"),
            State::ResponseSent { .. } => refusal("the request has been accepted"),
            State::ResponseReceived => refusal("the server has answered, and awaits the client"),
            State::Established => refusal("the connection is established"),
            // The peer can bring these about at any moment.
            State::DisconnectSent | State::DisconnectReceived | State::Timewait | State::Closed => {
                refusal("the connection has ended").routine()
            }
        }
    }
}

/// The refusal of a request for `datagrams` or for a connection.
pub fn rejection(datagrams: bool, reason: RejectReason, private_data: &[u8]) -> Result<Body> {
    let carrier = if datagrams { Carrier::LookupAnswer } else { Carrier::Rejection };
    Ok(Body::Reject(reason, carrier.pad(private_data)?))
}

impl Step {
    fn sending(body: Body) -> Self {
        Self { send: Some(body), ..Self::default() }
    }

    fn reporting(kind: EventKind) -> Self {
        Report { kind, status: 0, parameters: Parameters::default() }.into()
    }
}

impl From<Report> for Step {
    fn from(report: Report) -> Self {
        Self { report: Some(report), ..Self::default() }
    }
}
