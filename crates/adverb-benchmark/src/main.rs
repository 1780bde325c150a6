//! Times adverb beside its peers and the machine's floors. `scripts/benchmark` runs it.
//!
//! Where a host places two virtual cores can change a result four-fold within a minute. So each
//! round times all the subjects of a row back to back, and the median of the rounds' ratios is
//! reported for each placement.

mod api;
mod busy;
mod case;
mod floors;
mod hosts;
mod measure;
mod mpi;
mod perftest;
mod plot;
mod process;
mod report;
mod row;
mod rows;
mod traffic;
mod ucx;
mod unit;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::measure::Bench;
use crate::process::Cores;
use crate::row::Row;
use crate::ucx::Ucx;

/// Times adverb beside UCX and the machine's floors, and prints the ratios.
///
/// The exit status is 1 if a row could not be measured. A missed target is only reported. A timed
/// row gets no verdict if other work is using the cores when it ends.
#[derive(Parser)]
#[command(name = "scripts/benchmark")]
struct Arguments {
    /// Run the rows whose names start with one of these, such as send-bw or send-lat/8B
    /// [default: the rows that have a Must]
    filters: Vec<String>,
    /// Run every row that needs no device of the kernel's. Those between users run only for root
    #[arg(short, long, conflicts_with = "filters")]
    all: bool,
    /// List the rows' names, and run nothing
    #[arg(long)]
    list: bool,
    /// How many times to measure each row
    #[arg(short, long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// How long one measurement should last, in milliseconds
    #[arg(short, long, default_value_t = 250, value_name = "MS")]
    time: u64,
    /// Print JSON, with every round, in place of Markdown
    #[arg(long)]
    json: bool,
    /// Also draw the one-host rows that are set beside UCX, as SVG
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Print each round, and each command, on stderr
    #[arg(short, long)]
    verbose: bool,
    /// Where UCX is installed; given several times, each round takes the best
    #[arg(long, default_value = "/usr", value_name = "PREFIX")]
    ucx: Vec<PathBuf>,
    /// The program to time [default: the adverb beside this program]
    #[arg(long, value_name = "FILE")]
    adverb: Option<PathBuf>,
    /// Compare each row with another build, whose target/release this is, and not with its peer
    #[arg(long, value_name = "DIRECTORY")]
    beside: Option<PathBuf>,
    /// The two cores to run on [default: the first two that are allowed]
    #[arg(long, value_name = "A,B")]
    cores: Option<Cores>,
    /// Be the two processes of one measurement of the Rust API
    #[arg(long, hide = true)]
    play: Option<String>,
}

fn main() -> Result<ExitCode> {
    let arguments = Arguments::parse();
    if let Some(play) = &arguments.play {
        println!("figure {}", serde_json::from_str::<api::Play>(play)?.time()?);
        return Ok(ExitCode::SUCCESS);
    }
    let mut rows = match arguments.filters.as_slice() {
        [] if arguments.list => rows::all(),
        [] => {
            let is_wanted =
                |row: &Row| !row.must_be_named() && (arguments.all || row.must.is_some());
            rows::all().into_iter().filter(is_wanted).collect()
        }
        filters => select(filters)?,
    };
    if arguments.list {
        rows.iter().for_each(|row| println!("{:<40}{}", row.name(), row.title));
        return Ok(ExitCode::SUCCESS);
    }
    let own_path = std::env::current_exe().context("finding this program")?;
    let mut bench = arguments.bench(own_path)?;
    if let Some(directory) = &arguments.beside {
        let (adverb, player) = (directory.join("adverb"), directory.join("adverb-benchmark"));
        let other = Bench { adverb, player, ..arguments.bench(bench.player.clone())? };
        bench.other_build = Some(Box::new(other));
        rows.iter_mut().for_each(|row| (row.must, row.goal) = (None, None));
    }
    let outcomes: Vec<_> = rows.iter().map(|row| report::Outcome::of(&bench, row)).collect();
    if arguments.json {
        println!("{}", serde_json::to_string_pretty(&outcomes)?);
    } else {
        print!("{}", report::markdown(&outcomes));
    }
    if let Some(path) = &arguments.plot {
        plot::draw(path, &rows, &outcomes)
            .with_context(|| format!("drawing {}", path.display()))?;
    }
    Ok(ExitCode::from(u8::from(outcomes.iter().any(report::Outcome::failed))))
}

impl Arguments {
    fn bench(&self, own_path: PathBuf) -> Result<Bench> {
        Ok(Bench {
            adverb: self.adverb.clone().unwrap_or_else(|| own_path.with_file_name("adverb")),
            cases: own_path.with_file_name("benchmark"),
            ranks: own_path.with_file_name("benchmark-ranks"),
            ucx: self.ucx.iter().map(|prefix| Ucx::find(prefix)).collect::<Result<_>>()?,
            cores: self.cores.map_or_else(Cores::first_two, Ok)?,
            rounds: self.rounds as usize,
            duration: Duration::from_millis(self.time),
            verbose: self.verbose,
            player: own_path,
            other_build: None,
            conditions: Default::default(),
        })
    }
}

fn select(filters: &[String]) -> Result<Vec<Row>> {
    let matches = |row: &Row, filter: &String| {
        row.name().to_lowercase().starts_with(&filter.trim().to_lowercase())
    };
    let mut rows = rows::all();
    for filter in filters {
        let found = rows.iter().any(|row| matches(row, filter));
        ensure!(found, "no row's name starts with {filter:?}; --list shows them");
    }
    rows.retain(|row| filters.iter().any(|filter| matches(row, filter)));
    Ok(rows)
}
