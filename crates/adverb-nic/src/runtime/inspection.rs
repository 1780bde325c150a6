//! A process's side of an inspection.

use std::os::fd::AsFd;
use std::{fs, io};

use adverb_sys::clock::clock;
use adverb_sys::fork::PrivateFd;
use adverb_sys::mapping::memory_file;
use adverb_verbs::{EventKind, QpNumber, QpState, QpType, Subject};
use rustix::process::geteuid;

use super::Core;
use crate::device::Device;
use crate::fabric::socket;
use crate::host::{Endpoint, Host, endpoint, network};
use crate::inspect::question::{Question, Unread, decode, encode};
use crate::inspect::{Fill, Injection, QpFailure, QpReport, Report, faults};
use crate::net::IwarpTransport;
use crate::objects::FAILURES_KEPT;
use crate::objects::qp::QpIndex;
use crate::port::{PortId, device_guid, port_bits};

/// Answers the first message on a socket, or returns false if that is no inspector's question.
pub fn answer(core: &Core, socket: &PrivateFd, bytes: &[u8]) -> bool {
    // An inspector that has left misses its answer, and that is all.
    let _ = match decode(bytes) {
        Ok(Question::Describe) => send_report(socket, &report(core)),
        Ok(Question::Inject(injection, _))
            if !matches!(injection, Injection::PortDown | Injection::PortUp)
                && ![0, geteuid().as_raw()].contains(&socket::peer_user(socket)) =>
        {
            socket::send(socket, &encode(&0u32), &[])
        }
        Ok(Question::Inject(injection, ports)) => {
            let devices = core.devices();
            let events: u32 = devices.iter().map(|it| inject(core, it, &injection, ports)).sum();
            socket::send(socket, &encode(&events), &[])
        }
        Err(Unread::Version(_)) => socket::send(socket, &encode(&()), &[]),
        Err(Unread::Foreign) => return false,
    };
    true
}

/// Applies an injection to those of a device's ports that are among the bits of `ports`. Returns how
/// many events it raised.
fn inject(core: &Core, device: &Device, injection: &Injection, ports: u64) -> u32 {
    let (index, own) = (device.config.index, ports & port_bits(&device.config));
    let announce = |kind| {
        let changed = PortId::all().filter(|id| own & id.bit() != 0);
        changed.map(|id| device.contexts.announce(kind, Subject::Port(id.number()))).sum()
    };
    match injection {
        Injection::PortDown => {
            // Any other port may have routes to those.
            device.each_transport(|host| {
                host.peers.forget_routes();
                network::on_iwarp(host, IwarpTransport::heed_port_state);
            });
            announce(EventKind::PortError)
        }
        _ if own == 0 => 0,
        Injection::PortUp => announce(EventKind::PortActive),
        Injection::QpError(number) => fail_qps(device, own, *number),
        Injection::DeviceFatal => {
            let (heard, reason) =
                (device.contexts.fail(), "`adverb inject device-fatal` failed its device");
            device.each_transport(|host| {
                in_use(host).into_iter().for_each(|qp| endpoint::force_error(host, qp, reason));
            });
            core.recipient.get().inspect(|recipient| recipient.device_failed(index));
            heard
        }
        Injection::Fault(list) => faults::replace(device_guid(index), list).into(),
    }
}

/// Fails the queue pair with this number, or else all, on these ports. Returns how many that was.
fn fail_qps(device: &Device, ports: u64, number: Option<QpNumber>) -> u32 {
    let mut count = 0;
    device.each_transport(|host| {
        for index in in_use(host) {
            let qp = &mut host.qps[index].qp;
            if ports & host.setup.port.id.bit() != 0
                && number.is_none_or(|it| it == qp.parts.number)
            {
                qp.raise(EventKind::QpFatal);
                endpoint::force_error(host, index, "`adverb inject qp-error` failed it");
                count += 1;
            }
        }
    });
    count
}

/// The program's queue pairs. The other entries of the table stand for XRC SRQs.
fn endpoints<'a>(host: &'a Host<'_>) -> impl Iterator<Item = &'a Endpoint> {
    host.qps.values().filter(|endpoint| endpoint.qp.parts.kind != QpType::XrcRecv)
}

fn in_use(host: &Host<'_>) -> Vec<QpIndex> {
    let qps = endpoints(host).map(|endpoint| &endpoint.qp);
    let live = qps.filter(|qp| !matches!(qp.state(), QpState::Reset | QpState::Error));
    live.map(|qp| qp.parts.index).collect()
}

fn report(core: &Core) -> Report {
    let command = fs::read("/proc/self/comm").unwrap_or_default();
    let command = String::from_utf8_lossy(command.trim_ascii_end()).into();
    let mut report = Report { time: clock(), command, ..Report::default() };
    let mut failures = Vec::new();
    for device in core.devices() {
        report.memory_keys += device.keys.registry().count() as u32;
        let objects = device.report();
        report.pds += objects.pds.len() as u32;
        report.cqs += objects.cqs.len() as u32;
        report.devices.push(objects);
        report.channels += device.count_channels();
        device.shards.each().for_each(|shard| failures.extend(shard.objects.failures.clone()));
        let name = device.config.name();
        device.each_transport(|host| {
            report.counters =
                report.counters.plus(&host.setup.counters.read().since(&host.setup.earlier));
            report.qps.extend(endpoints(host).map(|endpoint| describe(host, &name, endpoint)));
        });
    }
    failures.sort_by_key(|failed| failed.time);
    let latest = failures.drain(failures.len().saturating_sub(FAILURES_KEPT)..);
    report.failures.extend(latest.map(|it| QpFailure { qp: it.qp, failure: it.failure }));
    report
}

fn describe(host: &Host<'_>, device: &str, endpoint: &Endpoint) -> QpReport {
    let (objects, qp, parts) = (&*host.objects, &endpoint.qp, &endpoint.qp.parts);
    let receives = &objects.receive_queues[parts.receive_queue];
    let [send_cq, receive_cq] = [parts.send_cq, parts.recv_cq]
        .map(|cq| &objects.cqs[cq])
        .map(|cq| Fill { used: cq.len() as u32, capacity: cq.capacity() });
    QpReport {
        number: parts.number,
        device: device.into(),
        port: host.setup.port.id.number(),
        kind: parts.kind,
        state: qp.state(),
        peer: Some(qp.attributes.peer).filter(|peer| peer.0 != 0),
        pd: parts.pd.0,
        cqs: [parts.send_cq.0, parts.recv_cq.0],
        psns: (qp.attributes.send_psn.0, qp.attributes.recv_psn.0),
        send_queue: Fill { used: qp.sq.outstanding(), capacity: parts.capacities.max_send_wr },
        receive_queue: Fill { used: receives.waiting(), capacity: receives.attributes().max_wr },
        send_cq,
        receive_cq,
        completed: qp.sq.completed(),
        retrying: endpoint.retrying(),
    }
}

/// A report may be larger than a socket holds, and the service thread cannot wait for a reader.
fn send_report(socket: &PrivateFd, report: &Report) -> io::Result<bool> {
    let bytes = encode(report);
    let file = PrivateFd::open(|| memory_file("adverb-report", bytes.len()))?;
    rustix::io::write(&file, &bytes)?;
    socket::send(socket, &encode(&()), &[file.as_fd()])
}
