//! Chooses one token's experts from its router's logits.

use despina_engine::program::Route;
use despina_models::spec::{ExpertGroups, RouterScoring};

use super::{exponentiate, maximum, scale, sigmoid};
use crate::simd::Isa;

/// One of a token's experts, and the weight of its output.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Choice {
    pub expert: usize,
    pub weight: f32,
}

/// Fills `choices` in the order of the experts' numbers. Of two that are equally good, the one with
/// the lower number is taken. `scratch` is any buffer.
pub fn choose(
    isa: Isa,
    route: &Route,
    selection_bias: Option<&[f32]>,
    logits: &[f32],
    scratch: &mut Vec<f32>,
    choices: &mut [Choice],
) {
    scratch.clear();
    scratch.extend_from_slice(logits);
    match route.scoring {
        RouterScoring::Softmax => {
            let sum = exponentiate(isa, scratch, maximum(isa, logits), 1.0);
            scale(scratch, 1.0 / sum);
        }
        RouterScoring::Sigmoid => scratch.iter_mut().for_each(|score| *score = sigmoid(*score)),
    }
    scratch.extend_from_within(..);
    let (scores, merits) = scratch.split_at_mut(logits.len());
    super::add(merits, selection_bias.unwrap_or_default());
    if let Some(groups) = route.groups {
        keep_best_groups(merits, groups);
    }
    take_best(merits, choices);
    choices.sort_unstable_by_key(|choice| choice.expert);

    let sum: f32 = choices.iter().map(|choice| scores[choice.expert]).sum();
    let divisor = if route.normalizes { sum + 1e-20 } else { 1.0 };
    for choice in choices {
        choice.weight = scores[choice.expert] / divisor * route.scale;
    }
}

/// Takes the experts of the other groups out of the running.
fn keep_best_groups(merits: &mut [f32], ExpertGroups { count, kept }: ExpertGroups) {
    let size = merits.len() / count;
    let best_two = |group: &[f32]| {
        let best = &mut [Choice::default(); 2][..size.min(2)];
        take_best(group, best);
        best.iter().map(|choice| choice.weight).sum()
    };
    let group_merits: Vec<f32> = merits.chunks_exact(size).map(best_two).collect();
    let mut best = vec![Choice::default(); kept];
    take_best(&group_merits, &mut best);
    for (index, group) in merits.chunks_exact_mut(size).enumerate() {
        if best.iter().all(|choice| choice.expert != index) {
            group.fill(f32::NEG_INFINITY);
        }
    }
}

/// Fills `best` with the indices and the values of the highest merits, from the highest down.
fn take_best(merits: &[f32], best: &mut [Choice]) {
    for (expert, &weight) in merits.iter().enumerate() {
        let mut place = expert.min(best.len());
        while place > 0 && weight > best[place - 1].weight {
            if place < best.len() {
                best[place] = best[place - 1];
            }
            place -= 1;
        }
        if place < best.len() {
            best[place] = Choice { expert, weight };
        }
    }
}
