//! Decodes rows of weights from the bytes that a file stores.
//!
//! An engine calls these functions for every weight as it loads. They are `#[inline]` so that they
//! are compiled with the engine's crate, which is optimised even in a debug build.

mod codebook_points;
mod codebooks;
mod linear;
mod nonlinear;
pub mod quantize;
mod scheme;

use std::array::from_fn;

use half::{bf16, f16};

pub use self::scheme::{BlockScheme, Scaling};
use super::format::{BLOCK, SUPER_BLOCK, StorageUnit, WeightFormat};

/// One block of one row, in a form that is the same for every [`BlockScheme`].
#[derive(Clone, Copy, Default)]
pub struct QuantBlock {
    /// The unsigned values, each in a byte of its own.
    pub values: [u8; BLOCK],
    pub scale: f16,
    pub minimum: f16,
    /// Small integers that change the scale and the minimum, as the scheme's [`Scaling`] says.
    pub factors: [i8; 2],
}

impl QuantBlock {
    /// Reads block number `index` of a stored row.
    #[inline(always)]
    pub fn read(format: WeightFormat, row: &[u8], index: usize) -> Self {
        use WeightFormat::*;
        let StorageUnit { weights, byte_size } = format.storage_unit();
        let unit = &row[index * BLOCK / weights * byte_size..][..byte_size];
        let block = index % SUPER_BLOCK;
        match format {
            Q8_0 => linear::read_q8_0(unit),
            Q4_0 | Q4_1 | Q5_0 | Q5_1 => linear::read_q4_or_q5(format, unit),
            Q2_K => linear::read_q2_k(unit, block),
            Q3_K => linear::read_q3_k(unit, block),
            Q4_K | Q5_K => linear::read_q4_k_or_q5_k(format, unit, block),
            Q6_K => linear::read_q6_k(unit, block),
            IQ1_S => codebooks::read_iq1_s(unit, block),
            IQ1_M => codebooks::read_iq1_m(unit, block),
            IQ2_XXS => codebooks::read_iq2_xxs(unit, block),
            IQ2_XS => codebooks::read_iq2_xs(unit, block),
            IQ2_S => codebooks::read_iq2_s(unit, block),
            IQ3_XXS => codebooks::read_iq3_xxs(unit, block),
            IQ3_S => codebooks::read_iq3_s(unit, block),
            IQ4_NL => nonlinear::read_iq4_nl(unit),
            IQ4_XS => nonlinear::read_iq4_xs(unit, block),
            MXFP4 => nonlinear::read_mxfp4(unit),
            F32 | F16 | BF16 | F8_E4M3 => unreachable!("floats have no blocks"),
        }
    }

    /// Returns the weights that the block stands for.
    #[inline]
    pub fn dequantize(&self, scheme: BlockScheme) -> [f32; BLOCK] {
        let halves = self.factors.map(|factor| self.scale_and_minimum(scheme, factor));
        let levels = match scheme.levels {
            Some(levels) => self.values.map(|value| levels[usize::from(value & 15)]),
            None => self.values,
        };
        let zero_point = f32::from(scheme.zero_point);
        from_fn(|i| {
            let (scale, minimum) = halves[i / 16];
            scale * (f32::from(levels[i]) - zero_point) - minimum
        })
    }

    /// Returns the scale and the minimum of the half of the block whose factor is `half_factor`.
    #[inline]
    pub fn scale_and_minimum(&self, scheme: BlockScheme, half_factor: i8) -> (f32, f32) {
        let step = if scheme.has_codebook { BlockScheme::CODEBOOK_STEP } else { 1.0 };
        let scale = self.scale.to_f32() * step;
        let minimum = self.minimum.to_f32();
        let [first, second] = self.factors;
        match (scheme.scaling, scheme.has_minimum) {
            (Scaling::PerBlock, _) => (scale, minimum),
            (Scaling::PowerOfTwo, _) => (power_of_two(i32::from(first as u8) - 128), 0.0),
            (Scaling::BlockFactors, true) => {
                (scale * f32::from(first), minimum * f32::from(second))
            }
            (Scaling::BlockFactors, false) => (scale * f32::from(first), 0.0),
            (Scaling::HalfFactors, true) => {
                let nibbles = half_factor as u8;
                (scale * f32::from(nibbles & 15), minimum * f32::from(nibbles >> 4))
            }
            (Scaling::HalfFactors, false) => (scale * f32::from(half_factor), 0.0),
        }
    }
}

/// Decodes a stored row into the start of `weights`.
#[inline]
pub fn dequantize_row(format: WeightFormat, row: &[u8], weights: &mut [f32]) {
    if let Some(scheme) = format.block_scheme() {
        for (index, block) in weights.as_chunks_mut().0.iter_mut().enumerate() {
            *block = QuantBlock::read(format, row, index).dequantize(scheme);
        }
        return;
    }
    match format {
        WeightFormat::F16 => widen(row, weights, |bytes| f16::from_le_bytes(bytes).to_f32()),
        WeightFormat::BF16 => widen(row, weights, |bytes| bf16::from_le_bytes(bytes).to_f32()),
        WeightFormat::F8_E4M3 => {
            let unit = format.storage_unit();
            for (bytes, weights) in row.chunks(unit.byte_size).zip(weights.chunks_mut(unit.weights))
            {
                let (bytes, scale) = bytes.split_last_chunk().expect("a unit ends with its scale");
                widen(bytes, weights, |[byte]| e4m3_to_f32(byte) * f32::from_le_bytes(*scale));
            }
        }
        _ => widen(row, weights, f32::from_le_bytes),
    }
}

/// Decodes a float with a sign, four bits of exponent and three of fraction. It has no infinities.
#[inline]
pub fn e4m3_to_f32(byte: u8) -> f32 {
    let magnitude = match byte & 0x7f {
        0x7f => f32::NAN,
        subnormal @ ..8 => f32::from(subnormal) / 512.0,
        // The exponent's bias is 7, where that of F32 is 127.
        normal => f32::from_bits((u32::from(normal) << 20) + (120 << 23)),
    };
    if byte < 0x80 { magnitude } else { -magnitude }
}

/// Returns two to the power of `exponent`, exactly, even where that is subnormal.
#[inline]
pub(super) fn power_of_two(exponent: i32) -> f32 {
    f64::from_bits(((exponent + 1023) as u64) << 52) as f32
}

#[inline]
fn widen<const SIZE: usize>(row: &[u8], weights: &mut [f32], decode: impl Fn([u8; SIZE]) -> f32) {
    for (weight, &bytes) in weights.iter_mut().zip(row.as_chunks().0) {
        *weight = decode(bytes);
    }
}

/// The low nibbles of 16 bytes are the first 16 values, and their high nibbles the rest.
#[inline(always)]
fn split_nibbles(bytes: &[u8]) -> [u8; BLOCK] {
    let mut values = [0; BLOCK];
    for (index, byte) in bytes[..16].iter().enumerate() {
        values[index] = byte & 15;
        values[16 + index] = byte >> 4;
    }
    values
}

#[inline(always)]
fn read_u16(unit: &[u8], offset: usize) -> u16 {
    u16::from_le_bytes([unit[offset], unit[offset + 1]])
}

#[inline(always)]
fn read_f16(unit: &[u8], offset: usize) -> f16 {
    f16::from_bits(read_u16(unit, offset))
}
