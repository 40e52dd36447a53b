//! Tensors by reference. An [`Owner`] offers a tensor as a small [`Descriptor`], and a [`Receiver`]
//! takes it by the cheapest route: a shared mapping, a CUDA IPC handle, or a gRPC stream.
//!
//! The server and the client each play both parts. This crate knows no model.

mod descriptor;
pub mod dialer;
mod handover;
mod owner;
pub mod pem;
mod receiver;
mod service;

use despina_tensor::{Error, ErrorKind};
use tonic::{Code, Status};

pub use self::{
    descriptor::Descriptor,
    dialer::{Credentials, Dialer},
    owner::{Limits, Outlet, Owner},
    receiver::{Connection, Receiver, Route},
    service::{ID_HEADER, Service},
};

/// A request's parameter: outputs of at least this many bytes go by reference.
pub const THRESHOLD: &str = "despina_reference_threshold";
/// As a stream's metadata, asks that each error come with a parameter of this name: its gRPC status code.
pub const STATUS_CODE: &str = "despina_status_code";
/// A tensor's parameter: the descriptor that stands for its bytes.
pub const REFERENCE: &str = "despina_reference";

/// Cannot be guessed.
pub fn random_id() -> u128 {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the system gives random bytes");
    u128::from_le_bytes(bytes)
}

const CODES: [(ErrorKind, Code); 7] = [
    (ErrorKind::Invalid, Code::InvalidArgument),
    (ErrorKind::NotFound, Code::NotFound),
    (ErrorKind::AlreadyExists, Code::AlreadyExists),
    (ErrorKind::Unsupported, Code::Unimplemented),
    (ErrorKind::Unavailable, Code::Unavailable),
    (ErrorKind::Cancelled, Code::Cancelled),
    (ErrorKind::Internal, Code::Internal),
];

pub fn code_of(kind: ErrorKind) -> Code {
    CODES.iter().find(|pair| pair.0 == kind).map_or(Code::Internal, |pair| pair.1)
}

pub fn kind_of(code: Code) -> Option<ErrorKind> {
    CODES.iter().find(|pair| pair.1 == code).map(|pair| pair.0)
}

fn status(error: Error) -> Status {
    Status::new(code_of(error.kind()), error.message())
}

fn gone() -> Error {
    Error::not_found(
        "the tensor has been taken already, or has expired; take each reference once, and soon",
    )
}
