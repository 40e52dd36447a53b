//! The table of models: what can be called now, and what became of the rest.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, OnceLock, Weak},
};

use despina_tensor::{Error, Quoted, Result};
use parking_lot::RwLock;

use crate::{
    CallContext, Model, Name,
    footprint::Footprint,
    metrics::custom::Registry,
    repository::Repository,
    sequence::{SequenceKey, SequenceLanes},
    spelling,
    stopping::shutting_down,
};

pub(crate) type Versions = BTreeMap<u64, Arc<Model>>;

#[derive(Default)]
pub struct Models {
    table: RwLock<Table>,
    custom_metrics: Registry,
    lanes: Arc<SequenceLanes>,
    /// Set where models load on demand.
    pub(crate) supplier: OnceLock<Weak<Repository>>,
}

#[derive(Default)]
struct Table {
    entries: BTreeMap<Name, Entry>,
    closed: bool,
}

#[derive(Default)]
struct Entry {
    ready: Versions,
    /// Versions that were served. The latest of each is kept, and any that is still finishing.
    retired: Vec<Retired>,
    loading: bool,
    failure: Option<LoadFailure>,
    /// Why it has no stand-in, if it had one.
    absence: Option<Error>,
}

struct Retired {
    version: u64,
    /// Whoever still holds it can submit to it.
    model: Weak<Model>,
    alive: Weak<Footprint>,
}

pub(crate) struct LoadFailure {
    /// Empty if the load failed before its versions were known.
    pub versions: Vec<u64>,
    pub reason: String,
    pub at_start_up: bool,
}

/// A line of the repository index.
pub struct IndexEntry {
    pub name: Name,
    pub version: Option<u64>,
    /// `None` for a model that was never asked for.
    pub state: Option<State>,
    pub reason: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Ready,
    Loading,
    Unloading,
    Unavailable,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ready => "READY",
            Self::Loading => "LOADING",
            Self::Unloading => "UNLOADING",
            Self::Unavailable => "UNAVAILABLE",
        }
    }
}

impl Models {
    /// Returns the model for a client's request, and first waits for it where models load on demand.
    /// `byte_size` is the memory that the caller holds meanwhile.
    pub async fn get(
        &self,
        name: &str,
        version: Option<u64>,
        byte_size: usize,
        context: &CallContext,
    ) -> Result<Arc<Model>> {
        let _keeps_it_loaded = self.ensure_loaded(name, byte_size, context).await?;
        self.resolve_for_client(name, version)
    }

    /// The model that serves `version`, or its highest version.
    pub fn resolve(&self, name: &str, version: Option<u64>) -> Result<Arc<Model>> {
        let table = self.table.read();
        table.check_open().and_then(|()| table.resolve(name, version))
    }

    /// [`Self::resolve`] for a client's inference request. While the server stops, the result takes
    /// only the later steps of sequences that have begun.
    pub fn resolve_for_client(&self, name: &str, version: Option<u64>) -> Result<Arc<Model>> {
        let table = self.table.read();
        let model = table.resolve(name, version);
        if !table.closed {
            return model;
        }
        drop(table);
        let model = model.map_err(|_| shutting_down())?;
        Ok(Arc::new(model.for_begun_sequences(&self.lanes)))
    }

    /// [`Self::resolve`] for a request that has been accepted, which may go on while the server stops.
    pub fn resolve_for_model(&self, name: &str, version: Option<u64>) -> Result<Arc<Model>> {
        self.table.read().resolve(name, version)
    }

    /// Whether a caller must [`Self::ensure_loaded`] a model before it resolves it.
    pub fn is_on_demand(&self) -> bool {
        self.supplier.get().is_some()
    }

    /// Where models load on demand, waits for this one. It stays loaded while the result is held.
    /// `byte_size` is what the caller holds meanwhile.
    pub async fn ensure_loaded(
        &self,
        name: &str,
        byte_size: usize,
        context: &CallContext,
    ) -> Result<Option<Arc<Model>>> {
        let Some(supplier) = self.supplier.get().and_then(Weak::upgrade) else { return Ok(None) };
        // A stopping server loads nothing. It refuses the caller when that resolves the model.
        if self.is_closed() {
            return Ok(None);
        }
        // Boxed, so that its size is not added to every inference.
        Box::pin(supplier.ensure_loaded(name, byte_size, None, context)).await.map(Some)
    }

    /// The language models and encoders that a request would load. It reads their configs.
    pub fn loadable_text_models(&self) -> Vec<Name> {
        self.supplier
            .get()
            .and_then(Weak::upgrade)
            .map(|it| it.loadable_text_models())
            .unwrap_or_default()
    }

    pub fn lanes(&self) -> &Arc<SequenceLanes> {
        &self.lanes
    }

    /// Ends a sequence, one of whose steps was meant for this model and will never be submitted.
    pub fn abort_sequence(&self, name: &str, version: Option<u64>, sequence: &SequenceKey) {
        // Later steps may still reach a model that has been replaced, such as from a gateway that has not heard.
        self.still_held(name, version).iter().for_each(|model| model.abort_sequence(sequence));
        match self.resolve_for_model(name, version) {
            Ok(model) => model.abort_sequence(sequence),
            // The state of an ensemble or a stand-in is elsewhere, and is there still when it returns.
            Err(_) if self.table.read().entries.contains_key(name) => {
                self.lanes.remember_end(&name.into(), sequence)
            }
            Err(_) => {}
        }
    }

    /// The retired models of this name that can still be submitted to. `None` means any version.
    fn still_held(&self, name: &str, version: Option<u64>) -> Vec<Arc<Model>> {
        let table = self.table.read();
        let retired = table.entries.get(name).into_iter().flat_map(|entry| &entry.retired);
        let named = retired.filter(|it| version.is_none_or(|version| version == it.version));
        named.filter_map(|it| it.model.upgrade()).collect()
    }

    pub fn custom_metrics(&self) -> &Registry {
        &self.custom_metrics
    }

    /// Every served version of one model, lowest first.
    pub fn versions(&self, name: &str) -> Result<Vec<Arc<Model>>> {
        let table = self.table.read();
        table.check_open()?;
        Ok(table.ready(name)?.values().cloned().collect())
    }

    /// The versions that are served, also while the server stops. Unlike [`Self::versions`], it spends
    /// nothing on an error's text, which lists the other models.
    pub(crate) fn served(&self, name: &str) -> Versions {
        self.table.read().entries.get(name).map(|entry| entry.ready.clone()).unwrap_or_default()
    }

    pub(crate) fn served_version(&self, name: &str, version: u64) -> Option<Arc<Model>> {
        self.table.read().entries.get(name)?.ready.get(&version).cloned()
    }

    pub(crate) fn highest(&self, name: &str) -> Option<Arc<Model>> {
        self.table.read().entries.get(name)?.ready.values().next_back().cloned()
    }

    pub(crate) fn is_served(&self, name: &str) -> bool {
        self.table.read().entries.get(name).is_some_and(|entry| !entry.ready.is_empty())
    }

    pub fn all(&self) -> Vec<Arc<Model>> {
        let table = self.table.read();
        table.models().filter(|_| !table.closed).cloned().collect()
    }

    /// Whether a model that was to be served from the start is still broken. A load that fails
    /// later does not count: it must not take a server's other models out of a load balancer.
    pub fn has_start_up_failure(&self) -> bool {
        let table = self.table.read();
        table
            .entries
            .values()
            .any(|entry| entry.failure.as_ref().is_some_and(|failure| failure.at_start_up))
    }

    pub fn is_closed(&self) -> bool {
        self.table.read().closed
    }

    /// Whether a sequence that has begun may still get another step.
    pub fn has_open_sequences(&self) -> bool {
        !self.with_open_sequences().is_empty()
    }

    fn with_open_sequences(&self) -> BTreeSet<Name> {
        // Steps are looked for first, since one leaves its gate only once its model has it.
        let mut names = BTreeSet::from_iter(self.lanes.models_with_steps());
        let table = self.table.read();
        let open = table.models().filter(|model| model.scheduler.has_open_sequences());
        names.extend(open.map(|model| model.name().clone()));
        names
    }

    /// Refuses all further callers, other than those of sequences that have begun, and lets each model
    /// finish what it has.
    pub fn close(&self) {
        self.table.write().closed = true;
        self.table.read().models().for_each(|model| model.scheduler.stop_delaying());
        self.draining();
    }

    /// The models that have been taken out of service and still have work. After [`Self::close`], it
    /// lets go of the models once no request can call one, and no sequence is open.
    pub fn draining(&self) -> Vec<Name> {
        let is_calling =
            |model: &&Arc<Model>| model.scheduler.may_call_models() && model.statistics.is_busy();
        let mut busy = BTreeSet::new();
        let is_closed = self.is_closed();
        if is_closed {
            // Callers are looked for first, since one may open a sequence before it ends.
            let table = self.table.read();
            busy.extend(table.models().filter(is_calling).map(|model| model.name().clone()));
            drop(table);
            busy.extend(self.with_open_sequences());
        }
        let mut table = self.table.write();
        let mut retired = Vec::new();
        if is_closed && busy.is_empty() {
            retired.extend(table.entries.values_mut().map(|entry| entry.swap(Versions::new())));
        }
        drop(table);
        drop(retired);
        let table = self.table.read();
        let entries =
            table.entries.iter().filter(|(_, entry)| entry.retired.iter().any(Retired::is_alive));
        busy.extend(entries.map(|(name, _)| name.clone()));
        busy.into_iter().collect()
    }

    pub(crate) fn index(&self) -> Vec<IndexEntry> {
        let table = self.table.read();
        let mut index = Vec::new();
        for (name, entry) in &table.entries {
            index.extend(entry.states().into_iter().map(|(version, (state, reason))| IndexEntry {
                name: name.clone(),
                version,
                state: Some(state),
                reason,
            }));
        }
        index
    }

    pub(crate) fn begin_load(&self, name: &Name) {
        self.table.write().entries.entry(name.clone()).or_default().loading = true;
    }

    /// Swaps in the versions that loaded, or notes why none did and leaves the old ones serving.
    pub(crate) fn end_load(&self, name: &Name, outcome: Result<Versions, LoadFailure>) {
        let mut table = self.table.write();
        // A model that is finishing a request may have asked for this one.
        let closed = table.closed && !self.is_on_demand();
        let entry = table.entries.entry(name.clone()).or_default();
        entry.loading = false;
        let earlier = entry.failure.take();
        let retired = match outcome {
            Ok(versions) if closed => versions,
            Ok(versions) => entry.swap(versions),
            Err(mut failure) => {
                failure.at_start_up |= earlier.is_some_and(|earlier| earlier.at_start_up);
                entry.failure = Some(failure);
                Versions::new()
            }
        };
        drop(table);
        drop(retired);
    }

    /// Makes these stand-ins a model's versions. Without any, callers are told that it `absence`.
    pub fn install(&self, name: &str, models: Vec<Arc<Model>>, absence: Error) {
        let versions = models.into_iter().map(|model| (model.version, model)).collect();
        self.table.write().entries.entry(name.into()).or_default().absence = Some(absence);
        self.end_load(&name.into(), Ok(versions));
    }

    /// The memory of the models that are served, and of those that are still finishing.
    pub fn byte_sizes(&self) -> (usize, usize) {
        let table = self.table.read();
        let retired = table.entries.values().flat_map(|entry| &entry.retired);
        let leaving = Vec::from_iter(retired.filter_map(|it| it.alive.upgrade()));
        let served = table.models().map(|model| model.byte_size()).sum();
        drop(table);
        (served, leaving.iter().map(|it| it.byte_size()).sum())
    }

    /// The idle models, from the one that was asked for longest ago.
    pub(crate) fn idle(&self) -> Vec<Name> {
        let table = self.table.read();
        let mut idle = Vec::from_iter(table.entries.iter().filter(|it| it.1.is_idle()));
        idle.sort_by_cached_key(|it| it.1.ready.values().map(|it| it.alive.0.recency()).max());
        idle.into_iter().map(|it| it.0.clone()).collect()
    }

    /// Gives whether anything was being served, and is no longer.
    pub(crate) fn unload(&self, name: &str, only_if_idle: bool) -> bool {
        let mut table = self.table.write();
        let entry = table.entries.get_mut(name).filter(|it| !only_if_idle || it.is_idle());
        let Some(entry) = entry else { return false };
        entry.failure = None;
        let retired = entry.swap(Versions::new());
        if entry.retired.is_empty() {
            table.entries.remove(name);
        }
        drop(table);
        !retired.is_empty()
    }
}

impl Table {
    fn models(&self) -> impl Iterator<Item = &Arc<Model>> {
        self.entries.values().flat_map(|entry| entry.ready.values())
    }

    fn check_open(&self) -> Result<()> {
        if self.closed { Err(shutting_down()) } else { Ok(()) }
    }

    fn resolve(&self, name: &str, version: Option<u64>) -> Result<Arc<Model>> {
        let ready = self.ready(name)?;
        let model = match version {
            Some(version) => ready.get(&version),
            None => ready.values().next_back(),
        };
        model.cloned().ok_or_else(|| {
            Error::not_found(format!(
                "model '{name}' does not serve version {}; it serves {:?}",
                version.unwrap_or_default(),
                ready.keys()
            ))
        })
    }

    fn ready(&self, name: &str) -> Result<&Versions> {
        let entry = self.entries.get(name);
        let why = match entry {
            Some(entry) if !entry.ready.is_empty() => return Ok(&entry.ready),
            Some(Entry { absence: Some(why), .. }) => {
                return Err(Error::new(why.kind(), format!("model {} {why}", Quoted(name))));
            }
            Some(Entry { loading: true, .. }) => "is still loading".to_owned(),
            Some(Entry { failure: Some(failure), .. }) => {
                format!("failed to load: {}", failure.reason)
            }
            Some(_) => "has been unloaded".to_owned(),
            None => {
                let served = self.entries.iter().filter(|(_, entry)| !entry.ready.is_empty());
                format!(
                    "is not loaded; the loaded models are {}",
                    spelling::list(served.map(|(name, _)| name.as_str()))
                )
            }
        };
        Err(Error::not_found(format!("model {} {why}", Quoted(name))))
    }
}

impl Entry {
    fn is_idle(&self) -> bool {
        !self.ready.is_empty() && self.ready.values().all(Model::is_idle)
    }

    /// Gives the models that were served, to be dropped outside the lock.
    fn swap(&mut self, versions: Versions) -> Versions {
        let old = std::mem::replace(&mut self.ready, versions);
        // Steps that name no version have gone to a higher one meanwhile, so this one has missed them.
        if let Some((version, highest)) = self.ready.last_key_value()
            && old.keys().next_back().is_some_and(|was_highest| was_highest > version)
            && let Some(instances) = &highest.instances
        {
            instances.end_unversioned_sequences();
        }
        let (continued, leaving): (Versions, Versions) =
            old.into_iter().partition(|(version, old)| {
                self.ready.get(version).is_some_and(|new| old.is_continued_by(new))
            });
        self.retired
            .retain(|retired| retired.is_alive() || !leaving.contains_key(&retired.version));
        for (&version, model) in &leaving {
            model.alive.0.retire();
            model.scheduler.stop_delaying();
            let (model, alive) = (Arc::downgrade(model), Arc::downgrade(&model.alive.0));
            self.retired.push(Retired { version, model, alive });
        }
        leaving.into_iter().chain(continued).collect()
    }

    /// Each later rule overrides the ones before it.
    fn states(&self) -> BTreeMap<Option<u64>, (State, String)> {
        let mut states = BTreeMap::new();
        for retired in &self.retired {
            let reason = self.absence.as_ref().map_or("unloaded", Error::message);
            states.insert(Some(retired.version), (State::Unavailable, reason));
        }
        for retired in self.retired.iter().filter(|retired| retired.is_alive()) {
            states.insert(Some(retired.version), (State::Unloading, ""));
        }
        if let Some(LoadFailure { versions, reason, .. }) = &self.failure {
            let failed = (State::Unavailable, reason.as_str());
            states.extend(versions.iter().map(|&version| (Some(version), failed)));
            if versions.is_empty() && self.ready.is_empty() {
                states = BTreeMap::from([(None, failed)]);
            }
        }
        if self.loading && self.ready.is_empty() {
            states = BTreeMap::from([(None, (State::Loading, ""))]);
        }
        let earlier =
            states.into_iter().map(|(version, (state, why))| (version, (state, why.to_owned())));
        let served = self.ready.iter().map(|(&version, model)| {
            let problem = model.health().problem();
            (
                Some(version),
                problem.map_or((State::Ready, String::new()), |why| (State::Unavailable, why)),
            )
        });
        earlier.chain(served).collect()
    }
}

impl Retired {
    fn is_alive(&self) -> bool {
        self.alive.strong_count() > 0
    }
}
