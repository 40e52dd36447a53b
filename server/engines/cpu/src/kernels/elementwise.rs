//! The operations on one row at a time, between the matrix products: norms, RoPE and activations.

use despina_models::{
    encoder::EncoderActivation,
    files::BLOCK,
    spec::{Activation, Rope},
};

use super::matmul::MatmulKernel;
use crate::simd::{Isa, LANES, Simd, dispatch};

/// Applies RMS normalisation to the first `weight.len()` values.
pub fn rms_norm(isa: Isa, values: &mut [f32], weight: &[f32], epsilon: f32) {
    let values = &mut values[..weight.len()];
    dispatch!(isa, |s| {
        let (vectors, rest) = values.as_chunks();
        let mut squares = s.splat(0.0);
        for vector in vectors {
            squares = s.fma(s.load(vector), s.load(vector), squares);
        }
        let sum = rest.iter().fold(s.sum_lanes(squares), |sum, value| sum + value * value);
        let scale = 1.0 / (sum / values.len() as f32 + epsilon).sqrt();
        for (value, weight) in values.iter_mut().zip(weight) {
            *value = *value * scale * weight;
        }
    });
}

/// Applies layer normalisation to the first `weight.len()` values.
pub fn layer_norm(isa: Isa, values: &mut [f32], weight: &[f32], bias: &[f32], epsilon: f32) {
    let values = &mut values[..weight.len()];
    dispatch!(isa, |s| {
        let (vectors, rest) = values.as_chunks();
        let mut sums = s.splat(0.0);
        for vector in vectors {
            sums = s.add(sums, s.load(vector));
        }
        let mean = (s.sum_lanes(sums) + rest.iter().sum::<f32>()) / values.len() as f32;
        for value in values.iter_mut() {
            *value -= mean;
        }
    });
    rms_norm(isa, values, weight, epsilon);
    dispatch!(isa, |_s| add(values, bias));
}

/// Applies an activation to one block of `values`, and writes it as the `input` of a `kernel`.
pub fn activate(
    isa: Isa,
    activation: EncoderActivation,
    kernel: MatmulKernel,
    values: &[f32],
    input: &mut [f32],
) {
    dispatch!(isa, |s| {
        let mut block = [0.0; BLOCK];
        for (values, result) in values.as_chunks().0.iter().zip(block.as_chunks_mut().0) {
            let x = s.load(values);
            let y = match activation {
                EncoderActivation::Relu => s.max(s.splat(0.0), x),
                EncoderActivation::Gelu => gelu(s, x),
                EncoderActivation::TanhGelu => tanh_gelu(s, x),
            };
            s.store(result, y);
        }
        kernel.write_block(s, &block, input);
    });
}

/// Computes GELU with the normal distribution's tail from formula 26.2.17 of Abramowitz and Stegun,
/// which is within 1e-7.
#[inline(always)]
fn gelu<S: Simd>(s: S, x: S::F) -> S::F {
    let zero = s.splat(0.0);
    let one = s.splat(1.0);
    let magnitude = s.max(x, s.sub(zero, x));
    let t = s.div(one, s.fma(magnitude, s.splat(0.231_641_9), one));
    let mut series = s.splat(1.330_274_4);
    for coefficient in [-1.821_256, 1.781_477_9, -0.356_563_78, 0.319_381_53] {
        series = s.fma(series, t, s.splat(coefficient));
    }
    let density = s.mul(s.splat(0.398_942_3), exp(s, s.mul(s.mul(x, x), s.splat(-0.5))));
    s.sub(s.max(zero, x), s.mul(s.mul(magnitude, density), s.mul(series, t)))
}

/// Computes GELU's approximation with a tanh, as a logistic function of twice the tanh's argument.
#[inline(always)]
fn tanh_gelu<S: Simd>(s: S, x: S::F) -> S::F {
    let slope = s.fma(s.mul(x, x), s.splat(-0.071_354_82), s.splat(-1.595_769));
    s.div(x, s.add(s.splat(1.0), exp(s, s.mul(x, slope))))
}

/// Fills `angles` with the cosines for a position, and then with its sines. `is_long` is as for
/// [`Rope::frequencies_for`].
pub fn rope_angles(rope: &Rope, is_long: bool, position: usize, angles: &mut [f32]) {
    let frequencies = rope.frequencies_for(is_long);
    let (cosines, sines) = angles.split_at_mut(frequencies.len());
    for ((cosine, sine), frequency) in cosines.iter_mut().zip(sines).zip(frequencies) {
        let (y, x) = (position as f32 * frequency).sin_cos();
        *cosine = x * rope.attention_factor;
        *sine = y * rope.attention_factor;
    }
}

/// Rotates the first `angles.len()` values of each head, and multiplies all of them by `factor`.
/// Each value in the first half of those is paired with the one at the same place in the second.
pub fn rope(isa: Isa, heads: &mut [f32], head_dim: usize, angles: &[f32], factor: f32) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    dispatch!(isa, |_s| {
        for head in heads.chunks_exact_mut(head_dim) {
            let (rotated, unrotated) = head.split_at_mut(angles.len());
            let (xs, ys) = rotated.split_at_mut(cosines.len());
            for ((x, y), (cos, sin)) in xs.iter_mut().zip(ys).zip(cosines.iter().zip(sines)) {
                let new_x = *x * cos - *y * sin;
                let new_y = *y * cos + *x * sin;
                *x = new_x * factor;
                *y = new_y * factor;
            }
            scale(unrotated, factor);
        }
    });
}

/// Replaces each gate with its activation times its `up`. Both slices hold whole vectors.
pub fn gate(isa: Isa, activation: Activation, gates: &mut [f32], ups: &[f32]) {
    let gates = gates.as_chunks_mut().0;
    dispatch!(isa, |s| {
        for (gates, ups) in gates.iter_mut().zip(ups.as_chunks().0) {
            let gate = s.load(gates);
            let up = s.load(ups);
            let result = match activation {
                Activation::Silu => s.mul(times_sigmoid(s, gate, gate), up),
                Activation::Gelu => s.mul(gelu(s, gate), up),
                Activation::TanhGelu => s.mul(tanh_gelu(s, gate), up),
                Activation::ClampedSwiGlu { alpha, limit } => {
                    let gate = s.min(s.splat(limit), gate);
                    let up = s.max(s.splat(-limit), s.min(s.splat(limit), up));
                    let activated = times_sigmoid(s, gate, s.mul(gate, s.splat(alpha)));
                    s.mul(activated, s.add(up, s.splat(1.0)))
                }
            };
            s.store(gates, result);
        }
    });
}

/// Multiplies each value by the sigmoid of its gate. Both slices hold whole vectors.
pub fn scale_by_sigmoid(isa: Isa, values: &mut [f32], gates: &[f32]) {
    let values = values.as_chunks_mut().0;
    dispatch!(isa, |s| {
        for (values, gates) in values.iter_mut().zip(gates.as_chunks().0) {
            s.store(values, times_sigmoid(s, s.load(values), s.load(gates)));
        }
    });
}

/// Sets each result to `cap * tanh(value * factor / cap)`. Both slices hold whole vectors.
pub fn copy_capped(isa: Isa, results: &mut [f32], values: &[f32], factor: f32, cap: f32) {
    let results = results.as_chunks_mut().0;
    dispatch!(isa, |s| {
        for (results, values) in results.iter_mut().zip(values.as_chunks().0) {
            s.store(results, capped(s, s.load(values), factor, cap));
        }
    });
}

/// Returns `cap * tanh(x * factor / cap)`.
#[inline(always)]
pub(super) fn capped<S: Simd>(s: S, x: S::F, factor: f32, cap: f32) -> S::F {
    // tanh(x) is 2 * sigmoid(2 * x) - 1.
    let doubled = s.mul(x, s.splat(2.0 * factor / cap));
    s.sub(times_sigmoid(s, s.splat(2.0 * cap), doubled), s.splat(cap))
}

/// Returns `factor * sigmoid(x)`.
#[inline(always)]
pub(super) fn times_sigmoid<S: Simd>(s: S, factor: S::F, x: S::F) -> S::F {
    s.div(factor, s.add(s.splat(1.0), exp(s, s.sub(s.splat(0.0), x))))
}

pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

#[inline(always)]
pub fn add(totals: &mut [f32], values: &[f32]) {
    for (total, value) in totals.iter_mut().zip(values) {
        *total += value;
    }
}

#[inline(always)]
pub fn add_scaled(totals: &mut [f32], values: &[f32], factor: f32) {
    for (total, value) in totals.iter_mut().zip(values) {
        *total += value * factor;
    }
}

#[inline(always)]
pub fn copy_scaled(results: &mut [f32], values: &[f32], factor: f32) {
    for (result, value) in results.iter_mut().zip(values) {
        *result = value * factor;
    }
}

#[inline(always)]
pub fn scale(values: &mut [f32], factor: f32) {
    for value in values {
        *value *= factor;
    }
}

/// Returns the largest value, or NaN if any value is NaN.
pub fn maximum(isa: Isa, values: &[f32]) -> f32 {
    let (vectors, rest) = values.as_chunks();
    let mut last = [f32::NEG_INFINITY; LANES];
    last[..rest.len()].copy_from_slice(rest);
    dispatch!(isa, |s| {
        let zero = s.splat(0.0);
        let mut max = s.load(&last);
        // Clamping to zero from both sides leaves only NaN, so this sum is either zero or NaN.
        let mut zero_or_nan = s.min(zero, s.max(zero, max));
        for vector in vectors {
            max = s.max(max, s.load(vector));
            zero_or_nan = s.add(zero_or_nan, s.min(zero, s.max(zero, s.load(vector))));
        }
        s.max_lanes(max) + s.sum_lanes(zero_or_nan)
    })
}

/// Replaces each value with `exp((value - shift) * scale)`, and returns the sum of the results.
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

/// Computes the exponential to within three parts in ten million. It is exactly 1 at 0, and exactly
/// 0 from -88 down.
#[inline(always)]
pub(super) fn exp<S: Simd>(s: S, x: S::F) -> S::F {
    // Adding this leaves the nearest whole number, plus the exponent's bias, in a float's low bits.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    // This is ln 2 in two parts. The first has so few bits that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    // With x = whole * ln 2 + rest, the result is 2^whole times a Taylor series in rest.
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
