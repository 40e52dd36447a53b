//! `libdespina`, which runs one language model in the caller's own process, with JSON in and out.
//!
//! [`ffi`] is the C boundary, [`engine`] loads models and starts requests, and [`requests`] delivers
//! the chunks of each request, up to its last. Like `cli`, this crate only wires other crates together.
//! It must never open a socket or start an async runtime.

mod config;
mod engine;
#[allow(unsafe_code)]
mod ffi;
mod log;
mod requests;
