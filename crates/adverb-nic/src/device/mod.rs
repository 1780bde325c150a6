//! A device: what all its shards share, and the verbs that create, modify and destroy objects.

mod contexts;
mod registry;
mod shards;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use adverb_sys::revocable::enable_restarts;
use adverb_verbs::{
    AddressVector, AhId, ChannelId, CqId, CqSpec, DeviceAttributes, Error, EventsDelivered, FlowId,
    FlowRule, Operations, PdId, QpAttributes, QpMask, QpNumber, QpSpec, QpState, QpType, RegionId,
    Result, RssSpec, Sge, SrqId, SrqNumber, SrqSpec, Subject, Window, WindowType, XrcdId, ensure,
};

use self::contexts::Contexts;
pub use self::contexts::Creator;
pub use self::registry::Channel;
use self::registry::{FIRST, Registry};
pub use self::shards::{Member, ShardId, Shards};
use crate::host::{
    Activity, DataPath, Equipment, Exports, Host, Pace, access, backlog, endpoint, neighbour,
    scalable, steering,
};
use crate::inspect::DeviceReport;
use crate::limits::{self, MAX_SGE, MAX_SRQ, MAX_SRQ_WR, check_tso_header, grant_capacities};
use crate::links::Links;
use crate::net::LaneClaim;
use crate::objects::Objects;
use crate::objects::address_handles::AddressHandles;
use crate::objects::cq::Cq;
use crate::objects::grant::SegmentId;
use crate::objects::keys::{KeyIndex, Keys, Retired, fast, windows};
use crate::objects::qp::{Parts, Qp, QpIndex};
use crate::objects::receive_queue::{self, ReceiveQueue, Shared};
use crate::objects::revocation::Revocation;
use crate::objects::steering::{RssId, Sink};
use crate::objects::table::Owner;
use crate::objects::xrc::{HolderId, Xrc};
use crate::port::{DevicePort, port_bits};
use crate::shard::{Locked, Shard};
use crate::{Config, Direct, Link};

pub struct Device {
    pub config: Config,
    pub links: Arc<Links>,
    pub shards: Shards,
    pub keys: Keys,
    pub xrc: Arc<Xrc>,
    pub contexts: Contexts,
    limits: DeviceAttributes,
    ahs: AddressHandles,
    registry: Mutex<Registry>,
}

impl Device {
    pub fn new(config: Config, links: Arc<Links>) -> Result<Self> {
        enable_restarts();
        let exports = match config.direct {
            Direct::Off => None,
            // It would not see a peer's writes, and take those bytes for uninitialised.
            Direct::Auto if adverb_sys::valgrind::is_running() => None,
            Direct::Auto => Exports::new().ok(),
            Direct::On => Some(Exports::new()?),
        };
        let keys = Keys::new(exports.as_ref().map(Exports::file), config.strict);
        let keys = keys.map_err(|error| Error::system("mapping the table of keys", error))?;
        if config.net.is_some() {
            keys.registry().obscure(!config.narrow_keys);
        }
        let has_lane = config.net.is_some() && config.link == Link::Roce;
        let (xrc, ahs) = (
            Arc::new(Xrc::new(links.fabric.clone())),
            AddressHandles::new(config.known_initiators),
        );
        let equipment = Equipment {
            links: links.clone(),
            xrc: xrc.clone(),
            lane: has_lane.then(|| LaneClaim::new(&links.fabric)).transpose()?,
            exports: exports.map(Arc::new),
            strict: config.strict,
            statistics: config.statistics,
            data_path: crate::variable(DataPath::VARIABLE)?,
        };
        let shards = Shards::new(|| Shard::new(Objects::new(keys.clone(), ahs.clone())));
        let registry = Registry::new(config.clone(), equipment, &shards)?.into();
        links.fabric.board.add_device(
            config.index,
            &config.name(),
            config.link,
            port_bits(&config),
        );
        let (limits, contexts) = (limits::device_attributes(&config), Contexts::default());
        Ok(Self { config, links, shards, keys, xrc, limits, ahs, registry, contexts })
    }

    // Its transports

    /// The first shard. Its transports have the network, and the first has every raw packet queue.
    pub fn first_shard(&self) -> Locked<'_> {
        self.shards.lock(FIRST)
    }

    pub fn with_transport<T>(&self, slot: u8, action: impl FnOnce(&mut Host<'_>) -> T) -> T {
        action(&mut self.shards.lock_home(Member::Transport(slot)).1.host(slot))
    }

    pub fn each_transport(&self, mut action: impl FnMut(&mut Host<'_>)) {
        let _no_merges = self.registry();
        self.shards.each().for_each(|mut shard| shard.each_host(&mut action));
    }

    pub fn activities(&self) -> Vec<Arc<Activity>> {
        self.registry().activities.clone()
    }

    // What it holds, for reports

    pub fn report(&self) -> DeviceReport {
        let pds = self.registry().pds.handles().map(|pd| pd.0).collect();
        let cqs = self.collect(|objects| {
            objects.cqs.handles().map(|cq| (cq.0, objects.cqs[cq].capacity())).collect()
        });
        let srqs = self.collect(|objects| {
            let queues =
                objects.receive_queues.handles().map(|id| (id, &objects.receive_queues[id]));
            queues
                .filter(|(_, queue)| queue.shared.is_some())
                .map(|(id, queue)| (id.0, queue.pd.0))
                .collect()
        });
        let regions = self.keys.registry().regions();
        DeviceReport {
            name: self.config.name(),
            contexts: self.contexts.count(),
            pds,
            cqs,
            regions,
            srqs,
        }
    }

    pub fn count_channels(&self) -> u32 {
        self.registry().channels.values().map(Channel::count).sum()
    }

    // Contexts

    pub fn open(&self) -> Result<Arc<Creator>> {
        // A port stays down after the programs for which it was taken down have gone.
        for port in DevicePort::all(&self.config)? {
            if let Err(error) = self.links.fabric.check_is_up(port.id) {
                log::warn!("{error}");
            }
        }
        self.contexts.open()
    }

    /// Destroys whatever a context still holds, each object before those that it depends on.
    pub fn close(&self, owner: Owner) -> Result<()> {
        let pds = steering::close(&mut self.first_shard().first_host(), owner)?;
        pds.into_iter().for_each(|pd| self.registry().pds.release(pd));
        let mut qps = Vec::new();
        self.each_transport(|host| qps.extend(endpoint::leave_groups(host, owner)));
        qps.into_iter().try_for_each(|index| self.destroy_qp(owner, index).map(drop))?;
        for srq in self.collect(|objects| objects.receive_queues.owned_by(owner)) {
            self.destroy_srq(owner, srq)?;
        }
        self.xrc.close(owner)?;
        for cq in self.collect(|objects| objects.cqs.owned_by(owner)) {
            self.destroy_cq(owner, cq)?;
        }
        let keys = self.keys.registry().remove_all(owner)?;
        keys.into_iter().for_each(|retired| self.retire_key(retired));
        self.ahs.owned_by(owner).into_iter().try_for_each(|ah| self.destroy_ah(owner, ah))?;
        let Registry { channels, pds, .. } = &mut *self.registry();
        channels
            .owned_by(owner)
            .into_iter()
            .try_for_each(|id| channels.remove(owner, id).map(drop))?;
        pds.owned_by(owner).into_iter().try_for_each(|pd| pds.remove(owner, pd))
    }

    // Protection domains, and what belongs to them but has no queue

    pub fn alloc_pd(&self, owner: Owner) -> Result<PdId> {
        self.registry().pds.insert(owner, ())
    }

    pub fn dealloc_pd(&self, owner: Owner, pd: PdId) -> Result<()> {
        self.registry().pds.remove(owner, pd)
    }

    /// Runs `create`, whose object keeps `pd` in use until [`release_pd`](Self::release_pd).
    pub fn in_pd<T>(
        &self,
        owner: Owner,
        pd: PdId,
        create: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let mut registry = self.registry();
        registry.pds.get(owner, pd)?;
        registry.pds.hold(pd);
        drop(registry);
        create().inspect_err(|_| self.release_pd(pd))
    }

    pub fn release_pd(&self, pd: PdId) {
        self.registry().pds.release(pd);
    }

    pub fn create_ah(&self, owner: Owner, pd: PdId, path: &AddressVector) -> Result<AhId> {
        self.in_pd(owner, pd, || {
            DevicePort::new(&self.config, path.port)?.check_path(path)?;
            neighbour::resolve(&self.first_shard().host_at_port(path.port), path)?;
            self.ahs.insert(owner, pd, *path)
        })
    }

    pub fn destroy_ah(&self, owner: Owner, ah: AhId) -> Result<()> {
        let pd = self.ahs.remove(owner, ah)?;
        if self.ahs.checks_initiators() {
            self.each_transport(|host| scalable::forget_initiators(host, pd));
        }
        self.release_pd(pd);
        Ok(())
    }

    pub fn prefetch(&self, owner: Owner, pd: PdId, sges: &[Sge], write: bool) -> Result<()> {
        self.registry().pds.get(owner, pd)?;
        // A key's row is read only under the lock of a shard.
        self.first_shard().objects.keys.prefetch(pd, sges, write)
    }

    pub fn alloc_window(&self, owner: Owner, pd: PdId, kind: WindowType) -> Result<Window> {
        let window =
            self.in_pd(owner, pd, || windows::alloc(&mut self.keys.registry(), owner, pd, kind))?;
        // A WQE revokes a key only in its own shard, and any QP of the PD may be using this one.
        if kind == WindowType::Type1 {
            self.registry().unite(&self.shards);
        }
        Ok(window)
    }

    pub fn alloc_fast_region(&self, owner: Owner, id: RegionId, max_pages: u32) -> Result<Window> {
        let mut registry = self.registry();
        let (window, pd) = fast::alloc(&mut self.keys.registry(), owner, id, max_pages)?;
        registry.pds.hold(pd);
        // As for a type 1 window.
        registry.unite(&self.shards);
        Ok(window)
    }

    /// Lets go of a key's memory, once no shard and no peer can be touching it.
    pub fn retire_key(&self, retired: Retired) {
        revoke_keys(self.shards.each(), &[retired.index], retired.segment);
        self.release_pd(retired.pd);
    }

    // Completion queues

    pub fn create_channel(&self, owner: Owner) -> Result<(ChannelId, Channel)> {
        let channel = Channel::new()?;
        Ok((self.registry().channels.insert(owner, channel.clone())?, channel))
    }

    pub fn destroy_channel(&self, owner: Owner, id: ChannelId) -> Result<()> {
        self.registry().channels.remove(owner, id).map(drop)
    }

    /// Returns its handle, its capacity and its channel.
    pub fn create_cq(
        &self,
        creator: &Creator,
        spec: &CqSpec,
    ) -> Result<(CqId, u32, Option<Channel>)> {
        let (vector, vectors) = (spec.vector, self.limits.completion_vectors);
        ensure!(vector < vectors, "comp_vector is {vector}, but must be below {vectors}");
        let (owner, mut registry) = (creator.owner, self.registry());
        let channel =
            spec.channel.map(|id| registry.channels.get(owner, id).cloned()).transpose()?;
        let queue = channel.as_ref().map(|channel| channel.queue.clone());
        let cq = Cq::new(spec, queue, creator.notifier(Subject::Cq(spec.token)))?;
        let (id, capacity) = (registry.cqs.take()?, cq.capacity());
        self.shards.set_home(Member::Cq(id), FIRST);
        self.first_shard().objects.cqs.put(id, owner, cq);
        spec.channel.inspect(|&channel| registry.channels.hold(channel));
        Ok((id, capacity, channel))
    }

    pub fn destroy_cq(&self, owner: Owner, id: CqId) -> Result<EventsDelivered> {
        let mut registry = self.registry();
        let cq = self.shards.lock_home(Member::Cq(id)).1.objects.cqs.take(owner, id)?;
        registry.cqs.give_back(id);
        cq.channel().inspect(|&channel| registry.channels.release(channel));
        Ok(cq.close())
    }

    fn check_cq(&self, owner: Owner, id: CqId) -> Result<()> {
        self.shards.lock_home(Member::Cq(id)).1.objects.cqs.get(owner, id).map(drop)
    }

    // Shared receive queues

    pub fn create_srq(
        &self,
        creator: &Creator,
        spec: &SrqSpec,
    ) -> Result<(SrqId, Option<SrqNumber>)> {
        let (owner, SrqSpec { pd, max_wr, max_sge, .. }) = (creator.owner, *spec);
        ensure!(
            (1..=MAX_SRQ_WR).contains(&max_wr),
            "max_wr is {max_wr}, but must be from 1 to {MAX_SRQ_WR}"
        );
        ensure!(max_sge <= MAX_SGE, "max_sge is {max_sge}, but the device allows {MAX_SGE}");
        let registry = &mut *self.registry();
        registry.pds.get(owner, pd)?;
        if registry.srqs == MAX_SRQ {
            return Err(Error::exhausted(format!("a process may have {MAX_SRQ} SRQs")));
        }
        let id = registry.receive_queues.vacancy()?;
        let exposed = spec.xrc.map(|(xrcd, cq)| self.expose_srq(registry, owner, id, pd, xrcd, cq));
        let (home, xrc) =
            exposed.transpose()?.map_or((FIRST, None), |(home, xrc)| (home, Some(xrc)));
        let shared = Shared { notifier: creator.notifier(Subject::Srq(spec.token)), xrc };
        let queue = ReceiveQueue::new(pd, max_wr, max_sge.max(1), Some(shared));
        self.shards.set_home(Member::ReceiveQueue(registry.receive_queues.take()?), home);
        self.shards.lock(home).objects.receive_queues.put(id, owner, queue);
        registry.pds.hold(pd);
        registry.srqs += 1;
        Ok((id, xrc.map(|xrc| xrc.number)))
    }

    pub fn destroy_srq(&self, owner: Owner, id: SrqId) -> Result<EventsDelivered> {
        let mut registry = self.registry();
        let mut shard = self.shards.lock_home(Member::ReceiveQueue(id)).1;
        if let Some(xrc) = shard.srq(owner, id)?.shared.as_ref().and_then(|shared| shared.xrc) {
            let (_, vacancy, _) = shard.remove_qp(owner, xrc.index)?;
            shard.objects.cqs[xrc.cq].purge_receives(id, None);
            registry.vacate(&self.shards, vacancy);
            self.xrc.release_domain(xrc.xrcd);
        }
        let queue = shard.objects.receive_queues.take(owner, id)?;
        shard.each_host(|host| backlog::release(host, id));
        registry.receive_queues.give_back(id);
        registry.pds.release(queue.pd);
        registry.srqs -= 1;
        Ok(queue.shared.expect("it is shared").notifier.close())
    }

    /// Gives an XRC SRQ its number, and returns the shard that it belongs in. In the table of queue
    /// pairs, that number's entry stands for each target that a request comes through.
    fn expose_srq(
        &self,
        registry: &mut Registry,
        owner: Owner,
        srq: SrqId,
        pd: PdId,
        xrcd: XrcdId,
        cq: CqId,
    ) -> Result<(ShardId, receive_queue::Xrc)> {
        let domain = self.xrc.hold_domain(owner, xrcd)?;
        let placed = self
            .check_cq(owner, cq)
            .and_then(|()| registry.place(&self.shards, &[Member::Cq(cq)], false));
        let (home, vacancy) = placed.inspect_err(|_| self.xrc.release_domain(xrcd))?;
        let (index, number, kind) = (vacancy.index, vacancy.number, QpType::XrcRecv);
        let parts = Parts {
            owner,
            index,
            number,
            kind,
            operations: kind.operations(),
            pd,
            send_cq: cq,
            recv_cq: cq,
            receive_queue: srq,
            shares_receives: true,
            capacities: Default::default(),
            signal_all: false,
            block_own_multicast: false,
            strip_vlan: false,
            drop_long_datagrams: false,
            takes_ucx_flush: false,
            max_tso_header: 0,
            dc_key: Default::default(),
        };
        self.shards
            .lock(home)
            .insert_qp(Qp { established: true, ..Qp::new(parts, None)? }, vacancy);
        Ok((home, receive_queue::Xrc { number: SrqNumber(number.0), index, xrcd, domain, cq }))
    }

    // Queue pairs

    /// Any but an XRC target.
    pub fn create_qp(&self, creator: &Creator, spec: &QpSpec) -> Result<Parts> {
        let registry = &mut *self.registry();
        let mut parts = self.describe_qp(registry, creator.owner, spec)?;
        let Parts { owner, kind, pd, send_cq, recv_cq, shares_receives, capacities, .. } = parts;
        let queues =
            [Member::Cq(send_cq), Member::Cq(recv_cq), Member::ReceiveQueue(parts.receive_queue)];
        let is_steered = matches!(kind, QpType::Raw | QpType::Wq);
        let (home, vacancy) = registry.place(
            &self.shards,
            &queues[..2 + usize::from(shares_receives)],
            is_steered,
        )?;
        (parts.index, parts.number) = (vacancy.index, vacancy.number);
        let subject = if kind == QpType::Wq { Subject::Wq } else { Subject::Qp }(spec.token);
        let qp = Qp::new(parts, Some(creator.notifier(subject)));
        let qp = qp.inspect_err(|_| registry.vacate(&self.shards, vacancy))?;
        let mut shard = self.shards.lock(home);
        if !shares_receives {
            let queue =
                ReceiveQueue::new(pd, capacities.max_recv_wr, capacities.max_recv_sge, None);
            shard.objects.receive_queues.put(registry.receive_queues.take()?, owner, queue);
        }
        shard.objects.receive_queues.hold(parts.receive_queue);
        shard.insert_qp(qp, vacancy);
        registry.pds.hold(pd);
        Ok(parts)
    }

    /// Checks a specification, and returns the parts that it asks for, but for a number.
    fn describe_qp(&self, registry: &Registry, owner: Owner, spec: &QpSpec) -> Result<Parts> {
        let QpSpec { kind, signal_all, block_own_multicast, max_tso_header, .. } = *spec;
        self.contexts.check_sound(owner)?;
        let operations = limits::operations(self.config.link, kind) | Operations::INTERNAL;
        let lacking = spec.required - operations;
        if !lacking.is_empty() {
            return Err(Error::unsupported(&format!("{lacking} on {kind}")));
        }
        let missing = |what| Error::invalid(format!("a QP of type {kind} needs {what}"));
        let pd = spec.pd.ok_or_else(|| missing("a PD"))?;
        let send_cq = spec.send_cq.ok_or_else(|| missing("a send CQ"))?;
        let only_sends = matches!(kind, QpType::XrcSend | QpType::Dci);
        let (recv_cq, srq) = match only_sends {
            true => (send_cq, None),
            false => (spec.recv_cq.ok_or_else(|| missing("a receive CQ"))?, spec.srq),
        };
        if kind == QpType::Dct && srq.is_none() {
            return Err(missing("an SRQ"));
        }
        registry.pds.get(owner, pd)?;
        self.check_cq(owner, send_cq)?;
        self.check_cq(owner, recv_cq)?;
        if let Some(srq) = srq {
            let mut shard = self.shards.lock_home(Member::ReceiveQueue(srq)).1;
            let is_xrc = shard.srq(owner, srq)?.shared.as_ref().is_some_and(|it| it.xrc.is_some());
            ensure!(!is_xrc, "an XRC SRQ serves XRC targets, not a QP of type {kind}");
        }
        // A DCT has no queues, whatever it asks for.
        let asked = if kind == QpType::Dct { Default::default() } else { spec.capacities };
        let capacities = grant_capacities(&asked, srq.is_none() && !only_sends)?;
        check_tso_header(kind, max_tso_header)?;
        if spec.strip_vlan && !matches!(kind, QpType::Raw | QpType::Wq) {
            return Err(Error::unsupported(&format!("VLAN stripping on {kind}")));
        }
        Ok(Parts {
            owner,
            index: QpIndex::default(),
            number: QpNumber::default(),
            kind,
            operations,
            pd,
            send_cq,
            recv_cq,
            receive_queue: srq.map_or_else(|| registry.receive_queues.vacancy(), Ok)?,
            shares_receives: srq.is_some(),
            capacities,
            signal_all,
            block_own_multicast,
            strip_vlan: spec.strip_vlan,
            drop_long_datagrams: spec.drop_long_datagrams,
            takes_ucx_flush: self.config.takes_ucx_flush,
            max_tso_header,
            dc_key: spec.dc_key,
        })
    }

    /// The shard of a queue pair, with all that has been sent to that dealt with.
    pub fn catch_up(&self, index: QpIndex) -> Locked<'_> {
        let mut shard = self.shards.lock_home(Member::Qp(index)).1;
        shard.progress(Pace::Thorough);
        shard
    }

    /// The owner, the index and the state of the queue pair with this number.
    pub fn find_qp(&self, number: QpNumber) -> Option<(Owner, QpIndex, QpState)> {
        let _no_merges = self.registry();
        let describe = |qp: &Qp| (qp.parts.owner, qp.parts.index, qp.state());
        self.shards.each().find_map(|shard| shard.find_qp(number).map(describe))
    }

    pub fn modify_qp(
        &self,
        owner: Owner,
        index: QpIndex,
        new: &QpAttributes,
        mask: QpMask,
    ) -> Result<()> {
        let mut shard = self.catch_up(index);
        let qp = &shard.host_of(owner, index)?.qps[index].qp;
        let (Parts { kind, send_cq, .. }, old) = (qp.parts, qp.attributes);
        // On iWARP, SQD stands for closing the connection.
        let closes = self.config.link == Link::Iwarp && new.state == QpState::Sqd;
        let new = &QpAttributes { state: if closes { QpState::Error } else { new.state }, ..*new };
        match self.check_modification(&mut shard, kind, &old, new, mask)? {
            QpState::Reset => endpoint::reset(&mut shard.host_of(owner, index)?, index),
            QpState::Error => endpoint::enter_error(&mut shard.host_of(owner, index)?, index),
            _ => {
                self.contexts.check_sound(owner)?;
                if mask.contains(QpMask::PORT) {
                    shard.move_qp(owner, index, new.port)?;
                }
                endpoint::update(&mut shard.host_of(owner, index)?, index, new, mask)?;
            }
        }
        shard.await_revocation(send_cq);
        Ok(())
    }

    pub fn destroy_qp(&self, owner: Owner, index: QpIndex) -> Result<EventsDelivered> {
        let mut shard = self.catch_up(index);
        let (parts, vacancy, delivered) = shard.remove_qp(owner, index)?;
        shard.objects.receive_queues.release(parts.receive_queue);
        if !parts.shares_receives {
            shard.objects.receive_queues.take(owner, parts.receive_queue)?;
        }
        drop(shard.await_revocation(parts.send_cq));
        let mut registry = self.registry();
        if !parts.shares_receives {
            registry.receive_queues.give_back(parts.receive_queue);
        }
        registry.vacate(&self.shards, vacancy);
        registry.pds.release(parts.pd);
        Ok(delivered)
    }

    pub fn modify_target(
        &self,
        owner: Owner,
        holder: HolderId,
        new: &QpAttributes,
        mask: QpMask,
    ) -> Result<()> {
        let record = self.xrc.target(owner, holder)?;
        let mut attributes = record.attributes();
        let kind = QpType::XrcRecv;
        let to = self.check_modification(&mut self.first_shard(), kind, &attributes, new, mask)?;
        match to {
            QpState::Reset => attributes = QpAttributes::default(),
            _ => attributes.update(new, mask),
        }
        if mask.contains(QpMask::RQ_PSN) {
            record.set_psn(attributes.recv_psn);
        }
        record.set_attributes(&attributes);
        Ok(())
    }

    /// Returns the state that it leads to.
    fn check_modification(
        &self,
        shard: &mut Shard,
        kind: QpType,
        old: &QpAttributes,
        new: &QpAttributes,
        mask: QpMask,
    ) -> Result<QpState> {
        let to = new.check(mask, kind, old.state, &self.limits)?;
        if mask.contains(QpMask::ALT_PATH) {
            return Err(Error::unsupported("alternate paths"));
        }
        if mask.contains(QpMask::RATE_LIMIT) && new.rate_limit != 0 {
            return Err(Error::unsupported("rate limits"));
        }
        if mask.contains(QpMask::PORT) && new.port != old.port {
            if !matches!(old.state, QpState::Reset | QpState::Init) {
                return Err(Error::unsupported("moving a connection to another port"));
            }
            if matches!(kind, QpType::Raw | QpType::XrcRecv) && new.port != 1 {
                return Err(Error::unsupported(&format!("{kind} on a port other than 1")));
            }
        }
        if mask.contains(QpMask::AV) {
            let port = DevicePort::new(&self.config, new.path.port)?;
            port.check_path(&new.path)?;
            // On DC the path says only how packets leave.
            if !kind.is_dynamic() {
                neighbour::resolve(&shard.host_at_port(new.path.port), &new.path)?;
            }
            let remote = port.interface.filter(|interface| interface.flow(&new.path).is_some());
            if let Some(interface) = remote.filter(|_| port.link == Link::Roce)
                && mask.contains(QpMask::PATH_MTU)
            {
                interface.check_mtu(new.path_mtu)?;
            }
        }
        Ok(to)
    }

    // Flow steering

    pub fn create_rss_qp(&self, owner: Owner, spec: &RssSpec) -> Result<RssId> {
        self.in_pd(owner, spec.pd, || self.first_shard().objects.steering.add_rss_qp(owner, spec))
    }

    pub fn destroy_rss_qp(&self, owner: Owner, id: RssId) -> Result<()> {
        let pd = self.first_shard().objects.steering.remove_rss_qp(owner, id)?;
        self.release_pd(pd);
        Ok(())
    }

    pub fn create_flow(&self, owner: Owner, sink: Sink, rule: &FlowRule) -> Result<FlowId> {
        if self.config.link != Link::Roce {
            return Err(Error::unsupported("flow rules without --link roce"));
        }
        if let Sink::Raw(index) = sink {
            let kind = self.catch_up(index).host_of(owner, index)?.qps[index].qp.parts.kind;
            ensure!(kind == QpType::Raw, "a flow rule needs a RAW_PACKET QP, and this is {kind}");
        }
        if DevicePort::new(&self.config, rule.port)?.id.number() != 1 {
            return Err(Error::unsupported("flow rules on a port other than 1"));
        }
        rule.check()?;
        steering::create_flow(&mut self.first_shard().first_host(), owner, sink, rule)
    }

    /// Whatever `list` finds in each shard.
    fn collect<T>(&self, list: impl Fn(&Objects) -> Vec<T>) -> Vec<T> {
        let _no_merges = self.registry();
        self.shards.each().flat_map(|shard| list(&shard.objects)).collect()
    }

    fn registry(&self) -> MutexGuard<'_, Registry> {
        self.registry.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl adverb_pin::Owner for Device {
    /// Returns once all access to the region goes through `pin`, a peer's included.
    fn divert(&self, index: u32, pin: adverb_pin::PinId) {
        let changed = self.keys.registry().divert(KeyIndex(index), pin);
        revoke_keys(self.shards.each_unless_stuck(), &changed, None);
    }
}

/// Returns once no shard and no peer can be using what the rows of `keys` said before. Peers are
/// also told to unmap `segment`.
fn revoke_keys<'a>(
    shards: impl Iterator<Item = Locked<'a>>,
    keys: &[KeyIndex],
    segment: Option<SegmentId>,
) {
    let mut revocation = Revocation::default();
    for mut shard in shards {
        shard.each_host(|host| {
            keys.iter().for_each(|&key| access::revoke_key(host, key, &mut revocation));
            segment.inspect(|&segment| access::withdraw_segment(host, segment));
        });
    }
    revocation.wait();
}
