//! Rounds a block of float weights to integers and a scale, for the `quantize` setting.

use half::f16;

use crate::files::{BLOCK, QuantBlock};

/// Quantises to Q8_0, with the rounding that GGUF files are made with.
#[inline]
pub fn to_q8_0(weights: &[f32; BLOCK]) -> QuantBlock {
    let scale = weights.iter().fold(0.0, |max: f32, weight| max.max(weight.abs())) / 127.0;
    let inverse = if scale == 0.0 { 0.0 } else { 1.0 / scale };
    // This adds the largest float under a half, so that truncation rounds ties away from zero.
    let round = |value: f32| (value + 0.499_999_97_f32.copysign(value)) as i8;
    // Flipping the sign bit adds the zero point of 128.
    let values = weights.map(|weight| round(weight * inverse) as u8 ^ 0x80);
    finish_block(weights, scale, values)
}

/// Quantises to Q4_0. llama.cpp maps the weight of the largest magnitude to -8. This tries several
/// levels around that, fits the scale to each by least squares, and keeps the one with the least
/// error.
#[inline]
pub fn to_q4_0(weights: &[f32; BLOCK]) -> QuantBlock {
    const TRIALS: [f32; 8] = [-8.0, -6.8, -7.1, -7.4, -7.7, -8.3, -8.6, -9.0];
    // Adding this constant pushes the fraction out of a float, and so rounds it.
    const ROUNDER: f32 = 12_582_912.0;
    let nearest_level = |value: f32| value.clamp(-8.0, 7.0) + ROUNDER - ROUNDER;
    let keep_larger = |largest: f32, &weight: &f32| {
        if weight.abs() > largest.abs() { weight } else { largest }
    };
    let largest = weights.iter().fold(0.0, keep_larger);
    let inverses = TRIALS.map(|level| if largest.abs() > 1e-30 { level / largest } else { 0.0 });

    let mut products = [0.0; TRIALS.len()];
    let mut squares = [f32::MIN_POSITIVE; TRIALS.len()];
    for weight in weights {
        for (trial, inverse) in inverses.iter().enumerate() {
            let level = nearest_level(weight * inverse);
            products[trial] += level * weight;
            squares[trial] += level * level;
        }
    }
    // The trial that explains most of the weights' sum of squares leaves the least error.
    let explained = |trial: usize| products[trial] * products[trial] / squares[trial];
    let mut best = 0;
    for trial in 1..TRIALS.len() {
        if explained(trial) > explained(best) {
            best = trial;
        }
    }
    let values = weights.map(|weight| (nearest_level(weight * inverses[best]) + 8.0) as u8);
    finish_block(weights, products[best] / squares[best], values)
}

/// A weight that is not finite makes the scale NaN, so that it spoils the result as it would have
/// without quantisation.
#[inline]
fn finish_block(weights: &[f32; BLOCK], scale: f32, values: [u8; BLOCK]) -> QuantBlock {
    let scale = if weights.iter().all(|weight| weight.is_finite()) { scale } else { f32::NAN };
    QuantBlock { values, scale: f16::from_f32(scale), ..QuantBlock::default() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files::WeightFormat;

    fn round_trip(weights: [f32; BLOCK]) -> [f32; BLOCK] {
        to_q4_0(&weights).dequantize(WeightFormat::Q4_0.block_scheme().unwrap())
    }

    #[test]
    fn four_bits_come_closer_than_plain_rounding_and_keep_zeros_and_nans() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut our_error = 0.0;
        let mut plain_error = 0.0;
        for _ in 0..500 {
            let weights = [(); BLOCK].map(|()| rng.f32() + rng.f32() + rng.f32() - 1.5);
            let largest = weights.into_iter().max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap();
            let scale = largest / -8.0;
            for (weight, ours) in weights.into_iter().zip(round_trip(weights)) {
                our_error += (ours - weight).powi(2);
                plain_error += ((weight / scale).round().min(7.0) * scale - weight).powi(2);
            }
        }
        assert!(our_error < 0.93 * plain_error, "{our_error} against {plain_error}");
        assert_eq!(round_trip([0.0; BLOCK]), [0.0; BLOCK]);
        assert!(round_trip(std::array::from_fn(|index| 1.0 / index as f32))[5].is_nan());
    }
}
