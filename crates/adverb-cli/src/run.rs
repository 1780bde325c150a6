//! `adverb run`: becomes a program that has the NIC.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::Result;
use clap::{Args, ValueHint};

use crate::launch::Environment;
use crate::options::Options;
use crate::program::{locate, obstacle};

/// The exit statuses that shells use.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// The arguments of `adverb run`.
#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    options: Options,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    #[arg(value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

/// Replaces this process with the program, and so returns only on failure.
pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    let environment = Environment::new(&arguments.options)?;
    let (program, rest) = arguments.command.split_first().expect("clap requires a program");
    let (status, problem) = match locate(program).map(|path| obstacle(&path)) {
        None => (NOT_FOUND, "command not found".into()),
        Some(Some(obstacle)) => (CANNOT_RUN, obstacle.into()),
        Some(None) => match environment.apply(Command::new(program).args(rest)).exec() {
            error if error.kind() == ErrorKind::NotFound => {
                (NOT_FOUND, "its interpreter was not found".into())
            }
            error => (CANNOT_RUN, error.to_string()),
        },
    };
    eprintln!("adverb: cannot run {program:?}: {problem}");
    Ok(status.into())
}
