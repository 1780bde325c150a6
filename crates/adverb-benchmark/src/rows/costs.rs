//! The rows that move no bytes, or none through adverb.

use super::{BULK, MIB, case};
use crate::floors::Floor;
use crate::row::Subject::{self, BareCase, Case, StartUp};
use crate::row::Target::{Figure, Ratio};
use crate::row::{Row, Table};
use crate::unit::Unit::{Bytes, BytesPerSecond, Cores, MessagesPerSecond, Seconds};

const COST: Table = Table::new("Cost and scale");
const FLOORS: Table = Table::new("Floors");

pub fn cost() -> Vec<Row> {
    let memory = |stem, title, name, mebibytes: u64| {
        COST.row(stem, title, Bytes, case(name)).must(Figure((mebibytes * MIB) as f64))
    };
    let processor = |stem, title, name| COST.row(stem, title, Cores, case(name)).must(Figure(1e-3));
    let start = |stem, title, arguments, prints| {
        COST.row(stem, title, Seconds, StartUp { arguments, prints })
    };
    let crowded = COST.row(
        "crowd-lat",
        "Send latency beside 4,095 idle QPs",
        Seconds,
        case("traffic/crowded_latency"),
    );
    let group = COST.row(
        "all-to-all",
        "A round among 16 spinning processes",
        Seconds,
        case("group/spinning"),
    );
    vec![
        start("start-up", "`adverb run -- ibv_devices`", "run -- ibv_devices", "adverb0")
            .must(Figure(20e-3)),
        start("hooks-start", "`adverb run -- true`", "run -- true", "").must(Figure(5e-3)),
        start(
            "cluster-start",
            "A cluster of 16 hosts, from start to end",
            "cluster --hosts 16 -- true",
            "",
        )
        .must(Figure(1.0)),
        COST.row("hooks-open", "Opening and closing a file", Seconds, case("hooks/open"))
            .beside(BareCase("hooks/open"))
            .must(Ratio(1.05)),
        COST.row(
            "hooks-malloc",
            "`malloc` and `free` of a small block, with 10,000 regions",
            Seconds,
            case("hooks/malloc_among_regions"),
        )
        .beside(BareCase("hooks/malloc"))
        .must(Ratio(1.1)),
        processor("cpu-idle", "Connected and idle", "cost/idle"),
        processor("cpu-asleep", "Asleep on a completion channel", "cost/asleep"),
        memory("crowd-memory", "A process with 4,096 used QPs", "cost/crowd", 256),
        Row { size: 8, ..crowded }
            .beside(Case { name: "traffic/send_latency", label: "alone" })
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

pub fn scaling() -> Vec<Row> {
    let row = |stem, title, unit, name| COST.row(stem, title, unit, case(name));
    vec![
        row(
            "threads-rate",
            "8 B sends from two threads with their own QPs and CQs",
            MessagesPerSecond,
            "threads/rate_of_two",
        )
        .beside(Case { name: "threads/rate_of_one", label: "one thread" })
        .must(Ratio(1.7))
        .goal(Ratio(2.0)),
        row(
            "threads-cpu",
            "Processor time for a send among 256 such threads",
            Seconds,
            "threads/cost_of_many",
        )
        .beside(Case { name: "threads/cost_of_one", label: "one thread" })
        .must(Ratio(2.0))
        .goal(Ratio(1.2)),
        row(
            "destroy-qps",
            "Destroying 10,000 QPs with completions and events pending",
            Seconds,
            "destroy/many",
        )
        .beside(Case { name: "destroy/few", label: "1,000 QPs" })
        .must(Ratio(12.0)),
    ]
}

pub fn floors() -> Vec<Row> {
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
