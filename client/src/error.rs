use std::{error::Error as StdError, fmt};

use tonic::{Code, Status};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A connection or a call that failed. Its text has the cause.
#[derive(Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request is wrong, and will be wrong again.
    Invalid,
    NotFound,
    AlreadyExists,
    Unsupported,
    /// The key is missing or wrong.
    Denied,
    /// The same call may work later, or on another server.
    Unavailable,
    /// The deadline passed.
    TimedOut,
    Cancelled,
    Internal,
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn timed_out() -> Self {
        Self::new(ErrorKind::TimedOut, "the call's deadline passed")
    }

    /// The libraries' own messages, such as "transport error", leave the cause to their sources.
    pub(crate) fn caused(
        kind: ErrorKind,
        message: &str,
        cause: Option<&(dyn StdError + 'static)>,
    ) -> Self {
        let root =
            std::iter::successors(cause, |&cause| cause.source()).last().map(ToString::to_string);
        match root.filter(|root| !message.contains(root)) {
            Some(root) => Self::new(kind, format!("{message}: {root}")),
            None => Self::new(kind, message),
        }
    }

    pub(crate) fn of_status(status: Status) -> Self {
        let kind = match status.code() {
            Code::Unauthenticated | Code::PermissionDenied => ErrorKind::Denied,
            Code::DeadlineExceeded => ErrorKind::TimedOut,
            // tonic's own timer, which races ours.
            Code::Cancelled if status.message() == "Timeout expired" => return Self::timed_out(),
            Code::OutOfRange | Code::FailedPrecondition => ErrorKind::Invalid,
            Code::ResourceExhausted | Code::Aborted => ErrorKind::Unavailable,
            // It was made on this side, from a connection that broke.
            _ if status.source().is_some() => ErrorKind::Unavailable,
            code => despina_plane::kind_of(code).map_or(ErrorKind::Internal, kind),
        };
        Self::caused(kind, status.message(), status.source())
    }

    pub(crate) fn of(error: despina_tensor::Error) -> Self {
        Self::new(kind(error.kind()), error.message())
    }
}

fn kind(kind: despina_tensor::ErrorKind) -> ErrorKind {
    use despina_tensor::ErrorKind::*;
    match kind {
        Invalid => ErrorKind::Invalid,
        NotFound => ErrorKind::NotFound,
        AlreadyExists => ErrorKind::AlreadyExists,
        Unsupported => ErrorKind::Unsupported,
        Unavailable => ErrorKind::Unavailable,
        Cancelled => ErrorKind::Cancelled,
        Internal => ErrorKind::Internal,
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl StdError for Error {}
