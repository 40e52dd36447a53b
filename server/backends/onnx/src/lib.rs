//! The ONNX backend, which Triton calls `onnxruntime`.
//!
//! A model runs on ONNX Runtime where that library can be found. Otherwise it runs on the built-in
//! rten, provided that rten gives the same results. A load goes through these modules in order:
//!
//! 1. `backend` finds the model, and `files` or `ref_file` reads it.
//! 2. `graph_info` summarises the graph, with the analyses in `graph` and `guards`.
//! 3. `completion` completes and checks the config. `options` and `accelerators` read its settings.
//! 4. `plan` opens the instances, in `runtime` for ONNX Runtime or in `embedded` for rten.
//!
//! This crate must never know of a frontend or of another backend.

mod accelerators;
mod backend;
mod completion;
mod embedded;
mod engines;
mod export;
mod files;
mod graph;
mod graph_info;
mod guards;
mod limits;
mod options;
mod plan;
mod ref_file;
mod runtime;

pub use self::{
    backend::OnnxBackend,
    export::OnnxExport,
    options::OnnxOptions,
    runtime::{InstalledRuntime, install, installed},
};
