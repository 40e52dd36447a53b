//! What a language model or an encoder and the frontends that speak for it share: its tokenizer, chat
//! templates and grammars, and the options of a request. This crate knows no engine and no wire protocol.

pub mod constraint;
pub mod encoding;
mod field_values;
mod fields;
mod files;
pub mod grammar;
mod identity;
mod interface;
pub mod json;
pub mod neighbours;
pub mod portable;
mod sampling;
mod scores;
mod screening;
pub mod template;
mod tokenizer;

use despina_tensor::{Error, ErrorCode, Result};

pub use self::{
    constraint::Constraint,
    encoding::Encoding,
    field_values::mismatch,
    fields::Fields,
    files::{Configured, Parts, stated_sizes, tokenizer_in, unknown_keys},
    grammar::{Compilation, Grammar, Grammars, Guide},
    interface::TextInterface,
    sampling::Sampling,
    scores::Scored,
    template::Templates,
    tokenizer::{Escaper, GgufVocabulary, Lexicon, Tokenizer},
};

pub type Token = u32;

/// Up to this size, even a prompt that cannot fit is tokenised, to say by how much.
const ALWAYS_COUNTED_BYTES: usize = 256 << 10;
/// Tokenising takes about two hundred times a text's size in memory.
pub const MAX_TEXT_BYTES: usize = 2 << 20;
/// A text that fits a very long context may have this many bytes for each token.
const MAX_BYTES_A_TOKEN: usize = 8;
/// Of the copies of a prompt and its scores, which cost no computing, so that nothing else slows them.
const MAX_ECHO_BYTES: usize = 64 << 20;
/// About what one log-probability takes in an answer.
const LOGPROB_BYTES: usize = 40;
/// Bounds the memory of an answer that is not streamed.
const MAX_LOGPROBS: usize = 1 << 23;

/// What a frontend needs in order to chat with a model that generates text.
pub struct Language {
    pub tokenizer: Tokenizer,
    pub templates: Templates,
    /// The most tokens in a prompt and its answer together.
    pub context: usize,
    /// The model's own, which may be more or fewer than the tokenizer's.
    pub vocabulary: usize,
    pub end_tokens: Vec<Token>,
    pub defaults: Sampling,
    /// For a request that sets no limit.
    pub default_max_tokens: Option<usize>,
    /// Other names for the model, such as its hub id.
    pub aliases: Vec<String>,
    pub grammars: Grammars,
    /// Whether the model takes token ids and every sampling option, as our own backend does. Any
    /// other model takes text, and one request for each choice.
    pub takes_token_ids: bool,
    /// Only a model that a cluster's worker computes has one.
    pub identity: Option<portable::Identity>,
}

impl Language {
    /// `field` is the part of the request that the text came from.
    pub fn encode(&self, field: &str, text: &str, add_special: bool) -> Result<Vec<Token>> {
        self.check_size(field, text)?;
        self.tokenizer.encode(text, add_special)
    }

    /// Tokenising takes hundreds of times the text's size, so a long one is first counted in
    /// slices. A cut adds a few tokens at most.
    pub fn check_size(&self, field: &str, text: &str) -> Result<()> {
        if text.len() <= ALWAYS_COUNTED_BYTES.max(self.context.saturating_mul(4)) {
            return self.check_bytes(field, text);
        }
        let mut rest = &text[..text.floor_char_boundary(self.max_text_bytes())];
        let mut fewest = 0;
        while !rest.is_empty() {
            let slice;
            (slice, rest) = rest.split_at(rest.floor_char_boundary(ALWAYS_COUNTED_BYTES / 4));
            fewest += self.tokenizer.encode(slice, false)?.len().saturating_sub(16);
            if fewest > self.context {
                return Err(
                    self.overflow(field, &format!("the prompt has at least {fewest} tokens"))
                );
            }
        }
        self.check_bytes(field, text)
    }

    /// The longest text that is ever tokenised for it.
    fn max_text_bytes(&self) -> usize {
        MAX_TEXT_BYTES.max(self.context.saturating_mul(MAX_BYTES_A_TOKEN))
    }

    fn check_bytes(&self, field: &str, text: &str) -> Result<()> {
        let limit = self.max_text_bytes();
        if text.len() <= limit {
            return Ok(());
        }
        let problem = format!("has {} bytes, over the limit of {limit}; shorten it", text.len());
        Err(Error::invalid_field(field, problem))
    }

    /// Checks a prompt, and gives the most tokens that may follow it. `usual` is the limit that
    /// the protocol has for a request with none.
    pub fn limit(
        &self,
        field: &str,
        prompt: &[Token],
        sampling: &Sampling,
        usual: Option<usize>,
    ) -> Result<usize> {
        let (length, &Sampling { min_tokens, max_tokens, .. }) = (prompt.len(), sampling);
        if prompt.is_empty() {
            return Err(Error::invalid_field(field, "has no tokens; give at least one"));
        }
        if let Some(token) = prompt.iter().find(|&&token| token as usize >= self.vocabulary) {
            let last = self.vocabulary - 1;
            return Err(Error::invalid_field(
                field,
                format!("has token {token}, but the model's are 0 to {last}"),
            ));
        }
        let needed = max_tokens.unwrap_or(min_tokens.max(1));
        if length.saturating_add(needed) > self.context {
            let finding = match max_tokens {
                Some(_) => format!(
                    "{} tokens were asked for: {length} in the prompt and {needed} in the answer",
                    length.saturating_add(needed)
                ),
                None => format!(
                    "the prompt has {length} tokens, and the answer needs at least {needed}"
                ),
            };
            return Err(self.overflow(field, &finding));
        }
        let default = usual.or(self.default_max_tokens).unwrap_or(usize::MAX);
        Ok(max_tokens.unwrap_or(default.clamp(needed, self.context - length)))
    }

    fn overflow(&self, field: &str, finding: &str) -> Error {
        // Applications look for these first words.
        let error = Error::invalid(format!(
            "This model's maximum context length is {} tokens, but {finding}; \
             shorten the prompt or lower max_tokens",
            self.context
        ));
        error.with_field(field).with_code(ErrorCode::ContextLengthExceeded)
    }
}

/// Takes the sum of [`Sampling::echo_bytes`] over a request's prompts.
pub fn check_echo_bytes(byte_size: usize) -> Result<()> {
    if byte_size <= MAX_ECHO_BYTES {
        return Ok(());
    }
    let problem = format!(
        "would repeat {byte_size} bytes of the prompt, over the limit of {MAX_ECHO_BYTES}; lower \
         it, or leave the prompt out of the answer"
    );
    Err(Error::invalid_field("n", problem))
}

/// Takes the sum of [`Sampling::logprob_count`] over a request's prompts.
pub fn check_logprob_count(count: usize) -> Result<()> {
    if count <= MAX_LOGPROBS {
        return Ok(());
    }
    let problem = format!(
        "could take {count} entries, over the limit of {MAX_LOGPROBS}; lower max_tokens, n or logprobs"
    );
    Err(Error::invalid_field("logprobs", problem))
}
