//! What one request asks a language model for, checked and tokenised.

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use despina_core::{Name, Request, RequestedOutput, Tenant, resume::ResumeState};
use despina_tensor::{Error, Result};
use despina_text::{
    Compilation, Constraint, Language, SamplingParams, Token, check_echo_bytes, check_logprob_count,
};

use crate::options::{GenerateOptions, PromptInput, Returns};

/// A request for `sampling.n` continuations of one prompt, each of which is called a choice.
pub struct GenerateRequest {
    pub tenant: Tenant,
    pub id: Name,
    /// Sequences with the same group get one share of the engine's batch between them.
    pub group: Option<u64>,
    pub prompt: Vec<Token>,
    pub sampling: SamplingParams,
    /// The caller's seed, or a random one.
    pub seed: u64,
    pub max_tokens: usize,
    /// The tokens that end a choice.
    pub end_tokens: Vec<Token>,
    /// The tokens of `bad_words`. No choice may generate one of these sequences.
    pub banned: Vec<Vec<Token>>,
    pub stream: bool,
    /// The prompt's text if each choice is to begin with it, and otherwise empty.
    pub echo: String,
    pub returns: Returns,
    /// The compiled form of the sampling's constraint, once [`Self::begin`] has taken that.
    pub grammar: Option<Compilation>,
    /// What has been generated elsewhere, if this worker takes the generation over.
    pub resumed: Option<ResumeState>,
}

impl GenerateRequest {
    /// Reads a request from its input tensors and parameters. This tokenises, which may take a while.
    pub fn read(
        request: Request,
        outputs: &[RequestedOutput],
        language: &Language,
    ) -> Result<Self> {
        let tenant = request.tenant;
        let id = request.id.clone();
        let names_outputs = request.names_outputs;
        // Naming an output is as good as setting its `return_` flag. A request that names no
        // outputs has them all listed, which does not mean that it wants them.
        let is_named = |flag: &str| {
            names_outputs
                && outputs.iter().any(|output| flag.strip_prefix("return_") == Some(&output.name))
        };
        let (prompt, options) = GenerateOptions::read(request, &is_named, language)?;
        let GenerateOptions {
            mut sampling,
            returns,
            stream,
            usual_max_tokens,
            echoes,
            add_special_tokens,
            end_tokens,
        } = options;
        let grammar = sampling.constraint.as_ref().map(Constraint::to_grammar).transpose();
        sampling.constraint = grammar.map_err(unusable)?;
        sampling.logprobs = sampling.logprobs.or(returns.logprobs.then_some(0));

        let (prompt, text) = match prompt {
            PromptInput::Text(text) => {
                (language.encode("text_input", &text, add_special_tokens)?, Some(text))
            }
            PromptInput::Ids(ids) => (ids, None),
        };
        let field = if text.is_some() { "text_input" } else { "input_ids" };
        let max_tokens = language.answer_limit(field, &prompt, &sampling, usual_max_tokens)?;
        check_logprob_count(sampling.logprob_count(prompt.len(), max_tokens))?;
        let returns = Returns { output_ids: returns.output_ids || text.is_none(), ..returns };
        let echo = match text {
            _ if !echoes => String::new(),
            Some(text) => text,
            None => language.tokenizer.decode(&prompt, sampling.skip_special_tokens)?,
        };
        check_echo_bytes(sampling.echo_bytes(prompt.len(), &echo))?;
        // A word has other tokens after a space than at the start of a text, and both are banned.
        let spellings = sampling
            .bad_words
            .iter()
            .flat_map(|word| [word.clone(), format!(" {}", word.trim_start())]);
        let banned =
            spellings.map(|word| language.tokenizer.encode(&word, false)).collect::<Result<_>>()?;
        let seed = sampling.seed.unwrap_or_else(|| fastrand::u64(..));
        Ok(Self {
            tenant,
            id,
            group: None,
            prompt,
            sampling,
            seed,
            max_tokens,
            end_tokens,
            banned,
            stream,
            echo,
            returns,
            grammar: None,
            resumed: None,
        })
    }

    /// Makes the request ready for the engine: sets its group, and begins to compile its constraint.
    ///
    /// Requests with one id form one group. That is how the prompts of a single call to OpenAI's
    /// routes are kept from taking more than one call's share.
    pub fn begin(mut self, language: &Arc<Language>, groups: &RandomState) -> Result<Self> {
        self.group = if self.id.is_empty() {
            (self.sampling.n > 1).then(|| fastrand::u64(..))
        } else {
            Some(groups.hash_one((self.tenant, &self.id)))
        };
        if let Some(constraint) = self.sampling.constraint.take() {
            self.grammar = Some(language.compile(&constraint, self.tenant).map_err(unusable)?);
        }
        Ok(self)
    }

    /// Returns the salt of the prefix cache. Requests share pages only if theirs are equal. The tenant's part has a fixed
    /// length, so no `cache_salt` reaches another tenant's pages.
    pub fn prefix_salt(&self) -> Vec<u8> {
        [&self.tenant.cache_scope(), self.sampling.cache_salt.as_bytes()].concat()
    }

    /// Returns the tokens that a choice has generated on other workers, or `None` if it has finished.
    pub fn earlier(&self, choice: usize) -> Option<&[Token]> {
        self.resumed.as_ref().map_or(Some(&[]), |state| state.generated[choice].as_deref())
    }

    /// Returns how many top log-probabilities to list for each token, or `None` if the request needs
    /// no log-probabilities at all.
    pub fn scores(&self) -> Option<usize> {
        self.sampling.logprobs.or(self.returns.cumulative_logprob.then_some(0))
    }
}

/// Says of an error that it comes from the request's constraint.
pub fn unusable(error: Error) -> Error {
    error.context("the constraint cannot be used")
}

impl GenerateRequest {
    /// Makes a request that has not been checked, for the tests of a scheduler or a sampler.
    #[doc(hidden)]
    pub fn of(prompt: Vec<Token>, sampling: SamplingParams) -> Self {
        Self {
            tenant: Tenant::default(),
            id: Name::default(),
            group: None,
            prompt,
            seed: sampling.seed.unwrap_or(0),
            max_tokens: sampling.max_tokens.unwrap_or(0),
            sampling,
            end_tokens: Vec::new(),
            banned: Vec::new(),
            stream: false,
            echo: String::new(),
            returns: Returns::default(),
            grammar: None,
            resumed: None,
        }
    }
}
