use adverb_verbs::QpNumber;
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

    /// Says something from one end, and returns the next thing that either hears.
    /// Each datagram that arrives does so twice.
    fn say(&mut self, side: usize, id: u32, body: &Body) -> Option<(u32, Body)> {
        self.ends[side].send(id, body, self.now);
        let mut heard = Vec::new();
        while heard.is_empty() {
            while let Some(from) = self.ends.iter().position(|end| !end.outgoing.is_empty()) {
                let (flow, mad) = self.ends[from].outgoing.remove(0);
                let back = flow.back();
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
    let (start, client) = (hosts.now, hosts.ends[0].open(Id(1), &service(Mtu::Mtu1024), hosts.now));
    assert_eq!(hosts.say(0, client, &Body::Request(service(Mtu::Mtu1024), Offer::default())), None);
    assert_eq!((hosts.now - start).as_secs(), PATIENCE.as_secs());
}

#[test]
fn a_path_that_is_too_wide_is_refused() {
    let (mut hosts, service) = (Hosts::new(0), service(Mtu::Mtu4096));
    let client = hosts.ends[0].open(Id(1), &service, hosts.now);
    let heard = hosts.say(0, client, &Body::Request(service, Offer::default()));
    assert!(matches!(heard, Some((_, Body::Reject(RejectReason::MTU, _)))), "{heard:?}");
}
