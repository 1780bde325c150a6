//! A running command, and what it leaves.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, kill_process_group, set_parent_process_death_signal, waitid,
};
use tempfile::NamedTempFile;

use super::{Port, Sandbox};

/// Leaves an ended process a zombie, so that no other can take the id of its group.
const PEEK: WaitIdOptions =
    WaitIdOptions::EXITED.union(WaitIdOptions::NOHANG).union(WaitIdOptions::NOWAIT);

/// A running command. Dropping it kills its process group, and prints its output for the test.
pub struct Process<'a> {
    child: Child,
    line: String,
    deadline: Instant,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
    _sandbox: &'a Sandbox,
}

/// What a command left.
#[derive(Debug)]
pub struct Output {
    /// How it ended.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl<'a> Process<'a> {
    #[track_caller]
    pub(super) fn start(sandbox: &'a Sandbox, mut command: Command, limit: Duration) -> Self {
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let line = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        // Unlike a pipe, a file never fills up and blocks its writer.
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new_in(sandbox.path("")).unwrap());
        command.stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap());
        // SAFETY: it makes only system calls, and allocates nothing.
        unsafe {
            command.pre_exec(|| {
                // A shell has its background jobs ignore this.
                libc::signal(libc::SIGINT, libc::SIG_DFL);
                // If the tests themselves are killed, nothing is dropped.
                Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
            })
        };
        let child = command.process_group(0).spawn();
        let child = child.unwrap_or_else(|error| panic!("`{line}` did not start: {error}"));
        Self { child, line, deadline: Instant::now() + limit, stdout, stderr, _sandbox: sandbox }
    }

    /// Its process id.
    pub fn id(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Sends a signal to it and to the processes that it started.
    pub fn signal(&self, signal: Signal) {
        kill_process_group(self.id(), signal).unwrap();
    }

    /// Waits until a condition holds. It is an error if the process ends first.
    #[track_caller]
    pub fn wait_until(&mut self, what: &str, mut condition: impl FnMut(&Self) -> bool) {
        loop {
            let ended = self.has_ended();
            if condition(self) {
                return;
            }
            assert!(!ended, "`{}` ended while the test waited for {what}", self.line);
            assert!(Instant::now() < self.deadline, "`{}`: no {what} in time", self.line);
            thread::sleep(Duration::from_millis(10));
        }
    }

    /// Waits until it listens on a TCP port, without connecting to it.
    #[track_caller]
    pub fn wait_for_port(&mut self, port: &Port) {
        self.wait_until("listening socket", |_| port.is_listening());
    }

    /// Waits until it has printed `text` on either stream. A C program may need `stdbuf -oL`.
    #[track_caller]
    pub fn wait_for_output(&mut self, text: &str) {
        self.wait_until(&format!("output {text:?}"), |process| {
            read(&process.stdout).contains(text) || read(&process.stderr).contains(text)
        });
    }

    /// Waits for its end, whatever its status.
    #[track_caller]
    pub fn finish(mut self) -> Output {
        self.wait_until("exit", Self::has_ended);
        Output { status: self.reap(), stdout: read(&self.stdout), stderr: read(&self.stderr) }
    }

    /// Waits for its end, and checks that it succeeded.
    #[track_caller]
    pub fn succeeds(self) -> Output {
        let line = self.line.clone();
        let output = self.finish();
        assert!(output.status.success(), "`{line}` failed with {}", output.status);
        output
    }

    fn has_ended(&self) -> bool {
        !matches!(waitid(WaitId::Pid(self.id()), PEEK), Ok(None))
    }

    fn reap(&mut self) -> ExitStatus {
        if waitid(WaitId::Pid(self.id()), PEEK).is_ok() {
            self.signal(Signal::KILL);
        }
        self.child.wait().unwrap()
    }
}

impl Drop for Process<'_> {
    fn drop(&mut self) {
        let (status, stdout) = (self.reap(), read(&self.stdout));
        // Of a run of C cases that passed, the last shows where a hang came. More would bury a failure.
        let lines = Vec::from_iter(stdout.split_inclusive('\n'));
        let runs = lines.chunk_by(|a, b| a.starts_with("ok ") && b.starts_with("ok "));
        let stdout = String::from_iter(runs.filter_map(<[_]>::last).copied());
        println!("$ {}\n{stdout}{}[{status}]\n", self.line, read(&self.stderr));
    }
}

impl Output {
    /// The lines that adverb itself added to standard error.
    pub fn reasons(&self) -> Vec<&str> {
        self.stderr.lines().filter(|line| line.starts_with("adverb")).collect()
    }

    /// Checks that standard output holds `text`.
    #[track_caller]
    pub fn assert_prints(&self, text: &str) -> &Self {
        assert!(self.stdout.contains(text), "the output lacks {text:?}");
        self
    }

    /// Checks that adverb had nothing to say, as it must not to a correct program.
    #[track_caller]
    pub fn assert_unremarked(&self) -> &Self {
        assert_eq!(self.reasons(), [""; 0]);
        self
    }
}

fn read(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned()
}
