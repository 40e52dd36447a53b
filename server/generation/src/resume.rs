//! A worker's side of a resumed generation: checks what a gateway has sent.

use despina_core::resume::{ResumeRequest, Resumption};
use despina_tensor::{Error, Result};
use despina_text::{Language, SamplingParams, Token};

use crate::{GenerateRequest, options::Returns};

impl GenerateRequest {
    /// Takes over a generation that a [`Relay`](crate::Relay) has read.
    ///
    /// The gateway has checked the request already. The lengths are checked again because this
    /// worker may have a shorter context, and the token ids because the engine uses them as indices.
    pub fn resume(request: ResumeRequest, language: &Language) -> Result<Self> {
        check(&request.resumption, language.vocabulary)?;
        let Resumption { prompt, sampling, seed, max_tokens, end_tokens, banned, state } =
            request.resumption;
        let lengths = SamplingParams { max_tokens: Some(max_tokens), ..SamplingParams::default() };
        language.answer_limit("input_ids", &prompt, &lengths, None)?;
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

/// Checks all but the prompt, which [`Language::answer_limit`] checks.
fn check(resumption: &Resumption, vocabulary: usize) -> Result<()> {
    let Resumption { sampling, max_tokens, state, .. } = resumption;
    let unfinished = || state.generated.iter().flatten();
    if state.generated.len() != sampling.n || unfinished().any(|tokens| tokens.len() > *max_tokens)
    {
        return Err(malformed("its choices do not add up"));
    }
    // Banned tokens and end tokens are never indices, and the tokenizer may have more than the model.
    let is_unknown = |&token: &Token| token as usize >= vocabulary;
    if unfinished().flatten().chain(sampling.logit_bias.keys()).any(is_unknown) {
        return Err(malformed("it has a token that the model lacks"));
    }
    Ok(())
}

fn malformed(cause: &str) -> Error {
    Error::invalid(format!("a generation from a gateway cannot be resumed: {cause}"))
}

#[cfg(test)]
mod tests {
    use despina_core::resume::{ResumeState, Stage};

    use super::*;

    const VOCABULARY: usize = 10;

    /// Returns whether a generation of two choices, of up to three tokens each, can be resumed.
    fn is_accepted(generated: &[Option<&[Token]>], biased: Token) -> bool {
        let generated = generated.iter().map(|tokens| tokens.map(<[Token]>::to_vec)).collect();
        let resumption = Resumption {
            prompt: vec![1],
            sampling: SamplingParams {
                n: 2,
                logit_bias: [(biased, 1.0)].into(),
                ..SamplingParams::default()
            },
            seed: 0,
            max_tokens: 3,
            end_tokens: Vec::new(),
            banned: Vec::new(),
            state: ResumeState { generated, stage: Stage::Decode },
        };
        check(&resumption, VOCABULARY).is_ok()
    }

    #[test]
    fn a_token_that_the_model_lacks_is_refused_wherever_it_is() {
        assert!(is_accepted(&[None, Some(&[0, 9])], 9));
        assert!(!is_accepted(&[None, Some(&[0, 10])], 9));
        assert!(!is_accepted(&[None, Some(&[0, 9])], 10));
    }

    #[test]
    fn the_choices_must_fit_the_options() {
        assert!(!is_accepted(&[Some(&[])], 0));
        assert!(!is_accepted(&[Some(&[]), Some(&[1, 2, 3, 4])], 0));
    }
}
