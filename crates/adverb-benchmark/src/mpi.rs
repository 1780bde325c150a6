//! Runs two ranks of Open MPI, on adverb or on their own shared memory.

use std::process::Command;

use anyhow::Result;

use crate::case;
use crate::measure::Bench;

/// What carries the ranks' messages.
#[derive(Clone, Copy)]
pub enum Transport {
    /// UCX's verbs transports, as in `docs/recipes.md`.
    Adverb,
    /// What Open MPI takes on one host.
    Own,
}

impl Transport {
    /// Its name in a table.
    pub fn label(self) -> &'static str {
        match self {
            Self::Adverb => "on adverb",
            Self::Own => "Open MPI `vader`",
        }
    }

    /// The mean seconds that one turn of `work` takes. The ranks pace themselves.
    pub fn time(self, bench: &Bench, work: &str, size: u64) -> Result<f64> {
        let (mut command, options) = match self {
            Self::Adverb => (
                bench.adverb_run(&[]),
                "--mca pml ucx --mca btl self --mca pml_ucx_devices any --mca pml_ucx_tls any \
                 -x UCX_TLS=rc_verbs,ud_verbs,self",
            ),
            Self::Own => (Command::new("env"), "--mca pml ob1 --mca btl self,vader"),
        };
        let cores = format!("{},{}", bench.cores.server, bench.cores.client);
        command.args("mpirun -np 2 --allow-run-as-root --bind-to cpu-list:ordered".split(' '));
        command.args(["--cpu-list", &cores]).args(options.split(' ')).arg(&bench.ranks).arg(work);
        command.arg(size.to_string()).arg(bench.duration.as_secs_f64().to_string());
        case::figure(bench, command)
    }
}
