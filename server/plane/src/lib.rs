//! The data plane, which passes tensors between processes by reference.
//!
//! A [`ReferenceOwner`] offers a tensor as a small [`Descriptor`], which travels in place of the bytes. A
//! [`Receiver`] takes the tensor by the cheapest [`Route`]: a shared mapping, a CUDA IPC handle, or
//! a gRPC stream.
//!
//! The server and the client each play both parts. This crate must never know about models or
//! requests.

mod connection;
mod descriptor;
pub mod dialer;
mod handover;
mod owner;
pub mod pem;
mod receiver;
mod service;
mod staged;
mod status;

pub use self::{
    connection::Connection,
    descriptor::Descriptor,
    dialer::{Credentials, Dialer},
    owner::{OfferAllocator, ReferenceLimits, ReferenceOwner},
    receiver::{Receiver, Route},
    service::{DataPlaneService, ID_HEADER},
    status::{code_of, kind_of},
};

/// The request parameter that asks for outputs of at least this many bytes to come by reference.
pub const REFERENCE_THRESHOLD_PARAMETER: &str = "despina_reference_threshold";
/// The gRPC header that asks a stream to send each request's error with its status code, and the
/// response parameter that then holds the code.
pub const STATUS_CODE_PARAMETER: &str = "despina_status_code";
/// The tensor parameter that holds a [`Descriptor`] in place of the tensor's bytes.
pub const REFERENCE_PARAMETER: &str = "despina_reference";

/// Returns an id that cannot be guessed.
pub fn random_id() -> u128 {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the system gives random bytes");
    u128::from_le_bytes(bytes)
}
