//! Forwards each request to the other server, and its responses back to the caller.

use std::{
    ops::ControlFlow::{self, Break, Continue},
    sync::Arc,
    time::{Duration, Instant},
};

use despina_base::{Tenant, spelling};
use despina_client::{Client, ErrorKind};
use despina_core::{
    Reply, Request, Response, Sequence, SequenceId, SequenceKey, Signature,
    backend::{Job, ModelLease, Scheduler, StartContext},
    scheduler::ProxyQuota,
    sequence::{GateTurn, SequenceGate, Statefulness},
    statistics::Phases,
};
use despina_tensor::{Error, Result};
use tokio::sync::OnceCell;

use crate::{
    convert::{from_client_error, from_client_response, to_client_request},
    remote_config,
    runtime::RuntimeThread,
    sequence_stream::SequenceStreams,
    target::Target,
};

/// A server that honours the `despina-tenant` header lists this extension in its metadata.
const TENANT_EXTENSION: &str = "despina_tenants";
/// How long a stopping server waits for a sequence's next step, if its model states no idle limit.
const DEFAULT_MAX_SEQUENCE_IDLE: Duration = Duration::from_secs(10);

/// A remote model's scheduler. It has no queue, and starts a call for each request at once.
pub struct Forwarder {
    /// Limits the requests that are under way. They queue on the other server.
    backlog: ProxyQuota,
    /// Calls can overtake each other, so a step of a sequence waits here until the step before it
    /// can no longer be overtaken.
    gate: Arc<SequenceGate>,
    max_sequence_idle: Duration,
    model: Arc<RemoteModel>,
}

/// What a load has set up and learnt, from which the [`Forwarder`] is made.
pub struct RemoteConnection {
    pub thread: RuntimeThread,
    pub client: Client,
    pub target: Target,
    /// Whether the config was checked against the other server's, which may have been down.
    pub is_config_checked: bool,
    /// The idle limit of the model's sequences, if the other server's config says that it takes any.
    pub max_sequence_idle: Option<Duration>,
}

/// What the tasks of one model's requests share. Each task keeps it, and so the model, in memory.
struct RemoteModel {
    client: Client,
    target: Target,
    is_decoupled: bool,
    /// The shared streams of a decoupled model's sequences, where the transport has such streams.
    sequence_streams: Option<Arc<SequenceStreams>>,
    /// The model's version on this server.
    local_version: u64,
    /// This is set once the config is known to list every tensor that the chat layer could use.
    lists_all_tensors: OnceCell<()>,
    /// Whether the other server keeps our tenants apart. It is asked when that first matters.
    separates_tenants: OnceCell<bool>,
    thread: RuntimeThread,
    _lease: ModelLease,
}

impl Forwarder {
    pub fn new(context: &StartContext<'_>, connection: RemoteConnection) -> Self {
        let RemoteConnection { thread, client, target, is_config_checked, max_sequence_idle } =
            connection;
        let is_decoupled =
            context.config.model_transaction_policy.is_some_and(|policy| policy.decoupled);
        let gate = SequenceGate::new(context.sequence_lanes, &context.config.name);
        if max_sequence_idle.is_some() {
            gate.mark_stateful();
        }
        // A call over NATS carries only one request, so steps cannot share it.
        let is_over_nats =
            ["nats://", "tls://"].iter().any(|scheme| target.url.starts_with(scheme));
        let sequence_streams = (is_decoupled && !is_over_nats)
            .then(|| SequenceStreams::new(client.clone(), Arc::clone(&gate)));
        let model = RemoteModel {
            client,
            target,
            is_decoupled,
            sequence_streams,
            local_version: context.version,
            lists_all_tensors: OnceCell::new_with(is_config_checked.then_some(())),
            separates_tenants: OnceCell::new(),
            thread,
            _lease: context.lease.clone(),
        };
        Self {
            backlog: ProxyQuota::new(context.limits),
            gate,
            max_sequence_idle: max_sequence_idle.unwrap_or(DEFAULT_MAX_SEQUENCE_IDLE),
            model: Arc::new(model),
        }
    }
}

impl Scheduler for Forwarder {
    fn submit(&self, Job { request, rows, mut reply }: Job) {
        let mut turn = self.gate.join(&request);
        if let Some(turn) = &turn {
            turn.note_start();
        }
        let permit = match self.backlog.enter(&request) {
            Ok(permit) => permit,
            Err(full) => return reply.finish(Err(full)),
        };
        let model = Arc::clone(&self.model);
        self.model.thread.runtime.spawn(async move {
            let started = Instant::now();
            reply.start(started);
            let end = model.forward(request, &mut turn, &mut reply).await;
            if end.is_ok() && !reply.is_cancelled() {
                if let Some(turn) = turn {
                    turn.pass();
                }
                let phases = Phases { started, inputs_ready: started, computed: None };
                reply.statistics().record_execution(rows, phases);
            } else {
                // Dropping the turn ends the sequence, before the caller can send another step.
                drop(turn);
            }
            drop(permit);
            reply.finish(end.map_err(|error| error.context(&model.target.url)));
        });
    }

    /// Does nothing, since no request waits here for a batch to fill.
    fn stop_delaying(&self) {}

    fn has_open_sequences(&self) -> bool {
        self.gate.has_open_sequences(self.max_sequence_idle)
    }

    fn statefulness(&self) -> Statefulness {
        if self.gate.is_stateful() { Statefulness::Stateful } else { Statefulness::Unknown }
    }

    fn abort_sequence(&self, sequence: &SequenceKey) {
        self.gate.abort(sequence);
    }
}

impl RemoteModel {
    /// Runs one request on the other server, and returns its last response if that has any content.
    /// Earlier responses are sent to `reply`. A step's `turn` is taken if it is passed on the way.
    ///
    /// Returning drops the call, which is how the other server learns that our caller has gone.
    async fn forward(
        &self,
        mut request: Request,
        turn: &mut Option<GateTurn>,
        reply: &mut Reply,
    ) -> Result<Option<Response>> {
        if let Some(turn) = turn.as_ref() {
            let ready = async {
                turn.wait().await?;
                self.scope_sequence_to_tenant(&mut request).await
            };
            let Some(ready) = unless_cancelled(reply, ready).await else { return Ok(None) };
            ready?;
        }
        if request.is_from_chat_layer {
            let check = self
                .lists_all_tensors
                .get_or_try_init(|| self.check_lists_all_tensors(reply.signature()));
            let Some(checked) = unless_cancelled(reply, check).await else { return Ok(None) };
            checked?;
        }

        let id = request.id.clone();
        let version = self.target.version.or(request.names_version.then_some(self.local_version));
        let request = to_client_request(request, &self.target.model, version, reply.outputs())?;
        if let Some(streams) = &self.sequence_streams
            && let Some(turn) = turn.take()
        {
            self.call_on_sequence_stream(streams, &id, request, turn, reply).await
        } else if self.is_decoupled {
            self.call_streaming(request, turn, reply).await
        } else {
            self.call_unary(request, reply).await
        }
    }

    async fn call_unary(
        &self,
        request: despina_client::Request,
        reply: &Reply,
    ) -> Result<Option<Response>> {
        let Some(response) = unless_cancelled(reply, self.client.infer(request)).await else {
            return Ok(None);
        };
        self.convert_response(response.map_err(from_client_error)?).await.map(Some)
    }

    /// Calls a decoupled model on a stream that carries only this request.
    async fn call_streaming(
        &self,
        request: despina_client::Request,
        turn: &mut Option<GateTurn>,
        reply: &mut Reply,
    ) -> Result<Option<Response>> {
        let Some(responses) = unless_cancelled(reply, self.client.stream(request)).await else {
            return Ok(None);
        };
        let mut responses = responses.map_err(from_client_error)?;
        while let Some(next) = unless_cancelled(reply, responses.next()).await {
            let Some(response) = next.map_err(from_client_error)? else { break };
            // A response shows that the other server has the step, so the next step may follow.
            if let Some(turn) = turn.take() {
                turn.pass();
            }
            if let Break(last) = self.relay_response(response, reply).await? {
                return Ok(last);
            }
        }
        Ok(None)
    }

    /// Calls a decoupled model with one step of a sequence, on the stream that its steps share.
    async fn call_on_sequence_stream(
        &self,
        streams: &Arc<SequenceStreams>,
        id: &str,
        request: despina_client::Request,
        turn: GateTurn,
        reply: &mut Reply,
    ) -> Result<Option<Response>> {
        // The stream may have failed, and ended the sequence, since the turn came.
        turn.wait().await?;
        let mut step = streams.send(&turn, id, request)?;
        turn.pass();
        while let Some(response) = unless_cancelled(reply, step.next_response()).await {
            if let Break(last) = self.relay_response(response?, reply).await? {
                return Ok(last);
            }
        }
        Ok(None)
    }

    /// Sends a stream's response to the caller. The final response is returned in `Break` instead,
    /// or is left out if it carries only the final flag.
    async fn relay_response(
        &self,
        response: despina_client::Response,
        reply: &mut Reply,
    ) -> Result<ControlFlow<Option<Response>>> {
        let is_final = response.is_final;
        if is_final && response.names().next().is_none() && response.parameters.is_empty() {
            return Ok(Break(None));
        }
        let response = self.convert_response(response).await?;
        if is_final {
            return Ok(Break(Some(response)));
        }
        reply.room().await;
        reply.send(response).map(Continue)
    }

    /// Keeps two tenants' sequences apart on a server that knows no tenants, by replacing the
    /// sequence's id with a hash of the tenant and that id.
    async fn scope_sequence_to_tenant(&self, request: &mut Request) -> Result<()> {
        let ask_server = async || match self.client.metadata().await {
            Ok(server) => Ok(server.extensions.iter().any(|name| name == TENANT_EXTENSION)),
            Err(error) if error.kind() == ErrorKind::Unavailable => Err(from_client_error(error)),
            Err(_) => Ok(false),
        };
        if request.tenant.id() == Tenant::default().id()
            || *self.separates_tenants.get_or_try_init(ask_server).await?
        {
            return Ok(());
        }
        let mut sequence = Sequence::read(&request.parameters)?;
        sequence.id = sequence.id.map(|id| hash_sequence_id(id, request.tenant));
        sequence.write(&mut request.parameters);
        Ok(())
    }

    /// Fails if the other server's model has tensors that the config lacks. The chat layer would
    /// leave those out, which would silently change the answer.
    async fn check_lists_all_tensors(&self, signature: &Signature) -> Result<()> {
        let remote = remote_config::fetch(&self.client, &self.target).await?;
        let unlisted = remote_config::unlisted_tensors(signature, &remote);
        if unlisted.is_empty() {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "model '{}' was loaded while this server was down, from a config that lacks its tensors {}; load the model again, or list them all",
            signature.name(),
            spelling::list(unlisted.iter().map(String::as_str))
        )))
    }

    /// Converts a response, and reports the version that the other server chose, if it had the choice.
    async fn convert_response(&self, response: despina_client::Response) -> Result<Response> {
        let remote_version = response.model_version.parse::<u64>();
        let mut response = from_client_response(response).await?;
        // Where the config fixes the remote version, our own number is only another name for it.
        if self.target.version.is_none()
            && let Ok(version) = remote_version
            && version != self.local_version
        {
            response.set_version(version);
        }
        Ok(response)
    }
}

/// Returns an id of the same type as `id` that differs from one tenant to the next.
fn hash_sequence_id(id: SequenceId, tenant: Tenant) -> SequenceId {
    let hash = |bytes: &[u8]| u128::from_le_bytes(tenant.child(bytes).id());
    match id {
        // The result is positive as a signed number too, and is never 0, which means no sequence.
        SequenceId::Number(id) => SequenceId::Number((hash(&id.to_le_bytes()) as u64 >> 1) | 1),
        SequenceId::Text(id) => SequenceId::Text(format!("{:032x}", hash(id.as_bytes())).into()),
    }
}

/// Returns the output of `work`, or `None` if the caller has gone, even before `work` began.
async fn unless_cancelled<T>(reply: &Reply, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        () = reply.cancelled() => None,
        output = work => Some(output),
    }
}
