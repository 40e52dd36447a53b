//! Reads a block of a 4-bit format whose values choose among 16 unevenly spaced levels.

use super::{QuantBlock, read_f16, read_u16, split_nibbles};

/// The block has a scale, and then its nibbles.
#[inline(always)]
pub fn read_iq4_nl(unit: &[u8]) -> QuantBlock {
    QuantBlock {
        values: split_nibbles(&unit[2..]),
        scale: read_f16(unit, 0),
        ..QuantBlock::default()
    }
}

/// The super-block has a scale, two bytes with the factors' high bit pairs, four bytes with their
/// low nibbles, and then each block's nibbles.
#[inline(always)]
pub fn read_iq4_xs(unit: &[u8], block: usize) -> QuantBlock {
    let low = unit[4 + block / 2] >> (block % 2 * 4) & 15;
    let high = (read_u16(unit, 2) >> (2 * block) & 3) as u8;
    QuantBlock {
        values: split_nibbles(&unit[8 + 16 * block..]),
        scale: read_f16(unit, 0),
        factors: [(low | high << 4) as i8 - 32, 0],
        ..QuantBlock::default()
    }
}

/// The block has an exponent, and then its nibbles.
#[inline(always)]
pub fn read_mxfp4(unit: &[u8]) -> QuantBlock {
    QuantBlock {
        values: split_nibbles(&unit[1..]),
        factors: [unit[0] as i8, 0],
        ..QuantBlock::default()
    }
}
