//! What differs between the two reliable transports of the safe API.

use adverb::{Access, Device, Part, Qp, Rc, Receiving, Remote, Request, Route, Source, Srd};
use anyhow::{Result, bail};

use super::Seat;

/// The way to the peer.
pub trait Link: Sized {
    type Transport: Receiving;
    /// What peers can do to memory, and whether a write can be inline.
    const ACCESS: Access;
    const WRITES_INLINE: bool;

    /// Makes `qp` reach the peer, and swaps `own` memory for the peer's.
    fn open(
        seat: &Seat,
        device: &Device,
        qp: &mut Qp<Self::Transport>,
        own: Remote,
    ) -> Result<(Self, Remote)>;

    fn send<'a>(&'a self, source: impl Source<'a>) -> Request<'a, Self::Transport>;

    fn write<'a>(&'a self, source: impl Source<'a>, target: Remote)
    -> Request<'a, Self::Transport>;

    fn read<'a>(&'a self, sink: Part<'a>, origin: Remote) -> Request<'a, Self::Transport>;

    fn add_one<'a>(&'a self, sink: Part<'a>, word: Remote) -> Result<Request<'a, Self::Transport>>;
}

pub struct Connection;

impl Link for Connection {
    type Transport = Rc;
    const ACCESS: Access = Access::REMOTE;
    const WRITES_INLINE: bool = true;

    fn open(seat: &Seat, device: &Device, qp: &mut Qp<Rc>, own: Remote) -> Result<(Self, Remote)> {
        seat.connect(device, qp, own).map(|((), remote)| (Self, remote))
    }

    fn send<'a>(&'a self, source: impl Source<'a>) -> Request<'a, Rc> {
        Request::send(source)
    }

    fn write<'a>(&self, source: impl Source<'a>, target: Remote) -> Request<'a, Rc> {
        Request::write(source, target)
    }

    fn read<'a>(&self, sink: Part<'a>, origin: Remote) -> Request<'a, Rc> {
        Request::read(sink, origin)
    }

    fn add_one<'a>(&self, sink: Part<'a>, word: Remote) -> Result<Request<'a, Rc>> {
        Ok(Request::fetch_add(sink, word, 1))
    }
}

impl Link for Route {
    type Transport = Srd;
    const ACCESS: Access = Access::REMOTE_WRITE.union(Access::REMOTE_READ);
    const WRITES_INLINE: bool = false;

    fn open(seat: &Seat, _: &Device, qp: &mut Qp<Srd>, own: Remote) -> Result<(Self, Remote)> {
        seat.meet(qp.endpoint(), own, |peer| Ok(qp.route(peer)?))
    }

    fn send<'a>(&'a self, source: impl Source<'a>) -> Request<'a, Srd> {
        Request::datagram(source, self)
    }

    fn write<'a>(&'a self, source: impl Source<'a>, target: Remote) -> Request<'a, Srd> {
        Request::write_to(source, target, self)
    }

    fn read<'a>(&'a self, sink: Part<'a>, origin: Remote) -> Request<'a, Srd> {
        Request::read_from(sink, origin, self)
    }

    fn add_one<'a>(&self, _: Part<'a>, _: Remote) -> Result<Request<'a, Srd>> {
        bail!("SRD has no atomics")
    }
}
