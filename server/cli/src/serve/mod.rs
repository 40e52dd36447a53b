//! `despina serve`: builds a server from its flags, starts it, and stops it at a signal.

mod cluster;
mod flags;
mod ports;
mod repositories;
mod shutdown;
mod summary;

use std::{sync::Arc, thread, time::Duration};

use despina_cluster::ChangeNotifier;
use despina_core::{Models, repository::Repository, settings::LogSettings, trace::TraceSettings};
use despina_net::threads::{NetworkThreads, run_on_this_thread};
use despina_telemetry::log;
use despina_tensor::{Error, Result};
use despina_v2::{References, Server};
use despina_web::Offload;
use tokio::task;

pub use self::flags::ServeFlags;
use self::{
    cluster::{ClusterConfig, ClusterMembership},
    flags::ControlModeFlag,
    ports::PortWiring,
    shutdown::StopSignals,
};
use crate::{allocator, loading::available_threads};

/// Runs a server until it is stopped.
pub fn run(flags: ServeFlags) -> Result<()> {
    let log = log::start_non_blocking(flags.log.options())?;
    flags.unsupported.report()?;
    flags.access.refuse_stray_keys(&flags.sources)?;
    // The clients of object stores and of trace collectors use rustls's default provider.
    let _ = Arc::unwrap_or_clone(despina_plane::pem::provider()).install_default();
    despina_core::set_return_memory_hook(allocator::return_memory_soon);
    let cpu_budget = flags.threads.map_or_else(available_threads, usize::from);
    run_on_this_thread(Box::pin(async {
        let changes = ChangeNotifier::default();
        let traces = flags.traces.start_exporters(&flags.id)?;
        let server = build_server(&flags, log, Arc::clone(&traces.settings), cpu_budget, &changes)?;
        let outcome = serve(&flags, Arc::new(server), cpu_budget, changes).await;
        traces.shut_down().await;
        outcome
    }))
}

/// Opens the repositories, and builds the state that the frontends act on. No model is loaded yet.
/// In a cluster, `changes` is told whenever a model comes or goes.
fn build_server(
    flags: &ServeFlags,
    log: Arc<LogSettings>,
    trace: Arc<TraceSettings>,
    cpu_budget: usize,
    changes: &ChangeNotifier,
) -> Result<Server> {
    let roots = repositories::open_roots(flags)?;
    let mode = repositories::control_mode(&flags.control)?;
    let on_change = flags.cluster.is_on().then(|| changes.notifier());
    let python_host = despina_python::RepositoryHandle::default();
    let loader = flags.loading.loader(
        cpu_budget,
        flags.limits.queue(),
        flags.control.model_load_retry_count,
        on_change,
        python_host.clone(),
    )?;
    let models = Arc::<Models>::default();
    let source_configs = repositories::source_configs(&flags.sources)?;
    let repository = Repository::open(roots, source_configs, mode, loader, Arc::clone(&models))?;
    python_host.attach(&repository);
    let references = References::start(
        despina_plane::ReferenceLimits {
            bytes: flags.limits.max_reference_bytes,
            lifetime: Duration::from_secs(flags.limits.reference_lifetime_secs),
        },
        flags.access.allow_reference_from.clone(),
        flags.tls.dialer()?,
    );
    Ok(Server {
        name: flags.id.clone(),
        repository,
        models,
        policy: flags.access.policy(),
        regions: Default::default(),
        exporters: Default::default(),
        references,
        log,
        trace,
        strict_readiness: flags.control.strict_readiness,
        offload: Arc::new(Offload::new(cpu_budget)),
        after_change: Default::default(),
        closed: Default::default(),
    })
}

/// Loads the models, opens the ports, and waits for a signal to stop.
async fn serve(
    flags: &ServeFlags,
    server: Arc<Server>,
    cpu_budget: usize,
    changes: ChangeNotifier,
) -> Result<()> {
    let mut signals = StopSignals::new()?;
    let cluster = ClusterConfig::from_flags(flags, cpu_budget)?;
    // The ports are bound now, so that a port in use is reported before a long load. They listen
    // only after the load, because some platforms take an open port to mean that a server is ready.
    let wiring = PortWiring::new(flags, &server)?;
    let mut ports = wiring.bind_client_ports()?;
    let joined = tokio::select! {
        joined = load_and_join(flags, &wiring, cluster, changes) => joined?,
        () = signals.next() => return Ok(()),
    };
    let (membership, data_plane) = joined.unzip();
    if let Some(data_plane) = data_plane {
        ports.insert(0, data_plane);
    }

    let threads = Arc::new(NetworkThreads::start(cpu_budget)?);
    let addresses = despina_net::listen(ports, &threads)?;
    if let Some(membership) = &membership {
        membership.announce(Arc::clone(&wiring.grpc)).await?;
    }
    summary::print_addresses(&addresses);
    if flags.control.model_control_mode == ControlModeFlag::Poll {
        start_polling(&server, Duration::from_secs(flags.control.repository_poll_secs.into()));
    }

    signals.next().await;
    let member = membership.as_ref().map(|membership| &*membership.member);
    let exit_timeout = Duration::from_secs(flags.exit_timeout_secs.into());
    tokio::select! {
        stopped = shutdown::stop(&server, &threads, member, exit_timeout) => stopped,
        () = signals.next() => Err(Error::unavailable("stopped at once by a second signal")),
    }
}

/// Loads the models. A server in a cluster also becomes a member, and gets its data plane's port.
async fn load_and_join(
    flags: &ServeFlags,
    wiring: &PortWiring<'_>,
    cluster: Option<ClusterConfig>,
    changes: ChangeNotifier,
) -> Result<Option<(ClusterMembership, despina_net::Port)>> {
    let Some(cluster) = cluster else {
        load_models(flags, wiring.server).await?;
        return Ok(None);
    };
    // NATS is reached before the models load, so that a wrong address is reported early.
    let connection = cluster.connect(flags).await?;
    if !flags.cluster.is_gateway() {
        load_models(flags, wiring.server).await?;
    }
    connection.join(wiring, changes).await.map(Some)
}

async fn load_models(flags: &ServeFlags, server: &Server) -> Result<()> {
    let repository = Arc::clone(&server.repository);
    let names = flags.control.load_model.clone();
    let threads = flags.control.model_load_thread_count.into();
    let loading = task::spawn_blocking(move || {
        repository.start(&names, threads)?;
        let only_ready = false;
        repository.index(only_ready)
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

/// Starts the thread that follows changes to the repositories, until the server stops.
fn start_polling(server: &Arc<Server>, interval: Duration) {
    let server = Arc::clone(server);
    thread::spawn(move || {
        thread::sleep(interval);
        while !server.models.is_closed() {
            server.repository.poll();
            thread::sleep(interval);
        }
    });
}
