//! Runs batches on an instance's process.

use std::{
    sync::Arc,
    task::Waker,
    time::{Duration, Instant},
};

use despina_core::{
    Named, Request, RequestedOutput,
    backend::{Context, Job},
    config,
    scheduler::{Cost, Function, Instance, Joined},
    statistics::Phases,
    tasks,
};
use despina_tensor::{Error, Result};
use serde::Deserialize;

use crate::{
    keeper::Keeper,
    process::Lost,
    wire::{PackedResponse, Parcel},
};

/// How often a batch that its process never saw goes to the next.
const MAX_RESENDS: usize = 3;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Response(PackedResponse),
    /// The model answers it with its sender.
    Open,
    Again,
}

pub struct PythonInstance {
    runner: Runner,
    /// For a model that takes a batch as whole tensors.
    joined: Option<Joined<Runner>>,
    max_open: usize,
}

#[derive(Clone)]
struct Runner {
    keeper: Arc<Keeper>,
    limit: Option<Duration>,
    /// Its requests belong to sequences, whose state a new process would lack.
    is_pinned: bool,
}

impl PythonInstance {
    pub fn new(
        context: &Context<'_>,
        keeper: Arc<Keeper>,
        limit: Option<Duration>,
        is_joined: bool,
    ) -> Self {
        let runner = Runner {
            keeper,
            limit,
            is_pinned: config::sequence_batching(context.config).is_some(),
        };
        let joined = is_joined.then(|| Joined::new(runner.clone(), context.config));
        Self { runner, joined, max_open: context.limits.requests }
    }
}

impl Instance for PythonInstance {
    fn execute(&mut self, jobs: &mut Vec<Job>) -> Cost {
        if let Some(joined) = &mut self.joined {
            joined.execute(jobs);
        } else if let Err(error) = self.runner.persist(|| self.runner.run(jobs)) {
            jobs.drain(..).for_each(|job| job.reply.finish(Err(error.clone())));
        }
        Cost::Unknown
    }

    fn poll_ready(&mut self, waker: &Waker) -> bool {
        self.runner.keeper.poll_ready(waker, self.max_open, self.runner.is_pinned)
    }

    fn incarnation(&self) -> u64 {
        self.runner.keeper.incarnation()
    }
}

impl Drop for PythonInstance {
    fn drop(&mut self) {
        self.runner.keeper.close();
    }
}

impl Runner {
    fn persist<T>(&self, mut attempt: impl FnMut() -> Result<T, Lost>) -> Result<T> {
        let mut resends = if self.is_pinned { 0 } else { MAX_RESENDS };
        loop {
            match attempt() {
                Err(Lost { was_asked: false, .. }) if resends > 0 => resends -= 1,
                outcome => return outcome.map_err(|lost| lost.error),
            }
        }
    }

    /// Leaves in the list the jobs that are to come again, and after an error those that are unanswered.
    fn run(&self, jobs: &mut Vec<Job>) -> Result<(), Lost> {
        let (process, started) =
            (self.keeper.process(self.is_pinned).map_err(fatal)?, Instant::now());
        let Some(statistics) = jobs.first().map(|job| Arc::clone(job.reply.statistics())) else {
            return Ok(());
        };
        // A batch is one tenant's, and rows that only fill a place have the default, which is the least.
        let tenant = jobs.iter().map(|job| job.request.tenant).max().unwrap_or_default();
        process.services.callers.lock().add(tenant);
        let (mut parcel, mut packed, mut sent) =
            (Parcel::new(&process.arena), Vec::new(), Vec::new());
        for Job { request, rows, reply } in jobs.drain(..) {
            match parcel.request(&request, reply.outputs()) {
                Ok(entry) => {
                    packed.push(entry);
                    sent.push((process.open.insert(reply, self.is_pinned), request, rows));
                }
                Err(error) => reply.finish(Err(error)),
            }
        }
        if sent.is_empty() {
            return Ok(());
        }
        let (question, inputs_ready) = (parcel.frame("execute", &packed), Instant::now());
        let answer = process.ask::<Vec<Verdict>>(&question, self.limit);
        let phases = Phases { started, inputs_ready, computed: Some(Instant::now()) };
        let mut take_back = |(key, request, rows)| {
            jobs.extend(process.close(key).map(|reply| Job { request, rows, reply }))
        };
        let answer = answer.and_then(|(verdicts, frame)| {
            process.mark_served();
            Ok((verdicts.map_err(fatal)?, frame))
        });
        let (verdicts, frame) = match answer {
            Ok(answer) => answer,
            Err(lost) => {
                sent.into_iter().for_each(take_back);
                return Err(lost);
            }
        };
        statistics.record_execution(sent.iter().map(|it| it.2).sum(), phases);
        tasks::then_run_woken(|| {
            for (job @ (key, ..), verdict) in sent.into_iter().zip(verdicts) {
                match verdict {
                    Verdict::Open => process.leave_open(key),
                    Verdict::Again => take_back(job),
                    Verdict::Response(response) => {
                        let response = frame.response(response);
                        // Its caller may unregister an input's memory as soon as it has the response.
                        drop(job);
                        if let Some(mut reply) = process.close(key) {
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

impl Function for Runner {
    fn call(&mut self, inputs: &mut [Named], outputs: &[RequestedOutput]) -> Result<Vec<Named>> {
        let request = Request { inputs: inputs.to_vec(), ..Request::default() };
        self.persist(|| {
            let process = self.keeper.process(self.is_pinned).map_err(fatal)?;
            let mut parcel = Parcel::new(&process.arena);
            let packed = [parcel.request(&request, outputs).map_err(fatal)?];
            let (verdicts, frame) =
                process.ask::<[Verdict; 1]>(&parcel.frame("execute", &packed), self.limit)?;
            process.mark_served();
            match verdicts.map_err(fatal)? {
                [Verdict::Response(response)] => {
                    Ok(frame.response(response).map_err(fatal)?.outputs)
                }
                _ => Err(fatal(Error::internal("the backend gave no response"))),
            }
        })
    }

    fn cost_follows_shapes(&self) -> bool {
        false
    }
}

/// An error that another process would give too.
fn fatal(error: Error) -> Lost {
    Lost { error, was_asked: true }
}
