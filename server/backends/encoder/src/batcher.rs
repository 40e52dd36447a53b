//! Decides which inputs share a batch, within a budget of tokens. It has no thread, lock or clock.
//!
//! The requests take turns to add one input each, so a large request delays no other by more than a
//! batch.

use std::collections::VecDeque;

/// The default for `max_num_batched_tokens` on a GPU.
pub const GPU_BATCH_TOKENS: usize = 8192;

/// Returns the default for `max_num_batched_tokens` on the CPU. It is enough for each thread to have
/// several blocks of rows, and little enough for a forward pass to be short.
pub fn default_max_batch_tokens(threads: usize) -> usize {
    (192 * threads).max(768)
}

/// Forms batches from the inputs of many requests, round-robin.
#[derive(Default)]
pub struct TokenBudgetBatcher {
    /// The requests that still have inputs to run, in the order of their turns.
    queue: VecDeque<QueuedInputs>,
}

/// One input in a batch.
#[derive(Clone, Copy)]
pub struct BatchEntry {
    pub request_id: u64,
    /// The input's position among those of its request.
    pub input_index: usize,
}

/// The inputs of one request, as far as the batcher needs to know them.
struct QueuedInputs {
    request_id: u64,
    /// The number of tokens in each input.
    lengths: Vec<usize>,
    /// The index of the first input that has not been in a batch.
    next_index: usize,
}

impl TokenBudgetBatcher {
    /// Queues a request. `lengths` has the number of tokens in each input, and must not be empty.
    pub fn add(&mut self, request_id: u64, lengths: Vec<usize>) {
        self.queue.push_back(QueuedInputs { request_id, lengths, next_index: 0 });
    }

    /// Forgets the remaining inputs of a request.
    pub fn remove(&mut self, request_id: u64) {
        self.queue.retain(|queued| queued.request_id != request_id);
    }

    /// Moves to the back of the queue each request that has not started and is likely abandoned.
    /// The order is otherwise kept.
    pub fn defer_likely_abandoned(&mut self, is_likely_abandoned: impl Fn(u64) -> bool) {
        let is_deferred = |queued: &QueuedInputs| {
            queued.next_index == 0 && is_likely_abandoned(queued.request_id)
        };
        self.queue.make_contiguous().sort_by_cached_key(is_deferred);
    }

    /// Takes the next batch, which is empty if the queue is. An input that has more than
    /// `max_tokens` tokens gets a batch to itself.
    pub fn next_batch(&mut self, max_tokens: usize) -> Vec<BatchEntry> {
        let mut batch = Vec::new();
        let mut batch_tokens = 0;
        while let Some(mut queued) = self.queue.pop_front_if(|queued| {
            batch_tokens == 0 || batch_tokens + queued.lengths[queued.next_index] <= max_tokens
        }) {
            batch
                .push(BatchEntry { request_id: queued.request_id, input_index: queued.next_index });
            batch_tokens += queued.lengths[queued.next_index];
            queued.next_index += 1;
            if queued.next_index < queued.lengths.len() {
                self.queue.push_back(queued);
            }
        }
        batch
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each request is the lengths of its inputs. Each expected batch lists its inputs as (request,
    /// index), and has a budget of 10 tokens.
    #[track_caller]
    fn check(requests: &[&[usize]], expected: &[&[(u64, usize)]]) {
        let mut batcher = TokenBudgetBatcher::default();
        for (request_id, lengths) in (0..).zip(requests) {
            batcher.add(request_id, lengths.to_vec());
        }
        let batches: Vec<Vec<(u64, usize)>> = std::iter::repeat_with(|| batcher.next_batch(10))
            .take_while(|batch| !batch.is_empty())
            .map(|batch| batch.iter().map(|entry| (entry.request_id, entry.input_index)).collect())
            .collect();
        assert_eq!(batches, expected);
    }

    #[test]
    fn requests_share_batches_and_take_turns() {
        check(&[&[4, 4, 4], &[2], &[4]], &[&[(0, 0), (1, 0), (2, 0)], &[(0, 1), (0, 2)]]);
    }

    #[test]
    fn an_input_over_the_budget_goes_alone_in_its_turn() {
        check(&[&[3, 3], &[25], &[3]], &[&[(0, 0)], &[(1, 0)], &[(2, 0), (0, 1)]]);
    }
}
