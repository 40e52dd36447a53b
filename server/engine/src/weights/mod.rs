//! A model's weights, repacked once into the order in which the kernels read them.

mod arena;
mod blocks;
mod format;
mod layout;
mod linear;
mod pack;
mod quantize;

use std::io;

use despina_tensor::{Error, Quoted, Result};
use memmap2::MmapMut;

#[cfg(test)]
pub use self::pack::{pack, unpack};
pub use self::{
    arena::{Arena, Spacing, Strip},
    blocks::read_floats,
    format::{BLOCK, FLOAT_PLANES, Format, Integers, Quantize, STRIP, SUPER_BLOCK},
    layout::Layout,
    linear::Linear,
};
use crate::{Checkpoint, threads::Threads};

/// In a Hugging Face folder, and in GGUF.
type Name = [&'static str; 2];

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
    pub arena: Arena,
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
    pub fn load(
        checkpoint: &Checkpoint,
        quantize: Option<Quantize>,
        threads: &mut Threads,
    ) -> Result<Self> {
        refuse_headless(checkpoint)?;
        let shape = &checkpoint.shape;
        let mut layout = Layout::new(&checkpoint.tensors, quantize);
        let layers =
            (0..shape.windows.len()).map(|number| Layer::plan(&mut layout, checkpoint, number));
        let layers = layers.collect::<Result<_>>()?;
        let spell = |name| spell(checkpoint, name, None);
        let [embeddings, head] = [EMBEDDINGS, HEAD]
            .map(|name| checkpoint.tensors.0.get(&format!("{}.weight", spell(name))));
        // As in transformers, either of two tied tables stands for the other, unless they differ.
        let (first, is_shared) = match (embeddings, head) {
            (Some(embeddings), Some(head)) => {
                (EMBEDDINGS, shape.is_tied && embeddings.equals(head)?)
            }
            (None, Some(_)) if shape.is_tied => (HEAD, true),
            _ => (EMBEDDINGS, shape.is_tied),
        };
        // The logits lose far more by 4 bits than any one layer does.
        layout.quantize = quantize.map(|_| Quantize::Q8_0);
        let mut table = |name| {
            let matrix = layout.matrix(&spell(name), shape.vocabulary, shape.hidden)?;
            Ok::<_, Error>(layout.join(vec![matrix]))
        };
        let embeddings = table(first)?;
        let head = if is_shared { embeddings.clone() } else { table(HEAD)? };
        let norm = layout.vector(&spell(FINAL_NORM), shape.hidden)?;
        refuse_unused(checkpoint)?;
        let (arena, format) = layout.fill(threads, 0)?;
        Ok(Self { arena, embeddings, layers, norm, head, format })
    }
}

impl Layer {
    fn plan(layout: &mut Layout<'_>, checkpoint: &Checkpoint, number: usize) -> Result<Self> {
        let (shape, spell) = (&checkpoint.shape, |name| spell(checkpoint, name, Some(number)));
        let (hidden, wide, size) = (shape.hidden, shape.intermediate, shape.head_size);
        let (queries, keys) = (shape.heads * size, shape.kv_heads * size);
        let mut qkv = vec![
            layout.matrix(&spell(QUERY), queries, hidden)?,
            layout.matrix(&spell(KEY), keys, hidden)?,
            layout.matrix(&spell(VALUE), keys, hidden)?,
        ];
        if checkpoint.metadata.is_some() && shape.architecture.gguf_interleaves {
            qkv[..2].iter_mut().for_each(|matrix| matrix.interleaved_head = Some(size));
        }
        let output = layout.matrix(&spell(OUTPUT), hidden, queries)?;
        let gate_up = vec![
            layout.matrix(&spell(GATE), wide, hidden)?,
            layout.matrix(&spell(UP), wide, hidden)?,
        ];
        let down = layout.matrix(&spell(DOWN), hidden, wide)?;
        Ok(Self {
            attention_norm: layout.vector(&spell(ATTENTION_NORM), hidden)?,
            qkv: layout.join(qkv),
            head_norms: match shape.architecture.normalizes_heads {
                true => Some([
                    layout.vector(&spell(QUERY_NORM), size)?,
                    layout.vector(&spell(KEY_NORM), size)?,
                ]),
                false => None,
            },
            output: layout.join(vec![output]),
            feed_norm: layout.vector(&spell(FEED_NORM), hidden)?,
            gate_up: layout.alternate(gate_up),
            down: layout.join(vec![down]),
        })
    }
}

fn spell(checkpoint: &Checkpoint, [folder, gguf]: Name, layer: Option<usize>) -> String {
    match (checkpoint.metadata.is_some(), layer) {
        (true, Some(layer)) => format!("blk.{layer}.{gguf}"),
        (true, None) => gguf.to_owned(),
        (false, Some(layer)) => format!("model.layers.{layer}.{folder}"),
        (false, None) if folder == HEAD[0] => folder.to_owned(),
        (false, None) => format!("model.{folder}"),
    }
}

/// An embedding model may name the class of a generator, and hold only the layers under its head.
fn refuse_headless(checkpoint: &Checkpoint) -> Result<()> {
    if checkpoint.tensors.0.contains_key("embed_tokens.weight") {
        return Err(Error::unsupported(
            "the weights are those of an embedding model or another one without a head, since \
             their names lack 'model.'; to generate text, use the model that it was made from",
        ));
    }
    Ok(())
}

/// A weight that we would leave out, or a bias that `transformers` would, means a model that we
/// would get wrong.
fn refuse_unused(Checkpoint { shape, tensors, .. }: &Checkpoint) -> Result<()> {
    let is_spare = |name: &str| {
        ["lm_head.weight", "output.weight"].contains(&name) || name.ends_with(".inv_freq")
    };
    let is_stray_bias = |name: &&str| match (name.strip_suffix(".bias"), &shape.biased) {
        (Some(stem), Some(biased)) => !biased.iter().any(|projection| stem.ends_with(projection)),
        _ => false,
    };
    let stray_biases = tensors.0.keys().map(String::as_str).filter(is_stray_bias);
    match tensors.unused().filter(|name| !is_spare(name)).chain(stray_biases).next() {
        Some(name) => Err(Error::invalid(format!(
            "the weights hold {}, which has no place in a {} model of {} layers with this config",
            Quoted(name),
            shape.architecture.name,
            shape.windows.len()
        ))),
        None => Ok(()),
    }
}

/// Zeroed memory that the system hands over as it is touched, in huge pages where it can.
pub fn reserve(byte_size: usize) -> io::Result<MmapMut> {
    let memory = MmapMut::map_anon(byte_size)?;
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}
