//! Pinned child processes that cannot outlive the benchmark.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::str::FromStr;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::{Deserialize, Serialize};

use crate::measure::Bench;

/// How long a measurement may overrun before it counts as hung.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// The two cores that a measurement's processes are pinned to.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Cores {
    /// The core of the side that serves.
    pub server: usize,
    /// The core of the side that initiates.
    pub client: usize,
}

impl Cores {
    /// The first two that this process may use.
    pub fn first_two() -> Result<Self> {
        let allowed = sched_getaffinity(None)?;
        let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        let (server, client) = cores.next().zip(cores.next()).context("two cores are needed")?;
        Ok(Self { server, client })
    }
}

impl FromStr for Cores {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (server, client) = text.split_once(',').context("name two cores, as in 0,1")?;
        let (server, client): (usize, usize) = (server.trim().parse()?, client.trim().parse()?);
        ensure!(server != client, "the two cores must differ");
        ensure!(server.max(client) < CpuSet::MAX_CPU, "there is no such core");
        Ok(Self { server, client })
    }
}

/// A running program, which is killed if it is dropped.
pub struct Running {
    name: String,
    child: Child,
    exit: OwnedFd,
    output: File,
}

impl Running {
    /// Starts `command`, with all its threads on `core` if there is one.
    pub fn start(bench: &Bench, mut command: Command, core: Option<usize>) -> Result<Self> {
        let name = format!("{command:?}").replace('"', "");
        if bench.verbose {
            eprintln!("    {name}");
        }
        let output = File::from(memfd_create("output", MemfdFlags::CLOEXEC)?);
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?);
        // SAFETY: the closure only makes system calls.
        unsafe { command.pre_exec(move || die_with_parent().and(core.map_or(Ok(()), pin))) };
        let child = command.spawn().with_context(|| format!("starting {name}"))?;
        let exit = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
        Ok(Self { name, child, exit, output })
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// All that it has printed.
    pub fn output(&mut self) -> Result<String> {
        let mut bytes = Vec::new();
        self.output.rewind()?;
        self.output.read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Whether it has exited. It is an error if it has failed.
    pub fn has_succeeded(&mut self) -> Result<bool> {
        let Some(status) = self.child.try_wait()? else { return Ok(false) };
        let output = self.output()?;
        ensure!(status.success(), "{}: {status}\n{}", self.name, output.trim_end());
        Ok(true)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Runs a server, and its client once it listens on `port`. Returns their outputs in that order.
pub fn serve(bench: &Bench, server: Command, port: u16, client: Command) -> Result<[String; 2]> {
    let mut server = Running::start(bench, server, Some(bench.cores.server))?;
    let deadline = Instant::now() + PATIENCE;
    while !is_listening(server.id(), port) {
        let is_starting = !server.has_succeeded()? && Instant::now() < deadline;
        ensure!(is_starting, "{} did not listen", server.name);
        thread::sleep(Duration::from_millis(2));
    }
    let mut both = [server, Running::start(bench, client, Some(bench.cores.client))?];
    wait(bench, &mut both)?;
    Ok([both[0].output()?, both[1].output()?])
}

/// Sleeps until all have succeeded, one has failed, or they seem to hang.
pub fn wait(bench: &Bench, programs: &mut [Running]) -> Result<()> {
    let limit = PATIENCE + 4 * bench.duration;
    let mut running: Vec<_> = programs.iter_mut().collect();
    while !running.is_empty() {
        let mut exits: Vec<_> =
            running.iter().map(|program| PollFd::new(&program.exit, PollFlags::IN)).collect();
        poll(&mut exits, Some(&Timespec::try_from(limit)?))?;
        let Some(ended) = exits.iter().position(|exit| !exit.revents().is_empty()) else {
            let output = running[0].output()?;
            bail!("{} did not finish in {limit:?}\n{output}", running[0].name);
        };
        running.swap_remove(ended).has_succeeded()?;
    }
    Ok(())
}

/// A TCP port that nothing is using.
pub fn free_port() -> Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port())
}

/// Confines the calling thread, and the threads that it starts, to one core.
pub fn pin(core: usize) -> io::Result<()> {
    let mut cores = CpuSet::new();
    cores.set(core);
    Ok(sched_setaffinity(None, &cores)?)
}

/// Has the kernel kill this process when its parent ends.
pub fn die_with_parent() -> io::Result<()> {
    Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
}

/// Connecting to find out would use up the one connection that these servers accept.
fn is_listening(server: u32, port: u16) -> bool {
    const LISTEN: &str = "0A";
    let suffix = format!(":{port:04X}");
    let tables =
        ["tcp", "tcp6"].map(|table| fs::read_to_string(format!("/proc/{server}/net/{table}")));
    tables.iter().flatten().flat_map(|table| table.lines()).any(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        matches!(fields[..], [_, local, _, LISTEN, ..] if local.ends_with(&suffix))
    })
}
