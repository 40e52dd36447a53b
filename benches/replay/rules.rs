//! The routing rules that are compared. All of them see the same index of cached blocks.

use std::collections::HashMap;

use clap::ValueEnum;
use despina_cluster::router::{PromptBlocks, Reservation, Router, RoutingPolicy, WorkerIndex};

use crate::trace::BLOCK_TOKENS;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum RoutingRule {
    RoundRobin,
    /// The least sum of blocks that wait for prefill and blocks that requests hold, with this one
    Dynamo,
    Despina,
}

/// The real router, with Dynamo's rule added beside its own.
pub struct RuleRouter {
    pub inner: Router,
    pub worker_indices: Vec<WorkerIndex>,
    /// Each worker's load under Dynamo's rule. With any other rule this is empty.
    dynamo_loads: Vec<DynamoLoad>,
    /// Breaks ties under Dynamo's rule.
    random: fastrand::Rng,
}

#[derive(Clone, Default)]
struct DynamoLoad {
    prefill_tokens: u64,
    /// The blocks that running requests hold, with how many hold each. A shared block counts once.
    active_blocks: HashMap<u64, usize>,
}

impl RuleRouter {
    pub fn new(rule: RoutingRule, workers: usize) -> Self {
        let policy = if rule == RoutingRule::RoundRobin {
            RoutingPolicy::RoundRobin
        } else {
            RoutingPolicy::Kv
        };
        let mut inner = Router::new(policy, BLOCK_TOKENS, 1);
        let worker_indices: Vec<_> = (0..workers).filter_map(|_| inner.add_worker()).collect();
        for &index in &worker_indices {
            inner.reset_cache(index, true);
        }
        let dynamo_workers = if rule == RoutingRule::Dynamo { workers } else { 0 };
        let dynamo_loads = vec![DynamoLoad::default(); dynamo_workers];
        Self { inner, worker_indices, dynamo_loads, random: fastrand::Rng::with_seed(1) }
    }

    /// Chooses a worker for a prompt, and adds the prompt to that worker's load.
    pub fn reserve(&mut self, prompt: PromptBlocks<'_>) -> Reservation {
        let uncached = self.inner.uncached_tokens(prompt);
        let dynamo_cost = |(worker, load): (usize, &DynamoLoad)| {
            let shared =
                prompt.block_hashes.partition_point(|block| load.active_blocks.contains_key(block));
            let decode_blocks = load.active_blocks.len() + prompt.block_hashes.len() - shared;
            let tokens =
                load.prefill_tokens as usize + uncached[worker] + decode_blocks * BLOCK_TOKENS;
            (tokens, self.random.u32(..), worker)
        };
        let index = match self.dynamo_loads.iter().enumerate().map(dynamo_cost).min() {
            Some((.., worker)) => self.worker_indices[worker],
            None => self.inner.choose(&uncached, |_| true).expect("there are workers"),
        };
        let uncached_tokens = uncached[index.get()];
        if let Some(load) = self.dynamo_loads.get_mut(index.get()) {
            load.prefill_tokens += uncached_tokens as u64;
            for &block in prompt.block_hashes {
                *load.active_blocks.entry(block).or_default() += 1;
            }
        }
        self.inner.reserve(index, prompt, uncached_tokens, uncached_tokens)
    }

    /// Notes that a request has its first token, so that its prompt no longer waits for prefill.
    pub fn mark_prefill_complete(&mut self, reservation: &mut Reservation) {
        if let Some(load) = self.dynamo_loads.get_mut(reservation.worker.get()) {
            load.prefill_tokens -= reservation.load.prefill_tokens;
        }
        self.inner.mark_prefill_complete(reservation);
    }

    /// Notes that a request has ended.
    pub fn release(&mut self, mut reservation: Reservation, block_hashes: &[u64]) {
        if let Some(load) = self.dynamo_loads.get_mut(reservation.worker.get()) {
            for block in block_hashes {
                let holders = load.active_blocks.remove(block).unwrap_or(1) - 1;
                if holders > 0 {
                    load.active_blocks.insert(*block, holders);
                }
            }
        }
        self.inner.release(&mut reservation);
    }
}
