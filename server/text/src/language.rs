//! What a frontend knows of a model that generates text, and the limits on its prompts.

use despina_tensor::{Error, ErrorCode, Result};

use crate::{ModelGrammars, ModelIdentity, SamplingParams, Templates, Token, Tokenizer};

/// A prompt of up to this size is tokenised even if it cannot fit, so that the error can give its
/// exact number of tokens.
const ALWAYS_COUNTED_BYTES: usize = 256 << 10;
/// The usual limit on a text that is tokenised. Tokenising takes about two hundred times a text's
/// size in memory.
pub const MAX_TEXT_BYTES: usize = 2 << 20;
/// A model with a very long context takes this many bytes of text for each token of its context.
const MAX_BYTES_PER_TOKEN: usize = 8;

/// Everything that a frontend needs in order to call a model that generates text.
pub struct Language {
    pub tokenizer: Tokenizer,
    pub templates: Templates,
    /// The most tokens in a prompt and its answer together.
    pub context: usize,
    /// The size of the model's vocabulary, which may be larger or smaller than the tokenizer's.
    pub vocabulary: usize,
    /// The tokens that end an answer.
    pub end_tokens: Vec<Token>,
    /// The sampling options that apply where a request sets none.
    pub defaults: SamplingParams,
    /// The longest answer to a request that sets no limit.
    pub default_max_tokens: Option<usize>,
    /// Other names for the model, such as its hub id.
    pub aliases: Vec<String>,
    /// The cache of the grammars that have been compiled for this model.
    pub grammars: ModelGrammars,
    /// Whether the model takes token ids and every sampling option, as our own backend does. Any
    /// other model takes text, and one request for each choice.
    pub takes_token_ids: bool,
    /// The length beyond which a sequence is computed with LongRoPE's other frequencies, if the
    /// model has any. Shorter and longer sequences cannot share pages of the prefix cache.
    pub long_rope_after: Option<usize>,
    /// The model's identity in a cluster, or `None` if no worker of a cluster computes the model.
    pub identity: Option<ModelIdentity>,
}

/// The caller's own names for the fields that an error about a prompt's length mentions.
#[derive(Clone, Copy)]
pub struct FieldNames<'a> {
    /// The field that the prompt came from, such as `messages`.
    pub prompt: &'a str,
    /// The field that limits the answer, such as `max_output_tokens`.
    pub max_tokens: &'a str,
}

/// Most protocols call the limit `max_tokens`, and need to name only the prompt's field.
impl<'a> From<&'a str> for FieldNames<'a> {
    fn from(prompt: &'a str) -> Self {
        Self { prompt, max_tokens: "max_tokens" }
    }
}

impl Language {
    /// Tokenises a prompt, after checking its size.
    pub fn encode<'a>(
        &self,
        names: impl Into<FieldNames<'a>>,
        text: &str,
        add_special: bool,
    ) -> Result<Vec<Token>> {
        self.check_size(names.into(), text)?;
        self.tokenizer.encode(text, add_special)
    }

    /// Refuses a text that is too large to tokenise, or that clearly cannot fit in the context.
    ///
    /// Tokenising takes hundreds of times the text's size in memory, so a long text is first counted
    /// in slices.
    pub fn check_size(&self, names: FieldNames<'_>, text: &str) -> Result<()> {
        /// Cutting a slice out of a text adds at most this many tokens.
        const TOKENS_PER_CUT: usize = 16;
        if text.len() <= ALWAYS_COUNTED_BYTES.max(self.context.saturating_mul(4)) {
            return self.check_bytes(names.prompt, text);
        }
        let mut rest = &text[..text.floor_char_boundary(self.max_text_bytes())];
        let mut fewest_tokens = 0;
        while !rest.is_empty() {
            let slice;
            (slice, rest) = rest.split_at(rest.floor_char_boundary(ALWAYS_COUNTED_BYTES / 4));
            let slice_tokens = self.tokenizer.encode(slice, false)?.len();
            fewest_tokens += slice_tokens.saturating_sub(TOKENS_PER_CUT);
            if fewest_tokens > self.context {
                let finding = format!("the prompt has at least {fewest_tokens} tokens");
                return Err(self.context_exceeded(names, &finding));
            }
        }
        self.check_bytes(names.prompt, text)
    }

    /// Returns the size of the longest text that is ever tokenised for this model.
    fn max_text_bytes(&self) -> usize {
        MAX_TEXT_BYTES.max(self.context.saturating_mul(MAX_BYTES_PER_TOKEN))
    }

    /// Refuses a text that is too large to tokenise. `field` is where the text came from.
    pub fn check_bytes(&self, field: &str, text: &str) -> Result<()> {
        let limit = self.max_text_bytes();
        if text.len() <= limit {
            return Ok(());
        }
        let problem = format!("has {} bytes, over the limit of {limit}; shorten it", text.len());
        Err(Error::invalid_field(field, problem))
    }

    /// Checks a prompt, and returns the most tokens that may follow it. `protocol_default` is the
    /// limit that the caller's protocol has for a request that sets none.
    pub fn answer_limit<'a>(
        &self,
        names: impl Into<FieldNames<'a>>,
        prompt: &[Token],
        sampling: &SamplingParams,
        protocol_default: Option<usize>,
    ) -> Result<usize> {
        let names = names.into();
        let length = prompt.len();
        let &SamplingParams { min_tokens, max_tokens, .. } = sampling;
        if prompt.is_empty() {
            return Err(Error::invalid_field(names.prompt, "has no tokens; give at least one"));
        }
        if let Some(token) = prompt.iter().find(|&&token| token as usize >= self.vocabulary) {
            let last = self.vocabulary - 1;
            return Err(Error::invalid_field(
                names.prompt,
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
            return Err(self.context_exceeded(names, &finding));
        }
        let default = protocol_default.or(self.default_max_tokens).unwrap_or(usize::MAX);
        Ok(max_tokens.unwrap_or(default.clamp(needed, self.context - length)))
    }

    fn context_exceeded(&self, names: FieldNames<'_>, finding: &str) -> Error {
        // Applications look for these first words.
        let error = Error::invalid(format!(
            "This model's maximum context length is {} tokens, but {finding}",
            self.context
        ));
        error
            .with_advice(format_args!("shorten the prompt or lower {}", names.max_tokens))
            .with_field(names.prompt)
            .with_code(ErrorCode::ContextLengthExceeded)
    }
}
