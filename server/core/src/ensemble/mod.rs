//! Ensembles: models that compute nothing themselves, and pass tensors between other models.
//!
//! A config's `ensemble_scheduling` lists *steps*. Each names a model, and maps that model's inputs
//! and outputs to the ensemble's own tensors. The steps form a graph, and a step is submitted as
//! soon as all its inputs exist. An ensemble has no queue or instance of its own: requests wait in
//! the steps' queues.
//!
//! An ensemble holds the very versions of its steps that it was checked against. When a step is
//! reloaded, the repository makes a new ensemble, and requests in flight finish on the old one.
//!
//! | File | Holds |
//! |---|---|
//! | [`graph`] | The steps and tensors, as read from the ensemble's own config |
//! | [`validate`] | The checks of that graph against the configs of the steps' models |
//! | [`plan`](mod@plan) | Finding the steps' models, and starting the ensemble |
//! | [`scheduler`], [`pipeline`] | A loaded ensemble, and the part of it that each request holds |
//! | [`gates`] | Keeping sequences in order on their way to stateful steps |
//! | [`run`], [`node`], [`wakeups`] | Taking one request through the graph |

mod gates;
mod graph;
mod node;
mod pipeline;
mod plan;
mod run;
mod scheduler;
mod validate;
mod wakeups;

use std::path::Path;

use despina_tensor::{Error, Result};

use self::graph::EnsembleGraph;
pub(crate) use self::{
    graph::steps,
    plan::{FindStepModel, MAX_DEPTH, StepModel, cycle_error, is_stale, plan, resolve, too_deep},
    scheduler::step_models,
};
use crate::{
    backend::{Backend, BackendInfo, BackendTraits, LoadPlan, OptionalField},
    config::ConfigDraft,
};

/// What `platform` says in the config of an ensemble.
pub(crate) const PLATFORM: &str = "ensemble";

/// The backend of ensembles. It only checks a config: the repository calls `ensemble::plan` itself,
/// since planning needs the steps' models.
pub struct EnsembleBackend;

impl Backend for EnsembleBackend {
    fn info(&self) -> BackendInfo {
        BackendInfo {
            name: PLATFORM,
            platform: PLATFORM,
            default_file: "",
            default_instances: 0,
            takes_batch_of_one: false,
        }
    }

    fn traits(&self) -> BackendTraits {
        BackendTraits {
            // An ensemble passes sequences and ragged inputs on to its steps.
            honoured_fields: &[
                OptionalField::EnsembleScheduling,
                OptionalField::SequenceBatching,
                OptionalField::RaggedBatching,
            ],
            ..BackendTraits::default()
        }
    }

    fn check(&self, draft: &mut ConfigDraft) {
        let config = &draft.config;
        let ignored_fields = [
            ("instance_group", !config.instance_group.is_empty()),
            ("model_warmup", !config.model_warmup.is_empty()),
        ];
        for (field, is_set) in ignored_fields {
            if is_set {
                draft.warn(
                    field,
                    format_args!("'{field}' has no effect on an ensemble; set it on the steps"),
                );
            }
        }
        // Reading the graph notes its faults on the draft.
        EnsembleGraph::read(draft);
    }

    fn plan(&self, _: &mut ConfigDraft, _: &Path, _: bool) -> Result<Option<Box<dyn LoadPlan>>> {
        Err(Error::internal("an ensemble is planned together with its steps"))
    }
}
