//! The state of an open umad file: its agents, and their requests that await a response.

use std::time::{Duration, Instant};

use adverb_verbs::{Error, Result, ensure};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::abi::{Envelope, Ioctl, Mad, Registration, Registration2};
use super::gsi::{Arrival, Gsi};
use super::route::{AGENT_BITS, Port, Route};
use super::servers::{Class, Server};
use crate::Host;

/// The shortest write has a MAD's common header and its RMPP header.
const SHORTEST: usize = Mad::COMMON_HEADER + 12;

pub struct Session {
    host: Host,
    /// The number of its node.
    index: usize,
    gsi: Gsi,
    agents: [Option<Agent>; 1 << AGENT_BITS],
    pending: Vec<Pending>,
    /// Whether an envelope has the P_Key index. That is settled by the first registration.
    has_pkey: bool,
    is_settled: bool,
    /// What the program has yet to be given to read.
    pub output: Vec<Vec<u8>>,
}

struct Agent {
    qp: u32,
    /// One without this gets only responses.
    server: Option<Server>,
}

/// A request that awaits its response. Its envelope counts the retries that are left.
struct Pending {
    envelope: Envelope,
    mad: Mad,
    deadline: Instant,
}

impl Session {
    pub fn open(host: &Host, index: usize) -> Result<Self> {
        let port = Port::of(host, index)?;
        let gsi = Gsi::open(&*port.adapter.nic, port.number)?;
        let (agents, pending, output) = Default::default();
        let (host, has_pkey, is_settled) = (host.clone(), false, false);
        Ok(Self { host, index, gsi, agents, pending, has_pkey, is_settled, output })
    }

    pub fn gsi(&self) -> &Gsi {
        &self.gsi
    }

    fn port(&self) -> Result<Port<'_>> {
        Port::of(&self.host, self.index)
    }

    /// Carries out an ioctl, whose `argument` has the size that it needs.
    pub fn control(&mut self, ioctl: Ioctl, argument: &mut [u8]) -> Result<()> {
        fn read<T: FromBytes>(argument: &[u8]) -> Result<T> {
            T::read_from_bytes(argument)
                .map_err(|_| Error::invalid("the argument has the wrong size"))
        }
        let id = match ioctl {
            Ioctl::EnablePkey => {
                ensure!(!self.is_settled, "the P_Key index must be enabled before any agent");
                self.has_pkey = true;
                return Ok(());
            }
            Ioctl::Unregister => {
                let id: u32 = read(argument)?;
                let agent = self.agents.get_mut(id as usize).and_then(Option::take);
                ensure!(agent.is_some(), "there is no agent {id}");
                self.pending.retain(|request| request.envelope.agent != id);
                return Ok(());
            }
            Ioctl::Register => {
                let Registration { qp, class, class_version, methods, oui: [a, b, c], .. } =
                    read(argument)?;
                self.register(
                    qp.into(),
                    (class, class_version, u32::from_be_bytes([0, a, b, c])),
                    methods,
                )?
            }
            Ioctl::Register2 => {
                const USER_RMPP: u32 = 1;
                let Registration2 { qp, class, class_version, methods, oui, flags, .. } =
                    read(argument)?;
                if flags & !USER_RMPP != 0 {
                    argument[12..16].copy_from_slice(USER_RMPP.as_bytes());
                    return Err(Error::invalid(format!("the flags {flags:#x} are unknown")));
                }
                ensure!(class == 0 || oui >> 24 == 0, "the OUI {oui:#x} has more than 24 bits");
                let id = self.register(qp, (class, class_version, oui), methods)?;
                self.has_pkey |= !self.is_settled;
                id
            }
        };
        self.is_settled = true;
        argument[..4].copy_from_slice(id.as_bytes());
        Ok(())
    }

    /// Makes the checks of Linux's `ib_register_mad_agent`.
    fn register(
        &mut self,
        qp: u32,
        (class, version, oui): (u8, u8, u32),
        methods: [u8; 16],
    ) -> Result<u32> {
        let (port, methods) = (self.port()?, u128::from_le_bytes(methods));
        ensure!(qp <= 1, "an agent is on QP 0 or QP 1, not QP {qp}");
        if qp == 0 && !port.is_infiniband()? {
            let reason = "a RoCE port has no QP 0 for subnet management, which most of \
                          infiniband-diags need: use --link ib";
            return Err(Error::new(libc::EPROTONOSUPPORT, reason));
        }
        if class != 0 {
            ensure!(
                class < 0x50 || class == Mad::DIRECTED_ROUTE,
                "the class {class:#x} is reserved"
            );
            ensure!(version < 0x83, "the class version {version:#x} is too high");
            ensure!(Mad::is_smp(class) == (qp == 0), "the class {class:#x} is not for QP {qp}");
            ensure!(!Mad::has_oui(class) || oui != 0, "the class {class:#x} needs an OUI");
        }
        let id = self.agents.iter().position(Option::is_none);
        let id = id.ok_or_else(|| {
            Error::exhausted(format!("a file may have {} agents", self.agents.len()))
        })?;
        let claim = || {
            Server::claim(
                &port.directory()?,
                Class::new(class, version, oui),
                methods,
                self.gsi.number(),
            )
        };
        let server = (class != 0 && methods != 0).then(claim).transpose()?;
        self.agents[id] = Some(Agent { qp, server });
        Ok(id as u32)
    }

    /// Takes what the program has written. That call has returned, so a MAD that cannot be sent
    /// comes back with the errno as its status.
    pub fn write(&mut self, bytes: &[u8]) {
        let (head, body) = bytes.split_at(bytes.len().min(self.envelope_size()));
        let (mut envelope, mut mad) = (padded::<Envelope>(head), padded::<Mad>(body));
        if !mad.is_response() {
            let agent = envelope.agent % self.agents.len() as u32;
            mad.requester.set(self.gsi.number().0 << AGENT_BITS | agent);
        }
        if let Err(error) =
            self.check(&envelope, body.len()).and_then(|()| self.send(envelope, mad))
        {
            log::warn!("a MAD was not sent: {error}");
            envelope.status = error.errno() as u32;
            self.give(envelope, &mad.as_bytes()[..Mad::COMMON_HEADER]);
        }
    }

    fn check(&self, envelope: &Envelope, length: usize) -> Result<()> {
        ensure!(length >= SHORTEST, "it has {length} bytes, which is less than its headers");
        if length > size_of::<Mad>() {
            return Err(Error::unsupported("a MAD of several segments (RMPP)"));
        }
        let agent = self.agents.get(envelope.agent as usize).and_then(Option::as_ref);
        let absent = || Error::new(libc::EIO, format!("there is no agent {}", envelope.agent));
        if envelope.qp.get() != agent.ok_or_else(absent)?.qp {
            return Err(Error::unsupported(&format!(
                "a MAD from this agent to QP {}",
                envelope.qp
            )));
        }
        Ok(())
    }

    fn send(&mut self, envelope: Envelope, mad: Mad) -> Result<()> {
        let port = self.port()?;
        let path = port.path(&envelope);
        if mad.class != Mad::DIRECTED_ROUTE {
            self.gsi.check_path(&path)?;
        }
        let route = port.route(&path, &mad)?;
        if let Route::Qp(qp) = route {
            self.gsi.send(&path, qp, &mad)?;
        }
        if envelope.timeout_ms != 0 && !mad.is_response() {
            let deadline = Instant::now() + Duration::from_millis(envelope.timeout_ms.into());
            self.pending.push(Pending { envelope, mad, deadline });
        }
        if let Route::Answered(response) = route {
            self.deliver(Envelope { timeout_ms: 0, retries: 0, ..envelope }, &response);
        }
        Ok(())
    }

    /// Takes what has come, and retries what is overdue. Returns when it must next be called.
    pub fn advance(&mut self) -> Result<Option<Instant>> {
        for arrival in self.gsi.receive()? {
            self.deliver(self.source(&arrival)?, &arrival.mad);
        }
        let now = Instant::now();
        let overdue =
            Vec::from_iter(self.pending.extract_if(.., |request| request.deadline <= now));
        for Pending { envelope, mad, .. } in overdue {
            let retry =
                envelope.retries.checked_sub(1).map(|retries| Envelope { retries, ..envelope });
            if retry.is_none_or(|retry| self.send(retry, mad).is_err()) {
                let failed = Envelope { status: libc::ETIMEDOUT as u32, ..envelope };
                self.give(failed, &mad.as_bytes()[..Mad::COMMON_HEADER]);
            }
        }
        Ok(self.pending.iter().map(|request| request.deadline).min())
    }

    /// The envelope that leads back to the sender.
    fn source(&self, Arrival { completion, grh, .. }: &Arrival) -> Result<Envelope> {
        let mut envelope = Envelope::new_zeroed();
        envelope.qp.set(1);
        envelope.lid.set(completion.source_lid.0);
        envelope.service_level = completion.service_level;
        if let Some(grh) = grh {
            (envelope.has_grh, envelope.gid, envelope.hop_limit) = (1, grh.source.0, u8::MAX);
            envelope.gid_index = self.port()?.gid_index(grh.destination)?.unwrap_or(0) as u8;
            envelope.traffic_class = grh.traffic_class;
            envelope.flow_label.set(grh.flow_label);
        }
        Ok(envelope)
    }

    /// Gives a response to the agent that awaits it, or a request to the one that serves it.
    fn deliver(&mut self, source: Envelope, mad: &Mad) {
        let agent = if mad.is_response() {
            let id = |mad: &Mad| (mad.class, mad.requester, mad.transaction);
            let index = self.pending.iter().position(|request| id(&request.mad) == id(mad));
            index.map(|index| self.pending.remove(index).envelope.agent)
        } else {
            let mut servers = self.agents.iter().map(|agent| agent.as_ref()?.server.as_ref());
            servers.position(|it| it.is_some_and(|server| server.takes(mad))).map(|id| id as u32)
        };
        if let Some(agent) = agent {
            self.give(Envelope { agent, status: 0, ..source }, mad.as_bytes());
        }
    }

    fn give(&mut self, envelope: Envelope, mad: &[u8]) {
        let size = self.envelope_size();
        let envelope = Envelope { length: (size + mad.len()) as u32, ..envelope };
        self.output.push([&envelope.as_bytes()[..size], mad].concat());
    }

    fn envelope_size(&self) -> usize {
        if self.has_pkey { size_of::<Envelope>() } else { Envelope::OLD_SIZE }
    }
}

/// A value that starts with these bytes, and has zeros for any that are missing.
fn padded<T: FromBytes + IntoBytes>(bytes: &[u8]) -> T {
    let mut value = T::new_zeroed();
    value.as_mut_bytes().iter_mut().zip(bytes).for_each(|(to, &byte)| *to = byte);
    value
}
