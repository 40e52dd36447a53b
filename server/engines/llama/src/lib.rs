//! The [`Engine`](despina_engine::Engine) on llama.cpp, for GPUs and for the GGUF files that the
//! native engine lacks. It knows no request, no sampling and no async runtime.
//!
//! [`engine`] decides what each of llama.cpp's sequences holds, and [`ffi`] makes the calls.

#![cfg(feature = "llama-cpp")]

mod cells;
mod engine;
#[allow(unsafe_code)]
mod ffi;
mod footprint;
mod rehearsal;

pub use self::{
    engine::{LlamaCpp, MAX_SEQUENCES, Options},
    ffi::{Gpu, Outline, gpus},
    footprint::Footprint,
    rehearsal::{REHEARSAL_TIME, REHEARSE, allow_rehearsals, rehearse},
};
