//! Ensembles: models whose steps are other models.
//!
//! One holds the very versions that it was checked against. When a step changes, the repository makes
//! a new ensemble, and requests that are under way finish on the old one.

mod fit;
mod gates;
mod graph;
mod run;
mod wakeups;

use std::{collections::HashSet, path::Path, sync::Arc};

use despina_proto::{ModelConfig, model_config::SchedulingChoice, model_ensembling};
use despina_tensor::{Error, Result};

use self::{gates::Gates, graph::Graph};
use crate::{
    Labels, Model, Models, Name, Request, SequenceKey, Signature,
    backend::{
        Alive, Backend, BackendInfo, BackendTraits, Context, Health, Job, OptionalField, Plan,
        Scheduler, Started,
    },
    config::Draft,
    scheduler::ProxyBacklog,
    sequence::Statefulness,
    tasks::Tasks,
};

pub(crate) const PLATFORM: &str = "ensemble";

/// How deep ensembles may be nested. Loading one and calling one both recurse.
pub(crate) const MAX_DEPTH: usize = 32;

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

    fn check(&self, draft: &mut Draft) {
        let config = &draft.config;
        let unused = [
            ("instance_group", !config.instance_group.is_empty()),
            ("model_warmup", !config.model_warmup.is_empty()),
        ];
        for (field, _) in unused.into_iter().filter(|unused| unused.1) {
            draft.warn(
                field,
                format_args!("'{field}' has no effect on an ensemble; set it on the steps"),
            );
        }
        Graph::read(draft);
    }

    fn plan(&self, _: &mut Draft, _: &Path, _: bool) -> Result<Option<Box<dyn Plan>>> {
        Err(Error::internal("an ensemble is planned together with its steps"))
    }
}

/// What is known of a step's model.
pub(crate) enum Found {
    Served(Arc<Model>),
    Config(Box<ModelConfig>),
    /// Only running or downloading it would tell.
    Unknown,
}

/// Takes a step's name, and its version as written.
pub(crate) type Find<'a> = &'a dyn Fn(&str, i64) -> Result<Found>;

pub(crate) fn steps(config: &ModelConfig) -> &[model_ensembling::Step] {
    match &config.scheduling_choice {
        Some(SchedulingChoice::EnsembleScheduling(ensembling)) => &ensembling.step,
        _ => &[],
    }
}

/// -1 is the highest version, and so is 0, which an omitted version reads as, unless it is served.
pub(crate) fn resolve(models: &Models, name: &str, version: i64) -> Result<Arc<Model>> {
    let exact = u64::try_from(version).ok();
    let exact = exact.filter(|&exact| exact > 0 || models.served_version(name, 0).is_some());
    models.resolve_for_model(name, exact)
}

pub(crate) fn contains_itself<'a>(trail: impl IntoIterator<Item = &'a str>) -> Error {
    let trail = Vec::from_iter(trail).join("' -> '");
    Error::invalid(format!("the ensembles form a cycle, '{trail}'; remove one of those steps"))
}

pub(crate) fn too_deep() -> Error {
    Error::invalid(format!("ensembles are nested more than {MAX_DEPTH} deep; flatten some of them"))
}

pub(crate) fn plan(draft: &mut Draft, find: Find<'_>) -> Option<Box<dyn Plan>> {
    let (mut graph, name) = (Graph::read(&mut draft.fork())?, draft.config.name.clone());
    let mut cleared = HashSet::new();
    let mut find = |step: &graph::Step| match find(&step.model, step.version)? {
        Found::Served(model) if uses(&model, &name, &mut cleared) => {
            Err(contains_itself([&*name, &step.model, &name]))
        }
        Found::Served(model) if depth(&model) >= MAX_DEPTH => Err(too_deep()),
        found => Ok(found),
    };
    let mut found = Vec::new();
    for step in &graph.steps {
        found.push(find(step).unwrap_or_else(|error| {
            let message = format_args!("step '{}' cannot run: {error}", step.model);
            draft.error(&step.path("model_name"), message);
            Found::Unknown
        }));
    }
    let configs = Vec::from_iter(found.iter().map(|found| match found {
        Found::Served(model) => Some(model.config()),
        Found::Config(config) => Some(&**config),
        Found::Unknown => None,
    }));
    fit::check(draft, &graph, &configs);
    fit::trace_streams(draft, &mut graph, &configs);
    let served = |found| if let Found::Served(model) = found { Some(model) } else { None };
    let models = found.into_iter().map(served).collect::<Option<_>>()?;
    Some(Box::new(EnsemblePlan { graph, models }))
}

/// The model of each step, if this is an ensemble.
pub(crate) fn step_models(model: &Model) -> &[Arc<Model>] {
    model.scheduler::<Ensemble>().map_or(&[], |it| &it.pipeline.models)
}

/// `cleared` holds the models that are known not to use it, since many steps may share one.
fn uses(model: &Model, name: &str, cleared: &mut HashSet<(Name, u64)>) -> bool {
    let key = (model.name().clone(), model.version());
    let is_used = !cleared.contains(&key)
        && (model.name() == name || step_models(model).iter().any(|it| uses(it, name, cleared)));
    if !is_used {
        cleared.insert(key);
    }
    is_used
}

/// 0 for a model that is no ensemble.
fn depth(model: &Model) -> usize {
    model.scheduler::<Ensemble>().map_or(0, |ensemble| ensemble.depth)
}

/// Whether a model is an ensemble that holds a step which `models` no longer serves.
pub(crate) fn is_stale(model: &Model, models: &Models) -> bool {
    let Some(Ensemble { pipeline, .. }) = model.scheduler() else { return false };
    pipeline.graph.steps.iter().zip(&pipeline.models).any(|(step, held)| {
        !resolve(models, &step.model, step.version).is_ok_and(|it| Arc::ptr_eq(&it, held))
    })
}

struct EnsemblePlan {
    graph: Graph,
    /// For each step.
    models: Vec<Arc<Model>>,
}

struct Pipeline {
    graph: Graph,
    /// For each step.
    models: Vec<Arc<Model>>,
    gates: Gates,
    _alive: Alive,
}

impl Pipeline {
    /// The tensors that a request in a sequence computes whichever outputs it asks for, because their
    /// steps keep state.
    fn stateful_wires(&self, signature: &Signature, request: &Request) -> Vec<usize> {
        if SequenceKey::of(request).is_none() {
            return Vec::new();
        }
        let graph = &self.graph;
        let is_used = graph.needed(signature.outputs().iter().map(|it| graph.by_name[&it.name]));
        let steps = graph.steps.iter().zip(&self.models);
        let stateful = steps.filter(|(_, model)| model.statefulness() == Statefulness::Stateful);
        let wire = |step: &graph::Step| step.outputs.iter().map(|it| it.1).find(|&it| is_used[it]);
        stateful.filter_map(|(step, _)| wire(step)).collect()
    }
}

impl Plan for EnsemblePlan {
    /// As in Triton, they are those of the step's output that it is.
    fn inherited_labels(&self, output: &str) -> Option<Labels> {
        let wire = *self.graph.by_name.get(output)?;
        let step = self.graph.wires[wire].writer?;
        let outputs = &self.graph.steps[step].outputs;
        let (name, _) = &outputs[outputs.binary_search_by_key(&wire, |output| output.1).ok()?];
        Some(Arc::clone(&self.models[step].signature().output(name).ok()?.labels))
    }

    fn start(self: Box<Self>, context: &Context<'_>) -> Result<Started> {
        let Self { graph, models } = *self;
        let (engine, gates) = (format!("{} steps", models.len()), Gates::new(context, &models));
        let scheduler = Box::new(Ensemble {
            depth: 1 + models.iter().map(|model| depth(model)).max().unwrap_or(0),
            pipeline: Arc::new(Pipeline { graph, models, gates, _alive: context.alive.clone() }),
            backlog: ProxyBacklog::new(context.limits),
            tasks: Tasks::start(&context.config.name)?,
        });
        Ok(Started { engine, scheduler, text: None })
    }
}

struct Ensemble {
    pipeline: Arc<Pipeline>,
    /// The requests that are under way. The queues themselves are the steps'.
    backlog: ProxyBacklog,
    tasks: Tasks,
    depth: usize,
}

impl Scheduler for Ensemble {
    fn submit(&self, job: Job) {
        let pipeline = Arc::clone(&self.pipeline);
        let turns = pipeline.gates.join(&job.request, &pipeline.models);
        match self.backlog.enter(&job.request) {
            Ok(place) => self.tasks.run(run::run(pipeline, job, turns, place)).detach(),
            Err(full) => job.reply.finish(Err(full)),
        }
    }

    /// Nothing waits for a batch here.
    fn stop_delaying(&self) {}

    fn health(&self) -> Health {
        let models = self.pipeline.models.iter();
        models.map(|model| model.health().about(model.name())).max().unwrap_or(Health::Ready)
    }

    fn statefulness(&self) -> Statefulness {
        let each = self.pipeline.models.iter().map(|model| model.statefulness());
        each.max().unwrap_or(Statefulness::Stateless)
    }

    fn abort_sequence(&self, sequence: &SequenceKey) {
        self.pipeline.gates.abort(sequence);
    }

    fn waits_for_slot(&self, sequence: &SequenceKey) -> Option<bool> {
        // A step that has it seated says nothing of the later ones, which it may not have reached.
        let waits = |model: &Arc<Model>| model.waits_for_slot(sequence) == Some(true);
        self.pipeline.models.iter().any(waits).then_some(true)
    }

    fn has_open_sequences(&self) -> bool {
        self.pipeline.models.iter().any(|model| model.scheduler.has_open_sequences())
    }

    fn may_call_models(&self) -> bool {
        self.pipeline.models.iter().any(|model| model.scheduler.may_call_models())
    }
}
