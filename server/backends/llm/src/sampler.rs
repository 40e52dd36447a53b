//! From logits to a token. It keeps no state: a draw depends on the seed, the choice and the
//! position, and the penalties on the tokens so far.

use despina_cpu::{Isa, exponentiate, maximum};
use despina_text::{Guide, Sampling, Scored, Token};

use despina_generation::GenerateRequest;

/// Under this, dividing by the temperature could overflow.
const GREEDY_BELOW: f32 = 1e-5;
/// Long scans go by runs of this many, so that most of the work is on whole vectors.
const RUN: usize = 256;
/// How many tokens that would complete a constraint too early are passed over at one position.
const MAX_REDRAWS: usize = 64;

pub struct Sampler<'a> {
    pub isa: Isa,
    pub order: &'a GenerateRequest,
    pub choice: usize,
}

impl Sampler<'_> {
    /// Chooses what follows `tokens`. Gives `None` if no token has a finite logit, or one has NaN.
    pub fn choose(&self, tokens: &[Token], logits: &mut [f32]) -> Option<Token> {
        let sampling = &self.order.sampling;
        self.adjust(tokens, logits);
        let top = Some(maximum(self.isa, logits)).filter(|top| top.is_finite())?;
        if sampling.temperature < GREEDY_BELOW {
            return at_least(logits, || top).next().map(|(token, _)| token);
        }
        let total = exponentiate(self.isa, logits, top, sampling.temperature.recip());
        let fraction = uniform(self.order.seed, self.choice, tokens.len());
        if sampling.top_k == 0 && sampling.top_p == 1.0 && sampling.min_p == 0.0 {
            let sums: Vec<f32> = logits.chunks(RUN).map(sum).collect();
            let (run, fraction) = draw(sums.iter().copied(), fraction)?;
            let (within, _) = draw(logits.chunks(RUN).nth(run)?.iter().copied(), fraction)?;
            return Some((run * RUN + within) as Token);
        }
        let kept = filter(sampling, logits, total);
        draw(kept.iter().map(|kept| kept.1), fraction).map(|(at, _)| kept[at].0)
    }

    /// As [`Self::choose`], but gives no token after which `guide` lets nothing follow.
    pub fn choose_unfinished(
        &self,
        tokens: &[Token],
        logits: &mut [f32],
        guide: &Guide,
    ) -> Option<Token> {
        for _ in 0..=MAX_REDRAWS {
            let token = self.choose(tokens, &mut logits.to_vec())?;
            if !guide.is_completed_by(token) {
                return Some(token);
            }
            logits[token as usize] = f32::NEG_INFINITY;
        }
        None
    }

    fn adjust(&self, tokens: &[Token], logits: &mut [f32]) {
        let GenerateRequest { prompt, sampling, end_tokens, banned, .. } = self.order;
        let generated = &tokens[prompt.len()..];
        for (&token, bias) in &sampling.logit_bias {
            logits[token as usize] += bias;
        }
        if sampling.repetition_penalty != 1.0 {
            for (token, _) in counts(tokens) {
                let (logit, penalty) = (&mut logits[token], sampling.repetition_penalty);
                *logit = if *logit > 0.0 { *logit / penalty } else { *logit * penalty };
            }
        }
        if sampling.presence_penalty != 0.0 || sampling.frequency_penalty != 0.0 {
            for (token, count) in counts(generated) {
                logits[token] -=
                    sampling.presence_penalty + sampling.frequency_penalty * count as f32;
            }
        }
        let too_early = end_tokens.iter().filter(|_| generated.len() < sampling.min_tokens);
        let completing = (banned.iter().filter_map(|word| word.split_last()))
            .filter_map(|(last, before)| generated.ends_with(before).then_some(last));
        for &token in too_early.chain(completing) {
            logits.get_mut(token as usize).into_iter().for_each(|logit| *logit = f32::NEG_INFINITY);
        }
    }
}

/// A token's log-probability under the model's own logits, which this uses up.
pub fn score(isa: Isa, logits: &mut [f32], token: Token, top: usize) -> Option<Scored> {
    let highest = Some(maximum(isa, logits)).filter(|highest| highest.is_finite())?;
    let own = logits[token as usize];
    let ahead = |&(other, logit): &(Token, f32)| logit > own || other < token;
    let rank = 1 + at_least(logits, || own).filter(ahead).count();
    let best = best(logits, top, f32::NEG_INFINITY);
    let total = exponentiate(isa, logits, highest, 1.0).ln();
    // OpenAI's stand-in for a probability of zero, which JSON cannot carry.
    let logprob = |logit: f32| (logit - highest - total).max(-9999.0);
    let top = best.into_iter().map(|(token, logit)| (token, logprob(logit))).collect();
    Some(Scored { token, logprob: logprob(own), rank, top })
}

/// Applies min_p, top_k and top_p in turn to weights whose highest is 1.
fn filter(sampling: &Sampling, weights: &[f32], mut total: f32) -> Vec<(Token, f32)> {
    let &Sampling { top_k, top_p, min_p, .. } = sampling;
    let is_cut = top_k > 0 || min_p > 0.0;
    // All the tokens under this together weigh less than top_p leaves out.
    let floor =
        if is_cut { min_p } else { ((1.0 - top_p) * total / weights.len() as f32).min(1.0) };
    let mut kept = best(weights, if top_k > 0 { top_k } else { usize::MAX }, floor);
    if is_cut {
        total = kept.iter().map(|kept| f64::from(kept.1)).sum::<f64>() as f32;
    }
    let mut left = f64::from(top_p) * f64::from(total);
    let crossing = kept.iter().position(|kept| {
        left -= f64::from(kept.1);
        left <= 0.0
    });
    kept.truncate(crossing.filter(|_| top_p < 1.0).map_or(usize::MAX, |at| at + 1));
    kept
}

/// The `count` highest of the values from `floor` up, in order. Of equals, the lower id comes first.
fn best(values: &[f32], count: usize, floor: f32) -> Vec<(Token, f32)> {
    let order = |a: &(Token, f32), b: &(Token, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    let (mut kept, floor) = (Vec::new(), std::cell::Cell::new(floor));
    for candidate in at_least(if count == 0 { &[] } else { values }, || floor.get()) {
        kept.push(candidate);
        if kept.len() > count.saturating_mul(2) {
            floor.set(kept.select_nth_unstable_by(count - 1, order).1.1);
            kept.truncate(count);
        }
    }
    kept.sort_unstable_by(order);
    kept.truncate(count);
    kept
}

fn at_least(values: &[f32], floor: impl Fn() -> f32 + Copy) -> impl Iterator<Item = (Token, f32)> {
    let runs = (0..).step_by(RUN).zip(values.chunks(RUN)).filter(move |(_, run)| {
        let floor = floor();
        run.iter().fold(false, |any, &value| any | (value >= floor))
    });
    runs.flat_map(|(first, run)| (first..).zip(run.iter().copied()))
        .filter(move |at| at.1 >= floor())
}

fn sum(values: &[f32]) -> f32 {
    let mut lanes = [0.0; 16];
    for vector in values.chunks(16) {
        lanes.iter_mut().zip(vector).for_each(|(lane, value)| *lane += value);
    }
    lanes.iter().sum()
}

/// The weight that a `fraction` of their sum falls in, and how far into it. Never one of 0.
fn draw(weights: impl Iterator<Item = f32> + Clone, fraction: f64) -> Option<(usize, f64)> {
    let weights = weights.map(f64::from);
    let (mut left, mut last) = (fraction * weights.clone().sum::<f64>(), None);
    for (at, weight) in weights.enumerate().filter(|(_, weight)| *weight > 0.0) {
        last = Some((at, (left / weight).min(1.0)));
        if left < weight {
            break;
        }
        left -= weight;
    }
    last
}

/// From 0 up to 1. A seed's answers are kept from release to release, so this must not change.
fn uniform(seed: u64, choice: usize, position: usize) -> f64 {
    // A step of SplitMix64.
    let mix = |state: u64| {
        let state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let state = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let state = (state ^ state >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        state ^ state >> 31
    };
    (mix(mix(mix(seed) ^ choice as u64) ^ position as u64) >> 11) as f64 / (1u64 << 53) as f64
}

fn counts(tokens: &[Token]) -> Vec<(usize, usize)> {
    let mut sorted = tokens.to_vec();
    sorted.sort_unstable();
    sorted.chunk_by(|a, b| a == b).map(|same| (same[0] as usize, same.len())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of draws that each of four tokens gets, which the model gives 50, 25, 15 and 10%.
    #[track_caller]
    fn check(sampling: Sampling, generated: &[Token], expected: [f32; 4]) {
        const DRAWS: u64 = 4000;
        // Spread out, so that they lie in different runs.
        let place = |token: Token| token * 200;
        let logit_bias =
            sampling.logit_bias.iter().map(|(&token, &bias)| (place(token), bias)).collect();
        let mut order = GenerateRequest::of(vec![place(3)], Sampling { logit_bias, ..sampling });
        (order.end_tokens, order.banned) = (vec![place(0)], vec![vec![place(2), place(1)]]);
        let tokens = Vec::from_iter([3].iter().chain(generated).map(|&token| place(token)));
        let mut shares = [0.0; 4];
        for seed in 0..DRAWS {
            let mut logits = vec![f32::NEG_INFINITY; 700];
            (0..)
                .zip([0.5f32, 0.25, 0.15, 0.1])
                .for_each(|(at, share)| logits[at * 200] = share.ln());
            order.seed = seed;
            let sampler = Sampler { isa: Isa::best(), order: &order, choice: 0 };
            shares[sampler.choose(&tokens, &mut logits).unwrap() as usize / 200] +=
                1.0 / DRAWS as f32;
        }
        let total: f32 = expected.iter().sum();
        for (share, expected) in shares.iter().zip(expected) {
            let slack = if expected == 0.0 { 0.0 } else { 0.025 };
            assert!((share - expected / total).abs() <= slack, "{shares:?}");
        }
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        let plain = Sampling::default;
        check(plain(), &[], [50.0, 25.0, 15.0, 10.0]);
        check(Sampling { temperature: 0.0, ..plain() }, &[], [1.0, 0.0, 0.0, 0.0]);
        check(Sampling { temperature: 0.5, ..plain() }, &[], [2500.0, 625.0, 225.0, 100.0]);
        check(Sampling { top_k: 3, ..plain() }, &[], [50.0, 25.0, 15.0, 0.0]);
        check(Sampling { top_p: 0.6, ..plain() }, &[], [50.0, 25.0, 0.0, 0.0]);
        check(Sampling { top_p: 0.0, ..plain() }, &[], [1.0, 0.0, 0.0, 0.0]);
        check(Sampling { top_k: 2, top_p: 0.6, ..plain() }, &[], [1.0, 0.0, 0.0, 0.0]);
        check(Sampling { min_p: 0.25, ..plain() }, &[], [50.0, 25.0, 15.0, 0.0]);
    }

    #[test]
    fn penalties_and_bans_change_the_tokens_that_they_are_about() {
        let (plain, half) = (Sampling::default, 2f32.ln());
        check(Sampling { presence_penalty: half, ..plain() }, &[0, 0], [25.0, 25.0, 15.0, 10.0]);
        check(Sampling { frequency_penalty: half, ..plain() }, &[0, 0], [12.5, 25.0, 15.0, 10.0]);
        check(Sampling { repetition_penalty: 2.0, ..plain() }, &[0, 0], [25.0, 25.0, 15.0, 1.0]);
        check(
            Sampling { logit_bias: [(3, half)].into(), ..plain() },
            &[],
            [50.0, 25.0, 15.0, 20.0],
        );
        check(Sampling { min_tokens: 2, ..plain() }, &[1], [0.0, 25.0, 15.0, 10.0]);
        check(Sampling { min_tokens: 2, ..plain() }, &[1, 2], [50.0, 0.0, 15.0, 10.0]);
    }

    #[test]
    fn a_score_ranks_ties_by_id_and_a_nan_gives_none() {
        let scored = score(Isa::best(), &mut [0.0, 1.0, 1.0, 1.0], 3, 2).unwrap();
        let expected = 1.0 - (1.0 + 3.0 * 1f32.exp()).ln();
        assert!((scored.logprob - expected).abs() < 1e-6);
        assert_eq!((scored.rank, scored.top), (3, vec![(1, scored.logprob), (2, scored.logprob)]));
        assert_eq!(score(Isa::best(), &mut [0.0, f32::NAN], 0, 0), None);
    }
}
