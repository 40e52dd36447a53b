//! `despina serve`: from flags to a running server, and from a signal to a clean exit.

mod access;
mod activity;
mod cluster;
mod connection;
mod descriptors;
mod exchange;
mod flags;
mod listener;
mod outgoing;
mod ports;
mod repositories;
mod site;
mod spool;
mod stream;
mod summary;
mod tls;
mod traces;
mod unsent;
mod unsupported;
mod worker_header;
mod workers;

use std::{sync::Arc, thread, time::Duration};

use despina_cluster::{Changes, Member};
use despina_core::{
    Models,
    repository::{Repository, Root},
    settings::LogSettings,
    trace::TraceSettings,
};
use despina_tensor::{Error, Result};
use despina_v2::{References, Server};
use despina_web::Offload;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    task,
    time::{Instant, sleep, timeout_at},
};

pub use self::flags::Flags;
use self::{descriptors::Descriptors, flags::Mode, ports::Ports, workers::Workers};
use crate::{loading::available_threads, logging};

/// How long a stopping server waits for its references to be taken.
const REFERENCE_GRACE: Duration = Duration::from_secs(5);

pub fn run(flags: Flags) -> Result<()> {
    let log = logging::start_unblocking(flags.log.options())?;
    flags.unsupported.report()?;
    flags.access.refuse_stray_keys(&flags.sources)?;
    // For the clients of object stores and of trace collectors.
    let _ = Arc::unwrap_or_clone(despina_plane::pem::provider()).install_default();
    despina_core::after_unload(crate::allocator::return_memory_soon);
    let threads = flags.threads.map_or_else(available_threads, usize::from);
    let runtime = workers::runtime()?;
    let outcome = runtime.block_on(async {
        let changes = Changes::default();
        let (traces, roots) = (flags.traces.start(&flags.id)?, repositories::roots(&flags)?);
        let settings = (log, Arc::clone(&traces.settings));
        let server = Arc::new(build_server(&flags, roots, settings, threads, &changes)?);
        let outcome = serve(&flags, server, threads, changes).await;
        traces.flush().await;
        outcome
    });
    // A load that is still under way must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

fn build_server(
    flags: &Flags,
    roots: Vec<Root>,
    (log, trace): (Arc<LogSettings>, Arc<TraceSettings>),
    threads: usize,
    changes: &Changes,
) -> Result<Server> {
    let control = &flags.control;
    let mode = repositories::mode(control)?;
    let on_change = flags.cluster.is_on().then(|| changes.notifier());
    let host = despina_python::Host::default();
    let loader = flags.loading.loader(
        threads,
        flags.limits.queue(),
        control.model_load_retry_count,
        on_change,
        host.clone(),
    )?;
    let models = Arc::<Models>::default();
    let loose = repositories::loose_models(&flags.sources)?;
    let repository = Repository::open(roots, loose, mode, loader, Arc::clone(&models))?;
    host.attach(&repository);
    Ok(Server {
        name: flags.id.clone(),
        repository,
        models,
        policy: flags.access.policy(),
        regions: Default::default(),
        exporters: Default::default(),
        references: References::start(
            despina_plane::Limits {
                bytes: flags.limits.max_reference_bytes,
                lifetime: Duration::from_secs(flags.limits.reference_lifetime_secs),
            },
            flags.access.allow_reference_from.clone(),
            flags.tls.dialer()?,
        ),
        log,
        trace,
        strict_readiness: control.strict_readiness,
        offload: Arc::new(Offload::new(threads)),
        after_change: Default::default(),
        closed: Default::default(),
    })
}

async fn serve(flags: &Flags, server: Arc<Server>, threads: usize, changes: Changes) -> Result<()> {
    let (mut signals, plan) = (Signals::new()?, cluster::Plan::read(flags, threads)?);
    // Bound now, so that a port in use is reported before a long load. They listen only after it,
    // because some platforms take an open port to mean ready.
    let wiring = Ports::new(flags, &server)?;
    let mut ports = wiring.bind()?;
    let starting = async {
        let Some(plan) = plan else { return load_models(flags, &server).await.map(|()| None) };
        let connected = plan.connect(flags).await?;
        if !flags.cluster.is_gateway() {
            load_models(flags, &server).await?;
        }
        connected.start(&wiring, changes).await.map(Some)
    };
    let (member, plane) = tokio::select! {
        started = starting => started?.unzip(),
        () = signals.next() => return Ok(()),
    };
    let (workers, address) =
        (Arc::new(Workers::start(threads)?), plane.as_ref().map(|it| it.1.clone()));
    ports.splice(..0, plane.map(|it| it.0));
    let descriptors = Descriptors::measure();
    let addresses = ports.into_iter().map(|port| port.listen(&workers, descriptors.share()));
    let addresses = addresses.collect::<Result<Vec<_>>>()?;
    if let Some((member, address)) = member.as_ref().zip(address) {
        cluster::announce(&wiring, member, address).await?;
    }
    summary::print_addresses(&addresses);
    if flags.control.model_control_mode == Mode::Poll {
        poll(&server, Duration::from_secs(flags.control.repository_poll_secs.into()));
    }

    signals.next().await;
    tokio::select! {
        stopped = stop(&server, &workers, member.as_deref(), Duration::from_secs(flags.exit_timeout_secs.into())) => stopped,
        () = signals.next() => Err(Error::unavailable("stopped at once by a second signal")),
    }
}

async fn load_models(flags: &Flags, server: &Server) -> Result<()> {
    let (repository, names) = (Arc::clone(&server.repository), flags.control.load_model.clone());
    let threads = flags.control.model_load_thread_count.into();
    let loading = task::spawn_blocking(move || {
        repository.start(&names, threads).and_then(|()| repository.index(false))
    });
    let index = loading.await.map_err(|error| Error::internal(error.to_string()))??;
    summary::print_models(&index, &server.models);
    if flags.control.exit_on_error && server.models.has_start_up_failure() {
        return Err(Error::invalid(
            "a model failed to load; correct it, or pass --exit-on-error=false to serve the others",
        ));
    }
    Ok(())
}

fn poll(server: &Arc<Server>, interval: Duration) {
    let server = Arc::clone(server);
    thread::spawn(move || {
        thread::sleep(interval);
        while !server.models.is_closed() {
            server.repository.poll();
            thread::sleep(interval);
        }
    });
}

/// The ports stay open until the models have finished, so that a late caller hears "unavailable".
async fn stop(
    server: &Server,
    workers: &Workers,
    member: Option<&Member>,
    limit: Duration,
) -> Result<()> {
    tracing::info!("stopping; waiting up to {limit:?} for the requests that were accepted");
    server.close();
    if let Some(member) = member {
        member.leave().await;
    }
    // Even with no time to wait, idle models get a moment to see that they are done.
    let deadline = Instant::now() + limit.max(Duration::from_millis(200));
    let drained = async {
        while !server.models.draining().is_empty() {
            sleep(Duration::from_millis(5)).await;
        }
    };
    if timeout_at(deadline, drained).await.is_err() {
        let busy = server.models.draining().join("', '");
        return Err(Error::unavailable(format!(
            "model '{busy}' was still busy when --exit-timeout-secs ran out"
        )));
    }
    if let Some(member) = member {
        member.finish().await;
    }
    // A response that names a tensor is not whole until that has been taken.
    let taken = async {
        while server.has_untaken_references() {
            sleep(Duration::from_millis(5)).await;
        }
    };
    let _ = timeout_at(deadline.min(Instant::now() + REFERENCE_GRACE), taken).await;
    server.close_references();
    if timeout_at(deadline, workers.close()).await.is_err() {
        tracing::warn!("closing connections that were still open when --exit-timeout-secs ran out");
    }
    Ok(())
}

struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    fn new() -> Result<Self> {
        let watch = |kind| {
            signal(kind)
                .map_err(|error| Error::internal(format!("cannot watch for signals: {error}")))
        };
        Ok(Self {
            terminate: watch(SignalKind::terminate())?,
            interrupt: watch(SignalKind::interrupt())?,
        })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}
