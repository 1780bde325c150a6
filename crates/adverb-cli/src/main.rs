//! The `adverb` program.

mod bundle;
mod exports;
#[cfg(test)]
mod functions;
mod launch;
mod options;
mod run;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// The exit status when adverb itself fails, as with env(1) and timeout(1).
const FAILED: u8 = 125;

/// RDMA verbs with no hardware, kernel module or root.
#[derive(Parser)]
#[command(name = "adverb", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a program with a software RDMA NIC
    Run(run::Arguments),
    /// Print the same settings as shell exports, for CI jobs and mpirun
    Env(options::Options),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Run(arguments) => run::main(&arguments),
        Command::Env(options) => exports::main(&options),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("adverb: {error:#}");
        FAILED.into()
    })
}
