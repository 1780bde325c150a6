//! Times the subjects of a row in turn, round after round.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::case;
use crate::floors::Floor;
use crate::process::{Cores, Running};
use crate::row::{Conditions, Row, Subject};
use crate::traffic::Site;
use crate::ucx::Ucx;

/// A cache line takes longer than this between cores that share no cache, in seconds.
const FAR: f64 = 120e-9;
/// A round is repeated if the distance between the cores changed by this factor during it.
const MOVED: f64 = 1.6;

/// The programs to time, and how.
#[derive(Clone)]
pub struct Bench {
    /// The `adverb` program.
    pub adverb: PathBuf,
    /// The build of this program that times the Rust API.
    pub player: PathBuf,
    /// The program that holds the C cases.
    pub cases: PathBuf,
    /// The program that MPI's ranks run.
    pub ranks: PathBuf,
    /// The installations of UCX. The first is the one that runs on adverb.
    pub ucx: Vec<Ucx>,
    /// Where the two sides run.
    pub cores: Cores,
    /// How many times a row is measured.
    pub rounds: usize,
    /// How long one measurement should last.
    pub duration: Duration,
    /// Whether to print each command and round.
    pub verbose: bool,
    /// Another build, which takes the place of each row's peer and floor.
    pub other_build: Option<Box<Bench>>,
    /// Those of the row that is being measured.
    pub conditions: Conditions,
}

/// Where the host has put the two cores.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Placement {
    /// They share a cache.
    Near,
    /// They do not.
    Far,
}

/// The work in one measurement.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Load {
    /// The bytes in a message.
    pub size: u64,
    /// The number of operations.
    pub count: u64,
}

/// The figures of a row's subjects, taken back to back.
#[derive(Clone, Debug, Serialize)]
pub struct Round {
    /// The subject's figure.
    pub figure: f64,
    /// The best peer's name and figure.
    pub peer: Option<(String, f64)>,
    /// The floor's name and figure.
    pub floor: Option<(String, f64)>,
    /// The seconds that a cache line took between the cores, before and after.
    pub core_distance: [f64; 2],
}

impl Round {
    /// The subject's figure over the peer's.
    pub fn ratio(&self) -> Option<f64> {
        self.peer.as_ref().map(|(_, peer)| self.figure / peer)
    }

    /// Where the cores were, unless they moved.
    pub fn placement(&self) -> Option<Placement> {
        let placement = if self.core_distance[1] > FAR { Placement::Far } else { Placement::Near };
        (!self.cores_moved()).then_some(placement)
    }

    fn cores_moved(&self) -> bool {
        let [before, after] = self.core_distance;
        before.max(after) > MOVED * before.min(after)
    }
}

impl Bench {
    /// Measures a row. A round in which the cores moved is repeated, up to twice the rounds in
    /// all; its figures play no part in that choice. What is not timed is measured once.
    pub fn measure(&self, row: &Row) -> Result<Vec<Round>> {
        let mut spinner = Command::new("sh");
        spinner.args(["-c", "while :; do :; done"]);
        let start = || Running::start(self, spinner, Some(self.cores.server));
        let _neighbour = row.conditions.with_neighbour.then(start).transpose()?;
        self.under(row.conditions).rounds(row)
    }

    fn under(&self, conditions: Conditions) -> Self {
        let other_build = self.other_build.as_ref().map(|other| Box::new(other.under(conditions)));
        Self { conditions, other_build, ..self.clone() }
    }

    fn rounds(&self, row: &Row) -> Result<Vec<Round>> {
        let (peers, floor) = match &self.other_build {
            Some(other) => (other.entrants(row, Some(row.subject)), Vec::new()),
            None => {
                (self.entrants(row, row.peer), self.entrants(row, row.floor.map(Subject::Floor)))
            }
        };
        let mut entrants =
            Entrants { subject: self.entrants(row, Some(row.subject)), peers, floor };
        let (wanted, mut spare) =
            if row.unit.is_timed() { (self.rounds, self.rounds) } else { (1, 0) };
        let mut rounds = Vec::new();
        while rounds.len() < wanted {
            let round = self.round(row, &mut entrants, rounds.len() % 2 == 1)?;
            if self.verbose {
                eprintln!("  {round:?}");
            }
            if round.cores_moved() && spare > 0 {
                spare -= 1;
            } else {
                rounds.push(round);
            }
        }
        Ok(rounds)
    }

    /// `adverb run OPTIONS --`, awaiting its program.
    pub fn adverb_run(&self, options: &[&str]) -> Command {
        let mut command = Command::new(&self.adverb);
        command.arg("run").args(options).arg("--");
        if self.conditions.on_the_heap {
            // Under any limit on addresses, adverb leaves allocation to the C library.
            command.args(["prlimit", "--as=1000000000000000"]);
        }
        command
    }

    /// The subject runs in the middle, next to a peer, and every other round runs backwards.
    fn round(&self, row: &Row, entrants: &mut Entrants<'_>, backwards: bool) -> Result<Round> {
        let Entrants { subject, peers, floor } = entrants;
        let half = peers.len() / 2;
        let (early, late) = peers.split_at_mut(half);
        let mut order: Vec<_> = [early, subject, late, floor].into_iter().flatten().collect();
        if backwards {
            order.reverse();
        }
        let before = self.core_distance()?;
        order.into_iter().try_for_each(Entrant::run)?;
        let core_distance = [before, self.core_distance()?];

        let figure = |entrant: &Entrant<'_>| row.unit.figure(row.size, entrant.cost);
        let best = |entrants: &[Entrant<'_>]| {
            let best = entrants.iter().min_by(|a, b| a.cost.total_cmp(&b.cost))?;
            Some((best.label.clone(), figure(best)))
        };
        let (peer, floor) = (best(peers), best(floor));
        Ok(Round { figure: figure(&subject[0]), peer, floor, core_distance })
    }

    /// The least of a few short probes, since other work can only lengthen one.
    fn core_distance(&self) -> Result<f64> {
        let probe = || Floor::CacheLine.time(self.cores, Load { size: 8, count: 5_000 });
        Ok(probe()?.min(probe()?).min(probe()?))
    }

    fn entrants(&self, row: &Row, subject: Option<Subject>) -> Vec<Entrant<'_>> {
        let size = row.size;
        let mtu = match subject {
            Some(Subject::PerftestBetween(_, mtu) | Subject::UcxBetween(_, mtu)) => Some(mtu),
            _ => None,
        };
        match subject {
            None => Vec::new(),
            Some(Subject::Perftest(test) | Subject::PerftestBetween(test, _)) => {
                let time = move |load| test.time(self, mtu, load);
                let time = self.paced_from(guess(mtu.is_some(), size), size, time);
                vec![Entrant::new(format!("`{}`", test.command), time)]
            }
            Some(Subject::Ucx(test) | Subject::UcxBetween(test, _)) => {
                Vec::from_iter(self.ucx.iter().map(|ucx| {
                    let time = move |load| ucx.time(self, test, mtu, load);
                    let time = self.paced_from(guess(mtu.is_some(), size), size, time);
                    Entrant::new(format!("{} `{test}`", ucx.label), time)
                }))
            }
            Some(Subject::PerftestInCluster(test)) => {
                let time = move |load| test.time_in_cluster(self, load);
                vec![Entrant::new(
                    "a cluster".into(),
                    self.paced_from(guess(true, size), size, time),
                )]
            }
            Some(Subject::UcxOnAdverb(test, on)) => {
                let time = move |load| self.ucx[0].time_on_adverb(self, test, on, load);
                let label = if on.devx { format!("`{test}`") } else { "without DEVX".into() };
                vec![Entrant::new(label, self.paced_from(10.0 * first_guess(size), size, time))]
            }
            Some(Subject::KernelPerftest(test)) => {
                // It may be in an emulated guest, where the usual guess would last minutes.
                let time = self.paced_from(1e-3, size, move |load| test.time_on_kernel(self, load));
                vec![Entrant::new("the kernel's device".into(), time)]
            }
            Some(Subject::Mpi(transport, work)) => {
                vec![Entrant::new(transport.label().into(), move || {
                    transport.time(self, work, size)
                })]
            }
            Some(Subject::Floor(floor)) => {
                let time = self.paced(size, move |load| floor.time(self.cores, load));
                vec![Entrant::new(floor.label().into(), time)]
            }
            Some(Subject::Case { name, label }) => {
                vec![Entrant::new(label.into(), move || {
                    case::figure(self, case::command(self, name, size))
                })]
            }
            Some(Subject::BareCase(name)) => {
                vec![Entrant::new("without adverb".into(), move || {
                    case::figure(self, case::bare_command(self, name))
                })]
            }
            Some(Subject::Traffic(traffic)) => {
                let is_remote = matches!(traffic.site, Site::Network(_));
                let time = move |load| traffic.time(self, load);
                let time = self.paced_from(guess(is_remote, size), size, time);
                vec![Entrant::new(traffic.interface.label(), time)]
            }
            Some(Subject::StartUp { arguments, prints }) => {
                vec![Entrant::new("adverb".into(), move || case::start_up(self, arguments, prints))]
            }
        }
    }

    /// Gives each run the count that would have made the last one fill the duration. The first
    /// count comes from a guess, which saves a trial run.
    fn paced(&self, size: u64, time: impl Fn(Load) -> Result<f64>) -> impl FnMut() -> Result<f64> {
        self.paced_from(first_guess(size), size, time)
    }

    fn paced_from(
        &self,
        mut seconds: f64,
        size: u64,
        time: impl Fn(Load) -> Result<f64>,
    ) -> impl FnMut() -> Result<f64> {
        move || {
            let count = (self.duration.as_secs_f64() / seconds) as u64;
            seconds = time(Load { size, count: count.max(16) })?;
            Ok(seconds)
        }
    }
}

/// The seconds that a message may take on one host.
fn first_guess(size: u64) -> f64 {
    0.5e-6 + size as f64 / 20e9
}

/// The same, on one host or between two.
fn guess(is_remote: bool, size: u64) -> f64 {
    if is_remote { 10e-6 + size as f64 / 4e9 } else { first_guess(size) }
}

struct Entrants<'a> {
    subject: Vec<Entrant<'a>>,
    peers: Vec<Entrant<'a>>,
    floor: Vec<Entrant<'a>>,
}

/// One thing being measured, with its latest result.
struct Entrant<'a> {
    label: String,
    measure: Box<dyn FnMut() -> Result<f64> + 'a>,
    /// What an operation cost, which is seconds unless the row's unit is not about time.
    cost: f64,
}

impl<'a> Entrant<'a> {
    fn new(label: String, measure: impl FnMut() -> Result<f64> + 'a) -> Self {
        Self { label, measure: Box::new(measure), cost: f64::NAN }
    }

    fn run(&mut self) -> Result<()> {
        self.cost = (self.measure)()?;
        Ok(())
    }
}
