//! Linux's checks of the sizes of a driver's part of a command.

use adverb_uverbs::{Call, Layout};
use adverb_verbs::{Error, Result, ensure};

/// Checks that the driver's request has `request` bytes, and room for `response` bytes of answer.
pub(crate) fn check_sizes(call: &Call<'_>, request: usize, response: usize) -> Result<()> {
    let (given, room) = (call.driver_request.len(), call.driver_response.len());
    ensure!(given >= request, "the driver's request has {given} bytes, but needs {request}");
    ensure!(room >= response, "the driver has room for {room} bytes of answer, not {response}");
    Ok(())
}

/// A request of at least `least` bytes, with only zeros beyond a `T` (`ib_copy_validate_udata_in`).
pub(crate) fn validated<T: Layout>(call: &Call<'_>, least: usize) -> Result<T> {
    check_sizes(call, least, 0)?;
    call.driver_request().map_err(|error| Error::new(libc::EOPNOTSUPP, error.to_string()))
}
