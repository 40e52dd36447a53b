//! One connection, from its first byte to its close.

use std::{
    future::{pending, ready},
    os::fd::AsRawFd,
    pin::{Pin, pin},
    sync::Arc,
    time::Duration,
};

use despina_cluster::Member;
use despina_tensor::Error;
use despina_v2::{Grpc, GrpcOptions, Http, Metrics, Server, StreamBacklog};
use despina_web::{Cors, Peer};
use futures_util::{
    TryFutureExt,
    future::{AbortHandle, AbortRegistration, Abortable},
};
use http_body_util::Either;
use hyper::{
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::{net::TcpStream, time::timeout};
use tonic::Status;

use super::{
    activity::{Activity, Neglect, TimeLimits},
    cluster,
    exchange::{Exchange, Observer, Protocol},
    outgoing::Outgoing,
    site::Site,
    spool::Spool,
    stream::Stream,
    tls::Tls,
    unsent::{Unsent, UnsentAnswers},
    workers::Closing,
};

/// More than a queue holds by default, so that overload is refused and does not wait unseen.
const MAX_CALLS: u32 = 8192;
const STREAM_WINDOW_BYTES: u32 = 4 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 64 << 20;
/// A gateway or a worker that is silent for twice this has its requests cancelled.
const MEMBER_PING: Duration = Duration::from_secs(10);
/// How long a stopping server waits for a connection that has never sent a request.
const LINGER: Duration = Duration::from_millis(100);

pub enum Frontend {
    Http(Site),
    Grpc {
        server: Arc<Server>,
        options: GrpcOptions,
        is_gateway: bool,
        ping_after: Option<Duration>,
        ping_timeout: Duration,
    },
    /// It takes no key, so it is always guarded from web pages.
    Metrics(Metrics, Cors),
    Plane(Arc<Member>),
}

/// All that one port's connections share.
pub struct Service {
    pub frontend: Frontend,
    pub tls: Option<Tls>,
    pub limits: TimeLimits,
    pub observer: Arc<Observer>,
    pub outgoing: Arc<Outgoing>,
}

/// With a `refusal`, each call gets that and nothing else.
pub async fn serve(
    socket: std::net::TcpStream,
    port: &Service,
    closing: Closing,
    refusal: Option<&Error>,
) {
    let (Ok(local), Ok(remote)) = (socket.local_addr(), socket.peer_addr()) else { return };
    let Ok(socket) = TcpStream::from_std(socket) else { return };
    let (identity, activity) =
        (port.tls.as_ref().map(Tls::identity), Activity::new(socket.as_raw_fd()));
    let peer = Arc::new(Peer::new(local, remote, identity.as_ref().map(|it| it.name(local.ip()))));
    let (unsent, limits) = (UnsentAnswers::default(), port.limits);
    let (evict, eviction) = AbortHandle::new_pair();
    let reader = &port.outgoing.reader(Arc::clone(&activity), remote, evict);
    let mut watch =
        Watch { activity: &activity, unsent: &unsent, limits, is_http1: false, closing, eviction };
    let opening =
        Box::pin(timeout(port.limits.slow, Stream::open(socket, identity, Arc::clone(&activity))));
    let opened = tokio::select! {
        biased;
        opened = opening => opened.unwrap_or_else(|late| Err(late.into())),
        _ = watch.closing.wait_for(|closing| *closing) => return,
    };
    let io = match opened {
        Ok(stream) => TokioIo::new(stream),
        Err(error) => return tracing::debug!("the handshake with {remote} failed: {error}"),
    };
    let begin = |request: &mut _, protocol| {
        port.observer.begin(request, protocol).holding(activity.begin_call())
    };
    let mut http1 = http1::Builder::new();
    http1.auto_date_header(false).keep_alive(refusal.is_none());
    let outcome = match &port.frontend {
        Frontend::Http(site) => {
            let service = service_fn(|mut request| {
                let (exchange, peer) = (begin(&mut request, Protocol::Http), &peer);
                async move {
                    let response = exchange.answer(pin!(site.handle(request, peer, refusal))).await;
                    response.map(|it| it.map(|body| Unsent::default().track(body, reader)))
                }
            });
            watch.is_http1 = true;
            watch
                .drive(http1.serve_connection(io, service), http1::Connection::graceful_shutdown)
                .await
        }
        Frontend::Metrics(metrics, cors) => {
            let service = service_fn(|request| {
                let foreign = cors.check_page(&request, &peer).err();
                let response = (refusal.map(Http::failure))
                    .or(foreign.as_ref().map(Http::refusal))
                    .unwrap_or_else(|| metrics.handle(&request));
                let response = response.map(|body| Unsent::default().track(body, reader));
                Exchange::default().holding(activity.begin_call()).answer(ready(Ok(response)))
            });
            watch.is_http1 = true;
            watch
                .drive(http1.serve_connection(io, service), http1::Connection::graceful_shutdown)
                .await
        }
        Frontend::Grpc { server, options, is_gateway, ping_after, ping_timeout } => {
            let grpc = Grpc::new(Arc::clone(server), options, peer);
            let service = service_fn(|mut request| {
                let mut exchange = begin(&mut request, Protocol::Grpc);
                let has_backlog = Grpc::has_backlog(request.uri().path());
                let backlog = has_backlog.then(Arc::<StreamBacklog>::default);
                if let Some(backlog) = &backlog {
                    request.extensions_mut().insert(Arc::clone(backlog));
                }
                exchange.is_done_when_answered = request.uri().path().ends_with("/ModelInfer");
                let answer = unsent.begin();
                let response = exchange.answer(match refusal {
                    Some(error) => {
                        Box::pin(ready(Ok(Status::unavailable(error.message()).into_http())))
                    }
                    None => cluster::call(&grpc, request, *is_gateway),
                });
                let reader = Arc::clone(reader);
                let track = move |body| {
                    // A refusal has its status in its headers, which must then end the call.
                    let body = match backlog.filter(|_| !hyper::body::Body::is_end_stream(&body)) {
                        Some(backlog) => Either::Left(Spool::new(body, backlog, reader.unread(0))),
                        None => Either::Right(body),
                    };
                    answer.track(body, &reader)
                };
                response.map_ok(|response| response.map(track))
            });
            let connection = http2(*ping_after, *ping_timeout).serve_connection(io, service);
            watch.drive(connection, http2::Connection::graceful_shutdown).await
        }
        Frontend::Plane(_) if refusal.is_some() => Ok(()),
        Frontend::Plane(member) => {
            let service = service_fn(|mut request: hyper::Request<_>| {
                let exchange = match request.uri().path().ends_with("/Call") {
                    true => begin(&mut request, Protocol::Relay),
                    false => Exchange::default().holding(activity.begin_call()),
                };
                exchange.answer(member.handle(request))
            });
            let connection = http2(Some(MEMBER_PING), MEMBER_PING).serve_connection(io, service);
            watch.drive(connection, http2::Connection::graceful_shutdown).await
        }
    };
    if let Err(error) = outcome {
        tracing::debug!("the connection with {remote} was closed: {error}");
    }
}

fn http2(ping_after: Option<Duration>, ping_timeout: Duration) -> http2::Builder<TokioExecutor> {
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder
        .timer(TokioTimer::new())
        .auto_date_header(false)
        .keep_alive_interval(ping_after)
        .keep_alive_timeout(ping_timeout)
        .max_concurrent_streams(MAX_CALLS)
        // A client whose calls all pass their deadline at once is not attacking us.
        .max_pending_accept_reset_streams(MAX_CALLS as usize)
        .max_local_error_reset_streams(None)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(256 << 10);
    builder
}

struct Watch<'a> {
    activity: &'a Activity,
    unsent: &'a UnsentAnswers,
    limits: TimeLimits,
    is_http1: bool,
    closing: Closing,
    /// Says when the connection holds too many unread answers.
    eviction: AbortRegistration,
}

impl Watch<'_> {
    /// When the server stops, the models have finished. What is left is to send their answers.
    async fn drive<C>(mut self, connection: C, wind_down: fn(Pin<&mut C>)) -> Result<(), String>
    where
        C: Future<Output = hyper::Result<()>>,
    {
        let (mut connection, mut is_winding_down) = (pin!(connection), false);
        let failed = |error: hyper::Error| error.to_string();
        let mut evicted = Abortable::new(pending::<()>(), self.eviction);
        loop {
            let stop = async {
                _ = self.closing.wait_for(|closing| *closing).await;
                self.unsent.sent().await;
            };
            tokio::select! {
                biased;
                outcome = &mut connection => return outcome.map_err(failed),
                _ = &mut evicted => return Err("see --max-outgoing-bytes".to_owned()),
                () = stop, if !is_winding_down => {}
                neglect = self.activity.neglect(self.limits, self.is_http1) => {
                    if neglect != Neglect::Idle || is_winding_down {
                        return Err(format!("{neglect:?}; see --client-timeout-secs"));
                    }
                }
            }
            wind_down(connection.as_mut());
            is_winding_down = true;
            match timeout(LINGER, &mut connection).await {
                Ok(outcome) => return outcome.map_err(failed),
                Err(_) if self.activity.is_used() => {}
                Err(_) => return Ok(()),
            }
        }
    }
}
