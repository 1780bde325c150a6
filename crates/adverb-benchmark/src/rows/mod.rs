//! Every row, as data. To add a table, write a function like the others and list it in [`all`].

mod costs;
mod grid;
mod mlx5;
mod peers;
mod variants;

pub use peers::{ALIGNED, HEAP};

use crate::perftest::Perftest;
use crate::row::{Row, Subject};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const BULK: &[u64] = &[64 * KIB, 256 * KIB, MIB, 8 * MIB];

/// Every row, in the order of printing.
pub fn all() -> Vec<Row> {
    [
        peers::aligned_bandwidth(),
        peers::aligned_latency(),
        peers::heap(),
        peers::busy(),
        peers::shareable(),
        peers::safety(),
        peers::waiting(),
        variants::services(),
        variants::connecting(),
        variants::shapes(),
        variants::families(),
        mlx5::dc(),
        mlx5::ucx(),
        grid::cells(),
        peers::middleware(),
        peers::rsockets(),
        peers::between_hosts(),
        peers::cluster(),
        peers::kernel(),
        costs::cost(),
        costs::scaling(),
        costs::floors(),
    ]
    .concat()
}

fn perftest(command: &'static str) -> Subject {
    Subject::Perftest(Perftest { command, options: "" })
}

fn case(name: &'static str) -> Subject {
    Subject::Case { name, label: "adverb" }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::row::Target::Ratio;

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
