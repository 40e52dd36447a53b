//! Finds the model of each of an ensemble's steps, checks that they fit, and starts the ensemble.

use std::{collections::HashSet, sync::Arc};

use despina_proto::ModelConfig;
use despina_tensor::{Error, Result};

use super::{
    graph::{EnsembleGraph, EnsembleStep},
    scheduler::{EnsembleScheduler, nesting_depth, step_models},
    validate,
};
use crate::{
    Labels, Model, Models, Name,
    backend::{LoadPlan, StartContext, StartedModel},
    config::ConfigDraft,
};

/// How deeply ensembles may be nested. Loading an ensemble and calling it both recurse.
pub(crate) const MAX_DEPTH: usize = 32;

/// What is known about the model of a step.
pub(crate) enum StepModel {
    /// The model is loaded.
    Served(Arc<Model>),
    /// Only the model's config is known, as when a repository is checked without being loaded.
    Config(Box<ModelConfig>),
    /// Nothing is known, because only running or downloading the model would tell.
    Unknown,
}

/// A function that looks up a step's model, by the name and the version that the step's config
/// gives.
pub(crate) type FindStepModel<'a> = &'a dyn Fn(&str, i64) -> Result<StepModel>;

/// An ensemble that has been checked against the loaded models of all its steps.
struct EnsemblePlan {
    graph: EnsembleGraph,
    /// The model of each of the graph's steps.
    models: Vec<Arc<Model>>,
}

/// Checks an ensemble against its steps, and notes each fault on the draft. Returns a plan only if
/// the graph is valid and the model of every step is loaded.
pub(crate) fn plan(draft: &mut ConfigDraft, find: FindStepModel<'_>) -> Option<Box<dyn LoadPlan>> {
    // The graph is read from a fork, because the backend's check has noted its faults already.
    let mut graph = EnsembleGraph::read(&mut draft.fork())?;
    let ensemble_name = draft.config.name.clone();
    let mut visited = HashSet::new();
    let mut found = Vec::new();
    for step in &graph.steps {
        match find_step_model(step, find, &ensemble_name, &mut visited) {
            Ok(model) => found.push(model),
            Err(error) => {
                let message = format_args!("step '{}' cannot run: {error}", step.model);
                draft.error(&step.config_path("model_name"), message);
                found.push(StepModel::Unknown);
            }
        }
    }
    let configs: Vec<Option<&ModelConfig>> = found.iter().map(StepModel::config).collect();
    validate::check_steps(draft, &graph, &configs);
    validate::mark_streams(draft, &mut graph, &configs);
    let models = found.into_iter().map(StepModel::into_served).collect::<Option<_>>()?;
    Some(Box::new(EnsemblePlan { graph, models }))
}

/// Looks up a step's model, and refuses one that contains the ensemble or is nested too deeply.
fn find_step_model(
    step: &EnsembleStep,
    find: FindStepModel<'_>,
    ensemble_name: &str,
    visited: &mut HashSet<(Name, u64)>,
) -> Result<StepModel> {
    let found = find(&step.model, step.version)?;
    if let StepModel::Served(model) = &found {
        if is_or_contains(model, ensemble_name, visited) {
            return Err(cycle_error([ensemble_name, &step.model, ensemble_name]));
        }
        if nesting_depth(model) >= MAX_DEPTH {
            return Err(too_deep());
        }
    }
    Ok(found)
}

/// Returns whether `model` has this name, or has a step of this name at any depth.
///
/// `visited` holds the names and versions for which the answer is known to be no. Many steps may
/// share one model, and without the set the search could take exponential time.
fn is_or_contains(model: &Model, name: &str, visited: &mut HashSet<(Name, u64)>) -> bool {
    let key = (model.name().clone(), model.version());
    if visited.contains(&key) {
        return false;
    }
    if model.name() == name
        || step_models(model).iter().any(|step| is_or_contains(step, name, visited))
    {
        return true;
    }
    visited.insert(key);
    false
}

/// Returns the loaded model that a step names. A version of -1 means the highest. So does 0, which
/// is what an omitted version reads as, unless version 0 is being served.
pub(crate) fn resolve(models: &Models, name: &str, version: i64) -> Result<Arc<Model>> {
    let exact_version = match u64::try_from(version) {
        Ok(0) if models.served_version(name, 0).is_none() => None,
        Ok(version) => Some(version),
        Err(_) => None,
    };
    models.resolve_for_model(name, exact_version)
}

/// Returns whether `model` is an ensemble that holds a step's model which `models` no longer
/// serves.
pub(crate) fn is_stale(model: &Model, models: &Models) -> bool {
    let Some(ensemble) = model.scheduler::<EnsembleScheduler>() else { return false };
    let pipeline = &ensemble.pipeline;
    pipeline.graph.steps.iter().zip(&pipeline.models).any(|(step, held)| {
        let served = resolve(models, &step.model, step.version);
        !served.is_ok_and(|served| Arc::ptr_eq(&served, held))
    })
}

/// Returns the error for ensembles that form a cycle. `trail` names them in order.
pub(crate) fn cycle_error<'a>(trail: impl IntoIterator<Item = &'a str>) -> Error {
    let trail = trail.into_iter().collect::<Vec<_>>().join("' -> '");
    Error::invalid(format!("the ensembles form a cycle, '{trail}'; remove one of those steps"))
}

/// Returns the error for ensembles that are nested beyond [`MAX_DEPTH`].
pub(crate) fn too_deep() -> Error {
    Error::invalid(format!("ensembles are nested more than {MAX_DEPTH} deep; flatten some of them"))
}

impl StepModel {
    fn config(&self) -> Option<&ModelConfig> {
        match self {
            Self::Served(model) => Some(model.config()),
            Self::Config(config) => Some(config),
            Self::Unknown => None,
        }
    }

    fn into_served(self) -> Option<Arc<Model>> {
        match self {
            Self::Served(model) => Some(model),
            Self::Config(_) | Self::Unknown => None,
        }
    }
}

impl LoadPlan for EnsemblePlan {
    /// As in Triton, an ensemble's output has the labels of the step's output that it comes from.
    fn inherited_labels(&self, output: &str) -> Option<Labels> {
        let tensor = *self.graph.tensors_by_name.get(output)?;
        let step = self.graph.tensors[tensor].writer?;
        let step_outputs = &self.graph.steps[step].outputs;
        let index = step_outputs.binary_search_by_key(&tensor, |mapping| mapping.tensor).ok()?;
        let spec = self.models[step].signature().output(&step_outputs[index].name).ok()?;
        Some(Arc::clone(&spec.labels))
    }

    fn start(self: Box<Self>, context: &StartContext<'_>) -> Result<StartedModel> {
        let Self { graph, models } = *self;
        let engine = format!("{} steps", models.len());
        let scheduler = Box::new(EnsembleScheduler::start(context, graph, models)?);
        Ok(StartedModel { engine, scheduler, text: None })
    }
}
