//! The settings of the software NIC, and the environment variables that carry them.

use std::env;
use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;

use adverb_verbs::{Error, Result};

use crate::GidLayout;

/// The settings of the software NIC.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    /// Which of the fabric's 16 devices it is. That decides its GUID, its LIDs and its GIDs.
    pub index: u8,
    /// Its name, if that is not `adverb` and its index.
    pub name: Option<String>,
    /// How many ports it has, up to 4.
    pub ports: u8,
    /// The kind of its ports.
    pub link: Link,
    /// The directory in which processes find each other.
    pub fabric: PathBuf,
    /// Whether peers may access this process's memory themselves.
    pub direct: Direct,
    /// The network interfaces that reach other hosts, if any may be reached. There is one for each
    /// port of each device, in order from the index 0 on, with commas between.
    pub net: Option<String>,
    /// Whether QP numbers must fit in 16 bits. There are enough of those for 255 processes.
    pub narrow_numbers: bool,
    /// Whether keys must be as short on a network as off it, which leaves them easier to guess.
    pub narrow_keys: bool,
    /// The layout of its GID tables on RoCE.
    pub gids: GidLayout,
    /// Whether it takes the read that UCX makes without a key, for a fence. Only a ConnectX gives UCX
    /// a key for that, and other real NICs refuse it.
    pub takes_ucx_flush: bool,
    /// Whether an SRD QP serves a write or a read only if its PD has an address handle for the
    /// initiator, as on EFA.
    pub known_initiators: bool,
    /// Whether it copies registered memory by system call, so that unmapping that is an error and
    /// no crash, and lets no message wait for a receive.
    pub strict: bool,
    /// Whether it counts requests by their kind and outcome, as the hardware of a model does.
    pub statistics: bool,
}

/// Declares a setting that is one of a few words, and the variable that carries it.
#[macro_export]
macro_rules! setting {
    ($(#[$meta:meta])* $name:ident in $variable:literal {
        $($(#[$variant_meta:meta])* $variant:ident = $word:literal,)+
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub enum $name {
            $($(#[$variant_meta])* $variant,)+
        }

        impl $name {
            /// The environment variable that sets it.
            pub const VARIABLE: &str = $variable;
            /// Its values.
            pub const ALL: &[Self] = &[$(Self::$variant),+];
            /// The words that name its values.
            pub const WORDS: &[&str] = &[$($word),+];

            /// The value of its variable, or the default if that is not set or is empty.
            pub fn from_env() -> ::adverb_verbs::Result<Self> {
                $crate::variable($variable)
            }
        }

        impl ::std::str::FromStr for $name {
            type Err = ::adverb_verbs::Error;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                match text.trim().to_ascii_lowercase().as_str() {
                    $($word => Ok(Self::$variant),)+
                    _ => Err(Self::Err::invalid(format!("{text:?} is not one of {}", Self::WORDS.join(", ")))),
                }
            }
        }

        impl ::std::fmt::Display for $name {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $word,)+
                })
            }
        }
    };
}

setting! {
    /// The kind of port that the NIC has.
    #[derive(serde::Serialize, serde::Deserialize)]
    Link in "ADVERB_LINK" {
        /// InfiniBand: a LID addresses it.
        #[default]
        Ib = "ib",
        /// RoCE v2: every path needs a GID.
        Roce = "roce",
        /// iWARP: only RC, and only through the connection manager.
        Iwarp = "iwarp",
    }
}

setting! {
    /// Whether peers may access this process's memory themselves.
    Direct in "ADVERB_DIRECT" {
        /// Where the machine allows it.
        #[default]
        Auto = "auto",
        /// Yes; opening the device fails where the machine does not allow it.
        On = "on",
        /// No: this process serves every access.
        Off = "off",
    }
}

/// What a program is told when it treats an InfiniBand port as RoCE.
pub const ROCE_ADVICE: &str = "if it needs RoCE, run it with --link roce";

/// The most devices on a fabric.
pub const MAX_DEVICES: u8 = 16;
/// The most ports on a device.
pub const MAX_PORTS: u8 = 4;

/// How many ports a device has, as people type it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortCount(pub u8);

impl Default for PortCount {
    fn default() -> Self {
        Self(1)
    }
}

impl FromStr for PortCount {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let count = text.trim().parse().ok().filter(|count| (1..=MAX_PORTS).contains(count));
        let refusal =
            || Error::invalid(format!("a device has 1 to {MAX_PORTS} ports, not {text:?}"));
        count.map(Self).ok_or_else(refusal)
    }
}

impl Config {
    /// The environment variable that sets [`fabric`](Self::fabric).
    pub const FABRIC_VARIABLE: &str = "ADVERB_FABRIC";
    /// The environment variable that sets [`net`](Self::net).
    pub const NET_VARIABLE: &str = "ADVERB_NET";
    /// The environment variable that sets [`ports`](Self::ports).
    pub const PORTS_VARIABLE: &str = "ADVERB_PORTS";

    /// The defaults, overridden by whichever `ADVERB_*` variables are set and not empty.
    pub fn from_env() -> Result<Self> {
        let fabric = env::var_os(Self::FABRIC_VARIABLE).filter(|path| !path.is_empty());
        let net = Some(variable::<String>(Self::NET_VARIABLE)?).filter(|name| !name.is_empty());
        let link = match net.is_some() && variable::<String>(Link::VARIABLE)?.is_empty() {
            true => Link::Roce,
            false => Link::from_env()?,
        };
        Ok(Self {
            link,
            net,
            ports: variable::<PortCount>(Self::PORTS_VARIABLE)?.0,
            direct: Direct::from_env()?,
            ..Self::in_fabric(fabric.map_or_else(default_fabric, PathBuf::from))
        })
    }

    /// The device's name.
    pub fn name(&self) -> String {
        self.name.clone().unwrap_or_else(|| format!("adverb{}", self.index))
    }

    /// The names in [`net`](Self::net).
    pub fn interfaces(&self) -> impl Iterator<Item = &str> {
        self.net.iter().flat_map(|list| list.split(',')).map(str::trim)
    }

    /// Whether a process's devices with these settings and with `other` share a connection manager.
    pub(crate) fn has_network_of(&self, other: &Self) -> bool {
        // Two descriptions of one device cannot share a socket, nor give its ports different links.
        let agree = if self.net.is_some() { self == other } else { self.link == other.link };
        (&self.fabric, &self.net) == (&other.fabric, &other.net)
            && (self.index != other.index || agree)
    }

    fn in_fabric(fabric: PathBuf) -> Self {
        Self {
            index: 0,
            name: None,
            ports: 1,
            link: Link::default(),
            net: None,
            fabric,
            direct: Direct::default(),
            strict: false,
            statistics: false,
            narrow_numbers: false,
            narrow_keys: false,
            gids: GidLayout::default(),
            takes_ucx_flush: true,
            known_initiators: false,
        }
    }
}

impl Default for Config {
    fn default() -> Self {
        Self::in_fabric(default_fabric())
    }
}

/// The value of an environment variable, or the default if that is not set or is blank.
pub fn variable<T: FromStr<Err: Display> + Default>(name: &str) -> Result<T> {
    match env::var_os(name).unwrap_or_default().to_string_lossy().trim() {
        "" => Ok(T::default()),
        text => text.parse().map_err(|error| Error::invalid(format!("{name}: {error}"))),
    }
}

/// The default ignores `TMPDIR` and `XDG_RUNTIME_DIR`, which differ between one user's terminals,
/// remote shells and batch jobs. It is named for the user outside any user namespace, so that
/// `unshare -r` does not take root's.
pub(crate) fn default_fabric() -> PathBuf {
    format!("/tmp/adverb-{}", adverb_sys::user::outer_id()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_are_read_as_people_type_them() {
        assert_eq!(" RoCE\r\n".parse(), Ok(Link::Roce));
        assert_eq!(
            "of".parse::<Direct>().unwrap_err().reason(),
            r#""of" is not one of auto, on, off"#
        );
    }
}
