//! An end that uses the safe API.

use std::sync::atomic::AtomicU64;

use adverb::{Access, Buffer, Completion, CompletionQueue, Qp, Rc, Remote, Request, SharedMemory};
use anyhow::{Context, Result, bail};
use tokio::runtime::{Builder, Runtime};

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

/// A way to wait for completions.
pub trait Waiting: Sized {
    fn new() -> Result<Self>;

    /// Takes `count` of them, and keeps their buffers.
    fn collect(&self, cq: &mut CompletionQueue, count: usize, to: &mut Vec<Buffer>) -> Result<()>;
}

pub struct Polling;
pub struct Blocking;

impl Waiting for Polling {
    fn new() -> Result<Self> {
        Ok(Self)
    }

    fn collect(&self, cq: &mut CompletionQueue, count: usize, to: &mut Vec<Buffer>) -> Result<()> {
        let mut left = count;
        for _ in 0..MOST_POLLS {
            if left == 0 {
                return Ok(());
            }
            if let Some(completion) = cq.poll()? {
                keep(completion, to);
                left -= 1;
            }
        }
        bail!(SILENT)
    }
}

impl Waiting for Blocking {
    fn new() -> Result<Self> {
        Ok(Self)
    }

    fn collect(&self, cq: &mut CompletionQueue, count: usize, to: &mut Vec<Buffer>) -> Result<()> {
        for _ in 0..count {
            keep(cq.wait_timeout(PATIENCE)?.context(SILENT)?, to);
        }
        Ok(())
    }
}

impl Waiting for Runtime {
    fn new() -> Result<Self> {
        Ok(Builder::new_current_thread().enable_all().build()?)
    }

    /// The figures include entering the runtime for each call, which a task does only once.
    fn collect(&self, cq: &mut CompletionQueue, count: usize, to: &mut Vec<Buffer>) -> Result<()> {
        self.block_on(async {
            for _ in 0..count {
                keep(cq.wait_async().await?, to);
            }
            Ok(())
        })
    }
}

#[inline(always)]
fn keep(completion: Completion, buffers: &mut Vec<Buffer>) {
    if let Some(buffer) = completion.into_buffer() {
        buffers.push(buffer);
    }
}
