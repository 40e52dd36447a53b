//! What the values of each quantised format mean.

use crate::files::WeightFormat;

/// How a quantised format encodes a block. A weight is `scale * (level - zero_point) - minimum`,
/// where the level is the stored value, or the entry of [`Self::levels`] that the value chooses.
#[derive(Clone, Copy)]
pub struct BlockScheme {
    /// The number of bits in each value.
    pub bits: usize,
    /// The levels of a format whose weights are unevenly spaced.
    pub levels: Option<&'static [u8; 16]>,
    /// The level that stands for zero. It is a power of two that is more than half of every level,
    /// or 0 if the block has a minimum.
    pub zero_point: u8,
    pub has_minimum: bool,
    pub scaling: Scaling,
    /// Whether the file stores indices into a codebook, each of which stands for several values.
    /// A weight is then also multiplied by [`Self::CODEBOOK_STEP`].
    pub has_codebook: bool,
}

/// Where a block's scale and minimum come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scaling {
    /// The block has them as F16 values.
    PerBlock,
    /// The block's first factor is an unsigned exponent, and its scale is `2^(exponent - 128)`.
    PowerOfTwo,
    /// A super-block has them as F16 values. The block multiplies the scale by its first factor,
    /// and any minimum by its second.
    BlockFactors,
    /// A super-block has them as F16 values, and each half of a block has one factor. If there is a
    /// minimum, the factor's low nibble multiplies the scale, and its high nibble the minimum.
    HalfFactors,
}

const IQ4_LEVELS: [u8; 16] =
    raised(128, [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]);
/// Twice the value of each 4-bit float, which makes it an integer.
const FP4_LEVELS: [u8; 16] = raised(16, [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]);

impl BlockScheme {
    /// What one level is worth in the formats that have a codebook.
    pub const CODEBOOK_STEP: f32 = 0.125;

    /// The scheme of every format that has a codebook, once its indices have been looked up.
    pub const CODEBOOK: Self =
        Self { zero_point: 64, has_codebook: true, ..Self::symmetric(8, Scaling::HalfFactors) };

    #[inline]
    pub(in crate::files) const fn of(format: WeightFormat) -> Option<Self> {
        use Scaling::*;
        use WeightFormat::*;
        Some(match format {
            F32 | F16 | BF16 | F8_E4M3 => return None,
            Q8_0 => Self::symmetric(8, PerBlock),
            Q4_0 => Self::symmetric(4, PerBlock),
            Q4_1 => Self::with_minimum(4, PerBlock),
            Q5_0 => Self::symmetric(5, PerBlock),
            Q5_1 => Self::with_minimum(5, PerBlock),
            Q2_K => Self::with_minimum(2, HalfFactors),
            Q3_K => Self::symmetric(3, HalfFactors),
            Q4_K => Self::with_minimum(4, BlockFactors),
            Q5_K => Self::with_minimum(5, BlockFactors),
            Q6_K => Self::symmetric(6, HalfFactors),
            IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S => Self::CODEBOOK,
            IQ4_NL => Self::with_levels(&IQ4_LEVELS, 128, PerBlock),
            IQ4_XS => Self::with_levels(&IQ4_LEVELS, 128, BlockFactors),
            MXFP4 => Self::with_levels(&FP4_LEVELS, 16, PowerOfTwo),
        })
    }

    #[inline]
    const fn symmetric(bits: usize, scaling: Scaling) -> Self {
        let zero_point = 1 << (bits - 1);
        Self { bits, levels: None, zero_point, has_minimum: false, scaling, has_codebook: false }
    }

    #[inline]
    const fn with_minimum(bits: usize, scaling: Scaling) -> Self {
        Self { zero_point: 0, has_minimum: true, ..Self::symmetric(bits, scaling) }
    }

    #[inline]
    const fn with_levels(levels: &'static [u8; 16], zero_point: u8, scaling: Scaling) -> Self {
        Self { levels: Some(levels), zero_point, ..Self::symmetric(4, scaling) }
    }
}

/// Makes signed levels unsigned by adding a zero point.
const fn raised(zero_point: u8, signed: [i8; 16]) -> [u8; 16] {
    let mut levels = [0; 16];
    let mut index = 0;
    while index < levels.len() {
        levels[index] = zero_point.wrapping_add_signed(signed[index]);
        index += 1;
    }
    levels
}
