//! Converts between our errors and gRPC's statuses.

use despina_tensor::{Error, ErrorKind};
use tonic::{Code, Status};

/// The gRPC code of each kind of error. Both directions read this one table.
const CODES: [(ErrorKind, Code); 7] = [
    (ErrorKind::Invalid, Code::InvalidArgument),
    (ErrorKind::NotFound, Code::NotFound),
    (ErrorKind::AlreadyExists, Code::AlreadyExists),
    (ErrorKind::Unsupported, Code::Unimplemented),
    (ErrorKind::Unavailable, Code::Unavailable),
    (ErrorKind::Cancelled, Code::Cancelled),
    (ErrorKind::Internal, Code::Internal),
];

/// Returns the gRPC code for a kind of error.
pub fn code_of(kind: ErrorKind) -> Code {
    CODES.into_iter().find(|&(known, _)| known == kind).map_or(Code::Internal, |(_, code)| code)
}

/// Returns the kind of error that a gRPC code stands for, or `None` if no kind has that code.
pub fn kind_of(code: Code) -> Option<ErrorKind> {
    CODES.into_iter().find(|&(_, known)| known == code).map(|(kind, _)| kind)
}

pub(crate) fn to_status(error: Error) -> Status {
    Status::new(code_of(error.kind()), error.message())
}

/// Returns the error for a reference whose tensor is no longer on offer.
pub(crate) fn tensor_gone() -> Error {
    Error::not_found(
        "the tensor has been taken already, or has expired; take each reference once, and soon",
    )
}
