//! Reads a row of weights as a file stores it.

use half::{bf16, f16};

use super::format::{BLOCK, Format, Integers, SUPER_BLOCK};

/// 32 weights of one output, in the terms of [`Integers`].
#[derive(Clone, Copy, Default)]
pub struct Block {
    pub values: [u8; BLOCK],
    pub scale: f16,
    pub minimum: f16,
    /// With two levels: the factors of the scale and the minimum, or of each half's scale.
    pub factors: [i8; 2],
}

impl Block {
    /// The `index`th block of a stored row.
    pub fn read(format: Format, row: &[u8], index: usize) -> Self {
        let (weights, byte_size) = format.stored_unit();
        let unit = &row[index * BLOCK / weights * byte_size..][..byte_size];
        let half = |at: usize| f16::from_le_bytes([unit[at], unit[at + 1]]);
        let j = index % SUPER_BLOCK;
        let mut block = Self { scale: half(0), ..Self::default() };
        match format {
            Format::Q8_0 => block.values = std::array::from_fn(|i| unit[2 + i] ^ 0x80),
            Format::Q4_0 | Format::Q4_1 | Format::Q5_0 | Format::Q5_1 => {
                let (head, low) = unit.split_at(byte_size - 16);
                let high = match format {
                    Format::Q5_0 | Format::Q5_1 => head.last_chunk().copied().unwrap_or_default(),
                    _ => [0; 4],
                };
                block.values = std::array::from_fn(|i| {
                    low[i % 16] >> (i / 16 * 4) & 15 | (high[i / 8] >> (i % 8) & 1) << 4
                });
                if matches!(format, Format::Q4_1 | Format::Q5_1) {
                    block.minimum = -half(2);
                }
            }
            Format::Q4_K | Format::Q5_K => {
                let (packed, low) = (&unit[4..16], &unit[byte_size - 128 + 32 * (j / 2)..]);
                let high =
                    |i: usize| if format == Format::Q5_K { unit[16 + i] >> j & 1 } else { 0 };
                block.values = std::array::from_fn(|i| low[i] >> (j % 2 * 4) & 15 | high(i) << 4);
                block.minimum = half(2);
                // Sixteen factors of six bits, of which the later blocks' are split.
                block.factors = [0, 1].map(|which| match j {
                    0..4 => packed[j + 4 * which] & 63,
                    _ => packed[j + 4] >> (4 * which) & 15 | packed[j - 4 + 4 * which] >> 6 << 4,
                } as i8);
            }
            Format::Q6_K => {
                let (side, k) = (j / 4, j % 4);
                let (low, high) = (&unit[64 * side + 32 * (k % 2)..], &unit[128 + 32 * side..]);
                block.values = std::array::from_fn(|i| {
                    low[i] >> (k / 2 * 4) & 15 | (high[i] >> (2 * k) & 3) << 4
                });
                block.scale = half(208);
                block.factors = [0, 1].map(|which| unit[192 + 2 * j + which] as i8);
            }
            Format::F32 | Format::F16 | Format::BF16 => unreachable!("floats have no blocks"),
        }
        block
    }

    pub fn weights(&self, integers: Integers) -> [f32; BLOCK] {
        let (scale, minimum) = (self.scale.to_f32(), self.minimum.to_f32());
        let [first, second] = self.factors.map(f32::from);
        let (scales, minimum) = match (integers.two_levels, integers.has_minimum) {
            (false, _) => ([scale; 2], minimum),
            (true, true) => ([scale * first; 2], minimum * second),
            (true, false) => ([scale * first, scale * second], 0.0),
        };
        let zero = f32::from(integers.zero());
        std::array::from_fn(|i| scales[i / 16] * (f32::from(self.values[i]) - zero) - minimum)
    }
}

/// Fills the start of `weights` from a stored row.
pub fn read_floats(format: Format, row: &[u8], weights: &mut [f32]) {
    fn convert<const N: usize>(row: &[u8], weights: &mut [f32], read: impl Fn([u8; N]) -> f32) {
        weights.iter_mut().zip(row.as_chunks().0).for_each(|(to, &from)| *to = read(from));
    }
    match (format, format.integers()) {
        (_, Some(integers)) => {
            for (index, to) in weights.as_chunks_mut().0.iter_mut().enumerate() {
                *to = Block::read(format, row, index).weights(integers);
            }
        }
        (Format::F16, _) => convert(row, weights, |bytes| f16::from_le_bytes(bytes).to_f32()),
        (Format::BF16, _) => convert(row, weights, |bytes| bf16::from_le_bytes(bytes).to_f32()),
        _ => convert(row, weights, f32::from_le_bytes),
    }
}
