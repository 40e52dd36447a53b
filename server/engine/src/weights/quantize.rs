//! Rounds a block of float weights to integers and a scale.

use half::f16;

use super::{BLOCK, blocks::Block};

/// To Q8_0, with the rounding that GGUF files are made with.
pub fn to_8_bits(weights: &[f32; BLOCK]) -> Block {
    let scale = weights.iter().fold(0.0, |top: f32, weight| top.max(weight.abs())) / 127.0;
    let inverse = if scale == 0.0 { 0.0 } else { 1.0 / scale };
    // The largest float under a half, so that truncation rounds ties away from zero.
    let round = |value: f32| (value + 0.499_999_97_f32.copysign(value)) as i8;
    block(weights, scale, weights.map(|weight| round(weight * inverse) as u8 ^ 0x80))
}

/// To Q4_0. A GGUF file puts the largest weight at -8. This tries places around that, fits the scale
/// to each by least squares, and keeps the one with the least error.
pub fn to_4_bits(weights: &[f32; BLOCK]) -> Block {
    const PLACES: [f32; 8] = [-8.0, -6.8, -7.1, -7.4, -7.7, -8.3, -8.6, -9.0];
    // Adding it pushes the fraction out of a float.
    const ROUNDER: f32 = 12_582_912.0;
    let level = |value: f32| value.clamp(-8.0, 7.0) + ROUNDER - ROUNDER;
    let top = weights.iter().fold(0.0, |top: f32, &it| if it.abs() > top.abs() { it } else { top });
    let inverses = PLACES.map(|place| if top.abs() > 1e-30 { place / top } else { 0.0 });
    let (mut products, mut squares) = ([0.0; PLACES.len()], [f32::MIN_POSITIVE; PLACES.len()]);
    for weight in weights {
        for (at, inverse) in inverses.iter().enumerate() {
            let level = level(weight * inverse);
            products[at] += level * weight;
            squares[at] += level * level;
        }
    }
    let explained = |at: usize| products[at] * products[at] / squares[at];
    let best = (1..PLACES.len())
        .fold(0, |best, at| if explained(at) > explained(best) { at } else { best });
    let values = weights.map(|weight| (level(weight * inverses[best]) + 8.0) as u8);
    block(weights, products[best] / squares[best], values)
}

/// A weight that is not finite must spoil the result, as it would have unquantised.
fn block(weights: &[f32; BLOCK], scale: f32, values: [u8; BLOCK]) -> Block {
    let scale = if weights.iter().all(|weight| weight.is_finite()) { scale } else { f32::NAN };
    Block { values, scale: f16::from_f32(scale), ..Block::default() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::weights::Format;

    #[test]
    fn four_bits_come_closer_than_plain_rounding_and_keep_zeros_and_nans() {
        let rounded = |weights| to_4_bits(&weights).weights(Format::Q4_0.integers().unwrap());
        let (mut rng, mut errors) = (fastrand::Rng::with_seed(1), [0.0; 2]);
        for _ in 0..500 {
            let weights = [(); BLOCK].map(|()| rng.f32() + rng.f32() + rng.f32() - 1.5);
            let step =
                weights.into_iter().max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap() / -8.0;
            for (weight, ours) in weights.into_iter().zip(rounded(weights)) {
                errors[0] += (ours - weight).powi(2);
                errors[1] += ((weight / step).round().min(7.0) * step - weight).powi(2);
            }
        }
        assert!(errors[0] < 0.93 * errors[1], "{errors:?}");
        assert_eq!(rounded([0.0; BLOCK]), [0.0; BLOCK]);
        assert!(rounded(std::array::from_fn(|at| 1.0 / at as f32))[5].is_nan());
    }
}
