//! What the kernels are told about a batch, and how the work of its attention is divided.

mod attention_layer;
mod attention_plan;
mod data;

pub use self::{
    attention_layer::AttentionLayer,
    attention_plan::{AttentionClass, AttentionWork, Run, partials_length},
    data::{Section, StepData},
};
