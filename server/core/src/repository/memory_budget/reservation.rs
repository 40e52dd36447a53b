//! One load's share of the memory budget, and how it waits for more.

use std::{
    cell::Cell,
    collections::BTreeSet,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use despina_tensor::{Error, Result};

use super::{BudgetState, Preemption};
use crate::{
    Name,
    backend::Cancellation,
    footprint::BASE_BYTES,
    repository::{
        Repository,
        loader::{LoadError, LoadedVersions},
    },
};

/// How long a load waits for busy models to fall idle.
const MEMORY_TIMEOUT: Duration = Duration::from_secs(if cfg!(test) { 2 } else { 30 });
/// How long a load waits for models that are being unloaded, or for an older load, before it stops
/// counting on them.
const SHORT_WAIT: Duration = Duration::from_secs(1);
/// How often a waiting load tries again. A model under steady traffic is idle only for moments, and
/// notifies no one.
const RETRY_INTERVAL: Duration = Duration::from_millis(1);

/// The memory that one model's load has reserved. Dropping it releases that memory.
pub(in crate::repository) struct MemoryReservation {
    repository: Arc<Repository>,
    name: Name,
    rank: u64,
    cancellation: Cancellation,
    /// The backend's estimate for the versions so far.
    estimated_bytes: Cell<usize>,
    reserved_bytes: Cell<usize>,
    status: Cell<ReservationStatus>,
}

#[derive(Clone, Copy, PartialEq)]
enum ReservationStatus {
    Normal,
    /// An older load needs what this one holds, so this one must release it and begin again.
    Preempted,
    /// The load has begun again after it was preempted, and overtakes no older load.
    Restarted,
}

impl MemoryReservation {
    /// Returns an empty reservation.
    pub fn new(
        repository: Arc<Repository>,
        name: &Name,
        rank: u64,
        cancellation: &Cancellation,
    ) -> Self {
        Self {
            repository,
            name: name.clone(),
            rank,
            cancellation: cancellation.clone(),
            estimated_bytes: Cell::new(0),
            reserved_bytes: Cell::new(0),
            status: Cell::new(ReservationStatus::Normal),
        }
    }

    /// Reserves memory for one more version, and evicts other models or waits for them if it must.
    ///
    /// An ensemble holds its steps by now, and no other load could take those. So an ensemble does not
    /// wait for the little that it needs, and other models are evicted afterwards if they must be.
    pub fn add_version(&self, byte_size: usize, is_ensemble: bool) -> Result<()> {
        let Some(budget_bytes) = self.repository.budget_bytes() else { return Ok(()) };
        let state = &self.repository.memory_budget.state;
        let estimated_bytes = self.estimated_bytes.get() + BASE_BYTES + byte_size;
        check_fits_alone(estimated_bytes, budget_bytes)?;
        // The model may be smaller this time, so what it took before is no reason to refuse it.
        let underestimate = state.lock().underestimates.remove(&self.name).unwrap_or(0);
        let wanted_bytes = (estimated_bytes + underestimate).min(budget_bytes);
        let additional_bytes = wanted_bytes.saturating_sub(self.reserved_bytes.get());
        let may_wait = !is_ensemble;
        let result = self.reserve(additional_bytes, budget_bytes, may_wait);
        state.lock().waiting_for_memory.remove(&self.rank);
        result?;
        self.estimated_bytes.set(estimated_bytes);
        self.reserved_bytes.update(|reserved| reserved + additional_bytes);
        Ok(())
    }

    fn reserve(&self, byte_size: usize, budget_bytes: usize, may_wait: bool) -> Result<()> {
        let began = Instant::now();
        loop {
            self.cancellation.check()?;
            let mut state = self.repository.memory_budget.state.lock();
            let waited = began.elapsed();
            // The rank that this load inherited last time must not put it behind itself.
            if let Some(inherited_rank) = state.waiting_for_memory.get_mut(&self.rank) {
                *inherited_rank = self.rank;
            }
            let preemption = self.preemption(byte_size, budget_bytes, &state);
            let rank = preemption.rank.unwrap_or(self.rank);
            let is_behind_older = state.waiting_for_memory.values().any(|&other| other < rank);
            let may_overtake =
                waited > SHORT_WAIT && self.status.get() == ReservationStatus::Normal;
            if !is_behind_older || may_overtake || !may_wait {
                let fits = self.evict_for(byte_size, budget_bytes, &state, &preemption, waited)?;
                if fits || !may_wait {
                    state.reserved_bytes += byte_size;
                    return Ok(());
                }
            }
            if is_behind_older && self.reserved_bytes.get() > 0 && waited > SHORT_WAIT {
                self.status.set(ReservationStatus::Preempted);
                return Err(Error::unavailable("an earlier load needs its room"));
            }
            if waited > MEMORY_TIMEOUT {
                return Err(Error::unavailable(format!(
                    "it takes about {byte_size} bytes, and busy models have left no room in {MEMORY_TIMEOUT:?}; try again later, or raise --model-memory-budget"
                )));
            }
            state.waiting_for_memory.insert(self.rank, rank);
            drop(state);
            thread::sleep(RETRY_INTERVAL);
        }
    }

    /// Decides which loads must yield to this one. It inherits the lowest rank among the loads that
    /// wait for its model and that could still fit.
    fn preemption(&self, byte_size: usize, budget_bytes: usize, state: &BudgetState) -> Preemption {
        let mut inherited_rank = self.rank;
        let mut cannot_fit = Vec::new();
        for (&rank, awaited) in &state.waiting_for_model {
            if *awaited != self.name {
                continue;
            }
            if self.unevictable_bytes(rank, state) + byte_size <= budget_bytes {
                inherited_rank = inherited_rank.min(rank);
            } else {
                cannot_fit.push(rank);
            }
        }
        Preemption { rank: Some(inherited_rank), cannot_fit }
    }

    /// Returns the memory that cannot be freed for the load of this rank: that of the pinned models,
    /// and of the load's own steps.
    fn unevictable_bytes(&self, rank: u64, state: &BudgetState) -> usize {
        let names: BTreeSet<&Name> =
            state.pinned.values().chain(state.protected.get(&rank)).flatten().collect();
        names.into_iter().map(|name| self.repository.served_bytes(name)).sum()
    }

    /// Evicts the models that are in the way of `byte_size`, and returns whether that much is free now.
    fn evict_for(
        &self,
        byte_size: usize,
        budget_bytes: usize,
        state: &BudgetState,
        preemption: &Preemption,
        waited: Duration,
    ) -> Result<bool> {
        let repository = &self.repository;
        let fits = || {
            let (served_bytes, unloading_bytes) = repository.models.byte_sizes();
            served_bytes + unloading_bytes + state.reserved_bytes + byte_size <= budget_bytes
        };
        if fits() {
            return Ok(true);
        }
        let unevictable = self.unevictable_bytes(self.rank, state);
        if unevictable + byte_size > budget_bytes {
            return Err(Error::unavailable(format!(
                "it takes about {byte_size} bytes, and {unevictable} of the {budget_bytes} are held by its other parts or by models that were loaded by name; unload some, or raise --model-memory-budget"
            )));
        }
        let mut target_bytes = budget_bytes - byte_size;
        if waited > SHORT_WAIT {
            // The models that are being unloaded have not gone yet, so others are evicted in their place.
            let (_, unloading_bytes) = repository.models.byte_sizes();
            target_bytes = target_bytes.saturating_sub(unloading_bytes);
        }
        // Other loads' steps are taken only if the models that no load needs are not enough.
        repository.evict_down_to(target_bytes, state, &Preemption::default());
        repository.evict_down_to(target_bytes, state, preemption);
        Ok(fits())
    }

    /// Returns whether the load must drop its versions, [release](Self::release) its memory and begin
    /// again.
    pub fn is_preempted(&self) -> bool {
        self.status.get() == ReservationStatus::Preempted
    }

    pub fn release(&self) {
        self.repository.memory_budget.state.lock().reserved_bytes -= self.reserved_bytes.take();
        self.estimated_bytes.set(0);
        if self.is_preempted() {
            self.status.set(ReservationStatus::Restarted);
        }
    }

    /// Refuses versions that have turned out larger than the whole budget. Otherwise, remembers for the
    /// model's next load by how much they exceeded the estimate.
    pub fn check_actual_size(&self, loaded: LoadedVersions) -> Result<LoadedVersions, LoadError> {
        let Some(budget_bytes) = self.repository.budget_bytes() else { return Ok(loaded) };
        let actual_bytes = loaded.byte_size();
        check_fits_alone(actual_bytes, budget_bytes)
            .map_err(|error| LoadError { versions: loaded.numbers(), error })?;
        let estimated_bytes = self.estimated_bytes.get();
        if estimated_bytes > 0 {
            let underestimate = actual_bytes.saturating_sub(estimated_bytes);
            let mut state = self.repository.memory_budget.state.lock();
            state.underestimates.insert(self.name.clone(), underestimate);
        }
        Ok(loaded)
    }
}

impl Drop for MemoryReservation {
    fn drop(&mut self) {
        self.release();
    }
}

/// Refuses a model that would not fit even if it were the only one.
fn check_fits_alone(byte_size: usize, budget_bytes: usize) -> Result<()> {
    if byte_size > budget_bytes {
        return Err(Error::invalid(format!(
            "it takes {byte_size} bytes, more than all of the {budget_bytes}; raise --model-memory-budget"
        )));
    }
    Ok(())
}
