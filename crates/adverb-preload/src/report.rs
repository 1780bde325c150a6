//! Explanations on stderr: each printed once, and never a flood.

use std::collections::{BTreeMap, BTreeSet};
use std::io::IoSlice;
use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, fmt, thread};

use adverb_abi::{LOG_VARIABLE, QUIET_VARIABLE, TRACE_VARIABLE, is_on};
use adverb_sys::file_size::growing;
use adverb_sys::tally;
use log::{Level, Log, Metadata, Record};
use rustix::fs::{FileType, Mode, OFlags, fstat};

/// How many messages are printed that differ only in their numbers.
const MOST_ALIKE: usize = 5;
/// How many kinds of message are printed in all.
const MOST_KINDS: usize = 100;
/// A forked child may inherit the lock held, so a message waits no longer than this for it.
const PATIENCE: Duration = Duration::from_millis(100);

/// Prints `adverb: MESSAGE`, unless it has been printed before or the user asked for quiet.
pub fn once(message: fmt::Arguments<'_>) {
    if let Some(line) = deliver(message) {
        tally::explanation(&line);
    }
}

/// As [`once`], for the refusal of an absent feature. Programs probe for those, so only a log has it.
pub fn absence(message: fmt::Arguments<'_>) {
    if env::var_os(LOG_VARIABLE).is_some_and(|path| !path.is_empty()) {
        deliver(message);
    }
}

/// Whether the user has asked for no explanations.
pub fn is_quiet() -> bool {
    env::var(QUIET_VARIABLE).is_ok_and(|value| is_on(&value))
}

/// Writes a message to the log, or else to stderr. Returns the line, unless it was a repeat.
fn deliver(message: fmt::Arguments<'_>) -> Option<String> {
    static HISTORY: Mutex<History> = Mutex::new(History(BTreeMap::new()));
    crate::last_refusal::supersede();
    let is_quiet = is_quiet();
    if is_quiet && !tally::is_attached() {
        return None;
    }
    let log = (!is_quiet).then(open_log).flatten();
    // Whoever empties the log, as between two tests, wants each message again.
    let is_emptied = log.as_ref().is_some_and(is_empty_file);
    let (message, start) = (message.to_string(), Instant::now());
    let line = loop {
        match HISTORY.try_lock() {
            Ok(mut history) => {
                if is_emptied {
                    history.0.clear();
                }
                break history.admit(message)?;
            }
            Err(_) if start.elapsed() > PATIENCE => break message,
            Err(_) => thread::yield_now(),
        }
    };
    let append = |log| growing(|| rustix::io::write(&log, format!("{line}\n").as_bytes())).ok();
    if !is_quiet && log.and_then(append).is_none() {
        print(&line);
    }
    Some(line)
}

fn open_log() -> Option<OwnedFd> {
    let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE | OFlags::CLOEXEC;
    rustix::fs::open(env::var_os(LOG_VARIABLE)?, flags, Mode::RUSR | Mode::WUSR).ok()
}

fn is_empty_file(log: &OwnedFd) -> bool {
    fstat(log).is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_file() && it.st_size == 0)
}

/// Prints in one raw write: lines do not interleave, and it neither allocates nor can be cancelled.
pub fn print(line: &str) {
    let parts = ["adverb: ", line, "\n"].map(|part| IoSlice::new(part.as_bytes()));
    let _ = rustix::io::writev(rustix::stdio::stderr(), &parts);
}

/// Sends the devices' warnings through [`once`], and prints their traces if the user asked.
pub fn install_logger() {
    if log::set_logger(&Logger).is_ok() {
        let tracing = env::var(TRACE_VARIABLE).is_ok_and(|value| is_on(&value));
        log::set_max_level(if tracing { Level::Trace } else { Level::Warn }.to_level_filter());
    }
}

struct Logger;

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= Level::Warn || metadata.level() == Level::Trace
    }

    fn log(&self, record: &Record<'_>) {
        match record.level() {
            Level::Error | Level::Warn => once(*record.args()),
            Level::Trace => print(&record.args().to_string()),
            Level::Info | Level::Debug => {}
        }
    }

    fn flush(&self) {}
}

/// The messages printed so far, by kind.
#[derive(Default)]
struct History(BTreeMap<String, BTreeSet<String>>);

impl History {
    /// The line to print for `message`, if any.
    fn admit(&mut self, message: String) -> Option<String> {
        let kind = without_numbers(&message);
        let last_kind = match self.0.len() {
            _ if self.0.contains_key(&kind) => false,
            MOST_KINDS => return None,
            kinds => kinds + 1 == MOST_KINDS,
        };
        let alike = self.0.entry(kind).or_default();
        if alike.len() == MOST_ALIKE || !alike.insert(message.clone()) {
            return None;
        }
        Some(match alike.len() {
            _ if last_kind => format!("{message} (new kinds of message will not be shown)"),
            MOST_ALIKE => format!("{message} (more like this will not be shown)"),
            _ => message,
        })
    }
}

fn without_numbers(message: &str) -> String {
    let words = message.split(|c: char| !c.is_ascii_alphanumeric());
    words.filter(|word| !word.starts_with(|c: char| c.is_ascii_digit())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn printed(messages: impl IntoIterator<Item = String>) -> Vec<String> {
        let mut history = History::default();
        messages.into_iter().filter_map(|message| history.admit(message)).collect()
    }

    #[test]
    fn a_message_is_printed_once() {
        assert_eq!(printed(["a", "b", "a"].map(String::from)), ["a", "b"]);
    }

    #[test]
    fn a_flood_is_folded_and_hides_nothing_else() {
        let flood = (0..10_000).map(|qp| format!("QP {qp:#x} failed after {qp} tries"));
        let lines = printed(flood.chain(["pd is NULL".into()]));
        assert_eq!(lines.len(), MOST_ALIKE + 1);
        assert!(lines[MOST_ALIKE - 1].ends_with("(more like this will not be shown)"));
        assert_eq!(lines[MOST_ALIKE], "pd is NULL");
    }

    #[test]
    fn the_history_is_bounded() {
        let lines = printed((0..10_000).map(|kind| format!("kind{kind}")));
        assert_eq!(lines.len(), MOST_KINDS);
        assert!(lines[MOST_KINDS - 1].ends_with("(new kinds of message will not be shown)"));
    }
}
