//! Works out the frequencies of rotary position embeddings (RoPE) from a model's settings.
//!
//! A model reaches a longer context than it was trained on by slowing some of its frequencies. Each
//! `rope_type` is one rule for that.

use std::f32::consts::TAU;

use despina_tensor::{Error, Quoted, Result};

use crate::{
    limits::MAX_SIZE,
    spec::{LongContextRope, Rope},
};

/// A frequency below this turns by nothing within any context. GGUF marks a pair that is not rotated
/// with a huge divisor, whose quotient would make the kernels compute with subnormal numbers.
const NEGLIGIBLE_FREQUENCY: f32 = 1e-25;

/// What a model's files say about its RoPE.
#[derive(Clone)]
pub struct RopeConfig {
    pub theta: f32,
    pub head_dim: usize,
    /// How many of each head's dimensions are rotated.
    pub rotary_dim: usize,
    pub max_position_embeddings: usize,
    pub scaling: RopeScaling,
    /// GGUF's `rope.scaling.attn_factor`, which multiplies the attention factor of any type.
    pub gguf_attention_factor: f32,
    /// GGUF's tensor `rope_freqs`, in which the converter stores the result of Llama 3's scaling.
    pub gguf_frequency_divisors: Option<Vec<f32>>,
}

/// The parameters of the scaling rules, as `rope_parameters` names them in config.json.
#[derive(Clone, Default)]
pub struct RopeScaling {
    pub rope_type: Option<String>,
    pub factor: Option<f32>,
    /// The value of `original_max_position_embeddings`.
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

impl RopeConfig {
    /// Returns the most tokens that the model was made for, which YaRN may extend.
    pub fn max_context(&self) -> usize {
        let mut context = self.max_position_embeddings;
        if self.scaling.rope_type.as_deref() == Some("yarn") {
            context = context.max((self.original_context() * self.factor()) as usize);
        }
        context.min(MAX_SIZE)
    }

    /// Builds the RoPE of a family that rotates the whole of each head.
    pub fn full(&self) -> Result<Rope> {
        if self.scaling.rope_type.as_deref() == Some("proportional") {
            return self.proportional();
        }
        if self.rotary_dim != self.head_dim {
            return Err(Error::unsupported(
                "rotating only a part of each head ('partial_rotary_factor', or GGUF's \
                 'rope.dimension_count') is not supported",
            ));
        }
        self.partial()
    }

    /// Builds the RoPE of a family that may rotate only the first dimensions of each head.
    pub fn partial(&self) -> Result<Rope> {
        let mut rope = self.unscaled()?;
        match self.scaling.rope_type.as_deref() {
            // Dynamic scaling begins only beyond the context, where it would depend on the batch.
            None | Some("default" | "none" | "dynamic") => {}
            Some("linear") => self.slow_down(&mut rope, |_, _| 0.0),
            Some("llama3") => self.apply_llama3(&mut rope),
            Some("yarn") => self.apply_yarn(&mut rope),
            Some(other) => {
                return Err(Error::unsupported(format!(
                    "RoPE scaling {} is not supported",
                    Quoted(other)
                ))
                .with_advice("linear, dynamic, llama3 and yarn are"));
            }
        }
        rope.attention_factor *= self.gguf_attention_factor;
        if let Some(divisors) = &self.gguf_frequency_divisors {
            rope.frequencies = divide(&rope.frequencies, divisors);
        }
        check_finite(&rope.frequencies, rope.attention_factor)?;
        Ok(rope)
    }

    /// Returns the factor by which DeepSeek's attention raises its scores under a scaled RoPE.
    pub fn score_gain(&self) -> f32 {
        match (self.scaling.rope_type.as_deref(), self.scaling.mscale_all_dim) {
            (None | Some("default" | "none"), _) | (_, None) => 1.0,
            (_, Some(mscale_all_dim)) => self.yarn_gain(mscale_all_dim).powi(2),
        }
    }

    /// Builds LongRoPE, which divides each frequency by a factor of its own. It has one list of
    /// factors for sequences up to `original_context`, and one for longer sequences.
    pub fn longrope(
        &self,
        short_factor: &[f32],
        long_factor: &[f32],
        original_context: usize,
        attention_factor: f32,
    ) -> Result<Rope> {
        let unscaled = self.unscaled()?.frequencies;
        let scaled = |name: &str, factors: &[f32]| {
            if factors.len() != unscaled.len() {
                return Err(Error::invalid(format!(
                    "'{name}' has {} entries, but needs one for each of the {} rotated pairs",
                    factors.len(),
                    unscaled.len()
                )));
            }
            let frequencies = divide(&unscaled, factors);
            check_finite(&frequencies, attention_factor)?;
            Ok(frequencies)
        };
        let frequencies = scaled("short_factor", short_factor)?;
        let long =
            LongContextRope { original_context, frequencies: scaled("long_factor", long_factor)? };
        Ok(Rope { frequencies, attention_factor, long_context: Some(long) })
    }

    /// Builds Gemma 4's RoPE. It has the frequencies of a whole head, but only the first pairs turn.
    fn proportional(&self) -> Result<Rope> {
        if self.rotary_dim > self.head_dim {
            return Err(Error::invalid("'partial_rotary_factor' must be at most 1"));
        }
        let mut rope = Self { rotary_dim: self.head_dim, ..self.clone() }.unscaled()?;
        rope.frequencies[self.rotary_dim / 2..].fill(0.0);
        let factor = self.scaling.factor.unwrap_or(1.0);
        rope.frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
        check_finite(&rope.frequencies, rope.attention_factor)?;
        Ok(rope)
    }

    fn unscaled(&self) -> Result<Rope> {
        let &Self { theta, head_dim, rotary_dim, .. } = self;
        if !(2..=head_dim).contains(&rotary_dim) || !rotary_dim.is_multiple_of(2) {
            return Err(Error::invalid(format!(
                "'partial_rotary_factor', or GGUF's 'rope.dimension_count', rotates {rotary_dim} \
                 dimensions of each head, but that must be an even number from 2 to {head_dim}"
            )));
        }
        let frequency = |pair: usize| 1.0 / theta.powf((2 * pair) as f32 / rotary_dim as f32);
        let frequencies = (0..rotary_dim / 2).map(frequency).collect();
        Ok(Rope { frequencies, attention_factor: 1.0, long_context: None })
    }

    fn original_context(&self) -> f32 {
        self.scaling.original_context.unwrap_or(self.max_position_embeddings) as f32
    }

    fn factor(&self) -> f32 {
        self.scaling.factor.unwrap_or(self.max_position_embeddings as f32 / self.original_context())
    }

    /// Blends each frequency with that frequency divided by the scaling factor. `kept_share` takes
    /// a pair's number and its frequency, and returns the share of the blend that is not divided.
    fn slow_down(&self, rope: &mut Rope, kept_share: impl Fn(usize, f32) -> f32) {
        let factor = self.factor();
        for (pair, frequency) in rope.frequencies.iter_mut().enumerate() {
            let kept = kept_share(pair, *frequency).clamp(0.0, 1.0);
            *frequency = *frequency / factor * (1.0 - kept) + *frequency * kept;
        }
    }

    /// Slows the frequencies that make few turns within the original context.
    fn apply_llama3(&self, rope: &mut Rope) {
        let low = self.scaling.low_freq_factor.unwrap_or(1.0);
        let high = self.scaling.high_freq_factor.unwrap_or(4.0);
        self.slow_down(rope, |_, frequency| {
            let turns = self.original_context() * frequency / TAU;
            (turns - low) / (high - low)
        });
    }

    /// Slows the later pairs along a linear ramp, and raises the attention factor to make up for
    /// the flatter scores.
    fn apply_yarn(&self, rope: &mut Rope) {
        let scaling = &self.scaling;
        let pairs = rope.frequencies.len() as f32;
        let pair_with_turns =
            |turns: f32| pairs * (self.original_context() / (turns * TAU)).ln() / self.theta.ln();
        let mut low = pair_with_turns(scaling.beta_fast.unwrap_or(32.0));
        let mut high = pair_with_turns(scaling.beta_slow.unwrap_or(1.0));
        if scaling.truncate != Some(false) {
            low = low.floor();
            high = high.ceil();
        }
        let low = low.max(0.0);
        let high = high.min(2.0 * pairs - 1.0);
        let ramp_width = if high == low { 0.001 } else { high - low };
        self.slow_down(rope, |pair, _| 1.0 - (pair as f32 - low) / ramp_width);

        let gain = |mscale: f32| self.yarn_gain(mscale);
        rope.attention_factor =
            match (scaling.attention_factor, scaling.mscale, scaling.mscale_all_dim) {
                (Some(stated), ..) => stated,
                (_, Some(mscale), Some(mscale_all_dim)) => gain(mscale) / gain(mscale_all_dim),
                _ => gain(1.0),
            };
    }

    fn yarn_gain(&self, mscale: f32) -> f32 {
        0.1 * mscale * self.factor().max(1.0).ln() + 1.0
    }
}

fn divide(frequencies: &[f32], divisors: &[f32]) -> Vec<f32> {
    let quotients =
        frequencies.iter().zip(divisors).map(|(frequency, divisor)| frequency / divisor);
    quotients.map(|value| if value.abs() < NEGLIGIBLE_FREQUENCY { 0.0 } else { value }).collect()
}

fn check_finite(frequencies: &[f32], attention_factor: f32) -> Result<()> {
    if attention_factor.is_finite() && frequencies.iter().all(|frequency| frequency.is_finite()) {
        Ok(())
    } else {
        Err(Error::invalid("the RoPE base or scaling gives angles that are not finite"))
    }
}
