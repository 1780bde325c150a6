//! A fabric's [tally](adverb_sys::tally). Only a fabric that is being judged has one.

use std::path::Path;

use adverb_sys::tally::{self, Count, Tally};
use adverb_verbs::{Error, Result};
use rustix::fs::{AtFlags, statat, unlinkat};

use super::Directory;

const FILE: &str = "tally-1";

/// Gives a fabric a new tally, in which the programs that start from now on count.
pub fn create(fabric: &Path) -> Result<Tally> {
    let directory = Directory::open(fabric)?;
    let _ = unlinkat(&directory, FILE, AtFlags::empty());
    let created = directory.file(FILE).and_then(Tally::create);
    created.map_err(|error| Error::system(format_args!("creating {FILE} in {directory}"), error))
}

/// The tally of a fabric, if it has one.
pub fn find(fabric: &Path) -> Option<Tally> {
    let directory = Directory::open_existing(fabric)?;
    statat(&directory, FILE, AtFlags::SYMLINK_NOFOLLOW).ok()?;
    directory.file(FILE).and_then(Tally::open).ok()
}

/// Counts a step by which a program comes to the NIC. From then on this process counts the others.
pub fn arrive(fabric: &Path, step: Count) {
    tally::attach(|| find(fabric));
    tally::count(step);
}
