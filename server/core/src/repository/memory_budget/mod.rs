//! Keeps the loaded models within `--model-memory-budget`, by evicting the idle ones that were used
//! least recently. Only a server that loads on demand has a budget.
//!
//! A load of several steps or versions reserves its memory piece by piece, so two loads could each hold
//! what the other waits for. The one that began first, which has the lower *rank*, wins: it may evict
//! the other's steps, and the other gives up its versions and begins again. The load of a shared step
//! inherits the rank of the earliest load that waits for it.

mod reservation;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use despina_tensor::Result;
use parking_lot::Mutex;

pub(super) use self::reservation::MemoryReservation;
use super::{
    ControlMode, Repository,
    active_load::{ActiveLoad, LoadCause},
    source::ModelSource,
};
use crate::{Model, Name};

/// How often a server that is over its budget looks for a model to evict.
const TRIM_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct MemoryBudget {
    state: Mutex<BudgetState>,
    /// Whether a thread is in [`Repository::trim_to_budget`].
    is_trimming: AtomicBool,
    evictions: AtomicU64,
}

/// What the loads under way hold and wait for. Each load is known by its rank.
#[derive(Default)]
struct BudgetState {
    /// The memory that those loads have reserved, and that no served model accounts for yet.
    reserved_bytes: usize,
    /// Each load's model and that model's steps, which are not evicted unless the load must yield.
    protected: BTreeMap<u64, BTreeSet<Name>>,
    /// The loads that wait for memory, each with the rank that it has inherited. They get memory in
    /// that order, so that small models do not starve a large one.
    waiting_for_memory: BTreeMap<u64, u64>,
    /// The loads that wait for another load of a model to end, each with that model.
    waiting_for_model: BTreeMap<u64, Name>,
    /// Each model that was loaded by name, with itself and its steps. None of these is evicted.
    pinned: BTreeMap<Name, BTreeSet<Name>>,
    /// The bytes by which each model exceeded its backend's estimate when it last loaded.
    underestimates: BTreeMap<Name, usize>,
}

/// Says which other loads must yield their steps to a load that needs memory. By default, none must.
#[derive(Default)]
struct Preemption {
    /// The inherited rank of the load in need. Younger loads yield to it if they cannot go on anyway.
    rank: Option<u64>,
    /// The loads that wait for its model, and that would not fit with that model even if they were alone.
    cannot_fit: Vec<u64>,
}

/// A model that has just been evicted.
struct EvictedModel {
    byte_size: usize,
    was_ensemble: bool,
}

impl BudgetState {
    /// Returns whether the steps of the load of this rank may be evicted.
    fn must_yield(&self, rank: u64, preemption: &Preemption) -> bool {
        let is_waiting = self.waiting_for_memory.contains_key(&rank)
            || self.waiting_for_model.contains_key(&rank);
        let is_younger = preemption.rank.is_some_and(|older| older < rank);
        (is_waiting && is_younger) || preemption.cannot_fit.contains(&rank)
    }
}

impl MemoryBudget {
    /// Runs `wait`, in which the load of this rank waits for another load of the model `name`. That
    /// other load may need the memory that this one's steps hold.
    pub fn while_blocked<T>(&self, rank: u64, name: &Name, wait: impl FnOnce() -> T) -> T {
        self.state.lock().waiting_for_model.insert(rank, name.clone());
        let result = wait();
        self.state.lock().waiting_for_model.remove(&rank);
        result
    }

    pub fn unpin(&self, name: &str) {
        self.state.lock().pinned.remove(name);
    }
}

impl Repository {
    /// Returns the memory budget, or `None` unless models load on demand.
    pub fn budget_bytes(&self) -> Option<usize> {
        match self.mode {
            ControlMode::OnDemand { budget_bytes, .. } => Some(budget_bytes),
            _ => None,
        }
    }

    /// Returns the number of models that have been evicted so far.
    pub fn evictions(&self) -> u64 {
        self.memory_budget.evictions.load(Relaxed)
    }

    /// Loads a model that was asked for by name. If there is a budget, the model is never evicted.
    pub(super) fn load_and_pin(
        &self,
        load: ActiveLoad<'_>,
        source: Result<ModelSource>,
    ) -> Result<()> {
        match self.budget_bytes() {
            Some(budget_bytes) => self.load_within_budget(budget_bytes, load, source).map(drop),
            None => self.run_load(load, source),
        }
    }

    /// Loads a model and returns it. It is not evicted while the result is held, nor at all unless it
    /// was loaded on demand.
    pub(super) fn load_within_budget(
        &self,
        budget_bytes: usize,
        load: ActiveLoad<'_>,
        source: Result<ModelSource>,
    ) -> Result<Arc<Model>> {
        let name = load.name;
        let rank = load.rank;
        let is_pinned = load.cause != LoadCause::OnDemand;
        self.memory_budget.state.lock().protected.insert(rank, BTreeSet::from([name.clone()]));
        let loaded = self.run_load(load, source);
        let model = loaded.and_then(|()| self.models.resolve_for_model(name, None));
        let mut state = self.memory_budget.state.lock();
        let model_and_steps = state.protected.remove(&rank).unwrap_or_default();
        if is_pinned && model.is_ok() {
            state.pinned.insert(name.clone(), model_and_steps);
        }
        self.evict_down_to(budget_bytes, &state, &Preemption::default());
        model
    }

    /// Protects these steps, and the steps that they are known to have, from eviction until the load of
    /// this rank ends.
    pub(super) fn protect_steps(&self, rank: u64, steps: &[Name]) {
        let mut state = self.memory_budget.state.lock();
        let Some(protected) = state.protected.get_mut(&rank) else { return };
        let mut unvisited = steps.to_vec();
        while let Some(step) = unvisited.pop() {
            if protected.insert(step.clone())
                && let Some(ensemble) = self.state.lock().ensemble(&step)
            {
                unvisited.extend(ensemble.steps());
            }
        }
    }

    /// Evicts models as they fall idle, until the rest fit the budget. Returns at once if another thread
    /// is doing so.
    ///
    /// A model may have turned out larger than its estimate while all the others were busy.
    pub(super) fn trim_to_budget(&self, budget_bytes: usize) {
        let budget = &self.memory_budget;
        let is_over_budget = || {
            let (served_bytes, _) = self.models.byte_sizes();
            served_bytes > budget_bytes && !self.models.is_closed()
        };
        while is_over_budget() && !budget.is_trimming.swap(true, Relaxed) {
            thread::sleep(TRIM_INTERVAL);
            self.evict_down_to(budget_bytes, &budget.state.lock(), &Preemption::default());
            budget.is_trimming.store(false, Relaxed);
        }
    }

    /// Evicts idle models until the served and the reserved memory is at most `target_bytes`, or no
    /// model is left to evict. Their memory is freed a little later.
    fn evict_down_to(&self, target_bytes: usize, state: &BudgetState, preemption: &Preemption) {
        let measure_excess = || {
            let (served_bytes, _) = self.models.byte_sizes();
            (served_bytes + state.reserved_bytes).saturating_sub(target_bytes)
        };
        let mut excess = measure_excess();
        if excess == 0 {
            return;
        }
        let mut exempt: BTreeSet<&Name> = state.pinned.values().flatten().collect();
        for (&rank, names) in &state.protected {
            if !state.must_yield(rank, preemption) {
                exempt.extend(names);
            }
        }
        while excess > 0 {
            let mut has_evicted = false;
            for name in self.models.idle().iter().filter(|name| !exempt.contains(name)) {
                let Some(evicted) = self.evict(name) else { continue };
                has_evicted = true;
                excess = excess.saturating_sub(evicted.byte_size);
                // An ensemble's steps fall idle when it goes, and may be next in the order of eviction.
                if excess == 0 || evicted.was_ensemble {
                    break;
                }
            }
            if !has_evicted {
                return;
            }
            excess = measure_excess();
        }
    }

    /// Unloads a model. Returns `None` if it is being changed, or is no longer idle.
    fn evict(&self, name: &Name) -> Option<EvictedModel> {
        let _lock = self.try_lock_model(name)?;
        let byte_size = self.served_bytes(name);
        if !self.models.unload_if_idle(name) {
            return None;
        }
        let steps = self.state.lock().forget(name);
        self.memory_budget.evictions.fetch_add(1, Relaxed);
        tracing::info!("unloading model '{name}' to stay within --model-memory-budget");
        Some(EvictedModel { byte_size, was_ensemble: !steps.is_empty() })
    }

    /// Returns the memory of all the served versions of one model.
    fn served_bytes(&self, name: &Name) -> usize {
        self.models.served(name).values().map(|model| model.byte_size()).sum()
    }
}
