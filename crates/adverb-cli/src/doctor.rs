//! `adverb doctor`: what this machine allows, and which data paths are in use.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;
use std::{fmt, fs, thread};

use adverb_nic::{Config, Direct, SoftDevice};
use adverb_verbs::provider::Device;
use anyhow::{Context, Result};

use crate::bench::{Operation, Pace, Pair, Work};
use crate::bundle::BUNDLE;
use crate::options::Options;

/// One size for each data path.
const TRIAL_SIZES: [u32; 2] = [8, 1 << 20];

/// What a check found.
enum Finding {
    /// All is well.
    Good(String),
    /// Programs run, but with less speed or fewer features.
    Limited(String),
    /// Programs cannot run.
    Broken(String),
}

/// Prints each finding, and fails if programs cannot run.
pub fn main(options: &Options) -> Result<ExitCode> {
    let config = options.config()?;
    let probe = adverb_nic::probe(&config);
    let mut findings = vec![
        ("libraries", libraries().into()),
        (
            "fabric",
            probe.fabric.map(|()| format!("{:?}", config.fabric)).map_err(Into::into).into(),
        ),
        ("direct access", direct_access(config.direct, probe.direct.as_ref().err())),
        ("on-demand paging", on_demand_paging(&config)?),
        ("cores", cores()?),
    ];
    findings.extend(kernel_devices().map(|finding| ("kernel devices", finding)));
    if !is_broken(&findings) {
        findings.push(("trial", trial(options).into()));
    }

    let mut out = io::stdout().lock();
    let version = env!("CARGO_PKG_VERSION");
    writeln!(out, "adverb {version}, --link {} --direct {}\n", config.link, config.direct)?;
    for (name, finding) in &findings {
        writeln!(out, "{name:<18}{finding}")?;
    }
    if is_broken(&findings) {
        return Ok(ExitCode::FAILURE);
    }
    writeln!(out, "\n{}", data_paths(config.direct != Direct::Off && probe.direct.is_ok()))?;
    Ok(ExitCode::SUCCESS)
}

fn is_broken(findings: &[(&str, Finding)]) -> bool {
    findings.iter().any(|(_, finding)| matches!(finding, Finding::Broken(_)))
}

fn libraries() -> Result<String> {
    let paths = BUNDLE.unpack()?;
    let directory = paths.first().and_then(|path| path.parent()).context("there are none")?;
    Ok(format!("{directory:?}"))
}

fn direct_access(setting: Direct, refusal: Option<&adverb_verbs::Error>) -> Finding {
    match (setting, refusal) {
        (Direct::Off, _) => Finding::Limited("turned off".into()),
        (_, None) => Finding::Good("a connected peer may use /proc/PID/mem".into()),
        (Direct::Auto, Some(refusal)) => Finding::Limited(refusal.to_string()),
        (Direct::On, Some(refusal)) => Finding::Broken(format!("{refusal}; use --direct auto")),
    }
}

fn on_demand_paging(config: &Config) -> Result<Finding> {
    Ok(match SoftDevice::new(config.clone()).attributes()?.on_demand {
        Some(_) => Finding::Good("offered".into()),
        None => Finding::Limited("not offered, because process_vm_readv is refused".into()),
    })
}

fn cores() -> Result<Finding> {
    Ok(match thread::available_parallelism().context("counting the cores")?.get() {
        1 => Finding::Limited("1, so each answer waits for the scheduler".into()),
        cores => Finding::Good(cores.to_string()),
    })
}

/// Under `adverb run`, the directory is adverb's own, where each device is not a link.
fn kernel_devices() -> Option<Finding> {
    let entries = fs::read_dir("/sys/class/infiniband").ok()?.flatten();
    let links = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink()));
    let names = Vec::from_iter(links.map(|entry| format!("{:?}", entry.file_name())));
    let text = format!("{}: hidden from programs under `adverb run`", names.join(", "));
    (!names.is_empty()).then_some(Finding::Good(text))
}

fn trial(options: &Options) -> Result<String> {
    let mut pair = Pair::start(options, TRIAL_SIZES[1])?;
    for (operation, bytes) in Operation::at(&TRIAL_SIZES) {
        pair.time(Work { operation, bytes, pace: Pace::Stream }, Duration::ZERO)?;
    }
    Ok("sends, writes, reads and atomics between two processes arrived intact".into())
}

fn data_paths(is_direct: bool) -> String {
    const SERVED: &str =
        "shared rings; the target's service thread answers if its program does not";
    let small = if is_direct {
        "direct, with no help from the target; a stream moves to the rings"
    } else {
        SERVED
    };
    let paths = [
        ("sends", "shared rings"),
        ("small writes and reads", small),
        ("large writes and reads", SERVED),
        ("atomics", SERVED),
    ];
    let lines = paths.map(|(traffic, path)| format!("\n  {traffic:<24}{path}"));
    format!("Data paths, for heap memory:{}", lines.concat())
}

impl From<Result<String>> for Finding {
    fn from(outcome: Result<String>) -> Self {
        outcome.map_or_else(|error| Self::Broken(format!("{error:#}")), Self::Good)
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (verdict, text) = match self {
            Self::Good(text) => ("ok", text),
            Self::Limited(text) => ("limited", text),
            Self::Broken(text) => ("FAILED", text),
        };
        write!(f, "{verdict:<9}{text}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refused_direct_access_is_fatal_only_when_it_was_demanded() {
        let refusal = adverb_verbs::Error::invalid("no /proc");
        let finding = |setting| direct_access(setting, Some(&refusal)).to_string();
        assert_eq!(finding(Direct::Auto), "limited  no /proc");
        assert_eq!(finding(Direct::On), "FAILED   no /proc; use --direct auto");
        assert_eq!(finding(Direct::Off), "limited  turned off");
    }
}
