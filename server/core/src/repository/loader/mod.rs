//! From a model's folder to its running versions.

mod check;
mod renew;
mod reuse;
mod versions;
mod watch;

use std::{
    collections::{BTreeMap, HashSet},
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use despina_proto::ModelConfig;
use despina_tensor::{Error, Result};

pub(super) use self::{renew::Blueprint, reuse::Loaded, watch::Watch};
use super::folder::{self, CONFIG_FILE};
use crate::{
    Cache, Model, Models, Name, Signature,
    backend::{Alive, Backend, BackendChoice, BackendRegistry, Cancellation, Context, Plan},
    config::{
        self, Draft, Finding, Severity, check_as_written, defaults,
        support::{self, ServerFeatures},
        validate,
    },
    ensemble::{self, Find},
    scheduler::{Handover, Limiter, QueueLimits},
    scratch::Scratch,
};

pub struct Loader {
    pub backends: BackendRegistry,
    pub limits: QueueLimits,
    pub force_cpu: bool,
    pub auto_complete: bool,
    /// Prefers `configs/NAME.pbtxt` to `config.pbtxt`.
    pub config_name: Option<String>,
    pub retries: u32,
    pub cache: Option<Arc<Cache>>,
    pub limiter: Option<Arc<Limiter>>,
    /// Works out each [`Model::content_digest`] during the load, so that no later change can spoil it.
    pub hashes_files: bool,
}

#[derive(Clone)]
pub(super) struct Source {
    /// Empty for a model that is only a config. Its one version is the working directory.
    pub folder: PathBuf,
    /// JSON to use in place of the folder's config.
    pub config: Option<String>,
    /// What holds the folder, if a client sent its files or they were downloaded.
    pub temporary: Option<Arc<Scratch>>,
    /// A load call carried the config.
    pub is_sent: bool,
    /// It carried the files too.
    pub has_sent_files: bool,
}

/// A config that is valid as written, and the versions to complete it for.
struct Outline {
    draft: Draft,
    backend: Arc<dyn Backend>,
    versions: BTreeMap<u64, PathBuf>,
}

struct Planned {
    config: ModelConfig,
    signature: Signature,
    plan: Box<dyn Plan>,
    cancellation: Cancellation,
}

impl Loader {
    /// The models that an ensemble names, and whether a failure to load is to be borne.
    pub(super) fn peek(&self, source: &Source) -> (Vec<Name>, bool) {
        let config = self.read(source).map(|draft| draft.config).unwrap_or_default();
        let steps = ensemble::steps(&config).iter().map(|step| step.model_name.as_str().into());
        (steps.collect(), self.backends.is_optional(&config))
    }

    pub(super) fn has_text(&self, name: &str, source: &Source) -> bool {
        let outline = self.outline(name, &source.folder, self.read(source), &mut Vec::new());
        outline.is_some_and(|outline| outline.backend.has_text())
    }

    fn start(
        &self,
        Planned { config, signature, plan, cancellation }: Planned,
        models: &Models,
        folder: &Path,
        version: u64,
        (alive, handover): (Alive, &Handover),
        began: Instant,
    ) -> Result<Model> {
        let signature = Arc::new(signature);
        let context = Context {
            config: &config,
            signature: &signature,
            folder,
            version,
            limits: self.limits,
            limiter: self.limiter.as_ref(),
            alive: &alive,
            lanes: models.lanes(),
            cancellation: &cancellation,
            handover,
        };
        let started = plan
            .start(&context)
            .map_err(|error| error.context(format_args!("version {version}")))?;
        let is_cached = config.response_cache.is_some_and(|it| it.enable) && !streams(&config);
        Ok(Model {
            cache: self
                .cache
                .as_ref()
                .filter(|_| is_cached)
                .map(|cache| cache.model_cache(self.limits)),
            version,
            config,
            signature,
            statistics: Arc::default(),
            engine: started.engine,
            load_duration: began.elapsed(),
            scheduler: started.scheduler.into(),
            instances: handover.outcome.lock().as_ref().map(|resize| resize.running.clone()),
            text: started.text,
            alive,
            files: None,
        })
    }

    fn read(&self, source: &Source) -> Result<Draft> {
        if let Some(json) = &source.config {
            let is_loose = source.folder.as_os_str().is_empty();
            return Draft::from_json(
                if is_loose { "its config" } else { "the 'config' parameter" },
                json,
            );
        }
        let named =
            self.config_name.iter().map(|name| source.folder.join(format!("configs/{name}.pbtxt")));
        // A link to nothing is a config that cannot be read, not an absent one.
        match named
            .chain([source.folder.join(CONFIG_FILE)])
            .find(|file| file.symlink_metadata().is_ok())
        {
            Some(file) => Draft::from_file(&file),
            None if self.auto_complete => Ok(Draft::empty(source.folder.display())),
            None => Err(Error::invalid(format!(
                "{} has no {CONFIG_FILE}; add one, or drop --disable-auto-complete-config",
                source.folder.display()
            ))),
        }
    }

    fn outline(
        &self,
        name: &str,
        folder: &Path,
        draft: Result<Draft>,
        findings: &mut Vec<Finding>,
    ) -> Option<Outline> {
        let mut draft = draft.map_err(|error| findings.push(error.into())).ok()?;
        draft.may_complete = self.auto_complete;
        let written = std::mem::replace(&mut draft.config.name, name.to_owned());
        defaults::version_policy(&mut draft);
        // An ensemble's version folder is empty, and so is often lost on its way here.
        let is_bare = !ensemble::steps(&draft.config).is_empty() && !folder::has_versions(folder);
        let versions = match folder.as_os_str().is_empty() || is_bare {
            true => BTreeMap::from([(1, PathBuf::new())]),
            false => folder::select(&mut draft, folder),
        };
        let newest = versions.values().next_back().map(PathBuf::as_path);
        let can_choose = newest.is_some() || config::names_backend(&draft.config);
        let choice = can_choose.then(|| self.backends.choose(&draft.config, newest));
        // The versions were needed to choose the backend, but the config's own faults are listed first.
        let version_findings = draft.take_findings();
        if !written.is_empty() && written != name {
            draft.error("name", format_args!("the config names the model '{written}', but its folder is '{name}'; make them agree"));
        }
        self.check_fields(&mut draft, choice.as_ref());
        draft.add_findings(version_findings);
        let backend = choice.and_then(|choice| self.apply_backend(&mut draft, choice));
        let backend = backend.filter(|_| !draft.has_errors());
        findings.extend(draft.take_findings());
        Some(Outline { draft, backend: backend?, versions })
    }

    /// Checks the config as it was written, whether or not a backend was found for it.
    fn check_fields(&self, draft: &mut Draft, choice: Option<&BackendChoice>) {
        let backend = choice.and_then(|choice| choice.as_ref().ok());
        draft.field_support = self.backends.field_support(&draft.config, backend);
        check_as_written(draft);
    }

    /// Fills in the backend's defaults and runs its checks, or reports why there is no backend.
    fn apply_backend(&self, draft: &mut Draft, choice: BackendChoice) -> Option<Arc<dyn Backend>> {
        let backend = match choice {
            Ok(backend) => backend,
            Err(failure) => {
                draft.error(failure.field, failure.message);
                return None;
            }
        };
        defaults::for_backend(draft, &*backend, self.force_cpu);
        let server = ServerFeatures {
            has_response_cache: self.cache.is_some(),
            has_rate_limiter: self.limiter.is_some(),
        };
        support::check_for_backend(draft, &*backend, server);
        backend.check(draft);
        Some(backend)
    }
}

/// Whether its answers depend on more than the request, or are more than one.
fn streams(config: &ModelConfig) -> bool {
    config::sequence_batching(config).is_some()
        || config.model_transaction_policy.is_some_and(|it| it.decoupled)
}

fn plan(
    draft: &mut Draft,
    backend: &dyn Backend,
    sign: &dyn Fn(&ModelConfig) -> Result<Signature>,
    version_folder: &Path,
    (may_download, find): (bool, Find<'_>),
    findings: &mut Vec<Finding>,
) -> Option<Planned> {
    let mut steps = || {
        let plan = match backend.info().name {
            ensemble::PLATFORM => ensemble::plan(draft, find),
            _ => backend.plan(draft, version_folder, may_download)?,
        };
        if draft.config.response_cache.is_some_and(|it| it.enable) && streams(&draft.config) {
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
        let mut signature = sign(&draft.config)?;
        signature.inherit_labels(|output| plan.inherited_labels(output));
        signature.takes_batch_of_one = backend.info().takes_batch_of_one;
        signature.has_loose_outputs = backend.traits().has_loose_outputs;
        signature.keeps_order = plan.keeps_order();
        signature.is_proxy = plan.is_proxy();
        // A batch that fails is not run again row by row if the model keeps state, so all get one error.
        let keeps_state =
            config::sequence_batching(&draft.config).is_some_and(|it| it.state.is_empty());
        signature.separates_tenants = plan.separates_tenants() || keeps_state;
        let cancellation = draft.cancellation.clone();
        Ok::<_, Error>(Some(Planned {
            config: draft.config.clone(),
            signature,
            plan,
            cancellation,
        }))
    };
    let planned = steps();
    // Versions mostly share their faults.
    let mut known = HashSet::<Finding>::from_iter(findings.iter().cloned());
    let failure = planned.as_ref().err().cloned().map(Finding::from);
    let new = draft.take_findings().into_iter().chain(failure);
    findings.extend(new.filter(|finding| known.insert(finding.clone())));
    planned.ok().flatten()
}

/// Logs the warnings, and makes one error of the errors.
fn report<T>(value: Option<T>, findings: Vec<Finding>) -> Result<T> {
    let mut errors = Vec::new();
    for Finding { severity, message } in findings {
        match severity {
            Severity::Warning => tracing::warn!("{message}"),
            Severity::Error => errors.push(message),
        }
    }
    value.ok_or_else(|| Error::invalid(errors.join("\n")))
}
