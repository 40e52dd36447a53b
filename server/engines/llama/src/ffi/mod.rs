//! The calls into llama.cpp. They go to its C interface, because `llama-cpp-2` does not show a
//! model's window, ties a context to a borrowed model, cannot say why a load failed, and doubles the
//! C++ that is compiled.

mod context;
mod library;
mod model;
mod outline;

pub use self::{
    context::Context,
    library::{Gpu, gpus},
    outline::Outline,
};
pub(crate) use self::{
    context::{MAX_SLOTS, Sizes},
    model::{Loading, Model},
};
