//! The [`Engine`](despina_engine::Engine) on llama.cpp, for GPUs and for the GGUF files that the
//! native engine lacks.
//!
//! `engine` decides what each of llama.cpp's sequences holds, and counts their KV memory with
//! `cells`. It drives llama.cpp through the trait in `slot_memory`, and `ffi` makes the calls.
//! Before a model loads, `dry_run` tries its file in a child process, and `footprint` estimates the
//! memory that its sequences will take.
//!
//! This crate must never know a request, sampling or an async runtime.

#![cfg(feature = "llama-cpp")]

mod cells;
mod dry_run;
mod engine;
#[allow(unsafe_code)]
mod ffi;
mod footprint;
mod slot_memory;

pub use self::{
    dry_run::{DRY_RUN_SUBCOMMAND, DRY_RUN_TIME_LIMIT, dry_run_gguf, enable_dry_runs},
    engine::{LlamaCpp, LlamaCppOptions, MAX_SEQUENCES},
    ffi::{Gpu, ModelHeader, gpus},
    footprint::Footprint,
};
