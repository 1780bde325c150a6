//! RDMA netlink, which iproute2's `rdma` and libibverbs ask about devices. Linux's is in `nldev.c`.

mod devices;
mod message;
mod resources;

use adverb_verbs::{Error, Result};
use zerocopy::IntoBytes;

use self::message::{Attributes, Header, Key};
use self::resources::{Kind, Resources};
use crate::host::{Adapter, Host};

/// The client `RDMA_NL_NLDEV`, which is in the upper bits of a message's type.
const NLDEV: u16 = 5;

/// `enum rdma_nldev_command`.
mod command {
    pub const GET: u16 = 1;
    pub const PORT_GET: u16 = 5;
    pub const SYS_GET: u16 = 6;
    pub const RES_GET: u16 = 9;
    pub const RES_QP_GET: u16 = 10;
    pub const RES_CQ_GET: u16 = 12;
    pub const RES_MR_GET: u16 = 13;
    pub const RES_PD_GET: u16 = 14;
    pub const GET_CHARDEV: u16 = 15;
    pub const STAT_GET: u16 = 17;
    pub const RES_CTX_GET: u16 = 22;
    pub const RES_SRQ_GET: u16 = 23;
    pub const STAT_GET_STATUS: u16 = 24;
}

/// A request whose header has been checked.
struct Request<'a> {
    host: &'a Host,
    attributes: Attributes,
    /// Whether it asks for a list.
    is_dump: bool,
}

/// The datagrams that answer one which the socket with this `port` id has sent. Each fits in a page.
pub fn answer(host: &Host, datagram: &[u8], port: u32) -> Vec<Vec<u8>> {
    let mut answers = Vec::new();
    for (header, body) in message::split(datagram) {
        let has = |flag: i32| i32::from(header.flags) & flag != 0;
        let reply = |kind: i32, flags: i32, body: &[u8]| {
            message::join(Header { kind: kind as u16, flags: flags as u16, port, ..header }, body)
        };
        let is_request = has(libc::NLM_F_REQUEST) && i32::from(header.kind) >= libc::NLMSG_MIN_TYPE;
        let is_dump = is_request && has(libc::NLM_F_DUMP);
        let request = Request { host, attributes: Attributes(body.into()), is_dump };
        match if is_request { request.carry_out(header.kind) } else { Ok(Vec::new()) } {
            Ok(list) => {
                let flags = if is_dump { libc::NLM_F_MULTI } else { 0 };
                answers.extend(list.iter().map(|item| reply(header.kind.into(), flags, &item.0)));
                if is_dump {
                    answers.push(reply(libc::NLMSG_DONE, flags, 0.as_bytes()));
                } else if has(libc::NLM_F_ACK) {
                    let body = [0.as_bytes(), header.as_bytes()].concat();
                    answers.push(reply(libc::NLMSG_ERROR, libc::NLM_F_CAPPED, &body));
                }
            }
            Err(error) => {
                if !error.is_routine() {
                    log::warn!("RDMA netlink: {error}");
                }
                let body = [(-error.errno()).as_bytes(), header.as_bytes()].concat();
                answers.push(reply(libc::NLMSG_ERROR, libc::NLM_F_CAPPED, &body));
            }
        }
    }
    answers
}

impl Request<'_> {
    fn carry_out(&self, kind: u16) -> Result<Vec<Attributes>> {
        if kind >> 10 != NLDEV {
            return Err(invalid("the message is not for nldev"));
        }
        let objects = |kind| Resources::survey(self.host)?.list(self, kind);
        match kind & 0x3ff {
            command::GET => self.adapters()?.iter().map(devices::device).collect(),
            command::PORT_GET if self.is_dump => {
                let adapter = self.adapter()?;
                (1..=adapter.ports).map(|port| devices::port(adapter, port)).collect()
            }
            command::PORT_GET => Ok(vec![devices::port(self.adapter()?, self.port()?)?]),
            command::SYS_GET => Ok(vec![devices::system()]),
            command::GET_CHARDEV => Ok(vec![devices::node(self)?]),
            command::STAT_GET => devices::statistics(self),
            command::STAT_GET_STATUS => Ok(vec![devices::counters(self.adapter()?, self.port()?)?]),
            command::RES_GET => {
                let resources = Resources::survey(self.host)?;
                Ok(self.adapters()?.iter().map(|adapter| resources.summary(adapter)).collect())
            }
            command::RES_QP_GET => objects(Kind::Qp),
            command::RES_CQ_GET => objects(Kind::Cq),
            command::RES_MR_GET => objects(Kind::Mr),
            command::RES_PD_GET => objects(Kind::Pd),
            command::RES_CTX_GET => objects(Kind::Context),
            command::RES_SRQ_GET => objects(Kind::Srq),
            other => Err(Error::new(
                libc::EOPNOTSUPP,
                format!("the nldev command {other} is not supported"),
            )),
        }
    }

    /// Every device for a list, or else the one that it names.
    fn adapters(&self) -> Result<&[Adapter]> {
        if self.is_dump {
            Ok(&self.host.adapters)
        } else {
            self.adapter().map(std::slice::from_ref)
        }
    }

    fn adapter(&self) -> Result<&Adapter> {
        let index = self.attributes.number(Key::DevIndex);
        let adapter = index.and_then(|index| self.host.adapters.get(index as usize));
        adapter.ok_or_else(|| invalid("the request names no device that exists"))
    }

    fn port(&self) -> Result<u8> {
        let (port, ports) = (self.attributes.number(Key::PortIndex), self.adapter()?.ports);
        let port = port.filter(|port| (1..=ports.into()).contains(port));
        port.map(|port| port as u8).ok_or_else(|| invalid("the request names no port that exists"))
    }
}

/// The caller gets the errno, which is all that Linux would tell it.
fn invalid(reason: &'static str) -> Error {
    Error::invalid(reason).routine()
}

/// What every answer about a device starts with.
fn handle(adapter: &Adapter) -> Attributes {
    Attributes::default()
        .with(Key::DevIndex, u32::from(adapter.index))
        .with_text(Key::DevName, adapter.name())
}

#[cfg(test)]
mod tests {
    use adverb_families::Nics;
    use zerocopy::FromBytes;

    use super::*;

    #[test]
    fn a_bad_request_gets_an_errno_and_a_broken_one_nothing() {
        let host = Host::new(&Nics::default(), Default::default()).unwrap().unwrap();
        let ask = |kind, body: &[u8]| {
            let flags = libc::NLM_F_REQUEST as u16;
            message::join(Header { length: 0, kind, flags, sequence: 7, port: 0 }, body)
        };
        let errno = |request: Vec<u8>| {
            let answers = answer(&host, &request, 9);
            let (header, body) = message::split(&answers[0]).next().unwrap();
            assert_eq!(
                (header.kind.into(), header.sequence, header.port),
                (libc::NLMSG_ERROR, 7, 9)
            );
            -i32::read_from_prefix(body).unwrap().0
        };
        let (get, absent) =
            (NLDEV << 10 | command::GET, Attributes::default().with(Key::DevIndex, 1));
        assert_eq!(errno(ask(get, &absent.0)), libc::EINVAL);
        assert_eq!(errno(ask(get, &[0; 4])), libc::EINVAL);
        assert_eq!(errno(ask(get, &absent.0[..6])), libc::EINVAL);
        assert_eq!(errno(ask(NLDEV << 10 | 2, &[])), libc::EOPNOTSUPP);
        assert!(answer(&host, &ask(get, &absent.0)[..20], 9).is_empty());
    }
}
