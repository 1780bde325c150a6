//! Runs the unmodified perftest programs on adverb.

use std::process::Command;

use anyhow::{Context, Result};

use crate::case;
use crate::hosts::Hosts;
use crate::measure::{Bench, Load};
use crate::process::{self, Cores};

/// The longest message that is sent inline. perftest sends none so on a device that it does not
/// know, unless it is told to.
const MAX_INLINE: u64 = 64;

/// A perftest program on adverb.
#[derive(Clone, Copy)]
pub struct Perftest {
    /// The program and its options, less the size and the count.
    pub command: &'static str,
    /// Those of `adverb run`.
    pub options: &'static str,
}

impl Perftest {
    /// The mean seconds that one operation takes: between hosts with this `mtu`, or else on one.
    pub fn time(&self, bench: &Bench, mtu: Option<u32>, load: Load) -> Result<f64> {
        let hosts = Hosts::new(bench, mtu)?;
        let options =
            Vec::from_iter(self.options.split_whitespace().chain(hosts.options().to_vec()));
        self.time_under(bench, &hosts, || bench.adverb_run(&options), load)
    }

    /// The same on the kernel's first device, without adverb.
    pub fn time_on_kernel(&self, bench: &Bench, load: Load) -> Result<f64> {
        self.time_under(bench, &Hosts::new(bench, None)?, || Command::new("env"), load)
    }

    /// The same between two hosts of a cluster.
    pub fn time_in_cluster(&self, bench: &Bench, load: Load) -> Result<f64> {
        let Cores { server, client } = bench.cores;
        let script = format!(
            r#"adverb on node2 taskset -c {server} "$@" >/dev/null &
            until adverb on node2 ss -Hltn | grep -q :18515; do sleep 0.01; done
            taskset -c {client} "$@" node2; wait $!"#
        );
        let mut command = Command::new(&bench.adverb);
        command.args(["cluster", "--hosts=2"]).args(self.options.split_whitespace());
        command.args(["--", "sh", "-ec", &script, "sh"]).args(self.arguments(load));
        let output = case::run(bench, command)?;
        self.seconds(&output, load.size).with_context(|| format!("no figure in {output:?}"))
    }

    fn time_under(
        &self,
        bench: &Bench,
        hosts: &Hosts,
        launcher: impl Fn() -> Command,
        load: Load,
    ) -> Result<f64> {
        let port = process::free_port()?;
        let side = || {
            let mut command = launcher();
            command.args(self.arguments(load)).arg(format!("--port={port}"));
            command
        };
        let mut client = side();
        client.arg(hosts.address());
        let outputs = hosts.serve(bench, side(), port, client)?;
        // A datagram's sender finishes before its receiver, so the slower side's figure counts.
        let times = outputs.iter().filter_map(|output| self.seconds(output, load.size));
        times.reduce(f64::max).with_context(|| format!("no figure in {outputs:?}"))
    }

    fn arguments(&self, Load { size, count }: Load) -> Vec<String> {
        let mut line = format!("{} --CPU-freq", self.command);
        if !self.command.starts_with("ib_atomic") {
            line += &format!(" --size={size}");
        }
        if size <= MAX_INLINE && ["ib_send", "ib_write"].iter().any(|v| line.starts_with(v)) {
            line += &format!(" --inline_size={size}");
        }
        let queue_pairs = self.command.split_once(" -q ").and_then(|(_, n)| n.parse().ok());
        let count = count / queue_pairs.unwrap_or(1);
        // The tables round latency to 10 ns, whereas --output prints it in full. The count has
        // to be a multiple of any list's length, and the search for the peak is quadratic in it.
        line += &if self.is_latency() {
            format!(" --output=latency --iters={}", count.max(16))
        } else {
            format!(" --output=bandwidth --noPeak --iters={}", count.max(1).next_multiple_of(64))
        };
        line.split(' ').map(str::to_owned).collect()
    }

    fn seconds(&self, output: &str, size: u64) -> Option<f64> {
        let figure = output.lines().rev().find_map(|line| line.trim().parse::<f64>().ok())?;
        // What perftest calls MB is MiB.
        let seconds =
            if self.is_latency() { figure * 1e-6 } else { size as f64 / (figure * 1_048_576.0) };
        seconds.is_normal().then_some(seconds)
    }

    fn is_latency(&self) -> bool {
        self.command.contains("_lat")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_read_in_microseconds_and_mebibytes() {
        let [latency, bandwidth] =
            ["ib_send_lat", "ib_send_bw"].map(|command| Perftest { command, options: "" });
        assert_eq!(latency.seconds("2.000000\n", 8), Some(2e-6));
        assert_eq!(bandwidth.seconds("Post List requested\n4.000000\n", 1 << 20), Some(0.25));
        assert_eq!(bandwidth.seconds("0.000000\n", 8), None);
        assert_eq!(latency.seconds("", 8), None);
    }
}
