//! `adverb bench`: latency and bandwidth between two processes.
//!
//! The two [sides](side) are this program again, started as `adverb run` starts any other, and
//! they reach the NIC through the C functions of [libibverbs](verbs).

mod end;
mod iwarp;
mod order;
mod pair;
pub mod side;
mod verbs;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use self::order::Operation;
pub use self::order::{Memory, Pace, Work};
pub use self::pair::Pair;
use crate::options::Options;
use crate::output::print;
use crate::values::trimmed;

const MAX_SIZE: u64 = 1 << 30;

/// The arguments of `adverb bench`.
#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    options: Options,

    /// The sizes of message to time, up to 1G; K, M and G are powers of 1024
    #[arg(long, short, value_name = "BYTES", value_delimiter = ',', value_parser = parse_size)]
    #[arg(default_value = "8,4K,64K,1M")]
    size: Vec<u32>,

    /// About how long to spend on each figure
    #[arg(long, short, value_name = "MILLISECONDS", default_value_t = 150)]
    #[arg(value_parser = trimmed(str::parse::<u32>))]
    time: u32,

    /// Where the buffers come from
    #[arg(long, short, value_enum, ignore_case = true, default_value_t = Memory::PageAligned)]
    memory: Memory,

    /// Print JSON in place of a table
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    nic: String,
    link: Option<String>,
    direct: String,
    memory: Memory,
    results: Vec<Figures>,
}

#[derive(Serialize)]
struct Figures {
    operation: Operation,
    bytes: u32,
    latency_seconds: f64,
    bytes_per_second: f64,
    messages_per_second: f64,
}

/// Times each operation at each size, and prints the figures.
pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    let options = &arguments.options;
    let report = Report {
        nic: options.nics()?.to_string(),
        link: options.link()?.map(|link| link.to_string()),
        direct: options.config()?.direct.to_string(),
        memory: arguments.memory,
        results: measure(arguments)?,
    };
    let text = if arguments.json {
        serde_json::to_string_pretty(&report)?
    } else {
        report.table(&options.summary()?)
    };
    print(text + "\n")?;
    Ok(ExitCode::SUCCESS)
}

fn measure(arguments: &Arguments) -> Result<Vec<Figures>> {
    let duration = Duration::from_millis(arguments.time.into());
    let largest = arguments.size.iter().copied().fold(Operation::WORD, u32::max);
    let mut pair = Pair::start(&arguments.options, largest, arguments.memory)?;
    let rows = pair.operations(&arguments.size);
    // It draws nothing unless stderr is a terminal.
    let progress = ProgressBar::new(rows.len() as u64)
        .with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?)
        .with_finish(ProgressFinish::AndClear);
    let figures = rows.into_iter().map(|(operation, bytes)| {
        progress.set_message(format!("{operation}, {bytes} bytes"));
        let mut time = |pace| pair.time(Work { operation, bytes, pace }, duration);
        let (latency_seconds, interval) = (time(Pace::OneAtATime)?, time(Pace::Stream)?);
        progress.inc(1);
        let (bytes_per_second, messages_per_second) = (f64::from(bytes) / interval, 1.0 / interval);
        Ok(Figures { operation, bytes, latency_seconds, bytes_per_second, messages_per_second })
    });
    figures.collect()
}

impl Report {
    fn table(&self, options: &str) -> String {
        let Self { memory, results, .. } = self;
        let rows = results.iter().map(|figures| {
            format!(
                "{:<9} {:>10} {:>11.3} µs {:>8.2} GB/s {:>9.3} M/s\n",
                figures.operation,
                figures.bytes,
                figures.latency_seconds * 1e6,
                figures.bytes_per_second / 1e9,
                figures.messages_per_second / 1e6,
            )
        });
        format!(
            "Two processes, one RC connection, {memory} memory, {options}\n\n\
             Operation      Bytes        Latency     Bandwidth          Rate\n{}\n\
             Latency is one way for send and write, and there and back for read and atomic.",
            String::from_iter(rows)
        )
    }
}

fn parse_size(text: &str) -> Result<u32> {
    let bytes = crate::values::bytes(text)?;
    ensure!((1..=MAX_SIZE).contains(&bytes), "a size is from 1 to 1G");
    Ok(bytes as u32)
}

#[cfg(test)]
mod tests {
    use super::parse_size;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in ["65536", "64k", " 64 KiB", "64KB\r\n"] {
            assert_eq!(parse_size(text).unwrap(), 1 << 16, "{text:?}");
        }
        for text in ["", "0", "-1", "2G", "many"] {
            assert!(parse_size(text).is_err(), "{text:?}");
        }
    }
}
