//! The largest sizes that a model's settings may state. They keep every product of sizes far from
//! overflow, and bound what is allocated before any weight has been read.

use despina_tensor::{Error, Result};

/// The limit on a vocabulary, a context, and the width of any layer.
pub const MAX_SIZE: usize = 1 << 24;
pub const MAX_LAYERS: usize = 1024;
pub const MAX_HEADS: usize = 1024;
pub const MAX_HEAD_DIM: usize = 1024;
/// The limit on the size of latent attention's latent.
pub const MAX_LATENT: usize = 4096;
/// The limit on the taps of a convolution.
pub const MAX_TAPS: usize = 16;
/// The limit on the experts in one layer.
pub const MAX_EXPERTS: usize = 1024;
/// The limit on the layers times the experts in each, or times the heads of latent attention. A
/// spec describes each of those apart.
pub const MAX_PARTS: usize = 1 << 16;
/// The limit on the cap of attention scores. A capped score's rounding error grows with the cap.
pub const MAX_SCORE_CAP: f32 = 1000.0;

/// Returns `value` if it is from 1 to `limit`, and otherwise an error that names the setting.
pub fn within(name: &str, value: usize, limit: usize) -> Result<usize> {
    if (1..=limit).contains(&value) {
        Ok(value)
    } else {
        Err(Error::invalid(format!("{name} is {value}, but must be 1 to {limit}")))
    }
}

/// Returns `value` if it is finite and above 0, and otherwise an error that names the setting.
pub fn positive(name: &str, value: f32) -> Result<f32> {
    if value.is_finite() && value > 0.0 {
        Ok(value)
    } else {
        Err(Error::invalid(format!("{name} is {value}, but must be above 0")))
    }
}
