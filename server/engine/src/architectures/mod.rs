//! How each family of models differs from the plain decoder. To add one, write its file and list it.

mod llama;
mod mistral;
mod qwen2;
mod qwen3;

use despina_tensor::{Error, Quoted, Result};

use crate::Metadata;

const ALL: [&Architecture; 5] =
    [&llama::LLAMA, &mistral::MISTRAL, &mistral::MINISTRAL, &qwen2::QWEN2, &qwen3::QWEN3];

const ATTENTION: [&str; 4] = ["q_proj", "k_proj", "v_proj", "o_proj"];
const FEED_FORWARD: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

/// For each layer, how many tokens it sees, its own included, if not all.
pub type Windows = Vec<Option<usize>>;

pub struct Architecture {
    /// `model_type` in config.json.
    pub name: &'static str,
    /// The class that generates text, as `architectures` names it.
    pub class: &'static str,
    /// `general.architecture`.
    pub gguf_name: &'static str,
    /// Whether GGUF reorders the query and key weights so that neighbours rotate together.
    pub gguf_interleaves: bool,
    /// Whether each head's query and key are normalised.
    pub normalizes_heads: bool,
    /// What `transformers` takes for a config.json without `max_position_embeddings`.
    pub default_context: usize,
    /// The same for `head_dim`, unless the heads share the hidden size.
    pub default_head_size: Option<usize>,
    /// Reads the windows from config.json, for a count of layers.
    pub windows: fn(&Metadata, usize) -> Result<Windows>,
    /// Reads from config.json which projections have a bias.
    pub biased: fn(&Metadata) -> Result<Vec<&'static str>>,
}

/// As in `transformers`, `model_type` decides the arithmetic. The class tells whether it generates.
pub fn of_config(config: &Metadata) -> Result<&'static Architecture> {
    let model_type: String = config.get("model_type")?.unwrap_or_default();
    let classes: Vec<String> = config.get("architectures")?.unwrap_or_default();
    if crate::EncoderShape::knows(&model_type) {
        return Err(Error::unsupported(format!(
            "{} is an encoder, which generates no text; it needs backend \"encoder\"",
            Quoted(&model_type)
        )));
    }
    let by_type = ALL.into_iter().find(|known| known.name == model_type);
    let Some(class) = classes.first() else {
        return by_type.ok_or_else(|| unsupported(Quoted(&model_type).to_string()));
    };
    let by_class = ALL.into_iter().find(|known| known.class.eq_ignore_ascii_case(class));
    let found = if model_type.is_empty() { by_class } else { by_class.and(by_type) };
    found.ok_or_else(|| unsupported(format!("{} ({})", Quoted(&model_type), Quoted(class))))
}

pub fn of_gguf(metadata: &Metadata) -> Result<&'static Architecture> {
    let name: String = metadata.require("general.architecture")?;
    let found = ALL.into_iter().find(|known| known.gguf_name == name);
    found.ok_or_else(|| unsupported(Quoted(&name).to_string()))
}

/// Without `layer_types`, the layers from `first` on slide.
fn sliding_windows(config: &Metadata, layers: usize, first: usize) -> Result<Windows> {
    // A null means no window, and a missing key means the default of transformers.
    let window =
        if config.has("sliding_window") { config.get("sliding_window")? } else { Some(4096) };
    let Some(types) = config.get::<Vec<String>>("layer_types")? else {
        return Ok((0..layers).map(|layer| window.filter(|_| layer >= first)).collect());
    };
    if types.len() != layers {
        return Err(Error::invalid(format!(
            "'layer_types' has {} entries, but num_hidden_layers is {layers}",
            types.len()
        )));
    }
    let window_of = |kind: &String| match kind.as_str() {
        "full_attention" => Ok(None),
        "sliding_attention" => Ok(window),
        other => Err(Error::unsupported(format!(
            "{} in 'layer_types' is not supported; full_attention and sliding_attention are",
            Quoted(other)
        ))),
    };
    types.iter().map(window_of).collect()
}

fn projections_if(
    config: &Metadata,
    flag: &str,
    projections: &[&'static str],
) -> Result<Vec<&'static str>> {
    Ok(if config.get(flag)? == Some(true) { projections.to_vec() } else { Vec::new() })
}

fn unsupported(given: String) -> Error {
    let supported = ALL.map(|known| format!("{} ({})", known.name, known.class)).join(", ");
    Error::unsupported(format!(
        "architecture {given} is not supported; those that work are {supported}"
    ))
}
