//! What a device's verbs keep for themselves: handles, and where the next queue pair goes.

use std::collections::BTreeSet;
use std::num::NonZero;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use adverb_verbs::seam::ChannelCounter;
use adverb_verbs::{ChannelId, CqId, Error, PdId, Result, SrqId, Token};

use super::shards::{MAX_SHARDS, Member, ShardId, Shards};
use crate::Config;
use crate::events::EventQueue;
use crate::fabric::board::SLOTS;
use crate::host::{Activity, Equipment, Transport, network};
use crate::limits::{MAX_OBJECTS, MAX_RECEIVE_QUEUES};
use crate::objects::numbers::{Numbers, Vacancy};
use crate::objects::table::{Handles, Table};
use crate::port::DevicePort;

/// The shard that every device has. Queues wait there until a queue pair needs them.
pub const FIRST: ShardId = ShardId(0);

/// It is locked before any shard, and never by a post or a poll.
pub struct Registry {
    pub pds: Table<PdId, ()>,
    pub channels: Table<ChannelId, Channel>,
    pub cqs: Handles<CqId>,
    pub receive_queues: Handles<SrqId>,
    /// How many of those are shared.
    pub srqs: u32,
    /// Those of every transport that the device has had.
    pub activities: Vec<Arc<Activity>>,
    config: Config,
    equipment: Equipment,
    numbers: Numbers,
    /// How many queue pairs each shard has, if it has transports.
    loads: [Option<u32>; MAX_SHARDS],
    is_single: bool,
}

/// A completion channel.
#[derive(Clone)]
pub struct Channel {
    pub queue: Arc<EventQueue<Token>>,
    /// A bit for each shard in which one of its CQs may be armed.
    armed: Arc<AtomicU32>,
    /// If it is a model's, what counts the channels that the program has in its place.
    stands_for: Arc<Mutex<Option<Box<ChannelCounter>>>>,
}

impl Channel {
    pub fn new() -> Result<Self> {
        let (armed, stands_for) = Default::default();
        Ok(Self { queue: Arc::new(EventQueue::new()?), armed, stands_for })
    }

    pub fn stand_for(&self, counter: Box<ChannelCounter>) {
        *self.stands_for.lock().unwrap_or_else(PoisonError::into_inner) = Some(counter);
    }

    /// How many of the program's channels it is.
    pub fn count(&self) -> u32 {
        let counter = self.stands_for.lock().unwrap_or_else(PoisonError::into_inner);
        counter.as_ref().map_or(1, |count| count())
    }

    pub fn note_armed(&self, shard: ShardId) {
        if self.armed.load(Ordering::Relaxed) >> shard.0 & 1 == 0 {
            self.armed.fetch_or(1 << shard.0, Ordering::Relaxed);
        }
    }

    pub fn armed_shards(&self) -> impl Iterator<Item = ShardId> {
        let mut bits = self.armed.load(Ordering::Relaxed);
        std::iter::from_fn(move || {
            let lowest = NonZero::new(bits)?.trailing_zeros();
            bits &= bits - 1;
            Some(ShardId(lowest as u8))
        })
    }

    pub fn forget_armed(&self) {
        self.armed.store(0, Ordering::Relaxed);
    }
}

impl Registry {
    /// Gives the first shard its transports.
    pub fn new(config: Config, equipment: Equipment, shards: &Shards) -> Result<Self> {
        let mut registry = Self {
            pds: Table::new("PD", MAX_OBJECTS),
            channels: Table::new("completion channel", MAX_OBJECTS),
            cqs: Handles::new("CQ", MAX_OBJECTS),
            receive_queues: Handles::new("SRQ", MAX_RECEIVE_QUEUES),
            srqs: 0,
            activities: Vec::new(),
            numbers: Numbers::new(config.narrow_numbers),
            loads: [None; MAX_SHARDS],
            // A port has one socket on a network. Each shard takes a block of numbers, and a
            // whole fabric has only 255 narrow ones.
            is_single: config.net.is_some() || config.narrow_numbers,
            config,
            equipment,
        };
        registry.equip(shards, FIRST, SLOTS)?;
        if let Some(claim) = &registry.equipment.lane {
            registry.numbers.confine_to(claim.lane.0);
        }
        let mut shard = shards.lock(FIRST);
        for number in 1..=registry.config.ports {
            network::enter(&mut shard.host_at_port(number))?;
        }
        drop(shard);
        Ok(registry)
    }

    /// Brings `queues` together in one shard, and takes a number there for a queue pair that joins
    /// them. If it must be `first`, the number is of the first shard's first transport.
    pub fn place(
        &mut self,
        shards: &Shards,
        queues: &[Member],
        first: bool,
    ) -> Result<(ShardId, Vacancy)> {
        let in_use = queues.iter().filter_map(|&queue| shards.home_if_in_use(queue));
        let mut homes = BTreeSet::from_iter(in_use.chain(first.then_some(FIRST)));
        let id = homes.pop_first().unwrap_or_else(|| self.least_loaded(shards));
        homes.into_iter().for_each(|other| self.merge(shards, other, id));
        queues.iter().for_each(|&queue| shards.relocate(queue, id));

        let slots = Vec::from_iter(shards.lock(id).transports().iter().map(Transport::slot));
        let slots = Vec::from_iter(slots.into_iter().step_by(self.config.ports.into()));
        let claims = &self.equipment.links.fabric.claims;
        match self.numbers.take(claims, if first { &slots[..1] } else { &slots }) {
            Ok(vacancy) => {
                *self.load(id) += 1;
                shards.set_home(Member::Qp(vacancy.index), id);
                shards.adopt(id);
                Ok((id, vacancy))
            }
            // Other shards may have numbers to spare.
            Err(_) if !self.is_single => {
                self.unite(shards);
                self.place(shards, queues, first)
            }
            Err(error) => Err(error),
        }
    }

    /// Frees the number of a queue pair that has gone, or was never made.
    pub fn vacate(&mut self, shards: &Shards, vacancy: Vacancy) {
        *self.load(shards.home(Member::Transport(vacancy.slot))) -= 1;
        self.numbers.give_back(vacancy);
    }

    /// Leaves the device with one shard from now on.
    pub fn unite(&mut self, shards: &Shards) {
        self.is_single = true;
        shards.ids().skip(1).for_each(|id| self.merge(shards, id, FIRST));
    }

    /// A shard with no queue pairs if there is one or one can be made, and else that with fewest.
    fn least_loaded(&mut self, shards: &Shards) -> ShardId {
        let loads = self.loads.into_iter().zip((0..).map(ShardId));
        let least = loads.clone().filter_map(|(load, id)| Some((load?, id))).min();
        let (load, least) = least.expect("the first shard has transports");
        let vacant = loads.into_iter().find(|(load, _)| load.is_none()).map(|(_, id)| id);
        // Half of the slots are kept for the first shards of other devices.
        let added = vacant.filter(|&id| {
            load != 0 && !self.is_single && self.equip(shards, id, SLOTS / 2).is_ok()
        });
        added.unwrap_or(least)
    }

    /// Gives a shard a transport for each port, in slots below `end`.
    fn equip(&mut self, shards: &Shards, id: ShardId, end: usize) -> Result<()> {
        let (ports, links) = (DevicePort::all(&self.config)?, &self.equipment.links);
        let ids = Vec::from_iter(ports.iter().map(|port| port.id));
        let full = || Error::exhausted(format!("a process may have {} ports open", SLOTS / 2));
        let attachments = links.fabric.attach(&ids, end).ok_or_else(full)?;
        let transports = ports.into_iter().zip(attachments).map(|(port, attachment)| {
            let others = port.others_on_network(&self.config);
            Transport::new(&self.equipment, port, others, attachment, self.numbers.places())
        });
        let transports = transports.collect::<Result<Vec<_>>>()?;
        for transport in &transports {
            shards.set_home(Member::Transport(transport.slot()), id);
            self.activities.push(transport.mode.activity.clone());
        }
        shards.lock(id).add_transports(transports);
        self.loads[usize::from(id.0)] = Some(0);
        links.poller().wake();
        Ok(())
    }

    fn merge(&mut self, shards: &Shards, from: ShardId, to: ShardId) {
        shards.merge(from, to);
        *self.load(to) += self.loads[usize::from(from.0)].take().unwrap_or(0);
    }

    fn load(&mut self, id: ShardId) -> &mut u32 {
        self.loads[usize::from(id.0)].as_mut().expect("the shard has transports")
    }
}
