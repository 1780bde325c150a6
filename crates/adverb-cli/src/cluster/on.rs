//! `adverb on`: becomes a program on another host.

use std::ffi::{OsStr, OsString};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};
use std::{env, fs};

use adverb_nic::{Config, descent};
use anyhow::{Context, Result};
use clap::{Args, ValueHint};
use rustix::io::{FdFlags, fcntl_setfd};

use super::directory::{self, Cluster};
use crate::output::complain;
use crate::program::locate;
use crate::{run, sigpipe, sysfs};

/// The exit status of ssh when it cannot reach the host.
pub const UNREACHABLE: u8 = 255;

/// The arguments of `adverb on`.
#[derive(Args)]
pub struct Arguments {
    /// The name or address of a host, such as node2
    host: String,

    /// The command and its arguments [default: a shell]
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    #[arg(value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

/// Replaces this process with the command, and so returns only on failure.
pub fn main(Arguments { host, command }: &Arguments) -> Result<ExitCode> {
    let mut command = match command.split_first() {
        Some((program, rest)) if !rest.is_empty() || !is_shell_line(program) => {
            let mut command = Command::new(program);
            command.args(rest);
            command
        }
        _ => shell(command),
    };
    exec(&Cluster::require("`adverb on`")?, host, &mut command)
}

/// Replaces this process with `command` on a host.
pub(super) fn exec(cluster: &Cluster, host: &str, command: &mut Command) -> Result<ExitCode> {
    let host = cluster.host(host)?;
    cluster.enter(host, &working_directory()?)?;
    // A crash that comes later than this finds the process there.
    if cluster.has_crashed(host) {
        complain(format_args!("{host} has crashed; `adverb inject heal` brings it back"));
        return Ok(UNREACHABLE.into());
    }
    leave_fabric()?;
    show_devices(cluster);
    command.env(Config::FABRIC_VARIABLE, directory::local_fabric());
    Ok(run::exec(sigpipe::pass_on(command)))
}

/// This process's, which it loses as it changes host.
pub(super) fn working_directory() -> Result<PathBuf> {
    env::current_dir().context("finding the working directory")
}

/// The user's shell, running these words as one line, or else reading its input.
pub(super) fn shell(words: &[OsString]) -> Command {
    // A service's account has one such as nologin, which is not listed.
    let listed = fs::read_to_string("/etc/shells").unwrap_or_default();
    let own = env::var("SHELL").ok().filter(|own| listed.lines().any(|line| line == own));
    let mut command = Command::new(own.filter(|own| !own.is_empty()).unwrap_or("/bin/sh".into()));
    if !words.is_empty() {
        command.arg("-c").arg(words.join(OsStr::new(" ")));
    }
    command
}

fn is_shell_line(word: &OsStr) -> bool {
    word.as_bytes().iter().any(|byte| b" \t\n;|&<>$".contains(byte)) && locate(word).is_none()
}

/// Root's programs hand their fabric down on a file descriptor, and that one is the old host's.
fn leave_fabric() -> Result<()> {
    for fd in descent::NUMBERS.filter(|&fd| descent::is_handed_down(fd)) {
        // SAFETY: it is open, and nothing in this process closes it.
        fcntl_setfd(unsafe { BorrowedFd::borrow_raw(fd) }, FdFlags::CLOEXEC)?;
    }
    Ok(())
}

/// Has the host's `/sys` filled and kept fresh, for programs that make their own system calls.
/// Where this process lacks the cluster's settings, the next one to enter the host does it.
fn show_devices(cluster: &Cluster) {
    let top = directory::local_sysfs();
    if env::var_os(Config::NET_VARIABLE).is_none() || sysfs::is_kept(&top) {
        return;
    }
    // Together, the hosts' keepers wake at most 40 times a second.
    let interval = 25 * cluster.hosts().count().max(4);
    let mut keeper = Command::new(directory::programs().join("adverb"));
    keeper.args(["sysfs", "--interval", &interval.to_string(), "--of-host"]).arg(top);
    keeper.env(Config::FABRIC_VARIABLE, directory::local_fabric()).env_remove("LD_PRELOAD");
    // It says for itself what went wrong, and the command can run all the same.
    let _ = keeper.stdin(Stdio::null()).stdout(Stdio::null()).status();
}
