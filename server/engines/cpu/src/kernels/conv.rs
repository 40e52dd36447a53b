//! The convolution of each channel with its own last few values.
//!
//! A vector holds 16 channels. Its *weights* are a vector for each tap and then one for the bias.
//! Its *history* is its last `taps - 1` inputs, with the oldest first.

use super::{attention::Vector, elementwise::times_sigmoid};
use crate::simd::{Isa, dispatch};

/// One token's input to a convolution, in whole vectors.
#[derive(Clone, Copy)]
pub enum ConvInput<'a> {
    /// The result goes through SiLU.
    Silu(&'a [f32]),
    /// The result is `output_gate * conv(input_gate * input)`.
    Gated { input: &'a [f32], input_gate: &'a [f32], output_gate: &'a [f32] },
}

/// Convolves one token, and adds it to the history.
pub fn step(
    isa: Isa,
    taps: usize,
    weights: &[Vector],
    history: &mut [Vector],
    input: ConvInput<'_>,
    output: &mut [f32],
) {
    let outputs = output.as_chunks_mut().0;
    dispatch!(isa, |s| {
        for (index, output) in outputs.iter_mut().enumerate() {
            let weights = &weights[index * (taps + 1)..][..taps + 1];
            let history = &mut history[index * (taps - 1)..][..taps - 1];
            let mut value = match input {
                ConvInput::Silu(input) => s.load(&input.as_chunks().0[index]),
                ConvInput::Gated { input, input_gate, .. } => s.mul(
                    s.load(&input.as_chunks().0[index]),
                    s.load(&input_gate.as_chunks().0[index]),
                ),
            };
            let mut sum = s.fma(value, s.load(&weights[taps - 1]), s.load(&weights[taps]));
            for tap in (0..taps - 1).rev() {
                let older = s.load(&history[tap]);
                s.store(&mut history[tap], value);
                value = older;
                sum = s.fma(value, s.load(&weights[tap]), sum);
            }
            let result = match input {
                ConvInput::Silu(_) => times_sigmoid(s, sum, sum),
                ConvInput::Gated { output_gate, .. } => {
                    s.mul(sum, s.load(&output_gate.as_chunks().0[index]))
                }
            };
            s.store(output, result);
        }
    });
}
