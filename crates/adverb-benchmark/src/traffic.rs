//! One kind of traffic, through one interface, on one device.

use std::process::Command;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::api::{Path, Play};
use crate::case;
use crate::hosts::Hosts;
use crate::measure::{Bench, Load};

/// The MTU of the network between two hosts.
const MTU: u32 = 9000;

/// What two processes do.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Work {
    /// Each side answers the other's message.
    SendLatency,
    /// Each side writes a word that the other spins on.
    WriteLatency,
    /// One side reads, a request at a time, from a target that makes no calls.
    ReadLatency,
    /// The same with fetch-and-add.
    AtomicLatency,
    /// One side sends lists of messages, and the other posts its receives again.
    SendStream,
    /// One side posts lists of writes, to a target that makes no calls.
    WriteStream,
    /// The same with reads.
    ReadStream,
    /// One side writes, with a call for each request, as `ucx_perftest` puts. Only Rust does this.
    Puts,
    /// Sends from one buffer to one buffer, as `ucx_perftest` tags. Only Rust does this.
    Tags,
}

/// How the program calls the device.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Interface {
    /// `ibv_post_send` and `ibv_poll_cq`.
    Classic,
    /// `ibv_wr_*` and the extended completion queue.
    Extended,
    /// Rust.
    Rust(Path),
}

/// The device, and where its two processes are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Site {
    /// On one host, with this `--nic`.
    Nic(&'static str),
    /// On two hosts, with this `--link`.
    Network(&'static str),
    /// On one host, each with a `soft` device of its own.
    Devices,
    /// On one host, as different users. Only root can time that.
    Users,
}

/// Something to time.
#[derive(Clone, Copy)]
pub struct Traffic {
    /// What is done.
    pub work: Work,
    /// By which calls.
    pub interface: Interface,
    /// On what.
    pub site: Site,
}

impl Traffic {
    /// The mean seconds that one request takes. A C case decides its own count.
    pub fn time(self, bench: &Bench, load: Load) -> Result<f64> {
        let Self { work, interface, site } = self;
        let mut command = match interface {
            Interface::Rust(path) => {
                let play = Play { path, work, cores: bench.cores, load };
                let mut command = Command::new(&bench.player);
                command.arg("--play").arg(serde_json::to_string(&play)?);
                command
            }
            _ => case::command(bench, work.case()?, load.size),
        };
        command.env("BENCHMARK_INTERFACE", interface.name());
        let hosts = Hosts::new(bench, matches!(site, Site::Network(_)).then_some(MTU))?;
        match site {
            Site::Nic(nic) => command.env("ADVERB_NIC", nic),
            Site::Network(link) => command.env("ADVERB_LINK", link),
            Site::Devices => command.envs([("ADVERB_NIC", "soft,soft"), ("OTHER_DEVICE", "1")]),
            Site::Users => command.env("OTHER_USER", "65534"),
        };
        case::figure(bench, hosts.span(command))
    }
}

impl Work {
    fn case(self) -> Result<&'static str> {
        Ok(match self {
            Self::SendLatency => "traffic/send_latency",
            Self::WriteLatency => "traffic/write_latency",
            Self::ReadLatency => "traffic/read_latency",
            Self::AtomicLatency => "traffic/atomic_latency",
            Self::SendStream => "traffic/send_stream",
            Self::WriteStream => "traffic/write_stream",
            Self::ReadStream => "traffic/read_stream",
            Self::Puts | Self::Tags => anyhow::bail!("no C case does this work"),
        })
    }
}

impl Interface {
    /// Its part of a row's name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Classic => "classic",
            Self::Extended => "extended",
            Self::Rust(Path::Safe) => "safe",
            Self::Rust(Path::Blocking) => "blocking",
            Self::Rust(Path::Async) => "async",
            Self::Rust(Path::Raw) => "raw",
        }
    }

    /// What a table calls it.
    pub fn label(self) -> String {
        match self {
            Self::Rust(Path::Raw) => "raw device calls".into(),
            Self::Rust(_) => format!("{} Rust", self.name()),
            _ => format!("{} C", self.name()),
        }
    }
}

impl Site {
    /// The software NIC, on one host.
    pub const SOFT: Self = Self::Nic("soft");

    /// Its part of a row's name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Nic(name) | Self::Network(name) => name,
            Self::Devices => "devices",
            Self::Users => "users",
        }
    }
}
