//! Reads a block of an IQ format of one to three bits. Such a format stores an index into a
//! codebook for each *run* of eight weights, or for each half of a run.
//!
//! Every format here is read into [`BlockScheme::CODEBOOK`], in which a weight is an eighth of
//! `scale * factor * level`. A run is handled as one `u64` with a byte for each weight, because the
//! CPU engine keeps these formats as they are stored, and reads them again for every product.

use half::f16;

use super::{BlockScheme, QuantBlock, codebook_points as points, read_f16, read_u16};
use crate::files::BLOCK;

const EACH_BYTE: u64 = 0x0101_0101_0101_0101;
const IQ2_LEVELS: [i8; 3] = [8, 25, 43];

static IQ1: [u64; 2048] = codebook(&points::IQ1, 8, &[-8, 0, 8]);
static IQ2_XXS: [u64; 256] = codebook(&points::IQ2_XXS, 8, &IQ2_LEVELS);
static IQ2_XS: [u64; 512] = codebook(&points::IQ2_XS, 8, &IQ2_LEVELS);
static IQ2_S: [u64; 1024] = codebook(&points::IQ2_S, 8, &IQ2_LEVELS);
static IQ3_XXS: [u64; 256] = codebook(&points::IQ3_XXS, 4, &[4, 12, 20, 28, 36, 44, 52, 62]);
static IQ3_S: [u64; 512] = codebook(&points::IQ3_S, 4, &[4, 12, 20, 28, 36, 44, 52, 60]);

/// For each byte of sign bits, 0x7f in the bytes of the weights that are negative.
static SIGN_MASKS: [u64; 256] = sign_masks();
/// The same for seven sign bits. The eighth makes the number of negative weights even.
static EVEN_SIGN_MASKS: [u64; 128] = sign_masks();

/// Joins the four runs that an expression gives. With a closure or a loop, the compiler would not
/// always make each run's offsets and shifts constants, and a product would be four times slower.
macro_rules! from_runs {
    (|$run:ident| $body:expr) => { from_runs!($run, $body, 0 1 2 3) };
    ($run:ident, $body:expr, $($index:literal)*) => {
        join_runs([$({ let $run: usize = $index; $body }),*])
    };
}

/// The super-block has a scale, a byte of each index, and 16 bits for each block. Those hold three
/// more bits of each of its indices, a factor of three bits, and the sign of its offset.
#[inline(always)]
pub fn read_iq1_s(unit: &[u8], block: usize) -> QuantBlock {
    let bits = usize::from(read_u16(unit, 34 + 2 * block));
    let values = from_runs!(|run| {
        let index = usize::from(unit[2 + 4 * block + run]) | (bits >> (3 * run) & 7) << 8;
        with_offset(IQ1[index], bits >> 15)
    });
    finish(values, read_f16(unit, 0), [odd(bits >> 12 & 7); 2])
}

/// The super-block has a byte of each index, then a nibble for each run with three more bits and
/// the sign of its offset, and then four words. A word has four factors of three bits, and a nibble
/// of the scale on top.
#[inline(always)]
pub fn read_iq1_m(unit: &[u8], block: usize) -> QuantBlock {
    let nibbles = usize::from(read_u16(unit, 32 + 2 * block));
    let values = from_runs!(|run| {
        let nibble = nibbles >> (4 * run) & 15;
        with_offset(IQ1[usize::from(unit[4 * block + run]) | (nibble & 7) << 8], nibble >> 3)
    });
    let word = |index: usize| read_u16(unit, 48 + 2 * index);
    let scale = word(0) >> 12 | word(1) >> 12 << 4 | word(2) >> 12 << 8 | word(3) >> 12 << 12;
    let factors = usize::from(word(block / 2)) >> (block % 2 * 6);
    finish(values, f16::from_bits(scale), [odd(factors & 7), odd(factors >> 3 & 7)])
}

/// The super-block has a scale, and eight bytes for each block: four indices, and then a word with
/// seven sign bits for each run and a factor on top.
#[inline(always)]
pub fn read_iq2_xxs(unit: &[u8], block: usize) -> QuantBlock {
    let word = read_u32(unit, 6 + 8 * block) as usize;
    let values = from_runs!(|run| {
        let magnitudes = IQ2_XXS[usize::from(unit[2 + 8 * block + run])];
        with_signs(magnitudes, EVEN_SIGN_MASKS[word >> (7 * run) & 127])
    });
    finish(values, read_f16(unit, 0), [odd(word >> 28); 2])
}

/// The super-block has a scale, then 16 bits for each run with an index under seven sign bits, and
/// then a nibble for each factor.
#[inline(always)]
pub fn read_iq2_xs(unit: &[u8], block: usize) -> QuantBlock {
    let values = from_runs!(|run| {
        let bits = usize::from(read_u16(unit, 2 + 8 * block + 2 * run));
        with_signs(IQ2_XS[bits & 511], EVEN_SIGN_MASKS[bits >> 9])
    });
    let factors = usize::from(unit[66 + block]);
    finish(values, read_f16(unit, 0), [odd(factors & 15), odd(factors >> 4)])
}

/// The super-block has a scale, a byte of each index, a byte of signs for each run, two more bits
/// of each index, and a nibble for each factor.
#[inline(always)]
pub fn read_iq2_s(unit: &[u8], block: usize) -> QuantBlock {
    let high_bits = usize::from(unit[66 + block]);
    let values = from_runs!(|run| {
        let index = usize::from(unit[2 + 4 * block + run]) | (high_bits >> (2 * run) & 3) << 8;
        with_signs(IQ2_S[index], SIGN_MASKS[usize::from(unit[34 + 4 * block + run])])
    });
    let factors = usize::from(unit[74 + block]);
    finish(values, read_f16(unit, 0), [odd(factors & 15), odd(factors >> 4)])
}

/// The super-block has a scale, two indices for each run, and then a word for each block with seven
/// sign bits for each run and a factor on top.
#[inline(always)]
pub fn read_iq3_xxs(unit: &[u8], block: usize) -> QuantBlock {
    let word = read_u32(unit, 66 + 4 * block) as usize;
    let four = |index: usize| IQ3_XXS[usize::from(unit[2 + 8 * block + index])];
    let values = from_runs!(|run| {
        let magnitudes = four(2 * run) | four(2 * run + 1) << 32;
        with_signs(magnitudes, EVEN_SIGN_MASKS[word >> (7 * run) & 127])
    });
    finish(values, read_f16(unit, 0), [2 * odd(word >> 28); 2])
}

/// The super-block has a scale, a byte of each index, a ninth bit of each, a byte of signs for each
/// run, and a nibble for each block's factor.
#[inline(always)]
pub fn read_iq3_s(unit: &[u8], block: usize) -> QuantBlock {
    let ninth_bits = usize::from(unit[66 + block]);
    let indices = &unit[2 + 8 * block..][..8];
    let signs = &unit[74 + 4 * block..][..4];
    let four = |index: usize| IQ3_S[usize::from(indices[index]) | (ninth_bits >> index & 1) << 8];
    let values = from_runs!(|run| {
        let magnitudes = four(2 * run) | four(2 * run + 1) << 32;
        with_signs(magnitudes, SIGN_MASKS[usize::from(signs[run])])
    });
    let factor = usize::from(unit[106 + block / 2]) >> (block % 2 * 4) & 15;
    finish(values, read_f16(unit, 0), [2 * odd(factor); 2])
}

#[inline(always)]
fn join_runs(runs: [u64; 4]) -> [u8; BLOCK] {
    let mut values = [0; BLOCK];
    for (bytes, run) in values.as_chunks_mut().0.iter_mut().zip(runs) {
        *bytes = run.to_le_bytes();
    }
    values
}

/// Mirrors the masked levels around the zero point: `128 - level` is `(level ^ 0x7f) + 1`.
#[inline(always)]
fn with_signs(levels: u64, mask: u64) -> u64 {
    (levels ^ mask).wrapping_add(mask & EACH_BYTE)
}

/// Moves each level up by one, or down by one if `sign_bit` is 1.
#[inline(always)]
fn with_offset(levels: u64, sign_bit: usize) -> u64 {
    levels.wrapping_add([EACH_BYTE, EACH_BYTE.wrapping_neg()][sign_bit])
}

/// A stored factor counts the odd numbers.
#[inline(always)]
fn odd(count: usize) -> i8 {
    (2 * count + 1) as i8
}

#[inline(always)]
fn finish(values: [u8; BLOCK], scale: f16, factors: [i8; 2]) -> QuantBlock {
    QuantBlock { values, scale, minimum: f16::ZERO, factors }
}

#[inline(always)]
fn read_u32(unit: &[u8], offset: usize) -> u32 {
    u32::from(read_u16(unit, offset)) | u32::from(read_u16(unit, offset + 2)) << 16
}

/// Lists the chosen points of a grid. An entry has a byte for each of a point's `weights`, which
/// holds the weight's level plus the zero point.
const fn codebook<const N: usize>(chosen: &[u64], weights: usize, levels: &[i8]) -> [u64; N] {
    let mut entries = [0; N];
    let mut entry = 0;
    let mut point = 0;
    while entry < N {
        if chosen[point / 64] >> (point % 64) & 1 == 1 {
            let mut weight = 0;
            while weight < weights {
                let level = levels[point / levels.len().pow(weight as u32) % levels.len()];
                let byte = BlockScheme::CODEBOOK.zero_point.wrapping_add_signed(level);
                entries[entry] |= (byte as u64) << (8 * weight);
                weight += 1;
            }
            entry += 1;
        }
        point += 1;
    }
    entries
}

const fn sign_masks<const N: usize>() -> [u64; N] {
    let mut masks = [0; N];
    let mut stored = 0;
    while stored < N {
        let parity = if N == 128 { stored.count_ones() as usize % 2 } else { 0 };
        let signs = stored | parity << 7;
        let mut weight = 0;
        while weight < 8 {
            masks[stored] |= ((signs >> weight & 1) as u64 * 0x7f) << (8 * weight);
            weight += 1;
        }
        stored += 1;
    }
    masks
}
