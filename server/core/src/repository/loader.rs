//! From a model's folder to its running versions. `despina check` takes the same steps, up to the
//! point where something would run.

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

use super::folder::{self, CONFIG_FILE};
use crate::{
    Model, Signature,
    backend::{Alive, Backend, Context, Plan},
    config::{Draft, Finding, Severity, defaults, support, validate},
    models::Versions,
    scheduler::QueueLimits,
};

pub struct Loader {
    pub backends: Vec<Arc<dyn Backend>>,
    pub limits: QueueLimits,
    pub force_cpu: bool,
    pub auto_complete: bool,
    /// Prefers `configs/NAME.pbtxt` to `config.pbtxt`.
    pub config_name: Option<String>,
    pub retries: u32,
}

pub(super) struct Source {
    /// Empty for a model that is only a config. Its one version is the working directory.
    pub folder: PathBuf,
    /// JSON to use in place of the folder's config.
    pub config: Option<String>,
    /// The folder, if it holds files that a client sent.
    pub uploaded: Option<Arc<TempDir>>,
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
    /// Everything that is wrong with a model, short of running it. Downloads nothing.
    pub fn check_model(&self, name: &str, folder: &Path) -> Vec<Finding> {
        let source = Source { folder: folder.to_owned(), config: None, uploaded: None };
        let draft = self.read(&source);
        let mut findings = Vec::new();
        if let Some(outline) = self.outline(name, folder, draft, &mut findings) {
            for version_folder in outline.versions.values() {
                plan(&outline, folder, version_folder, false, &mut findings);
            }
        }
        findings
    }

    /// What can be said of a config with no model beside it.
    pub fn check_config(&self, file: &Path) -> Vec<Finding> {
        let mut draft = match Draft::from_file(file) {
            Ok(draft) => draft,
            Err(error) => return vec![error.into()],
        };
        let config = &draft.config;
        let names_backend = !(config.backend.is_empty() && config.platform.is_empty());
        let lists_tensors = !config.input.is_empty() && !config.output.is_empty();
        check_as_written(&mut draft);
        if names_backend {
            self.settle_backend(&mut draft, None);
        }
        if lists_tensors {
            validate::batching(&mut draft);
        }
        draft.take_findings()
    }

    /// Loads each version that the policy selects, or none. A version in `current` is kept if it
    /// is `unchanged`. A failure comes with the versions that were to load, if that is known.
    pub(super) fn load(
        &self,
        name: &str,
        source: &Source,
        current: &[Arc<Model>],
        unchanged: impl Fn(u64) -> bool,
    ) -> Result<Versions, (Vec<u64>, Error)> {
        let mut findings = Vec::new();
        let outline = self.outline(name, &source.folder, self.read(source), &mut findings);
        let outline = report(outline, findings).map_err(|error| (Vec::new(), error))?;
        let load = |(&version, folder): (&u64, &PathBuf)| {
            let earlier = current.iter().find(|model| model.version == version);
            if let Some(model) = earlier.filter(|_| unchanged(version)) {
                return Ok((version, Arc::clone(model)));
            }
            let attempt = || {
                let outcome = catch_unwind(AssertUnwindSafe(|| {
                    self.load_version(&outline, source, version, folder)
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
    ) -> Result<Model> {
        let (began, mut findings) = (Instant::now(), Vec::new());
        let planned = plan(outline, &source.folder, folder, true, &mut findings);
        let Planned { config, signature, plan } = report(planned, findings)?;
        let (signature, alive) = (Arc::new(signature), Alive(Arc::new(source.uploaded.clone())));
        let context = Context {
            config: &config,
            signature: &signature,
            folder: &source.folder,
            limits: self.limits,
            alive: &alive,
        };
        let started = plan
            .start(&context)
            .map_err(|error| error.context(format_args!("version {version}")))?;
        Ok(Model {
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
        let versions = match folder.as_os_str().is_empty() {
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
        backend.check(draft);
        Some(backend)
    }
}

fn check_as_written(draft: &mut Draft) {
    validate::as_written(draft);
    support::check(draft);
}

fn plan(
    outline: &Outline,
    folder: &Path,
    version_folder: &Path,
    may_download: bool,
    findings: &mut Vec<Finding>,
) -> Option<Planned> {
    let mut draft = outline.draft.fork();
    let mut steps = || {
        let Some(plan) = outline
            .backend
            .plan(&mut draft, version_folder, may_download)?
            .filter(|_| !draft.has_errors())
        else {
            return Ok(None);
        };
        validate::completed(&mut draft);
        if draft.has_errors() {
            return Ok(None);
        }
        defaults::batching(&mut draft);
        let mut signature = Signature::new(&draft.config, folder)?;
        signature.takes_batch_of_one = outline.backend.info().takes_batch_of_one;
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
