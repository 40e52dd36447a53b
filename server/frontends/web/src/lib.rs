//! What the HTTP frontends share. This crate knows no route and no model.

mod access;
pub mod body;
pub mod coding;
mod cors;
mod intake;
mod metered;
pub mod offload;
mod peer;

pub use self::{
    access::{Access, Api, Credential, Key, Need, Refusal},
    body::{Body, EVENT_STREAM, Incoming, JSON, Received, respond},
    cors::Cors,
    intake::{Charge, Intake},
    metered::Metered,
    offload::Offload,
    peer::Peer,
};
