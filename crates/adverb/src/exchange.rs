//! The byte and text forms of what peers tell each other out of band.

use std::fmt;

use adverb_verbs::Error;
use zerocopy::FromBytes;

/// Reads `what` from the start of `bytes`. More may follow, as it does in padded private data.
pub fn read_prefix<T: FromBytes>(what: &str, bytes: &[u8]) -> Result<T, Error> {
    let (needed, given) = (size_of::<T>(), bytes.len());
    let short = |_| Error::invalid(format!("{what} takes {needed} bytes, but there are {given}"));
    Ok(T::read_from_prefix(bytes).map_err(short)?.0)
}

pub fn write_text(bytes: &[u8], f: &mut fmt::Formatter<'_>) -> fmt::Result {
    f.pad(&hex::encode(bytes))
}

pub fn read_text<const N: usize>(what: &str, text: &str) -> Result<[u8; N], Error> {
    let (mut bytes, text) = ([0; N], text.trim());
    hex::decode_to_slice(text, &mut bytes).map_err(|_| {
        Error::invalid(format!("{what} is {} hexadecimal digits, not {text:?}", 2 * N))
    })?;
    Ok(bytes)
}
