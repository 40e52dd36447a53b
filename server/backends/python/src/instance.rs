//! Executes the scheduler's batches on one instance's worker process.

use std::{
    sync::Arc,
    task::Waker,
    time::{Duration, Instant},
};

use despina_core::{
    NamedTensor, Request, RequestedOutput,
    backend::{Job, StartContext},
    config,
    scheduler::{BatchedFunction, ExecutionCost, Instance, TensorFunction},
    statistics::Phases,
    tasks,
};
use despina_tensor::{Error, Result};
use serde::Deserialize;

use crate::{
    process::{CommandFailure, RequestKey, WorkerProcess},
    supervisor::InstanceSupervisor,
    wire::{FrameBuilder, WireResponse},
};

/// How many times a batch is sent to the next process if its own died without seeing it.
const MAX_RESENDS: usize = 3;

/// One instance of a Python model. Dropping it finalises the model and ends its process.
pub struct PythonInstance {
    executor: BatchExecutor,
    /// A PyTorch model takes a batch as concatenated tensors, and this joins and splits them. Any
    /// other model gets a list of requests.
    batched: Option<BatchedFunction<BatchExecutor>>,
    /// The instance takes no further batch while this many of its requests are open.
    max_open_requests: usize,
}

/// Sends a batch to the instance's current process, and reads the result.
#[derive(Clone)]
struct BatchExecutor {
    supervisor: Arc<InstanceSupervisor>,
    execution_timeout: Option<Duration>,
    /// Whether requests belong to sequences, whose state a new process would lack.
    is_stateful: bool,
}

/// What the model's `execute` did with one request of a batch.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum ExecuteOutcome {
    Response(WireResponse),
    /// The request stays open, and the model will answer through its response sender.
    Open,
    /// The model has released the request with `TRITONSERVER_REQUEST_RELEASE_RESCHEDULE`.
    Again,
}

/// What remains of a job while its reply is among the process's open requests.
struct SentJob {
    key: RequestKey,
    request: Request,
    rows: usize,
}

impl PythonInstance {
    pub fn new(
        context: &StartContext<'_>,
        supervisor: Arc<InstanceSupervisor>,
        execution_timeout: Option<Duration>,
        joins_batches: bool,
    ) -> Self {
        let is_stateful = config::sequence_batching(context.config).is_some();
        let executor = BatchExecutor { supervisor, execution_timeout, is_stateful };
        let batched = joins_batches.then(|| BatchedFunction::new(executor.clone(), context.config));
        Self { executor, batched, max_open_requests: context.limits.requests }
    }
}

impl Instance for PythonInstance {
    fn execute(&mut self, jobs: &mut Vec<Job>) -> ExecutionCost {
        if let Some(batched) = &mut self.batched {
            batched.execute(jobs);
        } else if let Err(error) = self.executor.with_resends(|| self.executor.execute(jobs)) {
            for job in jobs.drain(..) {
                job.reply.finish(Err(error.clone()));
            }
        }
        ExecutionCost::Unknown
    }

    fn poll_ready(&mut self, waker: &Waker) -> bool {
        let BatchExecutor { supervisor, is_stateful, .. } = &self.executor;
        supervisor.poll_ready(waker, self.max_open_requests, *is_stateful)
    }

    fn incarnation(&self) -> u64 {
        self.executor.supervisor.report_incarnation()
    }
}

impl Drop for PythonInstance {
    fn drop(&mut self) {
        self.executor.supervisor.shut_down();
    }
}

impl BatchExecutor {
    /// Runs `attempt` again if it failed because its process died before it saw the batch.
    fn with_resends<T>(&self, mut attempt: impl FnMut() -> Result<T, CommandFailure>) -> Result<T> {
        let mut resends_left = if self.is_stateful { 0 } else { MAX_RESENDS };
        loop {
            match attempt() {
                Err(failure) if failure.can_resend && resends_left > 0 => resends_left -= 1,
                outcome => return outcome.map_err(|failure| failure.error),
            }
        }
    }

    /// Executes one batch. Afterwards `jobs` holds the jobs that the model has rescheduled or,
    /// after an error, the jobs that are unanswered.
    fn execute(&self, jobs: &mut Vec<Job>) -> Result<(), CommandFailure> {
        let process = self.supervisor.wait_for_process(self.is_stateful).map_err(no_resend)?;
        let started = Instant::now();
        let Some(statistics) = jobs.first().map(|job| Arc::clone(job.reply.statistics())) else {
            return Ok(());
        };
        // A batch belongs to one tenant. Padding rows have the default tenant, which sorts first.
        let tenant = jobs.iter().map(|job| job.request.tenant).max().unwrap_or_default();
        process.services.seen_tenants.lock().add(tenant);

        let mut builder = FrameBuilder::new(&process.arena);
        let mut wire_requests = Vec::new();
        let mut sent_jobs = Vec::new();
        for Job { request, rows, reply } in jobs.drain(..) {
            match builder.add_request(&request, reply.outputs()) {
                Ok(wire_request) => {
                    wire_requests.push(wire_request);
                    let key = process.open_requests.insert(reply, self.is_stateful);
                    sent_jobs.push(SentJob { key, request, rows });
                }
                Err(error) => reply.finish(Err(error)),
            }
        }
        if sent_jobs.is_empty() {
            return Ok(());
        }

        let command = builder.finish("execute", &wire_requests);
        let inputs_ready = Instant::now();
        let result = process.exchange::<Vec<ExecuteOutcome>>(&command, self.execution_timeout);
        let phases = Phases { started, inputs_ready, computed: Some(Instant::now()) };
        let result = result.and_then(|(outcomes, frame)| {
            process.mark_served();
            Ok((outcomes.map_err(no_resend)?, frame))
        });
        let (outcomes, frame) = match result {
            Ok(result) => result,
            Err(failure) => {
                jobs.extend(sent_jobs.into_iter().filter_map(|job| job.take_back(&process)));
                return Err(failure);
            }
        };

        statistics.record_execution(sent_jobs.iter().map(|job| job.rows).sum(), phases);
        tasks::then_run_woken(|| {
            for (job, outcome) in sent_jobs.into_iter().zip(outcomes) {
                match outcome {
                    ExecuteOutcome::Open => process.leave_request_open(job.key),
                    ExecuteOutcome::Again => jobs.extend(job.take_back(&process)),
                    ExecuteOutcome::Response(response) => {
                        let response = frame.decode_response(response);
                        // The request goes first, since its caller may unregister an input's shared
                        // memory as soon as it has the response.
                        drop(job.request);
                        if let Some(mut reply) = process.close_request(job.key) {
                            reply.set_phases(phases);
                            match response {
                                Ok(response) => reply.finish(Ok(Some(response))),
                                Err(error) => reply.decline(error),
                            }
                        }
                    }
                }
            }
        });
        Ok(())
    }
}

/// Executes a batch that has been joined into one request.
impl TensorFunction for BatchExecutor {
    fn call(
        &mut self,
        inputs: &mut [NamedTensor],
        outputs: &[RequestedOutput],
    ) -> Result<Vec<NamedTensor>> {
        let request = Request { inputs: inputs.to_vec(), ..Request::default() };
        self.with_resends(|| {
            let process = self.supervisor.wait_for_process(self.is_stateful).map_err(no_resend)?;
            let mut builder = FrameBuilder::new(&process.arena);
            let wire_requests = [builder.add_request(&request, outputs).map_err(no_resend)?];
            let (outcomes, frame) = process.exchange::<[ExecuteOutcome; 1]>(
                &builder.finish("execute", &wire_requests),
                self.execution_timeout,
            )?;
            process.mark_served();
            match outcomes.map_err(no_resend)? {
                [ExecuteOutcome::Response(response)] => {
                    Ok(frame.decode_response(response).map_err(no_resend)?.outputs)
                }
                _ => Err(no_resend(Error::internal("the backend gave no response"))),
            }
        })
    }

    fn cost_follows_shapes(&self) -> bool {
        false
    }
}

impl SentJob {
    /// Returns the whole job again, or `None` if the model has already ended the request.
    fn take_back(self, process: &WorkerProcess) -> Option<Job> {
        let reply = process.close_request(self.key)?;
        Some(Job { request: self.request, rows: self.rows, reply })
    }
}

/// Wraps an error that sending the batch to another process would not cure.
fn no_resend(error: Error) -> CommandFailure {
    CommandFailure { error, can_resend: false }
}
