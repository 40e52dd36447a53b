//! Takes one request to its end, over as many workers as that needs.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use bytes::Bytes;
use despina_core::{
    Reply, Request, Response, SequenceId, SequenceKey, Tenant,
    backend::Job,
    config,
    resume::Stage,
    routing::RoutingNotice,
    scheduler::ProxyPermit,
    statistics::Phases,
    trace::{SpanKind, Trace},
};
use despina_generation::Relay;
use despina_proto::cluster::{Pull, Task};
use despina_tensor::{Error, ErrorCode, ErrorKind, Result};
use tokio::{task::spawn_blocking, time::timeout};

use super::{
    fleet::{Fleet, Ticket, Wish},
    proxy::Desk,
    sequences::Step,
};
use crate::{link::cause, router::Prompt, wire, wire_resume};

/// How long a request waits when no worker takes it.
const PATIENCE: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_millis(250);
/// The most workers that may die under a request that makes no progress, since it may be the cause.
const MAX_LOSSES: usize = 6;
/// A request with less than this is read in place.
const SMALL_BYTES: usize = 16 << 10;

pub async fn run(
    desk: Arc<Desk>,
    Job { request, rows, reply }: Job,
    notice: Option<RoutingNotice>,
    step: Option<Step>,
    place: ProxyPermit,
) {
    let affinity = SequenceKey::of(&request).filter(|_| !desk.fleet.is_generator);
    let mut dispatch = Dispatch {
        fleet: Arc::clone(&desk.fleet),
        desk,
        reply,
        trace: request.trace.clone(),
        notice,
        tenant: request.tenant,
        affinity: affinity.map(|sequence| sequence.id),
        step,
        started: None,
        stranded: None,
        avoid: Vec::new(),
        losses: 0,
    };
    let end = dispatch.run(request).await;
    let Dispatch { desk, reply, mut notice, started, step, .. } = dispatch;
    step.iter().filter(|step| reply.is_cancelled() && !step.has_answer).for_each(Step::note_loss);
    // If it was missed, its sequence must end before its caller can send the next.
    drop(step);
    match (&end, started) {
        (Ok(_), Some(started)) => {
            let phases = Phases { started, inputs_ready: started, computed: None };
            reply.statistics().record_execution(rows, phases);
        }
        (Err(error), _) => {
            let error = error.clone().context(format_args!("model '{}'", desk.fleet.key.name));
            notice.iter_mut().for_each(|notice| notice.ended_with(&error));
        }
        _ => {}
    }
    drop(place);
    reply.finish(end);
}

struct Dispatch {
    desk: Arc<Desk>,
    /// The desk's, unless the request's sequence began on a worker of another.
    fleet: Arc<Fleet>,
    reply: Reply,
    trace: Option<Arc<Trace>>,
    notice: Option<RoutingNotice>,
    tenant: Tenant,
    /// Requests with the same one go to the same worker.
    affinity: Option<SequenceId>,
    /// Its place in its sequence, if the model may keep state for that.
    step: Option<Step>,
    /// When a worker first accepted it.
    started: Option<Instant>,
    /// Since when no worker has.
    stranded: Option<Instant>,
    avoid: Vec<u64>,
    losses: usize,
}

enum Work {
    Generation(Box<Generation>),
    /// It can start again until its caller has had a response.
    Tensors {
        task: Box<Task>,
        has_answered: bool,
    },
}

struct Generation {
    relay: Relay,
    /// Its prompt's blocks, as the router and as a transfer name them.
    blocks: Vec<u64>,
    chain: Bytes,
}

/// How one worker's part ended, unless with the request's own error.
enum Outcome {
    Finished(Option<Response>),
    Prefilled,
    /// The worker is sound, but its queue is full or does not move, or it is stopping.
    Refused(Error),
    Lost(Error),
    /// Its sequence is not on that worker.
    Elsewhere(Error),
}

impl Dispatch {
    async fn run(&mut self, request: Request) -> Result<Option<Response>> {
        let mut work = self.prepare(request).await?;
        if let Some(step) = &self.step {
            self.unless_cancelled(step.wait()).await??;
            if let Some(home) = step.home()
                && let Some(fleet) = home.fleet.upgrade().filter(|it| it.has_worker(home.worker))
            {
                self.fleet = fleet;
            }
        }
        // A new request that every worker refuses is not kept waiting.
        let (mut waits, mut refusal, mut may_split) = (false, None, true);
        // Only the worker that has its sequence can take it, so no other is waited for.
        let is_bound = self.step.as_ref().is_some_and(Step::is_bound);
        loop {
            let (desk, mut pull) = (Arc::clone(&self.desk), None);
            let Some((mut ticket, prefill)) = self.fleet.choose(&self.wish(&work, may_split))
            else {
                if let Some(refusal) = refusal.take_if(|_| !waits || is_bound) {
                    return Err(refusal);
                } else if !waits && self.fleet.is_leaving() {
                    return Err(Error::unavailable(
                        "its workers are shutting down; try again later",
                    ));
                } else if self.step.is_some() && !waits {
                    // The steps behind this one would each wait as long again.
                    let problem = "no worker has the model now, which ends the request's sequence";
                    return Err(Error::unavailable(problem));
                } else if self.stranded.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                    let why = refusal.map(|error| format!(" ({error})")).unwrap_or_default();
                    return Err(Error::unavailable(format!(
                        "no worker took the request in {PATIENCE:?}{why}; start one"
                    )));
                }
                let _ =
                    self.unless_cancelled(timeout(RETRY, self.fleet.arrivals.notified())).await?;
                self.avoid.clear();
                continue;
            };
            let name = ticket.member.peer.name.clone();
            let (mut outcome, could_split) = (Outcome::Prefilled, may_split);
            if let (Some(mut prefill), Work::Generation(generation)) = (prefill, &work) {
                let link = &prefill.member.peer.link;
                let (address, token) = (link.address.clone(), link.token.clone());
                pull = Some(Pull { address, token, chain: generation.chain.clone() });
                outcome = self.leg(&mut work, &mut prefill, &name, true, None).await?;
                // Where the prefill workers are full, a decode worker's own turn may come sooner.
                may_split = !matches!(outcome, Outcome::Refused(_));
                if matches!(outcome, Outcome::Prefilled | Outcome::Finished(_)) {
                    desk.counters.splits.fetch_add(1, Relaxed);
                }
            }
            if matches!(outcome, Outcome::Prefilled) {
                outcome = self.leg(&mut work, &mut ticket, &name, false, pull).await?;
            }
            waits |= self.started.is_some();
            // A step that may have run, or that later ones may have passed, is not sent again.
            let has_passed = self.step.as_ref().is_some_and(Step::has_passed);
            if matches!(outcome, Outcome::Lost(_) | Outcome::Elsewhere(_)) {
                self.step.iter().for_each(Step::note_loss);
            }
            refusal = match outcome {
                Outcome::Lost(error) if is_bound || has_passed => {
                    return Err(error.context("its worker was lost, which ends its sequence"));
                }
                Outcome::Refused(error) if is_bound => {
                    return Err(error.context("its worker refused it, which ends its sequence"));
                }
                Outcome::Elsewhere(error) if has_passed => {
                    self.step.iter().for_each(Step::forget_home);
                    return Err(error);
                }
                Outcome::Finished(last) => return Ok(last),
                Outcome::Prefilled => {
                    return Err(Error::internal("the worker ended before each choice had"));
                }
                Outcome::Refused(error)
                    if !waits && self.pin() == Some(&name) && may_split == could_split =>
                {
                    return Err(error);
                }
                Outcome::Refused(error) => Some(error),
                Outcome::Elsewhere(error) => refusal.or(Some(error)),
                Outcome::Lost(error)
                    if matches!(work, Work::Tensors { has_answered: true, .. }) =>
                {
                    return Err(error.context("its worker was lost in mid-stream"));
                }
                Outcome::Lost(error) if self.losses >= MAX_LOSSES => {
                    return Err(error.context(format_args!(
                        "{MAX_LOSSES} workers were lost while they had the request"
                    )));
                }
                Outcome::Lost(error) => {
                    waits = true;
                    Some(error)
                }
            };
        }
    }

    async fn prepare(&self, request: Request) -> Result<Work> {
        let (language, outputs) = (self.desk.language.clone(), self.reply.outputs().to_vec());
        let byte_size: usize = request.inputs.iter().map(|input| input.tensor.buffer().len()).sum();
        let is_quick = language.is_none() && byte_size < SMALL_BYTES;
        let read = move || {
            let Some(language) = language else {
                let named = outputs.iter().filter(|_| request.names_outputs);
                let outputs = named.map(|output| output.name.to_string()).collect();
                let task = Box::new(Task { outputs, ..task(request)? });
                return Ok(Work::Tensors { task, has_answered: false });
            };
            let relay = Relay::read(request, &outputs, language)?;
            let salt = relay.request().prefix_salt();
            let chain = despina_engine::Prompt { tokens: &relay.request().prompt, salt: &salt }
                .prefix_keys();
            let blocks = chain.iter().map(|prefix| prefix.short()).collect();
            let chain = bytemuck::cast_slice(&chain).to_vec().into();
            Ok(Work::Generation(Box::new(Generation { relay, blocks, chain })))
        };
        if is_quick {
            return read();
        }
        let _thread = self.unless_cancelled(self.desk.threads.acquire()).await?;
        spawn_blocking(read).await.map_err(|error| Error::internal(error.to_string()))?
    }

    fn pin(&self) -> Option<&str> {
        self.notice.as_ref().and_then(RoutingNotice::pinned_worker)
    }

    fn wish<'a>(&'a self, work: &'a Work, may_split: bool) -> Wish<'a> {
        let (pin, sequence) = (self.pin(), self.affinity.as_ref());
        let wish = Wish {
            pin,
            sequence,
            avoid: &self.avoid,
            is_bound: self.step.as_ref().is_some_and(Step::is_bound),
            home: self.step.as_ref().and_then(Step::home).map(|home| home.worker),
            ..Wish::default()
        };
        let Work::Generation(generation) = work else { return wish };
        let Generation { relay, blocks, .. } = &**generation;
        let chain = if relay.scores_prompt() { &[] } else { &blocks[..] };
        let threshold =
            (may_split && !relay.has_begun()).then_some(self.desk.gateway.prefill_threshold);
        Wish {
            prompt: Prompt { tokens: relay.request().prompt.len(), chain },
            length: relay.max_length(),
            threshold,
            ..wish
        }
    }

    /// `name` is the worker that the caller is told of.
    async fn leg(
        &mut self,
        work: &mut Work,
        ticket: &mut Ticket,
        name: &str,
        is_prefill: bool,
        pull: Option<Pull>,
    ) -> Result<Outcome> {
        let title = if is_prefill {
            "prefill"
        } else if pull.is_some() {
            "decode"
        } else {
            "forward"
        };
        let mut span = self.trace.as_ref().and_then(|trace| trace.span(title, SpanKind::Client));
        let trace = span.as_ref().map(|span| Arc::clone(&span.trace)).or(self.trace.clone());
        let outcome = self.call(work, ticket, name, is_prefill, pull, trace).await;
        if let Some(span) = &mut span {
            span.set_text("despina.worker", &ticket.member.peer.name);
            if let Err(error) | Ok(Outcome::Refused(error) | Outcome::Lost(error)) = &outcome {
                span.fail(error.message());
            }
        }
        outcome
    }

    /// Returning drops the call, which is how the worker hears that it may stop.
    async fn call(
        &mut self,
        work: &mut Work,
        ticket: &mut Ticket,
        name: &str,
        is_prefill: bool,
        pull: Option<Pull>,
        trace: Option<Arc<Trace>>,
    ) -> Result<Outcome> {
        let task = match work {
            Work::Generation(generation) => {
                let stage = if is_prefill { Stage::Prefill } else { Stage::Decode };
                let resumption = wire_resume::pack_resumption(generation.relay.resumption(stage));
                Task {
                    id: generation.relay.request().id.to_string(),
                    resumption: Some(resumption),
                    ..Task::default()
                }
            }
            Work::Tensors { task, .. } => Task::clone(task),
        };
        let (key, gateway) = (Some(self.fleet.key.clone()), self.desk.gateway.id);
        let task = Task {
            key,
            gateway,
            load: Some(ticket.load()),
            pull,
            tenant: self.tenant.to_bytes().into(),
            ..task
        };
        let peer = Arc::clone(&ticket.member.peer);
        let lost =
            |error: Error| Outcome::Lost(error.context(format_args!("worker '{}'", peer.name)));
        self.avoid.push(peer.id);
        let mut request = peer.link.request(task);
        for (key, value) in trace.iter().flat_map(|trace| trace.headers()) {
            value
                .parse()
                .into_iter()
                .for_each(|value| _ = request.metadata_mut().insert(key, value));
        }
        let mut events = match self.unless_cancelled(peer.link.client().call(request)).await? {
            Ok(events) => events.into_inner(),
            Err(status) => return Ok(lost(cause(status))),
        };
        let mut is_accepted = false;
        loop {
            let event = match self.unless_cancelled(events.message()).await? {
                Ok(Some(event)) => event,
                broken => {
                    self.losses += 1;
                    self.desk.counters.migrations.fetch_add(1, Relaxed);
                    return Ok(lost(broken.err().map_or(Error::unavailable("it hung up"), cause)));
                }
            };
            if event.is_held_up {
                if self.may_leave(&peer.name) {
                    return Ok(Outcome::Refused(Error::unavailable("its worker has stalled")));
                }
                continue;
            }
            let is_end = event.is_end;
            let response = match wire::unpack_event(event) {
                Err(error) if error.kind() == ErrorKind::Unavailable && !is_accepted => {
                    return Ok(Outcome::Refused(error));
                }
                Err(error) if self.is_elsewhere(work, &error) => {
                    return Ok(Outcome::Elsewhere(error));
                }
                response => response,
            };
            if !std::mem::replace(&mut is_accepted, true) && (response.is_ok() || !is_end) {
                self.accepted_by(name);
            }
            // An error is the worker's own, which has ended the sequence if it had to.
            self.place_step(peer.id, is_end || !matches!(response, Ok(None)));
            let Some(response) = response? else {
                if is_end { return Ok(work.end()) } else { continue }
            };
            ticket.begin();
            self.losses = 0;
            let (response, is_last) = work.advance(response, is_end)?;
            if is_last {
                return Ok(Outcome::Finished(response));
            } else if let Some(response) = response {
                self.reply.room().await;
                self.reply.send(response)?;
            }
            if is_end {
                self.avoid.pop();
                return Ok(work.end());
            }
        }
    }

    /// Whether the request may be taken out of this worker's queue, and has a better place to go.
    fn may_leave(&self, worker: &str) -> bool {
        self.step.is_none()
            && self.pin() != Some(worker)
            && self.fleet.has_responsive_worker(&self.avoid)
    }

    fn is_elsewhere(&self, work: &Work, error: &Error) -> bool {
        self.step.as_ref().is_some_and(Step::is_bound)
            && matches!(work, Work::Tensors { has_answered: false, .. })
            && error.code() == Some(ErrorCode::SequenceNotOpen)
    }

    /// Lets the next step go, once it is sure that this one has its place on `worker`.
    fn place_step(&mut self, worker: u64, has_answered: bool) {
        let Some(step) = &mut self.step else { return };
        step.has_answer |= has_answered;
        if step.has_passed() {
            return;
        }
        let fleet = &self.fleet;
        // A sequence batcher accepts only its own sequences, while an ensemble finds out later.
        let is_batcher = config::sequence_batching(&fleet.interface.config).is_some();
        let is_home = step.home().is_some_and(|home| home.worker == worker);
        if has_answered || is_batcher || !step.is_bound() || is_home {
            step.evict_from(fleet, worker);
            step.settle_on(fleet, worker);
        }
    }

    fn accepted_by(&mut self, name: &str) {
        self.notice.iter_mut().for_each(|notice| notice.accepted_by(name));
        self.stranded = None;
        self.reply.start(*self.started.get_or_insert_with(Instant::now));
    }

    async fn unless_cancelled<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.reply.cancelled() => Err(Error::new(ErrorKind::Cancelled, "the caller has gone")),
            outcome = work => Ok(outcome),
        }
    }
}

impl Work {
    /// Gives what the caller is due for a worker's response, and whether that is all.
    fn advance(&mut self, response: Response, is_end: bool) -> Result<(Option<Response>, bool)> {
        match self {
            Self::Generation(generation) => {
                let malformed = || Error::internal("a worker's progress is malformed");
                generation.relay.advance(*response.progress.ok_or_else(malformed)?)?;
                Ok((generation.relay.response()?, generation.relay.is_finished()))
            }
            Self::Tensors { has_answered, .. } => {
                *has_answered = true;
                Ok((Some(response), is_end))
            }
        }
    }

    /// A worker has ended with no error, and with nothing more to send.
    fn end(&self) -> Outcome {
        match self {
            Self::Generation(_) => Outcome::Prefilled,
            Self::Tensors { .. } => Outcome::Finished(None),
        }
    }
}

fn task(
    Request {
        id,
        inputs,
        parameters,
        priority,
        timeout,
        names_version,
        is_from_connector,
        ..
    }: Request,
) -> Result<Task> {
    Ok(Task {
        id: id.into(),
        content: Some(wire::pack(&inputs, parameters)?),
        priority,
        timeout_micros: timeout.map(|timeout| timeout.as_micros() as u64),
        names_version,
        is_from_connector,
        ..Task::default()
    })
}
