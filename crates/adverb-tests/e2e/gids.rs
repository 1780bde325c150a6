//! The GID tables of RoCE ports.

use crate::harness::{Sandbox, compile};

#[test]
fn each_family_lays_its_table_out_as_its_hardware_does() {
    let (ipv4_second, ipv4_fourth) = ("GID[  1]:::ffff:127.0.0.1,", "GID[  3]:::ffff:127.0.0.1,");
    for (nic, length, entry) in [
        ("soft", 16, ipv4_second),
        ("irdma", 32, ipv4_second),
        ("qedr", 128, ipv4_fourth),
        ("mlx5", 255, ipv4_fourth),
        ("bnxt_re", 256, ipv4_fourth),
    ] {
        let command = format!("unshare -rn adverb run --link roce --nic {nic} ibv_devinfo -v");
        let report = Sandbox::new().plain(&command).succeeds().stdout.replace('\t', "");
        assert!(report.contains(&format!("gid_tbl_len:{length}\n")), "{nic}");
        assert!(report.contains(&format!("{entry} RoCE v2")), "{nic}");
    }
}

#[test]
fn every_case_passes() {
    let sandbox = Sandbox::new();
    sandbox.install(compile("gids"));
    for nic in ["soft", "mlx5", "mlx5 --driver stock", "bnxt_re --driver stock"] {
        sandbox.plain(&format!("unshare -r adverb run --link roce --nic {nic} gids")).succeeds();
    }
}
