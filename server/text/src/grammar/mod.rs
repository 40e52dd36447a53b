//! Holds an answer to a [`Constraint`], with llguidance.
//!
//! llguidance cannot be stopped while it compiles, and a small constraint can keep it busy for hours.
//! So [`queue`] first gives each new grammar a [`trial`] in a child process, which can be killed.
//! [`compiler`] makes the [`Grammar`], and each answer follows that with a [`Guide`].

mod compilation;
mod compiler;
mod guide;
mod queue;
pub mod trial;

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, OnceLock, Weak},
};

use despina_base::Tenant;
use despina_tensor::Result;
use parking_lot::Mutex;

pub use self::{
    compilation::Compilation,
    compiler::Grammar,
    guide::{Guide, Interrupt},
};
use self::{compilation::Job, compiler::Compiler, trial::Sample};
use crate::{Constraint, Language, screening};

const MAX_CACHED_GRAMMARS: usize = 32;
const MAX_CACHED_BYTES: usize = 64 << 20;

/// A model's compiler, which is made when it is first needed, and its grammars.
#[derive(Default)]
pub struct Grammars {
    compiler: OnceLock<Result<Compiler>>,
    sample: OnceLock<Sample>,
    cache: Mutex<Cache>,
}

#[derive(Default)]
struct Cache {
    /// Every grammar that a request or `latest` holds, compiled or not, by the hash of its text.
    held: HashMap<blake3::Hash, Weak<Job>>,
    /// From the least recently used on, each with its size.
    latest: VecDeque<(Arc<Job>, usize)>,
}

impl Language {
    /// Begins to compile a constraint, unless that has been done. Reading it takes milliseconds.
    pub fn compile(
        self: &Arc<Self>,
        constraint: &Constraint,
        tenant: Tenant,
    ) -> Result<Compilation> {
        let lark = constraint.to_lark()?;
        // The time of an answer shows whether its grammar was cached, so each tenant has its own.
        let key =
            blake3::Hasher::new().update(&tenant.cache_scope()).update(lark.as_bytes()).finalize();
        if let Some(job) = self.grammars.cache.lock().find(key) {
            return Ok(Compilation(job));
        }
        screening::lark(&lark)?;
        let mut cache = self.grammars.cache.lock();
        if let Some(job) = cache.find(key) {
            return Ok(Compilation(job));
        }
        let job = Arc::new(Job::new(lark));
        cache.insert(key, &job);
        drop(cache);
        queue::submit(self, &job);
        Ok(Compilation(job))
    }
}

impl Cache {
    fn find(&mut self, key: blake3::Hash) -> Option<Arc<Job>> {
        let job = self.held.get(&key)?.upgrade().filter(|job| !job.has_failed())?;
        let at = self.latest.iter().position(|(kept, _)| Arc::ptr_eq(kept, &job));
        let entry = at.and_then(|at| self.latest.remove(at));
        self.latest.extend(entry);
        Some(job)
    }

    fn insert(&mut self, key: blake3::Hash, job: &Arc<Job>) {
        if self.held.len() == self.held.capacity() {
            self.held.retain(|_, job| job.strong_count() > 0);
        }
        self.held.insert(key, Arc::downgrade(job));
    }

    /// Keeps a compiled grammar beyond its requests, unless it would push out most of the others.
    fn keep(&mut self, job: &Arc<Job>, byte_size: usize) {
        if byte_size > MAX_CACHED_BYTES / 2 {
            return;
        }
        self.latest.push_back((Arc::clone(job), byte_size));
        while self.latest.len() > MAX_CACHED_GRAMMARS
            || self.latest.iter().map(|(_, size)| size).sum::<usize>() > MAX_CACHED_BYTES
        {
            self.latest.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which of the grammars of these sizes are found once their requests have gone.
    fn kept(sizes: &[usize]) -> Vec<usize> {
        let key = |at: usize| blake3::hash(&at.to_le_bytes());
        let mut cache = Cache::default();
        for (at, &byte_size) in sizes.iter().enumerate() {
            let job = Arc::new(Job::new(String::new()));
            cache.insert(key(at), &job);
            cache.keep(&job, byte_size);
        }
        (0..sizes.len()).filter(|&at| cache.find(key(at)).is_some()).collect()
    }

    // Exceeds the limit "Compiled constraints that a model keeps".
    #[test]
    fn the_cache_drops_the_oldest_by_count_and_by_bytes() {
        assert_eq!(kept(&[1; 40]), Vec::from_iter(8..40));
        assert_eq!(kept(&[20 << 20; 5]), [2, 3, 4]);
        assert_eq!(kept(&[1, 60 << 20, 1]), [0, 2]);
    }
}
