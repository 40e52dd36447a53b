//! The calls of the CUDA driver that run kernels. Each value enters its GPU's context for itself.
//!
//! A launch is only as sound as the addresses in its arguments, and the types here cannot check
//! those. The GPU's memory is apart from the host's, though, so a wrong one ends in an error or a
//! wrong number, and not in undefined behaviour on the host.

mod function;
mod gpu;
mod graph;
mod stream;

pub use self::{
    function::{Function, Launch, Ptx},
    gpu::{Gpu, GpuMemory},
    graph::Graph,
    stream::{PinnedBuffer, Stream},
};
