//! The one error type, which says what was wrong and gives back any buffers involved.

use std::borrow::Cow;
use std::{fmt, io};

use adverb_verbs::{PostError, QpNumber, Status};

use crate::{Buffer, Completion};

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A call that was refused, or a request that failed.
///
/// It displays as a sentence that names the cause. It also owns the buffers of the requests that
/// it is about, until [`into_buffers`](Self::into_buffers) takes them.
pub struct Error(Box<Details>);

struct Details {
    cause: adverb_verbs::Error,
    request: Option<FailedRequest>,
    buffers: Vec<Buffer>,
    private_data: Vec<u8>,
}

/// A request that was posted, and then failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FailedRequest {
    /// The id that it was posted with.
    pub id: u64,
    /// The queue pair that it completed on.
    pub qp: QpNumber,
    /// How it ended.
    pub status: Status,
}

impl Error {
    /// The errno that C verbs would give. A failed request's is `ECANCELED` if it was flushed,
    /// and `EIO` otherwise.
    pub fn errno(&self) -> i32 {
        self.0.cause.errno()
    }

    /// The category of its [`errno`](Self::errno).
    pub fn kind(&self) -> io::ErrorKind {
        io::Error::from_raw_os_error(self.errno()).kind()
    }

    /// The request that failed, if this came from a completion.
    pub fn request(&self) -> Option<FailedRequest> {
        self.0.request
    }

    /// Whether it is a request that never ran because its queue pair had ended. This is how a
    /// program that waits for a receive learns that its peer has disconnected.
    pub fn is_flushed(&self) -> bool {
        self.request().is_some_and(|request| request.status == Status::Flushed)
    }

    /// The buffers of the requests that were refused or failed, in the order of posting.
    pub fn into_buffers(self) -> Vec<Buffer> {
        self.0.buffers
    }

    /// What a server said as it [rejected](crate::Incoming::reject) the connection, padded with
    /// zeros. Any other error has none.
    pub fn private_data(&self) -> &[u8] {
        &self.0.private_data
    }

    #[cold]
    pub(crate) fn new(errno: i32, reason: impl Into<Cow<'static, str>>) -> Self {
        adverb_verbs::Error::new(errno, reason).into()
    }

    #[cold]
    pub(crate) fn system(doing: impl fmt::Display, error: impl Into<io::Error>) -> Self {
        adverb_verbs::Error::system(doing, error).into()
    }

    #[cold]
    pub(crate) fn failed(completion: Completion, reason: &str) -> Self {
        let (id, qp, status) = (completion.id(), completion.qp(), completion.status());
        let errno = if status == Status::Flushed { libc::ECANCELED } else { libc::EIO };
        let mut error =
            Self::new(errno, format!("request {id} on QP {qp} failed with {status}: {reason}"));
        error.0.request = Some(FailedRequest { id, qp, status });
        error.returning(completion.into_buffer())
    }

    #[cold]
    pub(crate) fn in_batch(PostError { index, error }: PostError) -> Self {
        Self::new(error.errno(), format!("request {index} of the batch was refused: {error}"))
    }

    pub(crate) fn with_private_data(mut self, private_data: Vec<u8>) -> Self {
        self.0.private_data = private_data;
        self
    }

    /// Puts what was being done before the reason.
    pub(crate) fn context(mut self, doing: impl fmt::Display) -> Self {
        self.0.cause = adverb_verbs::Error::new(self.errno(), format!("{doing}: {self}"));
        self
    }

    #[cold]
    pub(crate) fn returning(mut self, buffers: impl IntoIterator<Item = Buffer>) -> Self {
        self.0.buffers.extend(buffers);
        self
    }
}

impl From<adverb_verbs::Error> for Error {
    #[cold]
    fn from(cause: adverb_verbs::Error) -> Self {
        Self(Box::new(Details {
            cause,
            request: None,
            buffers: Vec::new(),
            private_data: Vec::new(),
        }))
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.kind(), error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0.cause, f)
    }
}

/// The same as `Display`, because this is what `unwrap` and a failed `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0.cause, f)
    }
}

impl std::error::Error for Error {}

/// Logs a refusal that a destructor cannot return, and says whether the object is gone.
pub(crate) fn destroyed<T>(what: &str, outcome: adverb_verbs::Result<T>) -> bool {
    outcome.inspect_err(|error| log::warn!("{what} could not be destroyed: {error}")).is_ok()
}
