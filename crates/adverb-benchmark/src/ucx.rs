//! Runs UCX's own benchmark, over shared memory or between hosts over TCP.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::hosts::Hosts;
use crate::measure::{Bench, Load};
use crate::process;

/// An installation of UCX.
#[derive(Clone)]
pub struct Ucx {
    /// Its name and version.
    pub label: String,
    program: PathBuf,
}

/// How UCX uses adverb.
#[derive(Clone, Copy)]
pub struct OnAdverb {
    /// The `--nic`.
    pub nic: &'static str,
    /// The value of `UCX_TLS`.
    pub transports: &'static str,
    /// Whether it makes its queues on mlx5 by DEVX, as it does by default.
    pub devx: bool,
}

impl Ucx {
    /// The installation under `prefix`.
    pub fn find(prefix: &Path) -> Result<Self> {
        let info = prefix.join("bin/ucx_info");
        let output = Command::new(&info).arg("-v").output();
        let text = output.with_context(|| format!("running {}", info.display()))?.stdout;
        let text = String::from_utf8_lossy(&text);
        let version = text.split_whitespace().find(|word| word.starts_with(char::is_numeric));
        let version = version.with_context(|| format!("{} gave no version", info.display()))?;
        Ok(Self { label: format!("UCX {version}"), program: prefix.join("bin/ucx_perftest") })
    }

    /// The mean seconds that one operation of `test` takes: between hosts with this `mtu`, or else on one.
    pub fn time(&self, bench: &Bench, test: &str, mtu: Option<u32>, load: Load) -> Result<f64> {
        let transports = if mtu.is_some() { "tcp" } else { "sm,self" };
        self.time_under(
            bench,
            &Hosts::new(bench, mtu)?,
            || Command::new("env"),
            transports,
            test,
            load,
        )
    }

    /// The same on one of adverb's devices.
    pub fn time_on_adverb(
        &self,
        bench: &Bench,
        test: &str,
        on: OnAdverb,
        load: Load,
    ) -> Result<f64> {
        let launcher = || {
            let mut command = bench.adverb_run(&["--nic", on.nic]);
            command.envs((!on.devx).then_some(("UCX_IB_MLX5_DEVX", "n")));
            command
        };
        self.time_under(bench, &Hosts::new(bench, None)?, launcher, on.transports, test, load)
    }

    fn time_under(
        &self,
        bench: &Bench,
        hosts: &Hosts,
        launcher: impl Fn() -> Command,
        transports: &str,
        test: &str,
        Load { size, count }: Load,
    ) -> Result<f64> {
        let port = process::free_port()?;
        let side = || {
            let mut command = launcher();
            command.arg(&self.program).env("UCX_TLS", transports).args(["-p", &port.to_string()]);
            command
        };
        let mut client = side();
        let options =
            format!("{} -f -v -t {test} -s {size} -n {count} -w {}", hosts.address(), count / 10);
        client.args(options.split(' '));
        let [_, output] = hosts.serve(bench, side(), port, client)?;
        seconds(&output).with_context(|| format!("no figure in {output:?}"))
    }
}

/// Reads the overall message rate, which has more digits than the latency and is its reciprocal.
fn seconds(csv: &str) -> Option<f64> {
    let mut lines = csv.lines().skip_while(|line| !line.contains("overall_mr"));
    let column = lines.next()?.split(',').position(|name| name == "overall_mr")?;
    let rate = lines.find_map(|line| line.split(',').nth(column)?.trim().parse::<f64>().ok())?;
    Some(1.0 / rate)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_overall_rate_is_read() {
        let csv = "iterations,avg_lat,avg_mr,overall_mr\n1000,0.200,5000000,4000000\n";
        assert_eq!(super::seconds(csv), Some(0.25e-6));
    }
}
