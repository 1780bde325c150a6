//! Where the two ends of a round are: on which host, device and port.

use std::env;
use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use adverb_nic::{Config, Link};
use adverb_verbs::*;

/// Makes this host and another, called `far`, and then runs its arguments on this one.
const TWO_HOSTS: &str = r#"PATH=$PATH:/usr/sbin:/sbin
    mount -t tmpfs run /run
    ip netns add far
    ip link add eth0 up mtu 9000 type veth peer name eth0 mtu 9000 netns far
    ip address add 192.0.2.1/24 dev eth0
    ip link set lo up
    ip -n far address add 192.0.2.2/24 dev eth0
    ip -n far link set eth0 up
    ip -n far link set lo up
    ADVERB_SOAK_HOSTS=1 exec "$@""#;

/// Starts this program again, on one of two hosts that it has to itself.
pub fn make_hosts() {
    if env::var_os("ADVERB_SOAK_HOSTS").is_none() {
        let mut unshare = Command::new("unshare");
        unshare.args(["-rnm", "sh", "-ec", TWO_HOSTS, "sh"]).args(env::args_os());
        panic!("unshare: {}", unshare.exec());
    }
}

/// How far apart the ends are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Distance {
    /// They are on the only port of one device.
    OnePort,
    /// Each is on either port of one of three devices.
    Devices,
    /// They are on two hosts, with RoCE between.
    Hosts,
}

pub const DISTANCES: [Distance; 3] = [Distance::OnePort, Distance::Devices, Distance::Hosts];

/// Where one end is.
#[derive(Clone, Copy, Debug)]
pub struct Site {
    pub distance: Distance,
    is_peer: bool,
    device: u8,
    pub port: u8,
}

impl Site {
    /// Those of this process and of its peer, in the round with this seed.
    pub fn pair(distance: Distance, seed: usize) -> [Self; 2] {
        let seed = if distance == Distance::Devices { seed } else { 0 };
        [(false, seed), (true, seed / 2)].map(|(is_peer, choice)| {
            let (device, port) = ((choice % 3) as u8, (1 + choice / 3 % 2) as u8);
            Self { distance, is_peer, device, port }
        })
    }

    /// Its device, on a fabric in `directory`.
    pub fn config(self, directory: &Path) -> Config {
        let mut config = Config { index: self.device, ..Config::default() };
        config.fabric = directory.join(format!("{:?}", self.distance));
        match self.distance {
            Distance::OnePort => {}
            Distance::Devices => config.ports = 2,
            Distance::Hosts => {
                (config.link, config.net) = (Link::Roce, Some("eth0".into()));
                config.fabric.set_extension(self.address().to_string());
            }
        }
        config
    }

    /// A command that runs this program there, with no process in between.
    pub fn command(self) -> Command {
        let mut command = Command::new("nsenter");
        command.args((self.distance == Distance::Hosts).then_some("--net=/run/netns/far"));
        command.arg(env::current_exe().unwrap());
        command
    }

    pub fn path_to(self, other: Self) -> AddressVector {
        let destination = other.address().into();
        let route =
            GlobalRoute { destination, source_index: 1, hop_limit: 1, ..Default::default() };
        AddressVector {
            port: self.port,
            lid: Lid((4 * other.device + other.port).into()),
            global: (self.distance == Distance::Hosts).then_some(route),
            ..AddressVector::default()
        }
    }

    fn address(self) -> IpAddr {
        [192, 0, 2, 1 + u8::from(self.is_peer)].into()
    }
}
