//! Two network namespaces on a pair of virtual interfaces, which stand for two hosts.

use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::measure::Bench;
use crate::process::{self, PATIENCE, Running};

/// The server's address.
const SERVER: &str = "192.0.2.2";

/// Where the two sides of a measurement run: on this host, or on one each.
pub struct Hosts(Option<[Running; 2]>);

impl Hosts {
    /// Two that are joined by interfaces named `eth0` with this MTU, or without one, this host.
    pub fn new(bench: &Bench, mtu: Option<u32>) -> Result<Self> {
        let Some(mtu) = mtu else { return Ok(Self(None)) };
        let server = keep(bench, words("unshare --map-root-user"))?;
        let mut unshare = enter(&server);
        unshare.arg("unshare");
        let client = keep(bench, unshare)?;
        let pair = format!("ip link add eth0 type veth peer name eth0 netns {}", client.id());
        let raise = |address| {
            format!(
                "ip link set lo up; ip link set eth0 mtu {mtu} up; ip address add {address}/24 dev eth0"
            )
        };
        for (host, script) in
            [(&server, pair), (&server, raise(SERVER)), (&client, raise("192.0.2.1"))]
        {
            let mut shell = enter(host);
            shell.args(["sh", "-ec", &format!("PATH=$PATH:/usr/sbin:/sbin; {script}")]);
            process::wait(bench, &mut [Running::start(bench, shell, None)?])?;
        }
        Ok(Self(Some([server, client])))
    }

    /// The options that let adverb cross between them. Each has its own `/dev/shm`.
    pub fn options(&self) -> &'static [&'static str] {
        if self.0.is_some() { &["--net=eth0", "--fabric=/dev/shm/fabric"] } else { &[] }
    }

    /// What the client calls the server.
    pub fn address(&self) -> &'static str {
        if self.0.is_some() { SERVER } else { "127.0.0.1" }
    }

    /// [`process::serve`], with each side on its host.
    pub fn serve(
        &self,
        bench: &Bench,
        server: Command,
        port: u16,
        client: Command,
    ) -> Result<[String; 2]> {
        process::serve(bench, self.place(server, 0), port, self.place(client, 1))
    }

    /// Makes a program that forks its server run on the client's host, and move that to the other.
    pub fn span(&self, mut command: Command) -> Command {
        if let Some([server, _]) = &self.0 {
            command.env("OTHER_HOST", format!("/proc/{}/ns/net", server.id())).envs([
                ("ADVERB_NET", "eth0"),
                ("ADVERB_FABRIC", "/dev/shm/fabric"),
                ("OTHER_FABRIC", "/dev/shm/other"),
                ("OTHER_ADDRESS", SERVER),
            ]);
        }
        self.place(command, 1)
    }

    fn place(&self, command: Command, side: usize) -> Command {
        let Some(keepers) = &self.0 else { return command };
        let mut placed = enter(&keepers[side]);
        placed.arg(command.get_program()).args(command.get_args());
        placed.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        placed
    }
}

/// Starts a process that keeps new namespaces alive. UCX finds its interfaces in sysfs.
fn keep(bench: &Bench, mut unshare: Command) -> Result<Running> {
    let script =
        "mount -t sysfs sys /sys; mount -t tmpfs shm /dev/shm; echo ready; exec sleep infinity";
    unshare.args(["--net", "--mount", "sh", "-ec", script]);
    let (mut keeper, deadline) = (Running::start(bench, unshare, None)?, Instant::now() + PATIENCE);
    while !keeper.output()?.contains("ready") {
        ensure!(!keeper.has_succeeded()? && Instant::now() < deadline, "no namespace was made");
        thread::sleep(Duration::from_millis(2));
    }
    Ok(keeper)
}

fn enter(keeper: &Running) -> Command {
    words(&format!(
        "nsenter --target {} --user --net --mount --wd --preserve-credentials",
        keeper.id()
    ))
}

fn words(line: &str) -> Command {
    let mut words = line.split(' ');
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words);
    command
}
