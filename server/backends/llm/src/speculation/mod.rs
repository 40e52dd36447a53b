//! Speculative decoding. `ngram` proposes draft tokens from a sequence's own past, and `cost`
//! decides how many of them are worth a row of a step.
//!
//! A draft token only lets the token after it be sampled in the same step. It is accepted if the
//! sampler chooses it too, so speculation changes when tokens come, and never which.

mod cost;
mod ngram;

pub use self::{
    cost::{SpeculationBudget, StepCostModel},
    ngram::NgramProposer,
};

#[cfg(test)]
mod tests {
    use despina_text::Token;

    use super::*;

    /// Returns the draft tokens that would follow `text` in a step of so many rows.
    fn drafts(text: &[Token], cost_model: &StepCostModel, rows: usize) -> Vec<Token> {
        let mut proposer = NgramProposer::default();
        for length in 1..=text.len() {
            proposer.observe(&text[..length]);
        }
        let mut budget = cost_model.budget(rows);
        let proposals = proposer.propose(text).take(16);
        let worthwhile = proposals.take_while(|proposal| budget.try_add(proposal.probability));
        worthwhile.map(|proposal| proposal.token).collect()
    }

    #[test]
    fn a_copy_is_drafted_far_ahead_and_a_loop_wraps_round() {
        let cost_model = StepCostModel::default();
        let copy: Vec<_> = (0..100).chain([500]).chain(10..50).collect();
        let continuation: Vec<_> = (50..60).collect();
        assert_eq!(drafts(&copy, &cost_model, 1)[..10], continuation);
        assert_eq!(drafts(&[1, 2, 3].repeat(20), &cost_model, 1)[..5], [1, 2, 3, 1, 2]);
    }

    #[test]
    fn nothing_is_drafted_in_noise_or_in_a_step_that_is_full() {
        let cost_model = StepCostModel::default();
        let mut rng = fastrand::Rng::with_seed(1);
        let noise: Vec<_> = (0..600).map(|_| rng.u32(..40)).collect();
        let count = |length| drafts(&noise[..length], &cost_model, 1).len();
        assert!((500..600).map(count).sum::<usize>() < 5);
        assert_eq!(drafts(&[1, 2, 3].repeat(20), &cost_model, 100), [0; 0]);
    }

    #[test]
    fn fewer_tokens_are_drafted_where_rows_turn_out_to_be_costly() {
        let count = |fixed_cost: f64| {
            let mut cost_model = StepCostModel::default();
            for step in 0..99 {
                let rows = step % 5 + 1;
                cost_model.observe(rows, fixed_cost + rows as f64);
            }
            let text: Vec<_> = (0..100).chain(10..15).collect();
            drafts(&text, &cost_model, 1).len()
        };
        assert_eq!([count(0.0), count(12.0)], [0, 4]);
    }
}
