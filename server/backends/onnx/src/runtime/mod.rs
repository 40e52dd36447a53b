//! Runs models on ONNX Runtime, a shared library that is loaded when the first model needs it.
//!
//! - **Loading the library:** [`discovery`] finds it, [`library`] tests it, [`mod@install`]
//!   downloads it, and [`environment`] holds the one copy that a process has.
//! - **Running a request:** start at [`instance`]. It runs a [`session`] directly, through the
//!   [`prebound`] fast path for tiny requests, or on a [`gpu`]. [`placement`] lets outputs be written
//!   straight into a client's shared memory.
//! - **Protecting the server:** ONNX Runtime runs in the server's process. So [`allocator`] and
//!   [`workspace`] limit its memory, [`guard_op`] stops inputs that would crash it, and
//!   [`terminator`] ends runs whose callers have left.

#[allow(unsafe_code)]
mod allocator;
mod api;
#[allow(unsafe_code)]
mod block;
mod discovery;
mod environment;
#[allow(unsafe_code)]
mod gpu;
mod guard_op;
mod install;
mod instance;
#[allow(unsafe_code)]
mod library;
mod placement;
#[allow(unsafe_code)]
mod prebound;
#[allow(unsafe_code)]
mod providers;
#[allow(unsafe_code)]
mod session;
mod terminator;
#[allow(unsafe_code)]
mod value;
mod workspace;

pub use self::{
    environment::{InstalledRuntime, OrtRuntime, installed},
    install::install,
    instance::OrtInstance,
};
