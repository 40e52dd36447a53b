//! The formats of weights on a GPU, as `kernels/weight_formats.cuh` describes and reads them.

use despina_models::files::WeightFormat;
use half::f16;

pub const STRIP_OUTPUTS: usize = 16;
pub const UNIT_INPUTS: usize = 64;
const LANES: usize = 32;

/// How the weights of a strip are encoded. All but F16 have a code of a few bits for each weight, and
/// an F16 scale for each group of weights. The unsigned ones have an F16 offset too.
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

/// The scale and the offset of a group of weights, each of which is `scale * level + offset`.
#[derive(Clone, Copy, Default)]
pub struct Group {
    pub scale: f32,
    pub offset: f32,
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

    /// Returns the number of weights that share a scale.
    pub fn group_size(self) -> usize {
        if matches!(self, Self::Int6 | Self::Int3 | Self::Uint2) { 16 } else { 32 }
    }

    pub fn has_offsets(self) -> bool {
        matches!(self, Self::Uint5 | Self::Uint4 | Self::Uint2)
    }

    /// Returns a bound on the magnitude of a code's level.
    pub fn max_level(self) -> f32 {
        match self {
            Self::Fp8 => 448.0,
            _ => (1u32 << self.bits()) as f32,
        }
    }

    pub fn unit_bytes(self) -> usize {
        let tables = if self == Self::F16 { 0 } else { 1 + usize::from(self.has_offsets()) };
        (self.bits() * LANES + tables * self.scale_words()) * size_of::<u32>()
    }

    fn scale_words(self) -> usize {
        UNIT_INPUTS / self.group_size() * STRIP_OUTPUTS / 2
    }

    /// Writes one output's codes and groups to a unit that began as zeros.
    #[inline]
    pub fn write_codes(self, unit: &mut [u32], output: usize, codes: &[u8], groups: &[Group]) {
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
        let in_half = |value: f32| u32::from(f16::from_f32(value).to_bits()) << (output / 8 * 16);
        for (index, group) in groups.iter().enumerate() {
            let word = bits * LANES + index * 8 + output % 8;
            unit[word] |= in_half(group.scale);
            if self.has_offsets() {
                unit[word + self.scale_words()] |= in_half(group.offset);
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
