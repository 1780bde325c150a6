//! The devices as programs see them under `/sys` and `/dev`.
//!
//! A tree of nodes lies over the machine's own. A path is resolved through both, a step at a time.
//! If it ends at one of ours, that node is written to an ordinary file, directory or link on disk,
//! and the kernel does the rest.

mod device;
mod disk;
mod export;
mod names;
mod node;
mod pci;
mod resolve;

use std::ffi::OsStr;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use adverb_verbs::Result;

use self::disk::Disk;
pub use self::disk::shown_path;
pub use self::export::Export;
pub use self::names::{may_enter, may_list};
use self::node::{Folder, Node};
use self::resolve::{End, resolve};
use crate::Host;

/// The version of the kernel's verbs ABI, unchanged since Linux 2.6.
const VERBS_ABI: u32 = 6;

/// Where a path leads.
#[derive(Debug, PartialEq, Eq)]
pub enum Place {
    /// To a file of the machine's, at this path.
    Machine(PathBuf),
    /// To one of ours, which is now up to date at this path on disk.
    Ours(PathBuf),
}

/// An entry that a directory of the machine's gains.
#[derive(Debug)]
pub struct Addition {
    /// Its name. It hides any entry of the machine's with the same.
    pub name: String,
    /// Where it leads, if it is a link. Otherwise it is a directory.
    pub target: Option<String>,
}

/// Finds where an absolute `path` leads. A link at its end is followed only if `follow` is set.
pub fn locate(host: &Host, path: &[u8], follow: bool) -> Result<Place> {
    let find = || resolve(root(host), path, follow);
    if let End::Machine(path) = find()? {
        return Ok(Place::Machine(path));
    }
    // The values are read again under the lock, so that an older count never replaces a newer one.
    let disk = Disk::lock(&home(host)?, disk::TOP)?;
    Ok(match find()? {
        End::Machine(path) => Place::Machine(path),
        End::Ours(path, node) => Place::Ours(disk.write(&path, &node, node.list()?.as_ref())?),
    })
}

/// What the machine's directory at this canonical path gains. It writes nothing.
pub fn additions(host: &Host, directory: &[u8]) -> Vec<Addition> {
    let directory = Path::new(OsStr::from_bytes(directory));
    let root = root(host);
    let is_new = |(name, node): &(&String, &Node<'_>)| {
        !matches!(node, Node::Shared(_)) || !resolve::exists(&directory.join(name))
    };
    let entries = root.shared_at(directory).into_iter().flat_map(Folder::entries).filter(is_new);
    let addition = |(name, node): (&String, &Node<'_>)| Addition {
        name: name.clone(),
        target: if let Node::Link(target) = node { Some(target.clone()) } else { None },
    };
    entries.map(addition).collect()
}

/// The directory on disk that every process with the same devices shares.
fn home(host: &Host) -> Result<PathBuf> {
    let (mut hasher, config) = (DefaultHasher::new(), &host.config);
    let kinds = host.adapters.iter().map(|adapter| (adapter.kind, adapter.nameplate));
    // A port's addresses depend on the network namespace.
    let namespace = rustix::fs::readlink("/proc/self/ns/net", []).ok();
    let settings = (config.ports, config.link, &config.net);
    format!("{:?}", (Vec::from_iter(kinds), settings, namespace)).hash(&mut hasher);
    let all = adverb_nic::private_path(&config.fabric, "sysfs")?;
    Ok(all.join(format!("{:016x}", hasher.finish())))
}

/// Everything that lies over the machine's `/`.
fn root(host: &Host) -> Folder<'_> {
    let (mut root, adapters) = (Folder::default(), &host.adapters);
    let classes = root.shared("sys/class");
    classes.directory("infiniband", move |class| {
        for adapter in adapters {
            let (function, name) = (pci::path(adapter), adapter.name());
            class.link(name, format_args!("../../{function}/infiniband/{name}"));
        }
        Ok(())
    });
    classes.directory("infiniband_verbs", move |class| {
        class.file("abi_version", VERBS_ABI);
        for adapter in adapters {
            let (function, node) = (pci::path(adapter), adapter.verbs_node());
            class.link(&node, format_args!("../../{function}/infiniband_verbs/{node}"));
        }
        Ok(())
    });
    classes.directory("infiniband_mad", move |class| {
        class.file("abi_version", crate::umad::ABI_VERSION);
        for (number, (adapter, _)) in host.management_ports().enumerate() {
            let (function, node) = (pci::path(adapter), format!("umad{number}"));
            class.link(&node, format_args!("../../{function}/infiniband_mad/{node}"));
        }
        Ok(())
    });
    root.shared("dev").directory("infiniband", move |nodes| {
        // Programs check that each is a character device which they may read and write.
        adapters.iter().for_each(|adapter| nodes.link(adapter.verbs_node(), "/dev/null"));
        for number in 0..host.management_ports().count() {
            nodes.link(format_args!("umad{number}"), "/dev/null");
        }
        Ok(())
    });
    adapters.iter().for_each(|adapter| pci::plug_in(root.shared("sys"), host, adapter));
    root
}

#[cfg(test)]
mod tests {
    use adverb_families::{Nic, Nics};

    use super::*;

    #[test]
    fn the_filters_know_every_name_that_is_added() {
        fn check(folder: &Folder<'_>, above: &str) {
            for (name, node) in folder.entries() {
                let path = format!("{above}/{name}");
                match node {
                    Node::Shared(folder) => {
                        assert!(may_list(path.as_bytes()), "{path}");
                        check(folder, &path);
                    }
                    _ => assert!(may_enter(path.as_bytes()), "{path}"),
                }
            }
        }
        let kinds = Vec::from_iter(Nic::ALL.iter().copied().filter(|&kind| kind != Nic::Host));
        let host = Host::new(&Nics::try_from(kinds).unwrap(), Default::default());
        check(&root(&host.unwrap().unwrap()), "");
    }
}
