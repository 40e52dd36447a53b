//! Runs a miniature encoder on a device and on the CPU, and compares their states.

use std::fmt;

use despina_cpu::{CpuEncoder, Isa};
use despina_engine::{EncoderOutput, EncoderTokens};
use despina_models::encoder::{EncoderActivation, EncoderCheckpoint, EncoderSpec};
use despina_tensor::{Error, Result};
use fastrand::Rng;

use super::{
    compare,
    miniature::{HEAD_DIMS, head_dim_like},
    seeded::{self, VOCABULARY},
};

/// The most rows that the device takes at once. The batch has more, and so is run in parts.
pub const MAX_ROWS: usize = 160;
/// The lengths of the texts in the batch. The longest reaches into a third span of 64 keys.
const TEXT_TOKENS: [usize; 4] = [7, 137, 1, 30];
/// The texts that are also computed alone.
const TEXTS_ALONE: [usize; 2] = [1, 3];
/// How far a state may be from the CPU's.
const TOLERANCE: f32 = 0.03;
const HEADS: usize = 2;

/// A tiny encoder with seeded weights.
#[derive(Clone, Copy, PartialEq)]
pub struct MiniatureEncoder {
    pub head_dim: usize,
    /// The name that the activation has in config.json.
    pub activation: &'static str,
    pub has_relative_bias: bool,
}

/// The last states that an encoder gives for some texts, with a row for each wanted token.
pub type States = Vec<Vec<f32>>;

impl MiniatureEncoder {
    pub fn for_spec(spec: &EncoderSpec) -> Self {
        let activation = match spec.activation {
            EncoderActivation::Gelu => "gelu",
            EncoderActivation::TanhGelu => "gelu_new",
            EncoderActivation::Relu => "relu",
        };
        let has_relative_bias = spec.relative_bias().is_some();
        Self { head_dim: head_dim_like(spec.head_dim()), activation, has_relative_bias }
    }

    /// Returns miniatures that have each activation, each kind of position and the usual sizes of
    /// head between them.
    pub fn all() -> impl Iterator<Item = Self> {
        let [small, large, ..] = HEAD_DIMS;
        [(small, "gelu", false), (small, "relu", true), (large, "gelu_new", false)].into_iter().map(
            |(head_dim, activation, has_relative_bias)| Self {
                head_dim,
                activation,
                has_relative_bias,
            },
        )
    }

    pub fn build(self) -> EncoderCheckpoint {
        let config = serde_json::json!({
            "model_type": if self.has_relative_bias { "mpnet" } else { "bert" },
            "hidden_act": self.activation,
            "vocab_size": VOCABULARY,
            "hidden_size": HEADS * self.head_dim,
            "num_attention_heads": HEADS,
            "intermediate_size": 72,
            "num_hidden_layers": 2,
            "max_position_embeddings": MAX_ROWS,
        });
        let spec = EncoderSpec::from_config(&config).expect("the config is valid");
        let mut rng = Rng::with_seed(1);
        EncoderCheckpoint::generate(spec, |tensors, name, dims| {
            let (mean, deviation) = match *dims {
                [_] if name.ends_with(".bias") => (0.0, 0.2),
                [_] => (1.0, 0.2),
                [_, inputs] if name.starts_with("encoder.layer.") => {
                    (0.0, 1.2 / (inputs as f32).sqrt())
                }
                _ => (0.0, 1.0),
            };
            let values = seeded::draw(&mut rng, dims, mean, deviation);
            seeded::insert(tensors, name, dims, &values);
        })
    }
}

impl fmt::Display for MiniatureEncoder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bias = if self.has_relative_bias { " and a relative bias" } else { "" };
        write!(formatter, "an encoder with heads of {}, {}{bias}", self.head_dim, self.activation)
    }
}

/// Checks the encoder that `run` computes, which was loaded from `checkpoint`. Returns the share of
/// its tolerance that the largest difference from the CPU takes.
pub fn check(
    miniature: MiniatureEncoder,
    checkpoint: EncoderCheckpoint,
    run: impl FnMut(&[EncoderTokens<'_>], EncoderOutput) -> Result<States>,
) -> Result<f32> {
    compare_with_cpu(checkpoint, run).map_err(|error| error.context(miniature))
}

fn compare_with_cpu(
    checkpoint: EncoderCheckpoint,
    mut run: impl FnMut(&[EncoderTokens<'_>], EncoderOutput) -> Result<States>,
) -> Result<f32> {
    let tokens = TEXT_TOKENS.map(|length| seeded::tokens(length as u64, length));
    let types = TEXT_TOKENS.map(|length| Vec::from_iter((0..length).map(|at| u8::from(at > 4))));
    let texts: Vec<_> = (tokens.iter().zip(&types))
        .map(|(tokens, token_types)| EncoderTokens { tokens, token_types })
        .collect();
    let first_row = |text: usize| TEXT_TOKENS[..text].iter().sum::<usize>();

    let batch = run(&texts, EncoderOutput::EveryToken)?;
    let mut on_cpu = CpuEncoder::load(checkpoint, Isa::best(), 1, None)?;
    let expected: Vec<_> = on_cpu.run(&texts, EncoderOutput::EveryToken)?.collect();
    let mut largest_share = 0.0;
    compare_rows("a batch", &batch, &expected, |found, on_cpu| {
        largest_share = compare::close_to_cpu(found, on_cpu, TOLERANCE)?.max(largest_share);
        Ok(())
    })?;

    for text in TEXTS_ALONE {
        let alone = run(&texts[text..=text], EncoderOutput::EveryToken)?;
        let in_batch = &batch[first_row(text)..first_row(text + 1)];
        compare_rows("a text in a batch", in_batch, &alone, compare::same_bits)?;
    }
    let first_tokens = run(&texts, EncoderOutput::FirstToken)?;
    let expected: Vec<_> = (0..texts.len()).map(|text| &batch[first_row(text)]).collect();
    compare_rows("a batch's first tokens", &first_tokens, &expected, compare::same_bits)?;
    Ok(largest_share)
}

fn compare_rows(
    manner: &str,
    found: &[Vec<f32>],
    expected: &[impl AsRef<[f32]>],
    mut compare: impl FnMut(&[f32], &[f32]) -> Result<()>,
) -> Result<()> {
    if found.len() != expected.len() {
        let problem = format!("{manner} has {} rows, not {}", found.len(), expected.len());
        return Err(Error::internal(problem));
    }
    for (row, (found, expected)) in found.iter().zip(expected).enumerate() {
        compare(found, expected.as_ref())
            .map_err(|error| error.context(format_args!("row {row} of {manner}")))?;
    }
    Ok(())
}
