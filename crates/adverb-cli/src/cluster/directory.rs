//! The directory by which programs find the cluster that they are in.
//!
//! ```text
//! /dev/shm/.adverb/   one file system, seen from every host
//!   layout            how many hosts and networks there are
//!   bin/              adverb and ssh
//!   switch/           a link to each of the switch's namespaces
//!   node1/            the same for a host, and its fabric
//!   local/            on each host, that host's directory again
//! ```
//!
//! Launchers copy the environment from host to host. Through `local`, the same `ADVERB_FABRIC` names
//! each host's own fabric.

use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};

use super::layout::{Host, Layout};
use super::namespaces::Namespaces;

/// It lies in `/dev/shm` since that is the cluster's own, so no file of the machine has to exist.
pub const TOP: &str = "/dev/shm/.adverb";
const FABRIC: &str = "fabric";

/// The cluster that this process is in.
pub struct Cluster {
    pub(super) layout: Layout,
}

impl Cluster {
    /// There is none outside a cluster.
    pub fn find() -> Result<Option<Self>> {
        let path = Path::new(TOP).join("layout");
        let text = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            read => read.with_context(|| format!("reading {path:?}"))?,
        };
        let layout = serde_json::from_slice(&text).with_context(|| format!("reading {path:?}"))?;
        Ok(Some(Self { layout }))
    }

    /// The same, if `fabric` is the one that its programs get.
    pub fn of_fabric(fabric: &Path) -> Result<Option<Self>> {
        if fabric == local_fabric() { Self::find() } else { Ok(None) }
    }

    /// The same, for a `command` that means nothing outside one.
    pub fn require(command: &str) -> Result<Self> {
        Self::find()?.with_context(|| format!("{command} works only inside `adverb cluster`"))
    }

    /// Fills the directory, but for the namespaces.
    pub(super) fn create(&self) -> Result<()> {
        let hosts = self.layout.hosts().map(of_host);
        hosts.chain([programs(), of_switch(), local()]).try_for_each(fs::create_dir_all)?;
        let program = env::current_exe().context("finding this program")?;
        for name in ["adverb", super::ssh::NAME] {
            symlink(&program, programs().join(name))?;
        }
        Ok(fs::write(Path::new(TOP).join("layout"), serde_json::to_vec(&self.layout)?)?)
    }

    /// Its hosts, in order.
    pub fn hosts(&self) -> impl Iterator<Item = Host> + use<> {
        self.layout.hosts()
    }

    /// The host that has this name or address.
    pub fn host(&self, name: &str) -> Result<Host> {
        match name.trim().to_ascii_lowercase().as_str() {
            "localhost" | "127.0.0.1" | "::1" => {
                self.layout.find(&rustix::system::uname().nodename().to_string_lossy())
            }
            _ => self.layout.find(name),
        }
    }

    /// Where a host's fabric is, from any host.
    pub fn fabric(&self, host: Host) -> PathBuf {
        of_host(host).join(FABRIC)
    }

    /// The fabric of each host.
    pub fn fabrics(&self) -> Vec<PathBuf> {
        self.hosts().map(|host| self.fabric(host)).collect()
    }

    /// Whether a host has crashed since the cluster was last healed.
    pub fn has_crashed(&self, host: Host) -> bool {
        crash_marker(host).exists()
    }

    /// Moves this process to a host, and to a working directory there.
    pub(super) fn enter(&self, host: Host, directory: &Path) -> Result<()> {
        let entered = Namespaces::open(&of_host(host)).and_then(|it| it.enter());
        entered.with_context(|| format!("entering {host}"))?;
        env::set_current_dir(directory)
            .with_context(|| format!("{host} lacks the working directory {directory:?}"))
    }
}

pub fn programs() -> PathBuf {
    Path::new(TOP).join("bin")
}

pub fn of_switch() -> PathBuf {
    Path::new(TOP).join("switch")
}

pub fn of_host(host: Host) -> PathBuf {
    Path::new(TOP).join(host.to_string())
}

/// The directory of whichever host looks at it.
pub fn local() -> PathBuf {
    Path::new(TOP).join("local")
}

/// The fabric of whichever host looks at it.
pub fn local_fabric() -> PathBuf {
    local().join(FABRIC)
}

/// The tree that describes that host's devices, whose directories are mounted in its `/sys`.
pub fn local_sysfs() -> PathBuf {
    local().join("sysfs")
}

/// A file that exists while a host is down.
pub fn crash_marker(host: Host) -> PathBuf {
    of_host(host).join("crashed")
}
