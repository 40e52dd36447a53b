//! Edits the added tokens of a tokenizer.json, as the files beside it require.
//!
//! Those files write a token either as a string, or as an object with its `content` and its flags.

use std::collections::HashMap;

use despina_tensor::{Error, Quoted, Result};
use serde_json::{Map, Value, json};

const FLAGS: [&str; 5] = ["single_word", "lstrip", "rstrip", "normalized", "special"];

/// The list `added_tokens` of a tokenizer.json, while it is being edited.
pub struct AddedTokens<'a> {
    entries: Vec<Value>,
    /// The file's `model.vocab`: an object from tokens to ids, or a list of tokens with their scores.
    vocabulary: &'a Value,
}

impl<'a> AddedTokens<'a> {
    pub fn new(tokenizer_json: &'a Value) -> Self {
        let entries = tokenizer_json["added_tokens"].as_array().cloned().unwrap_or_default();
        Self { entries, vocabulary: &tokenizer_json["model"]["vocab"] }
    }

    /// Returns the id of a token that has been added or is in the vocabulary.
    pub fn id(&self, text: &str) -> Option<u64> {
        if let Some(index) = self.position(text) {
            return self.entries[index]["id"].as_u64();
        }
        match self.vocabulary {
            Value::Array(scored) => {
                scored.iter().position(|entry| entry[0] == text).map(|id| id as u64)
            }
            ids => ids[text].as_u64(),
        }
    }

    /// Applies `added_tokens_decoder` of tokenizer_config.json. Its flags win over those of
    /// tokenizer.json, but a token that tokenizer.json has added keeps its id.
    pub fn apply_decoder(&mut self, tokens_by_id: Map<String, Value>) -> Result<()> {
        let mut listed = Vec::new();
        for (id, token) in tokens_by_id {
            let id: u64 = id.parse().map_err(|_| {
                Error::invalid(format!("{} in 'added_tokens_decoder' is not an id", Quoted(&id)))
            })?;
            listed.push((id, token));
        }
        listed.sort_by_key(|(id, _)| *id);
        // There may be thousands of tokens, so they are not searched for one by one.
        let mut index_by_text = HashMap::new();
        for (index, entry) in self.entries.iter().enumerate() {
            if let Some(text) = token_text(entry) {
                index_by_text.insert(text.to_owned(), index);
            }
        }
        for (id, token) in &listed {
            let Some(text) = token_text(token) else { continue };
            let is_special = token["special"] == true;
            if let Some(&index) = index_by_text.get(text) {
                let known_id = self.entries[index]["id"].as_u64().unwrap_or(*id);
                self.entries[index] = new_entry(known_id, text, token, is_special);
            } else {
                index_by_text.insert(text.to_owned(), self.entries.len());
                self.entries.push(new_entry(*id, text, token, is_special));
            }
        }
        Ok(())
    }

    /// Adds a token, unless it has been added already. A token of the vocabulary keeps its id.
    pub fn add(&mut self, token: &Value, is_special: bool) {
        let Some(text) = token_text(token) else { return };
        if self.position(text).is_some() {
            return;
        }
        let id = self.id(text).unwrap_or_else(|| self.next_id());
        self.entries.push(new_entry(id, text, token, is_special));
    }

    /// Makes a token special, if it has been added.
    pub fn mark_special(&mut self, token: &Value) {
        if let Some(index) = token_text(token).and_then(|text| self.position(text)) {
            self.entries[index]["special"] = true.into();
        }
    }

    /// Makes a token special and clears its other flags, if it has been added.
    pub fn reset_as_special(&mut self, token: &Value) {
        if let Some(index) = token_text(token).and_then(|text| self.position(text)) {
            for flag in FLAGS {
                self.entries[index][flag] = (flag == "special").into();
            }
        }
    }

    /// Returns the list sorted by id, since the `tokenizers` crate numbers new tokens in its order.
    pub fn into_json(mut self) -> Value {
        self.entries.sort_by_key(|entry| entry["id"].as_u64());
        self.entries.into()
    }

    fn position(&self, text: &str) -> Option<usize> {
        self.entries.iter().position(|entry| entry["content"] == text)
    }

    /// Returns the first id after the vocabulary and all the added tokens.
    fn next_id(&self) -> u64 {
        let vocabulary_size = match self.vocabulary {
            Value::Array(scored) => scored.len(),
            ids => ids.as_object().map_or(0, Map::len),
        };
        let ids = self.entries.iter().filter_map(|entry| entry["id"].as_u64());
        ids.map(|id| id.saturating_add(1)).fold(vocabulary_size as u64, u64::max)
    }
}

/// Returns the text of a token that is written as a string or as an object, unless that is empty.
pub fn token_text(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str()).filter(|text| !text.is_empty())
}

/// Returns an entry of `added_tokens` with the flags that `token` states, and defaults for the rest.
fn new_entry(id: u64, text: &str, token: &Value, is_special: bool) -> Value {
    let mut entry = json!({"id": id, "content": text});
    for flag in FLAGS {
        let default = flag == "normalized" && !is_special;
        entry[flag] = token[flag].as_bool().unwrap_or(default).into();
    }
    entry["special"] = is_special.into();
    entry
}
