//! Draws a token from logits, under a request's sampling parameters.
//!
//! The sampler keeps no state. A draw depends only on the seed, the choice and the position, and
//! the penalties only on the tokens so far. So pre-emption and draft tokens cannot change an answer.

use despina_cpu::{Isa, exponentiate, maximum};
use despina_generation::GenerateRequest;
use despina_text::{GrammarMatcher, SamplingParams, Token};

use super::top_k::{self, BLOCK, at_least};

/// A temperature under this means greedy decoding, since dividing by it could overflow.
pub(super) const GREEDY_BELOW: f32 = 1e-5;
/// The most tokens that are passed over at one position because they would complete a constraint
/// before `min_tokens`.
const MAX_REDRAWS: usize = 64;

/// Samples for one choice of a request.
pub struct Sampler<'a> {
    pub isa: Isa,
    pub request: &'a GenerateRequest,
    pub choice: usize,
}

impl Sampler<'_> {
    /// Draws the token that follows `tokens`, and overwrites `logits`. Returns `None` if no token
    /// has a finite logit, or if one has NaN.
    pub fn sample(&self, tokens: &[Token], logits: &mut [f32]) -> Option<Token> {
        let sampling = &self.request.sampling;
        self.apply_penalties(tokens, logits);
        let max_logit = maximum(self.isa, logits);
        if !max_logit.is_finite() {
            return None;
        }
        if sampling.temperature < GREEDY_BELOW {
            return at_least(logits, || max_logit).next().map(|(token, _)| token);
        }
        // This is a softmax without the final division, so the highest weight is 1.
        let total = exponentiate(self.isa, logits, max_logit, sampling.temperature.recip());
        let weights = &*logits;
        let fraction = uniform(self.request.seed, self.choice, tokens.len());
        if !has_filter(sampling) {
            // Drawing a block, and then a token in it, avoids a serial sum over the vocabulary.
            let block_sums: Vec<f32> = weights.chunks(BLOCK).map(sum).collect();
            let (block, fraction) = draw(block_sums.iter().copied(), fraction)?;
            let (offset, _) = draw(weights.chunks(BLOCK).nth(block)?.iter().copied(), fraction)?;
            return Some((block * BLOCK + offset) as Token);
        }
        let kept = apply_filters(sampling, weights, total);
        let (index, _) = draw(kept.iter().map(|&(_, weight)| weight), fraction)?;
        let (token, _) = kept[index];
        Some(token)
    }

    /// Draws as [`Self::sample`] does, but never a token that would complete `matcher`'s grammar.
    pub fn sample_without_completing(
        &self,
        tokens: &[Token],
        logits: &mut [f32],
        matcher: &GrammarMatcher,
    ) -> Option<Token> {
        for _ in 0..=MAX_REDRAWS {
            let token = self.sample(tokens, &mut logits.to_vec())?;
            if !matcher.is_completed_by(token) {
                return Some(token);
            }
            logits[token as usize] = f32::NEG_INFINITY;
        }
        None
    }

    /// Applies `logit_bias`, the three penalties, `min_tokens` and `bad_words` to the logits.
    fn apply_penalties(&self, tokens: &[Token], logits: &mut [f32]) {
        let GenerateRequest { prompt, sampling, end_tokens, banned, .. } = self.request;
        let generated = &tokens[prompt.len()..];
        for (&token, bias) in &sampling.logit_bias {
            logits[token as usize] += bias;
        }
        // The repetition penalty covers the prompt too, and the other two penalties do not.
        if sampling.repetition_penalty != 1.0 {
            let penalty = sampling.repetition_penalty;
            for (token, _) in count_tokens(tokens) {
                let logit = &mut logits[token];
                *logit = if *logit > 0.0 { *logit / penalty } else { *logit * penalty };
            }
        }
        if sampling.presence_penalty != 0.0 || sampling.frequency_penalty != 0.0 {
            for (token, count) in count_tokens(generated) {
                logits[token] -=
                    sampling.presence_penalty + sampling.frequency_penalty * count as f32;
            }
        }
        if generated.len() < sampling.min_tokens {
            for &token in end_tokens {
                forbid(logits, token);
            }
        }
        for word in banned {
            if let Some((&last, beginning)) = word.split_last()
                && generated.ends_with(beginning)
            {
                forbid(logits, last);
            }
        }
    }
}

/// Returns whether `top_k`, `top_p` or `min_p` is set.
pub(super) fn has_filter(sampling: &SamplingParams) -> bool {
    sampling.top_k != 0 || sampling.top_p != 1.0 || sampling.min_p != 0.0
}

/// Rules out a token, unless it is one that the model has no logit for.
fn forbid(logits: &mut [f32], token: Token) {
    if let Some(logit) = logits.get_mut(token as usize) {
        *logit = f32::NEG_INFINITY;
    }
}

/// Applies `min_p`, `top_k` and `top_p` in turn to weights whose highest is 1 and whose sum is
/// `total`. Returns the tokens that are left with their weights, from the highest down.
fn apply_filters(sampling: &SamplingParams, weights: &[f32], mut total: f32) -> Vec<(Token, f32)> {
    let &SamplingParams { top_k, top_p, min_p, .. } = sampling;
    let filters_before_top_p = top_k > 0 || min_p > 0.0;
    let floor = if filters_before_top_p {
        min_p
    } else {
        // All the tokens under this floor together weigh less than `top_p` leaves out.
        ((1.0 - top_p) * total / weights.len() as f32).min(1.0)
    };
    let max_kept = if top_k > 0 { top_k } else { usize::MAX };
    let mut kept = top_k::top_k(weights, max_kept, floor);
    if filters_before_top_p {
        total = kept.iter().map(|&(_, weight)| f64::from(weight)).sum::<f64>() as f32;
    }
    if top_p < 1.0 {
        let mut missing_weight = f64::from(top_p) * f64::from(total);
        let last_needed = kept.iter().position(|&(_, weight)| {
            missing_weight -= f64::from(weight);
            missing_weight <= 0.0
        });
        if let Some(index) = last_needed {
            kept.truncate(index + 1);
        }
    }
    kept
}

/// Adds values up in 16 lanes, so that the compiler can vectorise the sum.
fn sum(values: &[f32]) -> f32 {
    let mut lanes = [0.0; 16];
    for vector in values.chunks(16) {
        for (lane, value) in lanes.iter_mut().zip(vector) {
            *lane += value;
        }
    }
    lanes.iter().sum()
}

/// Lays the weights end to end, and finds the point at `fraction` of their length. Returns the index
/// of the weight there, and how far into that weight the point lies, from 0 to 1. A weight of 0 is
/// never drawn.
fn draw(weights: impl Iterator<Item = f32> + Clone, fraction: f64) -> Option<(usize, f64)> {
    let weights = weights.map(f64::from);
    let mut remaining = fraction * weights.clone().sum::<f64>();
    // If rounding carries the point past the end, the last weight is drawn.
    let mut drawn = None;
    for (index, weight) in weights.enumerate().filter(|(_, weight)| *weight > 0.0) {
        drawn = Some((index, (remaining / weight).min(1.0)));
        if remaining < weight {
            break;
        }
        remaining -= weight;
    }
    drawn
}

/// Returns a random number from 0 up to 1. A seed gives the same answers in every release, so this
/// function must not change.
pub(super) fn uniform(seed: u64, choice: usize, position: usize) -> f64 {
    // This is one step of SplitMix64.
    let mix = |state: u64| {
        let state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let state = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let state = (state ^ state >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        state ^ state >> 31
    };
    let bits = mix(mix(mix(seed) ^ choice as u64) ^ position as u64);
    (bits >> 11) as f64 / (1u64 << 53) as f64
}

/// Returns each distinct token, as an index of the logits, with the number of times that it occurs.
fn count_tokens(tokens: &[Token]) -> Vec<(usize, usize)> {
    let mut sorted = tokens.to_vec();
    sorted.sort_unstable();
    sorted.chunk_by(|a, b| a == b).map(|same| (same[0] as usize, same.len())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks the share of draws that each of four tokens gets, against the `expected` weights.
    ///
    /// The model gives the tokens 50, 25, 15 and 10%. The prompt is token 3, token 0 ends an answer,
    /// and the word that consists of tokens 2 and 1 is banned.
    #[track_caller]
    fn check(sampling: SamplingParams, generated: &[Token], expected: [f32; 4]) {
        const DRAWS: u64 = 4000;
        // The ids are spread out, so that they do not all lie in one block.
        let id = |token: Token| token * 200;
        let logit_bias =
            sampling.logit_bias.iter().map(|(&token, &bias)| (id(token), bias)).collect();
        let mut request =
            GenerateRequest::of(vec![id(3)], SamplingParams { logit_bias, ..sampling });
        request.end_tokens = vec![id(0)];
        request.banned = vec![vec![id(2), id(1)]];
        let tokens: Vec<_> = [3].iter().chain(generated).map(|&token| id(token)).collect();
        let mut shares = [0.0; 4];
        for seed in 0..DRAWS {
            let mut logits = vec![f32::NEG_INFINITY; 700];
            for (token, probability) in (0..).zip([0.5f32, 0.25, 0.15, 0.1]) {
                logits[id(token) as usize] = probability.ln();
            }
            request.seed = seed;
            let sampler = Sampler { isa: Isa::best(), request: &request, choice: 0 };
            let drawn = sampler.sample(&tokens, &mut logits).unwrap();
            shares[drawn as usize / 200] += 1.0 / DRAWS as f32;
        }
        let total: f32 = expected.iter().sum();
        for (share, expected) in shares.iter().zip(expected) {
            let slack = if expected == 0.0 { 0.0 } else { 0.025 };
            assert!((share - expected / total).abs() <= slack, "{shares:?}");
        }
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        let plain = SamplingParams::default;
        check(plain(), &[], [50.0, 25.0, 15.0, 10.0]);
        check(SamplingParams { temperature: 0.0, ..plain() }, &[], [1.0, 0.0, 0.0, 0.0]);
        check(SamplingParams { temperature: 0.5, ..plain() }, &[], [2500.0, 625.0, 225.0, 100.0]);
        check(SamplingParams { top_k: 3, ..plain() }, &[], [50.0, 25.0, 15.0, 0.0]);
        check(SamplingParams { top_p: 0.6, ..plain() }, &[], [50.0, 25.0, 0.0, 0.0]);
        check(SamplingParams { top_p: 0.0, ..plain() }, &[], [1.0, 0.0, 0.0, 0.0]);
        check(SamplingParams { top_k: 2, top_p: 0.6, ..plain() }, &[], [1.0, 0.0, 0.0, 0.0]);
        check(SamplingParams { min_p: 0.25, ..plain() }, &[], [50.0, 25.0, 15.0, 0.0]);
    }

    #[test]
    fn penalties_and_bans_change_the_tokens_that_they_are_about() {
        let plain = SamplingParams::default;
        // A penalty of this size halves a token's weight.
        let half = 2f32.ln();
        check(
            SamplingParams { presence_penalty: half, ..plain() },
            &[0, 0],
            [25.0, 25.0, 15.0, 10.0],
        );
        check(
            SamplingParams { frequency_penalty: half, ..plain() },
            &[0, 0],
            [12.5, 25.0, 15.0, 10.0],
        );
        check(
            SamplingParams { repetition_penalty: 2.0, ..plain() },
            &[0, 0],
            [25.0, 25.0, 15.0, 1.0],
        );
        check(
            SamplingParams { logit_bias: [(3, half)].into(), ..plain() },
            &[],
            [50.0, 25.0, 15.0, 20.0],
        );
        check(SamplingParams { min_tokens: 2, ..plain() }, &[1], [0.0, 25.0, 15.0, 10.0]);
        check(SamplingParams { min_tokens: 2, ..plain() }, &[1, 2], [50.0, 0.0, 15.0, 10.0]);
    }
}
