//! A cluster's NATS: the connection, the list of members, and gRPC calls that are carried over it.
//!
//! The server and the client both use it. This crate knows no model.

mod buckets;
mod connection;
mod directory;
mod members;
pub mod tunnel;

pub use self::{
    connection::{Bus, DEFAULT_NAMESPACE, Options},
    directory::{Directory, SequenceStep},
    members::{Card, Role},
};
