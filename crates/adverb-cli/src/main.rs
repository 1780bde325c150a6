//! The `adverb` program.

mod bench;
mod bundle;
mod cluster;
mod doctor;
mod exports;
#[cfg(test)]
mod functions;
mod help;
mod inspect;
mod launch;
mod matrix;
mod options;
mod output;
#[cfg(test)]
mod pages;
mod program;
mod run;
mod signals;
mod sigpipe;
mod stock;
mod sysfs;
mod test;
mod usage;
mod values;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// The exit status when adverb itself fails, as with env(1) and timeout(1).
const FAILED: u8 = 125;

/// RDMA verbs with no hardware, kernel module or root
///
/// `adverb run -- PROGRAM` gives an unmodified verbs program a software RDMA NIC, named adverb0.
/// Programs that one user starts in this way reach each other. A verb or a work request that fails
/// is explained once on stderr.
#[derive(Parser)]
#[command(name = "adverb", version, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a program with a software RDMA NIC
    ///
    /// adverb becomes PROGRAM, so its exit status, signals and output are its own. If PROGRAM does
    /// not start, the status is 127 when it was not found, 126 when it cannot run with the NIC, and
    /// 125 when adverb itself failed.
    Run(run::Arguments),
    /// Run a command on a fabric of its own, and fail unless it used the NIC
    ///
    /// Many programs fall back to TCP when they find no device, and still succeed. After COMMAND
    /// ends, this prints the bytes, queue pairs and errors. The status is COMMAND's if that failed,
    /// and else 1 if too little crossed the NIC or --strict found something.
    Test(test::Arguments),
    /// Print shell exports that give programs the NIC, for CI jobs and mpirun
    ///
    /// After `eval "$(adverb env)"`, every program that the shell starts has the NIC.
    Env(options::Options),
    /// Run a command on the first of several hosts, all on this machine
    ///
    /// The hosts are node1 to nodeN. Each has its own addresses, network, /dev/shm and fabric, and
    /// every program on them has the NIC. `adverb on`, ssh and mpirun reach the other hosts. The
    /// cluster ends with COMMAND, and takes its status.
    Cluster(cluster::Arguments),
    /// Inside a cluster, run a command on one of its hosts
    ///
    /// adverb becomes COMMAND, so its input, output, signals and status are its own. As with ssh,
    /// a command in one pair of quotes is a line for the shell, and the status is 255 if the host
    /// has crashed.
    On(cluster::on::Arguments),
    /// Time latency and bandwidth between two processes
    Bench(bench::Arguments),
    /// Run a test on every NIC family, and tabulate the outcomes
    ///
    /// PROGRAM runs once for each family and link, in turn, each time in a fabric of its own. Where
    /// it fails, the table gives the first verb that was refused, and why. The status is 1 if it
    /// failed anywhere.
    Matrix(matrix::Arguments),
    /// Show what this machine allows, and which data paths are in use
    Doctor(options::Options),
    /// Watch the running programs: their queue pairs, queues, rates and last errors
    Top(inspect::top::Arguments),
    /// Print the state of the running programs once, as text or JSON
    Stat(inspect::stat::Arguments),
    /// Print the path of a sysfs that has the devices, for programs that make their own system calls
    ///
    /// Such a program, as those in Go are, does not see the devices under /sys. Give it this path
    /// instead, as in `node_exporter --path.sysfs="$(adverb sysfs)"`. A process in the background
    /// keeps the files fresh, until the terminal's session ends or the fabric is removed.
    Sysfs(sysfs::Arguments),
    /// Make a port, a queue pair, a device or a host fail under the running programs
    ///
    /// The programs get the asynchronous events that hardware would give them. The status is 1 if
    /// there was nothing to fail.
    Inject(inspect::inject::Arguments),
    #[command(hide = true)]
    BenchSide(bench::side::Arguments),
    /// Print the completions for a shell
    Completions(help::Completions),
    /// Write the manual pages
    Manual(help::Manual),
}

fn main() -> ExitCode {
    if cluster::ssh::is_this_program() {
        return cluster::ssh::main();
    }
    let outcome = match Cli::parse().command {
        Command::Run(arguments) => run::main(&arguments),
        Command::Test(arguments) => test::main(&arguments),
        Command::Env(options) => exports::main(&options),
        Command::Cluster(arguments) => cluster::main(&arguments),
        Command::On(arguments) => cluster::on::main(&arguments),
        Command::Bench(arguments) => bench::main(&arguments),
        Command::Matrix(arguments) => matrix::main(&arguments),
        Command::Doctor(options) => doctor::main(&options),
        Command::Top(arguments) => inspect::top::main(&arguments),
        Command::Stat(arguments) => inspect::stat::main(&arguments),
        Command::Sysfs(arguments) => sysfs::main(&arguments),
        Command::Inject(arguments) => inspect::inject::main(&arguments),
        Command::BenchSide(arguments) => bench::side::main(&arguments),
        Command::Completions(arguments) => help::completions(&arguments, Cli::command()),
        Command::Manual(arguments) => help::manual(&arguments, Cli::command()),
    };
    outcome.unwrap_or_else(|error| {
        output::complain(format_args!("{error:#}"));
        FAILED.into()
    })
}
