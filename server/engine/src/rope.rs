//! Rotary position embeddings, and the ways in which models stretch them.

use std::f32::consts::TAU;

use despina_tensor::{Error, Quoted, Result};

/// How a model's files say that its positions are stretched.
#[derive(Default)]
pub struct Scaling {
    pub kind: Option<String>,
    pub factor: Option<f32>,
    pub original_context: Option<usize>,
    pub low_freq_factor: Option<f32>,
    pub high_freq_factor: Option<f32>,
    pub attention_factor: Option<f32>,
    pub beta_fast: Option<f32>,
    pub beta_slow: Option<f32>,
    pub mscale: Option<f32>,
    pub mscale_all_dim: Option<f32>,
    pub truncate: Option<bool>,
}

pub struct Rope {
    /// Radians a token, for each pair of a head's dimensions.
    pub frequencies: Vec<f32>,
    /// What each cosine and sine is multiplied by.
    pub magnitude: f32,
}

impl Rope {
    /// Gives the context's length too, which scaling may extend.
    pub fn new(
        theta: f32,
        size: usize,
        context: usize,
        scaling: &Scaling,
    ) -> Result<(Self, usize)> {
        let frequency = |pair: usize| 1.0 / theta.powf((2 * pair) as f32 / size as f32);
        let mut rope = Self { frequencies: (0..size / 2).map(frequency).collect(), magnitude: 1.0 };
        let original = scaling.original_context.unwrap_or(context) as f32;
        let factor = scaling.factor.unwrap_or(context as f32 / original);
        let mut extended = context;
        match scaling.kind.as_deref() {
            // Dynamic scaling begins only beyond the context, where it would depend on the batch.
            None | Some("default" | "none" | "dynamic") => {}
            Some("linear") => rope.stretch(factor, |_, _| 0.0),
            Some("llama3") => {
                let low = scaling.low_freq_factor.unwrap_or(1.0);
                let high = scaling.high_freq_factor.unwrap_or(4.0);
                rope.stretch(factor, |_, frequency| {
                    (original * frequency / TAU - low) / (high - low)
                });
            }
            Some("yarn") => {
                rope.apply_yarn(theta, original, factor, scaling);
                extended = context.max((original * factor) as usize);
            }
            Some(other) => {
                return Err(Error::unsupported(format!(
                    "RoPE scaling {} is not supported; linear, dynamic, llama3 and yarn are",
                    Quoted(other)
                )));
            }
        }
        if !rope.frequencies.iter().chain([&rope.magnitude]).all(|value| value.is_finite()) {
            return Err(Error::invalid(
                "the RoPE base or scaling gives angles that are not finite",
            ));
        }
        Ok((rope, extended))
    }

    /// Fills `angles` with a position's cosines and then its sines.
    pub fn angles(&self, position: usize, angles: &mut [f32]) {
        let (cosines, sines) = angles.split_at_mut(self.frequencies.len());
        for ((cos, sin), frequency) in cosines.iter_mut().zip(sines).zip(&self.frequencies) {
            let (y, x) = (position as f32 * frequency).sin_cos();
            (*cos, *sin) = (x * self.magnitude, y * self.magnitude);
        }
    }

    /// Slows each frequency by `factor`, but for the share of it that is `kept`.
    fn stretch(&mut self, factor: f32, kept: impl Fn(usize, f32) -> f32) {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let kept = kept(pair, *frequency).clamp(0.0, 1.0);
            *frequency = *frequency / factor * (1.0 - kept) + *frequency * kept;
        }
    }

    fn apply_yarn(&mut self, theta: f32, original: f32, factor: f32, scaling: &Scaling) {
        let pairs = self.frequencies.len() as f32;
        let pair_with = |turns: f32| pairs * (original / (turns * TAU)).ln() / theta.ln();
        let mut low = pair_with(scaling.beta_fast.unwrap_or(32.0));
        let mut high = pair_with(scaling.beta_slow.unwrap_or(1.0));
        if scaling.truncate != Some(false) {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0), high.min(2.0 * pairs - 1.0));
        let width = if high == low { 0.001 } else { high - low };
        self.stretch(factor, |pair, _| 1.0 - (pair as f32 - low) / width);
        let gain = |weight: f32| 0.1 * weight * factor.max(1.0).ln() + 1.0;
        self.magnitude = match (scaling.attention_factor, scaling.mscale, scaling.mscale_all_dim) {
            (Some(given), ..) => given,
            (_, Some(some), Some(all)) => gain(some) / gain(all),
            _ => gain(1.0),
        };
    }
}
