//! One run of the program, in a fabric of its own.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use adverb_abi::{LOG_VARIABLE, QUIET_VARIABLE};
use adverb_nic::{Config, Link};
use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use tempfile::TempDir;

use crate::usage::{Meter, Usage};

const GLANCE: Duration = Duration::from_millis(5);
/// How much of the end of the program's output is kept.
const TAIL: u64 = 16 << 10;

/// What became of a run.
pub struct Trial {
    /// There is none if the run timed out.
    pub status: Option<ExitStatus>,
    pub duration: Duration,
    pub usage: Usage,
    /// The verbs and requests that were refused, in order.
    pub refusals: Vec<String>,
    /// The end of its stdout and stderr together.
    pub output: String,
}

impl Trial {
    /// Runs `command` until it ends, `limit` passes, or `signal` is set. Then it kills whatever is
    /// left of the command's process group.
    pub fn run(mut command: Command, limit: Duration, signal: &AtomicUsize) -> Result<Self> {
        let directory = TempDir::with_prefix("adverb-matrix-").context("making a fabric")?;
        let (log, output) = (directory.path().join("log"), directory.path().join("output"));
        let sink = File::options().append(true).create(true).open(&output)?;
        command.stdin(Stdio::null()).stdout(sink.try_clone()?).stderr(sink).process_group(0);
        let fabric = directory.path().join("fabric");
        command.env(Config::FABRIC_VARIABLE, &fabric).env(LOG_VARIABLE, &log);
        for name in [QUIET_VARIABLE, Link::VARIABLE, Config::NET_VARIABLE, Config::PORTS_VARIABLE] {
            command.env_remove(name);
        }

        let meter = Meter::start(vec![fabric], false)?;
        let start = Instant::now();
        let is_over = || start.elapsed() >= limit || signal.load(Ordering::Relaxed) != 0;
        let status = supervise(command.spawn().context("starting the program")?, is_over)?;
        let duration = start.elapsed();
        let refusals =
            fs::read_to_string(log).unwrap_or_default().lines().map(Into::into).collect();
        Ok(Self {
            status,
            duration,
            usage: meter.read(),
            refusals,
            output: tail(File::open(output)?)?,
        })
    }

    pub fn has_passed(&self) -> bool {
        self.status.is_some_and(|status| status.success())
    }

    pub fn verdict(&self) -> &'static str {
        match self.status {
            None => "timed out",
            _ if self.has_passed() => "passed",
            _ => "failed",
        }
    }

    /// Why it did not pass: its first refusal, or else its last line, or else how it ended. Of
    /// a pass without traffic, how far it got.
    pub fn reason(&self) -> Option<String> {
        if self.has_passed() {
            return self.usage.progress.shortfall().map(|words| format!("no traffic: {words}"));
        }
        let last_words = || self.output.lines().map(str::trim).rfind(|line| !line.is_empty());
        let said = self.refusals.first().map(String::as_str).or_else(last_words).map(String::from);
        said.or(self.status.map(|status| status.to_string()))
    }
}

/// Waits until `child` ends or its time `is_over`, and then kills its process group.
fn supervise(mut child: Child, is_over: impl Fn() -> bool) -> Result<Option<ExitStatus>> {
    let group = Pid::from_child(&child);
    while !has_ended(group) && !is_over() {
        thread::sleep(GLANCE);
    }
    let is_in_time = has_ended(group);
    // The child is not yet reaped, so no other group can have its id.
    let _ = kill_process_group(group, Signal::KILL);
    let _ = child.kill();
    Ok(Some(child.wait()?).filter(|_| is_in_time))
}

fn has_ended(child: Pid) -> bool {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    !matches!(waitid(WaitId::Pid(child), options), Ok(None))
}

fn tail(mut file: File) -> Result<String> {
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(TAIL)))?;
    let mut bytes = Vec::new();
    file.take(TAIL).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}
