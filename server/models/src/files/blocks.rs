//! Decodes rows of weights from the bytes that a file stores.
//!
//! An engine calls these functions for every weight as it loads. They are `#[inline]` so that they
//! are compiled with the engine's crate, which is optimised even in a debug build.

use std::array::from_fn;

use half::{bf16, f16};

use super::format::{BLOCK, BlockScheme, SUPER_BLOCK, StorageUnit, WeightFormat};

/// One block of one row, in a form that is the same for every [`BlockScheme`].
#[derive(Clone, Copy, Default)]
pub struct QuantBlock {
    /// The unsigned values, each in a byte of its own.
    pub values: [u8; BLOCK],
    pub scale: f16,
    pub minimum: f16,
    /// In a super-block, the factors of the scale and of the minimum, or of each half's scale.
    pub factors: [i8; 2],
}

impl QuantBlock {
    /// Reads block number `index` of a stored row.
    #[inline]
    pub fn read(format: WeightFormat, row: &[u8], index: usize) -> Self {
        let StorageUnit { weights, byte_size } = format.storage_unit();
        let unit = &row[index * BLOCK / weights * byte_size..][..byte_size];
        match format {
            WeightFormat::Q8_0 => {
                // Flipping the sign bit adds the zero point of 128.
                let values = from_fn(|i| unit[2 + i] ^ 0x80);
                Self { values, scale: read_f16(unit, 0), ..Self::default() }
            }
            WeightFormat::Q4_0 | WeightFormat::Q4_1 | WeightFormat::Q5_0 | WeightFormat::Q5_1 => {
                Self::read_q4_or_q5(format, unit)
            }
            WeightFormat::Q4_K | WeightFormat::Q5_K => {
                Self::read_q4_k_or_q5_k(format, unit, index % SUPER_BLOCK)
            }
            WeightFormat::Q6_K => Self::read_q6_k(unit, index % SUPER_BLOCK),
            WeightFormat::F32 | WeightFormat::F16 | WeightFormat::BF16 => {
                unreachable!("floats have no blocks")
            }
        }
    }

    /// Returns the weights that the block stands for.
    #[inline]
    pub fn dequantize(&self, scheme: BlockScheme) -> [f32; BLOCK] {
        let scale = self.scale.to_f32();
        let minimum = self.minimum.to_f32();
        let [first, second] = self.factors.map(f32::from);
        let (half_scales, minimum) = match (scheme.has_super_blocks, scheme.has_minimum) {
            (false, _) => ([scale; 2], minimum),
            (true, true) => ([scale * first; 2], minimum * second),
            (true, false) => ([scale * first, scale * second], 0.0),
        };
        let zero_point = f32::from(scheme.zero_point());
        from_fn(|i| half_scales[i / 16] * (f32::from(self.values[i]) - zero_point) - minimum)
    }

    /// The block has a scale, perhaps an offset, perhaps four bytes of fifth bits, and then 16
    /// bytes. Their low nibbles are the first 16 values, and their high nibbles the rest.
    #[inline]
    fn read_q4_or_q5(format: WeightFormat, unit: &[u8]) -> Self {
        let (header, nibbles) = unit.split_at(unit.len() - 16);
        let fifth_bits = match format {
            WeightFormat::Q5_0 | WeightFormat::Q5_1 => {
                header.last_chunk().copied().unwrap_or_default()
            }
            _ => [0; 4],
        };
        let values = from_fn(|i| {
            let low = nibbles[i % 16] >> (i / 16 * 4) & 15;
            low | (fifth_bits[i / 8] >> (i % 8) & 1) << 4
        });
        let has_offset = matches!(format, WeightFormat::Q4_1 | WeightFormat::Q5_1);
        // The file adds its offset, where a `BlockScheme` subtracts its minimum.
        let minimum = if has_offset { -read_f16(unit, 2) } else { f16::ZERO };
        Self { values, scale: read_f16(unit, 0), minimum, factors: [0; 2] }
    }

    /// The super-block has a scale, a minimum, 12 bytes of factors, perhaps 32 bytes of fifth bits,
    /// and then 128 bytes, in which each pair of blocks shares 32.
    #[inline]
    fn read_q4_k_or_q5_k(format: WeightFormat, unit: &[u8], block: usize) -> Self {
        let nibbles = &unit[unit.len() - 128 + 32 * (block / 2)..];
        let values = from_fn(|i| {
            let fifth_bit =
                if format == WeightFormat::Q5_K { unit[16 + i] >> block & 1 } else { 0 };
            nibbles[i] >> (block % 2 * 4) & 15 | fifth_bit << 4
        });
        // There are sixteen factors of six bits. Those of the last four blocks are split between
        // a nibble of their own and the top bits of the first four blocks' bytes.
        let packed = &unit[4..16];
        let factors = from_fn(|which| {
            if block < 4 {
                return (packed[block + 4 * which] & 63) as i8;
            }
            let low = packed[block + 4] >> (4 * which) & 15;
            let high = packed[block - 4 + 4 * which] >> 6;
            (low | high << 4) as i8
        });
        Self { values, scale: read_f16(unit, 0), minimum: read_f16(unit, 2), factors }
    }

    /// The super-block has 128 bytes of low nibbles, 64 bytes of high bit pairs, 16 factors and a
    /// scale. Each half of the nibbles and of the bit pairs belongs to four blocks.
    #[inline]
    fn read_q6_k(unit: &[u8], block: usize) -> Self {
        let half = block / 4;
        let in_half = block % 4;
        let nibbles = &unit[64 * half + 32 * (in_half % 2)..];
        let bit_pairs = &unit[128 + 32 * half..];
        let values = from_fn(|i| {
            let low = nibbles[i] >> (in_half / 2 * 4) & 15;
            low | (bit_pairs[i] >> (2 * in_half) & 3) << 4
        });
        let factors = from_fn(|which| unit[192 + 2 * block + which] as i8);
        Self { values, scale: read_f16(unit, 208), minimum: f16::ZERO, factors }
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
        _ => widen(row, weights, f32::from_le_bytes),
    }
}

#[inline]
fn widen<const SIZE: usize>(row: &[u8], weights: &mut [f32], decode: impl Fn([u8; SIZE]) -> f32) {
    for (weight, &bytes) in weights.iter_mut().zip(row.as_chunks().0) {
        *weight = decode(bytes);
    }
}

#[inline]
fn read_f16(unit: &[u8], offset: usize) -> f16 {
    f16::from_le_bytes([unit[offset], unit[offset + 1]])
}
