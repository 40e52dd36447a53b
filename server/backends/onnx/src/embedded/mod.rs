//! Runs models on rten, a pure-Rust engine that is built in, where ONNX Runtime is not installed.
//!
//! The promise is that a model either gives ONNX Runtime's answers, up to rounding, or is refused
//! with an error. rten alone would not keep it, since it narrows INT64 to 32 bits and differs in many
//! edge cases. So a model is first translated, by [`lowering`], in three steps:
//!
//! 1. [`types`] and [`allowlist`] refuse any node that the tests have not compared with ONNX Runtime.
//! 2. [`guards`] adds nodes that fail a run on the values for which the two engines disagree, and
//!    on results that would be too large ([`sizes`]).
//! 3. [`rewrites`] replaces a node by equivalent ones where rten would compute something else.
//!
//! [`engine`] then loads and runs the result. rten's own optimiser is off, because the tests compare
//! single nodes, and say nothing about what it makes of several.

mod allowlist;
mod builder;
mod engine;
mod errors;
mod guards;
mod lowering;
mod pools;
mod precondition;
mod rewrites;
mod sizes;
mod types;
mod values;

pub use self::engine::RtenEngine;
