//! From a model's folder to its running versions.

mod check;

use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use despina_proto::ModelConfig;
use despina_tensor::{Error, Result};
use tempfile::TempDir;

use super::folder::{self, CONFIG_FILE, Fingerprint};
use crate::{
    Cache, Model, Models, Name, Signature,
    backend::{Alive, Backend, Context, Plan},
    config::{self, Draft, Finding, Severity, check_as_written, defaults, support, validate},
    ensemble::{self, Find, Found},
    models::Versions,
    scheduler::{Limiter, QueueLimits},
};

pub struct Loader {
    pub backends: Vec<Arc<dyn Backend>>,
    pub limits: QueueLimits,
    pub force_cpu: bool,
    pub auto_complete: bool,
    /// Prefers `configs/NAME.pbtxt` to `config.pbtxt`.
    pub config_name: Option<String>,
    pub retries: u32,
    pub cache: Option<Arc<Cache>>,
    pub limiter: Option<Arc<Limiter>>,
}

#[derive(Clone)]
pub(super) struct Source {
    /// Empty for a model that is only a config. Its one version is the working directory.
    pub folder: PathBuf,
    /// JSON to use in place of the folder's config.
    pub config: Option<String>,
    /// What holds the folder, if a client sent its files or they were downloaded.
    pub temporary: Option<Arc<TempDir>>,
}

impl Source {
    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint::of(&self.folder, self.temporary.is_some())
    }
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
}

impl Loader {
    /// The models that an ensemble names, and whether a failure to load is to be borne.
    pub(super) fn peek(&self, source: &Source) -> (Vec<Name>, bool) {
        let config = self.read(source).map(|draft| draft.config).unwrap_or_default();
        let steps = ensemble::steps(&config).iter().map(|step| step.model_name.as_str().into());
        (steps.collect(), config::is_optional(&config))
    }

    pub(super) fn has_text(&self, name: &str, source: &Source) -> bool {
        let outline = self.outline(name, &source.folder, self.read(source), &mut Vec::new());
        outline.is_some_and(|outline| outline.backend.has_text())
    }

    /// The same ensemble, on the steps that are served now.
    pub(super) fn renew(&self, old: &Model, source: &Source, models: &Models) -> Result<Model> {
        let (draft, backend) = (Draft::of(old.config.clone()), Arc::new(ensemble::EnsembleBackend));
        let outline = Outline { draft, backend, versions: BTreeMap::new() };
        let model =
            self.load_version(&outline, source, old.version, Path::new(""), (models, &|_| Ok(())))?;
        Ok(Model { statistics: Arc::clone(&old.statistics), ..model })
    }

    /// Loads each version that the policy selects, or none. A version in `current` is kept if it
    /// is `unchanged`. A failure comes with the versions that were to load, if that is known.
    pub(super) fn load(
        &self,
        name: &str,
        source: &Source,
        models: &Models,
        unchanged: impl Fn(u64) -> bool,
        make_room: &dyn Fn(usize) -> Result<()>,
    ) -> Result<Versions, (Vec<u64>, Error)> {
        let mut findings = Vec::new();
        let outline = self.outline(name, &source.folder, self.read(source), &mut findings);
        let outline = report(outline, findings).map_err(|error| (Vec::new(), error))?;
        let current = models.versions(name).unwrap_or_default();
        let load = |(&version, folder): (&u64, &PathBuf)| {
            let earlier = current.iter().find(|model| model.version == version);
            if let Some(model) =
                earlier.filter(|it| unchanged(version) && !ensemble::is_stale(it, models))
            {
                model.cache.iter().for_each(|cache| cache.clear());
                return Ok((version, Arc::clone(model)));
            }
            let attempt = || {
                let outcome = catch_unwind(AssertUnwindSafe(|| {
                    self.load_version(&outline, source, version, folder, (models, make_room))
                }));
                outcome.unwrap_or_else(|_| {
                    Err(Error::internal("the backend panicked; the log has the details"))
                })
            };
            let mut model =
                (0..self.retries).fold(attempt(), |outcome, _| outcome.or_else(|_| attempt()))?;
            if let Some(earlier) = earlier {
                // Counters must not fall back to zero under a scraper.
                model.statistics = Arc::clone(&earlier.statistics);
            }
            tracing::info!(
                "loaded model '{name}' version {version} on {} in {:.0?}",
                model.engine,
                model.load_duration
            );
            Ok((version, Arc::new(model)))
        };
        outline
            .versions
            .iter()
            .map(load)
            .collect::<Result<_>>()
            .map_err(|error| (outline.versions.keys().copied().collect(), error))
    }

    fn load_version(
        &self,
        outline: &Outline,
        source: &Source,
        version: u64,
        folder: &Path,
        (models, make_room): (&Models, &dyn Fn(usize) -> Result<()>),
    ) -> Result<Model> {
        let (began, mut findings) = (Instant::now(), Vec::new());
        let find =
            |name: &str, version| ensemble::resolve(models, name, version).map(Found::Served);
        let (draft, backend) = (&mut outline.draft.fork(), &*outline.backend);
        let planned = plan(draft, backend, &source.folder, folder, (true, &find), &mut findings);
        let Planned { config, signature, plan } = report(planned, findings)?;
        make_room(plan.likely_bytes(&config))?;
        let (signature, alive) = (Arc::new(signature), Alive::with_files(source.temporary.clone()));
        let context = Context {
            config: &config,
            signature: &signature,
            folder: &source.folder,
            version,
            limits: self.limits,
            limiter: self.limiter.as_ref(),
            alive: &alive,
            lanes: models.lanes(),
        };
        let started = plan
            .start(&context)
            .map_err(|error| error.context(format_args!("version {version}")))?;
        let is_cached = config.response_cache.is_some_and(|it| it.enable) && !streams(&config);
        Ok(Model {
            cache: self.cache.as_ref().filter(|_| is_cached).map(Cache::shelf),
            version,
            config,
            signature,
            statistics: Arc::default(),
            engine: started.engine,
            load_duration: began.elapsed(),
            scheduler: started.scheduler,
            attachment: started.attachment,
            alive,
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
        if !written.is_empty() && written != name {
            draft.error("name", format_args!("the config names the model '{written}', but its folder is '{name}'; make them agree"));
        }
        check_as_written(&mut draft);
        defaults::version_policy(&mut draft);
        // An ensemble's version folder is empty, and so is often lost on its way here.
        let is_bare = !ensemble::steps(&draft.config).is_empty() && !folder::has_versions(folder);
        let versions = match folder.as_os_str().is_empty() || is_bare {
            true => BTreeMap::from([(1, PathBuf::new())]),
            false => folder::select(&mut draft, folder),
        };
        let newest = versions.values().next_back().map(PathBuf::as_path);
        let can_tell = newest.is_some()
            || !(draft.config.backend.is_empty() && draft.config.platform.is_empty());
        let backend = can_tell.then(|| self.settle_backend(&mut draft, newest)).flatten();
        let backend = backend.filter(|_| !draft.has_errors());
        findings.extend(draft.take_findings());
        Some(Outline { draft, backend: backend?, versions })
    }

    fn settle_backend(
        &self,
        draft: &mut Draft,
        version_folder: Option<&Path>,
    ) -> Option<Arc<dyn Backend>> {
        let backend = defaults::choose_backend(draft, &self.backends, version_folder)?;
        defaults::for_backend(draft, &*backend, self.force_cpu);
        support::check_for(draft, &*backend, self);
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
    folder: &Path,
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
        let mut signature = Signature::new(&draft.config, folder)?;
        signature.inherit_labels(|output| plan.inherited_labels(output));
        signature.takes_batch_of_one = backend.info().takes_batch_of_one;
        signature.has_loose_outputs = backend.has_loose_outputs();
        signature.keeps_order = plan.keeps_order();
        signature.separates_tenants = plan.separates_tenants();
        Ok::<_, Error>(Some(Planned { config: draft.config.clone(), signature, plan }))
    };
    let planned = steps();
    // Versions mostly share their faults.
    for finding in
        draft.take_findings().into_iter().chain(planned.as_ref().err().cloned().map(Finding::from))
    {
        if !findings.contains(&finding) {
            findings.push(finding);
        }
    }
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
