//! Hands a BPE model's vocabulary and merges straight to the `tokenizers` crate.
//!
//! That crate's own parser of a tokenizer.json holds several copies of both at once. For Gemma's
//! 262,144 tokens, those copies take more memory than a small model's weights.

use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::{
    AddedToken, ModelWrapper,
    models::bpe::{BPE, Merges, Vocab},
};

/// The two large parts of a BPE tokenizer.
pub struct BpeTables {
    pub vocab: Vocab,
    pub merges: Merges,
}

impl BpeTables {
    /// Copies the tables of a tokenizer.json's `model`. Returns `None` unless it is plainly a BPE model.
    pub fn from_model(model: &Value) -> Option<Self> {
        if model["type"] != "BPE" {
            return None;
        }
        let vocab = Vocab::deserialize(&model["vocab"]).ok()?;
        let merges = model["merges"].as_array()?.iter().map(read_merge).collect::<Option<_>>()?;
        Some(Self { vocab, merges })
    }

    /// Builds the tokenizer that has these tables, and all the other parts of `tokenizer_json`.
    pub fn build(self, mut tokenizer_json: Value) -> tokenizers::Result<tokenizers::Tokenizer> {
        tokenizer_json["model"]["vocab"] = json!({});
        tokenizer_json["model"]["merges"] = json!([]);
        // An added token's id depends on the vocabulary, so these tokens are added last.
        let listed = std::mem::replace(&mut tokenizer_json["added_tokens"], json!([]));
        let added_tokens = Option::<Vec<AddedToken>>::deserialize(&listed)?.unwrap_or_default();

        let mut tokenizer: tokenizers::Tokenizer = tokenizer_json.to_string().parse()?;
        let ModelWrapper::BPE(options) = tokenizer.get_model() else {
            return Err("its model is not BPE".into());
        };
        let mut model = BPE::builder().vocab_and_merges(self.vocab, self.merges);
        if let Some(prefix) = &options.continuing_subword_prefix {
            model = model.continuing_subword_prefix(prefix.clone());
        }
        let mut model = model.build()?;
        model.dropout = options.dropout;
        model.unk_token.clone_from(&options.unk_token);
        model.end_of_word_suffix.clone_from(&options.end_of_word_suffix);
        model.fuse_unk = options.fuse_unk;
        model.byte_fallback = options.byte_fallback;
        model.ignore_merges = options.ignore_merges;

        tokenizer.with_model(model);
        tokenizer.add_tokens(added_tokens)?;
        Ok(tokenizer)
    }
}

/// Reads a merge, which is a pair of tokens or, in older files, the two with a space between them.
fn read_merge(merge: &Value) -> Option<(String, String)> {
    let Some(line) = merge.as_str() else { return Deserialize::deserialize(merge).ok() };
    let (left, right) = line.split_once(' ')?;
    let is_plain = !line.starts_with("#version") && !right.contains(' ');
    is_plain.then(|| (left.to_owned(), right.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tokenizer_is_the_one_that_the_crates_own_parser_builds() {
        let added = |id: u32, content: &str, special: bool| {
            json!({
                "id": id, "content": content, "special": special, "normalized": !special,
                "single_word": false, "lstrip": special, "rstrip": false,
            })
        };
        for merges in [json!([["a", "##b"]]), json!(["a ##b"])] {
            let tokenizer_json = json!({
                "added_tokens": [added(3, "<unk>", true), added(4, "New", false)],
                "normalizer": {"type": "Lowercase"},
                "model": {
                    "type": "BPE",
                    "vocab": {"a": 0, "##b": 1, "ab": 2, "<unk>": 3},
                    "merges": merges,
                    "dropout": 0.5,
                    "unk_token": "<unk>",
                    "continuing_subword_prefix": "##",
                    "end_of_word_suffix": "</w>",
                    "fuse_unk": true,
                    "byte_fallback": true,
                    "ignore_merges": true,
                },
            });
            let parsed: tokenizers::Tokenizer = tokenizer_json.to_string().parse().unwrap();
            let tables = BpeTables::from_model(&tokenizer_json["model"]).unwrap();
            let built = tables.build(tokenizer_json).unwrap();
            assert_eq!(built.to_string(false).unwrap(), parsed.to_string(false).unwrap());
        }
    }
}
