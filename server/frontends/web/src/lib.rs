//! What the HTTP frontends share: request and response bodies, the limits on them, compression, and
//! what is known about a caller.
//!
//! This crate must never know a route, a model or a socket.

pub mod body;
mod budget;
pub mod coding;
mod credential;
mod metered;
pub mod offload;
mod peer;

pub use self::{
    body::{Body, EVENT_STREAM, JSON, ReceivedBody, RequestBody, respond},
    budget::{Charge, IncomingBudget},
    credential::{Credential, Refusal},
    metered::MeteredBody,
    offload::Offload,
    peer::Peer,
};
