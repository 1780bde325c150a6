//! Connections with other hosts: messages as management datagrams, which may be lost or repeated.
//!
//! Each exchange is a peer of its own to the manager, known by the id that this end chose for it.
//! A question is repeated until it is answered, and an answer whenever its question is.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use adverb_verbs::cm::{Address, Id, LookupFailure, Parameters, RejectReason};
use adverb_verbs::{Gid, Mtu, QpNumber, QpType};
use adverb_wire::cm::{self as wire, Addressing, Mad, Request, ServiceId, Terms};
use adverb_wire::roce::Flow;

use super::message::{Body, Message, Offer, Service};
use super::path;
use crate::fabric::random;
use crate::net::Lane;

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How long a question is repeated to a peer that says nothing.
const PATIENCE: Duration = Duration::from_secs(16);
/// How long an exchange that has ended still knows its duplicates. Linux repeats for 69 seconds.
const MEMORY: Duration = Duration::from_secs(75);
/// The time that a program is said to need for its answer, as an exponent of 4.096 µs.
const SERVICE_TIMEOUT: u8 = 24;
/// Other hosts can start no exchange while there are this many.
const MAX_EXCHANGES: usize = 1 << 16;

pub struct Exchanges {
    lane: Lane,
    mtu: Mtu,
    all: HashMap<u32, Exchange>,
    /// The server's end of each, by its client's host and id.
    servers: HashMap<(Gid, u32), u32>,
    /// When each question is next repeated. An entry that its exchange disowns is stale.
    repeats: BTreeSet<(Instant, u32)>,
    ended: VecDeque<(Instant, u32)>,
    /// What is to be sent.
    pub outgoing: Vec<(Flow, Mad)>,
}

struct Exchange {
    flow: Flow,
    service: Service,
    /// The identifier that asked, if this is the client's end.
    client: Option<Id>,
    transaction: u64,
    peer_id: Option<u32>,
    peer_qp: QpNumber,
    /// What it last said, unless the peer has moved on from that.
    said: Option<Mad>,
    repeat: Option<Repeat>,
    ended: bool,
}

struct Repeat {
    at: Instant,
    pause: Duration,
    until: Instant,
}

impl Exchanges {
    pub fn new(lane: Lane, mtu: Mtu) -> Self {
        let (all, servers, repeats, ended, outgoing) = Default::default();
        Self { lane, mtu, all, servers, repeats, ended, outgoing }
    }

    /// The client's end of a new one.
    pub fn open(&mut self, client: Id, service: &Service, now: Instant) -> u32 {
        let flow = Flow::new(service.client.host().to_ip(), 0, service.server.host().to_ip());
        self.insert(Exchange::new(flow, *service, Some(client), random()), now)
    }

    pub fn send(&mut self, id: u32, body: &Body, now: Instant) {
        let Some(exchange) = self.all.get_mut(&id).filter(|exchange| !exchange.ended) else {
            return;
        };
        let body = exchange.translate(body);
        let asks = matches!(
            body,
            Some(
                wire::Body::Request(_)
                    | wire::Body::Lookup(..)
                    | wire::Body::Reply(_)
                    | wire::Body::Disconnect(_)
            )
        );
        let goes_on = asks || body == Some(wire::Body::Ready);
        let (transaction, receiver) = (exchange.transaction, exchange.peer_id.unwrap_or(0));
        exchange.said = body.map(|body| Mad { transaction, sender: id, receiver, body });
        exchange.repeat = asks.then(|| Repeat {
            at: now + FIRST_PAUSE,
            pause: FIRST_PAUSE,
            until: now + PATIENCE,
        });
        self.repeats.extend(exchange.repeat.as_ref().map(|repeat| (repeat.at, id)));
        self.outgoing.extend(exchange.said.clone().map(|mad| (exchange.flow, mad)));
        if !goes_on {
            self.end(id, now);
        }
    }

    /// Takes a datagram, which `back` would answer. Returns what is new in it, and its exchange.
    pub fn receive(&mut self, back: Flow, mad: Mad, now: Instant) -> Option<(u32, Message)> {
        let id = match mad.service() {
            Some(_) => self.servers.get(&(back.destination, mad.sender)).copied(),
            None => Some(mad.receiver),
        };
        let Some(id) = id else { return self.admit(back, mad, now) };
        let is_its = |exchange: &&mut Exchange| {
            exchange.flow.destination == back.destination
                && exchange.peer_id.is_none_or(|peer| peer == mad.sender)
        };
        let Some(exchange) = self.all.get_mut(&id).filter(is_its) else {
            self.outgoing.extend(mad.refusal().map(|refusal| (back, refusal)));
            return None;
        };
        let (answer, body) = exchange.hear(id, mad, now);
        self.outgoing.extend(answer.map(|answer| (back, answer)));
        let (body, client) = (body.filter(|_| !exchange.ended)?, exchange.client);
        (exchange.said, exchange.repeat) = (None, None);
        if exchange.service.kind == QpType::Ud || !matches!(body, Body::Response(_) | Body::Ready) {
            self.end(id, now);
        }
        Some((id, Message::from_peer(client, body)))
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.repeats.first().map(|&(at, _)| at)
    }

    /// Repeats the questions that are due, and returns the exchanges that have asked in vain.
    pub fn expire(&mut self, now: Instant) -> Vec<u32> {
        let mut unanswered = Vec::new();
        while let Some(&(at, id)) = self.repeats.first().filter(|(at, _)| *at <= now) {
            self.repeats.pop_first();
            match self.all.get_mut(&id) {
                Some(Exchange { repeat: Some(repeat), .. })
                    if repeat.at == at && now >= repeat.until =>
                {
                    unanswered.push(id);
                    self.end(id, now);
                }
                Some(Exchange { repeat: Some(repeat), said: Some(said), flow, .. })
                    if repeat.at == at =>
                {
                    repeat.pause = LONGEST_PAUSE.min(2 * repeat.pause);
                    repeat.at = now + repeat.pause;
                    self.repeats.insert((repeat.at, id));
                    self.outgoing.push((*flow, said.clone()));
                }
                _ => {}
            }
        }
        unanswered
    }

    /// Takes a request that is not a duplicate.
    fn admit(&mut self, back: Flow, mad: Mad, now: Instant) -> Option<(u32, Message)> {
        let (addressing, kind, mtu, traffic_class, offer) = match mad.body {
            wire::Body::Request(Request {
                addressing, terms, kind, mtu, traffic_class, ..
            }) => (
                addressing,
                kind,
                mtu,
                traffic_class,
                Offer { terms: terms.parameters, psn: terms.psn },
            ),
            wire::Body::Lookup(addressing, private_data) => {
                let terms = Parameters { private_data, ..Parameters::default() };
                (addressing, QpType::Ud, self.mtu, 0, Offer { terms, ..Offer::default() })
            }
            _ => return None,
        };
        let Addressing { service, client, server } = addressing;
        let (space, port) = service.port()?;
        // A connection leads only to the host that asked for it.
        if [client.ip(), server].map(Gid::from) != [back.destination, back.source] {
            return None;
        }
        let server = SocketAddr::new(server, port).into();
        let service = Service { space, kind, client: client.into(), server, traffic_class, mtu };
        self.forget(now, self.all.len() >= MAX_EXCHANGES);
        if self.all.len() >= MAX_EXCHANGES {
            return None;
        }
        let exchange = Exchange::new(back, service, None, mad.transaction);
        let id = self.insert(
            Exchange { peer_id: Some(mad.sender), peer_qp: offer.terms.qp, ..exchange },
            now,
        );
        self.servers.insert((back.destination, mad.sender), id);
        if mtu.bytes() > self.mtu.bytes() {
            log::warn!(
                "{client} was refused: it asks for an MTU of {mtu}, but the interface carries {}; give both hosts the same MTU",
                self.mtu
            );
            self.send(id, &Body::Reject(RejectReason::MTU, Vec::new()), now);
            return None;
        }
        Some((id, Message::from_peer(None, Body::Request(service, offer))))
    }

    fn insert(&mut self, exchange: Exchange, now: Instant) -> u32 {
        self.forget(now, false);
        let unused =
            std::iter::repeat_with(|| self.lane.id(random())).find(|id| !self.all.contains_key(id));
        let id = unused.expect("the search has no end");
        self.all.insert(id, exchange);
        id
    }

    fn end(&mut self, id: u32, now: Instant) {
        if let Some(exchange) = self.all.get_mut(&id) {
            (exchange.ended, exchange.repeat) = (true, None);
            self.ended.push_back((now + MEMORY, id));
        }
    }

    /// Forgets those that ended long ago, and one at least if room is `needed`.
    fn forget(&mut self, now: Instant, mut needed: bool) {
        while let Some((_, id)) =
            self.ended.pop_front_if(|(at, _)| std::mem::take(&mut needed) || *at <= now)
        {
            if let Some(Exchange { flow, client: None, peer_id: Some(peer), .. }) =
                self.all.remove(&id)
            {
                self.servers.remove(&(flow.destination, peer));
            }
        }
    }
}

impl Exchange {
    fn new(flow: Flow, service: Service, client: Option<Id>, transaction: u64) -> Self {
        let (peer_id, peer_qp, said, repeat, ended) = Default::default();
        Self { flow, service, client, transaction, peer_id, peer_qp, said, repeat, ended }
    }

    /// What a message of the manager's is on the wire, if it is anything.
    fn translate(&self, body: &Body) -> Option<wire::Body> {
        let Service { space, kind, client, server, traffic_class, mtu } = self.service;
        let service = ServiceId::new(space, server.port());
        let client = Address::as_ip(client)?;
        let addressing = Addressing { service, client, server: server.as_ip()?.ip() };
        // Linux tells hosts apart by this.
        let guid = u64::from_be_bytes(self.flow.source.0.as_chunks().0[1]);
        let stated = |Offer { terms, psn }| Terms { parameters: terms, psn, guid };
        Some(match (body.clone(), kind == QpType::Ud) {
            (Body::Request(_, offer), true) => {
                wire::Body::Lookup(addressing, offer.terms.private_data)
            }
            (Body::Response(Offer { terms, .. }), true) => wire::Body::LookupReply(
                service,
                Ok((terms.qp, path::qkey(space))),
                terms.private_data,
            ),
            (Body::Reject(reason, private_data), true) if self.client.is_none() => {
                wire::Body::LookupReply(service, Err(reason.into()), private_data)
            }
            (_, true) => return None,
            (Body::Request(_, offer), _) => {
                let (terms, ack_timeout) = (stated(offer), path::PACKET_LIFETIME + 1);
                wire::Body::Request(Request {
                    addressing,
                    terms,
                    kind,
                    mtu,
                    traffic_class,
                    ack_timeout,
                })
            }
            (Body::Response(offer), _) => wire::Body::Reply(stated(offer)),
            (Body::Ready, _) => wire::Body::Ready,
            (Body::Reject(reason, private_data), _) => {
                wire::Body::Reject { of_reply: self.client.is_some(), reason, private_data }
            }
            (Body::Disconnect, _) => wire::Body::Disconnect(self.peer_qp),
            (Body::Disconnected, _) => wire::Body::Disconnected,
        })
    }

    /// Returns what to answer at once, and what to tell the manager.
    fn hear(&mut self, id: u32, mad: Mad, now: Instant) -> (Option<Mad>, Option<Body>) {
        let said = self.said.as_ref().map(|said| &said.body);
        let busy = |of_reply| Mad {
            sender: id,
            ..mad.answer(wire::Body::Received { of_reply, timeout: SERVICE_TIMEOUT })
        };
        match (&mad.body, said) {
            (wire::Body::Reply(Terms { parameters, psn, .. }), Some(wire::Body::Request(_)))
                if !self.ended =>
            {
                (self.peer_id, self.peer_qp) = (Some(mad.sender), parameters.qp);
                (None, Some(Body::Response(Offer { terms: parameters.clone(), psn: *psn })))
            }
            (wire::Body::LookupReply(_, found, private_data), Some(wire::Body::Lookup(..))) => {
                let private_data = private_data.clone();
                let body = match *found {
                    Ok((qp, _)) => Body::Response(Offer {
                        terms: Parameters { qp, private_data, ..Parameters::default() },
                        ..Offer::default()
                    }),
                    Err(LookupFailure::NoListener) => {
                        Body::Reject(RejectReason::NO_LISTENER, private_data)
                    }
                    Err(LookupFailure::NoResources) => {
                        Body::Reject(RejectReason::NO_RESOURCES, private_data)
                    }
                    Err(LookupFailure::Rejected) => {
                        Body::Reject(RejectReason::CONSUMER, private_data)
                    }
                };
                (None, Some(body))
            }
            (wire::Body::Ready, Some(wire::Body::Reply(_))) => (None, Some(Body::Ready)),
            (wire::Body::Disconnected, Some(wire::Body::Disconnect(_))) => {
                (None, Some(Body::Disconnected))
            }
            (wire::Body::Disconnect(_), _) if self.peer_id.is_some() => {
                (mad.refusal(), Some(Body::Disconnect))
            }
            (wire::Body::Reject { reason, private_data, .. }, _) => {
                (None, Some(Body::Reject(*reason, private_data.clone())))
            }
            (wire::Body::Received { timeout, .. }, _) => {
                if let Some(repeat) = &mut self.repeat {
                    repeat.until = now
                        + PATIENCE
                        + Duration::from_nanos(4096 << SERVICE_TIMEOUT.min(*timeout));
                }
                (None, None)
            }
            // The rest are duplicates, or come too late.
            (wire::Body::Reply(_), _) if self.peer_id.is_none() => (mad.refusal(), None),
            (wire::Body::Request(_), None) if !self.ended => (Some(busy(false)), None),
            (wire::Body::Reply(_), None) if !self.ended => (Some(busy(true)), None),
            (wire::Body::Request(_) | wire::Body::Lookup(..) | wire::Body::Reply(_), _) => {
                (self.said.clone(), None)
            }
            _ => (None, None),
        }
    }
}

#[cfg(test)]
mod tests {
    use adverb_verbs::cm::{Carrier, PortSpace};

    use super::*;

    /// A client and a server, and a network that loses the datagrams whose bits are set.
    struct Hosts {
        ends: [Exchanges; 2],
        now: Instant,
        losses: u64,
    }

    fn service(mtu: Mtu) -> Service {
        let [client, server] = [1, 2].map(|host| SocketAddr::from(([192, 0, 2, host], 7)).into());
        Service { space: PortSpace::Tcp, kind: QpType::Rc, client, server, traffic_class: 4, mtu }
    }

    fn offer(qp: u32, carrier: Carrier) -> Offer {
        let private_data = carrier.pad(b"hello").unwrap();
        Offer {
            terms: Parameters { qp: QpNumber(qp), private_data, ..Parameters::default() },
            ..Offer::default()
        }
    }

    impl Hosts {
        fn new(losses: u64) -> Self {
            Self {
                ends: [1, 2].map(|lane| Exchanges::new(Lane(lane), Mtu::Mtu1024)),
                now: Instant::now(),
                losses,
            }
        }

        /// Says something from one end, and returns the next thing that either hears. Each datagram that arrives does so twice.
        fn say(&mut self, side: usize, id: u32, body: &Body) -> Option<(u32, Body)> {
            self.ends[side].send(id, body, self.now);
            let mut heard = Vec::new();
            while heard.is_empty() {
                while let Some(from) = self.ends.iter().position(|end| !end.outgoing.is_empty()) {
                    let (flow, mad) = self.ends[from].outgoing.remove(0);
                    let back = Flow { source: flow.destination, destination: flow.source, ..flow };
                    let mad = Mad::parse(&Mad::packet(), &mad.encode()).unwrap();
                    self.losses = self.losses.rotate_right(1);
                    for _ in 0..2 * (!self.losses & 1) {
                        heard.extend(self.ends[1 - from].receive(back, mad.clone(), self.now));
                    }
                }
                if heard.is_empty() {
                    self.now = self.ends.iter().filter_map(Exchanges::deadline).min()?;
                    self.ends.iter_mut().for_each(|end| drop(end.expire(self.now)));
                }
            }
            assert_eq!(heard.len(), 1);
            heard.pop().map(|(id, message)| (id, message.body))
        }
    }

    #[test]
    fn each_message_is_heard_once_whatever_is_lost() {
        for losses in 0..1 << 10 {
            let mut hosts = Hosts::new(losses);
            let client = hosts.ends[0].open(Id(1), &service(Mtu::Mtu1024), hosts.now);
            let request = Body::Request(service(Mtu::Mtu1024), offer(5, Carrier::Request));
            let (server, heard) = hosts.say(0, client, &request).unwrap();
            assert_eq!(heard, request);
            let response = Body::Response(offer(6, Carrier::Response));
            assert_eq!(hosts.say(1, server, &response), Some((client, response)));
            assert_eq!(hosts.say(0, client, &Body::Ready), Some((server, Body::Ready)));
        }
    }

    #[test]
    fn a_silent_host_is_given_up() {
        let mut hosts = Hosts::new(!0);
        let (start, client) =
            (hosts.now, hosts.ends[0].open(Id(1), &service(Mtu::Mtu1024), hosts.now));
        assert_eq!(
            hosts.say(0, client, &Body::Request(service(Mtu::Mtu1024), Offer::default())),
            None
        );
        assert_eq!((hosts.now - start).as_secs(), PATIENCE.as_secs());
    }

    #[test]
    fn a_path_that_is_too_wide_is_refused() {
        let (mut hosts, service) = (Hosts::new(0), service(Mtu::Mtu4096));
        let client = hosts.ends[0].open(Id(1), &service, hosts.now);
        let heard = hosts.say(0, client, &Body::Request(service, Offer::default()));
        assert!(matches!(heard, Some((_, Body::Reject(RejectReason::MTU, _)))), "{heard:?}");
    }
}
