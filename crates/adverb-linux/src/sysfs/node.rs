//! The nodes of the tree. A directory is filled only when a path leads through it.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;
use std::rc::Rc;

use adverb_verbs::Result;

/// What is at a path.
#[derive(Clone)]
pub enum Node<'a> {
    /// A read-only file with these contents.
    File(Vec<u8>),
    /// A symbolic link to this path.
    Link(String),
    /// A directory of ours, and how to fill it.
    Directory(Fill<'a>),
    /// A directory of the machine's, and what it gains.
    Shared(Folder<'a>),
}

type Fill<'a> = Rc<dyn Fn(&mut Folder<'a>) -> Result<()> + 'a>;

/// The entries of a directory.
#[derive(Clone, Default)]
pub struct Folder<'a>(BTreeMap<String, Node<'a>>);

impl<'a> Node<'a> {
    /// Its entries as they are now, if it is a directory.
    pub fn list(&self) -> Result<Option<Folder<'a>>> {
        match self {
            Self::File(_) | Self::Link(_) => Ok(None),
            Self::Shared(folder) => Ok(Some(folder.clone())),
            Self::Directory(fill) => {
                let mut folder = Folder::default();
                fill(&mut folder).map(|()| Some(folder))
            }
        }
    }
}

impl<'a> Folder<'a> {
    pub fn entries(&self) -> impl Iterator<Item = (&String, &Node<'a>)> {
        self.0.iter()
    }

    pub fn get(&self, name: &[u8]) -> Option<&Node<'a>> {
        self.0.get(str::from_utf8(name).ok()?)
    }

    /// What the machine's directory at `path` gains, if this is the root.
    pub fn shared_at(&self, path: &Path) -> Option<&Self> {
        path.iter().skip(1).try_fold(self, |folder, name| {
            match folder.get(name.as_encoded_bytes())? {
                Node::Shared(inner) => Some(inner),
                _ => None,
            }
        })
    }

    /// Adds a file of one line.
    pub fn file(&mut self, name: impl Display, line: impl Display) {
        self.bytes(name, format!("{line}\n").into());
    }

    pub fn bytes(&mut self, name: impl Display, contents: Vec<u8>) {
        self.0.insert(name.to_string(), Node::File(contents));
    }

    pub fn link(&mut self, name: impl Display, target: impl Display) {
        self.0.insert(name.to_string(), Node::Link(target.to_string()));
    }

    pub fn directory(&mut self, name: impl Display, fill: impl Fn(&mut Self) -> Result<()> + 'a) {
        self.0.insert(name.to_string(), Node::Directory(Rc::new(fill)));
    }

    /// The machine's directory at a relative `path`, to add to.
    pub fn shared(&mut self, path: &str) -> &mut Self {
        path.split('/').fold(self, |folder, name| {
            match folder.0.entry(name.into()).or_insert_with(|| Node::Shared(Self::default())) {
                Node::Shared(inner) => inner,
                _ => unreachable!("{name} is both ours and the machine's"),
            }
        })
    }
}
