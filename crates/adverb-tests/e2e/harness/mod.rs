//! Runs programs as a user would: unprivileged, in a fabric of their own, within a time limit.
//!
//! Everything that a program prints is shown if its test fails.

mod clients;
mod compile;
mod job;
mod port;
mod private_tmp;
mod process;
mod release;
mod turn;

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use tempfile::TempDir;

pub use clients::meet;
pub use compile::{build, compile, rust_program};
pub use job::Job;
pub use port::Port;
use private_tmp::PrivateTmp;
pub use process::{Output, Process};
pub use release::Release;
pub(crate) use release::test_each_release;
use turn::Turn;

/// The kinds of port, as `--link` names them.
pub const LINKS: [&str; 2] = ["ib", "roce"];

/// A directory with a copy of `adverb`, a fabric and a `/tmp`, which go when this is dropped.
///
/// It is the home and the working directory of its programs, and first on their `PATH`. They never
/// need the checkout, which their user may be unable to read. Tests with a sandbox take turns, one
/// to each pair of cores.
pub struct Sandbox {
    directory: TempDir,
    tmp: Arc<PrivateTmp>,
    options: String,
    _turn: Turn,
}

impl Sandbox {
    /// A sandbox whose programs run under `adverb run` with the default options.
    pub fn new() -> Self {
        Self::with("")
    }

    /// A sandbox whose programs run under `adverb run OPTIONS`.
    pub fn with(options: &str) -> Self {
        let _turn = Turn::take();
        // Not TMPDIR, which may be private.
        let directory = TempDir::with_prefix_in("adverb-test-", "/tmp").unwrap();
        let tmp = Arc::new(PrivateTmp::new(directory.path()));
        let sandbox = Self { directory, tmp, options: options.into(), _turn };
        fs::set_permissions(sandbox.path(""), Permissions::from_mode(0o1777)).unwrap();
        sandbox.install(rust_program("adverb"));
        sandbox
    }

    /// The path of a file in it.
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// The fabric that its programs share.
    pub fn fabric(&self) -> PathBuf {
        self.path("fabric")
    }

    /// Copies a file in, so that its programs can read or run it by name. A relative path starts at
    /// the root of the repository.
    pub fn install(&self, file: impl AsRef<Path>) -> &Self {
        // A copy made in this process could be open in another test's forked child when it is
        // run, which fails with ETXTBSY.
        let status =
            Command::new("install").arg(repository().join(file)).arg(self.path("")).status();
        assert!(status.unwrap().success());
        self
    }

    /// `adverb run -- COMMAND`, with the command split at white space.
    pub fn run(&self, command: &str) -> Job<'_> {
        self.run_with("", command)
    }

    /// The same, with further options.
    pub fn run_with(&self, options: &str, command: &str) -> Job<'_> {
        self.plain(&format!("adverb run {} {options} -- {command}", self.options))
    }

    /// A command that is not put under `adverb run`, such as `adverb doctor`.
    pub fn plain(&self, command: &str) -> Job<'_> {
        Job::new(self, command)
    }

    /// One of the counters of the first device's port, which cover the whole fabric.
    pub fn counter(&self, name: &str) -> u64 {
        let read = format!("cat /sys/class/infiniband/*/ports/1/counters/{name}");
        let mut job = self.run("sh -c").arg(read);
        if let (true, Ok(fabric)) = (is_root(), self.fabric().metadata()) {
            job = job.user(fabric.uid());
        }
        job.succeeds().stdout.lines().next().unwrap().parse().unwrap()
    }

    /// Checks that at least this many bytes crossed the NIC, and so took no other way.
    #[track_caller]
    pub fn assert_carried(&self, bytes: u64) {
        for name in ["port_xmit_data", "port_rcv_data"] {
            let counted = 4 * self.counter(name);
            assert!(counted >= bytes, "{name} counted {counted} bytes, not {bytes}");
        }
    }
}

/// The root of the repository.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}

/// Whether the tests run as root, and so can act as several users.
pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// The text of a page in `docs`.
pub fn document(name: &str) -> String {
    fs::read_to_string(repository().join("docs").join(name)).unwrap()
}
