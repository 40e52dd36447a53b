//! One model's grammars, so that requests with equal constraints share one compilation.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Weak},
};

use super::compilation::CompileJob;

const MAX_CACHED_GRAMMARS: usize = 32;
const MAX_CACHED_BYTES: usize = 64 << 20;

/// Finds every grammar that a request holds, and keeps the most recently used after their requests
/// have ended.
#[derive(Default)]
pub struct GrammarCache {
    /// Every grammar that a request or `recent` holds, compiled or not, by the hash of its text.
    by_hash: HashMap<blake3::Hash, Weak<CompileJob>>,
    /// The compiled grammars that are kept, each with its size, from the least recently used on.
    recent: VecDeque<(Arc<CompileJob>, usize)>,
}

impl GrammarCache {
    /// Returns the job for a grammar, unless that job has failed, and notes the grammar as used.
    pub fn find(&mut self, key: blake3::Hash) -> Option<Arc<CompileJob>> {
        let job = self.by_hash.get(&key)?.upgrade().filter(|job| !job.has_failed())?;
        let position = self.recent.iter().position(|(kept, _)| Arc::ptr_eq(kept, &job));
        if let Some(entry) = position.and_then(|position| self.recent.remove(position)) {
            self.recent.push_back(entry);
        }
        Some(job)
    }

    /// Lets a job be found for as long as something else holds it.
    pub fn insert(&mut self, key: blake3::Hash, job: &Arc<CompileJob>) {
        // Dead entries are removed only when the table would otherwise grow.
        if self.by_hash.len() == self.by_hash.capacity() {
            self.by_hash.retain(|_, job| job.strong_count() > 0);
        }
        self.by_hash.insert(key, Arc::downgrade(job));
    }

    /// Keeps a compiled grammar beyond its requests, unless it would push out most of the others.
    pub fn keep(&mut self, job: &Arc<CompileJob>, byte_size: usize) {
        if byte_size > MAX_CACHED_BYTES / 2 {
            return;
        }
        self.recent.push_back((Arc::clone(job), byte_size));
        while self.recent.len() > MAX_CACHED_GRAMMARS || self.kept_bytes() > MAX_CACHED_BYTES {
            self.recent.pop_front();
        }
    }

    fn kept_bytes(&self) -> usize {
        self.recent.iter().map(|(_, byte_size)| byte_size).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Caches grammars of these sizes, and returns which are found once their requests have ended.
    fn kept(sizes: &[usize]) -> Vec<usize> {
        let key = |index: usize| blake3::hash(&index.to_le_bytes());
        let mut cache = GrammarCache::default();
        for (index, &byte_size) in sizes.iter().enumerate() {
            let job = Arc::new(CompileJob::new(String::new()));
            cache.insert(key(index), &job);
            cache.keep(&job, byte_size);
        }
        (0..sizes.len()).filter(|&index| cache.find(key(index)).is_some()).collect()
    }

    // Exceeds the limit "Compiled constraints that a model keeps".
    #[test]
    fn the_cache_drops_the_oldest_by_count_and_by_bytes() {
        assert_eq!(kept(&[1; 40]), (8..40).collect::<Vec<_>>());
        assert_eq!(kept(&[20 << 20; 5]), [2, 3, 4]);
        assert_eq!(kept(&[1, 60 << 20, 1]), [0, 2]);
    }
}
