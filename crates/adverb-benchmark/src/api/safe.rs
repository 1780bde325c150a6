//! An end that uses the safe API.

use std::sync::atomic::AtomicU64;

use adverb::{Access, Buffer, Completion, CompletionQueue, Qp, Rc, Remote, Request, SharedMemory};
use anyhow::{Context, Result, bail};
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;

use super::{Asking, End, MOST_POLLS, Seat, WINDOW};
use crate::process::PATIENCE;
use crate::traffic::Work;

const SILENT: &str = "the other process does not answer";

pub struct Safe<W> {
    qp: Qp<Rc>,
    sent: CompletionQueue,
    received: CompletionQueue,
    memory: SharedMemory,
    target: Remote,
    to_send: Vec<Buffer>,
    to_receive: Vec<Buffer>,
    waiting: W,
}

impl<W: Waiting> End for Safe<W> {
    fn open(seat: &Seat) -> Result<Self> {
        let (size, window, device) = (seat.size, seat.window, seat.device()?);
        let (domain, sent, received) =
            (device.domain()?, device.completion_queue()?, device.completion_queue()?);
        let mut qp = domain.qp_builder().receive_on(&received).build(&sent)?;
        let buffers = || {
            (0..window).map(|_| domain.buffer_from(vec![1; size])).collect::<Result<Vec<_>, _>>()
        };
        qp.receive_all(buffers()?)?;
        let memory = domain.shared_memory(size, Access::REMOTE)?;
        let target = seat.connect(&device, &mut qp, memory.remote())?;
        Ok(Self {
            qp,
            sent,
            received,
            memory,
            target,
            to_send: buffers()?,
            to_receive: Vec::new(),
            waiting: W::new()?,
        })
    }

    fn word(&self) -> &AtomicU64 {
        self.memory.atomic(0)
    }

    fn write_word(&mut self, value: u64) -> Result<()> {
        Ok(self.qp.post(Request::write(&value.to_ne_bytes(), self.target))?)
    }

    fn write(&mut self) -> Result<()> {
        Ok(self.qp.post(Request::write(self.to_send.pop().context("no buffer")?, self.target))?)
    }

    fn send(&mut self) -> Result<()> {
        Ok(self.qp.send(self.to_send.pop().context("no buffer")?)?)
    }

    fn send_list(&mut self) -> Result<()> {
        let first = self.to_send.len() - WINDOW;
        Ok(self.qp.post_all(self.to_send.drain(first..).map(Request::send))?)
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

impl<W: Waiting> Asking for Safe<W> {
    fn ask(&mut self, work: Work, count: usize) -> Result<()> {
        let request = |_| match work {
            Work::WriteStream => Request::write(self.memory.part(..), self.target),
            Work::AtomicLatency => Request::fetch_add(self.memory.part(..), self.target, 1),
            _ => Request::read(self.memory.part(..), self.target),
        };
        Ok(self.qp.post_all((0..count).map(request))?)
    }
}

/// A way to wait for a completion.
pub trait Waiting: Sized {
    fn new() -> Result<Self>;

    fn next(&self, cq: &mut CompletionQueue) -> Result<Completion>;

    fn collect(
        &self,
        cq: &mut CompletionQueue,
        count: usize,
        buffers: &mut Vec<Buffer>,
    ) -> Result<()> {
        for _ in 0..count {
            if let Some(buffer) = self.next(cq)?.into_buffer() {
                buffers.push(buffer);
            }
        }
        Ok(())
    }
}

pub struct Polling;
pub struct Blocking;

impl Waiting for Polling {
    fn new() -> Result<Self> {
        Ok(Self)
    }

    #[inline(always)]
    fn next(&self, cq: &mut CompletionQueue) -> Result<Completion> {
        for _ in 0..MOST_POLLS {
            if let Some(completion) = cq.poll()? {
                return Ok(completion);
            }
        }
        bail!(SILENT)
    }
}

impl Waiting for Blocking {
    fn new() -> Result<Self> {
        Ok(Self)
    }

    fn next(&self, cq: &mut CompletionQueue) -> Result<Completion> {
        cq.wait_timeout(PATIENCE)?.context(SILENT)
    }
}

impl Waiting for Runtime {
    fn new() -> Result<Self> {
        Ok(Builder::new_current_thread().enable_all().build()?)
    }

    fn next(&self, cq: &mut CompletionQueue) -> Result<Completion> {
        Ok(self.block_on(async { timeout(PATIENCE, cq.wait_async()).await }).context(SILENT)??)
    }
}
