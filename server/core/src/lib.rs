//! The waist of the server. Everything that computes is a [`Model`]: named tensors in, a stream of
//! named tensors out. Frontends find one with [`Models::get`] and call [`Model::submit_in`];
//! backends implement the traits in [`backend`].
//!
//! This crate knows no wire message, HTTP type, async runtime or particular backend. From
//! `despina-proto` it takes only the schema of a model's config.

pub mod backend;
mod cache;
mod call_context;
mod cancellation;
mod channel;
mod classify;
pub mod config;
mod delivery;
mod ensemble;
pub mod files;
mod footprint;
pub mod kv_events;
mod labels;
mod load_shedder;
pub mod metrics;
mod model;
mod models;
mod name_index;
mod proxy;
mod reply;
pub mod repository;
mod request;
pub mod resume;
pub mod routing;
pub mod scheduler;
pub mod scratch;
pub mod sequence;
pub mod settings;
mod signature;
pub mod statistics;
mod stopping;
pub mod tasks;
#[cfg(test)]
mod testing;
pub mod trace;

pub use cache::ResponseCache;
pub use call_context::CallContext;
pub use channel::{Event, Responses, UnreadBytes};
pub use despina_base::Tenant;
pub use ensemble::EnsembleBackend;
pub use footprint::{return_memory, set_return_memory_hook};
pub use labels::Labels;
pub use model::Model;
pub use models::{IndexEntry, ModelState, Models};
pub use proxy::TensorInterface;
pub use reply::Reply;
pub use request::{Name, NamedTensor, Parameter, Parameters, Request, RequestedOutput, Response};
pub use sequence::{Sequence, SequenceId, SequenceKey};
pub use signature::{Signature, TensorSpec};
