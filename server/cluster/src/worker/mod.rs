//! A worker's side of `despina.cluster.Worker`.

mod catalogue;
mod identity;
mod loads;
mod progress;
mod sequences;
mod transfer;
mod watch;

use std::{
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use despina_core::{
    CallContext, Event, Models, Request, RequestedOutput, Responses, Sequence,
    kv_events::KvEventLog,
    resume::{ResumeRequest, Resumption},
    trace::SpanKind,
};
use despina_plane::{Owner, Receiver};
use despina_proto::cluster::{
    self as message, Aborted, Description, Missed, ModelKey, Offered, Report, Task, Wanted,
    Watcher, worker_server,
};
use despina_tensor::{Error, Result};
use futures_util::{StreamExt, stream, stream::BoxStream};
use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tonic::Status;

pub(crate) use self::catalogue::LINGER;
use self::{
    catalogue::Catalogue,
    loads::{Loads, Share},
    progress::{Progress, Unanswered},
    sequences::Sequences,
    transfer::Transfers,
};
use crate::{Changes, wire, wire_resume};

const MAX_INLINE_OPTION_BYTES: usize = 16 << 10;
const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// How often a request with no news looks whether its model has stalled.
const STALL_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub struct Worker {
    models: Arc<Models>,
    catalogue: Catalogue,
    /// Held while the catalogue is refreshed.
    refreshing: tokio::sync::Mutex<()>,
    loads: Arc<Loads>,
    sequences: Sequences,
    transfers: Transfers,
    changes: Changes,
    stall_timeout: Duration,
}

impl Worker {
    pub fn new(
        address: String,
        models: Arc<Models>,
        owner: Arc<Owner>,
        receiver: Arc<Receiver>,
        changes: Changes,
        stall_timeout: Duration,
    ) -> Arc<Self> {
        Arc::new(Self {
            catalogue: Catalogue::default(),
            loads: Loads::new(changes.clone()),
            refreshing: Default::default(),
            sequences: Sequences::new(Arc::clone(&models)),
            models,
            transfers: Transfers::new(address, owner, receiver),
            changes,
            stall_timeout,
        })
    }

    /// Follows what is loaded, from now on.
    pub async fn start(self: &Arc<Self>) {
        self.refresh().await;
        let worker = Arc::clone(self);
        tokio::spawn(async move {
            loop {
                sleep(CHECK_INTERVAL).await;
                worker.refresh().await;
            }
        });
    }

    /// Returns once no gateway can reach a model that had been replaced or unloaded by now.
    pub async fn settle(&self) {
        self.refresh().await;
        sleep(self.catalogue.lingers_for()).await;
    }

    async fn refresh(&self) {
        let _refreshing = self.refreshing.lock().await;
        if self.catalogue.refresh(&self.models, self.stall_timeout).await {
            self.changes.notify();
        }
    }

    /// Once its models have been closed, tells the gateways, and still takes what they had sent by
    /// then. The later steps of sequences are taken after that too, for as long as any is open.
    pub async fn leave(&self) {
        self.changes.notify();
        sleep(LINGER + 2 * CHECK_INTERVAL).await;
    }

    async fn accept(&self, task: Task, context: &CallContext) -> Result<Running> {
        let Task {
            key,
            gateway,
            load,
            id,
            content,
            outputs,
            priority,
            timeout_micros,
            resumption,
            pull,
            tenant,
            names_version,
            is_from_connector,
        } = task;
        let key = key.unwrap_or_default();
        let (entry, share) = (self.catalogue.find(&key)?, self.loads.add(&key, gateway, load));
        let trace = context.trace_for(&key.name);
        if let Some(pull) = pull {
            let _span = trace.as_ref().and_then(|it| it.span("pull KV", SpanKind::Client));
            self.transfers.pull(&entry, pull).await;
        }
        let tenant = wire::unpack_tenant(&tenant)?;
        let running = |unanswered, responses| Running {
            unanswered,
            progress: Arc::clone(&entry.progress),
            responses,
            share,
            ledger: entry.ledger.clone(),
        };
        if let Some(resumption) = resumption {
            let byte_size = resumption_bytes(&resumption);
            let resumption = read_resumption(resumption).await?;
            let request = ResumeRequest { id: id.into(), tenant, trace, resumption, byte_size };
            return Ok(running(None, entry.model.resume(request)));
        }
        let (inputs, parameters) = wire::unpack(content.unwrap_or_default())?;
        let request = Request {
            id: id.into(),
            tenant,
            inputs,
            outputs: outputs.iter().map(|name| RequestedOutput::named(name.into())).collect(),
            parameters,
            priority,
            timeout: timeout_micros.map(Duration::from_micros),
            names_version,
            is_from_connector,
            trace,
            ..Request::default()
        };
        let starts_sequence = || Sequence::read(&request.parameters).is_ok_and(|step| step.starts);
        if entry.description.may_have_state && self.models.is_closed() && starts_sequence() {
            return Err(Error::unavailable("the worker is shutting down; try again"));
        }
        self.sequences.note(gateway, &entry.model, &request);
        // A language model's engine tells for itself when it is stuck.
        let unanswered = entry.ledger.is_none().then(|| entry.progress.begin());
        Ok(running(unanswered, entry.model.submit(request)))
    }
}

/// Returns about how much memory a resumed generation holds while it waits.
fn resumption_bytes(resumption: &message::Resumption) -> usize {
    let generated = resumption.choices.iter().map(|choice| choice.tokens.len());
    let banned = resumption.banned.iter().map(|banned| banned.tokens.len());
    let tokens = resumption.prompt.len() + generated.chain(banned).sum::<usize>();
    tokens * size_of::<u32>() + resumption.sampling.len()
}

/// Parses large sampling options, such as a long schema, away from the connection's thread.
async fn read_resumption(resumption: message::Resumption) -> Result<Resumption> {
    if resumption.sampling.len() < MAX_INLINE_OPTION_BYTES {
        return wire_resume::unpack_resumption(resumption);
    }
    let parsing = spawn_blocking(move || wire_resume::unpack_resumption(resumption));
    parsing.await.map_err(|error| Error::internal(error.to_string()))?
}

/// It does not hold the model, which can so be unloaded.
struct Running {
    /// Dropped before the share, which is what tells the gateways.
    unanswered: Option<Unanswered>,
    progress: Arc<Progress>,
    responses: Responses,
    share: Share,
    ledger: Option<Arc<KvEventLog>>,
}

impl Running {
    /// Gives itself too, unless that is the end.
    fn tell(mut self, event: Event) -> (message::Event, Option<Self>) {
        self.share.begin();
        if let Some(unanswered) = self.unanswered.take() {
            unanswered.settle();
        }
        if matches!(event, Event::Response(_)) {
            self.progress.note_streamed();
        }
        let event = wire::pack_event(event);
        let rest = (!event.is_end).then_some(self);
        (event, rest)
    }

    async fn next(mut self) -> Result<(message::Event, Option<Self>), Status> {
        loop {
            match timeout(STALL_CHECK_INTERVAL, self.responses.next()).await {
                Ok(event) => return Ok(self.tell(event)),
                Err(_) if self.ledger.as_ref().is_some_and(|ledger| ledger.is_stalled()) => {
                    return Err(Status::unavailable("its engine has stalled"));
                }
                Err(_) if self.unanswered.as_ref().is_some_and(Unanswered::is_held_up) => {
                    let notice = message::Event { is_held_up: true, ..Default::default() };
                    return Ok((notice, Some(self)));
                }
                Err(_) => {}
            }
        }
    }
}

type Streamed<T> = Result<tonic::Response<BoxStream<'static, Result<T, Status>>>, Status>;

fn status(error: Error) -> Status {
    Status::new(despina_plane::code_of(error.kind()), error.message())
}

pub struct Service(pub Arc<Worker>);

#[tonic::async_trait]
impl worker_server::Worker for Service {
    type WatchStream = BoxStream<'static, Result<Report, Status>>;
    type CallStream = BoxStream<'static, Result<message::Event, Status>>;
    type ExportStream = BoxStream<'static, Result<Offered, Status>>;

    async fn watch(&self, request: tonic::Request<Watcher>) -> Streamed<Report> {
        let gateway = request.get_ref().gateway;
        self.0.sequences.abort_all_of(gateway);
        Ok(watch::reports(Arc::clone(&self.0), gateway).map(Ok).boxed().into())
    }

    async fn describe(
        &self,
        request: tonic::Request<ModelKey>,
    ) -> Result<tonic::Response<Description>, Status> {
        Ok(self.0.catalogue.find(request.get_ref()).map_err(status)?.description.clone().into())
    }

    async fn call(&self, request: tonic::Request<Task>) -> Streamed<message::Event> {
        let (_, mut extensions, task) = request.into_parts();
        let context = extensions.remove().unwrap_or_default();
        let (first, rest) = match self.0.accept(task, &context).await {
            Err(error) => (wire::pack_error(&error), None),
            Ok(mut running) => {
                // A full queue says so at once, and the gateway can then try another worker.
                match running.responses.poll_event(&mut Context::from_waker(Waker::noop())) {
                    Poll::Ready(event) => running.tell(event),
                    Poll::Pending => (message::Event::default(), Some(running)),
                }
            }
        };
        let rest = stream::try_unfold(rest, async |rest| match rest {
            Some(running) => running.next().await.map(Some),
            None => Ok(None),
        });
        Ok(stream::iter([Ok(first)]).chain(rest).boxed().into())
    }

    async fn abort(
        &self,
        request: tonic::Request<Missed>,
    ) -> Result<tonic::Response<Aborted>, Status> {
        let missed = request.into_inner();
        let sequence = wire::unpack_missed(&missed).map_err(status)?;
        self.0.sequences.abort(&(missed.model.into(), missed.version, sequence));
        Ok(Aborted {}.into())
    }

    async fn export(&self, request: tonic::Request<Wanted>) -> Streamed<Offered> {
        let wanted = request.into_inner();
        let entry =
            self.0.catalogue.find(&wanted.key.clone().unwrap_or_default()).map_err(status)?;
        let offer = self.0.transfers.offer(&entry, wanted).await.map_err(status)?;
        let offered = Offered { reference: offer.reference() };
        let holding = stream::once(async move {
            let _offer = offer;
            sleep(transfer::PATIENCE).await;
            Err(Status::deadline_exceeded("the pages were not taken in time"))
        });
        Ok(stream::iter([Ok(offered)]).chain(holding).boxed().into())
    }
}
