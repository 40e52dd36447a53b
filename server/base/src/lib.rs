//! The few things that every part of the server may use, and that the client has no need of.
//!
//! This crate must never know of models, requests or protocols.

pub mod byte_size;
pub mod child_call;
pub mod installation;
pub mod memory;
pub mod spelling;
mod tenant;
pub mod text_file;
pub mod threads;

pub use tenant::Tenant;
