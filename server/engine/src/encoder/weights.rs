//! An encoder's weights, under the names that `transformers` gives them.

use despina_tensor::{Error, Result};

use super::{EncoderCheckpoint, shape::Family};
use crate::{
    files::Tensors,
    threads::Threads,
    weights::{Arena, Format, Layout, Linear, read_floats},
};

/// MPNet's code has these fixed, whatever its config says.
const BUCKETS: usize = 32;
const FAR: f32 = 128.0;

pub struct Weights {
    pub arena: Arena,
    pub format: Format,
    pub words: Table,
    pub positions: Table,
    pub types: Option<Table>,
    pub norm: Norm,
    pub layers: Vec<Layer>,
    /// For each head, a bias for each distance from the query to the key, from `1 - context` on.
    pub distances: Option<Vec<Vec<f32>>>,
}

pub struct Layer {
    pub qkv: Linear,
    pub output: Linear,
    pub attention_norm: Norm,
    pub up: Linear,
    pub down: Linear,
    pub feed_norm: Norm,
}

/// The scales and the shifts.
pub type Norm = [Vec<f32>; 2];

/// Rows that are looked up, as the file stores them.
pub struct Table {
    bytes: Vec<u8>,
    row_bytes: usize,
    format: Format,
}

impl Table {
    pub fn read(tensors: &Tensors, name: &str, dims: [usize; 2]) -> Result<Self> {
        let stored = tensors.get(name, &dims)?;
        let mut bytes = vec![0; dims[0] * stored.row_bytes()];
        stored.read(0, &mut bytes)?;
        Ok(Self { bytes, row_bytes: stored.row_bytes(), format: stored.format })
    }

    pub fn byte_size(&self) -> usize {
        self.bytes.len()
    }

    pub fn copy(&self, row: usize, to: &mut [f32]) {
        read_floats(self.format, &self.bytes[row * self.row_bytes..][..self.row_bytes], to);
    }
}

impl Weights {
    pub fn load(
        checkpoint: &EncoderCheckpoint,
        quantize: bool,
        threads: &mut Threads,
    ) -> Result<Self> {
        let EncoderCheckpoint { shape, tensors, prefix, .. } = checkpoint;
        let (hidden, wide) = (shape.hidden, shape.intermediate);
        let norm = |stem: String| {
            // Checkpoints from TensorFlow have the second names.
            let [scale, shift] = [["weight", "gamma"], ["bias", "beta"]].map(|kinds| {
                let [usual, older] = kinds.map(|kind| format!("{stem}.LayerNorm.{kind}"));
                tensors
                    .get(if tensors.0.contains_key(&older) { &older } else { &usual }, &[hidden])?
                    .vector()
            });
            Ok::<_, Error>([scale?, shift?])
        };
        let (projections, attention_norm) = match shape.family {
            Family::Mpnet => (["attn.q", "attn.k", "attn.v", "attn.o"], ""),
            _ => (["self.query", "self.key", "self.value", "output.dense"], ".output"),
        };
        let (mut layout, mut layers) =
            (Layout::new(tensors, quantize.then_some(crate::Quantize::Q8_0)), Vec::new());
        for number in 0..shape.layers {
            let at = format!("{prefix}encoder.layer.{number}");
            let [query, key, value, output] = projections
                .map(|name| layout.matrix(&format!("{at}.attention.{name}"), hidden, hidden));
            let up = layout.matrix(&format!("{at}.intermediate.dense"), wide, hidden)?;
            let down = layout.matrix(&format!("{at}.output.dense"), hidden, wide)?;
            layers.push(Layer {
                qkv: layout.join(vec![query?, key?, value?]),
                output: layout.join(vec![output?]),
                attention_norm: norm(format!("{at}.attention{attention_norm}"))?,
                up: layout.join(vec![up]),
                down: layout.join(vec![down]),
                feed_norm: norm(format!("{at}.output"))?,
            });
        }
        let beyond = format!("{prefix}encoder.layer.{}.", shape.layers);
        if tensors.0.keys().any(|name| name.starts_with(&beyond)) {
            let count = shape.layers;
            return Err(Error::invalid(format!(
                "the weights have more layers than the config's {count}"
            )));
        }
        let table = |name: &str, rows| {
            Table::read(
                tensors,
                &format!("{prefix}embeddings.{name}_embeddings.weight"),
                [rows, hidden],
            )
        };
        let words = tensors.0.get(&format!("{prefix}embeddings.word_embeddings.weight"));
        let word_bytes = words.map_or(0, |words| words.byte_size());
        let (arena, format) = layout.fill(threads, word_bytes)?;
        let weights = Self {
            arena,
            format,
            words: table("word", shape.vocabulary)?,
            positions: table("position", shape.positions)?,
            types: (shape.types > 0).then(|| table("token_type", shape.types)).transpose()?,
            norm: norm(format!("{prefix}embeddings"))?,
            layers,
            distances: (shape.family == Family::Mpnet)
                .then(|| distances(checkpoint))
                .transpose()?,
        };
        checkpoint.refuse_unused()?;
        Ok(weights)
    }
}

fn distances(
    EncoderCheckpoint { shape, tensors, prefix, .. }: &EncoderCheckpoint,
) -> Result<Vec<Vec<f32>>> {
    let name = format!("{prefix}encoder.relative_attention_bias.weight");
    let table = Table::read(tensors, &name, [BUCKETS, shape.heads])?;
    let (mut heads, mut row) = (vec![Vec::new(); shape.heads], vec![0.0; shape.heads]);
    for distance in 1 - shape.context as isize..shape.context as isize {
        table.copy(bucket(distance), &mut row);
        heads.iter_mut().zip(&row).for_each(|(head, &bias)| head.push(bias));
    }
    Ok(heads)
}

/// Half of the buckets are for keys after the query. In each half, the first half are exact, and the
/// rest grow by a constant factor.
fn bucket(distance: isize) -> usize {
    let (exact, size) = (BUCKETS / 4, distance.unsigned_abs());
    let growing = || {
        let share = (size as f32 / exact as f32).ln() / (FAR / exact as f32).ln();
        exact + ((share * exact as f32) as usize).min(exact - 1)
    };
    usize::from(distance > 0) * BUCKETS / 2 + if size < exact { size } else { growing() }
}
