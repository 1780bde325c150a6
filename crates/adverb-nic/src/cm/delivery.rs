//! Which channel each identifier's events go to, and how many the program has taken.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use adverb_verbs::cm::{Event, EventKind, Id, MembershipId};
use adverb_verbs::provider::EventSource;
use adverb_verbs::{Error, Result, Token};

use super::manager::{Notice, unknown};
use crate::events::EventQueue;

pub type Queue = EventQueue<Letter>;

/// An event on its way to the program.
#[derive(Clone)]
pub struct Letter {
    to: Id,
    membership: Option<MembershipId>,
    event: Event,
}

#[derive(Default)]
pub struct Delivery {
    /// A request's identifier has no home until the program has taken the request.
    homes: HashMap<Id, Home>,
    memberships: HashMap<MembershipId, Membership>,
    last_membership: u32,
}

struct Home {
    queue: Arc<Queue>,
    /// A request's identifier has none, and so no events, until it is accepted.
    token: Option<Token>,
    waiting: u32,
    handed_out: u32,
}

struct Membership {
    id: Id,
    handed_out: u32,
}

impl Delivery {
    pub fn add(&mut self, id: Id, queue: &Arc<Queue>, token: Option<Token>) {
        self.homes.insert(id, Home { queue: queue.clone(), token, waiting: 0, handed_out: 0 });
    }

    /// Checks that the identifier belongs to the channel with this descriptor.
    pub fn check(&self, id: Id, channel: BorrowedFd<'_>) -> Result<()> {
        let home = self.homes.get(&id).filter(|home| home.is_on(channel));
        home.map(drop).ok_or_else(|| unknown(id))
    }

    pub fn residents(&self, channel: BorrowedFd<'_>) -> Vec<Id> {
        self.homes.iter().filter(|(_, home)| home.is_on(channel)).map(|(&id, _)| id).collect()
    }

    pub fn set_token(&mut self, id: Id, token: Token) -> Result<()> {
        self.home(id).map(|home| home.token = Some(token))
    }

    pub fn post(&mut self, Notice { to, event }: Notice) {
        if let Some(home @ &mut Home { token: Some(token), .. }) = self.homes.get_mut(&to) {
            home.push(Letter { to, membership: None, event: Event { token, ..event } });
        }
    }

    /// Hands the program the next event of a channel.
    pub fn take(&mut self, queue: &Arc<Queue>) -> Result<Option<Event>> {
        let Some(Letter { to, membership, event }) = queue.try_next()? else { return Ok(None) };
        let home = self.home(to)?;
        home.waiting -= 1;
        home.handed_out = home.handed_out.wrapping_add(1);
        if let Some(membership) = membership.and_then(|key| self.memberships.get_mut(&key)) {
            membership.handed_out += 1;
        }
        if event.kind == EventKind::Request {
            self.add(event.id, queue, None);
        }
        Ok(Some(event))
    }

    /// Moves an identifier and its waiting events, and returns how many were handed out.
    pub fn relocate(&mut self, id: Id, queue: &Arc<Queue>) -> Result<u32> {
        let home = self.home(id)?;
        let letters = home.recall(|letter| letter.to == id);
        home.queue = queue.clone();
        letters.into_iter().for_each(|letter| home.push(letter));
        Ok(home.handed_out)
    }

    /// Forgets an identifier. Returns how many of its events were handed out, and the requests to
    /// it that the program never saw.
    pub fn remove(&mut self, id: Id) -> Result<(u32, Vec<Id>)> {
        let mut home = self.homes.remove(&id).ok_or_else(|| unknown(id))?;
        self.memberships.retain(|_, membership| membership.id != id);
        let events = home.recall(|letter| letter.to == id).into_iter().map(|letter| letter.event);
        let requests = events.filter(|event| event.kind == EventKind::Request);
        Ok((home.handed_out, requests.map(|event| event.id).collect()))
    }

    /// Records a membership, and posts the event that announces it.
    pub fn join(&mut self, event: Event) -> Result<MembershipId> {
        self.last_membership = self.last_membership.wrapping_add(1);
        let (id, key) = (event.id, MembershipId(self.last_membership));
        self.home(id)?.push(Letter { to: id, membership: Some(key), event });
        self.memberships.insert(key, Membership { id, handed_out: 0 });
        Ok(key)
    }

    /// Forgets a membership, and returns how many of its events were handed out.
    pub fn leave(&mut self, key: MembershipId) -> Result<u32> {
        let absent = || Error::invalid(format!("there is no multicast membership {}", key.0));
        let Membership { id, handed_out } = self.memberships.remove(&key).ok_or_else(absent)?;
        self.home(id)?.recall(|letter| letter.membership == Some(key));
        Ok(handed_out)
    }

    fn home(&mut self, id: Id) -> Result<&mut Home> {
        self.homes.get_mut(&id).ok_or_else(|| unknown(id))
    }
}

impl Home {
    fn is_on(&self, channel: BorrowedFd<'_>) -> bool {
        self.queue.as_fd().as_raw_fd() == channel.as_raw_fd()
    }

    fn push(&mut self, letter: Letter) {
        self.waiting += 1;
        self.queue.push(letter);
    }

    /// Takes back those of its waiting letters that are `wanted`.
    fn recall(&mut self, wanted: impl Fn(&Letter) -> bool) -> Vec<Letter> {
        let mut letters = Vec::new();
        // Most have none, and are spared a search through the events of all the others.
        if self.waiting > 0 {
            self.queue.retain(|letter| {
                letters.extend(wanted(letter).then(|| letter.clone()));
                !wanted(letter)
            });
            self.waiting -= letters.len() as u32;
        }
        letters
    }
}
