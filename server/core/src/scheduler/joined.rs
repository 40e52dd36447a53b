//! Serves batches with a model that maps whole tensors to whole tensors.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::Instant,
};

use despina_proto::ModelConfig;
use despina_tensor::{Error, Result};

use super::{Cost, Instance, ragged::Ragged};
use crate::{Named, Reply, RequestedOutput, Response, backend::Job, config, statistics::Phases};

/// A batch is joined in host memory. From this size on, that costs a request whose tensors are on
/// the GPU more than batching saves.
const UNJOINED_DEVICE_BYTES: usize = 1 << 20;

pub trait Function: Send {
    /// Gives at least the outputs named, in any order. It may write one straight to its
    /// destination, and give a tensor that points there.
    fn call(&mut self, inputs: &mut [Named], outputs: &[RequestedOutput]) -> Result<Vec<Named>>;

    /// Whether the time that a call takes depends on shapes alone, and grows with them.
    fn cost_follows_shapes(&self) -> bool;

    fn is_on_gpu(&self) -> bool {
        false
    }

    /// Names the callers of the next call, which may fail early once `count` of them have left.
    fn watch(&mut self, _callers: &mut dyn Iterator<Item = &Reply>, _count: usize) {}
}

/// Calls the function, and makes an error of a panic.
pub fn call_contained(
    function: &mut (impl Function + ?Sized),
    inputs: &mut [Named],
    outputs: &[RequestedOutput],
) -> Result<Vec<Named>> {
    catch_unwind(AssertUnwindSafe(|| function.call(inputs, outputs))).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let cause =
            text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("the log has the cause");
        Err(Error::internal(format!("the engine panicked: {cause}")))
    })
}

/// Joins the inputs of a batch, calls the function once and splits its outputs. A lone request is
/// not copied at all.
pub struct Joined<F> {
    function: F,
    batched: bool,
    ragged: Ragged,
    /// The model keeps state for each row, so a batch can be neither taken apart nor run twice.
    is_stateful: bool,
}

impl<F: Function> Instance for Joined<F> {
    fn execute(&mut self, jobs: &mut Vec<Job>) -> Cost {
        if self.function.is_on_gpu() && !self.is_stateful {
            for job in jobs.extract_if(.., |job| job.device_bytes() >= UNJOINED_DEVICE_BYTES) {
                self.run_alone(job);
            }
        }
        if jobs.len() > 1 {
            match self.run_together(jobs) {
                Err(error) if self.is_stateful => {
                    let error = fit_to_share(error, jobs);
                    jobs.drain(..).for_each(|job| job.reply.finish(Err(error.clone())))
                }
                Err(_) => {}
                Ok(()) => return Cost::Unknown,
            }
        }
        // One request's values can fail a whole call, so after a failure each gets its own.
        jobs.drain(..).map(|job| self.run_alone(job)).last().unwrap_or(Cost::Unknown)
    }
}

impl<F: Function> Joined<F> {
    pub fn new(function: F, config: &ModelConfig) -> Self {
        let is_stateful = config::sequence_batching(config).is_some_and(|it| it.state.is_empty());
        Self {
            function,
            batched: config.max_batch_size > 0,
            ragged: Ragged::new(config),
            is_stateful,
        }
    }

    fn run_alone(&mut self, job: Job) -> Cost {
        if !self.ragged.is_used() {
            return self.run_in_place(job);
        }
        let mut jobs = vec![job];
        if let Err(error) = self.run_together(&mut jobs) {
            jobs.remove(0).reply.finish(Err(error));
        }
        Cost::Unknown
    }

    fn run_in_place(&mut self, Job { mut request, rows, mut reply }: Job) -> Cost {
        if reply.is_cancelled() {
            reply.abandon();
            return Cost::Unknown;
        }
        self.function.watch(&mut [&reply].into_iter(), 1);
        let started = Instant::now();
        let outputs = call_contained(&mut self.function, &mut request.inputs, reply.outputs());
        let computed = Instant::now();
        let outputs = outputs.and_then(|outputs| self.check_rows(outputs, rows));
        let predicts = outputs.is_ok() && self.function.cost_follows_shapes();
        let phases = Phases { started, inputs_ready: started, computed: Some(computed) };
        if outputs.is_ok() {
            reply.statistics().record_execution(rows, phases);
        }
        reply.set_phases(phases);
        reply.finish(outputs.map(|outputs| Some(Response { outputs, ..Default::default() })));
        if predicts { Cost::FollowsShapes(computed - started) } else { Cost::Unknown }
    }

    /// Leaves the jobs if the call fails.
    fn run_together(&mut self, jobs: &mut Vec<Job>) -> Result<()> {
        let started = Instant::now();
        let (mut inputs, wanted) = (self.ragged.join(jobs)?, wanted_by_any(jobs));
        let callers = || jobs.iter().map(|job| &job.reply).filter(|reply| !reply.is_filler());
        // The request that has left may be the one that keeps the call from ending, and the others
        // can run again without it.
        let count = if self.is_stateful { callers().count() } else { 1 };
        self.function.watch(&mut callers(), count);
        let inputs_ready = Instant::now();
        let outputs = call_contained(&mut self.function, &mut inputs, &wanted)?;
        let phases = Phases { started, inputs_ready, computed: Some(Instant::now()) };

        let rows = jobs.iter().map(|job| job.rows).sum();
        let split =
            |output: Named| Ok((output.name.clone(), self.ragged.split(output, jobs)?.into_iter()));
        let mut parts = (self.check_rows(outputs, rows))
            .and_then(|outputs| outputs.into_iter().map(split).collect::<Result<Vec<_>>>());
        if parts.is_ok() {
            jobs[0].reply.statistics().record_execution(rows, phases);
        }
        for Job { mut reply, .. } in jobs.drain(..) {
            let share = parts.as_mut().map_err(|error| error.clone()).map(|parts| {
                let outputs = parts.iter_mut().filter_map(|(name, parts)| {
                    Some(Named { name: name.clone(), tensor: parts.next()? })
                });
                Some(Response { outputs: outputs.collect(), ..Default::default() })
            });
            reply.set_phases(phases);
            reply.finish(share);
        }
        Ok(())
    }

    fn check_rows(&self, outputs: Vec<Named>, rows: usize) -> Result<Vec<Named>> {
        match outputs.iter().find(|output| {
            self.batched
                && output.tensor.shape().first() != Some(&rows)
                && !self.ragged.scatters(&output.name)
        }) {
            None => Ok(outputs),
            Some(Named { name, tensor }) => Err(Error::internal(format!(
                "output '{name}' has shape {} for a batch of {rows}; if its first dimension is not \
                 the batch, set max_batch_size to 0",
                tensor.shape()
            ))),
        }
    }
}

/// An engine's error may quote any row's values, so only a batch of one tenant is told it.
fn fit_to_share(error: Error, jobs: &[Job]) -> Error {
    let callers = Vec::from_iter(jobs.iter().filter(|job| !job.reply.is_filler()));
    if callers.iter().all(|job| job.request.tenant == callers[0].request.tenant) {
        return error;
    }
    tracing::warn!("model '{}': {error}", jobs[0].reply.signature().name());
    Error::new(error.kind(), "its batch failed; the server's log has the cause")
}

fn wanted_by_any(jobs: &[Job]) -> Vec<RequestedOutput> {
    let mut names: Vec<_> =
        jobs.iter().flat_map(|job| job.reply.outputs()).map(|output| &output.name).collect();
    names.sort_unstable();
    names.dedup();
    names
        .into_iter()
        .map(|name| RequestedOutput { name: name.clone(), ..Default::default() })
        .collect()
}
