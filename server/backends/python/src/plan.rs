//! The second half of a load: from a model that has been imported once to its running instances.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::AtomicUsize},
    thread,
    time::{Duration, Instant},
};

use despina_core::{
    backend::{self, LoadPlan, StartContext, StartedModel},
    config,
    scheduler::{self, Instance},
    sequence::SequenceGate,
};
use despina_proto::{ModelConfig, model_instance_group::Kind};
use despina_tensor::{Error, Result};

use crate::{
    callees,
    instance::PythonInstance,
    language::{self, ReportedTokenizer},
    launcher::{InitializeArguments, Launcher},
    process::{SeenTenants, WorkerGuard},
    scheduler::PythonScheduler,
    snapshot::FileView,
    supervisor::InstanceSupervisor,
};

/// A model whose code has been imported and whose config is complete.
pub struct PythonPlan {
    pub launcher: Arc<Launcher>,
    /// The process that completed the config, which becomes the first instance's process.
    pub first_worker: WorkerGuard,
    /// How long that process took to start and to import the model.
    pub import_time: Duration,
    /// The interpreter's version and path, for the log.
    pub engine: String,
    pub execution_timeout: Option<Duration>,
    /// Whether this is the built-in PyTorch backend. It takes a batch as concatenated tensors,
    /// rather than as a list of requests, and makes no BLS requests.
    pub is_built_in_pytorch: bool,
    /// Further entries for the `args` of `initialize`: the paths of the files that were downloaded.
    pub downloaded_files: BTreeMap<String, String>,
}

/// An instance whose `initialize` has returned.
struct StartedInstance {
    instance: PythonInstance,
    supervisor: Arc<InstanceSupervisor>,
    tokenizer: Option<ReportedTokenizer>,
}

/// What the threads that start a model's instances share.
struct InstanceStarter<'a, 'load> {
    context: &'a StartContext<'load>,
    launcher: &'a Arc<Launcher>,
    viable_instances: &'a Arc<AtomicUsize>,
    import_time: Duration,
    execution_timeout: Option<Duration>,
    is_built_in_pytorch: bool,
}

impl LoadPlan for PythonPlan {
    fn estimated_bytes(&self, config: &ModelConfig) -> usize {
        self.first_worker.anonymous_bytes() * backend::instance_placements(config).len()
    }

    fn keeps_order(&self) -> bool {
        !self.is_built_in_pytorch
    }

    /// Tenants must not share a batch of a `model.py`, since an exception fails the whole batch, and
    /// a BLS request is made on behalf of the whole batch.
    fn separates_tenants(&self) -> bool {
        !self.is_built_in_pytorch
    }

    fn start(self: Box<Self>, context: &StartContext<'_>) -> Result<StartedModel> {
        let Self {
            launcher,
            first_worker,
            import_time,
            engine,
            execution_timeout,
            is_built_in_pytorch,
            downloaded_files,
        } = *self;
        // After a change to `instance_group`, the new instances join those that are running.
        let earlier = context.earlier_scheduler::<PythonScheduler>();
        let viable_instances =
            earlier.map(|earlier| Arc::clone(&earlier.viable_instances)).unwrap_or_default();
        let starter = InstanceStarter {
            context,
            launcher: &launcher,
            viable_instances: &viable_instances,
            import_time,
            execution_timeout,
            is_built_in_pytorch,
        };
        let mut first_worker = Some(first_worker);
        let outcomes =
            starter.start_all(&mut first_worker, initialize_arguments(context, &downloaded_files));

        let mut instances: Vec<Box<dyn Instance>> = Vec::new();
        let mut supervisors = Vec::new();
        let mut tokenizer = None;
        for outcome in outcomes {
            let started = outcome?;
            instances.push(Box::new(started.instance));
            supervisors.push(Arc::downgrade(&started.supervisor));
            // The instances run the same code, so any one's tokenizer stands for them all.
            tokenizer = started.tokenizer;
        }
        if let Some(earlier) = earlier {
            supervisors.extend(earlier.active_supervisors().iter().map(Arc::downgrade));
        }

        let model_name = &context.config.name;
        let text = language::text_interface(context.config, &launcher.version_folder, tokenizer)
            .unwrap_or_else(|error| {
                tracing::warn!("model '{model_name}' is not served over OpenAI's API: {error}");
                None
            });
        let services = &launcher.services;
        let inner = if is_built_in_pytorch {
            // A PyTorch module makes no BLS requests, so it needs no gate.
            scheduler::start(context, instances, Default::default())?
        } else {
            let gate = SequenceGate::new(context.sequence_lanes, model_name);
            let _ = services.gate.set(Arc::clone(&gate));
            scheduler::start_gated(context, instances, gate)?
        };
        // Starting the scheduler ran the warm-up, whose requests must not count as a tenant's.
        *services.seen_tenants.lock() = SeenTenants::None;
        let callees = callees::candidates(context.config, &launcher.version_folder);
        let scheduler = PythonScheduler { inner, supervisors, viable_instances, callees };
        Ok(StartedModel { engine, scheduler: Box::new(scheduler), text })
    }
}

impl InstanceStarter<'_, '_> {
    /// Starts, all at once, the instances that are not kept from an earlier load. The first of them
    /// takes `first_worker`.
    fn start_all(
        &self,
        first_worker: &mut Option<WorkerGuard>,
        all_arguments: Vec<InitializeArguments>,
    ) -> Vec<Result<StartedInstance>> {
        thread::scope(|scope| {
            let mut threads = Vec::new();
            for (index, arguments) in all_arguments.into_iter().enumerate() {
                if !self.context.is_kept(index) {
                    let worker = first_worker.take();
                    threads.push(scope.spawn(move || self.start(worker, arguments)));
                }
            }
            let panicked = |_| Err(Error::internal("the thread that starts an instance panicked"));
            threads.into_iter().map(|thread| thread.join().unwrap_or_else(panicked)).collect()
        })
    }

    /// Starts one instance, on a new process unless `imported` has already imported the model.
    fn start(
        &self,
        imported: Option<WorkerGuard>,
        arguments: InitializeArguments,
    ) -> Result<StartedInstance> {
        let started_at = Instant::now();
        let worker = match imported {
            Some(worker) => worker,
            None => {
                let worker = self.launcher.spawn()?;
                worker.boot()?;
                self.launcher.import_model(&worker, FileView::Original, None)?;
                worker
            }
        };
        let tokenizer = self.launcher.initialize(&worker, &arguments, FileView::Original, None)?;
        worker.wait_for_first_readiness();
        self.context.lease.add_bytes(worker.anonymous_bytes());
        let supervisor = InstanceSupervisor::start(
            worker,
            self.import_time + started_at.elapsed(),
            Arc::clone(self.launcher),
            arguments,
            Arc::clone(self.viable_instances),
        )?;
        let instance = PythonInstance::new(
            self.context,
            Arc::clone(&supervisor),
            self.execution_timeout,
            self.is_built_in_pytorch,
        );
        Ok(StartedInstance { instance, supervisor, tokenizer })
    }
}

/// Returns the arguments of each of the model's instances, with the `args` that Triton passes.
fn initialize_arguments(
    context: &StartContext<'_>,
    downloaded_files: &BTreeMap<String, String>,
) -> Vec<InitializeArguments> {
    let config = context.config;
    let mut shown_config = config.clone();
    // Triton always fills `optimization` in, and some models look it up without checking.
    shown_config.optimization.get_or_insert_default();
    let is_decoupled = config.model_transaction_policy.is_some_and(|policy| policy.decoupled);
    let is_iterative =
        config::sequence_batching(config).is_some_and(|batching| batching.iterative_sequence);

    let mut instances_by_group = BTreeMap::new();
    let mut all_arguments = Vec::new();
    for (group, gpu) in backend::instance_placements(config) {
        let index_in_group = instances_by_group.entry(&group.name).or_insert(0);
        let kind = match group.kind() {
            Kind::Gpu => "GPU",
            Kind::Model => "MODEL",
            _ => "CPU",
        };
        let triton_args = [
            ("model_config", config::to_served_json(&shown_config).to_string()),
            ("model_instance_kind", kind.to_owned()),
            ("model_instance_name", format!("{}_{index_in_group}", group.name)),
            ("model_instance_device_id", gpu.unwrap_or(0).to_string()),
            ("model_version", context.version.to_string()),
            ("model_name", config.name.clone()),
        ];
        *index_in_group += 1;
        let mut args = downloaded_files.clone();
        args.extend(triton_args.map(|(key, value)| (key.to_owned(), value)));
        all_arguments.push(InitializeArguments { args, is_decoupled, is_iterative });
    }
    all_arguments
}
