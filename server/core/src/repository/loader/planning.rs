//! Takes one version through its backend. Planning completes the config from the version's files, and
//! starting the plan makes the model.

use std::{collections::HashSet, path::Path, sync::Arc, time::Instant};

use despina_proto::ModelConfig;
use despina_tensor::Result;

use super::Loader;
use crate::{
    Model, Models, Signature,
    backend::{Backend, Cancellation, LoadPlan, ModelLease, StartContext},
    config::{self, ConfigDraft, Finding, defaults, validate},
    ensemble::{self, FindStepModel},
    scheduler::SchedulerHandover,
};

/// What planning one version takes, besides its config.
pub(super) struct VersionPlanner<'a> {
    pub backend: &'a dyn Backend,
    pub version_folder: &'a Path,
    /// Whether the backend may download files and run the model's code, as in [`Backend::plan`].
    pub may_download: bool,
    /// Finds the model for a step of an ensemble.
    pub find_step: FindStepModel<'a>,
    /// Makes the signature of the completed config.
    pub make_signature: &'a dyn Fn(&ModelConfig) -> Result<Signature>,
}

/// A version whose config is complete and valid, and that is ready to start.
pub(super) struct PlannedVersion {
    pub config: ModelConfig,
    signature: Signature,
    pub plan: Box<dyn LoadPlan>,
    cancellation: Cancellation,
}

/// What starting one version takes, besides its plan.
pub(super) struct StartOptions<'a> {
    pub models: &'a Models,
    /// The model's folder, which holds the version folders.
    pub folder: &'a Path,
    pub version: u64,
    pub lease: ModelLease,
    /// The running instances that the new version takes over, if any.
    pub handover: &'a SchedulerHandover,
    /// When the version's load began.
    pub began: Instant,
}

impl VersionPlanner<'_> {
    /// Completes `draft`, and adds what is wrong with it to `findings`. Returns `None` after an error,
    /// or if the backend would have had to download or run something that it may not.
    pub fn plan(
        &self,
        draft: &mut ConfigDraft,
        findings: &mut Vec<Finding>,
    ) -> Option<PlannedVersion> {
        let (planned, failure) = match self.try_plan(draft) {
            Ok(planned) => (planned, None),
            Err(error) => (None, Some(Finding::from(error))),
        };
        // Versions mostly share their faults, and each fault is reported once.
        let mut seen: HashSet<Finding> = findings.iter().cloned().collect();
        for finding in draft.take_findings().into_iter().chain(failure) {
            if seen.insert(finding.clone()) {
                findings.push(finding);
            }
        }
        planned
    }

    fn try_plan(&self, draft: &mut ConfigDraft) -> Result<Option<PlannedVersion>> {
        let plan = if self.backend.info().name == ensemble::PLATFORM {
            ensemble::plan(draft, self.find_step)
        } else {
            self.backend.plan(draft, self.version_folder, self.may_download)?
        };
        if asks_for_cache(&draft.config) && !is_cacheable(&draft.config) {
            draft.warn(
                "response_cache",
                "'response_cache' has no effect on a decoupled model or on sequences",
            );
        }
        let Some(plan) = plan.filter(|_| !draft.has_errors()) else {
            return Ok(None);
        };
        validate::completed(draft);
        if draft.has_errors() {
            return Ok(None);
        }
        defaults::batching(draft);
        let signature = self.signature(&draft.config, &*plan)?;
        let cancellation = draft.cancellation.clone();
        Ok(Some(PlannedVersion { config: draft.config.clone(), signature, plan, cancellation }))
    }

    fn signature(&self, config: &ModelConfig, plan: &dyn LoadPlan) -> Result<Signature> {
        let mut signature = (self.make_signature)(config)?;
        signature.inherit_labels(|output| plan.inherited_labels(output));
        signature.takes_batch_of_one = self.backend.info().takes_batch_of_one;
        signature.has_loose_outputs = self.backend.traits().has_loose_outputs;
        signature.keeps_order = plan.keeps_order();
        signature.is_proxy = plan.is_proxy();
        // If a model keeps its sequences' state itself, a batch that fails cannot be run again row by
        // row. All its requests then get the same error, which must not reach another tenant.
        let keeps_own_state =
            config::sequence_batching(config).is_some_and(|batching| batching.state.is_empty());
        signature.separates_tenants = plan.separates_tenants() || keeps_own_state;
        Ok(signature)
    }
}

impl Loader {
    /// Starts a version. The result can serve, but is in no table yet.
    pub(super) fn start(
        &self,
        planned: PlannedVersion,
        options: StartOptions<'_>,
    ) -> Result<Model> {
        let PlannedVersion { mut config, signature, plan, cancellation } = planned;
        let StartOptions { models, folder, version, lease, handover, began } = options;
        let signature = Arc::new(signature);
        let context = StartContext {
            config: &config,
            signature: &signature,
            folder,
            version,
            limits: self.limits,
            limiter: self.limiter.as_ref(),
            lease: &lease,
            sequence_lanes: models.lanes(),
            cancellation: &cancellation,
            handover,
            actual_groups: Default::default(),
        };
        let started = plan
            .start(&context)
            .map_err(|error| error.context(format_args!("version {version}")))?;
        if let Some(groups) = context.actual_groups.into_inner() {
            config.instance_group = groups;
        }
        let cache = match &self.cache {
            Some(cache) if asks_for_cache(&config) && is_cacheable(&config) => {
                Some(cache.model_cache(self.limits))
            }
            _ => None,
        };
        Ok(Model {
            cache,
            version,
            config,
            signature,
            statistics: Arc::default(),
            engine: started.engine,
            load_duration: began.elapsed(),
            scheduler: started.scheduler.into(),
            instances: handover.outcome.lock().as_ref().map(|resize| resize.running.clone()),
            text: started.text,
            lease,
            files: None,
        })
    }
}

fn asks_for_cache(config: &ModelConfig) -> bool {
    config.response_cache.is_some_and(|cache| cache.enable)
}

/// Returns whether a request gets exactly one response, which depends on that request alone.
fn is_cacheable(config: &ModelConfig) -> bool {
    let is_decoupled = config.model_transaction_policy.is_some_and(|policy| policy.decoupled);
    config::sequence_batching(config).is_none() && !is_decoupled
}
