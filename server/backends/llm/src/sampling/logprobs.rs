//! Computes the log-probabilities that a caller can ask for.

use despina_cpu::{Isa, exponentiate, maximum};
use despina_tensor::Result;
use despina_text::{Token, TokenLogprobs};

use super::{
    output::logits_not_finite,
    top_k::{at_least, top_k},
};

/// OpenAI reports this for a probability of zero, whose logarithm JSON cannot carry.
const MIN_LOGPROB: f32 = -9999.0;

/// Returns the log-probability and the rank of `token`, with the `top_count` most likely tokens.
/// This overwrites `logits`.
pub fn logprobs(
    isa: Isa,
    logits: &mut [f32],
    token: Token,
    top_count: usize,
) -> Result<TokenLogprobs> {
    let max_logit = maximum(isa, logits);
    if !max_logit.is_finite() {
        return Err(logits_not_finite());
    }
    let token_logit = logits[token as usize];
    // Of tokens with equal logits, the one with the lower id ranks higher.
    let ranks_higher = |&(other, logit): &(Token, f32)| logit > token_logit || other < token;
    let rank = 1 + at_least(logits, || token_logit).filter(ranks_higher).count();
    let top_logits = top_k(logits, top_count, f32::NEG_INFINITY);
    let log_sum = exponentiate(isa, logits, max_logit, 1.0).ln();
    let logprob = |logit: f32| (logit - max_logit - log_sum).max(MIN_LOGPROB);
    let top = top_logits.into_iter().map(|(token, logit)| (token, logprob(logit))).collect();
    Ok(TokenLogprobs { token, logprob: logprob(token_logit), rank, top })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ties_are_ranked_by_id_and_a_nan_is_an_error() {
        let scored = logprobs(Isa::best(), &mut [0.0, 1.0, 1.0, 1.0], 3, 2).unwrap();
        let expected = 1.0 - (1.0 + 3.0 * 1f32.exp()).ln();
        assert!((scored.logprob - expected).abs() < 1e-6);
        assert_eq!(scored.rank, 3);
        assert_eq!(scored.top, [(1, scored.logprob), (2, scored.logprob)]);
        assert_eq!(logprobs(Isa::best(), &mut [0.0, f32::NAN], 0, 0), Err(logits_not_finite()));
    }
}
