//! `despina check`, which takes the steps of a load up to the point where something would run.

use std::{
    collections::BTreeMap,
    path::{self, Path, PathBuf},
};

use despina_base::spelling;
use despina_tensor::{Error, Result};

use super::{Loader, planning::VersionPlanner};
use crate::{
    Signature,
    config::{self, ConfigDraft, Finding, Severity, validate},
    ensemble::{self, StepModel},
    repository::{folder, source::ModelSource},
};

impl Loader {
    /// Returns everything that is wrong with a model, short of running it. Nothing is downloaded.
    pub fn check_model(&self, name: &str, folder: &Path) -> Vec<Finding> {
        let mut findings = Vec::new();
        self.check_versions(name, folder, &[], &mut findings);
        findings
    }

    /// Returns each version's config, as far as it could be completed. `ancestors` are the ensembles
    /// that led to this model, outermost first.
    fn check_versions(
        &self,
        name: &str,
        folder: &Path,
        ancestors: &[&str],
        findings: &mut Vec<Finding>,
    ) -> BTreeMap<u64, ConfigDraft> {
        let mut drafts = BTreeMap::new();
        let source = ModelSource::from_folder(folder.to_owned());
        let Some(checked) = self.read_checked_config(name, &source, findings) else {
            return drafts;
        };
        let step_ancestors = [ancestors, &[name]].concat();
        for (&version, version_folder) in &checked.versions {
            let mut draft = checked.draft.fork();
            let planner = VersionPlanner {
                backend: &*checked.backend,
                version_folder,
                may_download: false,
                find_step: &|step, version| self.check_step(folder, &step_ancestors, step, version),
                make_signature: &|config| Signature::new(config, folder),
            };
            planner.plan(&mut draft, findings);
            drafts.insert(version, draft);
        }
        drafts
    }

    /// Looks for a step's model beside its ensemble, checks it, and returns what is known of it.
    /// `version` is as the ensemble's config has it, where -1 means the highest.
    fn check_step(
        &self,
        ensemble_folder: &Path,
        ancestors: &[&str],
        name: &str,
        version: i64,
    ) -> Result<StepModel> {
        let root = repository_of(ensemble_folder).unwrap_or_default();
        if !folder::has_model(&root, name)? {
            let models = folder::model_folders(&root)?;
            let advice = spelling::advice(name, models.iter().map(|(name, _)| name.as_str()));
            let error = Error::invalid("the repository has no folder of that name");
            return Err(error.with_advice(advice));
        }
        if ancestors.len() > ensemble::MAX_DEPTH {
            return Err(ensemble::too_deep());
        }
        if ancestors.contains(&name) {
            return Err(ensemble::cycle_error([ancestors, &[name]].concat()));
        }
        let mut findings = Vec::new();
        let mut drafts = self.check_versions(name, &root.join(name), ancestors, &mut findings);
        let first_error = findings.into_iter().find(|finding| finding.severity == Severity::Error);
        if let Some(finding) = first_error {
            return Err(Error::invalid(finding.message));
        }
        let mut draft = u64::try_from(version).ok().and_then(|exact| drafts.remove(&exact));
        if draft.is_none() && version <= 0 {
            draft = drafts.pop_last().map(|(_, highest)| highest);
        }
        match draft {
            Some(draft) if draft.is_partial || draft.config.output.is_empty() => {
                Ok(StepModel::Unknown)
            }
            Some(draft) => Ok(StepModel::Config(Box::new(draft.config))),
            None => Err(Error::invalid(format!("it does not serve version {version}"))),
        }
    }

    /// Returns what can be said of a config that has no model beside it.
    pub fn check_config(&self, file: &Path) -> Vec<Finding> {
        let mut draft = match ConfigDraft::from_file(file) {
            Ok(draft) => draft,
            Err(error) => return vec![error.into()],
        };
        let config = &draft.config;
        let can_choose = config::names_backend(config) || !ensemble::steps(config).is_empty();
        let choice = can_choose.then(|| self.backends.choose(config, None));
        // A config that lists no tensors leaves them, and its batch size, to auto-completion.
        let lists_tensors = !config.input.is_empty() && !config.output.is_empty();
        self.check_fields(&mut draft, choice.as_ref());
        if let Some(choice) = choice {
            self.apply_backend(&mut draft, choice);
        }
        if lists_tensors {
            validate::batching(&mut draft);
        }
        draft.take_findings()
    }
}

/// Returns the folder that holds a model's folder.
fn repository_of(model_folder: &Path) -> Option<PathBuf> {
    Some(path::absolute(model_folder).ok()?.parent()?.to_owned())
}
