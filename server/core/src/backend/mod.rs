//! What a backend implements, from the outside in.
//!
//! 1. A [`BackendProvider`] finds the [`Backend`] for a model.
//! 2. The backend reads the model's files, completes its config, and returns a [`LoadPlan`].
//! 3. Starting the plan loads the model, and returns a [`Scheduler`].
//! 4. The scheduler takes each request as a [`Job`].
//!
//! Most backends need no scheduler of their own. They hand their instances to
//! [`crate::scheduler::start`].

mod declarations;
mod job;
mod model_source;
mod plan;
mod provider;
mod registry;
mod scheduler;

use std::path::Path;

use despina_proto::ModelConfig;
use despina_tensor::{Error, Result};

pub(crate) use self::registry::BackendChoice;
pub use self::{
    declarations::{BackendTraits, OptionalField},
    job::Job,
    model_source::{REFERENCE_SUFFIX, config_for, source_of},
    plan::{LoadPlan, StartContext, StartedModel, instance_placements},
    provider::{
        BackendCriterion, BackendList, BackendNames, BackendProvider, BackendQuery, ProviderAnswer,
    },
    registry::BackendRegistry,
    scheduler::{Health, Scheduler},
};
use crate::config::ConfigDraft;
pub use crate::{
    cancellation::{Cancellation, OnCancel},
    footprint::ModelLease,
};

/// One kind of model, such as ONNX graphs. A server has one value of each backend, for all its models.
pub trait Backend: Send + Sync {
    fn info(&self) -> BackendInfo;

    fn traits(&self) -> BackendTraits {
        BackendTraits::default()
    }

    /// Returns whether a config's `backend` or `platform` field refers to this backend.
    fn is_named_by(&self, config: &ModelConfig) -> bool {
        let BackendInfo { name, platform, .. } = self.info();
        config.backend == name || (!platform.is_empty() && config.platform == platform)
    }

    /// Returns whether a model whose config names no backend is this backend's, even though its folder
    /// may not have the default file.
    fn recognises(&self, _config: &ModelConfig, _version_folder: &Path) -> bool {
        false
    }

    /// Returns the number of GPUs that instances can use, which is at least one, or why they can use none.
    fn gpus(&self) -> Result<u32> {
        Err(Error::unsupported(format!("backend '{}' has no instances on a GPU", self.info().name)))
    }

    /// Returns whether each of the backend's models has a [`TextInterface`](despina_text::TextInterface).
    fn has_text(&self) -> bool {
        false
    }

    /// Reports on the draft what this backend cannot do, as far as the config alone tells.
    fn check(&self, draft: &mut ConfigDraft);

    /// Checks the config against the files in `version_folder`, completes it if
    /// [`ConfigDraft::may_complete`] allows that, and reports each fault on the draft.
    ///
    /// Without `may_download`, the backend fetches nothing and runs none of the model's code. It returns
    /// `None` if it would have to.
    fn plan(
        &self,
        draft: &mut ConfigDraft,
        version_folder: &Path,
        may_download: bool,
    ) -> Result<Option<Box<dyn LoadPlan>>>;
}

/// A backend's names, and the defaults of its models.
#[derive(Clone, Copy)]
pub struct BackendInfo {
    /// The value of `backend` in a config.
    pub name: &'static str,
    /// The value of `platform` in a config. If this is empty, a config may have any.
    pub platform: &'static str,
    /// The default for `default_model_filename`. It is empty if the backend's models have no such file.
    pub default_file: &'static str,
    /// The number of instances on the CPU in a group that has no `count`.
    pub default_instances: i32,
    /// Whether an input may come with a batch dimension of 1 that the config does not have.
    pub takes_batch_of_one: bool,
}

impl BackendInfo {
    fn names(self) -> BackendNames {
        BackendNames { name: self.name, platform: self.platform, default_file: self.default_file }
    }
}

/// Returns whether a model that runs elsewhere lists the inputs of our own language models, and so
/// [takes token ids](despina_text::Language::takes_token_ids).
pub fn lists_token_inputs(config: &ModelConfig) -> bool {
    let is_listed = |name| config.input.iter().any(|input| input.name == name);
    is_listed("input_ids") && is_listed("return_num_cached_tokens")
}
