//! Reads the keys of a GGUF file's vocabulary, with llama.cpp's default for each that is absent.

use despina_models::Metadata;
use despina_tensor::Result;
use despina_text::GgufVocabulary;

use super::keys::{token_id, tokenizer_key};

pub fn read(metadata: &Metadata) -> Result<GgufVocabulary> {
    let mut model: String = metadata.require(&tokenizer_key("model"))?;
    let pre: String = metadata.get(&tokenizer_key("pre"))?.unwrap_or("default".to_owned());
    // A file may also name Gemma 4's rules as its pre-tokenizer.
    if model == "gpt2" && pre == "gemma4" {
        model.clone_from(&pre);
    }
    let is_gemma4 = model == "gemma4";

    let adds_bos = metadata.get(&tokenizer_key("add_bos_token"))?;
    // Gemma 4 needs its BOS token, though the first files that were published say otherwise.
    let adds_bos =
        is_gemma4 || adds_bos.unwrap_or(GgufVocabulary::adds_bos_by_default(&model, &pre));
    let adds_eos = metadata.get(&tokenizer_key("add_eos_token"))?.unwrap_or(false);
    let add_space_prefix = metadata.get(&tokenizer_key("add_space_prefix"))?.unwrap_or(true);
    let name = metadata.get::<String>("general.name")?.unwrap_or_default().to_lowercase();
    Ok(GgufVocabulary {
        tokens: metadata.require(&tokenizer_key("tokens"))?,
        types: metadata.get(&tokenizer_key("token_type"))?.unwrap_or_default(),
        merges: read_merges(metadata, &model, &pre)?,
        scores: if model == "llama" {
            metadata.require(&tokenizer_key("scores"))?
        } else {
            Vec::new()
        },
        unknown: token_id(metadata, "unknown")?,
        bos: token_id(metadata, "bos")?.filter(|_| adds_bos),
        eos: token_id(metadata, "eos")?.filter(|_| adds_eos),
        add_space_prefix: add_space_prefix && !is_gemma4,
        is_nfc: metadata.get(&tokenizer_key("normalizer.nfc"))?,
        strips_after_special: name.contains("phi-3") || name.contains("phi3"),
        model,
        pre,
    })
}

fn read_merges(metadata: &Metadata, model: &str, pre: &str) -> Result<Vec<String>> {
    let key = tokenizer_key("merges");
    match (model, pre) {
        // Kimi's merges follow from the order of its tokens, so a file may leave them out.
        ("gpt2", "kimi-k2") => Ok(metadata.get(&key)?.unwrap_or_default()),
        ("gpt2" | "gemma4", _) => metadata.require(&key),
        _ => Ok(Vec::new()),
    }
}
