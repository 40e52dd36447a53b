//! Serves batches with a model that maps whole tensors to whole tensors.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::Instant,
};

use despina_tensor::{Error, Result, Tensor};

use super::{Cost, Instance};
use crate::{Named, RequestedOutput, Response, backend::Job, statistics::Phases};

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
}

impl<F: Function> Instance for Joined<F> {
    fn execute(&mut self, jobs: &mut Vec<Job>) -> Cost {
        if self.function.is_on_gpu() {
            for job in jobs.extract_if(.., |job| job.device_bytes() >= UNJOINED_DEVICE_BYTES) {
                self.run_alone(job);
            }
        }
        if jobs.len() > 1 && self.run_together(jobs) {
            return Cost::Unknown;
        }
        // One request's values can fail a whole call, so after a failure each gets its own.
        jobs.drain(..).map(|job| self.run_alone(job)).last().unwrap_or(Cost::Unknown)
    }
}

impl<F: Function> Joined<F> {
    /// `batched` says whether the first dimension of each tensor counts rows.
    pub fn new(function: F, batched: bool) -> Self {
        Self { function, batched }
    }

    fn run_alone(&mut self, Job { mut request, rows, mut reply }: Job) -> Cost {
        if reply.is_cancelled() {
            reply.abandon();
            return Cost::Unknown;
        }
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

    /// Gives false, and leaves the jobs, if the call fails.
    fn run_together(&mut self, jobs: &mut Vec<Job>) -> bool {
        let started = Instant::now();
        let Ok(mut inputs) = join_inputs(jobs) else { return false };
        let wanted = wanted_by_any(jobs);
        let inputs_ready = Instant::now();
        let Ok(outputs) = call_contained(&mut self.function, &mut inputs, &wanted) else {
            return false;
        };
        let phases = Phases { started, inputs_ready, computed: Some(Instant::now()) };

        let rows = jobs.iter().map(|job| job.rows).sum();
        let mut outputs = self.check_rows(outputs, rows);
        if outputs.is_ok() {
            jobs[0].reply.statistics().record_execution(rows, phases);
        }
        for Job { rows, mut reply, .. } in jobs.drain(..) {
            let share = outputs
                .as_mut()
                .map_err(|error| error.clone())
                .and_then(|outputs| take_rows(outputs, rows));
            reply.set_phases(phases);
            reply.finish(share.map(|outputs| Some(Response { outputs, ..Default::default() })));
        }
        true
    }

    fn check_rows(&self, outputs: Vec<Named>, rows: usize) -> Result<Vec<Named>> {
        match outputs
            .iter()
            .find(|output| self.batched && output.tensor.shape().first() != Some(&rows))
        {
            None => Ok(outputs),
            Some(Named { name, tensor }) => Err(Error::internal(format!(
                "output '{name}' has shape {} for a batch of {rows}; if its first dimension is not \
                 the batch, set max_batch_size to 0",
                tensor.shape()
            ))),
        }
    }
}

fn join_inputs(jobs: &[Job]) -> Result<Vec<Named>> {
    let join = |(at, input): (usize, &Named)| {
        let tensor = Tensor::join(jobs.iter().map(|job| &job.request.inputs[at].tensor))?;
        Ok(Named { name: input.name.clone(), tensor })
    };
    jobs[0].request.inputs.iter().enumerate().map(join).collect()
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

fn take_rows(outputs: &mut [Named], rows: usize) -> Result<Vec<Named>> {
    let take = |output: &mut Named| {
        Ok(Named { name: output.name.clone(), tensor: output.tensor.split_rows(rows)? })
    };
    outputs.iter_mut().map(take).collect()
}
