//! `libdespina`: one language model in the caller's own process, with JSON in and JSON out.
//!
//! [`ffi`] is the boundary, [`engine`] loads models and starts requests, and [`requests`] sees each
//! of those to its one last chunk. Like `cli`, this crate only wires others together.

mod config;
mod engine;
#[allow(unsafe_code)]
mod ffi;
mod log;
mod requests;
