//! `despina check` takes the steps of a load, up to the point where something would run.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use despina_tensor::{Error, Result};

use super::{Loader, Source, folder, plan};
use crate::{
    Signature,
    config::{self, Draft, Finding, Severity, validate},
    ensemble::{self, Found},
};

impl Loader {
    /// Everything that is wrong with a model, short of running it. Downloads nothing.
    pub fn check_model(&self, name: &str, folder: &Path) -> Vec<Finding> {
        let mut findings = Vec::new();
        self.inspect(folder, &[name], &mut findings);
        findings
    }

    /// Gives each version's config, as far as it could be completed. `trail` ends with the model's
    /// name, after those of the ensembles that led to it.
    fn inspect(
        &self,
        folder: &Path,
        trail: &[&str],
        findings: &mut Vec<Finding>,
    ) -> BTreeMap<u64, Draft> {
        let source = Source {
            folder: folder.to_owned(),
            config: None,
            temporary: None,
            is_sent: false,
            has_sent_files: false,
        };
        let Some(outline) =
            self.outline(trail[trail.len() - 1], folder, self.read(&source), findings)
        else {
            return BTreeMap::new();
        };
        let find = |name: &str, version| self.inspect_step(folder, trail, name, version);
        let inspect = |(&version, version_folder): (&u64, &PathBuf)| {
            let mut draft = outline.draft.fork();
            let sign = |config: &_| Signature::new(config, folder);
            plan(&mut draft, &*outline.backend, &sign, version_folder, (false, &find), findings);
            (version, draft)
        };
        outline.versions.iter().map(inspect).collect()
    }

    /// Looks for a step beside its ensemble.
    fn inspect_step(
        &self,
        ensemble: &Path,
        trail: &[&str],
        name: &str,
        version: i64,
    ) -> Result<Found> {
        let trail_here = [trail, &[name]].concat();
        let root = std::path::absolute(ensemble).ok().and_then(|it| Some(it.parent()?.to_owned()));
        let root = root.unwrap_or_default();
        let folder = &root.join(name);
        if !folder::has_model(&root, name)? {
            let beside = folder::model_folders(&root)?;
            let advice = crate::spelling::advice(name, beside.iter().map(|it| it.0.as_str()));
            return Err(Error::invalid(format!(
                "the repository has no folder of that name; {advice}"
            )));
        }
        if trail.len() > ensemble::MAX_DEPTH {
            return Err(ensemble::too_deep());
        }
        if trail.contains(&name) {
            return Err(ensemble::contains_itself(trail_here));
        }
        let mut findings = Vec::new();
        let mut versions = self.inspect(folder, &trail_here, &mut findings);
        if let Some(fault) = findings.into_iter().find(|it| it.severity == Severity::Error) {
            return Err(Error::invalid(fault.message));
        }
        let exact = u64::try_from(version).ok().and_then(|it| versions.remove(&it));
        match exact.or_else(|| versions.pop_last().filter(|_| version <= 0).map(|it| it.1)) {
            Some(Draft { is_partial, config, .. }) if is_partial || config.output.is_empty() => {
                Ok(Found::Unknown)
            }
            Some(Draft { config, .. }) => Ok(Found::Config(Box::new(config))),
            None => Err(Error::invalid(format!("it does not serve version {version}"))),
        }
    }

    /// What can be said of a config with no model beside it.
    pub fn check_config(&self, file: &Path) -> Vec<Finding> {
        let mut draft = match Draft::from_file(file) {
            Ok(draft) => draft,
            Err(error) => return vec![error.into()],
        };
        let config = &draft.config;
        let can_choose = config::names_backend(config) || !ensemble::steps(config).is_empty();
        let choice = can_choose.then(|| self.backends.choose(config, None));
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
