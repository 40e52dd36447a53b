//! The type of a token, which nearly every module uses.

/// A token's id in a model's vocabulary.
pub type Token = u32;
