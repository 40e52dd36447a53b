//! What is done to one row at a time, between the products.

use bytemuck::{Pod, Zeroable, cast_slice_mut, must_cast_mut};

use super::Outputs;
use crate::{
    simd::{Isa, LANES, Simd, dispatch},
    weights::BLOCK,
};

/// The form in which a product takes its rows. Both are kept in buffers of `f32`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Input {
    Floats,
    Quantized,
}

/// 32 inputs as signed bytes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Quantized {
    pub quads: [i32; 8],
    pub scale: f32,
    /// The sum of the bytes times -128: of all, of the first half, and of the second.
    pub offsets: [i32; 3],
    /// The sum of what the bytes stand for, negated.
    pub minus_sum: f32,
}

impl Input {
    /// The elements of a buffer that a block takes.
    pub fn block_length(self) -> usize {
        match self {
            Self::Floats => BLOCK,
            Self::Quantized => size_of::<Quantized>() / size_of::<f32>(),
        }
    }
}

/// Writes whole blocks of `values` in a product's form.
pub fn prepare(isa: Isa, form: Input, values: &[f32], to: &mut [f32]) {
    match form {
        Input::Floats => to.copy_from_slice(values),
        Input::Quantized => dispatch!(isa, |s| {
            for (from, to) in values.as_chunks().0.iter().zip(cast_slice_mut(to)) {
                quantize(s, from, to);
            }
        }),
    }
}

#[inline(always)]
fn quantize<S: Simd>(s: S, from: &[f32; BLOCK], to: &mut Quantized) {
    let (zero, from) = (s.splat(0.0), from.as_chunks().0);
    let halves = [s.load(&from[0]), s.load(&from[1])];
    let (high, low) = (s.max(halves[0], halves[1]), s.min(halves[0], halves[1]));
    let top = s.max_lanes(s.max(high, s.sub(zero, low)));
    // Under this, the inverse could be infinite.
    let inverse = s.splat(if top > 1e-30 { 127.0 / top } else { 0.0 });
    let bytes: &mut [[i8; LANES]; 2] = must_cast_mut(&mut to.quads);
    // Both halves' sums at once. Each is within 2,032 of zero, so the total is exact.
    let mut both = zero;
    for half in 0..2 {
        let rounded = s.round(s.mul(halves[half], inverse));
        s.store_i8(&mut bytes[half], rounded);
        both = s.fma(both, s.splat(4096.0), s.float(rounded));
    }
    let both = s.sum_lanes(both) as i32;
    let (first, second) = (both.wrapping_add(2048) >> 12, both << 20 >> 20);
    to.scale = top / 127.0;
    to.offsets = [first + second, first, second].map(|sum| sum.wrapping_mul(-128));
    to.minus_sum = -(first + second) as f32 * to.scale;
}

/// RMS normalisation of the first `weights.len()` values.
pub fn normalize(isa: Isa, values: &mut [f32], weights: &[f32], epsilon: f32) {
    let values = &mut values[..weights.len()];
    dispatch!(isa, |s| {
        let (vectors, rest) = values.as_chunks();
        let mut squares = s.splat(0.0);
        for vector in vectors {
            squares = s.fma(s.load(vector), s.load(vector), squares);
        }
        let sum = rest.iter().fold(s.sum_lanes(squares), |sum, value| sum + value * value);
        let scale = 1.0 / (sum / values.len() as f32 + epsilon).sqrt();
        for (value, weight) in values.iter_mut().zip(weights) {
            *value = *value * scale * weight;
        }
    });
}

/// Layer normalisation of the first `scales.len()` values.
pub fn standardize(isa: Isa, values: &mut [f32], scales: &[f32], shifts: &[f32], epsilon: f32) {
    let values = &mut values[..scales.len()];
    dispatch!(isa, |s| {
        let ((vectors, rest), mut sums) = (values.as_chunks(), s.splat(0.0));
        for vector in vectors {
            sums = s.add(sums, s.load(vector));
        }
        let mean = (s.sum_lanes(sums) + rest.iter().sum::<f32>()) / values.len() as f32;
        values.iter_mut().for_each(|value| *value -= mean);
    });
    normalize(isa, values, scales, epsilon);
    dispatch!(isa, |_s| add(values, shifts));
}

#[derive(Clone, Copy)]
pub enum Activation {
    Gelu,
    TanhGelu,
    Relu,
}

/// Writes one block, after an activation, in a product's form.
pub fn activate(isa: Isa, activation: Activation, form: Input, from: &[f32], to: &mut [f32]) {
    dispatch!(isa, |s| {
        let (zero, one, mut block) = (s.splat(0.0), s.splat(1.0), [0.0; BLOCK]);
        for (from, to) in from.as_chunks().0.iter().zip(block.as_chunks_mut().0) {
            let x = s.load(from);
            let y = match activation {
                Activation::Relu => s.max(zero, x),
                Activation::Gelu => gelu(s, x),
                Activation::TanhGelu => {
                    // The tangent's argument is doubled, to make a logistic function of it.
                    let slope = s.fma(s.mul(x, x), s.splat(-0.071_354_82), s.splat(-1.595_769));
                    s.div(x, s.add(one, exp(s, s.mul(x, slope))))
                }
            };
            s.store(to, y);
        }
        match form {
            Input::Floats => to.copy_from_slice(&block),
            Input::Quantized => quantize(s, &block, &mut cast_slice_mut(to)[0]),
        }
    });
}

/// With the normal distribution's tail from Abramowitz and Stegun's 26.2.17, which is within 1e-7.
#[inline(always)]
fn gelu<S: Simd>(s: S, x: S::F) -> S::F {
    let (zero, one) = (s.splat(0.0), s.splat(1.0));
    let size = s.max(x, s.sub(zero, x));
    let t = s.div(one, s.fma(size, s.splat(0.231_641_9), one));
    let mut series = s.splat(1.330_274_4);
    for coefficient in [-1.821_256, 1.781_477_9, -0.356_563_78, 0.319_381_53] {
        series = s.fma(series, t, s.splat(coefficient));
    }
    let density = s.mul(s.splat(0.398_942_3), exp(s, s.mul(s.mul(x, x), s.splat(-0.5))));
    s.sub(s.max(zero, x), s.mul(s.mul(size, density), s.mul(series, t)))
}

/// Turns each element of a head's first half with its partner in the second, and scales both.
/// `angles` holds the cosines and then the sines.
pub fn rotate(isa: Isa, heads: &mut [f32], angles: &[f32], scale: f32) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    dispatch!(isa, |_s| {
        for head in heads.chunks_exact_mut(angles.len()) {
            let (xs, ys) = head.split_at_mut(cosines.len());
            for ((x, y), (cos, sin)) in xs.iter_mut().zip(ys).zip(cosines.iter().zip(sines)) {
                (*x, *y) = ((*x * cos - *y * sin) * scale, (*y * cos + *x * sin) * scale);
            }
        }
    });
}

/// SwiGLU: each gate becomes `silu(gate) * up`.
pub fn gate(isa: Isa, gates: &mut [Outputs], ups: &[Outputs]) {
    let gates = gates.as_flattened_mut().as_chunks_mut().0;
    dispatch!(isa, |s| {
        for (cell, up) in gates.iter_mut().zip(ups.as_flattened().as_chunks().0) {
            let gate = s.load(cell);
            let below = s.add(s.splat(1.0), exp(s, s.sub(s.splat(0.0), gate)));
            s.store(cell, s.mul(s.div(gate, below), s.load(up)));
        }
    });
}

#[inline(always)]
pub fn add(to: &mut [f32], from: &[f32]) {
    to.iter_mut().zip(from).for_each(|(to, from)| *to += from);
}

/// The largest value, or NaN if there is one.
pub fn maximum(isa: Isa, values: &[f32]) -> f32 {
    let (vectors, rest) = values.as_chunks();
    let mut last = [f32::NEG_INFINITY; LANES];
    last[..rest.len()].copy_from_slice(rest);
    dispatch!(isa, |s| {
        let (zero, mut top) = (s.splat(0.0), s.load(&last));
        // Only NaN survives both clamps, to spoil this sum.
        let mut spoilt = s.min(zero, s.max(zero, top));
        for vector in vectors {
            top = s.max(top, s.load(vector));
            spoilt = s.add(spoilt, s.min(zero, s.max(zero, s.load(vector))));
        }
        s.max_lanes(top) + s.sum_lanes(spoilt)
    })
}

/// Replaces each value by `exp((value - shift) * scale)`, and gives their sum.
pub fn exponentiate(isa: Isa, values: &mut [f32], shift: f32, scale: f32) -> f32 {
    let (vectors, rest) = values.as_chunks_mut();
    let mut last = [f32::NEG_INFINITY; LANES];
    last[..rest.len()].copy_from_slice(rest);
    let sum = dispatch!(isa, |s| {
        let mut sum = s.splat(0.0);
        for vector in vectors.iter_mut().chain([&mut last]) {
            let power = exp(s, s.mul(s.sub(s.load(vector), s.splat(shift)), s.splat(scale)));
            s.store(vector, power);
            sum = s.add(sum, power);
        }
        s.sum_lanes(sum)
    });
    rest.copy_from_slice(&last[..rest.len()]);
    sum
}

/// Within three parts in ten million. Exactly 1 at 0, and exactly 0 from -88 down.
#[inline(always)]
pub(super) fn exp<S: Simd>(s: S, x: S::F) -> S::F {
    // Adding this leaves the nearest whole number, plus the exponent's bias, in the low bits.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    // ln 2 in two parts, the first with so few bits that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    let x = s.min(s.splat(88.0), s.max(s.splat(-88.0), x));
    let rounded = s.fma(x, s.splat(std::f32::consts::LOG2_E), s.splat(ROUNDER));
    let whole = s.sub(rounded, s.splat(ROUNDER));
    let rest = s.fma(whole, s.splat(-LN_2[1]), s.fma(whole, s.splat(-LN_2[0]), x));
    let mut series = s.splat(1.0 / 720.0);
    for factorial in [120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = s.fma(series, rest, s.splat(1.0 / factorial));
    }
    s.mul(series, s.shift_to_exponent(rounded))
}
