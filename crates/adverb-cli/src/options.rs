//! The options that every command shares.

use std::env;
use std::ffi::OsStr;
use std::path::{self, PathBuf};
use std::str::FromStr;

use adverb_abi::{QUIET_VARIABLE, is_on};
use adverb_nic::{Config, Direct, Link};
use anyhow::{Context, Result};
use clap::builder::{PossibleValue, TypedValueParser};
use clap::{Arg, Args, Command, ValueHint};

/// The settings of the NIC. One that is not given comes from its variable, or else its default.
#[derive(Args, Clone, Debug, Default)]
pub struct Options {
    /// The kind of port [default: ib, or roce with --net] [env: ADVERB_LINK]
    #[arg(long, value_name = "KIND", value_parser = Words(Link::WORDS, Link::from_str))]
    link: Option<Link>,

    /// Reach other hosts through this network interface [env: ADVERB_NET]
    #[arg(long, value_name = "IFACE")]
    net: Option<String>,

    /// Processes with the same DIR see each other [default: one per user] [env: ADVERB_FABRIC]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    fabric: Option<PathBuf>,

    /// Whether peers may access this process's memory themselves [default: auto]
    /// [env: ADVERB_DIRECT]
    #[arg(long, value_name = "WHEN", value_parser = Words(Direct::WORDS, Direct::from_str))]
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
        let net = self.net.as_ref().map(|name| name.trim().into()).or(inherited.net.clone());
        let usual = if self.net.is_some() && inherited.link == Link::Ib {
            Link::Roce
        } else {
            inherited.link
        };
        Ok(Config {
            link: self.link.unwrap_or(usual),
            net,
            fabric: path::absolute(fabric).with_context(|| format!("the fabric {fabric:?}"))?,
            direct: self.direct.unwrap_or(inherited.direct),
            ..inherited
        })
    }

    /// Whether failed verbs go unexplained.
    pub fn quiet(&self) -> bool {
        self.quiet || env::var(QUIET_VARIABLE).is_ok_and(|value| is_on(&value))
    }
}

/// A setting's own parser, with the words that help and completions offer.
#[derive(Clone)]
struct Words<P>(&'static [&'static str], P);

impl<P: TypedValueParser> TypedValueParser for Words<P> {
    type Value = P::Value;

    fn parse_ref(
        &self,
        command: &Command,
        argument: Option<&Arg>,
        value: &OsStr,
    ) -> Result<P::Value, clap::Error> {
        self.1.parse_ref(command, argument, value)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(self.0.iter().map(PossibleValue::new)))
    }
}
