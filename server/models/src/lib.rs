//! Reads a model's files, and describes the model as data.
//!
//! A [`Checkpoint`] is a Hugging Face folder or a GGUF file. Opening one gives a [`ModelSpec`],
//! which lists the model's layers and names their weights. Each file in `families/` builds that
//! spec for one family of decoders. The [`encoder`] module does the same for BERT and its
//! relatives.
//!
//! This crate must never know a kernel, a buffer or a device, and knows no text or request.

mod checkpoint;
mod config;
pub mod encoder;
mod families;
pub mod files;
mod limits;
pub mod spec;

pub use self::{
    checkpoint::{Checkpoint, ResolvedModel},
    files::{Metadata, Quantization, is_falsy, shard_names},
    spec::ModelSpec,
};
