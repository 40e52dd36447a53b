//! Describes the draws that a device can make, and completes the tokens that it returns.
//!
//! A device rounds otherwise than the host does. So where a token is drawn depends only on the
//! options that shape the distribution, and never on the batch or on log-probabilities.

use despina_cpu::Isa;
use despina_engine::Draw;
use despina_generation::GenerateRequest;
use despina_tensor::Result;
use despina_text::Token;

use super::{
    logprobs::logprobs,
    output::{SampledToken, logits_not_finite},
    sampler::{GREEDY_BELOW, has_filter, uniform},
};

/// Returns how to draw the token that follows `length` tokens of a choice, or `None` if the draw
/// needs something that only the host's sampler has.
pub fn device_draw(request: &GenerateRequest, choice: usize, length: usize) -> Option<Draw> {
    let sampling = &request.sampling;
    let is_greedy = sampling.temperature < GREEDY_BELOW;
    let changes_logits = request.grammar.is_some()
        || !request.banned.is_empty()
        || !sampling.logit_bias.is_empty()
        || sampling.repetition_penalty != 1.0
        || sampling.presence_penalty != 0.0
        || sampling.frequency_penalty != 0.0;
    if changes_logits || (!is_greedy && has_filter(sampling)) {
        return None;
    }
    let may_end = length - request.prompt.len() >= sampling.min_tokens;
    let excluded = if may_end { &[] } else { &request.end_tokens[..] };
    (excluded.len() <= Draw::MAX_EXCLUDED).then(|| Draw {
        temperature: if is_greedy { 0.0 } else { sampling.temperature },
        fraction: uniform(request.seed, choice, length),
        excluded: excluded.to_vec(),
        needs_logits: request.scores().is_some(),
    })
}

/// Adds its log-probabilities to the outcome of a [`device_draw`], if the request needs them.
pub fn drawn_token(
    isa: Isa,
    request: &GenerateRequest,
    token: Option<Token>,
    logits: Option<&mut [f32]>,
) -> Result<SampledToken> {
    let token = token.ok_or_else(logits_not_finite)?;
    let score = |(logits, top_count)| logprobs(isa, logits, token, top_count);
    let logprobs = logits.zip(request.scores()).map(score).transpose()?;
    Ok(SampledToken { token, logprobs, is_last: false })
}

#[cfg(test)]
mod tests {
    use despina_text::SamplingParams;

    use super::*;

    /// Plans the draw after a prompt of one token and two generated ones.
    fn plan(sampling: SamplingParams, end_tokens: &[Token]) -> Option<Draw> {
        let mut request = GenerateRequest::of(vec![1], sampling);
        request.end_tokens = end_tokens.to_vec();
        device_draw(&request, 0, 3)
    }

    #[test]
    fn only_greedy_and_plain_draws_go_to_the_device() {
        let plain = SamplingParams::default;
        let is_planned = |sampling| plan(sampling, &[]).is_some();
        assert!(is_planned(plain()));
        assert!(is_planned(SamplingParams { logprobs: Some(2), ..plain() }));
        assert!(is_planned(SamplingParams { temperature: 0.0, top_k: 5, ..plain() }));
        assert!(!is_planned(SamplingParams { top_k: 5, ..plain() }));
        assert!(!is_planned(SamplingParams { top_p: 0.9, ..plain() }));
        assert!(!is_planned(SamplingParams { min_p: 0.1, ..plain() }));
        assert!(!is_planned(SamplingParams { presence_penalty: 0.1, ..plain() }));
        assert!(!is_planned(SamplingParams { frequency_penalty: 0.1, ..plain() }));
        assert!(!is_planned(SamplingParams { repetition_penalty: 1.1, ..plain() }));
        assert!(!is_planned(SamplingParams { logit_bias: [(3, 1.0)].into(), ..plain() }));
    }

    #[test]
    fn end_tokens_are_excluded_until_min_tokens_if_they_are_few() {
        let excluded = |min_tokens, end_tokens: &[Token]| {
            let sampling = SamplingParams { min_tokens, ..SamplingParams::default() };
            plan(sampling, end_tokens).map(|draw| draw.excluded)
        };
        assert_eq!(excluded(3, &[7, 9]), Some(vec![7, 9]));
        assert_eq!(excluded(2, &[7]), Some(vec![]));
        assert_eq!(excluded(3, &[7; Draw::MAX_EXCLUDED + 1]), None);
    }
}
