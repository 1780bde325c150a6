//! One exchange: its messages as datagrams, and which of those that come are new.

use std::time::{Duration, Instant};

use adverb_verbs::cm::{Address, Id, Parameters};
use adverb_verbs::{QpNumber, QpType};
use adverb_wire::cm::{self as wire, Addressing, Mad, Request, ServiceId, Terms};
use adverb_wire::roce::Flow;

use super::PATIENCE;
use crate::cm::message::{Body, Offer, Service};
use crate::cm::path;

/// The time that a program is said to need for its answer, as an exponent of 4.096 µs.
const SERVICE_TIMEOUT: u8 = 24;

pub struct Exchange {
    pub flow: Flow,
    pub service: Service,
    /// The identifier that asked, if this is the client's end.
    pub client: Option<Id>,
    pub transaction: u64,
    pub peer_id: Option<u32>,
    pub peer_qp: QpNumber,
    /// What it last said, unless the peer has moved on from that.
    pub said: Option<Mad>,
    pub repeat: Option<Repeat>,
    pub ended: bool,
}

pub struct Repeat {
    pub at: Instant,
    pub pause: Duration,
    pub until: Instant,
}

impl Exchange {
    pub fn new(flow: Flow, service: Service, client: Option<Id>, transaction: u64) -> Self {
        let (peer_id, peer_qp, said, repeat, ended) = Default::default();
        Self { flow, service, client, transaction, peer_id, peer_qp, said, repeat, ended }
    }

    /// What a message of the manager's is on the wire, if it is anything.
    pub fn translate(&self, body: &Body) -> Option<wire::Body> {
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
    pub fn hear(&mut self, id: u32, mad: Mad, now: Instant) -> (Option<Mad>, Option<Body>) {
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
                    Err(failure) => Body::Reject(failure.into(), private_data),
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
