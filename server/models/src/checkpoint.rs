//! A decoder's files: opening them, and matching the weights in them with the model's spec.

use std::path::Path;

use despina_base::text_file;
use despina_tensor::{Error, Quoted, Result};

use crate::{
    Metadata, ModelSpec, Quantization,
    families::{self, TextModel},
    files::{GgufHeader, StoredQuantization, Tensors, safetensors},
    spec::{Projection, Resolve},
};

/// A model whose headers have been read and checked. No matrix has been read yet.
pub struct Checkpoint {
    pub spec: ModelSpec,
    /// The metadata of a GGUF file, or `None` for a Hugging Face folder.
    pub metadata: Option<Metadata>,
    pub tensors: Tensors,
}

/// A model that is ready for an engine. Its spec leaves no choice open, and its files hold exactly
/// the weights that the spec names.
pub struct ResolvedModel {
    pub spec: ModelSpec,
    pub tensors: Tensors,
}

impl Checkpoint {
    /// Opens a Hugging Face folder or a GGUF file.
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() { Self::open_folder(path) } else { Self::open_gguf(path) }
    }

    /// Estimates the bytes that the weights take once they are loaded.
    pub fn estimated_bytes(&self, quantization: Option<Quantization>) -> usize {
        self.tensors.loaded_bytes(quantization)
    }

    /// Checks the weights against the spec, and settles what depends on the files: which biases
    /// exist, and whether the embeddings are tied.
    pub fn resolve(self) -> Result<ResolvedModel> {
        let Self { mut spec, tensors, .. } = self;
        refuse_headless(&spec, &tensors)?;
        spec.layers.resolve(&tensors)?;
        spec.per_layer_embeddings.resolve(&tensors)?;
        let stored_head = spec.lm_head.weight.clone();
        tie_embeddings(&mut spec, &tensors)?;
        spec.embed_tokens.resolve(&tensors)?;
        spec.lm_head.resolve(&tensors)?;
        spec.final_norm.resolve(&tensors)?;

        // A weight that we would leave out, or a bias that `transformers` would, means a model that
        // we would get wrong. A tied head and PyTorch's saved RoPE frequencies only repeat others.
        // A model with no shared expert is saved with an empty one.
        let is_empty =
            |name: &str| tensors.find(name).is_some_and(|tensor| tensor.dims.contains(&0));
        let is_redundant =
            |name: &str| name == stored_head || name.ends_with(".inv_freq") || is_empty(name);
        if let Some(name) = tensors.unused().find(|name| !is_redundant(name)) {
            return Err(Error::invalid(format!(
                "the weights hold {}, which has no place in a {} model of {} layers with this config",
                Quoted(name),
                spec.model_type,
                spec.layers.len()
            )));
        }
        Ok(ResolvedModel { spec, tensors })
    }

    fn open_folder(folder: &Path) -> Result<Self> {
        let file = folder.join("config.json");
        let in_file = |error: Error| error.context(file.display());
        let config = text_file::read(&file)?;
        // A setting that we lack is more useful to hear of than any fault in the weights.
        ModelSpec::from_config(&config).map_err(in_file)?;
        let quantization = StoredQuantization::of_model(&config).map_err(in_file)?;
        let tensors = safetensors::open(folder, quantization)?;
        let model = families::describe_folder(&config, Some(&tensors)).map_err(in_file)?;
        Ok(Self::new(model, None, tensors))
    }

    fn open_gguf(path: &Path) -> Result<Self> {
        let in_file = |error: Error| error.context(path.display());
        let header = GgufHeader::read(path)?;
        // The family is looked up first, since an architecture that we lack is more useful to hear
        // of than a weight format that we lack.
        let family = families::find_for_gguf(&header.metadata).map_err(in_file)?;
        let tensors = header.tensors()?;
        let model = family.describe_gguf(&header.metadata, &tensors).map_err(in_file)?;
        Ok(Self::new(model, Some(header.metadata), tensors))
    }

    fn new(model: TextModel, metadata: Option<Metadata>, mut tensors: Tensors) -> Self {
        let TextModel { spec, discarded_prefixes } = model;
        tensors.discard(|name| discarded_prefixes.iter().any(|prefix| name.starts_with(prefix)));
        Self { spec, metadata, tensors }
    }
}

/// An embedding model may name the class of a generator, and hold only the layers under its head.
fn refuse_headless(spec: &ModelSpec, tensors: &Tensors) -> Result<()> {
    let bare_name = spec.embed_tokens.weight.strip_prefix("model.");
    if bare_name.is_some_and(|name| tensors.contains(name)) {
        return Err(Error::unsupported(
            "the weights are those of an embedding model or another one without a head, since \
             their names lack 'model.'; to generate text, use the model that it was made from",
        ));
    }
    Ok(())
}

/// Makes the embeddings and the head name one matrix if they are tied. As in `transformers`, either
/// of two tied tables stands in for the other, unless both are stored and they differ.
fn tie_embeddings(spec: &mut ModelSpec, tensors: &Tensors) -> Result<()> {
    if !spec.tie_word_embeddings {
        return Ok(());
    }
    let stored = |table: &Projection| tensors.find(&table.weight);
    match (stored(&spec.embed_tokens), stored(&spec.lm_head)) {
        (Some(embeddings), Some(head)) if !embeddings.equals(head)? => {}
        (None, Some(_)) => spec.embed_tokens = spec.lm_head.clone(),
        _ => spec.lm_head = spec.embed_tokens.clone(),
    }
    Ok(())
}
