//! Reads the values of options as people type them.

use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use clap::builder::{PathBufValueParser, PossibleValue, TypedValueParser};
use clap::{Arg, Command};

/// A parser that ignores the space around a value, and has words for help and completions to offer.
#[derive(Clone)]
pub struct Trimmed<P> {
    parser: P,
    words: Option<Vec<PossibleValue>>,
}

/// What `parser` reads, with any space around it.
pub fn trimmed<P: TypedValueParser>(parser: P) -> Trimmed<P> {
    let words = parser.possible_values().map(Iterator::collect);
    Trimmed { parser, words }
}

/// One of `words`, which a setting's own `parser` reads.
pub fn one_of<P>(words: &[&'static str], parser: P) -> Trimmed<P> {
    Trimmed { parser, words: Some(words.iter().map(PossibleValue::new).collect()) }
}

/// A path. A shell leaves the tilde of `--option=~/file` as it is, so this expands it.
pub fn path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().map(|path| match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    })
}

/// A number of bytes, such as `64K`. The prefixes are powers of 1024.
pub fn bytes(text: &str) -> Result<u64, parse_size::Error> {
    parse_size::Config::new().with_binary().parse_size(text.trim())
}

impl<P: TypedValueParser> TypedValueParser for Trimmed<P> {
    type Value = P::Value;

    fn parse_ref(
        &self,
        command: &Command,
        argument: Option<&Arg>,
        value: &OsStr,
    ) -> Result<P::Value, clap::Error> {
        self.parser.parse_ref(command, argument, OsStr::from_bytes(value.as_bytes().trim_ascii()))
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(self.words.as_ref()?.iter().cloned()))
    }
}
