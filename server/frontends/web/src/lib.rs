//! What the HTTP frontends share. This crate knows no route and no model.

pub mod body;
pub mod coding;
mod cors;
mod keys;
pub mod offload;
mod peer;

pub use self::{
    body::{Body, EVENT_STREAM, Incoming, JSON, respond},
    cors::Cors,
    keys::Keys,
    offload::Offload,
    peer::Peer,
};
