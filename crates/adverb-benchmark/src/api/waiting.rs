//! The ways in which the safe API waits.

use adverb::{Buffer, Completion, CompletionQueue};
use anyhow::{Context, Result, bail};
use tokio::runtime::{Builder, Runtime};

use super::MOST_POLLS;
use crate::process::PATIENCE;

const SILENT: &str = "the other process does not answer";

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
