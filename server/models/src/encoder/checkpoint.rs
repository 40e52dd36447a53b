//! An encoder's folder, and where each of the encoder's weights is in it.

use std::path::Path;

use despina_tensor::{Error, Quoted, Result};

use super::{DenseWeights, EncoderLayerWeights, EncoderSpec, EncoderWeights, LayerNormWeights};
use crate::{
    Quantization,
    files::{StoredQuantization, Tensors, safetensors},
    spec::Projection,
};

/// An encoder whose headers have been read and checked.
pub struct EncoderCheckpoint {
    pub spec: EncoderSpec,
    pub tensors: Tensors,
    /// What the names of the encoder's own weights begin with, such as `bert.` under a classifier.
    prefix: String,
    /// Whether the weights of a task's head may be left unused.
    ignores_head: bool,
}

impl EncoderCheckpoint {
    pub fn open(folder: &Path, spec: EncoderSpec) -> Result<Self> {
        const WORD_EMBEDDINGS: &str = "embeddings.word_embeddings.weight";
        let tensors = safetensors::open(folder, StoredQuantization::None)?;
        let prefix = tensors.names().find_map(|name| name.strip_suffix(WORD_EMBEDDINGS));
        let prefix = prefix.unwrap_or_default().to_owned();
        Ok(Self { spec, tensors, prefix, ignores_head: false })
    }

    /// Makes an encoder that has no files. `add_tensor` is called with the name and the dimensions
    /// of each of its weights, and must add that tensor.
    pub fn generate(
        spec: EncoderSpec,
        mut add_tensor: impl FnMut(&mut Tensors, &str, &[usize]),
    ) -> Self {
        let EncoderSpec { hidden_size, intermediate_size, family, .. } = spec;
        let mut tensors = Tensors::default();
        let mut add_module = |name: &str, dims: &[usize], has_bias: bool| {
            add_tensor(&mut tensors, &format!("{name}.weight"), dims);
            if has_bias {
                add_tensor(&mut tensors, &format!("{name}.bias"), &dims[..1]);
            }
        };
        let tables = [
            ("word", spec.vocab_size),
            ("position", spec.max_position_embeddings),
            ("token_type", spec.type_vocab_size),
        ];
        for (kind, rows) in tables.into_iter().filter(|&(_, rows)| rows > 0) {
            add_module(&format!("embeddings.{kind}_embeddings"), &[rows, hidden_size], false);
        }
        add_module("embeddings.LayerNorm", &[hidden_size], true);
        if let Some(bias) = spec.relative_bias() {
            add_module(bias.name, &[bias.buckets, spec.num_attention_heads], false);
        }
        let names = &family.names;
        let square = [hidden_size; 2];
        let modules: [(&str, &[usize]); 8] = [
            (names.query, &square),
            (names.key, &square),
            (names.value, &square),
            (names.attention_output, &square),
            (names.attention_norm, &[hidden_size]),
            (names.intermediate, &[intermediate_size, hidden_size]),
            (names.output, &[hidden_size, intermediate_size]),
            (names.output_norm, &[hidden_size]),
        ];
        for layer in 0..spec.num_hidden_layers {
            for (name, dims) in modules {
                add_module(&format!("encoder.layer.{layer}.{name}"), dims, true);
            }
        }
        Self { spec, tensors, prefix: String::new(), ignores_head: false }
    }

    /// Lets a task's head stay unused. This is for a model whose files or settings say that its
    /// states are to be pooled.
    pub fn ignore_head(&mut self) {
        self.ignores_head = true;
    }

    /// Estimates the bytes that the weights take once they are loaded.
    pub fn estimated_bytes(&self, quantization: Option<Quantization>) -> usize {
        self.tensors.loaded_bytes(quantization)
    }

    /// Reads the two layers from the first token's state to a classifier's logits. A tanh goes
    /// between them.
    pub fn classifier(&self) -> Result<[DenseWeights; 2]> {
        // RoBERTa's head has both layers, and BERT's takes its first from the pooler.
        let (first, second) = if self.tensors.contains("classifier.out_proj.weight") {
            ("classifier.dense".to_owned(), "classifier.out_proj")
        } else {
            (format!("{}pooler.dense", self.prefix), "classifier")
        };
        let first = DenseWeights::read(&self.tensors, &first, self.spec.hidden_size)?;
        let second = DenseWeights::read(&self.tensors, second, first.outputs())?;
        Ok([first, second])
    }

    /// Finds the encoder's weights, checks their shapes, and refuses any weight that is left over.
    pub fn weights(&self) -> Result<EncoderWeights<'_>> {
        let Self { spec, tensors, prefix, .. } = self;
        let layer_count = spec.num_hidden_layers;
        let layers = (0..layer_count).map(|layer| self.layer(layer)).collect::<Result<_>>()?;
        let next_layer = format!("{prefix}encoder.layer.{layer_count}.");
        if tensors.names().any(|name| name.starts_with(&next_layer)) {
            return Err(Error::invalid(format!(
                "the weights have more layers than the config's {layer_count}"
            )));
        }
        let embeddings = |kind: &str, rows: usize| {
            let name = format!("{prefix}embeddings.{kind}_embeddings.weight");
            tensors.get(&name, &[rows, spec.hidden_size])
        };
        let weights = EncoderWeights {
            word_embeddings: embeddings("word", spec.vocab_size)?,
            position_embeddings: embeddings("position", spec.max_position_embeddings)?,
            token_type_embeddings: match spec.type_vocab_size {
                0 => None,
                rows => Some(embeddings("token_type", rows)?),
            },
            embedding_norm: self.layer_norm(&format!("{prefix}embeddings.LayerNorm"))?,
            layers,
            relative_bias: match spec.relative_bias() {
                Some(bias) => {
                    let name = format!("{prefix}{}.weight", bias.name);
                    Some(tensors.get(&name, &[bias.buckets, spec.num_attention_heads])?)
                }
                None => None,
            },
        };
        self.refuse_unused()?;
        Ok(weights)
    }

    fn layer(&self, layer: usize) -> Result<EncoderLayerWeights> {
        let EncoderSpec { hidden_size, intermediate_size, family, .. } = self.spec;
        let names = &family.names;
        let in_layer = |name: &str| format!("{}encoder.layer.{layer}.{name}", self.prefix);
        let linear = |name, inputs, outputs| {
            let mut projection = Projection::new(in_layer(name), inputs, outputs, true);
            projection.resolve(&self.tensors).map(|()| projection)
        };
        Ok(EncoderLayerWeights {
            query: linear(names.query, hidden_size, hidden_size)?,
            key: linear(names.key, hidden_size, hidden_size)?,
            value: linear(names.value, hidden_size, hidden_size)?,
            attention_output: linear(names.attention_output, hidden_size, hidden_size)?,
            attention_norm: self.layer_norm(&in_layer(names.attention_norm))?,
            intermediate: linear(names.intermediate, hidden_size, intermediate_size)?,
            output: linear(names.output, intermediate_size, hidden_size)?,
            output_norm: self.layer_norm(&in_layer(names.output_norm))?,
        })
    }

    fn layer_norm(&self, name: &str) -> Result<LayerNormWeights> {
        // Checkpoints that came from TensorFlow have the older suffixes.
        let read = |suffix: &str, older_suffix: &str| {
            let older = format!("{name}.{older_suffix}");
            let name =
                if self.tensors.contains(&older) { older } else { format!("{name}.{suffix}") };
            self.tensors.get(&name, &[self.spec.hidden_size])?.read_values()
        };
        Ok(LayerNormWeights { weight: read("weight", "gamma")?, bias: read("bias", "beta")? })
    }

    /// A weight that we would leave out means a model that we would get wrong.
    fn refuse_unused(&self) -> Result<()> {
        /// Pre-training leaves these behind, and sentence-transformers never runs them.
        const PRETRAINING_HEADS: [&str; 3] = ["pooler.", "cls.", "lm_head."];
        const TASK_HEADS: [&str; 2] = ["classifier.", "qa_outputs."];
        let may_be_unused = |name: &str| {
            let inside_encoder = name.strip_prefix(&self.prefix);
            let bare_name = inside_encoder.unwrap_or(name);
            let is_one_of = |heads: &[&str]| heads.iter().any(|head| bare_name.starts_with(head));
            let is_task_head = inside_encoder.is_none() || is_one_of(&TASK_HEADS);
            is_one_of(&PRETRAINING_HEADS) || (self.ignores_head && is_task_head)
        };
        match self.tensors.unused().find(|name| !may_be_unused(name)) {
            Some(name) => Err(Error::invalid(format!(
                "the weights hold {}, which has no place in a {} encoder; if it belongs to a head \
                 that embeddings do not need, set 'pooling'",
                Quoted(name),
                self.spec.model_type
            ))),
            None => Ok(()),
        }
    }
}
