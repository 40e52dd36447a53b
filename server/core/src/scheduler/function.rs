//! Makes an [`Instance`] of a model that maps whole tensors to whole tensors, such as an ONNX
//! graph.
//!
//! The backend implements [`TensorFunction`], and never sees a batch's separate requests.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::Instant,
};

use despina_proto::ModelConfig;
use despina_tensor::{Error, Result};

use super::{
    instance::{ExecutionCost, Instance},
    ragged::BatchLayout,
};
use crate::{
    NamedTensor, Reply, RequestedOutput, Response, backend::Job, config, statistics::Phases,
};

/// A request with at least this many bytes on a GPU runs alone. A batch is concatenated in host
/// memory, and from this size on the copies cost more than batching saves.
const RUN_ALONE_DEVICE_BYTES: usize = 1 << 20;

/// A model that computes named output tensors from named input tensors.
pub trait TensorFunction: Send {
    /// Returns at least the requested outputs, in any order. The function may write an output
    /// straight to its destination, and return a tensor that points there.
    fn call(
        &mut self,
        inputs: &mut [NamedTensor],
        outputs: &[RequestedOutput],
    ) -> Result<Vec<NamedTensor>>;

    /// Returns whether the duration of a call depends only on the inputs' shapes, and grows with
    /// them.
    fn cost_follows_shapes(&self) -> bool;

    fn is_on_gpu(&self) -> bool {
        false
    }

    /// Tells the function which requests the next call serves. That call may fail early once
    /// `count` of them have been cancelled.
    fn watch(&mut self, _callers: &mut dyn Iterator<Item = &Reply>, _count: usize) {}
}

/// Calls the function, and turns a panic into an error.
pub fn call_catching_panics(
    function: &mut (impl TensorFunction + ?Sized),
    inputs: &mut [NamedTensor],
    outputs: &[RequestedOutput],
) -> Result<Vec<NamedTensor>> {
    catch_unwind(AssertUnwindSafe(|| function.call(inputs, outputs))).unwrap_or_else(|panic| {
        let formatted = panic.downcast_ref::<String>().map(String::as_str);
        let literal = panic.downcast_ref::<&str>().copied();
        let cause = formatted.or(literal).unwrap_or("the log has the cause");
        Err(Error::internal(format!("the engine panicked: {cause}")))
    })
}

/// An instance that concatenates the inputs of a batch, calls a [`TensorFunction`] once, and splits its
/// outputs. A lone request is not copied at all.
pub struct BatchedFunction<F> {
    function: F,
    has_batch_dimension: bool,
    layout: BatchLayout,
    /// Whether the model itself keeps state for each row. If so, a batch can be neither taken apart
    /// nor run twice.
    is_stateful: bool,
}

impl<F: TensorFunction> Instance for BatchedFunction<F> {
    fn execute(&mut self, jobs: &mut Vec<Job>) -> ExecutionCost {
        if self.function.is_on_gpu() && !self.is_stateful {
            for job in jobs.extract_if(.., |job| job.device_bytes() >= RUN_ALONE_DEVICE_BYTES) {
                self.run_alone(job);
            }
        }
        if jobs.len() > 1 {
            match self.run_batch(jobs) {
                Ok(()) => return ExecutionCost::Unknown,
                Err(error) if self.is_stateful => {
                    let error = redact_across_tenants(error, jobs);
                    for job in jobs.drain(..) {
                        job.reply.finish(Err(error.clone()));
                    }
                }
                // One request's values can fail a whole call, so each request is retried alone.
                Err(_) => {}
            }
        }
        let mut cost = ExecutionCost::Unknown;
        for job in jobs.drain(..) {
            cost = self.run_alone(job);
        }
        cost
    }
}

impl<F: TensorFunction> BatchedFunction<F> {
    pub fn new(function: F, config: &ModelConfig) -> Self {
        // With implicit state, the sequence batcher holds the state and the model has none.
        let is_stateful =
            config::sequence_batching(config).is_some_and(|batching| batching.state.is_empty());
        Self {
            function,
            has_batch_dimension: config.max_batch_size > 0,
            layout: BatchLayout::new(config),
            is_stateful,
        }
    }

    /// Runs and answers one job.
    fn run_alone(&mut self, job: Job) -> ExecutionCost {
        if !self.layout.is_ragged() {
            return self.run_in_place(job);
        }
        let mut jobs = vec![job];
        if let Err(error) = self.run_batch(&mut jobs) {
            jobs.remove(0).reply.finish(Err(error));
        }
        ExecutionCost::Unknown
    }

    /// Runs and answers one job, on the job's own inputs and destinations.
    fn run_in_place(&mut self, Job { mut request, rows, mut reply }: Job) -> ExecutionCost {
        if reply.is_cancelled() {
            reply.abandon();
            return ExecutionCost::Unknown;
        }
        self.function.watch(&mut [&reply].into_iter(), 1);
        let started = Instant::now();
        let outputs =
            call_catching_panics(&mut self.function, &mut request.inputs, reply.outputs());
        let computed = Instant::now();
        let outputs = outputs.and_then(|outputs| self.check_rows(outputs, rows));
        let follows_shapes = outputs.is_ok() && self.function.cost_follows_shapes();
        let phases = Phases { started, inputs_ready: started, computed: Some(computed) };
        if outputs.is_ok() {
            reply.statistics().record_execution(rows, phases);
        }
        reply.set_phases(phases);
        reply.finish(outputs.map(|outputs| Some(Response { outputs, ..Default::default() })));
        if follows_shapes {
            ExecutionCost::FollowsShapes(computed - started)
        } else {
            ExecutionCost::Unknown
        }
    }

    /// Runs the jobs in one call, and answers them. If joining their inputs or the call itself
    /// fails, this returns the error and leaves the jobs unanswered in the list.
    fn run_batch(&mut self, jobs: &mut Vec<Job>) -> Result<()> {
        let started = Instant::now();
        let mut inputs = self.layout.join(jobs)?;
        let requested = union_of_requested_outputs(jobs);
        let callers = || jobs.iter().map(|job| &job.reply).filter(|reply| !reply.is_filler());
        // One cancellation interrupts a stateless model. The cancelled request may be the one that
        // keeps the call from ending, and the others can run again without it.
        let cancellations_to_interrupt = if self.is_stateful { callers().count() } else { 1 };
        self.function.watch(&mut callers(), cancellations_to_interrupt);
        let inputs_ready = Instant::now();
        let outputs = call_catching_panics(&mut self.function, &mut inputs, &requested)?;
        let phases = Phases { started, inputs_ready, computed: Some(Instant::now()) };

        // Each output becomes its name and an iterator, which yields a part for each job in turn.
        let rows = jobs.iter().map(|job| job.rows).sum();
        let split = |output: NamedTensor| {
            let name = output.name.clone();
            Ok((name, self.layout.split(output, jobs)?.into_iter()))
        };
        let mut split_outputs = self
            .check_rows(outputs, rows)
            .and_then(|outputs| outputs.into_iter().map(split).collect::<Result<Vec<_>>>());
        if split_outputs.is_ok() {
            jobs[0].reply.statistics().record_execution(rows, phases);
        }
        for Job { mut reply, .. } in jobs.drain(..) {
            let end = match &mut split_outputs {
                Ok(split_outputs) => {
                    let outputs = split_outputs.iter_mut().filter_map(|(name, parts)| {
                        Some(NamedTensor { name: name.clone(), tensor: parts.next()? })
                    });
                    Ok(Some(Response { outputs: outputs.collect(), ..Default::default() }))
                }
                Err(error) => Err(error.clone()),
            };
            reply.set_phases(phases);
            reply.finish(end);
        }
        Ok(())
    }

    /// Returns the outputs if the first dimension of each is the batch's size, where it has to be.
    fn check_rows(&self, outputs: Vec<NamedTensor>, rows: usize) -> Result<Vec<NamedTensor>> {
        let has_wrong_rows = |output: &&NamedTensor| {
            self.has_batch_dimension
                && output.tensor.shape().first() != Some(&rows)
                && !self.layout.is_batch_output(&output.name)
        };
        match outputs.iter().find(has_wrong_rows) {
            None => Ok(outputs),
            Some(NamedTensor { name, tensor }) => Err(Error::internal(format!(
                "output '{name}' has shape {} for a batch of {rows}; if its first dimension is not \
                 the batch, set max_batch_size to 0",
                tensor.shape()
            ))),
        }
    }
}

/// Returns the error that a failed batch's callers get. An engine's error may quote any row's
/// values, so if the batch has several tenants, the text goes only to the log.
fn redact_across_tenants(error: Error, jobs: &[Job]) -> Error {
    let callers: Vec<&Job> = jobs.iter().filter(|job| !job.reply.is_filler()).collect();
    if callers.iter().all(|job| job.request.tenant == callers[0].request.tenant) {
        return error;
    }
    tracing::warn!("model '{}': {error}", jobs[0].reply.signature().name());
    Error::new(error.kind(), "its batch failed; the server's log has the cause")
}

/// Returns each output that any of the jobs asks for, with no destination.
fn union_of_requested_outputs(jobs: &[Job]) -> Vec<RequestedOutput> {
    let mut names: Vec<_> =
        jobs.iter().flat_map(|job| job.reply.outputs()).map(|output| &output.name).collect();
    names.sort_unstable();
    names.dedup();
    names
        .into_iter()
        .map(|name| RequestedOutput { name: name.clone(), ..Default::default() })
        .collect()
}
