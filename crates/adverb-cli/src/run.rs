//! `adverb run`: becomes a program that has the NIC.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::Result;
use clap::Args;
use object::elf::{FileHeader64, PT_INTERP};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{Endianness, FileKind, ReadCache};
use rustix::fs::{Access, Mode, access, getxattr};
use rustix::process::{getgid, getuid};

use crate::launch::Environment;
use crate::options::Options;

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
    command: Vec<OsString>,
}

/// Replaces this process with the program, and so returns only on failure.
pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    let environment = Environment::new(&arguments.options)?;
    let (program, rest) = arguments.command.split_first().expect("clap requires a program");
    let path = locate(program);
    let (status, problem) = match path.as_deref().and_then(obstacle) {
        Some(obstacle) => (CANNOT_RUN, obstacle.into()),
        None => {
            let error = environment.apply(Command::new(program).args(rest)).exec();
            match (error.kind(), path) {
                (ErrorKind::NotFound, None) => (NOT_FOUND, "command not found".into()),
                (ErrorKind::NotFound, _) => (NOT_FOUND, "its interpreter was not found".into()),
                _ => (CANNOT_RUN, error.to_string()),
            }
        }
    };
    eprintln!("adverb: cannot run {program:?}: {problem}");
    Ok(status.into())
}

/// The file that `execvp` would run.
fn locate(program: &OsStr) -> Option<PathBuf> {
    let runnable = |path: &PathBuf| path.is_file() && access(path, Access::EXEC_OK).is_ok();
    if program.as_bytes().contains(&b'/') {
        return Some(program.into()).filter(runnable);
    }
    let search = env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
    env::split_paths(&search).map(|directory| directory.join(program)).find(runnable)
}

/// Why the program would ignore `LD_PRELOAD`, and so run without the NIC or on a real one.
fn obstacle(path: &Path) -> Option<&'static str> {
    if gains_privileges(path) {
        return Some(
            "it is setuid, setgid or has file capabilities, so it would not load the NIC; if it \
             only starts another program, put `adverb run` after it",
        );
    }
    let file = ReadCache::new(File::open(path).ok()?);
    if FileKind::parse(&file).ok()? == FileKind::Elf32 {
        return Some("it is a 32-bit program, and the NIC loads only into 64-bit ones");
    }
    let header = FileHeader64::<Endianness>::parse(&file).ok()?;
    let endian = header.endian().ok()?;
    let segments = header.program_headers(endian, &file).ok()?;
    let dynamic = segments.iter().any(|segment| segment.p_type(endian) == PT_INTERP);
    let is_loader = path.file_name()?.as_bytes().starts_with(b"ld-linux");
    (!dynamic && !is_loader).then_some(
        "it is statically linked, so it would not load the NIC; if it only starts other programs, \
         use `adverb run -- env PROGRAM`",
    )
}

fn gains_privileges(path: &Path) -> bool {
    let Ok(status) = path.metadata() else { return false };
    let mode = Mode::from_raw_mode(status.mode());
    mode.contains(Mode::SUID) && status.uid() != getuid().as_raw()
        || mode.contains(Mode::SGID | Mode::XGRP) && status.gid() != getgid().as_raw()
        || !getuid().is_root() && getxattr(path, "security.capability", &mut [0; 0]).is_ok()
}
