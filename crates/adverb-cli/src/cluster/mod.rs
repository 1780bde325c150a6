//! `adverb cluster`: several hosts on one machine.
//!
//! A host is a set of [namespaces]. Its [interfaces](network) lead to bridges in one more set, the
//! switch. The cluster's [first process](init) holds them all open, and they end with it. Nothing
//! serves requests: `adverb on` and `adverb inject` find the namespaces in the cluster's
//! [directory], and enter them.

mod directory;
pub mod failures;
mod init;
mod layout;
mod mounts;
mod namespaces;
mod netlink;
mod network;
pub mod on;
mod open_mpi;
mod privileges;
pub mod ssh;

use std::ffi::OsString;
use std::process::{Command, ExitCode};
use std::{env, iter};

use adverb_nic::tally;
use anyhow::{Context, Result, ensure};
use clap::{Args, ValueHint, value_parser};
use rustix::fs::Mode;
use rustix::process::umask;

pub use self::directory::Cluster;
pub use self::layout::Host;
use self::layout::Layout;
use self::namespaces::Namespaces;
use self::network::Switch;
use crate::bundle::BUNDLE;
use crate::launch::Environment;
use crate::options::Options;
use crate::run;
use crate::usage::Meter;
use crate::values::trimmed;

const LINK_HELP: &str = "The kind of port, roce or iwarp [default: roce] [env: ADVERB_LINK]";

/// The arguments of `adverb cluster`.
#[derive(Args)]
#[command(mut_arg("net", |it| it.hide(true)), mut_arg("fabric", |it| it.hide(true)))]
#[command(mut_arg("link", |it| it.help(LINK_HELP).hide_possible_values(true)))]
pub struct Arguments {
    /// How many hosts there are, up to 64
    #[arg(long, value_name = "N")]
    #[arg(value_parser = trimmed(value_parser!(u8).range(1..=Layout::MAX_HOSTS.into())))]
    hosts: u8,

    #[command(flatten)]
    options: Options,

    /// The command for node1, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    #[arg(value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

/// Builds a cluster, and runs the command in it.
pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    let layout = Layout { hosts: arguments.hosts, networks: arguments.options.total_ports()? };
    let interfaces = Vec::from_iter(layout.networks().map(|network| network.to_string()));
    let options = arguments.options.in_cluster(&interfaces, directory::local_fabric())?;
    ensure!(
        !BUNDLE.unpack()?.iter().any(|library| library.starts_with(mounts::SHARED_MEMORY)),
        "the libraries are in /dev/shm, which hosts do not share; set XDG_CACHE_HOME"
    );
    let devices = options.host()?.context("a cluster needs devices of its own")?;
    privileges::acquire()?;
    let (cluster, here) = (Cluster { layout }, on::working_directory()?);
    // Under `adverb test`, what the hosts do counts as the command's.
    let outer = tally::find(&arguments.options.config()?.fabric);
    init::run(
        || {
            build(&cluster, &devices).map_err(privileges::explain)?;
            let meter = outer.is_some().then(|| Meter::start(cluster.fabrics(), false));
            let both = meter.transpose()?.zip(outer);
            Ok(|| both.into_iter().for_each(|(meter, outer)| meter.add_to(&outer)))
        },
        || cluster.enter(Host::FIRST, &here).and_then(|()| start(&options, &arguments.command)),
    )
}

/// Replaces this process with the command. The options are checked here, where their interfaces exist.
fn start(options: &Options, words: &[OsString]) -> Result<ExitCode> {
    let environment = Environment::new(options)?;
    // `adverb on` fills the host's sysfs, and `adverb run` checks that the command can load the NIC.
    let mut command = Command::new(directory::programs().join("adverb"));
    command.args(["on", "localhost", "adverb", "run", "--"]).args(words);
    command.env("PATH", search_path()?).envs(open_mpi::defaults(options.link()?));
    Ok(run::exec(environment.apply(&mut command)))
}

/// The cluster's `adverb` and `ssh` come first.
fn search_path() -> Result<OsString> {
    let inherited = env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
    Ok(env::join_paths(iter::once(directory::programs()).chain(env::split_paths(&inherited)))?)
}

/// Makes the switch and the hosts, and leaves this process in the switch.
fn build(cluster: &Cluster, devices: &adverb_linux::Host) -> Result<()> {
    let layout = cluster.layout;
    // Root's programs may become other users, who must still resolve names.
    let mask = umask(Mode::WGRP | Mode::WOTH);
    let own = Namespaces::create()?;
    mounts::prepare_machine()?;
    cluster.create()?;
    mounts::prepare_shared(layout, devices)?;
    let switch = Switch::create(layout)?;
    let mut hosts = Vec::new();
    for host in layout.hosts() {
        let namespaces = Namespaces::create()?;
        rustix::system::sethostname(host.to_string().as_bytes())?;
        mounts::prepare_host(host, devices)?;
        hosts.push(switch.plug_in(host, &namespaces)?);
        namespaces.keep(&directory::of_host(host))?;
        own.enter()?;
    }
    hosts.iter().try_for_each(|host| switch.wait_for_carrier(host))?;
    umask(mask);
    own.keep(&directory::of_switch())
}
