//! Runs what perftest cannot measure: the C cases, and the start of a program.

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::measure::Bench;
use crate::process::{self, Running};

/// A case in `crates/adverb-tests/c/benchmark`, which paces and pins itself.
pub fn command(bench: &Bench, name: &str, size: u64) -> Command {
    let mut command = bench.adverb_run(&[]);
    command.arg(&bench.cases);
    configured(command, bench, name, size)
}

/// The same without adverb.
pub fn bare_command(bench: &Bench, name: &str) -> Command {
    configured(Command::new(&bench.cases), bench, name, 0)
}

fn configured(mut command: Command, bench: &Bench, name: &str, size: u64) -> Command {
    command.arg(name).envs([
        ("BENCHMARK_BYTES", size.to_string()),
        ("BENCHMARK_SECONDS", bench.duration.as_secs_f64().to_string()),
        ("BENCHMARK_CLIENT_CORE", bench.cores.client.to_string()),
        ("BENCHMARK_SERVER_CORE", bench.cores.server.to_string()),
    ]);
    command
}

/// Runs a program that prints its own figure.
pub fn figure(bench: &Bench, command: Command) -> Result<f64> {
    let output = run(bench, command)?;
    let figure = output.lines().find_map(|line| line.strip_prefix("figure ")?.parse().ok());
    figure.with_context(|| format!("no figure in {output:?}"))
}

/// The mean seconds that `adverb ARGUMENTS` takes, after a run that unpacks the libraries.
pub fn start_up(bench: &Bench, arguments: &str, prints: &str) -> Result<f64> {
    const RUNS: u32 = 20;
    let launch = || {
        let mut command = Command::new(&bench.adverb);
        command.args(arguments.split(' '));
        let output = run(bench, command)?;
        ensure!(output.contains(prints), "no {prints} in {output:?}");
        Ok(())
    };
    launch()?;
    let start = Instant::now();
    (0..RUNS).try_for_each(|_| launch())?;
    Ok((start.elapsed() / RUNS).as_secs_f64())
}

/// Runs a program to its end, and returns what it printed.
pub fn run(bench: &Bench, command: Command) -> Result<String> {
    let mut program = [Running::start(bench, command, None)?];
    process::wait(bench, &mut program)?;
    program[0].output()
}
