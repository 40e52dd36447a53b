//! Decides which texts share a step. It has no thread, lock or clock.
//!
//! Requests give a text each by turns, so that a large one holds up no other for more than a step.

use std::collections::VecDeque;

/// Enough for each thread to have several blocks of rows, and little enough for a step to be short.
pub fn usual_budget(threads: usize) -> usize {
    (192 * threads).max(768)
}

#[derive(Default)]
pub struct Packer(VecDeque<Waiting>);

struct Waiting {
    request: u64,
    lengths: Vec<usize>,
    next: usize,
}

impl Packer {
    /// `lengths` has the tokens of each text, and is not empty.
    pub fn add(&mut self, request: u64, lengths: Vec<usize>) {
        self.0.push_back(Waiting { request, lengths, next: 0 });
    }

    pub fn remove(&mut self, request: u64) {
        self.0.retain(|waiting| waiting.request != request);
    }

    /// Puts behind the others those that have not begun, and that `is_likely_abandoned` picks.
    pub fn defer(&mut self, is_likely_abandoned: impl Fn(u64) -> bool) {
        self.0
            .make_contiguous()
            .sort_by_cached_key(|it| it.next == 0 && is_likely_abandoned(it.request));
    }

    /// Gives each text's request and its place there. A text that is over the budget goes alone.
    pub fn next(&mut self, budget: usize) -> Vec<(u64, usize)> {
        let (mut step, mut tokens) = (Vec::new(), 0);
        while let Some(mut waiting) =
            self.0.pop_front_if(|it| tokens == 0 || tokens + it.lengths[it.next] <= budget)
        {
            step.push((waiting.request, waiting.next));
            (tokens, waiting.next) = (tokens + waiting.lengths[waiting.next], waiting.next + 1);
            if waiting.next < waiting.lengths.len() {
                self.0.push_back(waiting);
            }
        }
        step
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(requests: &[&[usize]], expected: &[&[(u64, usize)]]) {
        let mut packer = Packer::default();
        (0..).zip(requests).for_each(|(request, lengths)| packer.add(request, lengths.to_vec()));
        let steps = std::iter::repeat_with(|| packer.next(10)).take_while(|step| !step.is_empty());
        assert_eq!(Vec::from_iter(steps), expected);
    }

    #[test]
    fn requests_share_steps_and_take_turns() {
        check(&[&[4, 4, 4], &[2], &[4]], &[&[(0, 0), (1, 0), (2, 0)], &[(0, 1), (0, 2)]]);
    }

    #[test]
    fn a_text_over_the_budget_goes_alone_in_its_turn() {
        check(&[&[3, 3], &[25], &[3]], &[&[(0, 0)], &[(1, 0)], &[(2, 0), (0, 1)]]);
    }
}
