//! Refuses a model on the hub that cannot fit in memory, before its weights are downloaded.
//!
//! Files may hold weights that are never loaded, and it is not known by then how large those are. So
//! a model is refused here only if it is sure not to fit. The exact check comes as the weights load.

use despina_base::memory::machine_bytes;
use despina_engine::check_weights_fit;
use despina_hub::Repo;
use despina_models::{Quantization, shard_names};
use despina_placement::largest_gpu_bytes;
use despina_tensor::Result;
use serde_json::Value;

use crate::{EngineChoice, Settings};

/// The layers that predict draft tokens take at most a model's size divided by this.
const DRAFT_LAYERS_DIVISOR: usize = 16;
/// The towers for vision and audio, and a second copy of tied embeddings, take at most a model's
/// size divided by this. They also take no more than [`MAX_TOWER_BYTES`].
const TOWERS_DIVISOR: usize = 4;
const MAX_TOWER_BYTES: usize = 4 << 30;

/// Checks a GGUF model by the size of its files. Its towers are in a file of their own.
pub fn check_gguf_files(byte_size: usize, settings: &Settings) -> Result<()> {
    check_loaded_part(byte_size, byte_size / DRAFT_LAYERS_DIVISOR, settings)
}

/// Checks a model in safetensors. `config` is its config.json, and `index` is the content of its
/// model.safetensors.index.json, if it has one.
pub fn check_safetensors(
    repo: &Repo<'_>,
    config: &Value,
    index: Option<&[u8]>,
    settings: &Settings,
) -> Result<()> {
    let Some(stored_bytes) = stored_bytes(repo, config, index) else { return Ok(()) };
    let stored_bits = widest_weight_bits(config);
    let loaded_bits = settings.quantize.map_or(stored_bits, Quantization::bits);
    let byte_size = stored_bytes as usize / stored_bits * loaded_bits;

    let mut unloaded_bytes = byte_size / DRAFT_LAYERS_DIVISOR;
    if config["text_config"].is_object() || config["tie_word_embeddings"] != false {
        unloaded_bytes += MAX_TOWER_BYTES.min(byte_size / TOWERS_DIVISOR);
    }
    check_loaded_part(byte_size, unloaded_bytes, settings)
}

/// Refuses weights of `byte_size` bytes, unless they would fit in the machine's memory or in a GPU's
/// without `max_unloaded_bytes` of them.
pub fn check_loaded_part(
    byte_size: usize,
    max_unloaded_bytes: usize,
    settings: &Settings,
) -> Result<()> {
    let loaded_bytes = byte_size - max_unloaded_bytes;
    let may_use_gpu = settings.engine != EngineChoice::Cpu;
    if loaded_bytes <= machine_bytes() || (may_use_gpu && loaded_bytes <= largest_gpu_bytes()) {
        return Ok(());
    }
    check_weights_fit(byte_size)
}

/// Returns the size of all the weights' files, or `None` if the hub does not tell it.
fn stored_bytes(repo: &Repo<'_>, config: &Value, index: Option<&[u8]>) -> Option<u64> {
    let Some(index) = index else { return repo.byte_size("model.safetensors") };
    // The index states a total, but that of a converted model is often still the original's. It
    // serves only to spare the requests for a model that fits anyway, or if the hub tells no sizes.
    let stated = serde_json::from_slice::<Value>(index).ok()?["metadata"]["total_size"].as_u64();
    if stated.is_some_and(|byte_size| byte_size <= machine_bytes() as u64) {
        return stated;
    }
    let shards = shard_names(index).ok()?;
    let told = shards.iter().try_fold(0_u64, |sum, shard| sum.checked_add(repo.byte_size(shard)?));
    told.or(stated.filter(|_| config["quantization_config"].is_null()))
}

/// Returns the most bits that a stored weight may have, going by the type that the config states.
fn widest_weight_bits(config: &Value) -> usize {
    let stated = ["/dtype", "/torch_dtype", "/text_config/dtype"]
        .into_iter()
        .find_map(|key| config.pointer(key)?.as_str());
    if matches!(stated, Some("bfloat16" | "float16")) { 16 } else { 32 }
}
