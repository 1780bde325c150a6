//! The state machine of one end of a connection (InfiniBand volume 1, section 12.9.7).
//!
//! It takes the program's calls and the peer's messages, and answers each with a [`Step`]. It
//! expects messages to arrive once and in order; a transport that loses them retransmits them.

use adverb_verbs::cm::{Carrier, EventKind, LookupFailure, Parameters, ReadLimits, RejectReason};
use adverb_verbs::{Access, Error, Psn, QpAttributes, QpNumber, QpType, Result};

use super::message::{Body, Offer, Service};

pub struct Connection {
    state: State,
    /// Whether it is the SIDR exchange of a datagram service (section 12.11).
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
    ReqSent,
    ReqReceived,
    /// Data can overtake the RTU, so the server may disconnect before that comes. It is then
    /// `closing`, and sends its DREQ after the RTU.
    RepSent {
        closing: bool,
    },
    RepReceived,
    Established,
    DreqSent,
    /// The peer is gone, but this end's queue pair may still be sending.
    DreqReceived,
    Timewait,
    /// It was rejected, or its SIDR exchange is over.
    Closed,
}

/// What follows from a call or a message.
#[derive(Debug, Default)]
pub struct Step {
    pub send: Option<Body>,
    pub report: Option<Report>,
    /// Whether TimeWait starts now.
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
    /// The client's end, and its REQ. It expects to receive `psn` first.
    pub fn request(service: Service, terms: &Parameters, psn: Psn) -> Result<(Self, Body)> {
        let carrier = match (service.kind, service.server.as_ip()) {
            (QpType::Ud, Some(_)) => Carrier::Lookup,
            (QpType::Ud, None) => Carrier::NativeLookup,
            (_, Some(_)) => Carrier::Request,
            (_, None) => Carrier::NativeRequest,
        };
        let mut connection = Self::new(State::ReqSent, service.kind, psn);
        let offer = connection.offer(terms, carrier)?;
        connection.retry_count = offer.terms.retry_count;
        Ok((connection, Body::Req(service, offer)))
    }

    /// The server's end, and the parameters of its `CONNECT_REQUEST` event.
    pub fn requested(kind: QpType, offer: Offer, psn: Psn) -> (Self, Parameters) {
        let mut connection = Self::new(State::ReqReceived, kind, psn);
        connection.retry_count = offer.terms.retry_count;
        let terms = connection.learn(offer);
        (connection, terms)
    }

    pub fn accept(&mut self, terms: &Parameters) -> Result<Step> {
        self.expect(State::ReqReceived, "accept")?;
        let (carrier, next) = match self.datagrams {
            true => (Carrier::LookupAnswer, State::Closed),
            false => (Carrier::Response, State::RepSent { closing: false }),
        };
        let mut offer = self.offer(terms, carrier)?;
        offer.terms.retry_count = 0;
        self.state = next;
        Ok(Step::sending(Body::Rep(offer)))
    }

    pub fn establish(&mut self) -> Result<Step> {
        self.expect(State::RepReceived, "establish")?;
        self.state = State::Established;
        Ok(Step::sending(Body::Rtu))
    }

    pub fn reject(&mut self, reason: RejectReason, private_data: &[u8]) -> Result<Step> {
        if !self.is_connecting() {
            return Err(self.wrong_state("reject"));
        }
        let rejection = rejection(self.datagrams, reason, private_data)?;
        self.state = State::Closed;
        Ok(Step::sending(rejection))
    }

    pub fn notify_established(&mut self) -> Result<Step> {
        match self.state {
            State::RepSent { .. } => Ok(self.receive(Body::Rtu)),
            State::Established => {
                Err(Error::new(libc::EISCONN, "the connection is established already").routine())
            }
            _ => Err(self.wrong_state("establish")),
        }
    }

    pub fn disconnect(&mut self) -> Step {
        let (next, step) = match self.state {
            State::RepSent { .. } => (State::RepSent { closing: true }, Step::default()),
            State::Established => (State::DreqSent, Step::sending(Body::Dreq)),
            State::DreqReceived => (State::Timewait, Step { timewait: true, ..Step::default() }),
            unchanged => (unchanged, Step::default()),
        };
        self.state = next;
        step
    }

    /// Ends it because its identifier is being destroyed, and returns the DREQ or REJ to send.
    pub fn close(&mut self) -> Option<Body> {
        let reason = match self.state {
            State::Established => return self.disconnect().send,
            State::ReqSent => RejectReason::TIMEOUT,
            _ => RejectReason::CONSUMER,
        };
        self.reject(reason, &[]).ok()?.send
    }

    /// Takes a message. One that does not apply to the state has crossed one of ours, and is dropped.
    pub fn receive(&mut self, body: Body) -> Step {
        let disconnected = || Step::reporting(EventKind::Disconnected);
        let (next, step) = match (self.state, body) {
            // Section 12.9.7.1, the active side.
            (State::ReqSent, Body::Rep(offer)) => self.on_response(offer),
            // Section 12.9.7.2, the passive side.
            (State::RepSent { closing }, Body::Rtu) => {
                let next = if closing { State::DreqSent } else { State::Established };
                let send = closing.then_some(Body::Dreq);
                (next, Step { send, ..Step::reporting(EventKind::Established) })
            }
            // Section 12.6.7: either side may reject until the connection is established.
            (_, Body::Rej(reason, private_data)) if self.is_connecting() => {
                (State::Closed, self.on_rejection(reason, private_data))
            }
            // Section 12.6.11: the DREP goes at once. Linux waits for its own program to disconnect.
            (
                State::Established | State::RepSent { .. } | State::RepReceived,
                Body::Dreq | Body::Rej(..),
            ) => {
                let send = Some(Body::Drep);
                (State::DreqReceived, Step { send, ..disconnected() })
            }
            // Section 12.9.8.4. A DREQ that crossed ours serves as the DREP.
            (State::DreqSent, Body::Dreq | Body::Drep | Body::Rej(..)) => {
                (State::Timewait, Step { timewait: true, ..disconnected() })
            }
            (unchanged, _) => (unchanged, Step::default()),
        };
        self.state = next;
        step
    }

    /// The retries of a REQ, REP or DREQ have run out.
    pub fn time_out(&mut self) -> Step {
        if !self.is_connecting() {
            return Step { send: None, ..self.receive(Body::Dreq) };
        }
        self.state = State::Closed;
        let (kind, status) = (EventKind::Unreachable, -libc::ETIMEDOUT);
        Report { kind, status, parameters: Parameters::default() }.into()
    }

    pub fn awaits_answer(&self) -> bool {
        self.state == State::ReqSent
    }

    /// The queue pair that this end has offered.
    pub fn qp(&self) -> QpNumber {
        self.qp
    }

    /// That queue pair, and the peer's.
    pub fn qps(&self) -> [QpNumber; 2] {
        [self.qp, self.peer]
    }

    /// Whether this end may send, and neither has begun to disconnect.
    pub fn is_open(&self) -> bool {
        matches!(self.state, State::RepSent { closing: false } | State::Established)
    }

    /// What the peer may do to this end's queue pair.
    pub fn access(&self) -> Access {
        if self.limits.responder_resources == 0 { Access::REMOTE_WRITE } else { Access::REMOTE }
    }

    /// The attributes that the two ends have agreed on.
    pub fn attributes(&self) -> Result<QpAttributes> {
        if self.state == State::ReqSent || !self.is_connecting() {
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

    /// Records this end's parameters, cut to the widths of their fields in the message.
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

    /// Records the peer's parameters, and returns them with the read limits as this end sees them.
    fn learn(&mut self, Offer { mut terms, psn }: Offer) -> Parameters {
        std::mem::swap(&mut terms.responder_resources, &mut terms.initiator_depth);
        (self.peer, self.send_psn) = (terms.qp, psn);
        (self.limits, self.rnr_retry) = (ReadLimits::from(&terms), terms.rnr_retry);
        terms
    }

    fn on_response(&mut self, offer: Offer) -> (State, Step) {
        let (next, kind) = match self.datagrams {
            true => (State::Closed, EventKind::Established),
            false => (State::RepReceived, EventKind::Response),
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

    fn is_connecting(&self) -> bool {
        use State::{RepReceived, RepSent, ReqReceived, ReqSent};
        matches!(self.state, ReqSent | ReqReceived | RepSent { .. } | RepReceived)
    }

    fn expect(&self, state: State, action: &str) -> Result<()> {
        if self.state == state { Ok(()) } else { Err(self.wrong_state(action)) }
    }

    fn wrong_state(&self, action: &str) -> Error {
        let refusal = |situation| Error::invalid(format!("cannot {action}: {situation}"));
        match self.state {
            State::ReqSent => refusal("the server has not answered yet"),
            State::ReqReceived => refusal("the request has not been accepted"),
            State::RepSent { .. } => refusal("the request has been accepted"),
            State::RepReceived => refusal("the server has answered, and awaits the client"),
            State::Established => refusal("the connection is established"),
            // The peer can bring these about at any moment.
            State::DreqSent | State::DreqReceived | State::Timewait | State::Closed => {
                refusal("the connection has ended").routine()
            }
        }
    }
}

/// A REJ, or for `datagrams` a SIDR_REP with an error.
pub fn rejection(datagrams: bool, reason: RejectReason, private_data: &[u8]) -> Result<Body> {
    let carrier = if datagrams { Carrier::LookupAnswer } else { Carrier::Rejection };
    Ok(Body::Rej(reason, carrier.pad(private_data)?))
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
