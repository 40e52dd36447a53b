//! The seam through which a model's backend is found.
//!
//! A [`BackendProvider`] answers a [`BackendQuery`] during each load. It may choose from a fixed
//! list, as [`BackendList`] does, or look for the backend on disk and make it then.

use std::{path::Path, sync::Arc};

use despina_proto::ModelConfig;

use super::{Backend, model_source::has_model_file};

/// A source of backends.
pub trait BackendProvider: Send + Sync {
    /// Returns this provider's answer, or `None` to leave the query to the next provider.
    fn find(&self, query: &BackendQuery<'_>) -> Option<ProviderAnswer>;

    /// Returns the backends that exist before any model is read. Error messages list them.
    fn listed(&self) -> &[Arc<dyn Backend>] {
        &[]
    }
}

/// A provider's answer to a query that it recognises.
pub enum ProviderAnswer {
    Backend(Arc<dyn Backend>),
    /// The model needs a backend that this server cannot run.
    Unsupported {
        names: BackendNames,
        /// What the user can do instead.
        advice: String,
    },
}

/// The three names by which a model can select a backend. Each means what it does in
/// [`BackendInfo`](super::BackendInfo).
#[derive(Clone, Copy)]
pub struct BackendNames {
    pub name: &'static str,
    pub platform: &'static str,
    pub default_file: &'static str,
}

/// Asks for the backend of one model, by one criterion.
pub struct BackendQuery<'a> {
    pub criterion: BackendCriterion<'a>,
    pub config: &'a ModelConfig,
    /// The folder of the newest version to load, or `None` if there is only a config.
    pub version_folder: Option<&'a Path>,
}

/// What selects a backend, in Triton's order of precedence.
#[derive(Clone, Copy)]
pub enum BackendCriterion<'a> {
    /// The config's `backend` field has this value.
    Backend(&'a str),
    /// The config's `platform` field has this value.
    Platform(&'a str),
    /// The files in the version folder, or the extension of `default_model_filename`.
    ModelFile,
    /// The end of a model's name, such as `resnet.onnxruntime`.
    ModelName,
}

impl BackendQuery<'_> {
    /// Returns the index of the candidate that this query selects.
    pub fn best_match(&self, mut candidates: impl Iterator<Item = BackendNames>) -> Option<usize> {
        match self.criterion {
            BackendCriterion::Backend(name) => {
                // One name may have several platforms. The config's wins, or else the one whose
                // file is there.
                let named = candidates.enumerate().filter(|(_, names)| names.name == name);
                let best = named.min_by_key(|(_, names)| {
                    (names.platform != self.config.platform, !self.has_file(names.default_file))
                });
                best.map(|(index, _)| index)
            }
            BackendCriterion::Platform(platform) => candidates.position(|names| {
                names.platform == platform || (names.platform.is_empty() && names.name == platform)
            }),
            BackendCriterion::ModelFile => {
                candidates.position(|names| self.has_file(names.default_file))
            }
            BackendCriterion::ModelName => {
                candidates.position(|names| self.config.name.ends_with(&format!(".{}", names.name)))
            }
        }
    }

    /// Returns whether the model has this default file, or names another with the same extension.
    fn has_file(&self, default_file: &str) -> bool {
        if default_file.is_empty() {
            return false;
        }
        let configured_file = Path::new(&self.config.default_model_filename);
        Path::new(default_file).extension() == configured_file.extension()
            || self.version_folder.is_some_and(|folder| has_model_file(folder, default_file))
    }
}

/// A provider with a fixed list of backends. Where several match, the earliest wins.
pub struct BackendList(pub Vec<Arc<dyn Backend>>);

impl BackendProvider for BackendList {
    fn find(&self, query: &BackendQuery<'_>) -> Option<ProviderAnswer> {
        let mut index = query.best_match(self.0.iter().map(|backend| backend.info().names()));
        if let (BackendCriterion::ModelFile, Some(folder)) = (query.criterion, query.version_folder)
        {
            // A backend that recognises the files wins over a later one that matches by file name.
            let earlier = &self.0[..index.unwrap_or(self.0.len())];
            let recognised =
                earlier.iter().position(|backend| backend.recognises(query.config, folder));
            index = recognised.or(index);
        }
        Some(ProviderAnswer::Backend(Arc::clone(&self.0[index?])))
    }

    fn listed(&self) -> &[Arc<dyn Backend>] {
        &self.0
    }
}
