//! The input of a product with quantised weights: blocks of signed bytes, each with a scale.

use bytemuck::{Pod, Zeroable, must_cast_mut};
use despina_models::files::BLOCK;

use crate::simd::{LANES, Simd};

/// One block of one row's inputs.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct InputBlock {
    /// The 32 signed bytes, four to an element, as a dot product instruction takes them.
    pub quads: [i32; 8],
    pub scale: f32,
    /// The sum of the bytes times -128: of all of them, of the first half, and of the second half.
    /// A dot product starts from one of these, to cancel the weights' zero point.
    pub zero_point_offsets: [i32; 3],
    /// The negated sum of the values that the bytes stand for, which a weight's minimum multiplies.
    pub negated_sum: f32,
}

#[inline(always)]
pub fn quantize<S: Simd>(s: S, values: &[f32; BLOCK], block: &mut InputBlock) {
    let zero = s.splat(0.0);
    let values = values.as_chunks().0;
    let halves = [s.load(&values[0]), s.load(&values[1])];
    let high = s.max(halves[0], halves[1]);
    let low = s.min(halves[0], halves[1]);
    let magnitude = s.max_lanes(s.max(high, s.sub(zero, low)));
    // For a smaller magnitude than this, the inverse could be infinite.
    let inverse = s.splat(if magnitude > 1e-30 { 127.0 / magnitude } else { 0.0 });
    let bytes: &mut [[i8; LANES]; 2] = must_cast_mut(&mut block.quads);

    // One sum across lanes gives `4096 * first_sum + second_sum`. Each half's sum is within 2,032
    // of zero, so the total is exact in a float, and can be taken apart again.
    let mut both_sums = zero;
    for half in 0..2 {
        let rounded = s.round(s.mul(halves[half], inverse));
        s.store_i8(&mut bytes[half], rounded);
        both_sums = s.fma(both_sums, s.splat(4096.0), s.to_float(rounded));
    }
    let both_sums = s.sum_lanes(both_sums) as i32;
    let first_sum = both_sums.wrapping_add(2048) >> 12;
    let second_sum = both_sums << 20 >> 20;
    let sum = first_sum + second_sum;

    block.scale = magnitude / 127.0;
    block.zero_point_offsets = [sum, first_sum, second_sum].map(|sum| sum.wrapping_mul(-128));
    block.negated_sum = -sum as f32 * block.scale;
}
