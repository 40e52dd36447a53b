//! A cluster's use of NATS: the connection, the list of members, and gRPC calls that are tunnelled
//! over NATS subjects.
//!
//! The server and the client both use this crate. It must never know what a model is or what a call
//! carries: it treats models as names, and calls as bytes.
//!
//! Connecting and the calls to JetStream return boxed futures. Otherwise each crate that awaits them
//! would compile their `async_nats` code again.

mod buckets;
mod connection;
mod directory;
mod members;
mod options;
pub mod tunnel;

pub use self::{
    connection::Bus,
    directory::{Directory, SequenceStep},
    members::{Card, Role},
    options::{DEFAULT_NAMESPACE, NatsOptions},
};
