//! From a model that has been imported once to its running instances.

use std::{
    collections::{BTreeMap, HashSet},
    env,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use despina_core::{
    backend::{self, Cancellation, Context, Health, Job, Plan, Scheduler, Started},
    config,
    scheduler::{self, Instance},
    scratch::Scratch,
    sequence::{SequenceGate, SequenceKey, Statefulness},
};
use despina_proto::{ModelConfig, model_instance_group::Kind};
use despina_tensor::{Error, Result};
use despina_text::{Language, Parts, TextInterface};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    instance::PythonInstance,
    interpreter::Interpreter,
    keeper::Keeper,
    process::{self, Callers, Child, Process, Services},
    snapshot::{Snapshot, View},
};

/// Where a tokenizer is, with the model's context and the size of its vocabulary.
type Speech = (PathBuf, usize, usize);

/// Starts one model's processes.
pub struct Launcher {
    pub services: Arc<Services>,
    pub interpreter: Interpreter,
    /// A file's path, or a module of ours and the package that it needs.
    pub script: (String, &'static str),
    pub version_folder: PathBuf,
    pub snapshot: Snapshot,
    /// For each process's numerical libraries.
    pub threads: Option<usize>,
    pub finalize_limit: Duration,
    /// That of the model's load. It kills each of the processes, whatever they are doing.
    pub cancellation: Cancellation,
}

impl Launcher {
    /// The process must next be [booted](Process::boot).
    pub fn spawn(&self) -> Result<Child> {
        self.cancellation.check()?;
        let mut command = self.interpreter.command();
        if env::var_os("OMP_NUM_THREADS").is_none() {
            command.envs(self.threads.map(|threads| ("OMP_NUM_THREADS", threads.to_string())));
        }
        // Whatever a model prints ends up in the log.
        for secret in
            ["ADMIN_KEY", "CLUSTER_SECRET", "HTTP_RESTRICTED_API", "GRPC_RESTRICTED_PROTOCOL"]
        {
            command.env_remove(format!("DESPINA_{secret}"));
        }
        // PyTorch unpacks a compiled model into TMPDIR, and a worker that is killed would leave it there.
        let scratch = (self.script.1 == "torch").then(Scratch::new).and_then(Result::ok);
        command.envs(scratch.as_ref().map(|folder| ("TMPDIR", folder.path())));
        let mut child = process::spawn(command, Arc::clone(&self.services), &self.cancellation)?;
        child.scratch = scratch;
        Ok(child)
    }

    pub fn import(&self, process: &Process, view: View, limit: Option<Duration>) -> Result<()> {
        let (script, package) = &self.script;
        let script = self.locate(Path::new(script), view);
        let folder = self.locate(&self.version_folder, view);
        process.call("load", (script, package, folder, self.snapshot.imports(view)), limit)
    }

    /// Where a restarted worker finds the files as they were loaded.
    pub fn view(&self) -> Result<View> {
        let created = self.services.created.lock().clone();
        self.snapshot.view(&created)
    }

    /// `arguments` is one instance's, from [`arguments`].
    pub fn initialize<T: DeserializeOwned>(
        &self,
        process: &Process,
        arguments: &Value,
        view: View,
        limit: Option<Duration>,
    ) -> Result<T> {
        let mut arguments = arguments.clone();
        let folder = self.version_folder.parent().unwrap_or(Path::new(""));
        arguments[0]["model_repository"] = self.locate(folder, view).into();
        process.call("initialize", arguments, limit)
    }

    fn locate(&self, path: &Path, view: View) -> String {
        self.snapshot.locate(path, view).to_string_lossy().into_owned()
    }
}

pub struct PythonPlan {
    pub launcher: Arc<Launcher>,
    /// The process that completed the config, which becomes the first instance's.
    pub first: Child,
    pub import_took: Duration,
    pub engine: String,
    pub limit: Option<Duration>,
    pub is_joined: bool,
    /// More for `args`.
    pub files: BTreeMap<String, String>,
}

impl Plan for PythonPlan {
    fn likely_bytes(&self, config: &ModelConfig) -> usize {
        self.first.private_bytes() * backend::places(config).len()
    }

    fn keeps_order(&self) -> bool {
        !self.is_joined
    }

    /// An exception fails a whole batch, and a call to another model is made for a whole batch.
    fn separates_tenants(&self) -> bool {
        !self.is_joined
    }

    fn start(self: Box<Self>, context: &Context<'_>) -> Result<Started> {
        let Self { launcher, first, import_took, engine, limit, is_joined, files } = *self;
        let mut first = Some(first);
        // After a change to `instance_group`, the new instances join those that are running.
        let earlier = context.earlier_scheduler::<Serving>();
        let hopeful = earlier.map(|it| Arc::clone(&it.hopeful)).unwrap_or_default();
        let start = |child: Option<Child>, arguments: Value| {
            let began = Instant::now();
            let imported = || {
                let child = launcher.spawn()?;
                child.boot()?;
                launcher.import(&child, View::Original, None).map(|()| child)
            };
            let child = child.map_or_else(imported, Ok)?;
            let speech: Option<Speech> =
                launcher.initialize(&child, &arguments, View::Original, None)?;
            child.await_readiness();
            context.alive.count(child.private_bytes());
            let took = import_took + began.elapsed();
            let keeper =
                Keeper::start(child, took, Arc::clone(&launcher), arguments, Arc::clone(&hopeful))?;
            Ok((
                PythonInstance::new(context, Arc::clone(&keeper), limit, is_joined),
                keeper,
                speech,
            ))
        };
        let outcomes: Vec<Result<_>> = thread::scope(|scope| {
            let all = arguments(context, &files).into_iter().enumerate();
            let threads = all.filter(|(at, _)| !context.is_kept(*at)).map(|(_, arguments)| {
                let (child, start) = (first.take(), &start);
                scope.spawn(move || start(child, arguments))
            });
            let join = |it: thread::ScopedJoinHandle<'_, _>| {
                it.join().unwrap_or_else(|_| Err(Error::internal("a start panicked")))
            };
            Vec::from_iter(threads).into_iter().map(join).collect()
        });
        let (mut instances, mut keepers, mut speech) =
            (Vec::<Box<dyn Instance>>::new(), Vec::new(), None);
        for outcome in outcomes {
            let (instance, keeper, own) = outcome?;
            instances.push(Box::new(instance));
            keepers.push(Arc::downgrade(&keeper));
            speech = own;
        }
        keepers
            .extend(earlier.into_iter().flat_map(Serving::keepers).map(|it| Arc::downgrade(&it)));
        let text =
            language(context.config, &launcher.version_folder, speech).unwrap_or_else(|error| {
                tracing::warn!(
                    "model '{}' is not served over OpenAI's API: {error}",
                    context.config.name
                );
                None
            });
        let services = Arc::clone(&launcher.services);
        let inner = match is_joined {
            // PyTorch's modules call no other model.
            true => scheduler::start(context, instances, Default::default())?,
            false => {
                let gate = SequenceGate::new(context.lanes, &context.config.name);
                let _ = services.gate.set(Arc::clone(&gate));
                scheduler::start_calling(context, instances, gate)?
            }
        };
        // The warm-up's requests were nobody's.
        *services.callers.lock() = Callers::Nobody;
        let callees = crate::callees::candidates(context.config, &launcher.version_folder);
        Ok(Started {
            engine,
            scheduler: Box::new(Serving { inner, keepers, hopeful, callees }),
            text,
        })
    }
}

/// What each instance's `initialize` is called with, other than the model's folder.
fn arguments(context: &Context<'_>, files: &BTreeMap<String, String>) -> Vec<Value> {
    let (config, mut counts) = (context.config, BTreeMap::new());
    // Triton fills this in, and models index it.
    let mut shown = config.clone();
    shown.optimization.get_or_insert_default();
    let is_decoupled = config.model_transaction_policy.is_some_and(|policy| policy.decoupled);
    let is_iterative = config::sequence_batching(config).is_some_and(|it| it.iterative_sequence);
    let places = backend::places(config).into_iter().map(|(group, gpu)| {
        let count = counts.entry(&group.name).and_modify(|count| *count += 1).or_insert(0);
        let kind = match group.kind() {
            Kind::Gpu => "GPU",
            Kind::Model => "MODEL",
            _ => "CPU",
        };
        let mut args = files.clone();
        let own = [
            ("model_config", config::as_served(&shown).to_string()),
            ("model_instance_kind", kind.to_owned()),
            ("model_instance_name", format!("{}_{count}", group.name)),
            ("model_instance_device_id", gpu.unwrap_or(0).to_string()),
            ("model_version", context.version.to_string()),
            ("model_name", config.name.clone()),
        ];
        args.extend(own.map(|(key, value)| (key.to_owned(), value)));
        json!([args, is_decoupled, is_iterative])
    });
    places.collect()
}

/// What the OpenAI connector needs, for a model that takes and gives text and has a tokenizer.
fn language(
    config: &ModelConfig,
    version_folder: &Path,
    speech: Option<Speech>,
) -> Result<Option<TextInterface>> {
    let speaks = config.input.iter().any(|it| it.name == "text_input")
        && config.output.iter().any(|it| it.name == "text_output");
    let (folder, context, vocabulary) = match speech {
        Some((folder, context, vocabulary)) => (folder, Some(context), Some(vocabulary)),
        None if speaks && version_folder.join("tokenizer.json").exists() => {
            let (context, vocabulary) = despina_text::stated_sizes(version_folder)?;
            (version_folder.to_owned(), context, vocabulary)
        }
        None => return Ok(None),
    };
    let context = context.ok_or_else(|| {
        Error::invalid("no file states its context; set model_max_length in tokenizer_config.json")
    })?;
    let parts = Parts::from_folder(&folder, &folder)?;
    let vocabulary = vocabulary.unwrap_or(parts.tokenizer.size());
    let language = parts.finish(vocabulary, context, |warning| {
        tracing::warn!("model '{}': {warning}", config.name)
    })?;
    let takes_token_ids = despina_core::backend::lists_token_inputs(config);
    Ok(Some(TextInterface::Language(Arc::new(Language { takes_token_ids, ..language }))))
}

pub struct Serving {
    inner: Box<dyn Scheduler>,
    keepers: Vec<std::sync::Weak<Keeper>>,
    /// How many of them are up, or expected back.
    hopeful: Arc<std::sync::atomic::AtomicUsize>,
    callees: HashSet<String>,
}

impl Serving {
    pub fn is_lone_instance_of(&self, services: &Arc<Services>) -> bool {
        matches!(&self.keepers()[..], [only] if only.has_services(services))
    }

    /// Without those of the instances that a reload has removed.
    fn keepers(&self) -> Vec<Arc<Keeper>> {
        let keepers = self.keepers.iter().filter_map(std::sync::Weak::upgrade);
        keepers.filter(|keeper| !keeper.is_closing()).collect()
    }
}

impl Scheduler for Serving {
    fn submit(&self, job: Job) {
        self.inner.submit(job);
    }

    fn stop_delaying(&self) {
        self.inner.stop_delaying();
    }

    fn health(&self) -> Health {
        let keepers = self.keepers();
        let mut problems = Vec::from_iter(keepers.iter().filter_map(|keeper| keeper.problem()));
        let health = if problems.len() == keepers.len() { Health::Down } else { Health::Weakened };
        problems.pop().map_or(Health::Ready, health)
    }

    fn statefulness(&self) -> Statefulness {
        self.inner.statefulness()
    }

    fn abort_sequence(&self, sequence: &SequenceKey) {
        self.inner.abort_sequence(sequence);
    }

    fn waits_for_slot(&self, sequence: &SequenceKey) -> Option<bool> {
        self.inner.waits_for_slot(sequence)
    }

    fn has_open_sequences(&self) -> bool {
        self.inner.has_open_sequences()
    }

    fn names_model(&self, name: &str) -> bool {
        self.callees.contains(name)
    }

    fn may_call_models(&self) -> bool {
        true
    }
}
