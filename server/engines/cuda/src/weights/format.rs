//! The formats of weights on a GPU, as `kernels/weight_formats.cuh` describes and reads them.

use despina_models::files::WeightFormat;
use half::f16;

pub const STRIP_OUTPUTS: usize = 16;
pub const UNIT_INPUTS: usize = 64;
const LANES: usize = 32;
/// The number of words in one of a unit's tables of scales, offsets or factors.
const TABLE_WORDS: usize = STRIP_OUTPUTS / 2;

/// How the weights of a strip are encoded. All but F16 have a code of a few bits for each weight, and
/// an F16 scale for each block of weights. The unsigned ones have an F16 offset too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PackedFormat {
    F16,
    Int8,
    Int6,
    Uint5,
    Int4,
    Uint4,
    Int3,
    Uint2,
    Fp8,
    Fp4,
}

/// What turns the levels of one block into weights, each of which is `scale * level + offset`.
#[derive(Clone, Copy, Default)]
pub struct Scaling {
    pub scale: f32,
    pub offset: f32,
    /// In a format that [has factors](PackedFormat::has_factors), the byte for each half of the block.
    pub factors: [u8; 2],
}

impl PackedFormat {
    /// Returns the smallest format that holds a stored one without loss, apart from rounding its
    /// floats to 11 bits.
    pub fn of(stored: WeightFormat) -> Self {
        use WeightFormat::*;
        match stored {
            Q8_0 | IQ4_NL | IQ4_XS => Self::Int8,
            Q6_K => Self::Int6,
            Q5_0 | Q5_1 | Q5_K => Self::Uint5,
            Q4_0 => Self::Int4,
            Q4_1 | Q4_K => Self::Uint4,
            Q3_K => Self::Int3,
            Q2_K => Self::Uint2,
            F8_E4M3 => Self::Fp8,
            MXFP4 => Self::Fp4,
            F32 | F16 | BF16 => Self::F16,
            IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S => Self::F16,
        }
    }

    pub fn bits(self) -> usize {
        match self {
            Self::F16 => 16,
            Self::Int8 | Self::Fp8 => 8,
            Self::Int6 => 6,
            Self::Uint5 => 5,
            Self::Int4 | Self::Uint4 | Self::Fp4 => 4,
            Self::Int3 => 3,
            Self::Uint2 => 2,
        }
    }

    /// Returns whether a unit has one scale, which each half of a block multiplies by a small integer.
    pub fn has_factors(self) -> bool {
        matches!(self, Self::Int6 | Self::Int3 | Self::Uint2)
    }

    pub fn has_offsets(self) -> bool {
        matches!(self, Self::Uint5 | Self::Uint4 | Self::Uint2)
    }

    /// Returns a bound on the magnitudes of a block's weights.
    pub fn bound(self, scaling: &Scaling) -> f32 {
        let max_level = if self == Self::Fp8 { 448.0 } else { (1u32 << self.bits()) as f32 };
        let max_factor = if self.has_factors() { 128.0 } else { 1.0 };
        (scaling.scale.abs() * max_level + scaling.offset.abs()) * max_factor
    }

    pub fn unit_bytes(self) -> usize {
        let tables = match self {
            Self::F16 => 0,
            _ if self.has_offsets() => 4,
            _ => 2 + usize::from(self.has_factors()),
        };
        (self.bits() * LANES + tables * TABLE_WORDS) * size_of::<u32>()
    }

    /// Writes one output's codes, and the scaling of its two blocks, to a unit that began as zeros.
    #[inline]
    pub fn write_codes(self, unit: &mut [u32], output: usize, codes: &[u8], blocks: &[Scaling]) {
        let bits = self.bits();
        let low_bits = 1 << bits.ilog2();
        for (first_word, shift, width) in [(0, 0, low_bits), (low_bits, low_bits, bits - low_bits)]
        {
            let mask = ((1 << width) - 1) * 0x1_0001;
            for (index, &[first, second]) in
                codes.as_chunks().0.iter().enumerate().filter(|_| width > 0)
            {
                let (lane, pair) = place_of(output, 2 * index);
                let both = (u32::from(first) | u32::from(second) << 16) >> shift & mask;
                let bit = pair * width;
                unit[(first_word + bit / 16) * LANES + lane] |= both << (bit % 16);
            }
        }
        let mut write = |table: usize, half: u16| {
            unit[bits * LANES + table * TABLE_WORDS + output % 8] |=
                u32::from(half) << (output / 8 * 16);
        };
        for (index, block) in blocks.iter().enumerate() {
            let [scale, offset] =
                [block.scale, block.offset].map(|value| f16::from_f32(value).to_bits());
            // With factors, both blocks lie in one stored super-block, and so write the same scale.
            let (scale_table, offset_table) =
                if self.has_factors() { (2, 3) } else { (index, 2 + index) };
            write(scale_table, scale);
            if self.has_offsets() {
                write(offset_table, offset);
            }
            if self.has_factors() {
                write(index, u16::from_le_bytes(block.factors));
            }
        }
    }
}

/// Writes one output's weights to a unit of [`PackedFormat::F16`].
#[inline]
pub fn write_floats(unit: &mut [u32], output: usize, weights: &[f16; UNIT_INPUTS]) {
    for (index, [first, second]) in weights.as_chunks().0.iter().enumerate() {
        let (lane, pair) = place_of(output, 2 * index);
        unit[(pair / 4 * LANES + lane) * 4 + pair % 4] =
            u32::from(first.to_bits()) | u32::from(second.to_bits()) << 16;
    }
}

/// Returns the lane that holds a weight of a unit, and the number of its pair in that lane.
#[inline]
fn place_of(output: usize, input: usize) -> (usize, usize) {
    (output % 8 * 4 + input / 8 % 4, input / 32 * 8 + input % 8 / 2 * 2 + output / 8)
}
