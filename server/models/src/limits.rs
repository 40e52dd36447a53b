//! The largest sizes that a model's settings may state. They keep every product of sizes far from
//! overflow, and bound what is allocated before any weight has been read.

use despina_tensor::{Error, Result};

/// The limit on a vocabulary, a context, and the width of any layer.
pub const MAX_SIZE: usize = 1 << 24;
pub const MAX_LAYERS: usize = 1024;
pub const MAX_HEAD_DIM: usize = 1024;

/// Returns `value` if it is from 1 to `limit`, and otherwise an error that names the setting.
pub fn within(name: &str, value: usize, limit: usize) -> Result<usize> {
    if (1..=limit).contains(&value) {
        Ok(value)
    } else {
        Err(Error::invalid(format!("{name} is {value}, but must be 1 to {limit}")))
    }
}
