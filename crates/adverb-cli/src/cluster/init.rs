//! The processes that carry a cluster's command.
//!
//! ```text
//! adverb cluster   passes signals down, and takes the command's status
//!   init           process 1 of the cluster's PID namespace
//!     COMMAND
//! ```
//!
//! When init ends, Linux kills every other process in the cluster. It ends when the command does, and
//! is killed when `adverb cluster` is.

use std::io::{self, PipeWriter, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

use anyhow::{Context, Result, ensure};
use libc::c_int;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, set_parent_process_death_signal};
use rustix::thread::UnshareFlags;

use super::namespaces::unshare;
use super::privileges::explain;
use crate::signals::{self, Signals};

/// Runs `build` in init, `start` in its child, and in init again what `build` returned, once the child
/// has ended. This process must have only one thread.
///
/// It returns in each of the three processes, with the status for that one to exit with.
pub fn run<F: FnOnce()>(
    build: impl FnOnce() -> Result<F>,
    start: impl FnOnce() -> Result<ExitCode>,
) -> Result<ExitCode> {
    unshare(UnshareFlags::NEWPID).context("creating a PID namespace").map_err(explain)?;
    let (mut reader, mut writer) = io::pipe()?;
    let signals = Signals::block();
    if let Some(init) = fork()? {
        drop(writer);
        let own = signals.relay_until_exit(init, signals::is_from_a_process)?;
        let mut raw = [0; _];
        let told = reader.read_exact(&mut raw).map(|()| c_int::from_ne_bytes(raw));
        return Ok(signals.end_with(told.map_or(own, ExitStatus::from_raw)));
    }
    drop(reader);
    die_with_parent(&writer)?;
    let finish = build()?;
    let Some(command) = fork()? else {
        signals.restore();
        return start();
    };
    // What else comes here was sent to the whole process group.
    let status = signals.relay_until_exit(command, |code| code == libc::SI_QUEUE)?;
    finish();
    // Init cannot die of the command's signal, so its own status would not do.
    writer.write_all(&status.into_raw().to_ne_bytes())?;
    Ok(ExitCode::SUCCESS)
}

/// Returns the child's id in the parent, and nothing in the child.
fn fork() -> Result<Option<Pid>> {
    // SAFETY: this process has only one thread.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()).context("starting a process"),
        child => Ok(Pid::from_raw(child)),
    }
}

/// The parent holds the other end of `pipe`, which shows whether it has died already.
fn die_with_parent(pipe: &PipeWriter) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let errors = poll(&mut [PollFd::new(pipe, PollFlags::ERR)], Some(&Timespec::default()))?;
    ensure!(errors == 0, "the cluster was killed as it started");
    Ok(())
}
