//! From a model's folder to its running versions.

mod check;
mod renew;
mod watch;

use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use despina_proto::ModelConfig;
use despina_tensor::{Error, Result};

pub(super) use self::{renew::Blueprint, watch::Watch};
use super::folder::{self, CONFIG_FILE};
use crate::{
    Cache, Model, Models, Name, Signature,
    backend::{Alive, Backend, Cancellation, Context, Plan},
    config::{self, Draft, Finding, Severity, check_as_written, defaults, support, validate},
    ensemble::{self, Find, Found},
    files::{LoadedFiles, Scope},
    models::Versions,
    scheduler::{Limiter, QueueLimits},
    scratch::Scratch,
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
}

/// A config that is valid as written, and the versions to complete it for.
struct Outline {
    draft: Draft,
    backend: Arc<dyn Backend>,
    versions: BTreeMap<u64, PathBuf>,
}

/// One load of one model.
struct Load<'a> {
    source: &'a Source,
    outline: &'a Outline,
    models: &'a Models,
    make_room: &'a dyn Fn(usize) -> Result<()>,
    watch: &'a mut Watch,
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
        (steps.collect(), config::is_optional(&config))
    }

    pub(super) fn has_text(&self, name: &str, source: &Source) -> bool {
        let outline = self.outline(name, &source.folder, self.read(source), &mut Vec::new());
        outline.is_some_and(|outline| outline.backend.has_text())
    }

    /// Loads each version that the policy selects, or none. A version that is served is kept if its
    /// files are unchanged. A failure comes with the versions that were to load, if that is known.
    pub(super) fn load(
        &self,
        name: &str,
        source: &Source,
        models: &Models,
        watch: &mut Watch,
        make_room: &dyn Fn(usize) -> Result<()>,
    ) -> Result<Versions, (Vec<u64>, Error)> {
        let early = |error| (Vec::new(), error);
        let common = watch.begin(source, &source.folder, Scope::Common).map_err(early)?;
        let mut findings = Vec::new();
        let outline = self.outline(name, &source.folder, self.read(source), &mut findings);
        let mut outline = report(outline, findings).map_err(early)?;
        outline.draft.has_fixed_files = source.temporary.is_some();
        let current = models.versions(name).unwrap_or_default();
        let mut load = Load { source, outline: &outline, models, make_room, watch };
        let load_or_keep = |(&version, folder): (&u64, &PathBuf)| {
            let files = LoadedFiles {
                common: Arc::clone(&common),
                version: load.watch.begin(source, folder, Scope::Whole)?,
                named: Vec::new(),
                late: Default::default(),
                is_sent: source.is_sent,
            };
            let earlier = current.iter().find(|model| model.version == version);
            if let Some(model) = earlier.filter(|_| source.config.is_none())
                && let Some(old) = &model.files
                && old.matches(&files.common, &files.version)
                && !ensemble::is_stale(model, models)
            {
                load.watch.named.extend(old.named.iter().cloned().chain(old.late.trees()));
                model.cache.iter().for_each(|cache| cache.clear());
                return Ok((version, Arc::clone(model)));
            }
            let mut attempt = || {
                let outcome = catch_unwind(AssertUnwindSafe(|| {
                    self.load_version(&mut load, version, folder, files.clone())
                }));
                outcome.unwrap_or_else(|_| {
                    Err(Error::internal("the backend panicked; the log has the details"))
                })
            };
            let first = attempt();
            let mut model =
                (0..self.retries).fold(first, |outcome, _| outcome.or_else(|_| attempt()))?;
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
            .map(load_or_keep)
            .collect::<Result<_>>()
            .map_err(|error| (outline.versions.keys().copied().collect(), error))
    }

    fn load_version(
        &self,
        Load { source, outline, models, make_room, watch }: &mut Load<'_>,
        version: u64,
        folder: &Path,
        mut files: LoadedFiles,
    ) -> Result<Model> {
        let began = Instant::now();
        // Before the model's own code can add to its folder.
        self.hash(&files, &*outline.backend);
        let mut findings = Vec::new();
        let mut draft = outline.draft.fork();
        let find =
            |name: &str, version| ensemble::resolve(models, name, version).map(Found::Served);
        let sign = |config: &ModelConfig| Signature::new(config, &source.folder);
        let planned =
            plan(&mut draft, &*outline.backend, &sign, folder, (true, &find), &mut findings);
        watch.has_run_code |= draft.runs_own_code;
        files.late = draft.late_files;
        let known = files.late.trees();
        watch.named.extend(known.iter().cloned());
        files.named = watch.add_named(draft.named_files, [&files.common, &files.version])?;
        let planned = report(planned, findings)?;
        self.hash(&files, &*outline.backend);
        make_room(planned.plan.likely_bytes(&planned.config))?;
        let alive = Alive::with_files(source.temporary.clone());
        let model = self.start(planned, models, &source.folder, version, alive, began);
        // One that has changed already may be the model's own work, and would have every poll reload it.
        let later = files.late.trees().into_iter().skip(known.len());
        watch.named.extend(later.filter(|tree| tree.matches(&tree.again())));
        Ok(Model { files: Some(files), ..model? })
    }

    /// Each part of the files remembers its digest. A text model's backend hashes its own weights.
    fn hash(&self, files: &LoadedFiles, backend: &dyn Backend) {
        if self.hashes_files && !backend.has_text() {
            files.digest();
        }
    }

    fn start(
        &self,
        Planned { config, signature, plan, cancellation }: Planned,
        models: &Models,
        folder: &Path,
        version: u64,
        alive: Alive,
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
        signature.has_loose_outputs = backend.has_loose_outputs();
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
