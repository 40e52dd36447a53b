//! Chooses a model's backend by asking each provider in turn, and explains why none was found.

use std::{collections::BTreeSet, path::Path, sync::Arc};

use despina_base::spelling;
use despina_proto::ModelConfig;

use super::{
    Backend, BackendCriterion, BackendInfo, BackendList, BackendNames, BackendProvider,
    BackendQuery, OptionalField, ProviderAnswer,
};
use crate::{
    config::{self, FieldSupport, RefusalAdvice},
    ensemble,
};

/// Every backend that a server has, or knows that it lacks.
pub struct BackendRegistry {
    /// The first provider that answers a query decides it.
    pub providers: Vec<Box<dyn BackendProvider>>,
    pub advice: RefusalAdvice,
}

/// The reason that a model has no backend.
pub(crate) struct NoBackend {
    /// The config field at which to report the message.
    pub field: &'static str,
    pub message: String,
}

/// The result of looking for a model's backend.
pub(crate) type BackendChoice = Result<Arc<dyn Backend>, NoBackend>;

impl BackendRegistry {
    /// Returns a registry that has only this backend.
    pub fn with_only(backend: Arc<dyn Backend>) -> Self {
        Self {
            providers: vec![Box::new(BackendList(vec![backend]))],
            advice: RefusalAdvice::default(),
        }
    }

    /// Finds a model's backend as Triton does: by `backend`, or else by `platform`, or else by the
    /// model's file, or else by its name.
    pub(crate) fn choose(
        &self,
        config: &ModelConfig,
        version_folder: Option<&Path>,
    ) -> BackendChoice {
        let ask = |criterion| {
            let query = BackendQuery { criterion, config, version_folder };
            self.providers.iter().find_map(|provider| provider.find(&query))
        };
        let answer = if !config.backend.is_empty() {
            ask(BackendCriterion::Backend(&config.backend))
        } else if !config.platform.is_empty() {
            ask(BackendCriterion::Platform(&config.platform))
        } else if !ensemble::steps(config).is_empty() {
            ask(BackendCriterion::Platform(ensemble::PLATFORM))
        } else {
            ask(BackendCriterion::ModelFile).or_else(|| ask(BackendCriterion::ModelName))
        };
        let message = match answer {
            Some(ProviderAnswer::Backend(backend)) => {
                return check_platform(config, backend.info()).map(|()| backend);
            }
            Some(ProviderAnswer::Unsupported { names, advice }) => {
                self.explain_unsupported(names, &advice)
            }
            None if config::names_backend(config) => self.explain_unknown(config),
            None => self.explain_unrecognised(),
        };
        let field = if config.backend.is_empty() { "platform" } else { "backend" };
        Err(NoBackend { field, message })
    }

    /// Returns the optional fields that a config may set, given the backend that was `chosen` for it.
    ///
    /// Every backend that the config names counts too. So if its `backend` and `platform` disagree, it
    /// gets one error about that, and none about the fields that either of the two honours.
    pub(crate) fn field_support(
        &self,
        config: &ModelConfig,
        chosen: Option<&Arc<dyn Backend>>,
    ) -> FieldSupport {
        let named = self.listed().filter(|backend| backend.is_named_by(config));
        let fields = named.chain(chosen).flat_map(|backend| backend.traits().honoured_fields);
        FieldSupport { honoured: fields.copied().collect(), advice: self.advice }
    }

    /// Returns whether a failure to load this model leaves the server running and ready.
    ///
    /// This must be known even of a model whose files are missing, so only an ensemble, or a config
    /// with a `backend` field, can be optional.
    pub(crate) fn is_optional(&self, config: &ModelConfig) -> bool {
        let allows_optional = |backend: &Arc<dyn Backend>| {
            backend.info().name == config.backend
                && backend.traits().honours(OptionalField::OptionalLoad)
        };
        let may_ask = !ensemble::steps(config).is_empty() || self.listed().any(allows_optional);
        may_ask && config::asks_to_be_optional(config)
    }

    fn listed(&self) -> impl Iterator<Item = &Arc<dyn Backend>> {
        self.providers.iter().flat_map(|provider| provider.listed())
    }

    /// Returns the backends' names, sorted and quoted for a message.
    fn quoted_names(&self) -> String {
        let names: BTreeSet<_> = self.listed().map(|backend| backend.info().name).collect();
        spelling::list(names)
    }

    /// Explains that a provider knows the model's backend, and cannot run it.
    fn explain_unsupported(&self, names: BackendNames, advice: &str) -> String {
        let BackendNames { name, platform, .. } = names;
        let platform =
            if platform == name { String::new() } else { format!(" (platform '{platform}')") };
        let supported = self.quoted_names();
        format!(
            "backend '{name}'{platform} is not supported; {advice}. The backends are {supported}"
        )
    }

    /// Explains that no provider knows the config's `backend` or `platform`.
    fn explain_unknown(&self, config: &ModelConfig) -> String {
        let infos = self.listed().map(|backend| backend.info());
        let (field, given, choices): (_, _, Vec<_>) = if config.backend.is_empty() {
            ("platform", &config.platform, infos.map(|info| info.platform).collect())
        } else {
            ("backend", &config.backend, infos.map(|info| info.name).collect())
        };
        let advice = match spelling::nearest(given, choices) {
            Some(name) => format!("did you mean '{name}'?"),
            None => self.advice.unknown_backend.to_owned(),
        };
        let supported = self.quoted_names();
        format!("{field} '{given}' is not supported; {advice} (the backends are {supported})")
    }

    /// Explains that the config names no backend, and that no provider recognises the files.
    fn explain_unrecognised(&self) -> String {
        let files = self.listed().map(|backend| backend.info().default_file);
        let files = spelling::list(files.filter(|file| !file.is_empty()));
        format!(
            "cannot tell the backend: the version folder needs {files}, or the config needs 'backend' and 'default_model_filename'"
        )
    }
}

/// Refuses a config whose `platform` is not the chosen backend's.
fn check_platform(config: &ModelConfig, info: BackendInfo) -> Result<(), NoBackend> {
    let BackendInfo { name, platform, .. } = info;
    if config.platform.is_empty() || platform.is_empty() || config.platform == platform {
        return Ok(());
    }
    let message =
        format!("backend '{name}' goes with platform '{platform}', not '{}'", config.platform);
    Err(NoBackend { field: "platform", message })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::{backend::LoadPlan, config::ConfigDraft, scratch::Scratch};

    /// A backend with no default file, which recognises a folder that holds `weights`.
    struct Recogniser;

    impl Backend for Recogniser {
        fn info(&self) -> BackendInfo {
            BackendInfo {
                name: "recogniser",
                platform: "",
                default_file: "",
                default_instances: 1,
                takes_batch_of_one: false,
            }
        }

        fn recognises(&self, _: &ModelConfig, version_folder: &Path) -> bool {
            version_folder.join("weights").exists()
        }

        fn check(&self, _: &mut ConfigDraft) {}

        fn plan(
            &self,
            _: &mut ConfigDraft,
            _: &Path,
            _: bool,
        ) -> despina_tensor::Result<Option<Box<dyn LoadPlan>>> {
            Ok(None)
        }
    }

    /// A provider that refuses the backends `first` and `second`.
    struct Refuser;

    impl BackendProvider for Refuser {
        fn find(&self, query: &BackendQuery<'_>) -> Option<ProviderAnswer> {
            let refused = [("first", "model.first"), ("second", "model.second")]
                .map(|(name, default_file)| BackendNames { name, platform: name, default_file });
            let names = refused[query.best_match(refused.into_iter())?];
            Some(ProviderAnswer::Unsupported { names, advice: "convert it".to_owned() })
        }
    }

    #[track_caller]
    fn check(files: &[&str], expected: Result<&str, &str>) {
        let folder = Scratch::new().unwrap();
        for file in files {
            fs::write(folder.path().join(file), "").unwrap();
        }
        let mut registry = BackendRegistry::with_only(Arc::new(Recogniser));
        registry.providers.push(Box::new(Refuser));
        let choice = registry.choose(&ModelConfig::default(), Some(folder.path()));
        let choice = choice.map(|backend| backend.info().name).map_err(|failure| failure.message);
        assert_eq!(choice, expected.map_err(str::to_owned));
    }

    #[test]
    fn a_backend_that_recognises_the_files_wins_over_every_unsupported_one() {
        check(&["weights", "model.first"], Ok("recogniser"));
        check(&["weights", "model.second"], Ok("recogniser"));
        check(
            &["model.second"],
            Err("backend 'second' is not supported; convert it. The backends are 'recogniser'"),
        );
    }
}
