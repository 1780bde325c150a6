//! A shard: queues that work together, and the transports that serve them, under one lock.

use std::mem::take;
use std::ops::{Deref, DerefMut};

use adverb_sys::lock::Guard;
use adverb_verbs::{Completion, CqId, EventsDelivered, QpNumber, Result, SrqId, ensure};

use crate::host::{Endpoint, Host, Pace, Transport, access, endpoint, multicast, progress};
use crate::objects::Objects;
use crate::objects::cq::Slots;
use crate::objects::numbers::Vacancy;
use crate::objects::qp::{Parts, Qp, QpIndex};
use crate::objects::receive_queue::ReceiveQueue;
use crate::objects::table::{Owner, foreign};

pub struct Shard {
    pub objects: Objects,
    /// One for each port of the device, in order; and as many again for each shard that it has
    /// absorbed. A queue pair is in the table of the transport that serves its port.
    transports: Vec<Transport>,
}

/// A shard, locked.
pub struct Locked<'a>(Guard<'a, Shard>);

impl Shard {
    pub fn new(objects: Objects) -> Self {
        Self { objects, transports: Vec::new() }
    }

    pub fn add_transports(&mut self, transports: Vec<Transport>) {
        self.transports.extend(transports);
    }

    pub fn transports(&self) -> &[Transport] {
        &self.transports
    }

    /// Takes all that `other` has.
    pub fn absorb(&mut self, other: &mut Self) {
        self.objects.absorb(&mut other.objects);
        self.transports.append(&mut other.transports);
    }

    /// The transport in `slot`, which it must have.
    pub fn host(&mut self, slot: u8) -> Host<'_> {
        let transport = self.transports.iter_mut().find(|transport| transport.slot() == slot);
        transport.expect("a transport is where its home says").host(&mut self.objects)
    }

    /// The transport of the first port, which it must have.
    pub fn first_host(&mut self) -> Host<'_> {
        self.transports[0].host(&mut self.objects)
    }

    /// The first transport of the port with this number, which it must have.
    pub fn host_at_port(&mut self, number: u8) -> Host<'_> {
        self.transports[usize::from(number - 1)].host(&mut self.objects)
    }

    /// The transport that has a queue pair of `owner`.
    #[inline(always)]
    pub fn host_of(&mut self, owner: Owner, index: QpIndex) -> Result<Host<'_>> {
        let found = find(&mut self.transports, |transport| transport.qps.has(owner, index));
        Ok(found.ok_or_else(|| foreign("QP"))?.host(&mut self.objects))
    }

    #[inline(always)]
    pub fn each_host(&mut self, mut action: impl FnMut(&mut Host<'_>)) {
        let Some((first, rest)) = self.transports.split_first_mut() else { return };
        action(&mut first.host(&mut self.objects));
        if !rest.is_empty() {
            each_host(rest, &mut self.objects, &mut action);
        }
    }

    #[inline(always)]
    pub fn progress(&mut self, pace: Pace) {
        self.each_host(
            #[inline(always)]
            |host| progress::make(host, pace),
        );
    }

    /// How many rings a poll looks at on the first port.
    #[inline]
    pub fn active_rings(&self) -> usize {
        self.transports.first().map_or(0, |transport| transport.peers.active())
    }

    /// Begins a poll for `limit` completions. Returns whether they may be taken at once, and not only
    /// after [`Locked::await_revocation`].
    ///
    /// The rings are left alone while there are completions enough: a program that is behind then
    /// slows its senders, and does not run out of receives.
    #[inline(always)]
    pub fn gather_completions(&mut self, owner: Owner, id: CqId, limit: usize) -> Result<bool> {
        if self.objects.cqs.get(owner, id)?.len() < limit {
            self.progress(Pace::Polling);
        } else {
            self.each_host(|host| host.mode.count_poll());
        }
        Ok(self.objects.changed_keys.is_empty() & self.objects.revocation.is_empty())
    }

    /// Ends a poll.
    #[inline(always)]
    pub fn take_completions(
        &mut self,
        id: CqId,
        limit: usize,
        sink: &mut dyn FnMut(&Completion),
    ) -> Result<usize> {
        let (cq, mut count) = (&mut self.objects.cqs[id], 0);
        while count < limit
            && let Some(entry) = cq.pop()
        {
            sink(&entry.completion);
            match entry.frees {
                Slots::Send(index, position) => {
                    let found = find(&mut self.transports, |it| it.qps.find(index).is_some());
                    found.expect("a QP takes its completions with it").qps[index]
                        .qp
                        .sq
                        .retire(position);
                }
                Slots::Receive(queue) => self.objects.receive_queues[queue].free_slot(),
            }
            count += 1;
        }
        if count == 0 {
            cq.check_intact()?;
        }
        Ok(count)
    }

    /// The queue pair with this number.
    pub fn find_qp(&self, number: QpNumber) -> Option<&Qp> {
        self.transports.iter().find_map(|it| Some(&it.qps[it.qps.index_of(number)?].qp))
    }

    /// Adds a queue pair that was made for `vacancy`. Its CQs and its receive queue are here.
    pub fn insert_qp(&mut self, mut qp: Qp, vacancy: Vacancy) {
        let Parts { owner, index, send_cq, recv_cq, .. } = qp.parts;
        qp.statistics.0 = self.host(vacancy.slot).setup.statistics.clone();
        self.host(vacancy.slot).qps.put(index, owner, Endpoint::new(qp, vacancy));
        self.objects.cqs.hold(send_cq);
        self.objects.cqs.hold(recv_cq);
    }

    /// Removes a queue pair with its completions and events. Returns what it was made of.
    pub fn remove_qp(
        &mut self,
        owner: Owner,
        index: QpIndex,
    ) -> Result<(Parts, Vacancy, EventsDelivered)> {
        let (Qp { parts, notifier, .. }, vacancy) =
            endpoint::remove(&mut self.host_of(owner, index)?, index)?;
        self.objects.cqs.release(parts.send_cq);
        self.objects.cqs.release(parts.recv_cq);
        Ok((parts, vacancy, notifier.map(|notifier| notifier.close()).unwrap_or_default()))
    }

    /// Hands a queue pair that has no traffic to the transport of another port.
    pub fn move_qp(&mut self, owner: Owner, index: QpIndex, port: u8) -> Result<()> {
        let mut from = self.host_of(owner, index)?;
        let slot = from.qps[index].vacancy.slot + (port - 1);
        if from.setup.slot == slot {
            return Ok(());
        }
        let groups = Vec::from_iter(from.multicast.groups_of(index));
        groups.iter().try_for_each(|&group| multicast::detach(&mut from, index, group))?;
        let mut endpoint = from.qps.take(owner, index)?;
        let mut to = self.host(slot);
        endpoint.qp.statistics.0 = to.setup.statistics.clone();
        to.qps.put(index, owner, endpoint);
        groups.into_iter().try_for_each(|group| multicast::add_member(&mut to, index, group))
    }

    #[inline]
    pub fn srq(&mut self, owner: Owner, id: SrqId) -> Result<&mut ReceiveQueue> {
        let queue = self.objects.receive_queues.get_mut(owner, id)?;
        ensure!(queue.shared.is_some(), "the SRQ is destroyed");
        Ok(queue)
    }

    /// What must follow any work, before the lock is released.
    #[inline(always)]
    fn settle(&mut self) {
        let has_effects = self.objects.overrun || !self.objects.changed_keys.is_empty();
        if has_effects || !matches!(&self.transports[..], [only] if !only.peers.have_news()) {
            self.tell_peers(has_effects);
        }
    }

    #[inline(never)]
    fn tell_peers(&mut self, has_effects: bool) {
        if has_effects {
            self.spread_effects();
        }
        self.transports.iter_mut().for_each(|transport| transport.peers.ring_doorbells());
    }

    /// Applies to every transport what the work of one has done.
    #[cold]
    fn spread_effects(&mut self) {
        if !self.objects.changed_keys.is_empty() {
            let mut revocation = take(&mut self.objects.revocation);
            for key in take(&mut self.objects.changed_keys) {
                self.each_host(|host| access::revoke_key(host, key, &mut revocation));
            }
            revocation.keep(take(&mut self.objects.keys.registry().replaced));
            self.objects.revocation = revocation;
        }
        // Flushing one queue pair may overrun another queue.
        while take(&mut self.objects.overrun) {
            self.each_host(endpoint::fail_overrun);
        }
    }
}

/// The first transport that `suits`. Few shards have a second, so the data paths inline no loop.
#[inline(always)]
fn find(
    transports: &mut [Transport],
    suits: impl Fn(&Transport) -> bool,
) -> Option<&mut Transport> {
    let (first, rest) = transports.split_first_mut()?;
    if suits(first) { Some(first) } else { search(rest, &suits) }
}

#[cold]
fn search<'a>(
    transports: &'a mut [Transport],
    suits: &dyn Fn(&Transport) -> bool,
) -> Option<&'a mut Transport> {
    transports.iter_mut().find(|transport| suits(transport))
}

#[cold]
fn each_host(
    transports: &mut [Transport],
    objects: &mut Objects,
    action: &mut dyn FnMut(&mut Host<'_>),
) {
    transports.iter_mut().for_each(|transport| action(&mut transport.host(objects)));
}

impl<'a> Locked<'a> {
    #[inline]
    pub fn new(guard: Guard<'a, Shard>) -> Self {
        Self(guard)
    }

    /// Returns the shard if no peer can still be touching memory that a completion of `cq` gives
    /// back. Otherwise it unlocks the shard, and waits for those peers.
    #[cold]
    pub fn await_revocation(mut self, cq: CqId) -> Option<Self> {
        self.spread_effects();
        let revocation = self.objects.revocation.before_completions(cq);
        if revocation.is_empty() {
            return Some(self);
        }
        drop(self);
        revocation.wait();
        None
    }
}

impl Deref for Locked<'_> {
    type Target = Shard;

    #[inline]
    fn deref(&self) -> &Shard {
        &self.0
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Shard {
        &mut self.0
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.settle();
    }
}
