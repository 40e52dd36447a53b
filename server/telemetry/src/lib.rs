//! Where the server's log entries and spans go: to the operator's own files and collectors.
//!
//! Other crates log through `tracing`, and make spans through `despina_core::trace`. This crate
//! writes the entries ([`log`]) and exports the spans ([`traces`]). It must never know a flag's
//! parser, a protocol that clients speak, or a model.

pub mod log;
pub mod traces;
