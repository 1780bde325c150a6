//! Two managers on a simulated fabric, in virtual time.

mod addresses;
mod connections;

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::iter;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use adverb_verbs::cm::{Address, Event, Id, Parameters, PortSpace};
use adverb_verbs::{Error, Result};

use super::manager::Manager;
use super::message::{Message, Service};
use super::network::{Input, Network};
use crate::Link;
use crate::fabric::namespace::{Port, Taken};
use crate::port::{DevicePort, PortId};

const CLIENT: usize = 0;
const SERVER: usize = 1;
/// The one address, besides loopback, that the simulated host has.
const LAN: [u8; 4] = [192, 0, 2, 1];
/// That of another network namespace on the fabric.
const NEIGHBOUR: [u8; 4] = [192, 0, 2, 9];
const TIMEOUT: Duration = Duration::from_millis(500);

struct World {
    owners: HashMap<Port, (usize, Taken)>,
    /// What each manager has yet to read, and from whom. `None` is the sender's death.
    inboxes: [VecDeque<(usize, Option<Vec<u8>>)>; 2],
    dead: [bool; 2],
    now: Instant,
    random: fastrand::Rng,
}

struct Simulated(usize, Rc<RefCell<World>>);

struct Pair {
    managers: [Manager<Simulated>; 2],
    world: Rc<RefCell<World>>,
}

impl Pair {
    fn new(link: Link) -> Self {
        let (owners, inboxes, now) = (HashMap::new(), Default::default(), Instant::now());
        let world = Rc::new(RefCell::new(World {
            owners,
            inboxes,
            dead: [false; 2],
            now,
            random: fastrand::Rng::with_seed(1),
        }));
        Self {
            managers: [CLIENT, SERVER].map(|at| {
                let mut manager = Manager::new(Simulated(at, world.clone()));
                for id in [PortId::new(0, 1), PortId::new(1, 1), PortId::new(1, 2)] {
                    manager.resolver.add(DevicePort { id, ..link.into() });
                }
                manager
            }),
            world,
        }
    }

    fn create(&mut self, at: usize, space: PortSpace) -> Id {
        self.managers[at].create(space, space.usual_qp_type()).unwrap()
    }

    fn listen(&mut self, space: PortSpace, on: &str) -> Id {
        let id = self.create(SERVER, space);
        self.managers[SERVER].bind(id, address(on)).unwrap();
        self.managers[SERVER].listen(id).unwrap();
        id
    }

    /// A client that has sent its request.
    fn call(&mut self, space: PortSpace, to: &str, terms: &Parameters) -> Id {
        let id = self.create(CLIENT, space);
        self.managers[CLIENT].resolve_address(id, None, address(to), TIMEOUT).unwrap();
        self.managers[CLIENT].resolve_route(id).unwrap();
        assert_eq!(self.events(CLIENT).len(), 2);
        self.managers[CLIENT].connect(id, terms).unwrap();
        id
    }

    /// Lets a manager read one message, if it has any.
    fn deliver(&mut self, to: usize) -> bool {
        let next = self.world.borrow_mut().inboxes[to].pop_front();
        match &next {
            Some((from, Some(bytes))) => {
                self.managers[to].receive(*from, Input::Message(Message::decode(bytes).unwrap()));
            }
            Some((from, None)) => self.managers[to].receive(*from, Input::Departed),
            None => {}
        }
        next.is_some()
    }

    fn settle(&mut self) {
        while self.deliver(SERVER) || self.deliver(CLIENT) {}
    }

    fn kill(&mut self, at: usize) {
        let mut world = self.world.borrow_mut();
        world.dead[at] = true;
        world.owners.retain(|_, (owner, _)| *owner != at);
        world.inboxes[at].clear();
        if !world.dead[1 - at] {
            world.inboxes[1 - at].push_back((at, None));
        }
    }

    fn pass(&mut self, time: Duration) {
        self.world.borrow_mut().now += time;
        self.managers.iter_mut().for_each(Manager::expire);
    }

    fn events(&mut self, at: usize) -> Vec<Event> {
        iter::from_fn(|| self.managers[at].next_notice()).map(|notice| notice.event).collect()
    }

    /// The one event that a manager has a while later.
    #[track_caller]
    fn event(&mut self, at: usize) -> Event {
        self.settle();
        self.pass(Duration::from_secs(1));
        self.settle();
        let [event] = self.events(at).try_into().unwrap();
        event
    }
}

fn address(text: &str) -> Address {
    Address::Ip(text.parse().unwrap())
}

impl Network for Simulated {
    type Peer = usize;

    fn claim(&self, port: Port, on_any_address: bool) -> Result<Result<(), Taken>> {
        let owners = &mut self.1.borrow_mut().owners;
        if let Some(&(_, taken)) = owners.get(&port) {
            return Ok(Err(taken));
        }
        owners.insert(port, (self.0, Taken { on_any_address }));
        Ok(Ok(()))
    }

    fn release(&self, port: Port) {
        assert_eq!(self.1.borrow_mut().owners.remove(&port).map(|it| it.0), Some(self.0));
    }

    fn locate(&mut self, _: Id, _: DevicePort, service: &Service) -> Result<Option<usize>> {
        Ok(self.1.borrow().owners.get(&(service.space, service.server.port())).map(|it| it.0))
    }

    fn send(&mut self, to: usize, message: &Message) -> Result<()> {
        let bytes = message.encode();
        assert!(bytes.len() <= 512);
        assert_eq!(Message::decode(&bytes).as_ref(), Some(message));
        let mut world = self.1.borrow_mut();
        match world.dead[to] {
            // What a dead peer sent before is read before its death can be known.
            true if world.inboxes[self.0].is_empty() => return Err(Error::invalid("gone")),
            true => {}
            false => world.inboxes[to].push_back((self.0, Some(bytes))),
        }
        Ok(())
    }

    fn is_local(&self, address: SocketAddr) -> bool {
        address == (LAN, address.port()).into()
    }

    fn is_neighbour(&self, address: SocketAddr) -> Result<bool> {
        Ok(address == (NEIGHBOUR, address.port()).into())
    }

    fn source_for(&self, destination: SocketAddr) -> Option<SocketAddr> {
        destination.is_ipv4().then(|| (LAN, 0).into())
    }

    fn random(&self) -> u64 {
        self.1.borrow_mut().random.u64(..)
    }

    fn now(&self) -> Instant {
        self.1.borrow().now
    }
}
