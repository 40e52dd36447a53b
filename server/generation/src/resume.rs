//! A worker's side of a resumed generation: checks what a gateway has sent.

use despina_core::resume::{ResumeRequest, Resumption};
use despina_tensor::{Error, Result};
use despina_text::{Language, Sampling, Token};

use crate::{GenerateRequest, options::Returns};

impl GenerateRequest {
    /// Takes over a generation that a [`Relay`](crate::Relay) has read.
    ///
    /// The gateway has checked the request already. The lengths are checked again because this
    /// worker may have a shorter context, and the token ids because the engine uses them as indices.
    pub fn resume(request: ResumeRequest, language: &Language) -> Result<Self> {
        let Resumption { prompt, sampling, seed, max_tokens, end_tokens, banned, state } =
            request.resumption;
        let lengths = Sampling { max_tokens: Some(max_tokens), ..Sampling::default() };
        language.limit("input_ids", &prompt, &lengths, None)?;
        let generated = || state.generated.iter().flatten();
        if state.generated.len() != sampling.n
            || generated().any(|tokens| tokens.len() > max_tokens)
        {
            return Err(malformed("its choices do not add up"));
        }
        // Banned and end tokens are only compared, and may come from a tokenizer that has more.
        let is_unknown = |&token: &Token| token as usize >= language.vocabulary;
        if generated().flatten().chain(sampling.logit_bias.keys()).any(is_unknown) {
            return Err(malformed("it has a token that the model lacks"));
        }
        Ok(Self {
            tenant: request.tenant,
            id: request.id,
            group: None,
            prompt,
            sampling,
            seed,
            max_tokens,
            end_tokens,
            banned,
            stream: true,
            echo: String::new(),
            returns: Returns::default(),
            grammar: None,
            resumed: Some(state),
        })
    }
}

fn malformed(cause: &str) -> Error {
    Error::invalid(format!("a generation from a gateway cannot be resumed: {cause}"))
}
