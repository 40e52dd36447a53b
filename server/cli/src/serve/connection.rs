//! One connection, from its first byte to its close.

use std::{
    convert::Infallible,
    future::ready,
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use despina_cluster::Member;
use despina_v2::{Grpc, GrpcOptions, Metrics, Server};
use despina_web::Peer;
use hyper::{
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::{net::TcpStream, time::timeout};

use super::{cluster, site::Site, workers::Closing};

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
    Metrics(Metrics),
    Plane(Arc<Member>),
}

pub async fn serve(stream: std::net::TcpStream, frontend: &Frontend, closing: Closing) {
    let (Ok(local), Ok(remote)) = (stream.local_addr(), stream.peer_addr()) else { return };
    let peer = Arc::new(Peer::new(local, remote));
    let Ok(io) = TcpStream::from_std(stream).map(TokioIo::new) else { return };
    let used = AtomicBool::new(false);
    let note = |request| {
        used.store(true, Relaxed);
        request
    };
    let mut http1 = http1::Builder::new();
    http1.auto_date_header(false);
    let outcome = match frontend {
        Frontend::Http(http) => {
            let service = service_fn(|request| async {
                Ok::<_, Infallible>(http.handle(note(request), &peer).await)
            });
            drive(
                http1.serve_connection(io, service),
                http1::Connection::graceful_shutdown,
                &used,
                closing,
            )
            .await
        }
        Frontend::Metrics(metrics) => {
            let service =
                service_fn(|request| ready(Ok::<_, Infallible>(metrics.handle(&note(request)))));
            drive(
                http1.serve_connection(io, service),
                http1::Connection::graceful_shutdown,
                &used,
                closing,
            )
            .await
        }
        Frontend::Grpc { server, options, is_gateway, ping_after, ping_timeout } => {
            let grpc = Grpc::new(Arc::clone(server), options, peer);
            let service = service_fn(|request| cluster::call(&grpc, note(request), *is_gateway));
            let connection = http2(*ping_after, *ping_timeout).serve_connection(io, service);
            drive(connection, http2::Connection::graceful_shutdown, &used, closing).await
        }
        Frontend::Plane(member) => {
            let service = service_fn(|request| member.handle(note(request)));
            let connection = http2(Some(MEMBER_PING), MEMBER_PING).serve_connection(io, service);
            drive(connection, http2::Connection::graceful_shutdown, &used, closing).await
        }
    };
    if let Err(error) = outcome {
        tracing::debug!("a connection failed: {error}");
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

/// When the server stops, the models have finished. What is left is to send their answers, however
/// slowly the client reads.
async fn drive<C>(
    connection: C,
    wind_down: fn(Pin<&mut C>),
    used: &AtomicBool,
    mut closing: Closing,
) -> hyper::Result<()>
where
    C: Future<Output = hyper::Result<()>>,
{
    let mut connection = pin!(connection);
    tokio::select! {
        biased;
        outcome = &mut connection => return outcome,
        _ = closing.wait_for(|closing| *closing) => wind_down(connection.as_mut()),
    }
    match timeout(LINGER, &mut connection).await {
        Ok(outcome) => outcome,
        Err(_) if used.load(Relaxed) => connection.await,
        Err(_) => Ok(()),
    }
}
