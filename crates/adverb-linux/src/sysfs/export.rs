//! The whole tree on disk, for programs whose calls no library sees.

use std::collections::HashMap;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use adverb_verbs::{PortAttributes, PortCounters, Result};

use super::disk::Disk;
use super::may_enter;
use super::node::{Folder, Node};
use crate::Host;

/// A directory that stands for `/`. It has every node of ours, and links to the rest of `/sys`.
pub struct Export<'a> {
    host: &'a Host,
    top: PathBuf,
    /// A digest of each directory as it was last written.
    written: HashMap<PathBuf, u64>,
    /// The state of each port at that time.
    ports: Vec<(PortAttributes, PortCounters)>,
}

impl<'a> Export<'a> {
    /// One at `top`, or else in the fabric's directory. Nothing is written yet.
    pub fn new(host: &'a Host, top: Option<PathBuf>) -> Result<Self> {
        let top = top.map_or_else(|| super::home(host).map(|home| home.join("export")), Ok)?;
        Ok(Self { host, top, written: HashMap::new(), ports: Vec::new() })
    }

    /// Where it is.
    pub fn top(&self) -> &Path {
        &self.top
    }

    /// Whether a port's state or counters have changed since it was written. That is cheap to ask.
    pub fn is_behind(&self) -> Result<bool> {
        Ok(self.read_ports()? != self.ports)
    }

    /// Brings all of it up to date.
    pub fn write(&mut self) -> Result<()> {
        let disk = Disk::lock(&self.top, "")?;
        self.ports = self.read_ports()?;
        let root = super::root(self.host);
        for (name, node) in root.entries() {
            self.write_below(&disk, &Path::new("/").join(name), node)?;
        }
        Ok(())
    }

    fn write_below(&mut self, disk: &Disk, path: &Path, node: &Node<'_>) -> Result<()> {
        let Some(mut entries) = node.list()? else { return Ok(()) };
        if matches!(node, Node::Shared(_)) && path.starts_with("/sys") {
            link_to_machine(&mut entries, path);
        }
        let digest = digest(&entries);
        if self.written.get(path) != Some(&digest) {
            disk.write(path, node, Some(&entries))?;
            self.written.insert(path.into(), digest);
        }
        entries
            .entries()
            .try_for_each(|(name, node)| self.write_below(disk, &path.join(name), node))
    }

    fn read_ports(&self) -> Result<Vec<(PortAttributes, PortCounters)>> {
        let ports = self.host.adapters.iter().flat_map(|adapter| {
            let device = &adapter.device;
            (1..=adapter.ports).map(move |port| Ok((device.port(port)?, device.counters(port)?)))
        });
        ports.collect()
    }
}

/// Adds a link to each entry of the machine's `directory` that is not about RDMA devices.
fn link_to_machine(entries: &mut Folder<'_>, directory: &Path) {
    for found in fs::read_dir(directory).into_iter().flatten().flatten() {
        let name = found.file_name();
        if entries.get(name.as_encoded_bytes()).is_none() && !may_enter(name.as_encoded_bytes()) {
            entries.link(name.display(), found.path().display());
        }
    }
}

fn digest(entries: &Folder<'_>) -> u64 {
    let mut hasher = DefaultHasher::new();
    for (name, node) in entries.entries() {
        let contents = match node {
            Node::File(contents) => contents,
            Node::Link(target) => target.as_bytes(),
            Node::Directory(_) | Node::Shared(_) => &[],
        };
        (name, contents).hash(&mut hasher);
    }
    hasher.finish()
}
