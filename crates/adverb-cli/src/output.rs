//! Printing that never panics, as `println!` does on a full disk or a closed pipe.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};
use signal_hook::consts::SIGPIPE;
use signal_hook::low_level::emulate_default_handler;

/// Writes to standard output. If its reader has gone, as `head` does, the process ends silently.
pub fn print(text: impl AsRef<[u8]>) -> Result<()> {
    match io::stdout().write_all(text.as_ref()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => emulate_default_handler(SIGPIPE),
        outcome => outcome,
    }
    .context("writing to standard output")
}

/// Writes `adverb: PROBLEM` to standard error, if it can.
pub fn complain(problem: impl Display) {
    let _ = writeln!(io::stderr(), "adverb: {problem}");
}

/// Text from a program, without the control characters that would act on a terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}
