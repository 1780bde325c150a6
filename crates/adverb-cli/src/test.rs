//! `adverb test`: runs a command, and then judges its use of the NIC.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, ExitCode, ExitStatus};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueHint};
use indicatif::HumanCount;
use rustix::process::{Pid, Signal, set_parent_process_death_signal};
use serde_json::json;
use tempfile::TempDir;

use crate::cluster::Cluster;
use crate::launch::Environment;
use crate::options::Options;
use crate::output::{complain, print, printable};
use crate::signals::{self, Signals};
use crate::usage::{Meter, Usage};
use crate::{run, values};

/// The arguments of `adverb test`.
#[derive(Args)]
#[command(mut_arg("fabric", |it| it.hide(true)))]
pub struct Arguments {
    #[command(flatten)]
    options: Options,

    /// Fail unless this much crosses the NIC, as in 64K or 1G; 0 allows none
    #[arg(long, value_name = "BYTES", default_value = "1", value_parser = values::bytes)]
    min_bytes: u64,

    /// Print the outcome as JSON, and send the command's own output to stderr
    #[arg(long)]
    json: bool,

    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    #[arg(value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

/// Runs the command and reports on it.
pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    let signals = Signals::block();
    let stage = Stage::new(&arguments.options)?;
    let environment = Environment::new(&stage.options)?;
    let (program, rest) = arguments.command.split_first().expect("clap requires a command");
    if let Some(status) = run::refuse(program) {
        return Ok(status);
    }
    let meter = Meter::start(stage.fabrics, stage.has_unseen_peers)?;

    let mut command = Command::new(program);
    environment.apply(command.args(rest));
    if arguments.json {
        command.stdout(io::stderr());
    }
    // SAFETY: it makes only system calls, and allocates nothing.
    unsafe {
        command.pre_exec(move || {
            signals.restore();
            Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
        })
    };
    let child = match command.spawn() {
        Ok(child) => Pid::from_child(&child),
        Err(error) => return Ok(run::explain_failure(program, &error)),
    };
    let status = signals.relay_until_exit(child, signals::is_from_a_process)?;

    let usage = meter.read();
    drop(stage.directory);
    let failure = failure(status, &usage, arguments.min_bytes);
    match arguments.json {
        true => print(format!("{:#}\n", to_json(status, &usage, failure.as_deref())))?,
        false => summarize(&usage, failure.as_deref()),
    }
    Ok(match status.success() {
        true => u8::from(failure.is_some()).into(),
        false => signals.end_with(status),
    })
}

/// Where the command runs: on a new fabric, or inside a cluster on those of the hosts.
struct Stage {
    options: Options,
    fabrics: Vec<PathBuf>,
    has_unseen_peers: bool,
    directory: Option<TempDir>,
}

impl Stage {
    fn new(options: &Options) -> Result<Self> {
        ensure!(!options.names_fabric(), "a test has its own fabric, so it does not take --fabric");
        ensure!(!options.nics()?.is_host(), "a test cannot count the traffic of --nic host");
        let config = options.config()?;
        if let Some(cluster) = Cluster::of_fabric(&config.fabric)? {
            let (options, fabrics) = (options.clone(), cluster.fabrics());
            return Ok(Self { options, fabrics, has_unseen_peers: false, directory: None });
        }
        let directory = TempDir::with_prefix("adverb-test-").context("making a fabric")?;
        let fabric = directory.path().join("fabric");
        Ok(Self {
            options: options.on_fabric(fabric.clone()),
            fabrics: vec![fabric],
            has_unseen_peers: config.net.is_some(),
            directory: Some(directory),
        })
    }
}

/// Why the test has failed, if it has.
fn failure(status: ExitStatus, usage: &Usage, min_bytes: u64) -> Option<String> {
    let shortfall = usage.progress.shortfall();
    if !status.success() {
        let progress = shortfall.map(|words| format!("; {words}")).unwrap_or_default();
        Some(format!("the command ended with {status}{progress}"))
    } else if usage.bytes < min_bytes {
        Some(match shortfall {
            Some(words) => format!("the command succeeded without the NIC: {words}"),
            None => format!("fewer than {} bytes crossed the NIC", HumanCount(min_bytes)),
        })
    } else {
        usage.findings.messages.first().map(|first| format!("--strict found this: {first}"))
    }
}

fn summarize(usage: &Usage, failure: Option<&str>) {
    let Usage { bytes, qps, connected_qps, errors, findings, .. } = usage;
    let findings = match findings.count {
        0 => String::new(),
        count => format!(", findings of --strict: {count}"),
    };
    complain(format_args!(
        "bytes: {}, QPs: {qps} ({connected_qps} connected), errors: {}{findings}",
        HumanCount(*bytes),
        errors.count
    ));
    if let Some(first) = errors.messages.first() {
        complain(format_args!("the first error: {}", printable(first)));
    }
    match failure {
        Some(reason) => complain(format_args!("test failed: {}", printable(reason))),
        None => complain("test passed"),
    }
}

fn to_json(status: ExitStatus, usage: &Usage, failure: Option<&str>) -> serde_json::Value {
    let mut all = json!(usage);
    all["result"] = json!(if failure.is_some() { "failed" } else { "passed" });
    all["reason"] = json!(failure);
    all["status"] = json!(status.code());
    all["signal"] = json!(status.signal());
    all
}
