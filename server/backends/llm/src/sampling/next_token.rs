//! Generates one token of a choice: masks the logits by its grammar, samples, and advances the grammar.

use despina_cpu::Isa;
use despina_generation::GenerateRequest;
use despina_tensor::{Error, Result};
use despina_text::{GrammarMatcher, Token};

use super::{
    logprobs::logprobs,
    output::{SampledToken, logits_not_finite},
    sampler::Sampler,
};

/// Samples the token that follows `tokens`, and overwrites `logits` as it does so. `matcher` is the
/// state of the choice's grammar, if the request has a constraint.
pub fn next_token(
    isa: Isa,
    request: &GenerateRequest,
    choice: usize,
    tokens: &[Token],
    logits: &mut [f32],
    mut matcher: Option<&mut GrammarMatcher>,
) -> Result<SampledToken> {
    // Log-probabilities are those of the model itself, before any mask, penalty or temperature.
    let mut raw_logits = request.scores().map(|top_count| (logits.to_vec(), top_count));
    if let Some(matcher) = &mut matcher {
        matcher.restrict(logits, &request.end_tokens)?;
    }
    let sampler = Sampler { isa, request, choice };
    let generated_with_next = tokens.len() + 1 - request.prompt.len();
    let token = match &matcher {
        Some(matcher) if generated_with_next < request.sampling.min_tokens => {
            sampler.sample_without_completing(tokens, logits, matcher)
        }
        _ => sampler.sample(tokens, logits),
    };
    let Some(token) = token else {
        return Err(if matcher.is_some() { all_ruled_out() } else { logits_not_finite() });
    };
    let logprobs = match &mut raw_logits {
        Some((logits, top_count)) => Some(logprobs(isa, logits, token, *top_count)?),
        None => None,
    };
    let is_last = match matcher {
        Some(matcher) if !request.end_tokens.contains(&token) => matcher.advance(token)?,
        _ => false,
    };
    Ok(SampledToken { token, logprobs, is_last })
}

fn all_ruled_out() -> Error {
    Error::invalid(
        "each token that the constraint allows is ruled out by min_tokens, bad_words or logit_bias",
    )
    .with_advice("drop one of them")
}
