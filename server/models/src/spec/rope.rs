//! Rotary position embeddings, as their frequencies.

use serde::Serialize;

/// Rotary position embeddings. With `n` frequencies, dimension `i` of a head is rotated together
/// with dimension `n + i`, and the dimensions from `2 * n` on are not rotated.
#[derive(Clone, PartialEq, Serialize)]
pub struct Rope {
    /// The radians for each position, for each pair of dimensions. `transformers` calls this
    /// `inv_freq`.
    pub frequencies: Vec<f32>,
    /// The factor on each cosine and sine.
    pub attention_factor: f32,
    /// LongRoPE's frequencies for long sequences.
    pub long_context: Option<LongContextRope>,
}

/// The frequencies that replace the usual ones at every position of a long sequence.
///
/// As in `transformers`, a sequence that grows past `original_context` is computed again from its
/// start with these.
#[derive(Clone, PartialEq, Serialize)]
pub struct LongContextRope {
    /// The length of the longest sequence that keeps the usual frequencies.
    pub original_context: usize,
    pub frequencies: Vec<f32>,
}

impl Rope {
    /// Returns the frequencies for a sequence, which `is_long` if it has more tokens than
    /// [`ModelSpec::long_rope_after`] allows.
    #[inline]
    pub fn frequencies_for(&self, is_long: bool) -> &[f32] {
        match &self.long_context {
            Some(long) if is_long => &long.frequencies,
            _ => &self.frequencies,
        }
    }
}
