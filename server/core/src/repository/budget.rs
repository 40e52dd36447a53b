//! Keeps the loaded models within a budget of memory, by unloading the idle ones that were asked for
//! longest ago.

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
use parking_lot::{FairMutex, Mutex};

use super::{Cause, ControlMode, Repository, Turn, loader::Source, roots::Found};
use crate::{Model, Name, footprint::BASE_BYTES, models::Versions};

/// How long a load waits for busy models to fall idle.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long it waits for those that are on their way out, or for an earlier load, before it does without.
const GRACE: Duration = Duration::from_secs(1);
/// A model under steady traffic is idle only for moments, and tells no one.
const LOOK_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Budget {
    state: Mutex<State>,
    /// Loads get room in turn, so that small models do not starve a large one.
    line: FairMutex<()>,
    is_trimming: AtomicBool,
    evictions: AtomicU64,
}

#[derive(Default)]
struct State {
    /// For the loads that are under way.
    reserved: usize,
    /// For each of those, its model and that model's steps.
    wanted: Vec<BTreeSet<Name>>,
    /// The same for each model that was loaded by name. None of them is evicted.
    kept: BTreeMap<Name, BTreeSet<Name>>,
    /// By how much each model outgrew its backend's estimate when it last loaded.
    surprises: BTreeMap<Name, usize>,
}

/// What one model's load has reserved, until it is dropped.
pub(super) struct Room<'a> {
    repository: &'a Repository,
    name: &'a Name,
    /// What the backend has asked for.
    likely: Cell<usize>,
    reserved: Cell<usize>,
}

impl Budget {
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

    pub(super) fn load_and_keep(
        &self,
        name: &Name,
        source: Result<Source>,
        found: &Found,
        cause: Cause,
    ) -> Result<()> {
        let Some(limit) = self.budget_bytes() else {
            return self.bring_up(name, source, found, cause, &[]);
        };
        let (_held, parts) = self.load_within(limit, name, source, found, cause)?;
        self.budget.state.lock().kept.insert(name.clone(), parts);
        Ok(())
    }

    /// Gives the model, which is not evicted while it is held, and its name with those of its steps.
    pub(super) fn load_within(
        &self,
        limit: usize,
        name: &Name,
        source: Result<Source>,
        found: &Found,
        cause: Cause,
    ) -> Result<(Arc<Model>, BTreeSet<Name>)> {
        let mut parts = BTreeSet::from([name.clone()]);
        source.iter().for_each(|source| self.add_steps(source, found, &mut parts));
        self.budget.state.lock().wanted.push(parts.clone());
        let loaded = self.bring_up(name, source, found, cause, &[]);
        let model = loaded.and_then(|()| self.models.resolve_for_model(name, None));
        let mut state = self.budget.state.lock();
        let _own = state.wanted.extract_if(.., |it| *it == parts).next();
        self.evict_down_to(limit, &state);
        Ok((model?, parts))
    }

    fn add_steps(&self, source: &Source, found: &Found, parts: &mut BTreeSet<Name>) {
        for step in self.loader.peek(source).0 {
            if parts.insert(step.clone())
                && let Ok(source) = self.roots.locate(&step, found)
            {
                self.add_steps(&source, found, parts);
            }
        }
    }

    /// A model may have turned out larger than was thought while all others were busy. Returns once
    /// enough of them have gone, or at once if another thread sees to that.
    pub(super) fn trim(&self, limit: usize) {
        let is_over = || self.models.byte_sizes().0 > limit && !self.models.is_closed();
        while is_over() && !self.budget.is_trimming.swap(true, Relaxed) {
            thread::sleep(100 * LOOK_INTERVAL);
            self.evict_down_to(limit, &self.budget.state.lock());
            self.budget.is_trimming.store(false, Relaxed);
        }
    }

    fn reserve(&self, byte_size: usize, limit: usize) -> Result<()> {
        let (began, _turn) = (Instant::now(), self.budget.line.try_lock_for(GRACE));
        loop {
            let (mut state, waited) = (self.budget.state.lock(), began.elapsed());
            // Another load's models may go once it has ended.
            let staying =
                state.kept.values().chain(state.wanted.first().filter(|_| state.wanted.len() == 1));
            let staying = BTreeSet::from_iter(staying.flatten()).into_iter();
            let staying: usize = staying
                .flat_map(|it| self.models.versions(it))
                .flatten()
                .map(|it| it.byte_size())
                .sum();
            if staying + byte_size > limit {
                return Err(Error::unavailable(format!(
                    "it takes about {byte_size} bytes, and {staying} of the {limit} are held by its other parts or by models that were loaded by name; unload some, or raise --model-memory-budget"
                )));
            }
            let lingering = if waited > GRACE { self.models.byte_sizes().1 } else { 0 };
            self.evict_down_to((limit - byte_size).saturating_sub(lingering), &state);
            let (served, leaving) = self.models.byte_sizes();
            if served + leaving + state.reserved + byte_size <= limit {
                state.reserved += byte_size;
                return Ok(());
            } else if waited > PATIENCE {
                return Err(Error::unavailable(format!(
                    "it takes about {byte_size} bytes, and busy models have left no room in {PATIENCE:?}; try again later, or raise --model-memory-budget"
                )));
            }
            drop(state);
            thread::sleep(LOOK_INTERVAL);
        }
    }

    /// As far as there are idle models. Their memory is free a little later.
    fn evict_down_to(&self, byte_size: usize, state: &State) {
        let evict = |name: &Name| {
            let is_spare = !state.kept.values().chain(&state.wanted).any(|it| it.contains(name));
            if !is_spare || !self.ledger.lock().busy.insert(name.clone()) {
                return false;
            }
            let _turn = Turn(self, name);
            let is_gone = self.models.unload(name, true);
            if is_gone {
                self.ledger.lock().forget(name);
                self.budget.evictions.fetch_add(1, Relaxed);
                tracing::info!("unloading model '{name}' to stay within --model-memory-budget");
            }
            is_gone
        };
        // The list is made anew each time, since an ensemble's steps fall idle when it goes.
        while self.models.byte_sizes().0 + state.reserved > byte_size
            && self.models.idle().iter().any(evict)
        {}
    }
}

impl<'a> Room<'a> {
    pub fn new(repository: &'a Repository, name: &'a Name) -> Self {
        Self { repository, name, likely: Cell::new(0), reserved: Cell::new(0) }
    }

    /// For one more version.
    pub fn make(&self, byte_size: usize) -> Result<()> {
        let Some(limit) = self.repository.budget_bytes() else { return Ok(()) };
        let likely = self.likely.get() + BASE_BYTES + byte_size;
        check_fit(likely, limit)?;
        // It may be smaller this time, so what it took before is no reason to refuse it.
        let surprise = self.repository.budget.state.lock().surprises.remove(self.name).unwrap_or(0);
        let more = (likely + surprise).min(limit).saturating_sub(self.reserved.get());
        self.repository.reserve(more, limit)?;
        self.likely.set(likely);
        self.reserved.update(|reserved| reserved + more);
        Ok(())
    }

    /// Only now is their size known.
    pub fn check(&self, versions: Versions) -> Result<Versions, (Vec<u64>, Error)> {
        let Some(limit) = self.repository.budget_bytes() else { return Ok(versions) };
        let byte_size = versions.values().map(|model| model.byte_size()).sum();
        check_fit(byte_size, limit).map_err(|error| (versions.keys().copied().collect(), error))?;
        if let likely @ 1.. = self.likely.get() {
            let surprise = byte_size.saturating_sub(likely);
            self.repository.budget.state.lock().surprises.insert(self.name.clone(), surprise);
        }
        Ok(versions)
    }
}

impl Drop for Room<'_> {
    fn drop(&mut self) {
        self.repository.budget.state.lock().reserved -= self.reserved.get();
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
