//! Serves one connection, from its first byte to its close.

use std::{
    convert::Infallible,
    future::{pending, ready},
    os::fd::AsRawFd,
    pin::{Pin, pin},
    sync::Arc,
    time::Duration,
};

use despina_cluster::ClusterMember;
use despina_core::{CallContext, trace::CallKind};
use despina_tensor::Error;
use despina_v2::{GrpcEndpoint, HttpFrontend, MetricsFrontend, StreamFlowState};
use despina_web::Peer;
use futures_util::{
    TryFutureExt,
    future::{AbortHandle, AbortRegistration, Abortable},
};
use http_body_util::Either;
use hyper::{
    Request,
    body::{Body, Incoming},
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::{net::TcpStream, time::timeout};
use tonic::Status;

use crate::{
    activity::{ClientTimeout, ConnectionActivity, ConnectionTimeouts},
    cors::Cors,
    grpc_service::{self, GrpcService},
    http_service::HttpService,
    observer::{CallObserver, ObservedCall},
    outgoing::{OutgoingAccount, OutgoingBudget, SpooledBody, UnsentAnswer, UnsentAnswers},
    routes,
    stream::ClientStream,
    threads::ShutdownSignal,
    tls::ServerTls,
};

/// The most calls at once on an HTTP/2 connection. This is more than a queue holds by default, so
/// that overload is refused by the queue and does not wait unseen in the client.
const MAX_CALLS: u32 = 8192;
const STREAM_WINDOW_BYTES: u32 = 4 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 64 << 20;
const MAX_FRAME_BYTES: u32 = 256 << 10;
/// A gateway or a worker that is silent for both of these times has its requests cancelled.
const MEMBER_KEEPALIVE: Http2Keepalive =
    Http2Keepalive { interval: Some(Duration::from_secs(10)), timeout: Duration::from_secs(10) };
/// How long a connection that has never sent a request is kept after it has been told to close.
const UNUSED_CONNECTION_GRACE: Duration = Duration::from_millis(100);

/// What a port serves.
pub enum PortService {
    Http(Box<HttpService>),
    Grpc {
        service: Arc<GrpcService>,
        keepalive: Http2Keepalive,
    },
    /// The metrics port takes no key, so it always refuses the pages of other sites.
    Metrics {
        metrics: MetricsFrontend,
        cors: Cors,
    },
    /// The data plane is the port on which the members of a cluster call each other.
    DataPlane {
        member: Arc<ClusterMember>,
        observer: Arc<CallObserver>,
    },
}

/// The settings of HTTP/2's pings, which find a peer that has vanished.
#[derive(Clone, Copy)]
pub struct Http2Keepalive {
    /// The silence after which a ping is sent, or `None` if none ever is.
    pub interval: Option<Duration>,
    /// How long the answer to a ping may take before the connection is closed.
    pub timeout: Duration,
}

/// The limits on connections, which are the same for every port.
#[derive(Clone)]
pub struct ConnectionSettings {
    /// The most connections to each port.
    pub max_connections: usize,
    pub timeouts: ConnectionTimeouts,
    pub outgoing: Arc<OutgoingBudget>,
}

/// Everything that the connections of one port share.
pub struct PortState {
    pub service: PortService,
    pub tls: Option<ServerTls>,
    pub settings: ConnectionSettings,
}

/// Serves a connection until it closes. With `overload`, the port has no room for the connection,
/// and each of its calls gets that error.
pub async fn serve(
    socket: std::net::TcpStream,
    port: &PortState,
    mut shutdown: ShutdownSignal,
    overload: Option<&Error>,
) {
    let Ok(local) = socket.local_addr() else { return };
    let Ok(remote) = socket.peer_addr() else { return };
    let Ok(socket) = TcpStream::from_std(socket) else { return };
    let identity = port.tls.as_ref().map(ServerTls::identity);
    let tls_name = identity.as_ref().map(|identity| identity.name(local.ip()));
    let peer = Arc::new(Peer::new(local, remote, tls_name));
    let activity = ConnectionActivity::new(socket.as_raw_fd());
    let (evict, eviction) = AbortHandle::new_pair();
    let account = port.settings.outgoing.open_account(Arc::clone(&activity), remote, evict);
    let timeouts = port.settings.timeouts;

    // The handshake's future is boxed, so that its size is not held for the connection's life.
    let handshake = ClientStream::accept(socket, identity, Arc::clone(&activity));
    let handshake = Box::pin(timeout(timeouts.client, handshake));
    let accepted = tokio::select! {
        biased;
        accepted = handshake => accepted.unwrap_or_else(|elapsed| Err(elapsed.into())),
        () = shutdown.wait() => return,
    };
    let io = match accepted {
        Ok(stream) => TokioIo::new(stream),
        Err(error) => return tracing::debug!("the handshake with {remote} failed: {error}"),
    };

    let unsent = UnsentAnswers::default();
    let connection = ClientConnection { peer, activity, account, unsent, overload, timeouts };
    let signals = CloseSignals { shutdown, eviction };
    let outcome = match &port.service {
        PortService::Http(service) => connection.serve_http(io, service, signals).await,
        PortService::Grpc { service, keepalive } => {
            connection.serve_grpc(io, service, *keepalive, signals).await
        }
        PortService::Metrics { metrics, cors } => {
            connection.serve_metrics(io, metrics, cors, signals).await
        }
        PortService::DataPlane { .. } if overload.is_some() => Ok(()),
        PortService::DataPlane { member, observer } => {
            connection.serve_data_plane(io, member, observer, signals).await
        }
    };
    if let Err(reason) = outcome {
        tracing::debug!("the connection with {remote} was closed: {reason}");
    }
}

type Io = TokioIo<ClientStream>;

/// The state of one connection whose handshake is done.
struct ClientConnection<'a> {
    peer: Arc<Peer>,
    activity: Arc<ConnectionActivity>,
    account: Arc<OutgoingAccount>,
    unsent: UnsentAnswers,
    overload: Option<&'a Error>,
    timeouts: ConnectionTimeouts,
}

/// The events from outside that close a connection.
struct CloseSignals {
    shutdown: ShutdownSignal,
    /// This is aborted when the connection holds too many unread answers.
    eviction: AbortRegistration,
}

#[derive(Clone, Copy, PartialEq)]
enum HttpVersion {
    Http1,
    Http2,
}

impl ClientConnection<'_> {
    async fn serve_http(
        &self,
        io: Io,
        service: &HttpService,
        signals: CloseSignals,
    ) -> Result<(), String> {
        let handler = service_fn(|request| {
            let open_call = self.activity.begin_call();
            let response = service.handle(request, open_call, &self.peer, self.overload);
            let track = |body| UnsentAnswer::default().track(body, &self.account);
            response.map_ok(move |response| response.map(track))
        });
        let connection = self.http1_builder().serve_connection(io, handler);
        self.drive(connection, http1::Connection::graceful_shutdown, HttpVersion::Http1, signals)
            .await
    }

    async fn serve_metrics(
        &self,
        io: Io,
        metrics: &MetricsFrontend,
        cors: &Cors,
        signals: CloseSignals,
    ) -> Result<(), String> {
        let handler = service_fn(|request: Request<Incoming>| {
            let (head, _) = request.into_parts();
            let response = if let Some(error) = self.overload {
                HttpFrontend::failure(error)
            } else if let Err(refusal) = cors.check_cross_site(&head, &self.peer) {
                HttpFrontend::refusal(&refusal)
            } else {
                metrics.handle(&head)
            };
            let response = response.map(|body| UnsentAnswer::default().track(body, &self.account));
            let call = ObservedCall::default().holding(self.activity.begin_call());
            call.answer(ready(Ok::<_, Infallible>(response)))
        });
        let connection = self.http1_builder().serve_connection(io, handler);
        self.drive(connection, http1::Connection::graceful_shutdown, HttpVersion::Http1, signals)
            .await
    }

    async fn serve_grpc(
        &self,
        io: Io,
        service: &GrpcService,
        keepalive: Http2Keepalive,
        signals: CloseSignals,
    ) -> Result<(), String> {
        let frontend = service.frontend_for(Arc::clone(&self.peer));
        let handler = service_fn(|request: Request<Incoming>| {
            let route = routes::grpc::find(request.uri().path());
            let mut call = service.observe(route, &request).holding(self.activity.begin_call());
            call.is_done_when_answered = route.endpoint == Some(GrpcEndpoint::Infer);
            let is_inference_stream = route.endpoint == Some(GrpcEndpoint::StreamInfer);
            let flow_state = is_inference_stream.then(Arc::<StreamFlowState>::default);
            let answer = self.unsent.begin();
            let response = match self.overload {
                Some(error) => grpc_service::fail_with(Status::unavailable(error.message())),
                None => service.dispatch(&frontend, route, &call, flow_state.clone(), request),
            };
            let account = Arc::clone(&self.account);
            let track = move |body| {
                // A refusal has its status in its headers, which must then end the call.
                let body = match flow_state {
                    Some(flow_state) if !Body::is_end_stream(&body) => {
                        Either::Left(SpooledBody::new(body, flow_state, account.charge(0)))
                    }
                    _ => Either::Right(body),
                };
                answer.track(body, &account)
            };
            call.answer(response).map_ok(|response| response.map(track))
        });
        let connection = http2_builder(keepalive).serve_connection(io, handler);
        self.drive(connection, http2::Connection::graceful_shutdown, HttpVersion::Http2, signals)
            .await
    }

    async fn serve_data_plane(
        &self,
        io: Io,
        member: &ClusterMember,
        observer: &CallObserver,
        signals: CloseSignals,
    ) -> Result<(), String> {
        let handler = service_fn(|mut request: Request<Incoming>| {
            let call = if routes::grpc::is_relayed_request(request.uri().path()) {
                let is_logged = true;
                observer.begin_grpc(&request, CallKind::Relayed, is_logged)
            } else {
                ObservedCall::default()
            };
            if let Some(trace) = call.trace() {
                // The worker's service is one of tonic's, whose handlers take no further argument.
                request.extensions_mut().insert(CallContext { trace: Some(trace), routing: None });
            }
            call.holding(self.activity.begin_call()).answer(member.handle(request))
        });
        let connection = http2_builder(MEMBER_KEEPALIVE).serve_connection(io, handler);
        self.drive(connection, http2::Connection::graceful_shutdown, HttpVersion::Http2, signals)
            .await
    }

    fn http1_builder(&self) -> http1::Builder {
        let mut builder = http1::Builder::new();
        builder.auto_date_header(false).keep_alive(self.overload.is_none());
        builder
    }

    /// Polls hyper's connection until it ends, and closes it on a timeout or a signal. An error is
    /// the reason for the log.
    ///
    /// An idle connection, and any connection of a stopping server, is closed gracefully. By the time
    /// that the server signals its stop the models have finished, and only their answers remain to send.
    async fn drive<C>(
        &self,
        connection: C,
        graceful_shutdown: fn(Pin<&mut C>),
        version: HttpVersion,
        mut signals: CloseSignals,
    ) -> Result<(), String>
    where
        C: Future<Output = hyper::Result<()>>,
    {
        let mut connection = pin!(connection);
        let mut is_closing = false;
        let mut evicted = Abortable::new(pending::<()>(), signals.eviction);
        let is_http1 = version == HttpVersion::Http1;
        loop {
            let stopped = async {
                signals.shutdown.wait().await;
                self.unsent.all_sent().await;
            };
            tokio::select! {
                biased;
                outcome = &mut connection => return outcome.map_err(|error| error.to_string()),
                _ = &mut evicted => return Err("see --max-outgoing-bytes".to_owned()),
                () = stopped, if !is_closing => {}
                exceeded = self.activity.timed_out(self.timeouts, is_http1) => {
                    if exceeded != ClientTimeout::Idle || is_closing {
                        return Err(format!("{exceeded:?}; see --client-timeout-secs"));
                    }
                }
            }
            graceful_shutdown(connection.as_mut());
            is_closing = true;
            match timeout(UNUSED_CONNECTION_GRACE, &mut connection).await {
                Ok(outcome) => return outcome.map_err(|error| error.to_string()),
                Err(_) if self.activity.has_had_calls() => {}
                Err(_) => return Ok(()),
            }
        }
    }
}

fn http2_builder(keepalive: Http2Keepalive) -> http2::Builder<TokioExecutor> {
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder
        .timer(TokioTimer::new())
        .auto_date_header(false)
        .keep_alive_interval(keepalive.interval)
        .keep_alive_timeout(keepalive.timeout)
        .max_concurrent_streams(MAX_CALLS)
        // By default many resets count as an attack, but a client whose calls all pass their
        // deadline at once sends as many.
        .max_pending_accept_reset_streams(MAX_CALLS as usize)
        .max_local_error_reset_streams(None)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(MAX_FRAME_BYTES);
    builder
}
