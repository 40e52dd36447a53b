//! The part of a load that all versions share: reading the config, selecting the versions, and choosing
//! the backend.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use despina_tensor::{Error, Result};

use super::Loader;
use crate::{
    Name,
    backend::{Backend, BackendChoice},
    config::{
        self, ConfigDraft, Finding, defaults,
        support::{self, ServerFeatures},
    },
    ensemble,
    files::layout::CONFIG_FILE,
    repository::{folder, source::ModelSource},
};

/// A config that is valid as written, with its backend and the versions to complete it for.
pub(super) struct CheckedConfig {
    pub draft: ConfigDraft,
    pub backend: Arc<dyn Backend>,
    /// The folder of each version that the config selects.
    pub versions: BTreeMap<u64, PathBuf>,
}

/// What the repository must know of a config before the model's load begins.
#[derive(Default)]
pub(in crate::repository) struct ConfigSummary {
    /// The models that the config names as an ensemble's steps.
    pub steps: Vec<Name>,
    /// Whether a failure to load leaves the server running and ready.
    pub is_optional: bool,
}

impl Loader {
    /// Reads a config without checking it. One that cannot be read counts as empty, and the load itself
    /// reports why.
    pub(in crate::repository) fn summarise(&self, source: &ModelSource) -> ConfigSummary {
        let config = self.read_config(source).map(|draft| draft.config).unwrap_or_default();
        let steps = ensemble::steps(&config).iter().map(|step| step.model_name.as_str().into());
        ConfigSummary { steps: steps.collect(), is_optional: self.backends.is_optional(&config) }
    }

    /// Returns whether a model has a valid config, and a backend whose models take text.
    pub(in crate::repository) fn has_text(&self, name: &str, source: &ModelSource) -> bool {
        let checked = self.read_checked_config(name, source, &mut Vec::new());
        checked.is_some_and(|checked| checked.backend.has_text())
    }

    /// Reads and checks a model's config, and adds what is wrong with it to `findings`. Returns `None`
    /// if any of that is an error.
    pub(super) fn read_checked_config(
        &self,
        name: &str,
        source: &ModelSource,
        findings: &mut Vec<Finding>,
    ) -> Option<CheckedConfig> {
        let mut draft = match self.read_config(source) {
            Ok(draft) => draft,
            Err(error) => {
                findings.push(error.into());
                return None;
            }
        };
        draft.may_complete = self.auto_complete;
        let written_name = std::mem::replace(&mut draft.config.name, name.to_owned());
        defaults::version_policy(&mut draft);
        let versions = versions_to_load(&mut draft, source);
        let newest = versions.values().next_back().map(PathBuf::as_path);
        let can_choose = newest.is_some() || config::names_backend(&draft.config);
        let choice = can_choose.then(|| self.backends.choose(&draft.config, newest));

        // The versions were needed to choose the backend, but the config's own faults are listed first.
        let version_findings = draft.take_findings();
        if !written_name.is_empty() && written_name != name {
            draft.error("name", format_args!("the config names the model '{written_name}', but its folder is '{name}'; make them agree"));
        }
        self.check_fields(&mut draft, choice.as_ref());
        draft.add_findings(version_findings);
        let backend = choice.and_then(|choice| self.apply_backend(&mut draft, choice));

        let has_errors = draft.has_errors();
        findings.extend(draft.take_findings());
        if has_errors {
            return None;
        }
        Some(CheckedConfig { draft, backend: backend?, versions })
    }

    fn read_config(&self, source: &ModelSource) -> Result<ConfigDraft> {
        if let Some(json) = &source.config {
            let origin = if source.has_folder() { "the 'config' parameter" } else { "its config" };
            return ConfigDraft::from_json(origin, json);
        }
        match self.find_config_file(&source.folder) {
            Some(file) => ConfigDraft::from_file(&file),
            None if self.auto_complete => Ok(ConfigDraft::empty(source.folder.display())),
            None => Err(Error::invalid(format!(
                "{} has no {CONFIG_FILE}; add one, or drop --disable-auto-complete-config",
                source.folder.display()
            ))),
        }
    }

    fn find_config_file(&self, folder: &Path) -> Option<PathBuf> {
        let named =
            self.config_name.iter().map(|name| folder.join(format!("configs/{name}.pbtxt")));
        // A link to nothing is a config that cannot be read, and not an absent one.
        named.chain([folder.join(CONFIG_FILE)]).find(|file| file.symlink_metadata().is_ok())
    }

    /// Checks the config as it was written, whether or not a backend was found for it.
    pub(super) fn check_fields(&self, draft: &mut ConfigDraft, choice: Option<&BackendChoice>) {
        let backend = choice.and_then(|choice| choice.as_ref().ok());
        draft.field_support = self.backends.field_support(&draft.config, backend);
        config::check_as_written(draft);
    }

    /// Fills in the backend's defaults and runs its checks, or reports why there is no backend.
    pub(super) fn apply_backend(
        &self,
        draft: &mut ConfigDraft,
        choice: BackendChoice,
    ) -> Option<Arc<dyn Backend>> {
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

/// Returns the folder of each version to load. A model without version folders may still have version
/// 1, whose path is then empty.
fn versions_to_load(draft: &mut ConfigDraft, source: &ModelSource) -> BTreeMap<u64, PathBuf> {
    // An ensemble's version folder is empty, and so is often lost in version control or in a bucket.
    let is_bare_ensemble =
        !ensemble::steps(&draft.config).is_empty() && !folder::has_versions(&source.folder);
    if !source.has_folder() || is_bare_ensemble {
        BTreeMap::from([(1, PathBuf::new())])
    } else {
        folder::select_versions(draft, &source.folder)
    }
}
