//! `adverb completions` and `adverb manual`, both generated from the command line's definition.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::builder::EnumValueParser;
use clap::{Args, Command, ValueHint};
use clap_complete::Shell;

use crate::output::print;
use crate::values::{self, trimmed};

/// The arguments of `adverb completions`.
#[derive(Args)]
pub struct Completions {
    /// The shell
    #[arg(ignore_case = true, value_parser = trimmed(EnumValueParser::<Shell>::new()))]
    shell: Shell,
}

/// The arguments of `adverb manual`.
#[derive(Args)]
pub struct Manual {
    /// Where to put adverb.1 and a page for each command, such as ~/.cargo/share/man/man1
    #[arg(value_name = "DIR", value_hint = ValueHint::DirPath, value_parser = values::path())]
    directory: PathBuf,
}

/// Prints the script that completes `command`.
pub fn completions(arguments: &Completions, command: Command) -> Result<ExitCode> {
    // The generators would offer the hidden commands too.
    let visible = command.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut command =
        Command::new("adverb").version(env!("CARGO_PKG_VERSION")).subcommands(visible);
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut command, "adverb", &mut script);
    print(script)?;
    Ok(ExitCode::SUCCESS)
}

/// Writes the pages of `command`.
pub fn manual(Manual { directory }: &Manual, command: Command) -> Result<ExitCode> {
    fs::create_dir_all(directory)
        .and_then(|()| clap_mangen::generate_to(command, directory))
        .with_context(|| format!("writing to {directory:?}"))?;
    Ok(ExitCode::SUCCESS)
}
