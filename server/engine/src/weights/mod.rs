//! A model's weights, repacked once into the order in which the kernels read them.

mod blocks;
mod format;
mod layout;
mod linear;
mod pack;

use std::io;

use despina_tensor::{Error, Result};
use memmap2::MmapMut;

use self::layout::{Layout, Name};
#[cfg(test)]
pub use self::pack::{pack, unpack};
pub use self::{
    blocks::read_floats,
    format::{BLOCK, Format, Integers, STRIP, SUPER_BLOCK},
    linear::Linear,
};
use crate::{Checkpoint, threads::Threads};

const EMBEDDINGS: Name = ["embed_tokens", "token_embd"];
const FINAL_NORM: Name = ["norm", "output_norm"];
const HEAD: Name = ["lm_head", "output"];
const ATTENTION_NORM: Name = ["input_layernorm", "attn_norm"];
const QUERY: Name = ["self_attn.q_proj", "attn_q"];
const KEY: Name = ["self_attn.k_proj", "attn_k"];
const VALUE: Name = ["self_attn.v_proj", "attn_v"];
const QUERY_NORM: Name = ["self_attn.q_norm", "attn_q_norm"];
const KEY_NORM: Name = ["self_attn.k_norm", "attn_k_norm"];
const OUTPUT: Name = ["self_attn.o_proj", "attn_output"];
const FEED_NORM: Name = ["post_attention_layernorm", "ffn_norm"];
const GATE: Name = ["mlp.gate_proj", "ffn_gate"];
const UP: Name = ["mlp.up_proj", "ffn_up"];
const DOWN: Name = ["mlp.down_proj", "ffn_down"];

pub struct Weights {
    /// Every strip of every matrix.
    pub arena: MmapMut,
    /// A token's embedding is a column, so tied weights are held once.
    pub embeddings: Linear,
    pub layers: Vec<Layer>,
    pub norm: Vec<f32>,
    pub head: Linear,
    /// The format that most weights have.
    pub format: Format,
}

pub struct Layer {
    pub attention_norm: Vec<f32>,
    /// The queries, keys and values, each padded to whole strips.
    pub qkv: Linear,
    /// For the query and the key.
    pub head_norms: Option<[Vec<f32>; 2]>,
    pub output: Linear,
    pub feed_norm: Vec<f32>,
    /// A strip of the gate and one of the up projection by turns.
    pub gate_up: Linear,
    pub down: Linear,
}

impl Weights {
    /// With `quantize`, float matrices become Q8_0.
    pub fn load(checkpoint: &Checkpoint, quantize: bool, threads: &mut Threads) -> Result<Self> {
        let (shape, mut layout) = (&checkpoint.shape, Layout::new(checkpoint, quantize));
        let mut layers = Vec::new();
        for number in 0..shape.windows.len() {
            layout.layer = Some(number);
            layers.push(Layer::plan(&mut layout, checkpoint)?);
        }
        layout.layer = None;
        let [embeddings, head] = [EMBEDDINGS, HEAD].map(|name| layout.find(name));
        // As in transformers, either of two tied tables stands for the other, unless they differ.
        let (first, is_shared) = match (embeddings, head) {
            (Some(embeddings), Some(head)) => {
                (EMBEDDINGS, shape.is_tied && embeddings.equals(head)?)
            }
            (None, Some(_)) if shape.is_tied => (HEAD, true),
            _ => (EMBEDDINGS, shape.is_tied),
        };
        let mut table = |name| {
            let matrix = layout.matrix(name, shape.vocabulary, shape.hidden)?;
            Ok::<_, Error>(layout.join(vec![matrix]))
        };
        let embeddings = table(first)?;
        let head = if is_shared { embeddings.clone() } else { table(HEAD)? };
        let norm = layout.vector(FINAL_NORM, shape.hidden)?;
        let (arena, format) = layout.fill(threads)?;
        Ok(Self { arena, embeddings, layers, norm, head, format })
    }
}

impl Layer {
    fn plan(layout: &mut Layout<'_>, checkpoint: &Checkpoint) -> Result<Self> {
        let shape = &checkpoint.shape;
        let (hidden, wide, size) = (shape.hidden, shape.intermediate, shape.head_size);
        let (queries, keys) = (shape.heads * size, shape.kv_heads * size);
        let mut qkv = vec![
            layout.matrix(QUERY, queries, hidden)?,
            layout.matrix(KEY, keys, hidden)?,
            layout.matrix(VALUE, keys, hidden)?,
        ];
        if checkpoint.metadata.is_some() && shape.architecture.gguf_interleaves {
            qkv[..2].iter_mut().for_each(|matrix| matrix.interleaved_head = Some(size));
        }
        let output = layout.matrix(OUTPUT, hidden, queries)?;
        let gate_up = vec![layout.matrix(GATE, wide, hidden)?, layout.matrix(UP, wide, hidden)?];
        let down = layout.matrix(DOWN, hidden, wide)?;
        Ok(Self {
            attention_norm: layout.vector(ATTENTION_NORM, hidden)?,
            qkv: layout.join(qkv),
            head_norms: match shape.architecture.normalizes_heads {
                true => Some([layout.vector(QUERY_NORM, size)?, layout.vector(KEY_NORM, size)?]),
                false => None,
            },
            output: layout.join(vec![output]),
            feed_norm: layout.vector(FEED_NORM, hidden)?,
            gate_up: layout.alternate(gate_up),
            down: layout.join(vec![down]),
        })
    }
}

/// Zeroed memory that the system hands over as it is touched, in huge pages where it can.
pub fn reserve(byte_size: usize) -> io::Result<MmapMut> {
    let memory = MmapMut::map_anon(byte_size)?;
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}
