//! Every row, as data. To add a table, write a function like those here and list it in [`all`].

use crate::api::{Path, Work};
use crate::floors::Floor;
use crate::perftest::Perftest;
use crate::row::Subject::{self, Case, StartUp, Ucx};
use crate::row::Target::{Figure, Ratio};
use crate::row::{Row, Table};
use crate::unit::Unit::{Bytes, BytesPerSecond, Cores, MessagesPerSecond, Seconds};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const BULK: &[u64] = &[64 * KIB, 256 * KIB, MIB, 8 * MIB];

const HEAP: Table = Table("One host, heap memory");
const SHAREABLE: Table = Table("Rust API, shareable memory");
const SERVICES: Table = Table("Other services, heap memory");
const HOSTS: Table = Table("Between network namespaces, heap memory");
const COST: Table = Table("Cost and scale");
const FLOORS: Table = Table("Floors");

/// Every row, in the order of printing.
pub fn all() -> Vec<Row> {
    [
        heap_bandwidth(),
        heap_latency(),
        shareable(),
        safety(),
        services(),
        extended(),
        connecting(),
        between_hosts(),
        cost(),
        floors(),
    ]
    .concat()
}

fn heap_bandwidth() -> Vec<Row> {
    let bandwidth = |stem, title, command| {
        let row = HEAP.row(stem, title, BytesPerSecond, perftest(command));
        row.beside(Ucx("tag_bw")).floor(Floor::Ring).must(Ratio(1.5)).goal(Ratio(3.0))
    };
    let send = bandwidth("send-bw", "Send bandwidth", "ib_send_bw");
    let lists = perftest("ib_send_bw --post_list=64 --recv_post_list=64 --tx-depth=512");
    let rate = HEAP.row("send-rate", "Send rate, lists of 64", MessagesPerSecond, lists);
    [
        send.must(Ratio(0.8)).goal(Ratio(2.0)).at(&[4 * KIB]),
        send.at(BULK),
        bandwidth("write-bw", "Write bandwidth", "ib_write_bw").at(BULK),
        bandwidth("read-bw", "Read bandwidth", "ib_read_bw").at(BULK),
        rate.beside(Ucx("tag_bw")).must(Ratio(0.5)).goal(Ratio(2.0)).at(&[8]),
    ]
    .concat()
}

fn heap_latency() -> Vec<Row> {
    let latency = |stem, title, command| HEAP.row(stem, title, Seconds, perftest(command));
    let one_sided =
        |row: Row| row.beside(Subject::Floor(Floor::Pwrite)).must(Ratio(1.4)).goal(Ratio(1.1));
    let send = latency("send-lat", "Send latency", "ib_send_lat").beside(Ucx("tag_lat"));
    let atomic = latency("atomic-lat", "Atomic latency, target asleep", "ib_atomic_lat");
    [
        send.floor(Floor::CacheLine).must(Ratio(2.0)).goal(Ratio(1.0)).at(&[8]),
        send.at(&[4 * KIB]),
        send.must(Ratio(1.0)).goal(Ratio(0.5)).at(&[64 * KIB]),
        one_sided(latency("write-lat", "Write latency", "ib_write_lat")).at(&[8]),
        one_sided(latency("read-lat", "Read latency", "ib_read_lat")).at(&[8]),
        atomic
            .beside(Subject::Floor(Floor::CacheLine))
            .must(Figure(1e-6))
            .goal(Ratio(3.0))
            .at(&[8]),
    ]
    .concat()
}

fn shareable() -> Vec<Row> {
    let row =
        |stem, title, unit, work| SHAREABLE.row(stem, title, unit, Subject::Rust(Path::Safe, work));
    let write_lat = row("rust-write-lat", "Write latency", Seconds, Work::WriteLatency)
        .beside(Ucx("ucp_put_lat"));
    let write_bw = row("rust-write-bw", "Write bandwidth", BytesPerSecond, Work::WriteStream)
        .beside(Ucx("ucp_put_bw"));
    let send_lat =
        row("rust-send-lat", "Send latency", Seconds, Work::SendLatency).beside(Ucx("tag_lat"));
    [
        write_lat.floor(Floor::CacheLine).must(Ratio(2.0)).goal(Ratio(1.0)).at(&[8]),
        write_bw.floor(Floor::Memcpy).must(Ratio(0.8)).goal(Ratio(1.5)).at(BULK),
        send_lat.floor(Floor::CacheLine).at(&[8]),
    ]
    .concat()
}

/// Each is set beside the same work posted raw, so that its ratio is what safety costs.
fn safety() -> Vec<Row> {
    let row = |stem, title, unit, work| {
        let row = SHAREABLE.row(stem, title, unit, Subject::Rust(Path::Safe, work));
        let must = Ratio(if matches!(unit, Seconds) { 1.05 } else { 0.95 });
        row.beside(Subject::Rust(Path::Raw, work)).must(must)
    };
    [
        row("safe-write-lat", "Write latency", Seconds, Work::WriteLatency).at(&[8]),
        row("safe-send-lat", "Send latency", Seconds, Work::SendLatency).at(&[8]),
        row("safe-write-bw", "Write bandwidth", BytesPerSecond, Work::WriteStream).at(&[64 * KIB]),
        row("safe-write-rate", "Write rate", MessagesPerSecond, Work::WriteStream).at(&[8]),
        row("safe-send-rate", "Send rate, lists of 32", MessagesPerSecond, Work::SendStream)
            .at(&[8]),
    ]
    .concat()
}

/// Each is set beside the plain RC send, so that its ratio is what the service costs.
fn services() -> Vec<Row> {
    let lat = |stem, title, subject| {
        SERVICES.row(stem, title, Seconds, subject).beside(perftest("ib_send_lat"))
    };
    let bw = |stem, title, subject| {
        SERVICES.row(stem, title, BytesPerSecond, subject).beside(perftest("ib_send_bw"))
    };
    // On InfiniBand, perftest would ask a subnet manager for the group. The group is IPv6, so the
    // source must be too.
    let roce = |command| Subject::Perftest(Perftest { command, link: "roce" });
    let (small, packet, both) = (&[8], &[4 * KIB], &[4 * KIB, 64 * KIB]);
    let events = lat("events-lat", "Event-driven latency", perftest("ib_send_lat --events"));
    [
        lat("srq-lat", "SRQ latency", perftest("ib_send_lat --use-srq")).at(small),
        bw("srq-bw", "SRQ bandwidth", perftest("ib_send_bw --use-srq")).at(both),
        lat("xrc-lat", "XRC latency", perftest("ib_send_lat -c XRC")).at(small),
        bw("xrc-bw", "XRC bandwidth", perftest("ib_send_bw -c XRC")).at(both),
        lat("uc-lat", "UC latency", perftest("ib_send_lat -c UC")).at(small),
        bw("uc-bw", "UC bandwidth", perftest("ib_send_bw -c UC")).at(both),
        lat("ud-lat", "UD latency", perftest("ib_send_lat -c UD")).at(small),
        bw("ud-bw", "UD bandwidth", perftest("ib_send_bw -c UD")).at(packet),
        lat("multicast-lat", "Multicast latency", roce("ib_send_lat -c UD --mcg -x 0")).at(small),
        bw("multicast-bw", "Multicast bandwidth", roce("ib_send_bw -c UD --mcg -x 0")).at(packet),
        events.floor(Floor::Wake).at(small),
        bw("events-bw", "Event-driven bandwidth", perftest("ib_send_bw --events")).at(both),
    ]
    .concat()
}

/// perftest uses the extended calls only on devices that it knows.
fn extended() -> Vec<Row> {
    let row = |stem, title, unit, extended, name| {
        SERVICES
            .row(stem, title, unit, case(extended))
            .beside(Case { name, label: "classic calls" })
    };
    let (latency, stream) = ("send/extended_latency", "send/extended_stream");
    [
        row("extended-lat", "`ibv_wr_*` and extended CQ latency", Seconds, latency, "send/latency")
            .at(&[8]),
        row("extended-rate", "The same, lists of 32", MessagesPerSecond, stream, "send/stream")
            .at(&[8]),
    ]
    .concat()
}

fn connecting() -> Vec<Row> {
    let tcp = Case { name: "connect/by_tcp", label: "TCP on loopback" };
    let row = |stem, title, name| SERVICES.row(stem, title, Seconds, case(name)).beside(tcp);
    vec![
        row("connect-qp", "Connect by `ibv_modify_qp`, send, destroy", "connect/by_hand"),
        row("connect-cm", "Connect by librdmacm, send, disconnect", "connect/by_manager"),
    ]
}

fn between_hosts() -> Vec<Row> {
    let row = |stem, title, link, command: &'static str, mtu| {
        let (unit, peer) = if command.contains("_lat") {
            (Seconds, "tag_lat")
        } else {
            (BytesPerSecond, "tag_bw")
        };
        let subject = Subject::PerftestBetween(Perftest { command, link }, mtu);
        HOSTS.row(stem, title, unit, subject).beside(Subject::UcxBetween(peer, mtu))
    };
    let bulk = |row: Row| row.must(Ratio(1.0)).goal(Ratio(3.0)).at(&[64 * KIB, MIB]);
    let latency = row("net-roce-lat", "RoCEv2 send latency", "roce", "ib_send_lat", 9000);
    [
        bulk(row("net-roce-send-bw", "RoCEv2 send, MTU 9000", "roce", "ib_send_bw", 9000)),
        bulk(row("net-roce-write-bw", "RoCEv2 write, MTU 9000", "roce", "ib_write_bw", 9000)),
        bulk(row("net-roce-read-bw", "RoCEv2 read, MTU 9000", "roce", "ib_read_bw", 9000)),
        bulk(row("net-iwarp-write-bw", "iWARP write, MTU 9000", "iwarp", "ib_write_bw -R", 9000)),
        row("net-roce-1500-bw", "RoCEv2 write, MTU 1500", "roce", "ib_write_bw", 1500).at(&[MIB]),
        row("net-iwarp-1500-bw", "iWARP write, MTU 1500", "iwarp", "ib_write_bw -R", 1500)
            .at(&[MIB]),
        latency.must(Ratio(1.3)).goal(Ratio(0.7)).at(&[8]),
        row("net-iwarp-lat", "iWARP send latency", "iwarp", "ib_send_lat -R", 9000).at(&[8]),
    ]
    .concat()
}

fn cost() -> Vec<Row> {
    let memory = |stem, title, name, mebibytes: u64| {
        COST.row(stem, title, Bytes, case(name)).must(Figure((mebibytes * MIB) as f64))
    };
    let processor = |stem, title, name| COST.row(stem, title, Cores, case(name)).must(Figure(1e-3));
    let crowded = COST.row(
        "crowd-lat",
        "Send latency beside 4,095 idle QPs",
        Seconds,
        case("send/crowded_latency"),
    );
    let group = COST.row(
        "all-to-all",
        "A round among 16 spinning processes",
        Seconds,
        case("group/spinning"),
    );
    vec![
        COST.row("start-up", "`adverb run -- ibv_devices`", Seconds, StartUp).must(Figure(20e-3)),
        processor("cpu-idle", "Connected and idle", "cost/idle"),
        processor("cpu-asleep", "Asleep on a completion channel", "cost/asleep"),
        memory("crowd-memory", "A process with 4,096 used QPs", "cost/crowd", 256),
        Row { size: 8, ..crowded }
            .beside(Case { name: "send/latency", label: "alone" })
            .must(Ratio(1.2)),
        COST.row(
            "register-time",
            "Register and deregister 1 GiB",
            Seconds,
            case("cost/registration_time"),
        ),
        memory("register-memory", "Added by registering 1 GiB", "cost/registration_memory", 1),
        memory("largest-message", "Added by sending 2 GiB", "cost/largest_message", 16),
        group.beside(Case { name: "group/yielding", label: "yielding" }).must(Ratio(4.0)),
    ]
}

fn floors() -> Vec<Row> {
    let row = |stem, title, unit, floor| FLOORS.row(stem, title, unit, Subject::Floor(floor));
    [
        row("floor-line", "A shared cache line", Seconds, Floor::CacheLine).at(&[8]),
        row("floor-pwrite", "`pwrite` to `/proc/PID/mem`", Seconds, Floor::Pwrite).at(&[8]),
        row("floor-wake", "Waking a process by eventfd", Seconds, Floor::Wake).at(&[8]),
        row("floor-ring", "A shared ring, both cores copying", BytesPerSecond, Floor::Ring)
            .at(BULK),
        row("floor-memcpy", "`memcpy` to mapped memory", BytesPerSecond, Floor::Memcpy).at(BULK),
        row("floor-vm-write", "`process_vm_writev`", BytesPerSecond, Floor::VmWrite).at(BULK),
        row("floor-vm-halves", "The same, both ends copying half", BytesPerSecond, Floor::VmHalves)
            .at(BULK),
    ]
    .concat()
}

fn perftest(command: &'static str) -> Subject {
    Subject::Perftest(Perftest { command, link: "ib" })
}

fn case(name: &'static str) -> Subject {
    Case { name, label: "adverb" }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_name_selects_one_row_and_each_ratio_has_a_peer() {
        let rows = all();
        for row in &rows {
            let selected = rows.iter().filter(|other| other.name().starts_with(&row.name()));
            assert_eq!(selected.count(), 1, "{}", row.name());
            let has_ratio = [row.must, row.goal].iter().any(|t| matches!(t, Some(Ratio(_))));
            assert!(row.peer.is_some() || !has_ratio, "{}", row.name());
        }
    }
}
