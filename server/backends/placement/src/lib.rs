//! Decides where a language model or an encoder runs, and shares each GPU among such models.
//!
//! An *instance* is one copy of a model on one GPU.
//!
//! | File | What it does |
//! |---|---|
//! | `request` | Reads from a model's `engine` and its instance groups which GPUs it may take. |
//! | `start` | Loads the instances, or says why the model takes the CPU, and reports where it runs. |
//! | `shared_gpu` | Keeps the accounts of one GPU's memory, and remembers its fault. |
//! | `shares` | Computes how much KV memory each instance gets. It has no lock and no device. |
//! | `lease` | Is one instance's hold on its GPU. |
//! | `health` | Says whether instances can still compute. |
//!
//! Nobody knows which models will load later, so none is given its KV memory for good. Each is
//! guaranteed one context, and they divide the rest again whenever a model comes or goes.
//!
//! This crate must never know a model's kind, a kernel or a request.

mod health;
mod lease;
mod request;
mod shared_gpu;
mod shares;
mod start;

pub use self::{
    health::InstanceHealth,
    lease::GpuLease,
    request::{EngineChoice, GpuRequest, Placement, gpu_count},
    shares::{KvDemand, MemoryDemand},
    start::{Instance, Started, largest_gpu_bytes},
};
