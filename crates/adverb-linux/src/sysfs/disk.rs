//! Writes nodes to ordinary files.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use adverb_sys::file_size::growing;
use adverb_verbs::{Error, Result};

use super::node::{Folder, Node};

/// The directory that stands for `/`. By its name, any process can tell that it is inside one.
pub const TOP: &str = ".adverb-root";

/// The path under which programs know a file on disk, if that is one of ours.
///
/// It neither allocates nor locks.
pub fn shown_path(on_disk: &[u8]) -> Option<&[u8]> {
    let start = on_disk.windows(TOP.len()).position(|part| part == TOP.as_bytes())?;
    Some(&on_disk[start + TOP.len()..]).filter(|rest| rest.starts_with(b"/"))
}

/// A tree on disk, which no other process writes while this exists. Readers take no lock.
pub struct Disk {
    home: PathBuf,
    /// What stands for `/`.
    top: PathBuf,
    lock: File,
}

impl Disk {
    /// Locks the tree at `top` in `home`, creating that if need be.
    pub fn lock(home: &Path, top: &str) -> Result<Self> {
        let open = || {
            create_directory(home)?;
            let file = File::open(home)?;
            loop {
                match file.lock() {
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    outcome => return outcome.map(|()| file),
                }
            }
        };
        let lock = open().map_err(|error| failure(home, error))?;
        Ok(Self { home: home.into(), top: home.join(top), lock })
    }

    /// Writes the node at the absolute `path`, with its `entries` if it is a directory. Returns where.
    pub fn write(
        &self,
        path: &Path,
        node: &Node<'_>,
        entries: Option<&Folder<'_>>,
    ) -> Result<PathBuf> {
        let place = self.top.join(path.strip_prefix("/").unwrap_or(path));
        let write = || {
            self.put(&place, node)?;
            entries.map_or(Ok(()), |entries| self.fill(&place, entries))
        };
        write().map_err(|error| failure(&self.home, error))?;
        Ok(place)
    }

    fn fill(&self, directory: &Path, entries: &Folder<'_>) -> io::Result<()> {
        for found in fs::read_dir(directory)? {
            let found = found?;
            match entries.get(found.file_name().as_encoded_bytes()) {
                Some(_) => {}
                None if found.file_type()?.is_dir() => fs::remove_dir_all(found.path())?,
                None => fs::remove_file(found.path())?,
            }
        }
        entries.entries().try_for_each(|(name, node)| self.put(&directory.join(name), node))
    }

    fn put(&self, place: &Path, node: &Node<'_>) -> io::Result<()> {
        match node {
            Node::File(contents) if fs::read(place).is_ok_and(|found| found == *contents) => Ok(()),
            Node::File(contents) => self.replace(place, |draft| {
                let mut file =
                    File::options().write(true).create_new(true).mode(0o444).open(draft)?;
                growing(|| file.write_all(contents))
            }),
            Node::Link(target) if place.read_link().is_ok_and(|found| found == *target) => Ok(()),
            Node::Link(target) => self.replace(place, |draft| symlink(target, draft)),
            Node::Directory(_) | Node::Shared(_) => create_directory(place),
        }
    }

    /// Makes a file under another name, and then renames it, so that no reader sees half of it.
    fn replace(&self, place: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
        let draft = self.home.join("draft");
        // A process that was killed may have left one.
        let _ = fs::remove_file(&draft);
        make(&draft)?;
        place.parent().map_or(Ok(()), create_directory)?;
        fs::rename(draft, place)
    }
}

impl Drop for Disk {
    /// Closing the file is not enough if another thread has forked meanwhile.
    fn drop(&mut self) {
        let _ = self.lock.unlock();
    }
}

fn create_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o755).create(path)
}

fn failure(home: &Path, error: io::Error) -> Error {
    Error::system(format_args!("writing the sysfs tree in {home:?}"), error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_is_mended_and_loses_what_has_gone() {
        let home = tempfile::tempdir().unwrap();
        let write = |name, count| {
            let mut folder = Folder::default();
            folder.file(name, count);
            let disk = Disk::lock(home.path(), TOP).unwrap();
            disk.write("/a/b".as_ref(), &Node::Shared(folder.clone()), Some(&folder)).unwrap()
        };
        let place = write("old", 1);
        assert_eq!(shown_path(place.as_os_str().as_encoded_bytes()), Some(&b"/a/b"[..]));
        fs::remove_dir_all(place.parent().unwrap()).unwrap();
        fs::write(home.path().join("draft"), "left over").unwrap();
        assert_eq!(fs::read_to_string(write("old", 2).join("old")).unwrap(), "2\n");
        assert!(write("new", 3).join("new").exists() && !place.join("old").exists());
    }
}
