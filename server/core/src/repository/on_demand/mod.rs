//! On-demand mode: an inference request for a model that is not served loads that model.
//!
//! The requests for one model wait in one [queue](waiting), and hold no thread. However many they are,
//! one thread loads the model for all of them.

mod waiting;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use despina_base::{spelling, threads};
use despina_tensor::{Error, ErrorKind, Quoted, Result};

pub(super) use self::waiting::WaitingRequests;
use super::{
    ControlMode, Repository, RepositoryRoot,
    active_load::{self, ActiveLoad, LoadCause},
    folder,
};
use crate::{
    CallContext, Model, Name, backend::config_for, stopping::shutting_down, trace::SpanKind,
};

impl Repository {
    /// Returns a model's highest version, and first waits for it to load if it is not served. The model
    /// is not evicted while the result is held.
    ///
    /// `byte_size` is the memory that the caller holds meanwhile. `calling_model` is the model that
    /// wants this one, or `None` if a client does.
    pub async fn ensure_loaded(
        self: Arc<Self>,
        name: &str,
        byte_size: usize,
        calling_model: Option<&str>,
        context: &CallContext,
    ) -> Result<Arc<Model>> {
        if let Some(model) = self.use_served(name) {
            return Ok(model);
        }
        let name = self.resolve_source_name(name);
        if let Some(model) = self.use_served(name) {
            return Ok(model);
        }
        let add_context = |error: Error| error.context(format_args!("model {}", Quoted(name)));
        folder::check_name(name).map_err(|error| add_context(Error::not_found(error.message())))?;
        let start_load = |name: &Name| {
            let repository = self.shared();
            let name = name.clone();
            threads::spawn("demand", move || repository.load_for_waiting_requests(&name))
        };
        let waiter = self
            .waiting_requests
            .join(name.into(), byte_size, calling_model, start_load)
            .map_err(add_context)?;
        let trace = context.trace_for(name);
        let span = trace.and_then(|trace| trace.span("load", SpanKind::Internal));
        let result = waiter.wait().await;
        if let (Some(mut span), Err(error)) = (span, &result) {
            span.fail(error.message());
        }
        result
    }

    /// Returns a model's highest version if it is served, and marks it as recently used.
    fn use_served(&self, name: &str) -> Option<Arc<Model>> {
        let model = self.models.highest_version(name)?;
        model.lease.0.touch();
        Some(model)
    }

    /// A model that has no folder is also known by its source, such as its hub id. Returns the name of
    /// the model whose source is `name`, or else `name` itself.
    fn resolve_source_name<'a>(&'a self, name: &'a str) -> &'a str {
        let folderless = &self.roots.folderless;
        if folderless.contains_key(name) {
            return name;
        }
        let by_source = folderless.iter().find(|(_, config)| **config == config_for(name));
        by_source.map_or(name, |(model_name, _)| model_name)
    }

    /// Loads a model, and then wakes the requests that wait for it. This runs on the queue's own thread.
    fn load_for_waiting_requests(&self, name: &Name) {
        let result = catch_unwind(AssertUnwindSafe(|| self.load_on_demand(name)));
        let result = result.unwrap_or(Err(Error::internal("the load panicked")));
        if let Some(result) = result.transpose() {
            self.waiting_requests.finish(name, result);
        }
        if let Some(budget_bytes) = self.budget_bytes() {
            self.trim_to_budget(budget_bytes);
        }
    }

    /// Loads a model. Returns `None` if all its requests went away before the load could begin.
    fn load_on_demand(&self, name: &Name) -> Result<Option<Arc<Model>>> {
        let ControlMode::OnDemand { budget_bytes, threads } = self.mode else {
            return Err(Error::internal("models do not load on demand"));
        };
        let locations = self.roots.find_or_scan(name)?;
        if !locations.contains_key(name) {
            let advice = spelling::advice(name, locations.keys().map(Name::as_str));
            let cause = format!("model {} is in no repository", Quoted(name));
            return Err(Error::not_found(cause).with_advice(advice));
        }

        let waiting = &self.waiting_requests;
        // A model that calls this one may itself be loading, and so hold the permit that this load
        // would wait for. On a stopping server, the load fails at once.
        let needs_no_permit = || waiting.has_model_caller(name) || self.models.is_closed();
        let permit = loop {
            let stops_waiting = || needs_no_permit() || waiting.is_empty(name);
            let permit = self.load_permits.acquire(threads, stops_waiting);
            if waiting.remove_if_empty(name) {
                return Ok(None);
            }
            if permit.is_some() || needs_no_permit() {
                break permit;
            }
        };
        if let Some(model) = self.models.highest_version(name) {
            return Ok(Some(model));
        }

        let load = ActiveLoad::new(self, name, LoadCause::OnDemand, None, Arc::default());
        load.check()?;
        let source = load.locate();
        let has_changed = self.changed_fingerprint(name, &source).is_some();
        if let Some(error) = waiting.recent_failure(name)
            && !has_changed
        {
            return Err(error);
        }
        match self.load_within_budget(budget_bytes, load, source) {
            Ok(model) => Ok(Some(model)),
            Err(error) if active_load::is_replaced(&error) => {
                drop(permit);
                self.wait_for_calls(name, || Ok(()))?;
                self.load_on_demand(name)
            }
            Err(error) => Err(self.report_load_failure(name, &error)),
        }
    }

    /// Returns the error that the waiting requests get. A failure that a retry would not mend is
    /// remembered for a while.
    fn report_load_failure(&self, name: &Name, error: &Error) -> Error {
        if self.models.is_closed() {
            return shutting_down();
        }
        let message = format!("model {} failed to load: {error}", Quoted(name));
        if error.kind() == ErrorKind::Unavailable {
            return Error::unavailable(message);
        }
        let error = Error::not_found(message);
        self.waiting_requests.remember_failure(name, error.clone());
        error
    }

    /// Returns the language models and encoders that are not served, and that a request would load.
    /// Models in buckets are left out, because only a download would tell what they are.
    pub(crate) fn loadable_text_models(&self) -> Vec<Name> {
        let locations = self.roots.scan().unwrap_or_default();
        let has_text = |name: &Name| match &locations[name][..] {
            // A model with no folder is always a text model.
            [] => true,
            [RepositoryRoot::Folder(_)] => {
                let source = self.roots.locate(name, &locations);
                source.is_ok_and(|source| self.loader.has_text(name, &source))
            }
            _ => false,
        };
        let names = locations.keys();
        names.filter(|name| !self.models.is_served(name) && has_text(name)).cloned().collect()
    }
}
