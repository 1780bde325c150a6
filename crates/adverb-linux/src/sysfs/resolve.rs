//! Resolves a path a step at a time, as Linux does, through our nodes and the machine's files.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use adverb_verbs::{Error, Result};
use rustix::fs::{self, FileType};

use super::node::{Folder, Node};

/// Linux's `MAXSYMLINKS`.
const MOST_LINKS: usize = 40;

/// Where a path ends.
pub enum End<'a> {
    /// Outside our nodes. The kernel can resolve this path by itself.
    Machine(PathBuf),
    /// At a node, which has this canonical path.
    Ours(PathBuf, Node<'a>),
}

/// A directory on the way. It has no node if it is the machine's and gains nothing.
struct Level<'a> {
    node: Option<Node<'a>>,
    entries: Folder<'a>,
}

struct Walk<'a> {
    /// The canonical path of the last level.
    path: PathBuf,
    levels: Vec<Level<'a>>,
    ahead: VecDeque<Vec<u8>>,
    links: usize,
}

/// Resolves an absolute `path` from `root`.
pub fn resolve<'a>(root: Folder<'a>, path: &[u8], follow: bool) -> Result<End<'a>> {
    let levels = vec![Level { node: None, entries: root }];
    let mut walk = Walk { path: "/".into(), levels, ahead: VecDeque::new(), links: 0 };
    walk.divert(path)?;
    while let Some(name) = walk.ahead.pop_front() {
        if let Some(end) = walk.step(&name, follow)? {
            return Ok(end);
        }
    }
    Ok(match walk.levels.pop().and_then(|level| level.node) {
        Some(Node::Shared(_)) if exists(&walk.path) => End::Machine(walk.path),
        Some(node) => End::Ours(walk.path, node),
        None => End::Machine(walk.path),
    })
}

/// Whether the machine has a file. The call goes past any hooks in the C library.
pub fn exists(path: &Path) -> bool {
    fs::lstat(path).is_ok()
}

impl<'a> Walk<'a> {
    /// Takes one component. An empty one comes of a trailing slash, which demands a directory.
    fn step(&mut self, name: &[u8], follow: bool) -> Result<Option<End<'a>>> {
        match name {
            b"" | b"." => return Ok(None),
            b".." => {
                self.levels.truncate(self.levels.len() - usize::from(self.path.pop()));
                return Ok(None);
            }
            _ => {}
        }
        let (path, is_last) = (self.path.join(OsStr::from_bytes(name)), self.ahead.is_empty());
        let level = &self.levels[self.levels.len() - 1];
        match level.entries.get(name).cloned() {
            Some(Node::Link(target)) if follow || !is_last => self.divert(target.as_bytes())?,
            Some(node @ (Node::File(_) | Node::Link(_) | Node::Directory(_))) if is_last => {
                return Ok(Some(End::Ours(path, node)));
            }
            Some(node) => {
                let entries = node.list()?.ok_or_else(|| refusal(libc::ENOTDIR))?;
                self.enter(path, Level { node: Some(node), entries });
            }
            None if matches!(level.node, Some(Node::Directory(_))) => {
                return Err(refusal(libc::ENOENT));
            }
            None => return self.step_outside(path),
        }
        Ok(None)
    }

    /// Steps to a file of the machine's. Only `..` can lead back from there.
    fn step_outside(&mut self, path: PathBuf) -> Result<Option<End<'a>>> {
        let may_return = self.ahead.iter().any(|name| name == b"..");
        let status = may_return.then(|| fs::lstat(&path).ok()).flatten();
        match status.map(|status| FileType::from_raw_mode(status.st_mode)) {
            Some(FileType::Directory) => {
                self.enter(path, Level { node: None, entries: Folder::default() });
            }
            Some(FileType::Symlink) => {
                let target = fs::readlink(&path, []).map_err(|it| refusal(it.raw_os_error()))?;
                self.divert(target.as_bytes())?;
            }
            _ => {
                let rest = self.ahead.iter().map(|name| OsStr::from_bytes(name));
                return Ok(Some(End::Machine(rest.fold(path, |path, name| path.join(name)))));
            }
        }
        Ok(None)
    }

    fn enter(&mut self, path: PathBuf, level: Level<'a>) {
        self.path = path;
        self.levels.push(level);
    }

    /// Puts the components of a link's `target` before those that remain.
    fn divert(&mut self, target: &[u8]) -> Result<()> {
        if self.links > MOST_LINKS {
            return Err(refusal(libc::ELOOP));
        }
        self.links += 1;
        if target.starts_with(b"/") {
            self.path = "/".into();
            self.levels.truncate(1);
        }
        target.rsplit(|&byte| byte == b'/').for_each(|name| self.ahead.push_front(name.into()));
        Ok(())
    }
}

/// Programs probe for files all the time, so this is never reported.
fn refusal(errno: i32) -> Error {
    Error::new(errno, "the path leads nowhere").routine()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn end(path: &str, follow: bool) -> Result<String, i32> {
        let mut root = Folder::default();
        root.shared("proc").directory("ours", |ours| {
            ours.file("file", 1);
            ours.link("near", "../ours/file");
            ours.link("far", "/proc/sys");
            ours.link("loop", "loop");
            Ok(())
        });
        root.shared("proc/absent");
        match resolve(root, path.as_bytes(), follow).map_err(|error| error.errno())? {
            End::Machine(path) => Ok(format!("machine {}", path.display())),
            End::Ours(path, _) => Ok(format!("ours {}", path.display())),
        }
    }

    #[test]
    fn each_step_is_taken_as_linux_takes_it() {
        for (path, expected) in [
            ("/../proc/./ours/", Ok("ours /proc/ours")),
            ("/proc/ours/near", Ok("ours /proc/ours/file")),
            ("/proc/ours/..", Ok("machine /proc")),
            ("/proc/ours/far/kernel/", Ok("machine /proc/sys/kernel/")),
            ("/proc/ours/far/../self/../ours", Ok("ours /proc/ours")),
            ("/proc/none/../ours", Ok("machine /proc/none/../ours")),
            ("/proc/absent", Ok("ours /proc/absent")),
            ("/proc/ours/none/..", Err(libc::ENOENT)),
            ("/proc/ours/near/", Err(libc::ENOTDIR)),
            ("/proc/ours/loop", Err(libc::ELOOP)),
        ] {
            assert_eq!(end(path, true), expected.map(String::from), "{path}");
        }
        assert_eq!(end("/proc/ours/near", false).unwrap(), "ours /proc/ours/near");
    }
}
