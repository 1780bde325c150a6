//! The options that every command shares.

use std::env;
use std::path::{self, PathBuf};
use std::str::FromStr;

use adverb_abi::{QUIET_VARIABLE, is_on};
use adverb_nic::{Config, Direct, Link};
use anyhow::{Context, Result};
use clap::Args;

/// The settings of the NIC. One that is not given comes from its variable, or else its default.
#[derive(Args, Clone, Debug, Default)]
pub struct Options {
    /// The kind of port [default: ib] [env: ADVERB_LINK]
    #[arg(long, value_name = "ib|roce", value_parser = Link::from_str)]
    link: Option<Link>,

    /// Processes with the same DIR see each other [default: one per user] [env: ADVERB_FABRIC]
    #[arg(long, value_name = "DIR")]
    fabric: Option<PathBuf>,

    /// Whether peers may access this process's memory themselves [default: auto]
    /// [env: ADVERB_DIRECT]
    #[arg(long, value_name = "auto|on|off", value_parser = Direct::from_str)]
    direct: Option<Direct>,

    /// Do not explain failed verbs on stderr [env: ADVERB_QUIET]
    #[arg(long, short)]
    quiet: bool,
}

impl Options {
    /// The NIC's settings. The fabric's path is absolute, since programs change directory.
    pub fn config(&self) -> Result<Config> {
        let inherited = Config::from_env()?;
        let fabric = self.fabric.as_ref().unwrap_or(&inherited.fabric);
        Ok(Config {
            link: self.link.unwrap_or(inherited.link),
            fabric: path::absolute(fabric).with_context(|| format!("the fabric {fabric:?}"))?,
            direct: self.direct.unwrap_or(inherited.direct),
        })
    }

    /// Whether failed verbs go unexplained.
    pub fn quiet(&self) -> bool {
        self.quiet || env::var(QUIET_VARIABLE).is_ok_and(|value| is_on(&value))
    }
}
