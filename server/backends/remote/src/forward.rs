//! Sends each request on, and its responses back.

use std::{
    ops::ControlFlow::{self, Break, Continue},
    sync::Arc,
    time::{Duration, Instant},
};

use despina_client::{Client, ErrorKind};
use despina_core::{
    Named, Reply, Request, Response, Sequence, SequenceId, SequenceKey, Signature, Tenant,
    backend::{Alive, Context, Job, Scheduler},
    scheduler::ProxyBacklog,
    sequence::{SequenceGate, Statefulness, Turn},
    spelling,
    statistics::Phases,
};
use despina_tensor::{Error, Result, Shape, Tensor};
use tokio::sync::OnceCell;

use crate::{completion, convert, session::Sessions, target::Target, thread::Thread};

/// Lets another Despina keep our callers apart, though they all come with our one key.
const TENANT_HEADER: &str = "despina-tenant";
/// In the metadata of a server that honours that header.
const TENANT_EXTENSION: &str = "despina_tenants";
/// How long a stopping server waits for a sequence's next step, if its model states no idle limit.
const DEFAULT_MAX_IDLE: Duration = Duration::from_secs(10);

pub struct Forwarder {
    /// The requests that are under way. The queue itself is the other server's.
    backlog: ProxyBacklog,
    /// Calls can overtake each other, so a step waits here until the one before it has its place.
    gate: Arc<SequenceGate>,
    max_sequence_idle: Duration,
    link: Arc<Link>,
}

struct Link {
    client: Client,
    target: Target,
    is_decoupled: bool,
    sessions: Option<Arc<Sessions>>,
    /// The number of the version that this is, on this server.
    version: u64,
    /// Set once the config is known to list every tensor that OpenAI's connector could use.
    is_complete: OnceCell<()>,
    /// Whether the other server keeps our tenants apart. It is asked when that first matters.
    knows_tenants: OnceCell<bool>,
    thread: Thread,
    _alive: Alive,
}

impl Forwarder {
    pub fn new(
        context: &Context<'_>,
        thread: Thread,
        client: Client,
        target: Target,
        is_reconciled: bool,
        max_sequence_idle: Option<Duration>,
    ) -> Self {
        let is_decoupled =
            context.config.model_transaction_policy.is_some_and(|policy| policy.decoupled);
        let gate = SequenceGate::new(context.lanes, &context.config.name);
        if max_sequence_idle.is_some() {
            gate.note_state();
        }
        // A call over NATS carries one request.
        let shares_streams =
            is_decoupled && !["nats://", "tls://"].iter().any(|it| target.url.starts_with(it));
        let link = Link {
            sessions: shares_streams.then(|| Sessions::new(client.clone(), Arc::clone(&gate))),
            client,
            target,
            is_decoupled,
            version: context.version,
            is_complete: OnceCell::new_with(is_reconciled.then_some(())),
            knows_tenants: OnceCell::new(),
            thread,
            _alive: context.alive.clone(),
        };
        Self {
            backlog: ProxyBacklog::new(context.limits),
            gate,
            max_sequence_idle: max_sequence_idle.unwrap_or(DEFAULT_MAX_IDLE),
            link: Arc::new(link),
        }
    }
}

impl Scheduler for Forwarder {
    fn submit(&self, Job { request, rows, mut reply }: Job) {
        let mut turn = self.gate.join(&request).inspect(Turn::note_start);
        let place = match self.backlog.enter(&request) {
            Ok(place) => place,
            Err(full) => return reply.finish(Err(full)),
        };
        let link = Arc::clone(&self.link);
        self.link.thread.runtime.spawn(async move {
            let started = Instant::now();
            reply.start(started);
            let end = link.forward(request, &mut turn, &mut reply).await;
            // Unless it has run, this ends its sequence, before its caller can send another step.
            let has_run = end.is_ok() && !reply.is_cancelled();
            turn.filter(|_| has_run).into_iter().for_each(Turn::pass);
            if has_run {
                reply.statistics().record_execution(
                    rows,
                    Phases { started, inputs_ready: started, computed: None },
                );
            }
            drop(place);
            reply.finish(end.map_err(|error| error.context(&link.target.url)));
        });
    }

    /// Nothing waits here.
    fn stop_delaying(&self) {}

    fn has_open_sequences(&self) -> bool {
        self.gate.has_open_sequences(self.max_sequence_idle)
    }

    fn statefulness(&self) -> Statefulness {
        if self.gate.has_state() { Statefulness::Stateful } else { Statefulness::Unknown }
    }

    fn abort_sequence(&self, sequence: &SequenceKey) {
        self.gate.abort(sequence);
    }
}

impl Link {
    /// Returning drops the call, which is how the other server hears that our caller has gone.
    async fn forward(
        &self,
        mut request: Request,
        turn: &mut Option<Turn>,
        reply: &mut Reply,
    ) -> Result<Option<Response>> {
        if let Some(turn) = turn.as_ref() {
            tokio::select! {
                biased;
                () = reply.cancelled() => return Ok(None),
                ready = async { turn.wait().await?; self.separate_sequence(&mut request).await } => ready?,
            }
        }
        if request.is_from_connector {
            let checking =
                self.is_complete.get_or_try_init(|| self.check_complete(reply.signature()));
            tokio::select! {
                biased;
                () = reply.cancelled() => return Ok(None),
                checked = checking => checked.map(drop)?,
            }
        }
        let (id, request) = (request.id.clone(), self.translate(request, reply)?);
        if let Some(sessions) = &self.sessions
            && let Some(turn) = turn.take()
        {
            // The stream may have failed since the turn came.
            turn.wait().await?;
            let mut step = sessions.send(&turn, &id, request)?;
            turn.pass();
            loop {
                let response = tokio::select! {
                    biased;
                    () = reply.cancelled() => return Ok(None),
                    response = step.next() => response?,
                };
                if let Break(last) = self.pass_on(response, reply).await? {
                    return Ok(last);
                }
            }
        }
        if !self.is_decoupled {
            let Some(response) = unless_cancelled(reply, self.client.infer(request)).await else {
                return Ok(None);
            };
            return self.read(response?).await.map(Some);
        }
        let Some(responses) = unless_cancelled(reply, self.client.stream(request)).await else {
            return Ok(None);
        };
        let mut responses = responses?;
        while let Some(response) =
            unless_cancelled(reply, responses.next()).await.transpose()?.flatten()
        {
            turn.take().into_iter().for_each(Turn::pass);
            if let Break(last) = self.pass_on(response, reply).await? {
                return Ok(last);
            }
        }
        Ok(None)
    }

    /// Sends a stream's response to the caller, or gives it back if it is the last.
    async fn pass_on(
        &self,
        response: despina_client::Response,
        reply: &mut Reply,
    ) -> Result<ControlFlow<Option<Response>>> {
        let is_final = response.is_final;
        if is_final && response.names().next().is_none() && response.parameters.is_empty() {
            return Ok(Break(None));
        }
        let response = self.read(response).await?;
        if is_final {
            return Ok(Break(Some(response)));
        }
        reply.room().await;
        reply.send(response).map(Continue)
    }

    /// To a server that knows no tenants, sends an id that is made from the tenant and the caller's id.
    async fn separate_sequence(&self, request: &mut Request) -> Result<()> {
        let ask = async || match self.client.metadata().await {
            Ok(server) => Ok(server.extensions.iter().any(|it| it == TENANT_EXTENSION)),
            Err(error) if error.kind() == ErrorKind::Unavailable => Err(convert(error)),
            Err(_) => Ok(false),
        };
        if request.tenant.id() == Tenant::default().id()
            || *self.knows_tenants.get_or_try_init(ask).await?
        {
            return Ok(());
        }
        let mut sequence = Sequence::read(&request.parameters)?;
        sequence.id = sequence.id.map(|id| {
            let hash = |bytes: &[u8]| u128::from_le_bytes(request.tenant.child(bytes).id());
            match id {
                // It is positive as a signed number too, and is never 0.
                SequenceId::Number(id) => {
                    SequenceId::Number(hash(&id.to_le_bytes()) as u64 >> 1 | 1)
                }
                SequenceId::Text(id) => {
                    SequenceId::Text(format!("{:032x}", hash(id.as_bytes())).into())
                }
            }
        });
        sequence.write(&mut request.parameters);
        Ok(())
    }

    /// The connector leaves out what the config lacks, which would change the answer.
    async fn check_complete(&self, signature: &Signature) -> Result<()> {
        let theirs = completion::describe(&self.client, &self.target).await?;
        let unlisted = completion::unlisted(signature, &theirs);
        if unlisted.is_empty() {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "model '{}' was loaded while this server was down, from a config that lacks its tensors {}; load the model again, or list them all",
            signature.name(),
            spelling::list(unlisted.iter().map(String::as_str))
        )))
    }

    async fn read(&self, response: despina_client::Response) -> Result<Response> {
        // With the parameter 'version', the folder's number is only another name for that one.
        let chosen = response.model_version.parse().ok().filter(|_| self.target.version.is_none());
        let mut response = read(response).await?;
        if let Some(version) = chosen.filter(|&version| version != self.version) {
            response.set_version(version);
        }
        Ok(response)
    }

    fn translate(&self, ours: Request, reply: &Reply) -> Result<despina_client::Request> {
        let Request { id, tenant, inputs, parameters, priority, timeout, trace, .. } = ours;
        let mut request = despina_client::Request::new(&self.target.model).id(id.as_str());
        if let Some(version) = self.target.version.or(ours.names_version.then_some(self.version)) {
            request = request.version(version);
        }
        for (name, value) in trace.iter().flat_map(|trace| trace.headers()) {
            request = request.header(name, value);
        }
        if tenant != Tenant::default() {
            let hex = String::from_iter(tenant.to_bytes().iter().map(|byte| format!("{byte:02x}")));
            request = request.header(TENANT_HEADER, hex);
        }
        for Named { name, tensor } in inputs {
            let bytes = tensor.buffer().to_bytes();
            tensor.buffer().verify()?;
            let tensor =
                despina_client::Tensor::from_bytes(tensor.data_type(), tensor.shape(), bytes);
            request = request.input(name.as_str(), tensor.map_err(convert)?);
        }
        if ours.names_outputs {
            request = reply
                .outputs()
                .iter()
                .fold(request, |request, output| request.output(output.name.as_str()));
        }
        let scheduling = [
            ("priority", priority),
            ("timeout", timeout.map_or(0, |timeout| timeout.as_micros() as u64)),
        ];
        let scheduling = scheduling.into_iter().filter(|(_, value)| *value > 0);
        let request =
            scheduling.fold(request, |request, (key, value)| request.parameter(key, value));
        Ok(parameters
            .into_iter()
            .fold(request, |request, (key, value)| request.parameter(key.as_str(), value)))
    }
}

/// `None` if the caller has gone, even before the call began.
async fn unless_cancelled<T>(
    reply: &Reply,
    call: impl Future<Output = despina_client::Result<T>>,
) -> Option<Result<T>> {
    tokio::select! {
        biased;
        () = reply.cancelled() => None,
        outcome = call => Some(outcome.map_err(convert)),
    }
}

async fn read(mut response: despina_client::Response) -> Result<Response> {
    let mut outputs = Vec::new();
    for name in Vec::from_iter(response.names().map(str::to_owned)) {
        let tensor = response.take(&name).await.map_err(convert)?;
        let (shape, bytes) =
            (Shape::new(tensor.shape().iter().copied())?, tensor.to_bytes().map_err(convert)?);
        outputs.push(Named {
            name: name.into(),
            tensor: Tensor::new(tensor.data_type(), shape, bytes)?,
        });
    }
    let parameters = response.parameters.into_iter().map(|(key, value)| (key.into(), value.into()));
    Ok(Response::new(outputs, parameters.collect()))
}
