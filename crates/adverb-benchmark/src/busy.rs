//! Notices other work on the benchmark's cores, which would make its figures meaningless.

use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};

use crate::process::Cores;

/// The kernel counts in hundredths of a second, so a shorter look would say little.
const LOOK: Duration = Duration::from_millis(200);
const MOST_IN_USE: f64 = 0.25;

/// Whether either core is in use while this process sleeps.
pub fn is_busy(cores: Cores) -> Result<bool> {
    let read = || fs::read_to_string("/proc/stat").context("reading /proc/stat");
    let before = read()?;
    thread::sleep(LOOK);
    let after = read()?;
    let in_use = |core| share_in_use(&before, &after, core).context("a core is not in /proc/stat");
    Ok(in_use(cores.server)?.max(in_use(cores.client)?) > MOST_IN_USE)
}

fn share_in_use(before: &str, after: &str, core: usize) -> Option<f64> {
    let ([idle_before, all_before], [idle, all]) = (ticks(before, core)?, ticks(after, core)?);
    Some(1.0 - (idle - idle_before) / (all - all_before))
}

/// A core's idle ticks, and all its ticks. The columns after the eighth repeat earlier ones.
fn ticks(table: &str, core: usize) -> Option<[f64; 2]> {
    let line = table.lines().find_map(|line| line.strip_prefix(&format!("cpu{core} ")))?;
    let columns: Vec<f64> = line.split(' ').take(8).map_while(|word| word.parse().ok()).collect();
    let [_, _, _, idle, waiting_for_disk, ..] = columns[..] else { return None };
    Some([idle + waiting_for_disk, columns.iter().sum()])
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_cores_use_is_read_from_its_own_line() {
        let before = "cpu10 0 0 0 0 0 0 0 0 0 0\ncpu1 10 0 10 100 0 0 0 0 0 0\n";
        let after = "cpu10 20 0 0 0 0 0 0 0 0 0\ncpu1 12 2 11 110 5 0 0 0 2 0\n";
        assert_eq!(super::share_in_use(before, after, 1), Some(0.25));
        assert_eq!(super::share_in_use(before, after, 2), None);
    }
}
