//! Implements `preserve_ordering`: responses leave in the order in which their batches started.

use std::collections::BTreeMap;

/// Keeps a value for each finished batch until all earlier batches have finished, and then drops
/// it. The value is the holds on the batch's responses, so dropping it lets those responses leave.
pub(super) struct ResponseOrder<T> {
    /// The number of the batch that started last. Batches are numbered from 1.
    last_started: u64,
    last_released: u64,
    /// The batches that have finished and wait for an earlier one, by their numbers.
    finished: BTreeMap<u64, T>,
}

impl<T> ResponseOrder<T> {
    pub fn new() -> Self {
        Self { last_started: 0, last_released: 0, finished: BTreeMap::new() }
    }

    /// Returns the number of a batch that is about to start.
    pub fn start(&mut self) -> u64 {
        self.last_started += 1;
        self.last_started
    }

    /// Returns how many batches have finished and wait for an earlier one.
    pub fn held(&self) -> usize {
        self.finished.len()
    }

    /// Notes that a batch has finished, and drops, in order, the holds that may now be released.
    pub fn finish(&mut self, number: u64, holds: T) {
        self.finished.insert(number, holds);
        while let Some(holds) = self.finished.remove(&(self.last_released + 1)) {
            drop(holds);
            self.last_released += 1;
        }
    }
}
