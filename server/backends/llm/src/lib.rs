//! The `llm` backend: a decoupled model that takes text or tokens, and streams what follows them.
//!
//! # How a request travels
//!
//! 1. `engine_client` takes the request from the core, and counts it in the model's bounded backlog.
//! 2. `input_processor` checks and tokenises it, on a thread of its own. If the model has several
//!    `instances`, the `balancer` then chooses one.
//! 3. `engine_loop`, the thread that owns that instance's engine, receives it between two steps.
//! 4. `engine_core` keeps it waiting until there is room, and then makes a sequence of each of its
//!    choices. `sequence_state` ties each sequence to its request.
//! 5. In each step, [`scheduler`] picks the tokens to compute, `speculation` adds draft tokens,
//!    `forward_pass` runs the engine, and `sampling` turns logits into tokens.
//! 6. `engine_core` sends the new tokens to the caller, and updates `metrics`.
//!
//! # How a model loads
//!
//! `backend` reads the model's `settings`, has `source` find or download its files, and has
//! `engines` choose an engine and size its KV memory. `language` reads the tokenizer and the
//! templates, with `gguf` if they are in a GGUF file. `load_plan` then loads the weights and starts
//! the model's `threads`.
//!
//! This crate must never know a frontend or the cluster's wire format, and renders no template.

mod backend;
mod balancer;
mod engine_client;
mod engine_core;
mod engine_loop;
mod engines;
mod forward_pass;
mod gguf;
mod input_processor;
mod instances;
mod language;
mod load_plan;
mod metrics;
mod sampling;
pub mod scheduler;
mod sequence_state;
mod settings;
mod source;
mod speculation;
mod threads;

#[cfg(feature = "llama-cpp")]
pub use despina_llama::{DRY_RUN_SUBCOMMAND, DRY_RUN_TIME_LIMIT, dry_run_gguf, enable_dry_runs};
pub use despina_placement::EngineChoice;

pub use self::{
    backend::LlmBackend, settings::Settings, source::default_name, threads::ModelThreads,
};
