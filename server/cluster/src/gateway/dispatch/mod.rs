//! Takes one request to its end, over as many workers as that needs.
//!
//! This file has the loop that chooses workers and tries them. `retry` makes the loop's decisions,
//! `call` makes one call to one worker, and `forwarded` holds the request between calls.

mod call;
mod forwarded;
mod retry;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use despina_base::Tenant;
use despina_core::{
    Reply, Request, Response, SequenceId, SequenceKey,
    backend::{Job, ModelLease},
    routing::RoutingNotice,
    scheduler::ProxyPermit,
    statistics::Phases,
    trace::Trace,
};
use despina_generation::Relay;
use despina_proto::cluster::KvSource;
use despina_tensor::{Error, ErrorKind, Result};
use despina_text::Language;
use tokio::{sync::Semaphore, task::spawn_blocking, time::timeout};

use self::{
    call::CallPurpose,
    forwarded::ForwardedRequest,
    retry::{AttemptFacts, CallOutcome, RetryDecision, RetryPolicy, SequencePosition},
};
use super::{
    Gateway,
    fleet::{Assignment, Fleet, RouteRequest},
    sequences::RoutedStep,
};
use crate::router::PromptBlocks;

/// How often a request that is waiting for a worker tries them all again.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// A request whose tensors take less than this is encoded without moving to a blocking thread.
const MAX_INLINE_BYTES: usize = 16 << 10;

/// What all the requests of one proxy model share.
pub struct DispatchContext {
    pub gateway: Arc<Gateway>,
    pub fleet: Arc<Fleet>,
    /// The model's tokenizer and text settings, if its generations can migrate between workers.
    pub language: Option<Arc<Language>>,
    pub counters: Arc<DispatchCounters>,
    /// Limits the blocking threads that prepare requests. Each model has its own limit, so that its
    /// large requests delay no other model's.
    pub prepare_permits: Semaphore,
    pub _lease: ModelLease,
}

/// The counters that a proxy model reports as metrics.
#[derive(Default)]
pub struct DispatchCounters {
    /// The number of times that a request has lost its worker.
    pub migrations: AtomicU64,
    /// The number of prompts that a prefill worker has computed.
    pub remote_prefills: AtomicU64,
}

/// Runs a request on the cluster's workers, and ends its reply.
pub async fn run(
    context: Arc<DispatchContext>,
    Job { request, rows, reply }: Job,
    notice: Option<RoutingNotice>,
    step: Option<RoutedStep>,
    permit: ProxyPermit,
) {
    let affinity = SequenceKey::of(&request).filter(|_| !context.fleet.is_generator);
    let position = match &step {
        None => SequencePosition::Outside,
        Some(step) if step.is_bound() => SequencePosition::Bound,
        Some(_) => SequencePosition::Start,
    };
    let mut dispatch = Dispatch {
        fleet: Arc::clone(&context.fleet),
        context,
        reply,
        trace: request.trace.clone(),
        notice,
        tenant: request.tenant,
        affinity: affinity.map(|sequence| sequence.id),
        step,
        first_accepted: None,
        tried_workers: Vec::new(),
        policy: RetryPolicy::new(position),
    };
    let result = dispatch.run(request).await;
    let Dispatch { context, reply, mut notice, first_accepted, step, .. } = dispatch;
    if let Some(step) = &step
        && reply.is_cancelled()
        && !step.has_answer
    {
        step.note_loss();
    }
    // If no worker took the step, its sequence must end before the caller can send the next step.
    drop(step);
    match (&result, first_accepted) {
        (Ok(_), Some(started)) => {
            let phases = Phases { started, inputs_ready: started, computed: None };
            reply.statistics().record_execution(rows, phases);
        }
        (Ok(_), None) => {}
        (Err(error), _) => {
            let error = error.clone().context(format_args!("model '{}'", context.fleet.key.name));
            if let Some(notice) = &mut notice {
                notice.ended_with(&error);
            }
        }
    }
    drop(permit);
    reply.finish(result);
}

/// The state of one in-flight request.
struct Dispatch {
    context: Arc<DispatchContext>,
    /// The context's fleet, unless the request's sequence began on a worker of another fleet.
    fleet: Arc<Fleet>,
    reply: Reply,
    trace: Option<Arc<Trace>>,
    notice: Option<RoutingNotice>,
    tenant: Tenant,
    /// Requests with the same sequence id go to the same worker.
    affinity: Option<SequenceId>,
    /// The request's step in its sequence, if the model may keep state for sequences.
    step: Option<RoutedStep>,
    /// When a worker first accepted the request.
    first_accepted: Option<Instant>,
    /// The ids of the workers that are passed over until the request has waited.
    tried_workers: Vec<u64>,
    policy: RetryPolicy,
}

impl Dispatch {
    /// Returns the request's last response, if that has not been sent.
    async fn run(&mut self, request: Request) -> Result<Option<Response>> {
        let mut request = self.prepare(request).await?;
        self.wait_for_earlier_steps().await?;
        loop {
            let chosen = self.fleet.assign(&self.route_request(&request));
            let Some((mut assignment, prefill)) = chosen else {
                self.wait_for_worker().await?;
                continue;
            };
            let (outcome, facts) = self.attempt(&mut request, &mut assignment, prefill).await?;
            if matches!(outcome, CallOutcome::Lost(_) | CallOutcome::SequenceNotFound(_))
                && let Some(step) = &self.step
            {
                step.note_loss();
            }
            match self.policy.after_attempt(outcome, facts) {
                RetryDecision::Retry => {}
                RetryDecision::Finish(last) => return Ok(last),
                RetryDecision::Fail(error) => return Err(error),
                RetryDecision::FailAndForgetWorker(error) => {
                    if let Some(step) = &self.step {
                        step.forget_location();
                    }
                    return Err(error);
                }
            }
        }
    }

    /// Tokenizes or encodes the request, on a blocking thread unless that is sure to be quick.
    async fn prepare(&self, request: Request) -> Result<ForwardedRequest> {
        let language = self.context.language.clone();
        let outputs = self.reply.outputs().to_vec();
        let byte_size: usize = request.inputs.iter().map(|input| input.tensor.buffer().len()).sum();
        let is_quick = language.is_none() && byte_size < MAX_INLINE_BYTES;
        let prepare = move || match language {
            Some(language) => {
                Relay::read(request, &outputs, language).map(ForwardedRequest::generation)
            }
            None => {
                let named = outputs.iter().filter(|_| request.names_outputs);
                let output_names = named.map(|output| output.name.to_string()).collect();
                ForwardedRequest::tensors(request, output_names)
            }
        };
        if is_quick {
            return prepare();
        }
        let _permit = self.unless_cancelled(self.context.prepare_permits.acquire()).await?;
        spawn_blocking(prepare).await.map_err(|error| Error::internal(error.to_string()))?
    }

    /// Waits for the request's turn in its sequence, and then moves to the fleet that has the
    /// sequence.
    async fn wait_for_earlier_steps(&mut self) -> Result<()> {
        let Some(step) = &self.step else { return Ok(()) };
        self.unless_cancelled(step.wait()).await??;
        if let Some(location) = step.location()
            && let Some(fleet) = location.fleet.upgrade()
            && fleet.has_worker(location.worker)
        {
            self.fleet = fleet;
        }
        Ok(())
    }

    /// Waits until a worker joins or it is time to try them all again, if the policy allows that.
    async fn wait_for_worker(&mut self) -> Result<()> {
        self.policy.check_may_wait(|| self.fleet.is_leaving())?;
        self.policy.check_wait_timeout(Instant::now())?;
        let joined = timeout(RETRY_INTERVAL, self.fleet.worker_joined.notified());
        let _ = self.unless_cancelled(joined).await?;
        self.tried_workers.clear();
        Ok(())
    }

    /// Calls the prefill worker if there is one, and then the worker that is to answer.
    async fn attempt(
        &mut self,
        request: &mut ForwardedRequest,
        assignment: &mut Assignment,
        prefill: Option<Assignment>,
    ) -> Result<(CallOutcome, AttemptFacts)> {
        let name = assignment.peer.name.clone();
        let mut purpose = CallPurpose::Forward;
        if let Some(mut prefill) = prefill
            && let ForwardedRequest::Generation(generation) = &*request
        {
            purpose = CallPurpose::Decode(KvSource {
                address: prefill.peer.link.address.clone(),
                token: prefill.peer.link.token.clone(),
                page_keys: generation.page_keys.clone(),
            });
            let outcome = self.call(request, &mut prefill, &name, CallPurpose::Prefill).await?;
            if matches!(outcome, CallOutcome::Prefilled | CallOutcome::Finished(_)) {
                self.context.counters.remote_prefills.fetch_add(1, Relaxed);
            }
            if !matches!(outcome, CallOutcome::Prefilled) {
                let facts = AttemptFacts { ended_in_prefill: true, ..self.facts(request, &name) };
                return Ok((outcome, facts));
            }
        }
        let outcome = self.call(request, assignment, &name, purpose).await?;
        Ok((outcome, self.facts(request, &name)))
    }

    fn facts(&self, request: &ForwardedRequest, worker_name: &str) -> AttemptFacts {
        AttemptFacts {
            ended_in_prefill: false,
            was_on_pinned_worker: self.pinned_worker() == Some(worker_name),
            has_passed_gate: self.step.as_ref().is_some_and(RoutedStep::has_passed_gate),
            has_streamed_tensors: matches!(
                request,
                ForwardedRequest::Tensors { has_answered: true, .. }
            ),
        }
    }

    fn pinned_worker(&self) -> Option<&str> {
        self.notice.as_ref().and_then(RoutingNotice::pinned_worker)
    }

    fn is_bound_step(&self) -> bool {
        self.step.as_ref().is_some_and(RoutedStep::is_bound)
    }

    /// Describes the request to the fleet, which chooses its worker.
    fn route_request<'a>(&'a self, request: &'a ForwardedRequest) -> RouteRequest<'a> {
        let location = self.step.as_ref().and_then(RoutedStep::location);
        let route = RouteRequest {
            pinned_worker: self.pinned_worker(),
            sequence: self.affinity.as_ref(),
            tried_workers: &self.tried_workers,
            is_bound_step: self.is_bound_step(),
            sequence_worker: location.map(|location| location.worker),
            ..RouteRequest::default()
        };
        let ForwardedRequest::Generation(generation) = request else { return route };
        let relay = &generation.relay;
        // A prompt that is scored must be computed in full, so no cached block helps it.
        let block_hashes = if relay.scores_prompt() { &[] } else { &generation.block_hashes[..] };
        let may_disaggregate = self.policy.may_disaggregate() && !relay.has_begun();
        RouteRequest {
            prompt: PromptBlocks { tokens: relay.request().prompt.len(), block_hashes },
            context_length: relay.max_length(),
            prefill_threshold: may_disaggregate.then_some(self.context.gateway.prefill_threshold),
            ..route
        }
    }

    async fn unless_cancelled<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.reply.cancelled() => {
                Err(Error::new(ErrorKind::Cancelled, "the caller has gone"))
            }
            output = work => Ok(output),
        }
    }
}
