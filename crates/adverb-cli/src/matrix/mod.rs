//! `adverb matrix`: one program on every family.

#[cfg(test)]
mod features;
mod target;
mod trial;

use std::env;
use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode};
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use adverb_families::Nic;
use adverb_nic::{Config, Link};
use anyhow::{Context, Result, ensure};
use clap::{Args, ValueHint};
use serde_json::{Value, json};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use self::target::Target;
pub use self::target::link_of;
use self::trial::Trial;
use crate::options::Options;
use crate::output::{print, printable};
use crate::stock::Driver;
use crate::values::one_of;

/// The arguments of `adverb matrix`.
#[derive(Args)]
pub struct Arguments {
    /// Only these families, with commas between [default: all]
    #[arg(long, value_name = "NIC", value_delimiter = ',')]
    #[arg(value_parser = one_of(Nic::WORDS, Nic::from_str))]
    nic: Vec<Nic>,

    /// Only these kinds of port, with commas between [default: all]
    #[arg(long, value_name = "KIND", value_delimiter = ',')]
    #[arg(value_parser = one_of(Link::WORDS, Link::from_str))]
    link: Vec<Link>,

    /// Whose drivers run on the models [default: rust] [env: ADVERB_DRIVER]
    #[arg(long, value_name = "WHOSE", value_parser = one_of(Driver::WORDS, Driver::from_str))]
    driver: Option<Driver>,

    /// Be as awkward as verbs allows [env: ADVERB_STRICT]
    #[arg(long)]
    strict: bool,

    /// The time limit of each run
    #[arg(long, short, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    timeout: Duration,

    /// Print JSON, with every refusal and the end of each run's output
    #[arg(long)]
    json: bool,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    #[arg(value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

/// Runs the program on each device, and prints each outcome as it comes.
pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    let driver = arguments.driver.map_or_else(Driver::from_env, Ok)?;
    let targets = arguments.targets(driver)?;
    // Otherwise a mistake in a variable would fail every run.
    Options::default().insight()?;
    if let Some(status) = crate::run::refuse(&arguments.command[0]) {
        return Ok(status);
    }
    let signal = catch_signals()?;
    if !arguments.json {
        print(row(["NIC", "LINK", "RESULT", "SECONDS", "WHY"]))?;
    }
    let (mut results, mut has_failed) = (Vec::new(), false);
    for target in &targets {
        let trial = Trial::run(arguments.command(target, driver)?, arguments.timeout, &signal)?;
        if let signal @ 1.. = signal.load(Ordering::Relaxed) {
            signal_hook::low_level::emulate_default_handler(signal as i32)?;
        }
        has_failed |= !trial.has_passed();
        match arguments.json {
            true => results.push(to_json(target, &trial)),
            false => print(to_row(target, &trial))?,
        }
    }
    if arguments.json {
        print(format!("{:#}\n", json!({ "driver": driver.to_string(), "results": results })))?;
    }
    Ok(u8::from(has_failed).into())
}

impl Arguments {
    fn targets(&self, driver: Driver) -> Result<Vec<Target>> {
        ensure!(!self.nic.contains(&Nic::Host), "--nic host is no model: use `adverb run` for it");
        let mut targets = Target::all(&Config::default())?;
        targets.retain(|Target { nic, link, .. }| {
            (self.nic.is_empty() || self.nic.contains(nic))
                && (self.link.is_empty() || link.is_some_and(|link| self.link.contains(&link)))
                && (driver, *nic) != (Driver::Stock, Nic::Soft)
        });
        ensure!(!targets.is_empty(), "none of those families has such a link and driver");
        Ok(targets)
    }

    fn command(&self, target: &Target, driver: Driver) -> Result<Command> {
        let mut command = Command::new(env::current_exe().context("finding this program")?);
        command.arg("run").args(target.options()).arg(format!("--driver={driver}"));
        command.args(self.strict.then_some("--strict")).arg("--").args(&self.command);
        Ok(command)
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let limit =
        text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    limit.filter(|limit| !limit.is_zero()).ok_or("it must be a number of seconds above 0")
}

/// The program has its own process group, so the terminal's signals do not reach it. This records
/// the signal that this process gets instead.
fn catch_signals() -> Result<Arc<AtomicUsize>> {
    let caught = Arc::new(AtomicUsize::new(0));
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register_usize(signal, caught.clone(), signal as usize)?;
    }
    Ok(caught)
}

fn row([nic, link, verdict, seconds, reason]: [&str; 5]) -> String {
    format!("{nic:<8} {link:<6} {verdict:<9} {seconds:>7}  {reason}").trim_end().to_owned() + "\n"
}

fn to_row(target: &Target, trial: &Trial) -> String {
    let link = target.link.map_or("-".into(), |link| link.to_string());
    let reason = printable(&trial.reason().unwrap_or_default());
    let seconds = format!("{:.1}", trial.duration.as_secs_f64());
    row([&target.nic.to_string(), &link, trial.verdict(), &seconds, &reason])
}

fn to_json(target: &Target, trial: &Trial) -> Value {
    json!({
        "nic": target.nic.to_string(),
        "link": target.link.map(|link| link.to_string()),
        "result": trial.verdict(),
        "status": trial.status.and_then(|status| status.code()),
        "signal": trial.status.and_then(|status| status.signal()),
        "seconds": trial.duration.as_secs_f64(),
        "reason": trial.reason(),
        "bytes": trial.usage.bytes,
        "progress": trial.usage.progress,
        "refusals": trial.refusals,
        "output": trial.output,
    })
}
