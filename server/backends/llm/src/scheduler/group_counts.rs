//! Counts the sequences of each group, so that the batch can be shared fairly between groups.

use std::collections::HashMap;

use super::sequence::ScheduledSequence;

/// The number of sequences that each group has.
#[derive(Default)]
pub struct GroupCounts {
    counts: HashMap<u64, usize>,
    /// The number of sequences that are in no group. Each is like a group of one.
    ungrouped: usize,
    total: usize,
}

impl GroupCounts {
    pub(super) fn of<'a, T: 'a>(
        sequences: impl IntoIterator<Item = &'a ScheduledSequence<T>>,
    ) -> Self {
        let mut counts = Self::default();
        for sequence in sequences {
            counts.add(sequence.group);
        }
        counts
    }

    /// Counts one more sequence of `group`.
    pub fn add(&mut self, group: Option<u64>) {
        self.total += 1;
        match group {
            Some(group) => *self.counts.entry(group).or_default() += 1,
            None => self.ungrouped += 1,
        }
    }

    /// Returns the number of sequences in `group`, which is 0 for `None`.
    pub fn count(&self, group: Option<u64>) -> usize {
        group.and_then(|group| self.counts.get(&group)).copied().unwrap_or(0)
    }

    /// Returns whether a group of `group_size` sequences should get another. Once there are
    /// `max_running` in all, a group gets only its equal share, for which the scheduler would
    /// pre-empt a larger group.
    pub fn has_room_for(&self, group_size: usize, max_running: usize) -> bool {
        let is_new_group = group_size == 0;
        let group_count = self.counts.len() + self.ungrouped + usize::from(is_new_group);
        self.total < max_running || group_size < max_running / group_count
    }
}
