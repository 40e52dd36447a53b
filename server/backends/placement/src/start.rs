//! Loads a model's instances on the GPUs that can take them, or says why it takes the CPU.

use std::{collections::BTreeMap, panic::resume_unwind, thread};

use despina_core::{Name, backend::StartContext};
use despina_cuda::Gpu;
use despina_proto::model_instance_group::Kind;
use despina_tensor::{Error, ErrorKind, Result};
use parking_lot::Mutex;

use crate::{
    GpuLease, GpuRequest, MemoryDemand, Placement, gpu_count, request::move_to_cpu,
    shared_gpu::SharedGpu,
};

/// The number of loads that have chosen each GPU as their only one, and have no account there yet.
static CLAIMS: Mutex<BTreeMap<u32, usize>> = Mutex::new(BTreeMap::new());

/// What came of [`Placement::start`].
pub enum Started<T> {
    OnGpus(Vec<Instance<T>>),
    /// The caller is to load the model on the CPU.
    OnCpu,
}

/// One copy of a model on a GPU. Its fields are dropped in the order that the lease asks for.
pub struct Instance<T> {
    pub engine: T,
    pub lease: GpuLease,
}

/// Returns the total memory of the largest GPU that the engine can use, or 0. This opens every GPU.
pub fn largest_gpu_bytes() -> usize {
    let memory = |ordinal| Gpu::open(ordinal).and_then(|gpu| gpu.memory()).ok();
    let memories = (0..gpu_count().unwrap_or(0)).filter_map(memory);
    memories.map(|memory| memory.total_bytes).max().unwrap_or(0)
}

impl Placement {
    /// Loads the model on its GPUs if it can, logs where it runs and why, and makes its config say so.
    ///
    /// `demand` says what an instance needs, or refuses the model. `load` checks the GPU and loads one
    /// instance there. The instances load side by side.
    pub fn start<T: Send>(
        &self,
        context: &StartContext<'_>,
        demand: impl FnOnce() -> Result<MemoryDemand>,
        load: impl Fn(&GpuLease) -> Result<T> + Sync,
    ) -> Result<Started<T>> {
        let model = context.signature.name();
        let request = match self {
            Self::Gpus(request) => request,
            Self::Cpu(why) => {
                tracing::info!("model '{model}' takes the native engine on the CPU, because {why}");
                return Ok(Started::OnCpu);
            }
        };
        let is_reload = served_guarantee(model).is_some();
        let outcome = demand().and_then(|demand| match request.takes_one_gpu {
            true => request.load_on_one_gpu(context, &demand, &load),
            false => request.load_on_each_gpu(context, &demand, &load),
        });
        context.cancellation.check()?;
        match outcome {
            Ok(instances) => {
                request.report(context, &instances);
                Ok(Started::OnGpus(instances))
            }
            Err(error) if is_reload && error.kind() == ErrorKind::Unavailable => Err(error
                .with_advice(
                    "a copy of the model is still being served from the GPU, so unload it first",
                )),
            Err(error) => {
                if let Some(setting) = request.required_by {
                    return Err(error.context(format_args!("{setting} needs a GPU")));
                }
                tracing::warn!(
                    "model '{model}' takes the native engine on the CPU, because it cannot have a GPU: {error}"
                );
                let mut groups = context.config.instance_group.clone();
                move_to_cpu(&mut groups);
                context.report_instance_groups(groups);
                Ok(Started::OnCpu)
            }
        }
    }
}

impl GpuRequest {
    /// Returns why an instance would not fit even on the largest of the GPUs with nothing else there.
    pub fn check_size(&self, demand: &MemoryDemand) -> Result<()> {
        self.check_any_gpu()?;
        let memory = |&ordinal| Gpu::open(ordinal).and_then(|gpu| gpu.memory()).ok();
        let totals = self.gpus.keys().filter_map(memory).map(|memory| memory.total_bytes);
        let total_bytes = totals.max().unwrap_or(0);
        demand.bounds(total_bytes, total_bytes).map(drop)
    }

    /// Loads the instances on the best GPU. If that one fails, as by its self-check, it tries the next.
    fn load_on_one_gpu<T: Send>(
        &self,
        context: &StartContext<'_>,
        demand: &MemoryDemand,
        load: impl Fn(&GpuLease) -> Result<T> + Sync,
    ) -> Result<Vec<Instance<T>>> {
        let mut candidates: Vec<_> = self.gpus.keys().copied().collect();
        let mut first_failure = None;
        while !candidates.is_empty() {
            let leases = match self.reserve_best_gpu(context, demand, &candidates) {
                Ok(leases) => leases,
                Err(error) => return Err(first_failure.unwrap_or(error)),
            };
            candidates.retain(|&ordinal| ordinal != leases[0].gpu().ordinal());
            match load_side_by_side(leases, &load).into_iter().map(|(_, outcome)| outcome).collect()
            {
                Err(error) if is_the_gpus_fault(&error) => drop(first_failure.get_or_insert(error)),
                outcome => return outcome,
            }
        }
        Err(first_failure.expect("a request has a GPU"))
    }

    /// Returns at least one instance, and all that are required.
    fn load_on_each_gpu<T: Send>(
        &self,
        context: &StartContext<'_>,
        demand: &MemoryDemand,
        load: impl Fn(&GpuLease) -> Result<T> + Sync,
    ) -> Result<Vec<Instance<T>>> {
        let model = context.signature.name();
        let mut failures = BTreeMap::new();
        let leases = self.reserve_each_gpu(context, demand, &mut failures);
        self.check_required(model, &failures)?;
        let mut instances = Vec::new();
        for (ordinal, outcome) in load_side_by_side(leases, load) {
            match outcome {
                Ok(instance) => instances.push(instance),
                Err(error) => drop(failures.insert(ordinal, error)),
            }
        }
        self.check_required(model, &failures)?;
        // A config cannot say that a GPU has only some of its group's instances.
        instances.retain(|instance| !failures.contains_key(&instance.lease.gpu().ordinal()));
        if instances.is_empty() {
            return Err(failures.into_values().next().expect("a request has a GPU"));
        }
        for (ordinal, error) in failures {
            tracing::warn!("model '{model}' has no instance on GPU {ordinal}: {error}");
        }
        Ok(instances)
    }

    /// Fails if a GPU is required, or if a reload would give one up for lack of room.
    fn check_required(&self, model: &Name, failures: &BTreeMap<u32, Error>) -> Result<()> {
        let is_fatal = |&(&ordinal, error): &(&u32, &Error)| {
            let has_served_copy = SharedGpu::get(ordinal).guarantee_of(model).is_some();
            self.gpus[&ordinal].is_required
                || (has_served_copy && error.kind() == ErrorKind::Unavailable)
        };
        match failures.iter().find(is_fatal) {
            Some((_, error)) => Err(error.clone()),
            None => Ok(()),
        }
    }

    /// Makes room on every GPU that has some. All loads go through the GPUs in the same order, so no
    /// two of them wait for each other.
    fn reserve_each_gpu(
        &self,
        context: &StartContext<'_>,
        demand: &MemoryDemand,
        failures: &mut BTreeMap<u32, Error>,
    ) -> Vec<GpuLease> {
        let mut leases: Vec<GpuLease> = Vec::new();
        for (&ordinal, wanted) in &self.gpus {
            let reserved = open(ordinal).and_then(|gpu| {
                if let Some(first) = leases.first() {
                    check_same_architecture(first.gpu(), &gpu)?;
                }
                reserve(&gpu, context, demand, wanted.count)
            });
            match reserved {
                Ok(reserved) => leases.extend(reserved),
                Err(error) => drop(failures.insert(ordinal, error)),
            }
        }
        leases
    }

    /// Makes room on the least crowded GPU that holds a whole context, or else that holds the model.
    /// A GPU is opened only once it is tried, since its context takes memory for good.
    fn reserve_best_gpu(
        &self,
        context: &StartContext<'_>,
        demand: &MemoryDemand,
        candidates: &[u32],
    ) -> Result<Vec<GpuLease>> {
        let ordinals = Self::claim_best_gpu(context.signature.name(), candidates);
        let mut whole = *demand;
        whole.kv.least_bytes = demand.kv.context_bytes;
        let demands = if ordinals.len() > 1 { vec![&whole, demand] } else { vec![demand] };
        let mut outcome = Err(Error::internal("no GPU was tried"));
        for demand in demands {
            if outcome.is_ok() {
                break;
            }
            let mut attempts = ordinals.iter().map(|&ordinal| {
                reserve(&open(ordinal)?, context, demand, self.gpus[&ordinal].count)
            });
            let first = attempts.next().expect("a request has a GPU");
            outcome = first.or_else(|error| attempts.find(Result::is_ok).unwrap_or(Err(error)));
        }
        *CLAIMS.lock().entry(ordinals[0]).or_default() -= 1;
        outcome
    }

    /// Sorts the GPUs from the best down, and claims the first, so that models which load at once
    /// take different ones. A reload stays where its model is.
    fn claim_best_gpu(model: &Name, candidates: &[u32]) -> Vec<u32> {
        let mut claims = CLAIMS.lock();
        let mut ordinals = candidates.to_vec();
        ordinals.sort_by_cached_key(|&ordinal| {
            let shared = SharedGpu::get(ordinal);
            let instances = shared.accounts.lock().len() + claims.get(&ordinal).unwrap_or(&0);
            (shared.guarantee_of(model).is_none(), instances)
        });
        *claims.entry(ordinals[0]).or_default() += 1;
        ordinals
    }

    /// Logs the choice, and narrows the config's groups to the GPUs that have instances.
    fn report<T>(&self, context: &StartContext<'_>, instances: &[Instance<T>]) {
        let mut gpus: Vec<_> = instances.iter().map(|instance| instance.lease.gpu()).collect();
        gpus.dedup_by_key(|gpu| gpu.ordinal());
        let names: Vec<_> = gpus.iter().map(ToString::to_string).collect();
        let why = match self.required_by {
            Some(setting) => format!("{setting} asks for it"),
            None => "it fits there and the self-check has passed".to_owned(),
        };
        let model = context.signature.name();
        tracing::info!(
            "model '{model}' takes the CUDA engine on {}, because {why}",
            names.join(" and ")
        );

        let mut groups = self.groups.clone();
        for group in groups.iter_mut().filter(|group| !group.passive) {
            group
                .gpus
                .retain(|number| gpus.iter().any(|gpu| gpu.ordinal() == number.unsigned_abs()));
            group.set_kind(Kind::Gpu);
        }
        groups.retain(|group| group.passive || !group.gpus.is_empty());
        context.report_instance_groups(groups);
    }
}

/// Opens a GPU, unless a fault has ruined it.
fn open(ordinal: u32) -> Result<Gpu> {
    match SharedGpu::get(ordinal).fault.get() {
        Some(fault) => Err(Error::internal(fault.message())),
        None => Gpu::open(ordinal),
    }
}

fn reserve(
    gpu: &Gpu,
    context: &StartContext<'_>,
    demand: &MemoryDemand,
    count: usize,
) -> Result<Vec<GpuLease>> {
    let kept_bytes = served_guarantee(context.signature.name()).unwrap_or(0);
    let demand = gpu.memory().map(|memory| demand.keeping(kept_bytes, memory.total_bytes));
    let leases = demand.and_then(|demand| GpuLease::reserve(gpu, context, &demand, count));
    leases.map_err(|error| error.context(gpu))
}

/// Returns the least KV memory that is guaranteed to a copy of `model` that is being served from a GPU.
fn served_guarantee(model: &Name) -> Option<usize> {
    let ordinals = 0..gpu_count().unwrap_or(0);
    ordinals.filter_map(|ordinal| SharedGpu::get(ordinal).guarantee_of(model)).min()
}

/// Returns whether another GPU might do better. Any other error lies in the model's files or settings.
fn is_the_gpus_fault(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Internal | ErrorKind::Unavailable)
}

/// An answer must not depend on which instance gives it, and its bits depend on the architecture.
fn check_same_architecture(first: &Gpu, other: &Gpu) -> Result<()> {
    if first.architecture() == other.architecture() {
        return Ok(());
    }
    Err(Error::unsupported(format!(
        "{other} has another architecture than {first}, so its answers would differ"
    ))
    .with_advice("list GPUs of one architecture in 'gpus'"))
}

/// Loads an instance for each lease, each on a thread of its own. Returns their GPUs and outcomes.
fn load_side_by_side<T: Send>(
    leases: Vec<GpuLease>,
    load: impl Fn(&GpuLease) -> Result<T> + Sync,
) -> Vec<(u32, Result<Instance<T>>)> {
    let load_one = |lease: GpuLease| match load(&lease) {
        Ok(engine) => {
            lease.finish_load();
            Ok(Instance { engine, lease })
        }
        Err(error) => {
            let gpu = lease.gpu();
            let error = error.context(gpu);
            SharedGpu::get(gpu.ordinal()).check_context(gpu, &error);
            Err(error)
        }
    };
    thread::scope(|scope| {
        let spawn = |lease: GpuLease| {
            let ordinal = lease.gpu().ordinal();
            let builder = thread::Builder::new().name("load".to_owned());
            (ordinal, builder.spawn_scoped(scope, || load_one(lease)))
        };
        let threads: Vec<_> = leases.into_iter().map(spawn).collect();
        let outcomes = threads.into_iter().map(|(ordinal, thread)| match thread {
            Ok(thread) => (ordinal, thread.join().unwrap_or_else(|panic| resume_unwind(panic))),
            Err(error) => {
                (ordinal, Err(Error::unavailable(format!("cannot start a thread: {error}"))))
            }
        });
        outcomes.collect()
    })
}
