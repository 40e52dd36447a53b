//! `preserve_ordering`: responses leave in the order in which their batches started.

use std::collections::BTreeMap;

/// Holds back what each batch carries until all earlier batches have finished.
pub(super) struct Order<T> {
    started: u64,
    released: u64,
    finished: BTreeMap<u64, T>,
}

impl<T> Order<T> {
    pub fn new() -> Self {
        Self { started: 0, released: 0, finished: BTreeMap::new() }
    }

    pub fn start(&mut self) -> u64 {
        self.started += 1;
        self.started
    }

    /// Batches that have finished and wait for an earlier one.
    pub fn held(&self) -> usize {
        self.finished.len()
    }

    /// Drops, in order, whatever may now be released.
    pub fn finish(&mut self, turn: u64, holds: T) {
        self.finished.insert(turn, holds);
        while self.finished.remove(&(self.released + 1)).is_some() {
            self.released += 1;
        }
    }
}
