//! Errors that carry an errno and a reason.

use std::borrow::Cow;
use std::{fmt, io};

/// The result of a verb.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A refused verb: the errno that C callers expect, and why, for a person to read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    errno: i32,
    routine: bool,
    reason: Cow<'static, str>,
}

impl Error {
    /// A refusal with the given positive errno.
    #[cold]
    pub fn new(errno: i32, reason: impl Into<Cow<'static, str>>) -> Self {
        debug_assert!(errno > 0, "an errno is positive");
        Self { errno, routine: false, reason: reason.into() }
    }

    /// `EINVAL`: an argument breaks a rule.
    pub fn invalid(reason: impl Into<Cow<'static, str>>) -> Self {
        Self::new(libc::EINVAL, reason)
    }

    /// `EBUSY`: other objects still depend on this one.
    pub fn busy(reason: impl Into<Cow<'static, str>>) -> Self {
        Self::new(libc::EBUSY, reason)
    }

    /// `ENOMEM`: a limit of the device has been reached.
    pub fn exhausted(reason: impl Into<Cow<'static, str>>) -> Self {
        Self::new(libc::ENOMEM, reason)
    }

    /// `EOPNOTSUPP`. Programs probe for features this way, so it is [routine](Self::routine).
    pub fn unsupported(feature: &str) -> Self {
        Self::new(libc::EOPNOTSUPP, format!("this device does not support {feature}")).routine()
    }

    /// A system call failed while `doing` something.
    pub fn system(doing: impl fmt::Display, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        let errno = error.raw_os_error().unwrap_or(libc::EIO);
        // Nothing else would suggest that this limit covers shared memory.
        let hint = if errno == libc::EFBIG { "; raise `ulimit -f`" } else { "" };
        Self::new(errno, format!("{doing}: {error}{hint}"))
    }

    /// Marks a refusal that correct programs meet, such as a full queue.
    #[must_use]
    pub fn routine(self) -> Self {
        Self { routine: true, ..self }
    }

    /// Names the object that the refused verb was for. A routine refusal is left as cheap as it is.
    #[cold]
    #[must_use]
    pub fn about(self, object: impl fmt::Display) -> Self {
        if self.routine { self } else { Self::new(self.errno, format!("{object}: {self}")) }
    }

    /// Whether correct programs meet this refusal, so that it needs no explanation.
    pub fn is_routine(&self) -> bool {
        self.routine
    }

    /// The errno, which is always positive.
    pub fn errno(&self) -> i32 {
        self.errno
    }

    /// What was wrong.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(Self::from_raw_os_error(error.errno).kind(), error)
    }
}

/// Returns `EINVAL` with a formatted reason unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($reason:tt)+) => {
        if !$condition {
            return Err($crate::Error::invalid(format!($($reason)+)).into());
        }
    };
}
