//! `adverb sysfs`: the devices' files on disk, and the process that keeps them fresh.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, io, thread};

use adverb_linux::sysfs::Export;
use anyhow::{Context, Result};
use clap::{Args, value_parser};
use rustix::io::Errno;
use rustix::process::{Pid, setsid, test_kill_process};

use crate::options::Options;
use crate::output::print;
use crate::values::trimmed;

/// How often all files are checked. Otherwise only a change in a port's state or counters is noticed.
const THOROUGH: Duration = Duration::from_secs(5);

/// The arguments of `adverb sysfs`.
#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    options: Options,

    /// How often the files are refreshed
    #[arg(long, value_name = "MILLISECONDS", default_value_t = 100)]
    #[arg(value_parser = trimmed(value_parser!(u32).range(1..)))]
    interval: u32,

    /// Where a cluster's host has its tree, which is kept for as long as the host lives
    #[arg(long, hide = true)]
    of_host: Option<PathBuf>,
}

/// Writes the tree, prints its path, and leaves a process to keep it.
pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    arguments.options.check_devices()?;
    let Some(host) = arguments.options.host()? else {
        print("/sys\n")?;
        return Ok(ExitCode::SUCCESS);
    };
    let mut export = Export::new(&host, arguments.of_host.clone())?;
    export.write()?;
    print([export.top().join("sys").as_os_str().as_encoded_bytes(), b"\n"].concat())?;
    // SAFETY: the call takes no memory. A leader outside this PID namespace has the id zero.
    let session = Pid::from_raw(unsafe { libc::getsid(0) }).filter(|_| arguments.of_host.is_none());
    if detach()?
        && let Some(_lock) = take_charge(export.top(), session)
    {
        let interval = Duration::from_millis(arguments.interval.into());
        keep(&mut export, interval, session);
    }
    Ok(ExitCode::SUCCESS)
}

/// Whether a process is keeping a host's tree.
pub fn is_kept(top: &Path) -> bool {
    take_charge(top, None).is_none()
}

/// Takes the lock that a session's keeper holds, if that is free.
fn take_charge(top: &Path, session: Option<Pid>) -> Option<File> {
    let file = File::create(top.join(format!("keeper-{}", Pid::as_raw(session)))).ok()?;
    // Another process may hold it for a moment, only to see whether it can.
    let attempt = |_| file.try_lock().inspect_err(|_| thread::yield_now()).is_ok();
    (0..3).any(attempt).then_some(file)
}

/// Forks. Returns true in the child, which holds none of the caller's files or its terminal.
fn detach() -> Result<bool> {
    let null =
        File::options().read(true).write(true).open("/dev/null").context("opening /dev/null")?;
    // SAFETY: this process has only one thread.
    match unsafe { libc::fork() } {
        -1 => return Err(io::Error::last_os_error()).context("starting a process"),
        0 => {}
        _ => return Ok(false),
    }
    let open = Vec::from_iter(std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten());
    let open =
        Vec::from_iter(open.into_iter().flat_map(|it| it.file_name().to_str()?.parse().ok()));
    for fd in open.into_iter().filter(|&fd| fd != null.as_raw_fd()) {
        // SAFETY: nothing in this process uses these again, but to print.
        unsafe { if fd <= 2 { libc::dup2(null.as_raw_fd(), fd) } else { libc::close(fd) } };
    }
    setsid()?;
    env::set_current_dir("/")?;
    Ok(true)
}

fn keep(export: &mut Export<'_>, interval: Duration, session: Option<Pid>) {
    let has_ended = |leader| test_kill_process(leader) == Err(Errno::SRCH);
    let mut written = Instant::now();
    loop {
        thread::sleep(interval);
        if session.is_some_and(has_ended) || !export.top().exists() {
            return;
        }
        // A failure may pass, as when an interface comes back.
        if export.is_behind().unwrap_or(false) || written.elapsed() > THOROUGH {
            let _ = export.write();
            written = Instant::now();
        }
    }
}
