//! The tokens that the files beside a tokenizer.json add to it, or mark as special.

use despina_tensor::{Error, Quoted, Result};
use serde_json::{Map, Value, json};

const FLAGS: [&str; 5] = ["single_word", "lstrip", "rstrip", "normalized", "special"];

/// The list `added_tokens` of a tokenizer.json, while it is amended.
pub struct AddedTokens<'a> {
    entries: Vec<Value>,
    /// `model.vocab`: an object from tokens to ids, or a list of tokens with their scores.
    vocabulary: &'a Value,
}

impl<'a> AddedTokens<'a> {
    pub fn of(spec: &'a Value) -> Self {
        let entries = spec["added_tokens"].as_array().cloned().unwrap_or_default();
        Self { entries, vocabulary: &spec["model"]["vocab"] }
    }

    pub fn id(&self, content: &str) -> Option<u64> {
        match (self.position(content), self.vocabulary) {
            (Some(at), _) => self.entries[at]["id"].as_u64(),
            (_, Value::Array(scored)) => {
                scored.iter().position(|entry| entry[0] == content).map(|id| id as u64)
            }
            (_, ids) => ids[content].as_u64(),
        }
    }

    /// Applies `added_tokens_decoder`, whose flags win over those of tokenizer.json.
    pub fn replace_all(&mut self, by_id: Map<String, Value>) -> Result<()> {
        let mut listed = Vec::new();
        for (id, token) in by_id {
            let id: u64 = id.parse().map_err(|_| {
                Error::invalid(format!("{} in 'added_tokens_decoder' is not an id", Quoted(&id)))
            })?;
            listed.push((id, token));
        }
        listed.sort_by_key(|(id, _)| *id);
        let mut places: std::collections::HashMap<String, usize> = (self.entries.iter().zip(0..))
            .filter_map(|(entry, at)| Some((content(entry)?.to_owned(), at)))
            .collect();
        for (id, token) in &listed {
            let Some(text) = content(token) else { continue };
            let is_special = token["special"] == true;
            match places.get(text) {
                Some(&at) => {
                    let known = self.entries[at]["id"].as_u64().unwrap_or(*id);
                    self.entries[at] = entry(known, text, token, is_special);
                }
                None => {
                    places.insert(text.to_owned(), self.entries.len());
                    self.entries.push(entry(*id, text, token, is_special));
                }
            }
        }
        Ok(())
    }

    /// Adds a token, which is a string or an object with flags, unless it has been added.
    pub fn add(&mut self, token: &Value, is_special: bool) {
        let Some(text) = content(token).filter(|text| self.position(text).is_none()) else {
            return;
        };
        let id = self.id(text).unwrap_or_else(|| self.next_id());
        self.entries.push(entry(id, text, token, is_special));
    }

    pub fn mark_special(&mut self, token: &Value) {
        if let Some(at) = content(token).and_then(|text| self.position(text)) {
            self.entries[at]["special"] = true.into();
        }
    }

    /// Also clears its other flags.
    pub fn reset_as_special(&mut self, token: &Value) {
        if let Some(at) = content(token).and_then(|text| self.position(text)) {
            for flag in FLAGS {
                self.entries[at][flag] = (flag == "special").into();
            }
        }
    }

    /// The library numbers new tokens in the order of this list.
    pub fn into_json(mut self) -> Value {
        self.entries.sort_by_key(|entry| entry["id"].as_u64());
        self.entries.into()
    }

    fn position(&self, text: &str) -> Option<usize> {
        self.entries.iter().position(|entry| entry["content"] == text)
    }

    fn next_id(&self) -> u64 {
        let size = match self.vocabulary {
            Value::Array(scored) => scored.len(),
            ids => ids.as_object().map_or(0, Map::len),
        };
        let ids = self.entries.iter().filter_map(|entry| entry["id"].as_u64());
        ids.map(|id| id.saturating_add(1)).fold(size as u64, u64::max)
    }
}

/// The text of a token that is a string or an object.
pub fn content(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str()).filter(|text| !text.is_empty())
}

fn entry(id: u64, text: &str, token: &Value, is_special: bool) -> Value {
    let mut entry = json!({"id": id, "content": text});
    for flag in FLAGS {
        entry[flag] = token[flag].as_bool().unwrap_or(flag == "normalized" && !is_special).into();
    }
    entry["special"] = is_special.into();
    entry
}
