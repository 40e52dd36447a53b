//! Triton's two strategies for forming a batch from the sequences of one instance.
//!
//! Under the *direct* strategy, a sequence's slot is its row in every batch, so the model can keep
//! state by row. A row whose sequence has no step is padded. Under the *oldest* strategy, a batch
//! is simply the oldest waiting steps, and an instance may have more slots than a batch has rows.

use std::time::{Duration, Instant};

use despina_proto::{ModelSequenceBatching, model_sequence_batching::StrategyChoice};

use super::slots::ReadySlot;
use crate::scheduler::duration::capped_micros;

/// A config's strategy, with its settings.
pub(super) struct BatchStrategy {
    is_direct: bool,
    pub max_batch_size: usize,
    pub slots_per_instance: usize,
    /// The batch sizes that need not wait, in rising order. The direct strategy has at most one,
    /// which comes from `minimum_slot_utilization`.
    preferred_batch_sizes: Vec<usize>,
    max_queue_delay: Duration,
}

/// What an instance's thread should do next.
pub(super) enum NextSequenceBatch {
    /// None of the instance's sequences has a step waiting.
    Idle,
    /// The batch may still grow until this time.
    WaitUntil(Instant),
    /// For each row of the batch, the serial number of its sequence, or `None` if the row is
    /// padding.
    Run(Vec<Option<u64>>),
}

impl BatchStrategy {
    pub fn new(batching: &ModelSequenceBatching, max_batch_size: usize) -> Self {
        let default = Self {
            is_direct: true,
            max_batch_size,
            slots_per_instance: max_batch_size,
            preferred_batch_sizes: Vec::new(),
            max_queue_delay: Duration::ZERO,
        };
        match &batching.strategy_choice {
            None => default,
            Some(StrategyChoice::Direct(direct)) => {
                let min_rows = (direct.minimum_slot_utilization * max_batch_size as f32).ceil();
                Self {
                    preferred_batch_sizes: vec![min_rows as usize],
                    max_queue_delay: capped_micros(direct.max_queue_delay_microseconds),
                    ..default
                }
            }
            Some(StrategyChoice::Oldest(oldest)) => {
                let slots_per_instance = match usize::try_from(oldest.max_candidate_sequences) {
                    Ok(candidates) if candidates > 0 => candidates,
                    _ => max_batch_size,
                };
                let mut preferred_batch_sizes: Vec<usize> =
                    oldest.preferred_batch_size.iter().map(|&rows| rows as usize).collect();
                preferred_batch_sizes.sort_unstable();
                Self {
                    is_direct: false,
                    max_batch_size,
                    slots_per_instance,
                    preferred_batch_sizes,
                    max_queue_delay: capped_micros(oldest.max_queue_delay_microseconds),
                }
            }
        }
    }

    /// From now on, no batch waits to grow.
    pub fn stop_delaying(&mut self) {
        self.max_queue_delay = Duration::ZERO;
    }

    /// Decides whether a batch runs now, and assigns its rows.
    ///
    /// `batch` lists the slots whose steps fit together, from the oldest step, which arrived at
    /// `oldest_arrival`. `ready_count` is the number of the instance's slots that have a step
    /// waiting.
    pub fn decide(
        &self,
        mut batch: Vec<ReadySlot>,
        ready_count: usize,
        oldest_arrival: Instant,
        now: Instant,
    ) -> NextSequenceBatch {
        let due = oldest_arrival + self.max_queue_delay;
        let is_overdue = now >= due && !self.max_queue_delay.is_zero();
        if !is_overdue {
            // A batch from which a waiting step has been left out does not wait to grow.
            let can_grow = batch.len() == ready_count
                && ready_count < self.max_batch_size.min(self.slots_per_instance);
            match self.preferred_batch_sizes.iter().rfind(|&&size| size <= batch.len()) {
                Some(&preferred_size) if !self.is_direct => batch.truncate(preferred_size),
                None if can_grow && now < due => return NextSequenceBatch::WaitUntil(due),
                _ => {}
            }
        }
        if !self.is_direct {
            return NextSequenceBatch::Run(
                batch.into_iter().map(|slot| Some(slot.serial)).collect(),
            );
        }
        let row_count = batch.iter().map(|slot| slot.index + 1).max().unwrap_or(0);
        let mut rows = vec![None; row_count];
        for slot in batch {
            rows[slot.index] = Some(slot.serial);
        }
        NextSequenceBatch::Run(rows)
    }
}
