//! The options that every command shares.

use std::env;
use std::path::{self, PathBuf};
use std::str::FromStr;

use adverb_abi::{QUIET_VARIABLE, is_on};
use adverb_families::{Nic, Nics};
use adverb_insight::{Faults, Settings};
use adverb_linux::Host;
use adverb_nic::{Config, Direct, Link, PortCount};
use anyhow::{Context, Result, ensure};
use clap::{Args, ValueHint};

use crate::matrix::link_of;
use crate::stock::Driver;
use crate::values::{self, one_of, trimmed};

/// The settings of the NIC. One that is not given comes from its variable, or else its default.
#[derive(Args, Clone, Debug, Default)]
pub struct Options {
    /// The software NIC, a model of a real one, or the kernel's devices. A list such as
    /// mlx5,mlx5,soft gives a device for each entry [default: soft] [env: ADVERB_NIC]
    #[arg(long, value_name = "NIC,...", value_parser = one_of(Nic::WORDS, Nics::from_str))]
    nic: Option<Nics>,

    /// The ports on each device, up to 4 [default: 1] [env: ADVERB_PORTS]
    #[arg(long, value_name = "N")]
    ports: Option<PortCount>,

    /// Whose driver runs on a model: ours, or the installed rdma-core's [default: rust]
    /// [env: ADVERB_DRIVER]
    #[arg(long, value_name = "WHOSE", value_parser = one_of(Driver::WORDS, Driver::from_str))]
    driver: Option<Driver>,

    /// The kind of port [default: ib, or roce with --net] [env: ADVERB_LINK]
    #[arg(long, value_name = "KIND", value_parser = one_of(Link::WORDS, Link::from_str))]
    link: Option<Link>,

    /// Reach other hosts through these network interfaces, one for each port in order
    /// [env: ADVERB_NET]
    #[arg(long, value_name = "IFACE,...", value_parser = trimmed(String::from_str))]
    net: Option<String>,

    /// Processes with the same DIR see each other [default: one per user] [env: ADVERB_FABRIC]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath, value_parser = values::path())]
    fabric: Option<PathBuf>,

    /// Whether peers may access this process's memory themselves [default: auto]
    /// [env: ADVERB_DIRECT]
    #[arg(long, value_name = "WHEN", value_parser = one_of(Direct::WORDS, Direct::from_str))]
    direct: Option<Direct>,

    /// Be as awkward as verbs allows, and report what works only by luck [env: ADVERB_STRICT]
    #[arg(long)]
    strict: bool,

    /// Inject faults, as in loss=1%,ibv_reg_mr=ENOMEM@2 [env: ADVERB_FAULT]
    ///
    /// SPEC is a list, with commas between. loss=1% loses requests; delay=200us delays each;
    /// rate=100MB/s caps the bandwidth; request=REM_ACCESS_ERR@3 fails the third request with that
    /// status; ibv_reg_mr=ENOMEM@2 fails the second call of that verb. @2+ means from the second on.
    #[arg(long, value_name = "SPEC")]
    fault: Vec<Faults>,

    /// The seed of what --fault and --strict leave to chance [default: 0] [env: ADVERB_SEED]
    #[arg(long, value_name = "N", value_parser = trimmed(u64::from_str))]
    seed: Option<u64>,

    /// Add the traffic to a pcapng file, as RoCEv2 packets [env: ADVERB_CAPTURE]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, value_parser = values::path())]
    capture: Option<PathBuf>,

    /// Do not explain failed verbs on stderr [env: ADVERB_QUIET]
    #[arg(long, short)]
    quiet: bool,
}

impl Options {
    /// The NIC's settings. The fabric's path is absolute, since programs change directory.
    pub fn config(&self) -> Result<Config> {
        let inherited = Config::from_env()?;
        let fabric = self.fabric.as_ref().unwrap_or(&inherited.fabric);
        let net =
            self.net.as_ref().or(inherited.net.as_ref()).filter(|name| !name.is_empty()).cloned();
        let usual = if self.names_network() && inherited.link == Link::Ib {
            Link::Roce
        } else {
            inherited.link
        };
        Ok(Config {
            link: self.link.unwrap_or(usual),
            net,
            ports: self.ports.map_or(inherited.ports, |count| count.0),
            fabric: path::absolute(fabric).with_context(|| format!("the fabric {fabric:?}"))?,
            direct: self.direct.unwrap_or(inherited.direct),
            ..inherited
        })
    }

    /// Which devices a program gets.
    pub fn nics(&self) -> Result<Nics> {
        let nics = self.nic.clone().map_or_else(Nics::from_env, Ok)?;
        if let Some(link) = self.link {
            // A family that has no choice of link goes along with those that have.
            let any_takes = nics.kinds().iter().any(|nic| nic.links().contains(&link));
            for nic in nics.kinds() {
                let is_taken = nic.links().contains(&link) || any_takes && nic.links().is_empty();
                ensure!(is_taken, "--nic {nic} does not take --link {link}");
            }
        }
        ensure!(!nics.is_host() || !self.names_network(), "--nic host does not take --net");
        ensure!(!nics.is_host() || self.ports.is_none(), "--nic host does not take --ports");
        Ok(nics)
    }

    /// The devices as Linux would show them. There are none if they are the kernel's own.
    pub fn host(&self) -> Result<Option<Host>> {
        Ok(Host::new(&self.nics()?, self.config()?)?)
    }

    /// How many ports the devices have together.
    pub fn total_ports(&self) -> Result<u8> {
        Ok(self.nics()?.kinds().len() as u8 * self.config()?.ports)
    }

    /// Checks that each device can be made, with the ports and interfaces that it is to have.
    pub fn check_devices(&self) -> Result<()> {
        let (nics, config) = (self.nics()?, self.config()?);
        let (named, ports) = (config.interfaces().count(), self.total_ports()?.into());
        ensure!(
            named <= ports || !self.names_network(),
            "--net names {named} interfaces, but each needs a port: add to --nic, or raise --ports"
        );
        for (nic, config) in nics.configs(&config).into_iter().filter(|_| !nics.is_host()) {
            nic.devices(config.clone())?;
            adverb_nic::check_network(&config)?;
        }
        Ok(())
    }

    /// The kind of port that a program finds on the first device. A family that lacks the inherited
    /// kind uses its default.
    pub fn link(&self) -> Result<Option<Link>> {
        let devices = self.nics()?.devices(&self.config()?)?;
        Ok(devices.first().map(|device| link_of(&**device)).transpose()?.flatten())
    }

    /// The options that matter most to speed, as they take effect.
    pub fn summary(&self) -> Result<String> {
        let link = self.link()?.map(|link| format!(" --link {link}")).unwrap_or_default();
        Ok(format!("--nic {}{link} --direct {}", self.nics()?, self.config()?.direct))
    }

    /// The same settings, with one device that has no driver or model.
    pub fn on_software_nic(&self) -> Self {
        let net = self.net.as_ref().and_then(|list| list.split(',').next()).map(Into::into);
        Self { nic: Some(Nic::Soft.into()), net, driver: Some(Driver::Rust), ..self.clone() }
    }

    /// The same settings, on another fabric.
    pub fn on_fabric(&self, fabric: PathBuf) -> Self {
        Self { fabric: Some(fabric), ..self.clone() }
    }

    /// Whether the command line gives a fabric.
    pub fn names_fabric(&self) -> bool {
        self.fabric.is_some()
    }

    /// The same settings for a host of a cluster, which has these interfaces and this fabric.
    pub fn in_cluster(&self, interfaces: &[String], fabric: PathBuf) -> Result<Self> {
        ensure!(self.net.is_none(), "a cluster has its own network, so it does not take --net");
        ensure!(!self.names_fabric(), "each host has its own fabric, so it does not take --fabric");
        ensure!(!self.nics()?.is_host(), "a cluster cannot use the devices of --nic host");
        Ok(Self { net: Some(interfaces.join(",")), fabric: Some(fabric), ..self.clone() })
    }

    /// Whose driver it runs on.
    pub fn driver(&self) -> Result<Driver> {
        Ok(self.driver.map_or_else(Driver::from_env, Ok)?)
    }

    /// The settings of strictness, faults and capture. The capture's path is absolute too.
    pub fn insight(&self) -> Result<Settings> {
        let inherited = Settings::from_env()?;
        let capture = self.capture.clone().or(inherited.capture);
        let listed = Vec::from_iter(self.fault.iter().map(Faults::to_string));
        Ok(Settings {
            strict: self.strict || inherited.strict,
            faults: if listed.is_empty() { inherited.faults } else { listed.join(",").parse()? },
            seed: self.seed.unwrap_or(inherited.seed),
            capture: capture.map(path::absolute).transpose().context("the capture's path")?,
        })
    }

    /// Whether failed verbs go unexplained.
    pub fn quiet(&self) -> bool {
        self.quiet || env::var(QUIET_VARIABLE).is_ok_and(|value| is_on(&value))
    }

    /// An empty name turns off the network that was inherited.
    fn names_network(&self) -> bool {
        self.net.as_ref().is_some_and(|name| !name.is_empty())
    }
}
