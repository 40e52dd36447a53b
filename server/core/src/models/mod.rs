//! The table of models: which can be called now, and what became of the others.
//!
//! Frontends look models up here. Only the [repository](crate::repository), or a gateway, changes it.

mod entry;
mod index;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, OnceLock, Weak},
};

use despina_base::spelling;
use despina_tensor::{Error, Quoted, Result};
use parking_lot::RwLock;

pub(crate) use self::entry::{LoadFailure, Versions};
use self::entry::{ModelEntry, RetiredVersion};
pub use self::index::{IndexEntry, ModelState};
use crate::{
    CallContext, Model, Name,
    metrics::custom::Registry,
    repository::Repository,
    sequence::{SequenceKey, SequenceLanes},
    stopping::shutting_down,
};

/// Every model of one server, by name and version.
#[derive(Default)]
pub struct Models {
    table: RwLock<ModelTable>,
    custom_metrics: Registry,
    lanes: Arc<SequenceLanes>,
    /// The repository that loads a model when a request names it. It is set only in on-demand mode.
    pub(crate) on_demand_repository: OnceLock<Weak<Repository>>,
}

#[derive(Default)]
struct ModelTable {
    entries: BTreeMap<Name, ModelEntry>,
    /// Whether the server is stopping.
    is_closed: bool,
}

/// Looking models up.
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

    /// Returns one version of a served model, or its highest if `version` is `None`. It fails once the
    /// server is stopping.
    pub fn resolve(&self, name: &str, version: Option<u64>) -> Result<Arc<Model>> {
        let table = self.table.read();
        table.check_open()?;
        table.resolve(name, version)
    }

    /// [Resolves](Self::resolve) a model for a client's inference request. While the server stops, the
    /// result takes only the later steps of sequences that have begun.
    pub fn resolve_for_client(&self, name: &str, version: Option<u64>) -> Result<Arc<Model>> {
        let table = self.table.read();
        let model = table.resolve(name, version);
        if !table.is_closed {
            return model;
        }
        drop(table);
        let model = model.map_err(|_| shutting_down())?;
        Ok(Arc::new(model.only_for_open_sequences(&self.lanes)))
    }

    /// [Resolves](Self::resolve) a model for another model. That one has already accepted its request,
    /// so this also works while the server stops.
    pub fn resolve_for_model(&self, name: &str, version: Option<u64>) -> Result<Arc<Model>> {
        self.table.read().resolve(name, version)
    }

    /// Returns whether a caller must call [`Self::ensure_loaded`] before it resolves a model.
    pub fn is_on_demand(&self) -> bool {
        self.on_demand_repository.get().is_some()
    }

    /// Where models load on demand, waits for this one, which then stays loaded while the result is held.
    /// Elsewhere it returns `None`. `byte_size` is the memory that the caller holds meanwhile.
    pub async fn ensure_loaded(
        &self,
        name: &str,
        byte_size: usize,
        context: &CallContext,
    ) -> Result<Option<Arc<Model>>> {
        let Some(repository) = self.on_demand_repository() else { return Ok(None) };
        // A stopping server loads nothing. It refuses the caller when that resolves the model.
        if self.is_closed() {
            return Ok(None);
        }
        // The future is boxed, so that its size is not added to that of every inference.
        Box::pin(repository.ensure_loaded(name, byte_size, None, context)).await.map(Some)
    }

    /// Returns the language models and encoders that a request would load. This reads their configs.
    pub fn loadable_text_models(&self) -> Vec<Name> {
        match self.on_demand_repository() {
            Some(repository) => repository.loadable_text_models(),
            None => Vec::new(),
        }
    }

    fn on_demand_repository(&self) -> Option<Arc<Repository>> {
        self.on_demand_repository.get()?.upgrade()
    }

    /// Returns every served version of one model, lowest first.
    pub fn versions(&self, name: &str) -> Result<Vec<Arc<Model>>> {
        let table = self.table.read();
        table.check_open()?;
        Ok(table.served_versions(name)?.values().cloned().collect())
    }

    /// Returns a model's served versions, also while the server stops. Unlike [`Self::versions`], it
    /// spends nothing on an error's text, which lists the other models.
    pub(crate) fn served(&self, name: &str) -> Versions {
        self.table.read().entries.get(name).map(|entry| entry.served.clone()).unwrap_or_default()
    }

    pub(crate) fn served_version(&self, name: &str, version: u64) -> Option<Arc<Model>> {
        self.table.read().entries.get(name)?.served.get(&version).cloned()
    }

    pub(crate) fn highest_version(&self, name: &str) -> Option<Arc<Model>> {
        self.table.read().entries.get(name)?.served.values().next_back().cloned()
    }

    pub(crate) fn is_served(&self, name: &str) -> bool {
        self.table.read().entries.get(name).is_some_and(|entry| !entry.served.is_empty())
    }

    /// Returns every served version of every model, or none once the server is stopping.
    pub fn all(&self) -> Vec<Arc<Model>> {
        let table = self.table.read();
        if table.is_closed { Vec::new() } else { table.models().cloned().collect() }
    }

    /// Returns whether a model that was to be served from the start is still broken. A load that fails
    /// later does not count, because it must not take a server's other models out of a load balancer.
    pub fn has_start_up_failure(&self) -> bool {
        let table = self.table.read();
        let mut failures = table.entries.values().filter_map(|entry| entry.failure.as_ref());
        failures.any(|failure| failure.at_start_up)
    }

    /// Returns the memory of the served models, and that of the retired ones that are still finishing.
    pub fn byte_sizes(&self) -> (usize, usize) {
        let table = self.table.read();
        let retired = table.entries.values().flat_map(|entry| &entry.retired);
        // These may become the last references, and so are dropped outside the lock.
        let unloading: Vec<_> = retired.filter_map(|retired| retired.footprint.upgrade()).collect();
        let served_bytes = table.models().map(|model| model.byte_size()).sum();
        drop(table);
        (served_bytes, unloading.iter().map(|footprint| footprint.byte_size()).sum())
    }

    /// Returns the idle models, beginning with the one that was used least recently.
    pub(crate) fn idle(&self) -> Vec<Name> {
        let table = self.table.read();
        let mut idle: Vec<_> = table.entries.iter().filter(|(_, entry)| entry.is_idle()).collect();
        idle.sort_by_cached_key(|(_, entry)| entry.last_used());
        idle.into_iter().map(|(name, _)| name.clone()).collect()
    }

    /// Returns the metrics that models' own code has defined.
    pub fn custom_metrics(&self) -> &Registry {
        &self.custom_metrics
    }
}

/// Sequences, and stopping the server.
impl Models {
    /// Returns the state of the sequences that models pass on to others. It outlasts a reload.
    pub fn lanes(&self) -> &Arc<SequenceLanes> {
        &self.lanes
    }

    /// Ends a sequence, one of whose steps was meant for this model and will never be submitted.
    pub fn abort_sequence(&self, name: &str, version: Option<u64>, sequence: &SequenceKey) {
        // Later steps may still reach a model that has been replaced, for example from a gateway that
        // has not heard of the change.
        for model in &self.retired_but_held(name, version) {
            model.abort_sequence(sequence);
        }
        match self.resolve_for_model(name, version) {
            Ok(model) => model.abort_sequence(sequence),
            // The state of an ensemble or a proxy model is elsewhere, and is still there when the model
            // comes back.
            Err(_) if self.table.read().entries.contains_key(name) => {
                self.lanes.remember_abort(&name.into(), sequence)
            }
            Err(_) => {}
        }
    }

    /// Returns the retired versions of a model that someone can still submit to. A `version` of `None`
    /// means any.
    fn retired_but_held(&self, name: &str, version: Option<u64>) -> Vec<Arc<Model>> {
        let table = self.table.read();
        let Some(entry) = table.entries.get(name) else { return Vec::new() };
        entry
            .retired
            .iter()
            .filter(|retired| version.is_none_or(|version| version == retired.version))
            .filter_map(|retired| retired.model.upgrade())
            .collect()
    }

    /// Returns whether a sequence that has begun may still get another step.
    pub fn has_open_sequences(&self) -> bool {
        !self.models_with_open_sequences().is_empty()
    }

    fn models_with_open_sequences(&self) -> BTreeSet<Name> {
        // Steps on their way are looked for first, since one leaves its gate only once its model has it.
        let mut names: BTreeSet<Name> = self.lanes.models_with_steps().into_iter().collect();
        let table = self.table.read();
        let open = table.models().filter(|model| model.scheduler.has_open_sequences());
        names.extend(open.map(|model| model.name().clone()));
        names
    }

    /// Returns whether [`Self::close`] has been called.
    pub fn is_closed(&self) -> bool {
        self.table.read().is_closed
    }

    /// Refuses all further callers, other than those of sequences that have begun, and lets each model
    /// finish the requests that it has.
    pub fn close(&self) {
        self.table.write().is_closed = true;
        for model in self.table.read().models() {
            model.scheduler.stop_delaying();
        }
        self.draining();
    }

    /// Returns the models that have been taken out of service and still have work.
    ///
    /// After [`Self::close`], this is also what unloads the models. It does so once no request can call
    /// another model, and no sequence is open.
    pub fn draining(&self) -> Vec<Name> {
        let is_closed = self.is_closed();
        let mut busy = BTreeSet::new();
        if is_closed {
            // Models that call others are looked for first, since one may open a sequence before it ends.
            busy.extend(self.models_that_may_be_calling());
            busy.extend(self.models_with_open_sequences());
        }
        let mut table = self.table.write();
        let mut unloaded = Vec::new();
        if is_closed && busy.is_empty() {
            for entry in table.entries.values_mut() {
                unloaded.push(entry.replace_served(Versions::new()));
            }
        }
        drop(table);
        drop(unloaded);
        for (name, entry) in &self.table.read().entries {
            if entry.retired.iter().any(RetiredVersion::is_in_memory) {
                busy.insert(name.clone());
            }
        }
        busy.into_iter().collect()
    }

    fn models_that_may_be_calling(&self) -> Vec<Name> {
        let table = self.table.read();
        table
            .models()
            .filter(|model| model.scheduler.may_call_models() && model.statistics.is_busy())
            .map(|model| model.name().clone())
            .collect()
    }
}

/// Changing the table. Dropping a model may take time, so that is always done outside the lock.
impl Models {
    /// Marks a model as loading. Its old versions go on serving.
    pub(crate) fn begin_load(&self, name: &Name) {
        self.table.write().entries.entry(name.clone()).or_default().is_loading = true;
    }

    /// Swaps in the versions that loaded, or records why none did and leaves the old ones serving.
    pub(crate) fn end_load(&self, name: &Name, result: Result<Versions, LoadFailure>) {
        let mut table = self.table.write();
        // In on-demand mode, a model that is finishing a request may have asked for this one.
        let is_too_late = table.is_closed && !self.is_on_demand();
        let entry = table.entries.entry(name.clone()).or_default();
        entry.is_loading = false;
        let earlier_failure = entry.failure.take();
        let unserved = match result {
            Ok(versions) if is_too_late => versions,
            Ok(versions) => entry.replace_served(versions),
            Err(mut failure) => {
                failure.at_start_up |= earlier_failure.is_some_and(|earlier| earlier.at_start_up);
                entry.failure = Some(failure);
                Versions::new()
            }
        };
        drop(table);
        drop(unserved);
    }

    /// Makes a gateway's proxy models the versions of the model `name`. While there are none, callers get
    /// the error `why_absent`, whose message completes a sentence that begins "model 'NAME'".
    pub fn set_proxy_models(&self, name: &str, models: Vec<Arc<Model>>, why_absent: Error) {
        let versions = models.into_iter().map(|model| (model.version, model)).collect();
        self.table.write().entries.entry(name.into()).or_default().why_absent = Some(why_absent);
        self.end_load(&name.into(), Ok(versions));
    }

    /// Takes all versions of a model out of service. Returns whether any was being served.
    pub(crate) fn unload(&self, name: &str) -> bool {
        self.unload_if(name, |_| true)
    }

    /// [Unloads](Self::unload) a model only if it is idle. No request can get hold of the model between
    /// that test and the unload.
    pub(crate) fn unload_if_idle(&self, name: &str) -> bool {
        self.unload_if(name, ModelEntry::is_idle)
    }

    fn unload_if(&self, name: &str, condition: impl FnOnce(&ModelEntry) -> bool) -> bool {
        let mut table = self.table.write();
        let Some(entry) = table.entries.get_mut(name).filter(|entry| condition(entry)) else {
            return false;
        };
        entry.failure = None;
        let unloaded = entry.replace_served(Versions::new());
        if entry.retired.is_empty() {
            table.entries.remove(name);
        }
        drop(table);
        !unloaded.is_empty()
    }
}

impl ModelTable {
    /// Returns every served version of every model.
    fn models(&self) -> impl Iterator<Item = &Arc<Model>> {
        self.entries.values().flat_map(|entry| entry.served.values())
    }

    fn check_open(&self) -> Result<()> {
        if self.is_closed { Err(shutting_down()) } else { Ok(()) }
    }

    fn resolve(&self, name: &str, version: Option<u64>) -> Result<Arc<Model>> {
        let served = self.served_versions(name)?;
        let model = match version {
            Some(version) => served.get(&version),
            None => served.values().next_back(),
        };
        model.cloned().ok_or_else(|| {
            Error::not_found(format!(
                "model '{name}' does not serve version {}; it serves {:?}",
                version.unwrap_or_default(),
                served.keys()
            ))
        })
    }

    /// Returns a model's served versions, or an error that says why it has none.
    fn served_versions(&self, name: &str) -> Result<&Versions> {
        let reason = match self.entries.get(name) {
            Some(entry) if !entry.served.is_empty() => return Ok(&entry.served),
            Some(ModelEntry { why_absent: Some(error), .. }) => {
                return Err(Error::new(error.kind(), format!("model {} {error}", Quoted(name))));
            }
            Some(ModelEntry { is_loading: true, .. }) => "is still loading".to_owned(),
            Some(ModelEntry { failure: Some(failure), .. }) => {
                format!("failed to load: {}", failure.reason)
            }
            Some(_) => "has been unloaded".to_owned(),
            None => {
                let loaded = self.entries.iter().filter(|(_, entry)| !entry.served.is_empty());
                let loaded = spelling::list(loaded.map(|(name, _)| name.as_str()));
                format!("is not loaded; the loaded models are {loaded}")
            }
        };
        Err(Error::not_found(format!("model {} {reason}", Quoted(name))))
    }
}
