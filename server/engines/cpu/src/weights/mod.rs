//! A model's matrices, repacked once at load into the order in which the kernels read them.
//!
//! A [`MatrixLoader`] gives each strip of each matrix a place in one [`WeightArena`], and then
//! fills them all. A [`PackedMatrix`] lists the places of its strips.

mod arena;
mod loader;
mod matrix;

pub use self::{arena::WeightArena, loader::MatrixLoader, matrix::PackedMatrix};
