//! Runs models on the CPU: [`CpuExecutor`] runs a decoder's ops, and [`CpuEncoder`] an encoder.
//!
//! The modules build on each other in this order:
//!
//! | Module | Holds |
//! |---|---|
//! | `simd` | Vectors of 16 lanes on each instruction set |
//! | `packing` | The layout of weights in memory, and how they get into it |
//! | `kernels` | The inner loops, each written once for all instruction sets |
//! | `weights` | A model's packed matrices |
//! | `threads`, `compute_pool` | The threads, and how they share rows and matrix products |
//! | `decoder`, `encoder` | The two forward passes |
//!
//! This crate must never know a model family, text, a request or an async runtime.
//!
//! # Batch invariance
//!
//! A token's logits depend on the tokens before it and on nothing else, bit for bit, because every
//! sum has one order. A matrix product sums along its inputs with one output in each lane, so rows
//! never meet. Attention takes keys in spans that are fixed by position, and merges the spans from
//! first to last, whichever threads computed them. Keys and values are always read back from their
//! pages, even by the step that wrote them. A token's experts are added in the order of their
//! numbers, and a recurrent state takes one token after another, in a prompt too.

mod compute_pool;
mod decoder;
mod encoder;
mod kernels;
mod memory;
mod packing;
#[allow(unsafe_code)]
mod simd;
#[allow(unsafe_code)]
mod threads;
mod weights;

pub use self::{
    decoder::{CpuExecutor, CpuOptions},
    encoder::{CpuEncoder, apply_dense},
    kernels::{exponentiate, maximum, peaks},
    simd::Isa,
};
