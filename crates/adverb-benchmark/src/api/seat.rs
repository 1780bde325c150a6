//! How one end finds its device, and meets the other.

use std::env;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use adverb::{Config, Device, Endpoint, Listener, Nics, Qp, Rc, Remote};
use anyhow::{Result, ensure};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

/// Where the server listens, when it is on another host.
const PORT: u16 = 7471;

/// What one end is given.
pub struct Seat {
    /// It leads to the other end.
    pub socket: UnixStream,
    pub serves: bool,
    /// The bytes in a buffer, and how many buffers there are in each direction.
    pub size: usize,
    pub window: usize,
}

impl Seat {
    /// Opens the device. Where there are [two hosts](crate::hosts::Hosts::span), the server first
    /// moves to its own. Where its [site](crate::traffic::Site) says so, it takes the second device,
    /// or changes user.
    pub fn device(&self) -> Result<Device> {
        let mut config = Config::from_env()?;
        if let (true, Some(host), Some(fabric)) =
            (self.serves, env::var_os("OTHER_HOST"), env::var_os("OTHER_FABRIC"))
        {
            move_into_link_name_space(File::open(host)?.as_fd(), Some(LinkNameSpaceType::Network))?;
            config.fabric = fabric.into();
        }
        let for_server = |name| env::var(name).ok().filter(|_| self.serves);
        let index = usize::from(for_server("OTHER_DEVICE").is_some());
        let device = Device::all(Nics::from_env()?, config)?.swap_remove(index);
        if let Some(user) = for_server("OTHER_USER") {
            // SAFETY: it takes no pointer.
            ensure!(unsafe { libc::setuid(user.parse()?) } == 0, "only root can change user");
            adverb::heed_privileges();
        }
        Ok(device)
    }

    /// Connects `qp`, by address between hosts, and swaps `own` memory for the peer's.
    pub fn connect(&self, device: &Device, qp: &mut Qp<Rc>, own: Remote) -> Result<((), Remote)> {
        let Ok(server) = env::var("OTHER_ADDRESS") else {
            return self.meet(qp.endpoint(), own, |peer| Ok(qp.connect(peer)?));
        };
        let listener = self.serves.then(|| Listener::bind(device, (&*server, PORT))).transpose()?;
        self.meet(qp.endpoint(), own, |_| {
            match listener {
                Some(mut listener) => listener.wait()?.accept(qp, &[])?,
                None => drop(qp.dial((&*server, PORT), &[])?),
            }
            Ok(())
        })
    }

    /// Tells the peer how to reach this end, `connect`s to it, and returns its memory once it has too.
    pub fn meet<T>(
        &self,
        endpoint: Endpoint,
        own: Remote,
        connect: impl FnOnce(&Endpoint) -> Result<T>,
    ) -> Result<(T, Remote)> {
        let (mut socket, mut peer) = (&self.socket, [0; Endpoint::LEN + Remote::LEN]);
        socket.write_all(&[&endpoint.to_bytes()[..], &own.to_bytes()].concat())?;
        socket.read_exact(&mut peer)?;
        let connected = connect(&Endpoint::from_bytes(&peer)?)?;
        socket.write_all(&[0])?;
        socket.read_exact(&mut [0])?;
        Ok((connected, Remote::from_bytes(&peer[Endpoint::LEN..])?))
    }
}
