//! The KV-aware router, which chooses a worker for a request. It has no lock, thread or timer.
//!
//! The router keeps an index of the blocks that each worker has cached, which the workers' KV
//! events update, and counts each worker's in-flight load. For one request, its user:
//! 1. asks [`Router::uncached_tokens`] how much of the prompt each worker would have to compute;
//! 2. has [`Router::choose`] pick the eligible worker with the lowest cost;
//! 3. adds the request to that worker's load with [`Router::reserve`];
//! 4. calls [`Router::mark_prefill_complete`] at the first token, and [`Router::release`] at the
//!    end.
//!
//! `block_index` has the index, and this file has the loads and the cost function.

mod block_index;
#[cfg(test)]
mod tests;

pub use despina_proto::cluster::Load;

use self::block_index::BlockIndex;

// A worker's cost is in tokens of prefill that the request would wait for.

/// The request's own uncached tokens count more than those queued before it, since they also delay
/// every request that follows.
const UNCACHED_WEIGHT: f32 = 4.0;
/// A request's uncached tokens also stall each stream that is running on the worker.
const CONCURRENCY_WEIGHT: f32 = 0.5;
/// The weight of uncached tokens rises without bound, but slowly, on a worker whose cache has had
/// more than its share of new prompts. Otherwise a prefix that all prompts share would draw them
/// all to one idle worker.
const CHURN_WEIGHT: f32 = 1.0;
/// The cost of each running request, which slows every step.
const REQUEST_COST: f32 = 128.0;
/// The cost of each prompt token of the running requests.
const CONTEXT_WEIGHT: f32 = 0.1;

/// How the router chooses among the eligible workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RoutingPolicy {
    /// Chooses by cache and load, or by load alone for a model with no prefix cache. Ties are
    /// broken at random.
    Kv,
    RoundRobin,
    Random,
}

/// A worker's position in the router, which another worker may get after it has left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkerIndex(u16);

impl WorkerIndex {
    pub fn get(self) -> usize {
        self.0.into()
    }
}

/// What the router knows of a prompt. The default stands for a request that has no prompt.
#[derive(Clone, Copy, Default)]
pub struct PromptBlocks<'a> {
    pub tokens: usize,
    /// The hash of each whole block, which also covers the blocks before it.
    pub block_hashes: &'a [u64],
}

/// A request's part of a worker's load, until it is passed to [`Router::release`].
#[must_use]
pub struct Reservation {
    pub worker: WorkerIndex,
    pub load: Load,
    /// Tells the worker from a later one with the same index.
    worker_added_at: u64,
    /// The blocks that this request has added to the router's predicted index.
    predicted_blocks: Vec<u64>,
}

/// The caches and loads of one model's workers.
pub struct Router {
    policy: RoutingPolicy,
    block_tokens: usize,
    workers: Vec<Option<WorkerState>>,
    /// The blocks that workers have reported in KV events.
    stored: BlockIndex,
    /// Some blocks of each in-flight prompt, which its worker will store but may not have reported
    /// yet.
    predicted: BlockIndex,
    random: fastrand::Rng,
    /// A logical clock, which counts reservations and added workers.
    ticks: u64,
}

/// What the router knows of one worker, apart from its blocks.
#[derive(Default)]
struct WorkerState {
    /// The tick at which the worker was added.
    added_at: u64,
    /// The load from this gateway.
    own_load: Load,
    /// The load from other gateways, as the worker last reported it.
    other_load: Load,
    has_cache: bool,
    /// The total of uncached tokens that the worker has been given, which push older blocks out.
    churn: u64,
    /// The tick of the worker's latest reservation.
    last_reserved: u64,
}

impl Router {
    pub fn new(policy: RoutingPolicy, block_tokens: usize, seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self {
            policy,
            block_tokens,
            workers: Vec::new(),
            stored: BlockIndex::default(),
            predicted: BlockIndex::default(),
            random,
            ticks: 0,
        }
    }

    /// Adds a worker. Returns `None` if there are 65,536 already.
    pub fn add_worker(&mut self) -> Option<WorkerIndex> {
        let at = self.workers.iter().position(Option::is_none).unwrap_or(self.workers.len());
        let index = WorkerIndex(at.try_into().ok()?);
        let churn = self.workers.iter().flatten().map(|worker| worker.churn).min().unwrap_or(0);
        self.ticks += 1;
        self.workers.resize_with(self.workers.len().max(at + 1), || None);
        self.workers[at] =
            Some(WorkerState { added_at: self.ticks, churn, ..WorkerState::default() });
        Some(index)
    }

    pub fn remove_worker(&mut self, index: WorkerIndex) {
        self.workers[index.get()] = None;
        self.stored.remove_worker(index);
        self.predicted.remove_worker(index);
    }

    /// Forgets a worker's blocks, before a snapshot of them.
    pub fn reset_cache(&mut self, index: WorkerIndex, has_cache: bool) {
        self.stored.remove_worker(index);
        if let Some(worker) = &mut self.workers[index.get()] {
            worker.has_cache = has_cache;
        }
    }

    /// Says how many consecutive blocks a worker needs in order to resume after them. With 0, it
    /// needs all from a prompt's start, as a model without windows or recurrent state does.
    pub fn set_blocks_to_resume(&mut self, blocks: usize) {
        self.stored.blocks_to_resume = blocks;
    }

    /// Applies a worker's report. Each KV event is a block's hash, whose lowest bit is 1 if the
    /// block was stored and 0 if it was evicted.
    pub fn update(&mut self, index: WorkerIndex, other_load: Load, kv_events: &[u64]) {
        if let Some(worker) = &mut self.workers[index.get()] {
            worker.other_load = other_load;
        }
        for event in kv_events {
            if event & 1 == 1 {
                self.stored.insert(event & !1, index);
            } else {
                self.stored.remove(*event, index);
            }
        }
    }

    /// Returns the number of in-flight requests that a worker has from all gateways.
    pub fn requests(&self, index: usize) -> u64 {
        let worker = self.workers[index].as_ref();
        worker.map_or(0, |worker| worker.own_load.requests + worker.other_load.requests)
    }

    /// Returns the number of different blocks that the workers have stored.
    pub fn indexed_blocks(&self) -> usize {
        self.stored.block_count()
    }

    /// Returns the number of the prompt's tokens that each worker would have to compute, by index.
    pub fn uncached_tokens(&self, prompt: PromptBlocks<'_>) -> Vec<usize> {
        let mut overlaps = vec![0; self.workers.len()];
        self.stored.overlaps(prompt.block_hashes, &mut overlaps);
        for depth in sampled_depths(prompt.block_hashes.len()) {
            self.predicted.raise_overlaps(prompt.block_hashes[depth - 1], depth, &mut overlaps);
        }
        let uncached = |overlap: usize| prompt.tokens.saturating_sub(overlap * self.block_tokens);
        overlaps.into_iter().map(uncached).collect()
    }

    /// Returns the number of the prompt's tokens that a worker lacks now, ignoring predicted
    /// blocks.
    pub fn uncached_tokens_without_predictions(
        &self,
        prompt: PromptBlocks<'_>,
        index: WorkerIndex,
    ) -> usize {
        let mut overlaps = vec![0; self.workers.len()];
        self.stored.overlaps(prompt.block_hashes, &mut overlaps);
        prompt.tokens.saturating_sub(overlaps[index.get()] * self.block_tokens)
    }

    /// Returns the worker with the highest score, of those that get one. The steps of a sequence
    /// are routed this way, by rendezvous hashing, and not by cost.
    pub fn choose_by_score(
        &self,
        score: impl Fn(WorkerIndex) -> Option<u64>,
    ) -> Option<WorkerIndex> {
        let indices = (0..self.workers.len()).map(|at| WorkerIndex(at as u16));
        let scored = indices.filter_map(|index| Some((score(index)?, index)));
        scored.max_by_key(|(score, _)| *score).map(|(_, index)| index)
    }

    /// Chooses an eligible worker by the policy. `uncached` is from [`Self::uncached_tokens`].
    pub fn choose(
        &mut self,
        uncached: &[usize],
        is_eligible: impl Fn(WorkerIndex) -> bool,
    ) -> Option<WorkerIndex> {
        let slots = self.workers.iter().enumerate();
        let workers =
            slots.filter_map(|(at, worker)| Some((WorkerIndex(at as u16), worker.as_ref()?)));
        let candidates: Vec<_> = workers.filter(|(index, _)| is_eligible(*index)).collect();
        let least_churn = candidates.iter().map(|(_, worker)| worker.churn).min()?;
        let most_uncached = candidates.iter().map(|(index, _)| uncached[index.get()]).max()? as f32;
        let cost = |&(index, worker): &(WorkerIndex, &WorkerState)| match self.policy {
            RoutingPolicy::Kv => {
                let cost = worker.cost(uncached[index.get()] as f32, most_uncached, least_churn);
                // A cost is never negative, so its bits sort as its value does.
                u64::from(cost.to_bits())
            }
            RoutingPolicy::RoundRobin => worker.last_reserved,
            RoutingPolicy::Random => 0,
        };
        let costs: Vec<_> = candidates.iter().map(cost).collect();
        let least = costs.iter().min()?;
        let cheapest = candidates.iter().zip(&costs).filter(|(_, cost)| *cost == least);
        let cheapest: Vec<_> = cheapest.map(|((index, _), _)| *index).collect();
        self.random.choice(cheapest)
    }

    /// Adds a request to a worker's load. The worker lacks `uncached` of the prompt's tokens, and
    /// is to compute `prefill_tokens` of them, which is 0 if a prefill worker computes them.
    pub fn reserve(
        &mut self,
        index: WorkerIndex,
        prompt: PromptBlocks<'_>,
        uncached: usize,
        prefill_tokens: usize,
    ) -> Reservation {
        let worker = self.workers[index.get()].as_mut().expect("it has just been chosen");
        let load = Load {
            requests: 1,
            prompt_tokens: prompt.tokens as u64,
            prefill_tokens: prefill_tokens as u64,
        };
        self.ticks += 1;
        worker.own_load.requests += 1;
        worker.own_load.prompt_tokens += load.prompt_tokens;
        worker.own_load.prefill_tokens += load.prefill_tokens;
        worker.churn += uncached as u64;
        worker.last_reserved = self.ticks;
        // Predicted blocks let prompts that arrive together share what none of them has computed
        // yet.
        let length = if worker.has_cache { prompt.block_hashes.len() } else { 0 };
        let is_uncached = |depth: &usize| depth * self.block_tokens + uncached > prompt.tokens;
        let uncached_depths = sampled_depths(length).filter(is_uncached);
        let predicted_blocks: Vec<_> =
            uncached_depths.map(|depth| prompt.block_hashes[depth - 1]).collect();
        for &block in &predicted_blocks {
            self.predicted.insert(block, index);
        }
        Reservation { worker: index, load, worker_added_at: worker.added_at, predicted_blocks }
    }

    /// Notes that a request's prompt has been computed.
    pub fn mark_prefill_complete(&mut self, reservation: &mut Reservation) {
        let prefill_tokens = std::mem::take(&mut reservation.load.prefill_tokens);
        let Some(worker) = self.reserved_worker(reservation) else { return };
        worker.own_load.prefill_tokens -= prefill_tokens;
    }

    /// Takes a request out of its worker's load.
    pub fn release(&mut self, reservation: &mut Reservation) {
        self.mark_prefill_complete(reservation);
        let Load { requests, prompt_tokens, .. } = std::mem::take(&mut reservation.load);
        let Some(worker) = self.reserved_worker(reservation) else { return };
        worker.own_load.requests -= requests;
        worker.own_load.prompt_tokens -= prompt_tokens;
        for block in reservation.predicted_blocks.drain(..) {
            self.predicted.remove(block, reservation.worker);
        }
    }

    /// Returns a reservation's worker, unless that has left.
    fn reserved_worker(&mut self, reservation: &Reservation) -> Option<&mut WorkerState> {
        let worker = self.workers[reservation.worker.get()].as_mut();
        worker.filter(|worker| worker.added_at == reservation.worker_added_at)
    }
}

impl WorkerState {
    /// Returns the cost of giving this worker the request. `most_uncached` and `least_churn` are
    /// over all the candidates. The cost is never negative.
    fn cost(&self, uncached: f32, most_uncached: f32, least_churn: u64) -> f32 {
        let total =
            |field: fn(&Load) -> u64| field(&self.own_load) as f32 + field(&self.other_load) as f32;
        let excess = if self.has_cache { (self.churn - least_churn) as f32 } else { 0.0 };
        let requests = total(|load| load.requests);
        let churn_pressure = (excess / (uncached + 1.0)).ln_1p();
        // Churn may undo what the cache saves, and break a tie, but never outweighs a running
        // request.
        let cap = UNCACHED_WEIGHT * (most_uncached - uncached)
            + REQUEST_COST * churn_pressure / (1.0 + churn_pressure);
        uncached * (UNCACHED_WEIGHT + CONCURRENCY_WEIGHT * requests)
            + cap.min(uncached * CHURN_WEIGHT * churn_pressure)
            + total(|load| load.prefill_tokens)
            + REQUEST_COST * requests
            + CONTEXT_WEIGHT * total(|load| load.prompt_tokens)
    }
}

/// Returns the depths, in blocks, at which a prompt is entered in the predicted index. They are 1
/// to 8, and then four for each doubling, so that a long prompt costs few entries.
fn sampled_depths(length: usize) -> impl Iterator<Item = usize> {
    let next = |&depth: &usize| Some(depth + (1 << depth.ilog2().saturating_sub(2)));
    std::iter::successors(Some(1), next).take_while(move |&depth| depth <= length)
}
