//! An end that uses the safe API.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use adverb::{Access, Buffer, CompletionQueue, Qp, Remote, SharedMemory};
use anyhow::{Context, Result};

use super::link::Link;
use super::waiting::Waiting;
use super::{Asking, End, Seat, WINDOW};
use crate::traffic::Work;

pub struct Safe<L: Link, W> {
    qp: Qp<L::Transport>,
    link: L,
    sent: CompletionQueue,
    received: CompletionQueue,
    /// What the peer reaches, and what this end's lists of requests carry or fetch.
    exposed: SharedMemory,
    local: SharedMemory,
    target: Remote,
    to_send: Vec<Buffer>,
    to_receive: Vec<Buffer>,
    waiting: W,
}

impl<L: Link, W: Waiting> End for Safe<L, W> {
    fn open(seat: &Seat) -> Result<Self> {
        let (size, window, device) = (seat.size, seat.window, seat.device()?);
        let (domain, sent, received) =
            (device.domain()?, device.completion_queue()?, device.completion_queue()?);
        let mut qp = domain.qp_builder().receive_on(&received).build(&sent)?;
        let buffers = || {
            (0..window).map(|_| domain.buffer_from(vec![1; size])).collect::<Result<Vec<_>, _>>()
        };
        qp.receive_all(buffers()?)?;
        let exposed = domain.shared_memory(size, L::ACCESS)?;
        let (link, target) = L::open(seat, &device, &mut qp, exposed.remote())?;
        Ok(Self {
            qp,
            link,
            sent,
            received,
            exposed,
            local: domain.shared_memory(size, Access::empty())?,
            target,
            to_send: buffers()?,
            to_receive: Vec::new(),
            waiting: W::new()?,
        })
    }

    fn word(&self) -> &AtomicU64 {
        self.exposed.atomic(0)
    }

    fn write_word(&mut self, value: u64) -> Result<()> {
        if L::WRITES_INLINE {
            return Ok(self.qp.post(self.link.write(&value.to_ne_bytes(), self.target))?);
        }
        self.local.atomic(0).store(value, Relaxed);
        self.ask(Work::WriteStream, 1)
    }

    fn write(&mut self) -> Result<()> {
        let buffer = self.to_send.pop().context("no buffer")?;
        Ok(self.qp.post(self.link.write(buffer, self.target))?)
    }

    fn send(&mut self) -> Result<()> {
        Ok(self.qp.post(self.link.send(self.to_send.pop().context("no buffer")?))?)
    }

    fn send_list(&mut self) -> Result<()> {
        let buffers = self.to_send.drain(self.to_send.len() - WINDOW..);
        Ok(self.qp.post_all(buffers.map(|buffer| self.link.send(buffer)))?)
    }

    fn finish(&mut self, count: usize) -> Result<()> {
        self.waiting.collect(&mut self.sent, count, &mut self.to_send)
    }

    fn take(&mut self, count: usize) -> Result<()> {
        self.waiting.collect(&mut self.received, count, &mut self.to_receive)
    }

    fn replenish(&mut self) -> Result<()> {
        Ok(self.qp.receive_all(self.to_receive.drain(..))?)
    }
}

impl<L: Link, W: Waiting> Asking for Safe<L, W> {
    fn ask(&mut self, work: Work, count: usize) -> Result<()> {
        let Self { qp, link, local, target, .. } = self;
        let parts = (0..count).map(|_| local.part(..));
        Ok(match work {
            Work::WriteStream => qp.post_all(parts.map(|part| link.write(part, *target))),
            Work::Tags => qp.post_all(parts.map(|part| link.send(part))),
            Work::AtomicLatency => qp.post(link.add_one(local.part(..), *target)?),
            _ => qp.post_all(parts.map(|part| link.read(part, *target))),
        }?)
    }

    fn expect(&mut self, count: usize) -> Result<()> {
        Ok(self.qp.receive_all((0..count).map(|_| self.exposed.part(..)))?)
    }
}
