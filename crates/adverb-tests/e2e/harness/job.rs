//! A command that has yet to start.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, io};

use rustix::thread::{Gid, Uid, set_thread_gid, set_thread_groups, set_thread_uid};

use super::{Output, Process, Sandbox, is_root};

/// Long enough that only a hang meets it, even on a loaded machine.
const TIME_LIMIT: Duration = Duration::from_secs(120);
const NOBODY: u32 = 65534;

/// A command that has yet to start. It inherits no variable but `PATH`, and has no input.
#[must_use]
pub struct Job<'a> {
    sandbox: &'a Sandbox,
    command: Command,
    user: Option<u32>,
}

impl<'a> Job<'a> {
    pub(super) fn new(sandbox: &'a Sandbox, line: &str) -> Self {
        let home = sandbox.path("");
        let path = format!("{}:{}:/usr/sbin:/sbin", home.display(), env::var("PATH").unwrap());
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().expect("a command names a program"));
        command.args(words).stdin(Stdio::null()).env_clear();
        command.env("PATH", path).env("HOME", &home).env("TMPDIR", &home);
        command.env("ADVERB_FABRIC", sandbox.fabric());
        Self { sandbox, command, user: is_root().then_some(NOBODY) }
    }

    /// Adds one argument, which may hold white space.
    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.command.arg(argument);
        self
    }

    /// Sets a variable.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Runs it as another user, which only [root](is_root) can do.
    pub fn user(self, id: u32) -> Self {
        Self { user: Some(id), ..self }
    }

    /// Starts it.
    #[track_caller]
    pub fn spawn(mut self) -> Process<'a> {
        let (tmp, user) = (self.sandbox.tmp.clone(), self.user);
        // SAFETY: it makes only system calls, and allocates nothing.
        unsafe {
            self.command
                .pre_exec(move || tmp.enter().and_then(|()| user.map_or(Ok(()), become_user)))
        };
        Process::start(self.sandbox, self.command, TIME_LIMIT)
    }

    /// Runs it to its end, whatever its status.
    #[track_caller]
    pub fn finish(self) -> Output {
        self.spawn().finish()
    }

    /// Runs it, and checks that it succeeds.
    #[track_caller]
    pub fn succeeds(self) -> Output {
        self.spawn().succeeds()
    }
}

/// `Command` would do this first, and leave no right to enter a namespace.
fn become_user(id: u32) -> io::Result<()> {
    set_thread_groups(&[])?;
    set_thread_gid(Gid::from_raw(id))?;
    Ok(set_thread_uid(Uid::from_raw(id))?)
}
