//! How many sequences each group has.

use std::collections::HashMap;

use super::Entry;

#[derive(Default)]
pub struct Shares {
    counts: HashMap<u64, usize>,
    /// The sequences that are in no group.
    lone: usize,
    total: usize,
}

impl Shares {
    pub(super) fn of<'a, T: 'a>(entries: impl IntoIterator<Item = &'a Entry<T>>) -> Self {
        let mut shares = Self::default();
        entries.into_iter().for_each(|entry| shares.add(entry.group));
        shares
    }

    pub fn add(&mut self, group: Option<u64>) {
        self.total += 1;
        match group {
            Some(group) => *self.counts.entry(group).or_default() += 1,
            None => self.lone += 1,
        }
    }

    pub fn count(&self, group: Option<u64>) -> usize {
        group.and_then(|group| self.counts.get(&group)).copied().unwrap_or(0)
    }

    /// Whether a group that has `count` should get another, where `places` can run at once. Beyond
    /// those, it gets only what the scheduler would take from a larger group.
    pub fn have_room(&self, count: usize, places: usize) -> bool {
        let groups = self.counts.len() + self.lone + usize::from(count == 0);
        self.total < places || count < places / groups
    }
}
