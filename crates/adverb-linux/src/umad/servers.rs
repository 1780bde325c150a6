//! Which QP serves each method of each class on a port.
//!
//! An agent holds a byte-range lock for each of its methods, which ends with its process. The length
//! of the lock is the number of its QP.

use std::fs;
use std::io;
use std::ops::Range;
use std::path::Path;

use adverb_sys::fork::PrivateFd;
use adverb_sys::range_lock;
use adverb_verbs::{Error, QpNumber, Result};

use super::abi::Mad;

/// A class of MADs. Each has a file on each port.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Class {
    number: u8,
    version: u8,
    oui: u32,
}

/// An agent's claim to the requests of a class that have certain methods.
pub struct Server {
    class: Class,
    methods: u128,
    _locks: PrivateFd,
}

impl Class {
    pub fn new(number: u8, version: u8, oui: u32) -> Self {
        Self { number, version, oui: if Mad::has_oui(number) { oui } else { 0 } }
    }

    fn of(mad: &Mad) -> Self {
        Self::new(mad.class, mad.class_version, mad.oui())
    }

    fn open(self, port: &Path, create: bool) -> io::Result<PrivateFd> {
        let Self { number, version, oui } = self;
        let path = port.join(format!("class-{number:02x}-{version}-{oui:06x}"));
        let mut options = fs::File::options();
        PrivateFd::open(|| options.write(true).create(create).open(path).map(Into::into))
    }
}

impl Server {
    /// `port` is the port's directory.
    pub fn claim(port: &Path, class: Class, methods: u128, qp: QpNumber) -> Result<Self> {
        let failed = |error| Error::system("registering a MAD agent", error);
        let locks = class.open(port, true).map_err(failed)?;
        for method in (0..128).filter(|method| methods >> method & 1 != 0) {
            let start = place(method).start;
            if !range_lock::try_lock(&locks, start..start + u64::from(qp.0)).map_err(failed)? {
                return Err(Error::invalid(format!(
                    "another agent on this port serves method {method:#x} of class {:#x}",
                    class.number
                )));
            }
        }
        Ok(Self { class, methods, _locks: locks })
    }

    /// The QP that a request goes to on a port.
    pub fn find(port: &Path, request: &Mad) -> Option<QpNumber> {
        let file = Class::of(request).open(port, false).ok()?;
        let lock = range_lock::find(&file, place(request.method)).ok()??;
        Some(QpNumber((lock.end - lock.start) as u32))
    }

    pub fn takes(&self, request: &Mad) -> bool {
        self.class == Class::of(request) && self.methods >> (request.method & 0x7f) & 1 != 0
    }
}

/// There is room for any QP number, and for a gap that keeps neighbours from merging.
fn place(method: u8) -> Range<u64> {
    u64::from(method) << 25..(u64::from(method) + 1) << 25
}
