//! The rows that set adverb beside another way to move the same bytes.

use super::{BULK, KIB, MIB, case, perftest};
use crate::api::Path;
use crate::floors::Floor;
use crate::mpi::Transport;
use crate::perftest::Perftest;
use crate::row::Subject::{self, Ucx};
use crate::row::Target::{Figure, Ratio};
use crate::row::{Row, Table};
use crate::traffic::{Interface, Site, Traffic, Work};
use crate::ucx::OnAdverb;
use crate::unit::Unit::{BytesPerSecond, MessagesPerSecond, Seconds};

pub const ALIGNED: Table = Table::new("One host, page-aligned memory");
pub const HEAP: Table = Table::new("One host, heap memory").on_the_heap();
const BUSY: Table = Table::new("Beside a busy process, page-aligned memory").with_neighbour();
const SHAREABLE: Table = Table::new("Rust API, shareable memory");
const HOSTS: Table = Table::new("Between network namespaces, page-aligned memory");
const MIDDLEWARE: Table =
    Table::new("Middleware on adverb beside its own shared memory, with buffers from `malloc`");
const RSOCKETS: Table = Table::new("rsockets, with buffers from `malloc`");
const KERNEL: Table = Table::new("Beside the kernel's device, page-aligned memory");

const RC_VERBS: OnAdverb =
    OnAdverb { nic: "soft", transports: "rc_verbs,ud_verbs:aux", devx: true };

pub fn aligned_bandwidth() -> Vec<Row> {
    let bandwidth = |stem, title, command| {
        let row = ALIGNED.row(stem, title, BytesPerSecond, perftest(command));
        row.beside(Ucx("tag_bw")).floor(Floor::Memcpy).must(Ratio(3.0)).goal(Ratio(5.0))
    };
    let rate = |stem, title, command| {
        ALIGNED.row(stem, title, MessagesPerSecond, perftest(command)).beside(Ucx("tag_bw"))
    };
    let send = bandwidth("send-bw", "Send bandwidth", "ib_send_bw");
    let lists = "ib_send_bw --post_list=64 --recv_post_list=64 --tx-depth=512";
    let singles = rate("single-rate", "Send rate, one at a time", "ib_send_bw");
    [
        send.floor(Floor::Ring).must(Ratio(1.0)).goal(Ratio(2.0)).at(&[4 * KIB]),
        send.at(BULK),
        bandwidth("write-bw", "Write bandwidth", "ib_write_bw").at(BULK),
        bandwidth("read-bw", "Read bandwidth", "ib_read_bw").at(BULK),
        rate("send-rate", "Send rate, lists of 64", lists)
            .must(Ratio(1.0))
            .goal(Ratio(2.0))
            .at(&[8]),
        singles.must(Ratio(0.6)).goal(Ratio(1.0)).at(&[8]),
    ]
    .concat()
}

pub fn aligned_latency() -> Vec<Row> {
    let latency = |stem, title, command| {
        ALIGNED.row(stem, title, Seconds, perftest(command)).beside(Ucx("tag_lat"))
    };
    let short = |row: Row, goal| row.floor(Floor::CacheLine).must(Ratio(1.5)).goal(Ratio(goal));
    let send = latency("send-lat", "Send latency", "ib_send_lat");
    let atomic = latency("atomic-lat", "Atomic latency, target asleep", "ib_atomic_lat");
    [
        short(send, 1.0).at(&[8]),
        send.at(&[4 * KIB]),
        send.must(Ratio(1.0)).goal(Ratio(0.5)).at(&[64 * KIB]),
        short(latency("write-lat", "Write latency", "ib_write_lat"), 1.0).at(&[8, 333]),
        short(latency("read-lat", "Read latency", "ib_read_lat"), 0.5).at(&[8, 333]),
        atomic
            .beside(Subject::Floor(Floor::CacheLine))
            .must(Figure(1e-6))
            .goal(Ratio(3.0))
            .at(&[8]),
    ]
    .concat()
}

pub fn heap() -> Vec<Row> {
    let bandwidth = |stem, title, command| {
        let row = HEAP.row(stem, title, BytesPerSecond, perftest(command)).beside(Ucx("tag_bw"));
        row.floor(Floor::VmHalves).must(Ratio(1.5)).goal(Ratio(2.0)).at(BULK)
    };
    let latency = |stem, title, command| {
        let row = HEAP.row(stem, title, Seconds, perftest(command));
        row.beside(Subject::Floor(Floor::Pwrite)).must(Ratio(1.4)).goal(Ratio(1.1)).at(&[8])
    };
    [
        bandwidth("heap-send-bw", "Send bandwidth", "ib_send_bw"),
        bandwidth("heap-write-bw", "Write bandwidth", "ib_write_bw"),
        bandwidth("heap-read-bw", "Read bandwidth", "ib_read_bw"),
        latency("heap-write-lat", "Write latency", "ib_write_lat"),
        latency("heap-read-lat", "Read latency", "ib_read_lat"),
    ]
    .concat()
}

/// The busy process shares a core with the server.
pub fn busy() -> Vec<Row> {
    let bandwidth = |stem, title, command| {
        BUSY.row(stem, title, BytesPerSecond, perftest(command)).beside(Ucx("tag_bw")).at(&[MIB])
    };
    let latency = |stem, title, command| {
        BUSY.row(stem, title, Seconds, perftest(command)).beside(Ucx("tag_lat")).at(&[8])
    };
    [
        bandwidth("busy-send-bw", "Send bandwidth", "ib_send_bw"),
        bandwidth("busy-write-bw", "Write bandwidth", "ib_write_bw"),
        bandwidth("busy-read-bw", "Read bandwidth", "ib_read_bw"),
        latency("busy-send-lat", "Send latency", "ib_send_lat"),
        latency("busy-write-lat", "Write latency", "ib_write_lat"),
    ]
    .concat()
}

pub fn shareable() -> Vec<Row> {
    let row = |stem, title, unit, work| SHAREABLE.row(stem, title, unit, rust(Path::Safe, work));
    let write_lat = row("rust-write-lat", "Write latency", Seconds, Work::WriteLatency)
        .beside(Ucx("ucp_put_lat"));
    let write_bw = row("rust-write-bw", "Write bandwidth", BytesPerSecond, Work::Puts)
        .beside(Ucx("ucp_put_bw"));
    let read_bw = row("rust-read-bw", "Read bandwidth", BytesPerSecond, Work::ReadStream)
        .beside(Ucx("ucp_put_bw"));
    let send_bw =
        row("rust-send-bw", "Send bandwidth", BytesPerSecond, Work::Tags).beside(Ucx("tag_bw"));
    let send_lat =
        row("rust-send-lat", "Send latency", Seconds, Work::SendLatency).beside(Ucx("tag_lat"));
    [
        write_lat.floor(Floor::CacheLine).must(Ratio(2.0)).goal(Ratio(1.0)).at(&[8]),
        write_bw.floor(Floor::Memcpy).must(Ratio(1.0)).goal(Ratio(1.7)).at(BULK),
        read_bw.floor(Floor::Memcpy).must(Ratio(1.0)).goal(Ratio(1.7)).at(BULK),
        send_lat.floor(Floor::CacheLine).at(&[8]),
        send_bw.must(Ratio(3.0)).goal(Ratio(5.0)).at(BULK),
    ]
    .concat()
}

/// Each is set beside the same work posted raw, so that its ratio is what safety costs.
pub fn safety() -> Vec<Row> {
    let row = |stem, title, unit, work| {
        let row = SHAREABLE.row(stem, title, unit, rust(Path::Safe, work));
        let must = Ratio(if matches!(unit, Seconds) { 1.05 } else { 0.95 });
        row.beside(rust(Path::Raw, work)).must(must)
    };
    [
        row("safe-write-lat", "Write latency", Seconds, Work::WriteLatency).at(&[8]),
        row("safe-send-lat", "Send latency", Seconds, Work::SendLatency).at(&[8]),
        row("safe-write-bw", "Write bandwidth", BytesPerSecond, Work::Puts).at(&[64 * KIB]),
        row("safe-write-rate", "Write rate", MessagesPerSecond, Work::Puts).at(&[8]),
        row("safe-send-rate", "Send rate, lists of 32", MessagesPerSecond, Work::SendStream)
            .at(&[8]),
    ]
    .concat()
}

pub fn between_hosts() -> Vec<Row> {
    let row = |stem, title, options, command: &'static str, mtu| {
        let (unit, peer) = if command.contains("_lat") {
            (Seconds, "tag_lat")
        } else {
            (BytesPerSecond, "tag_bw")
        };
        let subject = Subject::PerftestBetween(Perftest { command, options }, mtu);
        HOSTS.row(stem, title, unit, subject).beside(Subject::UcxBetween(peer, mtu))
    };
    let (roce, iwarp) = ("--link roce", "--link iwarp");
    let bulk = |row: Row| row.must(Ratio(1.0)).goal(Ratio(2.0)).at(&[64 * KIB, MIB]);
    let latency = row("net-roce-lat", "RoCEv2 send latency", roce, "ib_send_lat", 9000);
    let between = |command, options| Subject::PerftestBetween(Perftest { command, options }, 9000);
    let short = row("net-roce-short-bw", "RoCEv2 send, beside iWARP's", roce, "ib_send_bw", 9000);
    let short = short.beside(between("ib_send_bw -R", iwarp)).must(Ratio(0.8)).goal(Ratio(1.0));
    let lone =
        row("net-roce-write-lat", "RoCEv2 lone write, beside a send", roce, "ib_write_lat", 9000);
    let lone = lone.beside(between("ib_send_lat", roce)).must(Ratio(3.0)).goal(Ratio(1.5));
    [
        bulk(row("net-roce-send-bw", "RoCEv2 send, MTU 9000", roce, "ib_send_bw", 9000)),
        bulk(row("net-roce-write-bw", "RoCEv2 write, MTU 9000", roce, "ib_write_bw", 9000)),
        bulk(row("net-roce-read-bw", "RoCEv2 read, MTU 9000", roce, "ib_read_bw", 9000)),
        bulk(row("net-iwarp-write-bw", "iWARP write, MTU 9000", iwarp, "ib_write_bw -R", 9000)),
        row("net-roce-1500-bw", "RoCEv2 write, MTU 1500", roce, "ib_write_bw", 1500).at(&[MIB]),
        row("net-iwarp-1500-bw", "iWARP write, MTU 1500", iwarp, "ib_write_bw -R", 1500).at(&[MIB]),
        short.at(&[7000]),
        latency.must(Ratio(1.3)).goal(Ratio(0.7)).at(&[8]),
        lone.at(&[8]),
        row("net-iwarp-lat", "iWARP send latency", iwarp, "ib_send_lat -R", 9000).at(&[8]),
    ]
    .concat()
}

/// Each is set beside the same work on a bare pair of interfaces.
pub fn cluster() -> Vec<Row> {
    let row = |stem, title, unit, command| {
        let test = Perftest { command, options: "--link roce" };
        let row = HOSTS.row(stem, title, unit, Subject::PerftestInCluster(test));
        row.beside(Subject::PerftestBetween(test, 9000))
    };
    [
        row("cluster-lat", "Send latency in a cluster", Seconds, "ib_send_lat").at(&[8]),
        row("cluster-bw", "Write bandwidth in a cluster", BytesPerSecond, "ib_write_bw")
            .at(&[5003, 300_007]),
    ]
    .concat()
}

pub fn rsockets() -> Vec<Row> {
    let row = |stem, title, unit, name, on_tcp| {
        let tcp = Subject::Case { name: on_tcp, label: "TCP on loopback" };
        RSOCKETS.row(stem, title, unit, case(name)).beside(tcp)
    };
    [
        row("rsocket-lat", "Latency", Seconds, "streams/rsocket_latency", "streams/tcp_latency")
            .at(&[8, 5003, 300_007]),
        row(
            "rsocket-bw",
            "Bandwidth",
            BytesPerSecond,
            "streams/rsocket_bandwidth",
            "streams/tcp_bandwidth",
        )
        .at(&[333, 5003, 300_007]),
    ]
    .concat()
}

pub fn waiting() -> Vec<Row> {
    let row = |stem, title, path| {
        let row = SHAREABLE.row(stem, title, Seconds, rust(path, Work::SendLatency));
        row.beside(rust(Path::Safe, Work::SendLatency)).at(&[8])
    };
    [
        row("blocking-lat", "Send latency, with `wait`", Path::Blocking),
        row("async-lat", "Send latency, with `wait_async`", Path::Async),
    ]
    .concat()
}

pub fn middleware() -> Vec<Row> {
    let ucx = |stem, title, unit, test| {
        MIDDLEWARE.row(stem, title, unit, Subject::UcxOnAdverb(test, RC_VERBS)).beside(Ucx(test))
    };
    let mpi = |stem, title, unit, work| {
        let subject = |transport| Subject::Mpi(transport, work);
        MIDDLEWARE
            .row(stem, title, unit, subject(Transport::Adverb))
            .beside(subject(Transport::Own))
    };
    let ping_pong = mpi("mpi-lat", "Open MPI ping-pong", Seconds, "ping-pong");
    let stream = mpi("mpi-bw", "Open MPI stream", BytesPerSecond, "stream");
    [
        ucx("ucx-lat", "UCX `tag_lat` on `rc_verbs`", Seconds, "tag_lat").at(&[8]),
        ucx("ucx-bw", "UCX `tag_bw` on `rc_verbs`", BytesPerSecond, "tag_bw").at(&[5003, MIB]),
        ping_pong.must(Ratio(2.0)).goal(Ratio(1.0)).at(&[8]),
        ping_pong.at(&[47_111]),
        stream.must(Ratio(1.3)).goal(Ratio(2.0)).at(&[MIB]),
        mpi("mpi-allreduce", "Open MPI allreduce", Seconds, "allreduce").at(&[8000]),
    ]
    .concat()
}

/// These need a device of the kernel's, such as rxe in `scripts/kernel-guest`.
pub fn kernel() -> Vec<Row> {
    let row = |stem, title, unit, command| {
        let on_kernel = Subject::KernelPerftest(Perftest { command, options: "" });
        KERNEL.row(stem, title, unit, perftest(command)).beside(on_kernel)
    };
    let write = row("kernel-write-bw", "Write bandwidth", BytesPerSecond, "ib_write_bw");
    [
        write.must(Ratio(10.0)).goal(Ratio(20.0)).at(&[64 * KIB]),
        row("kernel-send-lat", "Send latency", Seconds, "ib_send_lat").at(&[8]),
    ]
    .concat()
}

fn rust(path: Path, work: Work) -> Subject {
    Subject::Traffic(Traffic { work, interface: Interface::Rust(path), site: Site::SOFT })
}
