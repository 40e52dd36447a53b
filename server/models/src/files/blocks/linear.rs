//! Reads a block of a Q format, whose values stand for evenly spaced weights.

use std::array::from_fn;

use half::f16;

use super::{QuantBlock, read_f16, split_nibbles};
use crate::files::{BLOCK, WeightFormat};

/// The block has a scale, and then 32 signed bytes.
#[inline(always)]
pub fn read_q8_0(unit: &[u8]) -> QuantBlock {
    // Flipping the sign bit adds the zero point of 128.
    let values = from_fn(|i| unit[2 + i] ^ 0x80);
    QuantBlock { values, scale: read_f16(unit, 0), ..QuantBlock::default() }
}

/// The block has a scale, perhaps an offset, perhaps four bytes of fifth bits, and then its
/// nibbles.
#[inline(always)]
pub fn read_q4_or_q5(format: WeightFormat, unit: &[u8]) -> QuantBlock {
    let (header, nibbles) = unit.split_at(unit.len() - 16);
    let fifth_bits = match format {
        WeightFormat::Q5_0 | WeightFormat::Q5_1 => header.last_chunk().copied().unwrap_or_default(),
        _ => [0; 4],
    };
    let mut values = split_nibbles(nibbles);
    for (values, bits) in values.as_chunks_mut().0.iter_mut().zip(fifth_bits) {
        // Each byte keeps one of the eight bits, and adding 0x7f carries that to the byte's top.
        let kept = u64::from_le_bytes([bits; 8]) & 0x8040_2010_0804_0201;
        let tops = kept.wrapping_add(0x7f7f_7f7f_7f7f_7f7f) & 0x8080_8080_8080_8080;
        *values = (u64::from_le_bytes(*values) | tops >> 3).to_le_bytes();
    }
    let has_offset = matches!(format, WeightFormat::Q4_1 | WeightFormat::Q5_1);
    // The file adds its offset, where a `BlockScheme` subtracts its minimum.
    let minimum = if has_offset { -read_f16(unit, 2) } else { f16::ZERO };
    QuantBlock { values, scale: read_f16(unit, 0), minimum, factors: [0; 2] }
}

/// The super-block has 16 bytes of factors, 64 bytes of bit pairs, a scale and a minimum. Each half
/// of the bit pairs belongs to four blocks.
#[inline(always)]
pub fn read_q2_k(unit: &[u8], block: usize) -> QuantBlock {
    let bit_pairs = &unit[16 + 32 * (block / 4)..][..BLOCK];
    let values = from_fn(|i| bit_pairs[i] >> (block % 4 * 2) & 3);
    let factors = from_fn(|half| unit[2 * block + half] as i8);
    QuantBlock { values, scale: read_f16(unit, 80), minimum: read_f16(unit, 82), factors }
}

/// The super-block has 32 bytes of third bits, 64 bytes of bit pairs, 12 bytes of factors and a
/// scale. The factors' low nibbles fill eight bytes, and their high bit pairs the other four.
#[inline(always)]
pub fn read_q3_k(unit: &[u8], block: usize) -> QuantBlock {
    let bit_pairs = &unit[32 + 32 * (block / 4)..][..BLOCK];
    let values = from_fn(|i| bit_pairs[i] >> (block % 4 * 2) & 3 | (unit[i] >> block & 1) << 2);
    let factors = from_fn(|half| {
        let factor = 2 * block + half;
        let low = unit[96 + factor % 8] >> (factor / 8 * 4) & 15;
        let high = unit[104 + factor % 4] >> (factor / 4 * 2) & 3;
        (low | high << 4) as i8 - 32
    });
    QuantBlock { values, scale: read_f16(unit, 108), minimum: f16::ZERO, factors }
}

/// The super-block has a scale, a minimum, 12 bytes of factors, perhaps 32 bytes of fifth bits,
/// and then 128 bytes, in which each pair of blocks shares 32.
#[inline(always)]
pub fn read_q4_k_or_q5_k(format: WeightFormat, unit: &[u8], block: usize) -> QuantBlock {
    let nibbles = &unit[unit.len() - 128 + 32 * (block / 2)..][..BLOCK];
    let values = from_fn(|i| {
        let fifth_bit = if format == WeightFormat::Q5_K { unit[16 + i] >> block & 1 } else { 0 };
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
    QuantBlock { values, scale: read_f16(unit, 0), minimum: read_f16(unit, 2), factors }
}

/// The super-block has 128 bytes of low nibbles, 64 bytes of high bit pairs, 16 factors and a
/// scale. Each half of the nibbles and of the bit pairs belongs to four blocks.
#[inline(always)]
pub fn read_q6_k(unit: &[u8], block: usize) -> QuantBlock {
    let half = block / 4;
    let in_half = block % 4;
    let nibbles = &unit[64 * half + 32 * (in_half % 2)..][..BLOCK];
    let bit_pairs = &unit[128 + 32 * half..][..BLOCK];
    let values = from_fn(|i| {
        let low = nibbles[i] >> (in_half / 2 * 4) & 15;
        low | (bit_pairs[i] >> (2 * in_half) & 3) << 4
    });
    let factors = from_fn(|which| unit[192 + 2 * block + which] as i8);
    QuantBlock { values, scale: read_f16(unit, 208), minimum: f16::ZERO, factors }
}
