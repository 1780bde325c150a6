//! Finding the transport that has a QP number, making the rings to it, and ending them.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;

use adverb_sys::fork::PrivateFd;
use adverb_sys::stack::with_stack;
use adverb_verbs::{AddressVector, Error, QpNumber, QpState, QpType, Result};

use super::message::Message;
use super::peer::{Peer, PeerId};
use super::peer_memory::PeerMemory;
use super::peers::Route;
use super::progress::Pace;
use super::realm::Realm;
use super::ring::{Consumer, Producer};
use super::transport::Setup;
use super::{Host, access, multicast, network, progress, retry};
use crate::fabric::{Address, Claim, NodeId};
use crate::links::{Enclosure, ProcessLink};
use crate::objects::numbers::block_of;
use crate::objects::qp::QpIndex;
use crate::objects::revocation::Accessor;
use crate::port::PortId;

/// The port on this host that `path` leads to, or why it leads to none.
#[inline]
pub fn destination(host: &Host<'_>, path: &AddressVector) -> Result<PortId, String> {
    let Setup { port, other_ports, fabric, .. } = host.setup;
    let present = fabric.board.ports_present(port.link);
    port.destination(path, present, other_ports, |gid| fabric.has_address(gid))
}

/// The peer that has a QP number on `port`, or `None` if no live process has the number.
#[inline(always)]
pub fn route(host: &mut Host<'_>, number: QpNumber, port: PortId) -> Result<Option<PeerId>> {
    match host.peers.recent_route(Route::new(number, port)) {
        None => find_route(host, number, port),
        recent => Ok(recent),
    }
}

/// The peer that a queue pair is connected to, if that is on this host and can be reached.
pub(super) fn connected_peer(host: &mut Host<'_>, index: QpIndex) -> Option<PeerId> {
    let endpoint = &host.qps[index];
    let is_local = endpoint.unreachable.is_none() && !endpoint.qp.is_remote;
    let (number, port) = (endpoint.qp.attributes.peer, endpoint.destination);
    is_local.then(|| route(host, number, port).ok())??
}

/// The peer at `address`, whose ring is made now if need be, or `None` if it has gone.
pub(super) fn peer_at(host: &mut Host<'_>, address: Address) -> Result<Option<PeerId>> {
    let Some(link) = host.setup.links.to(address.node)? else { return Ok(None) };
    let id = peer_on(host, &link, address.slot);
    id.map(Some).map_err(|error| Error::system("linking to the peer's process", error))
}

/// Takes a message from the transport in the slot `from` of another process.
pub fn hear(
    host: &mut Host<'_>,
    link: &Arc<ProcessLink>,
    from: u8,
    bytes: &[u8],
    files: Vec<PrivateFd>,
) {
    match (Message::decode(bytes), host.peers.find(link, from)) {
        (Some(Message::Ring { beacon }), _) => {
            if let Err(error) = take_ring(host, link, from, files, beacon) {
                log::warn!("a link from another process was refused: {error}");
                Message::Refused.send(link, host.setup.slot, from, Vec::new());
                host.peers.find(link, from).inspect(|&id| depart(host, id));
            }
        }
        (Some(Message::Refused), Some(id)) => depart(host, id),
        (Some(Message::Estranged), Some(id)) => {
            host.peers[id].estrange();
            host.peers[id].admission.accessor = None;
        }
        (Some(Message::Mapped(segment)), Some(id)) => host.peers[id].admission.note_mapped(segment),
        (Some(message), Some(id)) if host.peers[id].admission.realm.is_some() => {
            let peer = &mut host.peers[id];
            peer.memory.hear(link, message, files).inspect(|answer| peer.send(answer, Vec::new()));
        }
        _ => {}
    }
}

/// Ends direct access to and from the peers of any realm but `realm`.
pub fn confine(host: &mut Host<'_>, realm: Option<Realm>) {
    host.peers.iter_mut().filter(|peer| peer.admission.realm != realm).for_each(Peer::estrange);
}

/// Lets traffic into the rings that were waiting for `link` to carry their descriptors.
pub fn open_rings(host: &mut Host<'_>, link: &Arc<ProcessLink>) {
    if link.is_ready() {
        for id in host.peers.on(link) {
            host.peers.touch(id).outbound.set_open(true);
            progress::refill(host, id);
        }
    }
}

/// Takes all that is in the rings of `link`.
pub fn drain(host: &mut Host<'_>, link: &Arc<ProcessLink>) {
    host.peers.on(link).into_iter().for_each(|id| host.peers.unpark(id));
    progress::make(host, Pace::Thorough);
}

pub fn close_rings(host: &mut Host<'_>, link: &Arc<ProcessLink>) {
    host.peers.on(link).into_iter().for_each(|id| depart(host, id));
    multicast::forget_members(host);
    if let Some(roce) = network::roce(host) {
        roce.note_departure();
        host.mode.alarm(0);
    }
}

/// Adds the processes that its queue pairs need. The route to any other is forgotten, so that it
/// asks for the link again before it next uses a ring there.
pub fn list_nodes_in_use(host: &mut Host<'_>, nodes: &mut HashSet<NodeId>) {
    nodes.extend(network::roce(host).into_iter().flat_map(|roce| roce.neighbours()));
    let mut own = HashSet::new();
    for endpoint in host.qps.values().filter(|endpoint| endpoint.qp.state() != QpState::Reset) {
        if !matches!(endpoint.qp.parts.kind, QpType::Rc | QpType::Uc) {
            // It may send anywhere.
            return nodes.extend(host.peers.iter().map(|peer| peer.link.node));
        }
        let route = Route::new(endpoint.qp.attributes.peer, endpoint.destination);
        own.extend(host.peers.known_route(route).map(|id| host.peers[id].link.node));
    }
    // Requests and datagrams may still be on their way, though no route is known.
    let awaited = host
        .peers
        .iter()
        .filter(|peer| !peer.unacknowledged.is_empty() || !peer.replies.is_empty());
    own.extend(awaited.map(|peer| peer.link.node));
    host.peers.retain_routes(|_, peer| own.contains(&peer.link.node));
    multicast::forget_members(host);
    nodes.extend(own);
}

#[cold]
fn find_route(host: &mut Host<'_>, number: QpNumber, port: PortId) -> Result<Option<PeerId>> {
    let route = Route::new(number, port);
    let found = match host.peers.known_route(route) {
        None => look_up(host, number, port)?.map(|address| peer_at(host, address)).transpose()?,
        known => Some(known),
    };
    Ok(found.flatten().inspect(|&id| host.peers.set_route(route, id)))
}

/// Asks the fabric which transport has a QP number on `port`.
fn look_up(host: &Host<'_>, number: QpNumber, port: PortId) -> Result<Option<Address>> {
    let fabric = &host.setup.fabric;
    fabric.check_is_up(host.setup.port.id)?;
    fabric.check_is_up(port)?;
    fabric.directory.check_present()?;
    let Some(first) = fabric.claims.holder_of(Claim::Numbers(block_of(number)))? else {
        return Ok(None);
    };
    match fabric.board.seat(first.node).sibling(first.slot, port) {
        Some(slot) => Ok(Some(Address { slot, ..first })),
        None => {
            let port = fabric.board.describe(port);
            let reason = format!("the path leads to {port}, but QP {number} is on another device");
            Err(Error::new(libc::EHOSTUNREACH, reason))
        }
    }
}

fn peer_on(host: &mut Host<'_>, link: &Arc<ProcessLink>, slot: u8) -> io::Result<PeerId> {
    let id = match host.peers.find(link, slot) {
        Some(id) => id,
        // A post comes here for a new destination, and takes no larger stack of its own.
        None => with_stack(|| add_peer(host, link, slot))?,
    };
    host.peers[id].outbound.set_open(link.is_ready());
    Ok(id)
}

fn add_peer(host: &mut Host<'_>, link: &Arc<ProcessLink>, slot: u8) -> io::Result<PeerId> {
    let (id, file) = insert_peer(host, link, slot)?;
    let peer = &mut host.peers[id];
    let (mut files, mut beacon) = (vec![file], None);
    peer.admission.realm = Realm::shared_with(link);
    if peer.admission.realm.is_some() {
        files.push(host.setup.links.poller().eventfd.clone());
        beacon = host.setup.exports.as_ref().and_then(|exports| exports.beacon());
    }
    peer.send(&Message::Ring { beacon }, files);
    Ok(id)
}

/// Returns the file of its ring too.
fn insert_peer(
    host: &mut Host<'_>,
    link: &Arc<ProcessLink>,
    slot: u8,
) -> io::Result<(PeerId, Enclosure)> {
    let (outbound, file) = Producer::create()?;
    let memory = PeerMemory::new(&file, host.setup.data_path)?;
    link.subscribe(host.setup.slot);
    let peer = Peer::new(host.setup, link.clone(), slot, outbound, memory);
    Ok((host.peers.insert(peer), Arc::new(file)))
}

fn take_ring(
    host: &mut Host<'_>,
    link: &Arc<ProcessLink>,
    slot: u8,
    files: Vec<PrivateFd>,
    beacon: Option<usize>,
) -> io::Result<()> {
    let mut files = files.into_iter();
    let ring = files.next().ok_or_else(|| io::Error::from_raw_os_error(libc::EMFILE))?;
    let inbound = Consumer::map(&ring)?;
    let id = host.peers.find(link, slot).map_or_else(|| peer_on(host, link, slot), Ok)?;
    // The ring that it has may hold the payload of a frame that is being read.
    if host.peers[id].inbound.is_none() {
        let Setup { exports, fabric, .. } = host.setup;
        let is_trusted = host.peers[id].admission.realm.is_some();
        if let Some(eventfd) = files.next().filter(|_| is_trusted) {
            // One copy serves every transport.
            let _ = link.eventfd.set(eventfd);
        }
        let may_access = is_trusted && exports.is_some();
        let accessor = if may_access { Accessor::new(&ring, link, fabric)? } else { None };
        let peer = host.peers.touch(id);
        if let (Some(process), Some(beacon), Some(_)) = (link.pid, beacon, &accessor) {
            peer.memory.attach(process, beacon);
        }
        (peer.inbound, peer.admission.accessor) = (Some(inbound), accessor.map(Arc::new));
        host.peers.unpark(id);
        access::send_invitation(host, id);
    }
    Ok(())
}

fn depart(host: &mut Host<'_>, id: PeerId) {
    // What it consumed has succeeded, and what it sent has arrived.
    progress::exchange(host, id, Pace::Thorough);
    host.peers.unlist(id);
    host.peers[id].depart();
    multicast::forget_members(host);
    retry::restart_requesters(host, id);
}
