//! The sampling parameters of a request, under vLLM's names.

use std::collections::BTreeMap;

use despina_tensor::{Error, Quoted, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Constraint, Fields, Token, answer_size::LOGPROB_BYTES, mismatch};

/// The limit on `n`.
const MAX_CHOICES: usize = 128;
/// The most strings in `stop`, and in `bad_words`.
const MAX_STRINGS: usize = 64;
/// The longest stop string, bad word or cache salt.
const MAX_STRING_BYTES: usize = 1024;
const MAX_STOP_TOKENS: usize = 1024;

/// The options of vLLM that would change the answer, and that we do not implement.
const UNSUPPORTED: [&str; 7] = [
    "use_beam_search",
    "allowed_token_ids",
    "truncate_prompt_tokens",
    "logits_processors",
    "lora_name",
    "prompt_embeds",
    "image",
];

/// The options that decide how a request's tokens are chosen, and when its answer ends. They
/// serialise to JSON that [`Self::read`] reads back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SamplingParams {
    /// The number of choices, which are independent answers to the same prompt.
    pub n: usize,
    pub temperature: f32,
    pub top_p: f32,
    /// The number of likeliest tokens to sample from, or 0 for no limit.
    pub top_k: usize,
    pub min_p: f32,
    pub seed: Option<u64>,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub repetition_penalty: f32,
    pub logit_bias: BTreeMap<Token, f32>,
    /// The number of top log-probabilities for each generated token. With `None`, the answer has no
    /// log-probabilities at all.
    pub logprobs: Option<usize>,
    /// The number of top log-probabilities for each token of the prompt, in the same way.
    pub prompt_logprobs: Option<usize>,
    pub stop: Vec<String>,
    pub stop_token_ids: Vec<Token>,
    pub include_stop_str_in_output: bool,
    pub bad_words: Vec<String>,
    pub min_tokens: usize,
    pub max_tokens: Option<usize>,
    pub ignore_eos: bool,
    pub skip_special_tokens: bool,
    /// If special tokens are not skipped and this is not empty, only these stay in the text. The chat
    /// layer lists the markers of reasoning and of tool calls here.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shown_special_tokens: Vec<Token>,
    /// Only requests with the same salt share pages of the prefix cache.
    pub cache_salt: String,
    #[serde(rename = "structured_outputs")]
    pub constraint: Option<Constraint>,
}

impl Default for SamplingParams {
    fn default() -> Self {
        Self {
            n: 1,
            temperature: 1.0,
            top_p: 1.0,
            top_k: 0,
            min_p: 0.0,
            seed: None,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
            logit_bias: BTreeMap::new(),
            logprobs: None,
            prompt_logprobs: None,
            stop: Vec::new(),
            stop_token_ids: Vec::new(),
            include_stop_str_in_output: false,
            bad_words: Vec::new(),
            min_tokens: 0,
            max_tokens: None,
            ignore_eos: false,
            skip_special_tokens: true,
            shown_special_tokens: Vec::new(),
            cache_salt: String::new(),
            constraint: None,
        }
    }
}

impl SamplingParams {
    pub const MAX_TOP_LOGPROBS: usize = 20;

    /// Takes from `fields` the options that a model may have its own defaults for. All other options
    /// are copied from `self`.
    pub fn read_distribution(&self, fields: &mut Fields) -> Result<Self> {
        let top_k = fields.integer("top_k", -1..=u64::MAX.into())?;
        Ok(Self {
            temperature: fields.number("temperature", 0.0..=100.0)?.unwrap_or(self.temperature),
            top_p: fields.number("top_p", 0.0..=1.0)?.unwrap_or(self.top_p),
            top_k: top_k.map_or(self.top_k, |count| count.max(0) as usize),
            min_p: fields.number("min_p", 0.0..=1.0)?.unwrap_or(self.min_p),
            repetition_penalty: fields
                .number("repetition_penalty", 0.001..=100.0)?
                .unwrap_or(self.repetition_penalty),
            ..self.clone()
        })
    }

    /// Takes a request's options from `fields`, with `self` as the model's defaults.
    pub fn read(&self, fields: &mut Fields, vocabulary: usize) -> Result<Self> {
        let seeds = i64::MIN.into()..=u64::MAX.into();
        let sampling = Self {
            n: fields.count("n", 1..=MAX_CHOICES)?.unwrap_or(1),
            seed: fields.integer("seed", seeds)?.map(|seed| seed as u64),
            presence_penalty: fields.number("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0),
            frequency_penalty: fields.number("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0),
            logit_bias: logit_bias(fields, vocabulary)?,
            logprobs: fields.count("logprobs", 0..=Self::MAX_TOP_LOGPROBS)?,
            prompt_logprobs: fields.count("prompt_logprobs", 0..=Self::MAX_TOP_LOGPROBS)?,
            stop: strings(fields, "stop")?,
            stop_token_ids: fields.tokens("stop_token_ids", vocabulary)?.unwrap_or_default(),
            include_stop_str_in_output: fields.flag("include_stop_str_in_output")?.unwrap_or(false),
            bad_words: strings(fields, "bad_words")?,
            min_tokens: fields.count("min_tokens", 0..=usize::MAX)?.unwrap_or(0),
            max_tokens: fields.count("max_tokens", 0..=usize::MAX)?,
            ignore_eos: fields.flag("ignore_eos")?.unwrap_or(false),
            skip_special_tokens: fields.flag("skip_special_tokens")?.unwrap_or(true),
            shown_special_tokens: fields
                .tokens("shown_special_tokens", vocabulary)?
                .unwrap_or_default(),
            cache_salt: fields.text("cache_salt")?.unwrap_or_default(),
            constraint: Constraint::read(fields)?.map(|(_, constraint)| constraint),
            ..self.read_distribution(fields)?
        };
        sampling.check_lengths("max_tokens")?;
        at_most("stop_token_ids", sampling.stop_token_ids.len(), MAX_STOP_TOKENS, "ids")?;
        at_most(
            "shown_special_tokens",
            sampling.shown_special_tokens.len(),
            MAX_STOP_TOKENS,
            "ids",
        )?;
        at_most("cache_salt", sampling.cache_salt.len(), MAX_STRING_BYTES, "bytes")?;
        fields.refuse_unless("best_of", |count| *count == 1 || *count == sampling.n, "use n")?;
        for name in ["beam_width", "length_penalty"] {
            fields.refuse_unless(
                name,
                |value| value.as_f64() == Some(1.0),
                "there is no beam search",
            )?;
        }
        for name in UNSUPPORTED {
            let is_off =
                |value: &Value| *value == false || value.as_array().is_some_and(Vec::is_empty);
            fields.refuse_unless(name, is_off, "leave it out")?;
        }
        Ok(sampling)
    }

    /// Returns whether a special token is left out of the answer's text.
    pub fn skips_special_token(&self, token: Token) -> bool {
        let shown = &self.shown_special_tokens;
        self.skip_special_tokens || !(shown.is_empty() || shown.contains(&token))
    }

    /// Checks `min_tokens` against `max_tokens`, which the caller knows as `max_tokens_name`.
    pub fn check_lengths(&self, max_tokens_name: &str) -> Result<()> {
        match self.max_tokens.filter(|&max| max < self.min_tokens) {
            Some(max) => Err(Error::invalid_field(
                "min_tokens",
                format_args!("is {}, but {max_tokens_name} is only {max}", self.min_tokens),
            )),
            None => Ok(()),
        }
    }

    /// Returns the number of bytes that the choices after the first repeat, for a prompt that is
    /// echoed as `text`.
    pub fn echo_bytes(&self, prompt_tokens: usize, text: &str) -> usize {
        let scores = self.prompt_logprobs.map_or(0, |top| prompt_tokens * (top + 1));
        (self.n - 1) * (text.len() + scores * LOGPROB_BYTES)
    }

    /// Returns the most log-probabilities that the answers to one prompt could hold.
    pub fn logprob_count(&self, prompt_tokens: usize, max_tokens: usize) -> usize {
        let count = |tokens: usize, top: Option<usize>| top.map_or(0, |top| tokens * (top + 1));
        self.n * (count(prompt_tokens, self.prompt_logprobs) + count(max_tokens, self.logprobs))
    }
}

fn logit_bias(fields: &mut Fields, vocabulary: usize) -> Result<BTreeMap<Token, f32>> {
    const NAME: &str = "logit_bias";
    let entry = |(key, bias): (String, Value)| {
        let token = key.parse().ok().filter(|&token: &Token| (token as usize) < vocabulary);
        let token = token.ok_or_else(|| {
            let key = Quoted(&key);
            let last = vocabulary - 1;
            Error::invalid_field(
                NAME,
                format_args!("has the key {key}, but token ids are 0 to {last}"),
            )
        })?;
        let value = bias.as_f64().filter(|bias| bias.abs() <= 100.0);
        let value = value.ok_or_else(|| mismatch(NAME, "numbers from -100 to 100", &bias))?;
        Ok((token, value as f32))
    };
    fields.object(NAME)?.into_iter().flatten().map(entry).collect()
}

/// Takes a field that holds one string, or an array of strings.
fn strings(fields: &mut Fields, name: &'static str) -> Result<Vec<String>> {
    let is_list = |value: &Value| {
        value
            .as_array()
            .is_some_and(|items| !items.is_empty() && items.iter().all(Value::is_string))
    };
    let Some(value) = fields.take(name) else { return Ok(Vec::new()) };
    // Triton's tools send an array as a string of JSON.
    let items = match fields.unquote(&value).filter(is_list).unwrap_or(value) {
        Value::Array(items) => items,
        single => vec![single],
    };
    at_most(name, items.len(), MAX_STRINGS, "strings")?;
    let text = |item| match item {
        Value::String(text) if (1..=MAX_STRING_BYTES).contains(&text.len()) => Ok(text),
        other => {
            let expected =
                format!("a string of 1 to {MAX_STRING_BYTES} bytes, or an array of those");
            Err(mismatch(name, expected, &other))
        }
    };
    items.into_iter().map(text).collect()
}

fn at_most(name: &str, count: usize, limit: usize, unit: &str) -> Result<()> {
    if count <= limit {
        return Ok(());
    }
    Err(Error::invalid_field(name, format_args!("has {count} {unit}, over the limit of {limit}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(json: &str, lenient: bool) -> Result<SamplingParams> {
        let mut fields = Fields::new(Fields::parse_object("it", json.as_bytes())?, lenient);
        let sampling =
            SamplingParams { top_k: 20, ..SamplingParams::default() }.read(&mut fields, 100)?;
        assert_eq!(fields.unknown().next(), None);
        Ok(sampling)
    }

    #[test]
    fn what_is_written_reads_back_the_same() {
        let json = r#"{"top_p": 0.1, "top_k": -1, "seed": -2, "logit_bias": {"7": 0.3}, "stop": "a", "guided_choice": ["b"]}"#;
        let sampling = read(json, false).unwrap();
        assert_eq!((sampling.top_k, sampling.seed), (0, Some(u64::MAX - 1)));
        assert_eq!(read(&serde_json::to_string(&sampling).unwrap(), false).unwrap(), sampling);
    }

    #[test]
    fn only_a_lenient_reader_takes_numbers_from_strings() {
        let json = r#"{"max_tokens": "12", "ignore_eos": "True", "top_k": null}"#;
        let SamplingParams { max_tokens, ignore_eos, top_k, .. } = read(json, true).unwrap();
        assert_eq!((max_tokens, ignore_eos, top_k), (Some(12), true, 20));
        assert_eq!(read(json, false).unwrap_err().field().unwrap().to_owned(), "max_tokens");
    }
}
