//! One line of the results: what to time, beside what, and what to reach.

use rustix::process::geteuid;
use serde::Serialize;

use crate::floors::Floor;
use crate::mpi::Transport;
use crate::perftest::Perftest;
use crate::traffic::{Site, Traffic};
use crate::ucx::OnAdverb;
use crate::unit::{self, Unit};

/// One line of the results.
#[derive(Clone, Copy)]
pub struct Row {
    /// The heading that it is printed under. It names the kind of memory.
    pub table: &'static str,
    /// Its name, less the size.
    pub stem: &'static str,
    /// What it measures.
    pub title: &'static str,
    /// In a grid, its column. The rows with one title share a line.
    pub column: Option<&'static str>,
    /// The bytes in a message, or zero where there is none.
    pub size: u64,
    /// The unit of its figures.
    pub unit: Unit,
    /// What is being judged.
    pub subject: Subject,
    /// What the ratio is to.
    pub peer: Option<Subject>,
    /// What the machine could do at best, unless that is the peer.
    pub floor: Option<Floor>,
    /// What it has to reach.
    pub must: Option<Target>,
    /// What tuning aims at.
    pub goal: Option<Target>,
    /// What it runs under.
    pub conditions: Conditions,
}

/// What all the subjects of a row run under.
#[derive(Clone, Copy, Default)]
pub struct Conditions {
    /// Whether page-aligned allocations come from the heap, as those of `malloc` do.
    pub on_the_heap: bool,
    /// Whether another process spins on one of the cores meanwhile.
    pub with_neighbour: bool,
}

/// Something that can be timed.
#[derive(Clone, Copy)]
pub enum Subject {
    /// A perftest program on adverb.
    Perftest(Perftest),
    /// The `ucx_perftest` test of this name, over shared memory.
    Ucx(&'static str),
    /// The same on one of adverb's devices.
    UcxOnAdverb(&'static str, OnAdverb),
    /// The work of this name between two ranks of Open MPI.
    Mpi(Transport, &'static str),
    /// A perftest program without adverb.
    KernelPerftest(Perftest),
    /// A perftest program between two hosts, whose network has this MTU.
    PerftestBetween(Perftest, u32),
    /// The same for UCX, over TCP.
    UcxBetween(&'static str, u32),
    /// A perftest program between two hosts of `adverb cluster`.
    PerftestInCluster(Perftest),
    /// A bare mechanism.
    Floor(Floor),
    /// A C case, and what to call it when it is a peer.
    Case { name: &'static str, label: &'static str },
    /// The C case of this name, without adverb.
    BareCase(&'static str),
    /// `adverb` with these arguments, and what that must print.
    StartUp { arguments: &'static str, prints: &'static str },
    /// Traffic from a C case, or from Rust.
    Traffic(Traffic),
}

/// A figure to reach.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// This multiple of the peer's figure.
    Ratio(f64),
    /// This figure, in the row's unit.
    Figure(f64),
}

impl Row {
    /// The name that filters match, such as `send-bw/64KiB`.
    pub fn name(&self) -> String {
        match self.size {
            0 => self.stem.to_owned(),
            size => format!("{}/{}", self.stem, unit::size(size)),
        }
    }

    /// Whether it runs only when it is named: it needs a device of the kernel's, or else root,
    /// which this process is not.
    pub fn must_be_named(&self) -> bool {
        let needs_root = matches!(self.subject, Subject::Traffic(it) if it.site == Site::Users);
        matches!(self.peer, Some(Subject::KernelPerftest(_))) || needs_root && !geteuid().is_root()
    }

    /// Adds a peer.
    pub fn beside(self, peer: Subject) -> Self {
        Self { peer: Some(peer), ..self }
    }

    /// Adds a floor.
    pub fn floor(self, floor: Floor) -> Self {
        Self { floor: Some(floor), ..self }
    }

    /// Adds what it has to reach.
    pub fn must(self, must: Target) -> Self {
        Self { must: Some(must), ..self }
    }

    /// Adds what tuning aims at.
    pub fn goal(self, goal: Target) -> Self {
        Self { goal: Some(goal), ..self }
    }

    /// A copy for each message size.
    pub fn at(self, sizes: &[u64]) -> Vec<Self> {
        sizes.iter().map(|&size| Self { size, ..self }).collect()
    }
}

/// The heading and the conditions that the rows made from it share.
pub struct Table {
    /// It names the kind of memory.
    pub heading: &'static str,
    conditions: Conditions,
}

impl Table {
    /// One with the default conditions.
    pub const fn new(heading: &'static str) -> Self {
        Self { heading, conditions: Conditions { on_the_heap: false, with_neighbour: false } }
    }

    /// Gives its programs heap memory.
    pub const fn on_the_heap(mut self) -> Self {
        self.conditions.on_the_heap = true;
        self
    }

    /// Runs its rows beside a busy process.
    pub const fn with_neighbour(mut self) -> Self {
        self.conditions.with_neighbour = true;
        self
    }

    /// A row with no size, peer, floor or target yet.
    pub fn row(
        &self,
        stem: &'static str,
        title: &'static str,
        unit: Unit,
        subject: Subject,
    ) -> Row {
        let (column, peer, floor, must, goal) = Default::default();
        let Self { heading: table, conditions } = *self;
        Row {
            table,
            stem,
            title,
            column,
            size: 0,
            unit,
            subject,
            peer,
            floor,
            must,
            goal,
            conditions,
        }
    }
}
