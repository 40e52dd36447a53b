//! Runs models on NVIDIA GPUs: [`CudaExecutor`] runs a decoder's ops, and [`CudaEncoder`] an
//! encoder. The kernels are CUDA C in `kernels/`, and are embedded as the PTX in `ptx/`, so only the
//! driver is needed.
//!
//! The modules build on each other in this order:
//!
//! | Module | Holds |
//! |---|---|
//! | `driver` | GPUs, functions, streams and graphs, behind safe types |
//! | `memory` | Addresses on a GPU, and how an allocation is shared out |
//! | `kernels` | The arguments and the grid of each kernel |
//! | `weights` | The layout of weights on a GPU, and how they get there |
//! | `step` | What the kernels are told about a batch, and how attention's work is divided |
//! | `decoder`, `encoder` | The two forward passes, each of which records a list of launches |
//! | `product_check`, `self_check` | The checks that a GPU must pass before it serves a model |
//!
//! This crate must never know a model family, text, a request or an async runtime.
//!
//! # Precision
//!
//! Every product takes F16 operands and sums in F32. Each row of either operand has a scale that is
//! a power of two, so no value overflows, and a BF16 weight is exact. Everything between the
//! products is F32.
//!
//! # Batch invariance
//!
//! A token's logits depend on the tokens before it and on nothing else, bit for bit, because every
//! sum has one order. An output of a product is one chain of `mma` instructions, whatever the tile.
//! Attention folds spans of keys that are fixed by position, from first to last, whichever blocks computed
//! them. A block that sums a row has a size that depends on the row's length alone. No float is ever
//! added atomically. The hardware's `mma` is not the same in every architecture, so that is part of
//! a model's fingerprint.

mod decoder;
#[allow(unsafe_code)]
mod driver;
mod encoder;
mod kernels;
mod memory;
pub mod product_check;
pub mod self_check;
mod step;
mod weights;

pub use self::{
    decoder::{CudaExecutor, CudaOptions},
    driver::{Gpu, GpuMemory},
    encoder::CudaEncoder,
    memory::Footprint,
};
