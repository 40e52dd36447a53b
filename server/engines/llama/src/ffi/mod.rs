//! The calls into llama.cpp. They go to its C interface, because `llama-cpp-2` does not show a
//! model's window, ties a context to a borrowed model, cannot say why a load failed, and doubles the
//! C++ that is compiled.

mod context;
mod header;
mod library;
mod model;

pub use self::{
    context::LlamaContext,
    header::ModelHeader,
    library::{Gpu, gpus},
};
pub(crate) use self::{
    context::{ContextSizes, MAX_SLOTS},
    model::{LlamaModel, LoadMode},
};
