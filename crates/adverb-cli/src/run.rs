//! `adverb run`: becomes a program that has the NIC.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::Result;
use clap::{Args, ValueHint};

use crate::launch::Environment;
use crate::options::Options;
use crate::output::complain;
use crate::program::{interpreter, locate, obstacle};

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
    if let Some(status) = refuse(program) {
        return Ok(status);
    }
    Ok(exec(environment.apply(Command::new(program).args(rest))))
}

/// Replaces this process with `command`, or else says why it cannot and returns the exit status.
pub fn exec(command: &mut Command) -> ExitCode {
    let error = command.exec();
    explain_failure(command.get_program(), &error)
}

/// Says why a program did not start, and returns the exit status.
pub fn explain_failure(program: &OsStr, error: &io::Error) -> ExitCode {
    match (error.kind(), locate(program)) {
        (_, None) => explain(program, NOT_FOUND, "command not found"),
        (ErrorKind::NotFound, Some(path)) => {
            let name = interpreter(&path).map(|name| format!(" {name:?}")).unwrap_or_default();
            explain(program, NOT_FOUND, &format!("its interpreter{name} was not found"))
        }
        _ => explain(program, CANNOT_RUN, &error.to_string()),
    }
}

/// If a program is missing, or would not load the NIC, says so and returns the exit status.
pub fn refuse(program: &OsStr) -> Option<ExitCode> {
    match locate(program) {
        None => Some(explain(program, NOT_FOUND, "command not found")),
        Some(path) => obstacle(&path).map(|obstacle| explain(program, CANNOT_RUN, obstacle)),
    }
}

fn explain(program: &OsStr, status: u8, problem: &str) -> ExitCode {
    complain(format_args!("cannot run {program:?}: {problem}"));
    status.into()
}
