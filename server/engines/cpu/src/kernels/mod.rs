//! The inner loops, each written once for every [`Simd`](crate::simd::Simd).
//!
//! Throughout these files, `s` is the instruction set, `R` is the number of rows in a *tile* that
//! is kept in registers, and `P` is its width in vectors. Loops over registers are indexed and have
//! constant bounds, so that they unroll.
#![allow(clippy::needless_range_loop)]

pub mod attention;
pub mod conv;
pub mod delta_rule;
mod elementwise;
pub mod kv_page;
pub mod matmul;
pub mod peaks;
pub mod routing;
#[cfg(test)]
mod tests;
mod tiling;

pub use self::elementwise::{
    activate, add, add_scaled, copy_capped, copy_scaled, exponentiate, gate, layer_norm, maximum,
    rms_norm, rope, rope_angles, scale, scale_by_sigmoid, sigmoid,
};
