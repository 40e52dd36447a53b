//! The inner loops, each written once for every [`Simd`](crate::simd::Simd).
//!
//! Throughout these files, `s` is the instruction set, `R` is the number of rows in a *tile* that
//! is kept in registers, and `P` is its width in vectors. Loops over registers are indexed and have
//! constant bounds, so that they unroll.
#![allow(clippy::needless_range_loop)]

pub mod attention;
mod elementwise;
pub mod kv_page;
pub mod matmul;
pub mod peaks;
#[cfg(test)]
mod tests;
mod tiling;

pub use self::elementwise::{
    activate, add, add_scaled, copy_scaled, exponentiate, layer_norm, maximum, rms_norm, rope,
    rope_angles, scale, swiglu,
};
