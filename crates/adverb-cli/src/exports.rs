//! `adverb env`: the settings as commands for a POSIX shell.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;

use anyhow::Result;

use crate::launch::Environment;
use crate::options::Options;
use crate::output::print;

/// Prints one `export` for each variable.
pub fn main(options: &Options) -> Result<ExitCode> {
    let mut script = Vec::new();
    for (name, value) in Environment::new(options)?.variables() {
        script.extend([b"export ", name.as_bytes(), b"=", &quote(value), b"\n"].concat());
    }
    print(script)?;
    Ok(ExitCode::SUCCESS)
}

/// Between single quotes, only the single quote itself is special.
fn quote(text: &OsStr) -> Vec<u8> {
    let pieces: Vec<_> = text.as_bytes().split(|&byte| byte == b'\'').collect();
    [b"'", &*pieces.join(br"'\''".as_slice()), b"'"].concat()
}
