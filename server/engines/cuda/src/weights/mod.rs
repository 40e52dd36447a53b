//! A model's weights, repacked once at load into the order in which the kernels read them.
//!
//! A [`WeightPlan`] gives every matrix and every small tensor a place in one allocation, without
//! reading any, and can then fill them all. A [`Matrix`] lists the places of its parts.

mod format;
mod matrix;
mod pack;
mod plan;

pub use self::{
    format::{PackedFormat, STRIP_OUTPUTS, UNIT_INPUTS},
    matrix::{Matrix, Segment},
    plan::{LoadedWeights, WeightPlan, start_threads},
};
