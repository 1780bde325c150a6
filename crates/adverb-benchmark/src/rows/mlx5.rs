//! The rows of what only mlx5 has: DC, DEVX, and UCX's own driver for it.

use super::MIB;
use crate::perftest::Perftest;
use crate::row::Target::Figure;
use crate::row::{Row, Subject, Table};
use crate::ucx::OnAdverb;
use crate::unit::Unit::{BytesPerSecond, MessagesPerSecond, Seconds};

const MLX5: Table = Table::new("DC and DEVX on the model of mlx5, page-aligned memory");

/// Each is set beside the same work over RC.
pub fn dc() -> Vec<Row> {
    let row = |stem, title, unit, command: &'static str| {
        let on_mlx5 = |command| Subject::Perftest(Perftest { command, options: "--nic mlx5" });
        let over_dc = on_mlx5(format!("{command} -c DC").leak());
        MLX5.row(stem, title, unit, over_dc).beside(on_mlx5(command))
    };
    [
        row("dc-send-lat", "DC send latency", Seconds, "ib_send_lat").at(&[8]),
        row("dc-read-lat", "DC read latency", Seconds, "ib_read_lat").at(&[8]),
        row("dc-write-rate", "DC write rate", MessagesPerSecond, "ib_write_bw").at(&[8]),
        row("dc-send-bw", "DC send bandwidth", BytesPerSecond, "ib_send_bw").at(&[5003, 300_007]),
        row("dc-write-bw", "DC write bandwidth", BytesPerSecond, "ib_write_bw")
            .at(&[5003, 300_007]),
    ]
    .concat()
}

/// UCX writes WQEs and reads CQEs itself. Each row is set beside the same with queues made by verbs.
pub fn ucx() -> Vec<Row> {
    let row = |stem, title, unit, test, transports| {
        let subject = |devx| Subject::UcxOnAdverb(test, OnAdverb { nic: "mlx5", transports, devx });
        MLX5.row(stem, title, unit, subject(true)).beside(subject(false))
    };
    let (rc, dc) = ("rc_mlx5,ud_mlx5:aux", "dc_mlx5,ud_mlx5:aux");
    let latency = row("ucx-mlx5-lat", "UCX `tag_lat` on `rc_mlx5`", Seconds, "tag_lat", rc);
    [
        latency.must(Figure(20e-6)).goal(Figure(2e-6)).at(&[8]),
        row("ucx-mlx5-bw", "UCX `tag_bw` on `rc_mlx5`", BytesPerSecond, "tag_bw", rc)
            .at(&[5003, MIB]),
        row("ucx-dc-lat", "UCX `tag_lat` on `dc_mlx5`", Seconds, "tag_lat", dc).at(&[8]),
        row("ucx-dc-bw", "UCX `tag_bw` on `dc_mlx5`", BytesPerSecond, "tag_bw", dc)
            .at(&[5003, MIB]),
    ]
    .concat()
}
