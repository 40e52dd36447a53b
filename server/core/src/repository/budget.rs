//! Keeps the loaded models within a budget of memory, by unloading the idle ones that were asked for
//! longest ago.
//!
//! A load of several steps or versions gets its room piece by piece, so two could each hold what the
//! other waits for. The one that began first wins: it takes the other's steps, and the other gives
//! up its versions. A load of a shared step counts as early as the first load that waits for it.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use despina_tensor::{Error, Result};
use parking_lot::Mutex;

use super::{
    ControlMode, Repository,
    load::{Cause, Load},
    loader::{Loaded, Source},
};
use crate::{Model, Name, backend::Cancellation, footprint::BASE_BYTES};

/// How long a load waits for busy models to fall idle.
const PATIENCE: Duration = Duration::from_secs(if cfg!(test) { 2 } else { 30 });
/// How long it waits for those that are on their way out, or for an earlier load, before it does without.
const GRACE: Duration = Duration::from_secs(1);
/// A model under steady traffic is idle only for moments, and tells no one.
const LOOK_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Budget {
    state: Mutex<State>,
    is_trimming: AtomicBool,
    evictions: AtomicU64,
}

#[derive(Default)]
struct State {
    /// For the loads that are under way.
    reserved: usize,
    /// For each of those by its rank, its model and that model's steps.
    wanted: BTreeMap<u64, BTreeSet<Name>>,
    /// Those that wait for room, each with the rank that it counts as. They get it in that order, so
    /// that small models do not starve a large one.
    waiting: BTreeMap<u64, u64>,
    /// Those that wait for another load of a model to end, each with that model.
    blocked: BTreeMap<u64, Name>,
    /// The model and its steps, for each that was loaded by name. None of them is evicted.
    kept: BTreeMap<Name, BTreeSet<Name>>,
    /// By how much each model outgrew its backend's estimate when it last loaded.
    surprises: BTreeMap<Name, usize>,
}

/// What one model's load has reserved, until it is dropped.
pub(super) struct Room {
    repository: Arc<Repository>,
    name: Name,
    rank: u64,
    cancellation: Cancellation,
    /// What the backend has asked for.
    likely: Cell<usize>,
    reserved: Cell<usize>,
    standing: Cell<Standing>,
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Usual,
    /// An older load needs what this one holds, so it must let go and begin again.
    GivingWay,
    /// It has done so, and overtakes no older load.
    Behind,
}

/// Whose steps a load that needs room may take.
#[derive(Default)]
struct Claim {
    /// The rank that it counts as. It takes the steps of the younger loads that cannot go on.
    rank: Option<u64>,
    /// The loads that wait for its model, and would not fit with it even if they were alone.
    hopeless: Vec<u64>,
}

impl State {
    fn yields(&self, rank: u64, claim: &Claim) -> bool {
        let is_held_up = self.waiting.contains_key(&rank) || self.blocked.contains_key(&rank);
        (is_held_up && claim.rank.is_some_and(|own| own < rank)) || claim.hopeless.contains(&rank)
    }
}

impl Budget {
    /// Runs `wait`, in which the load of this rank waits for another load of `name`. That one may need
    /// the room that this one's steps hold.
    pub fn while_blocked<T>(&self, rank: u64, name: &Name, wait: impl FnOnce() -> T) -> T {
        self.state.lock().blocked.insert(rank, name.clone());
        let outcome = wait();
        self.state.lock().blocked.remove(&rank);
        outcome
    }

    pub fn stop_keeping(&self, name: &str) {
        self.state.lock().kept.remove(name);
    }
}

impl Repository {
    /// `None` unless models load on demand.
    pub fn budget_bytes(&self) -> Option<usize> {
        match self.mode {
            ControlMode::OnDemand { budget_bytes, .. } => Some(budget_bytes),
            _ => None,
        }
    }

    pub fn evictions(&self) -> u64 {
        self.budget.evictions.load(Relaxed)
    }

    pub(super) fn load_and_keep(&self, load: Load<'_>, source: Result<Source>) -> Result<()> {
        match self.budget_bytes() {
            Some(limit) => self.load_within(limit, load, source).map(drop),
            None => self.bring_up(load, source),
        }
    }

    /// Gives the model, which is not evicted while it is held, nor at all unless it was loaded on demand.
    pub(super) fn load_within(
        &self,
        limit: usize,
        load: Load<'_>,
        source: Result<Source>,
    ) -> Result<Arc<Model>> {
        let name = load.name;
        let rank = load.rank;
        let is_kept = load.cause != Cause::Demand;
        self.budget.state.lock().wanted.insert(rank, BTreeSet::from([name.clone()]));
        let loaded = self.bring_up(load, source);
        let model = loaded.and_then(|()| self.models.resolve_for_model(name, None));
        let mut state = self.budget.state.lock();
        let parts = state.wanted.remove(&rank).unwrap_or_default();
        if is_kept && model.is_ok() {
            state.kept.insert(name.clone(), parts);
        }
        self.evict_down_to(limit, &state, &Claim::default());
        model
    }

    /// Spares these steps, and the steps that they are known to have, for the load of this rank.
    pub(super) fn want(&self, rank: u64, steps: &[Name]) {
        let mut state = self.budget.state.lock();
        let Some(parts) = state.wanted.get_mut(&rank) else { return };
        let mut steps = steps.to_vec();
        while let Some(step) = steps.pop() {
            if parts.insert(step.clone()) {
                steps.extend(self.ledger.lock().ensemble(&step).iter().flat_map(|it| it.steps()));
            }
        }
    }

    /// A model may have turned out larger than was thought while all others were busy. Returns once
    /// enough of them have gone, or at once if another thread sees to that.
    pub(super) fn trim(&self, limit: usize) {
        let is_over = || self.models.byte_sizes().0 > limit && !self.models.is_closed();
        while is_over() && !self.budget.is_trimming.swap(true, Relaxed) {
            thread::sleep(100 * LOOK_INTERVAL);
            self.evict_down_to(limit, &self.budget.state.lock(), &Claim::default());
            self.budget.is_trimming.store(false, Relaxed);
        }
    }

    /// As far as there are idle models. Their memory is free a little later.
    fn evict_down_to(&self, byte_size: usize, state: &State, claim: &Claim) {
        let excess = || (self.models.byte_sizes().0 + state.reserved).saturating_sub(byte_size);
        let mut left = excess();
        if left == 0 {
            return;
        }
        let wanted =
            state.wanted.iter().filter(|(rank, _)| !state.yields(**rank, claim)).map(|it| it.1);
        let spared = BTreeSet::from_iter(state.kept.values().chain(wanted).flatten());
        while left > 0 {
            let mut has_evicted = false;
            for name in self.models.idle().iter().filter(|name| !spared.contains(name)) {
                let Some((freed, had_steps)) = self.evict(name) else { continue };
                has_evicted = true;
                left = left.saturating_sub(freed);
                // An ensemble's steps fall idle when it goes, and may be the next in the list.
                if left == 0 || had_steps {
                    break;
                }
            }
            left = if has_evicted { excess() } else { 0 };
        }
    }

    /// Gives the model's size and whether it was an ensemble, unless it is no longer idle.
    fn evict(&self, name: &Name) -> Option<(usize, bool)> {
        let _turn = self.try_turn(name)?;
        let byte_size = self.served_bytes(name);
        if !self.models.unload(name, true) {
            return None;
        }
        let steps = self.ledger.lock().forget(name);
        self.budget.evictions.fetch_add(1, Relaxed);
        tracing::info!("unloading model '{name}' to stay within --model-memory-budget");
        Some((byte_size, !steps.is_empty()))
    }

    fn served_bytes(&self, name: &Name) -> usize {
        self.models.served(name).values().map(|model| model.byte_size()).sum()
    }
}

impl Room {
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
            likely: Cell::new(0),
            reserved: Cell::new(0),
            standing: Cell::new(Standing::Usual),
        }
    }

    /// For one more version. An ensemble holds its steps by now, which no other load could take. So it
    /// does not wait for the little that it needs, and other models go afterwards if they must.
    pub fn make(&self, byte_size: usize, is_ensemble: bool) -> Result<()> {
        let Some(limit) = self.repository.budget_bytes() else { return Ok(()) };
        let state = &self.repository.budget.state;
        let likely = self.likely.get() + BASE_BYTES + byte_size;
        check_fit(likely, limit)?;
        // It may be smaller this time, so what it took before is no reason to refuse it.
        let surprise = state.lock().surprises.remove(&self.name).unwrap_or(0);
        let more = (likely + surprise).min(limit).saturating_sub(self.reserved.get());
        let outcome = self.reserve(more, limit, !is_ensemble);
        state.lock().waiting.remove(&self.rank);
        outcome?;
        self.likely.set(likely);
        self.reserved.update(|reserved| reserved + more);
        Ok(())
    }

    fn reserve(&self, byte_size: usize, limit: usize, may_wait: bool) -> Result<()> {
        let began = Instant::now();
        loop {
            self.cancellation.check()?;
            let mut state = self.repository.budget.state.lock();
            let waited = began.elapsed();
            state.waiting.entry(self.rank).and_modify(|rank| *rank = self.rank);
            let claim = self.claim(byte_size, limit, &state);
            let rank = claim.rank.unwrap_or(self.rank);
            let is_behind = state.waiting.values().any(|&other| other < rank);
            let may_overtake = waited > GRACE && self.standing.get() == Standing::Usual;
            let has_turn = !is_behind || may_overtake || !may_wait;
            if has_turn && (self.clear(byte_size, limit, &state, &claim, waited)? || !may_wait) {
                state.reserved += byte_size;
                return Ok(());
            } else if is_behind && self.reserved.get() > 0 && waited > GRACE {
                self.standing.set(Standing::GivingWay);
                return Err(Error::unavailable("an earlier load needs its room"));
            } else if waited > PATIENCE {
                return Err(Error::unavailable(format!(
                    "it takes about {byte_size} bytes, and busy models have left no room in {PATIENCE:?}; try again later, or raise --model-memory-budget"
                )));
            }
            state.waiting.insert(self.rank, rank);
            drop(state);
            thread::sleep(LOOK_INTERVAL);
        }
    }

    fn claim(&self, byte_size: usize, limit: usize, state: &State) -> Claim {
        let blocked = state.blocked.iter().filter(|(_, name)| **name == self.name);
        let (hopeful, hopeless): (Vec<u64>, Vec<u64>) = blocked
            .map(|(rank, _)| *rank)
            .partition(|&rank| self.staying_bytes(rank, state) + byte_size <= limit);
        Claim { rank: hopeful.into_iter().chain([self.rank]).min(), hopeless }
    }

    /// What cannot be evicted for the load of this rank.
    fn staying_bytes(&self, rank: u64, state: &State) -> usize {
        let staying = state.kept.values().chain(state.wanted.get(&rank)).flatten();
        let staying = BTreeSet::from_iter(staying).into_iter();
        staying.map(|name| self.repository.served_bytes(name)).sum()
    }

    /// Evicts what is in the way of `byte_size`, and gives whether that much is free now.
    fn clear(
        &self,
        byte_size: usize,
        limit: usize,
        state: &State,
        claim: &Claim,
        waited: Duration,
    ) -> Result<bool> {
        let repository = &self.repository;
        let fits = || {
            let (served, leaving) = repository.models.byte_sizes();
            served + leaving + state.reserved + byte_size <= limit
        };
        if fits() {
            return Ok(true);
        }
        let staying = self.staying_bytes(self.rank, state);
        if staying + byte_size > limit {
            return Err(Error::unavailable(format!(
                "it takes about {byte_size} bytes, and {staying} of the {limit} are held by its other parts or by models that were loaded by name; unload some, or raise --model-memory-budget"
            )));
        }
        let lingering = if waited > GRACE { repository.models.byte_sizes().1 } else { 0 };
        let target = (limit - byte_size).saturating_sub(lingering);
        repository.evict_down_to(target, state, &Claim::default());
        repository.evict_down_to(target, state, claim);
        Ok(fits())
    }

    /// Whether the load must drop its versions, [release](Self::release) this and begin again.
    pub fn has_given_way(&self) -> bool {
        self.standing.get() == Standing::GivingWay
    }

    pub fn release(&self) {
        self.repository.budget.state.lock().reserved -= self.reserved.take();
        self.likely.set(0);
        if self.has_given_way() {
            self.standing.set(Standing::Behind);
        }
    }

    /// Only now is their size known.
    pub fn check(&self, loaded: Loaded) -> Result<Loaded, (Vec<u64>, Error)> {
        let Some(limit) = self.repository.budget_bytes() else { return Ok(loaded) };
        let byte_size = loaded.byte_size();
        check_fit(byte_size, limit).map_err(|error| (loaded.numbers(), error))?;
        if let likely @ 1.. = self.likely.get() {
            let surprise = byte_size.saturating_sub(likely);
            self.repository.budget.state.lock().surprises.insert(self.name.clone(), surprise);
        }
        Ok(loaded)
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.release();
    }
}

fn check_fit(byte_size: usize, limit: usize) -> Result<()> {
    match byte_size <= limit {
        true => Ok(()),
        false => Err(Error::invalid(format!(
            "it takes {byte_size} bytes, more than all of the {limit}; raise --model-memory-budget"
        ))),
    }
}
