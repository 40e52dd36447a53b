//! The client's error type, and its conversions from gRPC statuses and from inner crates' errors.

use std::{error::Error as StdError, fmt};

use tonic::{Code, Status};

/// The result of an operation of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure to connect, to make a call, or to build or read a tensor.
///
/// Its `Display` text names the cause, for people to read. A program should branch on
/// [`kind`](Self::kind).
#[derive(Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The category of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request or a setting is wrong, so a retry would fail in the same way.
    Invalid,
    /// A model, version, region or output does not exist, or a reference has been taken or has
    /// expired.
    NotFound,
    /// The name is already in use, such as that of a registered region.
    AlreadyExists,
    /// The operation needs a feature that is missing or switched off.
    Unsupported,
    /// The API key is missing or wrong, or does not allow this call.
    Denied,
    /// The server is unreachable, overloaded or stopping. The same call may work later, or on
    /// another server.
    Unavailable,
    /// The call's deadline passed.
    TimedOut,
    /// The request was cancelled before it finished.
    Cancelled,
    /// The model or the server failed, or its response was not valid.
    Internal,
}

impl Error {
    /// Returns the error's category.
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

    /// Appends the innermost source of `cause` to the message, unless the message has it already.
    /// Libraries' own messages, such as "transport error", leave the real cause to their sources.
    pub(crate) fn with_root_cause(
        kind: ErrorKind,
        message: &str,
        cause: Option<&(dyn StdError + 'static)>,
    ) -> Self {
        let root = std::iter::successors(cause, |&cause| cause.source()).last();
        let root = root.map(ToString::to_string);
        match root.filter(|root| !message.contains(root)) {
            Some(root) => Self::new(kind, format!("{message}: {root}")),
            None => Self::new(kind, message),
        }
    }

    pub(crate) fn from_status(status: Status) -> Self {
        let kind = match status.code() {
            Code::Unauthenticated | Code::PermissionDenied => ErrorKind::Denied,
            Code::DeadlineExceeded => ErrorKind::TimedOut,
            // This status comes from tonic's own timer, which races ours.
            Code::Cancelled if status.message() == "Timeout expired" => return Self::timed_out(),
            Code::OutOfRange | Code::FailedPrecondition => ErrorKind::Invalid,
            Code::ResourceExhausted | Code::Aborted => ErrorKind::Unavailable,
            // Only a status that tonic made in this process has a source: the connection broke.
            _ if status.source().is_some() => ErrorKind::Unavailable,
            code => despina_plane::kind_of(code).map_or(ErrorKind::Internal, public_kind),
        };
        Self::with_root_cause(kind, status.message(), status.source())
    }

    /// Converts an error of the inner crates. This is not a `From` impl, which would make their
    /// error type a part of the public interface.
    pub(crate) fn from_internal(error: despina_tensor::Error) -> Self {
        Self::new(public_kind(error.kind()), error.message())
    }
}

fn public_kind(kind: despina_tensor::ErrorKind) -> ErrorKind {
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
