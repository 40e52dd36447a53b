//! One process's part in a cluster, from joining to leaving.

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use despina_bus::{
    Bus, Card, NatsOptions, Role,
    tunnel::{CallHandler, Listener},
};
use despina_core::Models;
use despina_plane::{DataPlaneService, Receiver, ReferenceOwner};
use despina_proto::cluster::worker_server::{SERVICE_NAME, WorkerServer};
use despina_tensor::{ErrorKind, Result};
use futures_util::future::LocalBoxFuture;
use http::{Request, Response};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};
use tonic::{
    Status,
    body::Body,
    codegen::{BoxFuture, Service, StdError},
};

use crate::{
    changes::ChangeNotifier,
    gateway::Gateway,
    link::TOKEN_HEADER,
    secret::Secret,
    settings::MemberSettings,
    worker::{Worker, WorkerService},
};

/// How long a starting gateway waits for workers' reports, and a stopping member for its calls over
/// NATS.
const GRACE_PERIOD: Duration = Duration::from_secs(5);

/// This process, as a worker or a gateway of a cluster.
pub struct ClusterMember {
    bus: Bus,
    card: Card,
    secret: Arc<Secret>,
    /// Whether the secret is shared through NATS, because none was given.
    shares_secret: bool,
    models: Arc<Models>,
    owner: Arc<ReferenceOwner>,
    kind: MemberKind,
    /// The loops that announce this member and renew its registration.
    tasks: parking_lot::Mutex<JoinSet<()>>,
    /// Takes the calls that clients send over NATS, once the member has been announced.
    listener: std::sync::OnceLock<Listener>,
}

/// The half of this crate that a member runs.
enum MemberKind {
    Worker(Arc<Worker>),
    Gateway(Arc<Gateway>),
}

impl ClusterMember {
    /// Waits for NATS for as long as it takes, unless NATS refuses us.
    pub async fn connect(options: &NatsOptions) -> Result<Bus> {
        retry_while_unavailable(async || options.connect().await).await
    }

    /// Starts a member whose data plane is at `address`. Other members do not know of it before
    /// [`Self::announce`].
    pub async fn new(
        bus: Bus,
        settings: MemberSettings,
        address: String,
        models: Arc<Models>,
        (owner, receiver): (Arc<ReferenceOwner>, Arc<Receiver>),
        changes: ChangeNotifier,
    ) -> Result<Arc<Self>> {
        let secret = Arc::new(match &settings.secret {
            Some(given) => Secret::new(given),
            None => {
                let ours =
                    [(); 2].map(|()| format!("{:032x}", despina_plane::random_id())).concat();
                // If another member has stored its secret first, that one is returned.
                let share = async || bus.share_secret(ours.as_bytes()).await;
                Secret::new(&retry_while_unavailable(share).await?)
            }
        });
        let id = despina_plane::random_id() as u64;
        let kind = match settings.role {
            Role::Gateway => {
                let models = Arc::clone(&models);
                let secret = Arc::clone(&secret);
                let dialer = receiver.dialer.clone();
                MemberKind::Gateway(Gateway::new(id, &settings, models, secret, dialer))
            }
            _ => MemberKind::Worker(Worker::new(
                address.clone(),
                Arc::clone(&models),
                Arc::clone(&owner),
                receiver,
                changes,
                settings.stall_timeout,
            )),
        };
        let card = Card {
            id,
            name: settings.name,
            role: settings.role,
            address,
            signature: String::new(),
            models: Vec::new(),
            has_rejoined: false,
        };
        let member = Self {
            bus,
            card,
            secret,
            shares_secret: settings.secret.is_none(),
            models,
            owner,
            kind,
            tasks: Default::default(),
            listener: Default::default(),
        };
        member.start().await?;
        Ok(Arc::new(member))
    }

    /// Starts the tasks of the member's role. The future is boxed so that those tasks are compiled
    /// in this crate, and not in `despina-cli`, which is optimised for size.
    fn start(&self) -> LocalBoxFuture<'_, Result<()>> {
        Box::pin(async move {
            match &self.kind {
                MemberKind::Gateway(gateway) => gateway.start(&self.bus, GRACE_PERIOD).await?,
                MemberKind::Worker(worker) => worker.start().await,
            }
            Ok(())
        })
    }

    pub fn name(&self) -> &str {
        &self.card.name
    }

    /// Returns the members that NATS knows of, and that hold the cluster's secret.
    pub async fn members(&self) -> Result<Vec<Card>> {
        let mut cards = self.bus.members().await?;
        cards.retain(|card| self.secret.token_for(card).is_some());
        Ok(cards)
    }

    /// Joins the cluster. `handle` answers the gRPC calls that clients send over NATS.
    pub async fn announce(self: &Arc<Self>, handle: CallHandler) -> Result<()> {
        let _ = self.listener.set(Listener::start(&self.bus, self.card.id, handle).await?);
        if let Err(error) = self.bus.register(self.card()).await {
            tracing::warn!("clients that use NATS cannot find this member yet: {error}");
        }
        let mut tasks = self.tasks.lock();
        // These are two tasks, so that a slow JetStream does not hold up the announcements.
        let member = Arc::clone(self);
        tasks.spawn(repeat_at_card_interval(self.bus.clone(), move || {
            let member = Arc::clone(&member);
            async move { member.bus.announce(member.card()).await }
        }));
        let member = Arc::clone(self);
        tasks.spawn(repeat_at_card_interval(self.bus.clone(), move || {
            let member = Arc::clone(&member);
            async move { member.renew_registration().await }
        }));
        Ok(())
    }

    async fn renew_registration(&self) -> Result<()> {
        let mut shared = Ok(());
        // A NATS that has come back empty may hold another secret, which the card must be signed
        // with.
        if self.shares_secret {
            match self.bus.share_secret(&self.secret.latest()).await {
                Ok(stored) => self.secret.adopt(&stored),
                Err(error) => shared = Err(error),
            }
        }
        self.bus.register(self.card()).await.and(shared)
    }

    /// After a load or an unload, returns once requests through a gateway can no longer reach the
    /// old model.
    pub async fn wait_until_unloads_apply(&self) {
        if let MemberKind::Worker(worker) = &self.kind {
            worker.wait_until_unloads_apply().await;
        }
    }

    /// Leaves the cluster, once the member's models have been closed. Accepted requests go on.
    pub async fn leave(&self) {
        if let Some(listener) = self.listener.get() {
            listener.stop_accepting();
        }
        self.tasks.lock().abort_all();
        let deregistering = tokio::time::timeout(Card::INTERVAL, self.bus.deregister(self.card.id));
        match &self.kind {
            MemberKind::Worker(worker) => _ = tokio::join!(deregistering, worker.leave()),
            MemberKind::Gateway(_) => _ = deregistering.await,
        }
    }

    /// Waits until NATS has the last answers, once the member's models have finished.
    pub async fn finish(&self) {
        let deadline = Instant::now() + GRACE_PERIOD;
        while self.listener.get().is_some_and(|listener| !listener.is_idle())
            && Instant::now() < deadline
        {
            sleep(Duration::from_millis(5)).await;
        }
        self.bus.flush().await;
    }

    /// Serves a call on the data plane's port, which takes a reference's id or a member's token.
    pub fn handle<B>(&self, request: Request<B>) -> BoxFuture<Response<Body>, Infallible>
    where
        B: http_body::Body<Data = Bytes, Error: Into<StdError> + Send> + Send + 'static,
    {
        let service = request.uri().path().split('/').nth(1).unwrap_or_default();
        let token = request.headers().get(TOKEN_HEADER).and_then(|token| token.to_str().ok());
        let is_member = || token.is_some_and(|token| self.secret.admits(self.card.id, token));
        match (service, &self.kind) {
            (DataPlaneService::NAME, _)
                if DataPlaneService::admits(&self.owner, request.headers()) =>
            {
                DataPlaneService::server(Arc::clone(&self.owner)).call(request)
            }
            (SERVICE_NAME, MemberKind::Worker(worker)) if is_member() => {
                let server = WorkerServer::new(WorkerService(Arc::clone(worker)));
                server.max_decoding_message_size(usize::MAX).call(request)
            }
            _ => {
                let status = Status::unauthenticated(
                    "this port takes only a reference's id or the cluster's secret; clients call the gRPC port",
                );
                Box::pin(std::future::ready(Ok(status.into_http())))
            }
        }
    }

    /// Returns the member's signed card, with its current models.
    fn card(&self) -> Card {
        let models =
            self.models.all().into_iter().map(|model| (model.name().to_string(), model.version()));
        let has_rejoined =
            self.bus.reconnected_at().is_some_and(|at| at.elapsed() < Card::LIFETIME);
        let mut card = Card { models: models.collect(), has_rejoined, ..self.card.clone() };
        self.secret.sign(&mut card);
        card
    }
}

/// Runs `work` for ever, with a pause between rounds. A round begins at once when NATS has come
/// back, since what was asked meanwhile may get no answer.
async fn repeat_at_card_interval<F: Future<Output = Result<()>>>(bus: Bus, work: impl Fn() -> F) {
    loop {
        let working = work();
        let round = async {
            if let Err(error) = working.await {
                tracing::debug!("{error}");
            }
            sleep(Card::INTERVAL).await;
        };
        tokio::select! {
            biased;
            () = bus.reconnection() => {}
            () = round => {}
        }
    }
}

/// Repeats an attempt until NATS is there, since members and NATS may start in any order.
async fn retry_while_unavailable<T>(attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    let mut warned: Option<Instant> = None;
    loop {
        match attempt().await {
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                if warned.is_none_or(|warned| warned.elapsed() > 2 * GRACE_PERIOD) {
                    tracing::warn!("{error}; trying again");
                    warned = Some(Instant::now());
                }
                sleep(Duration::from_millis(250)).await;
            }
            outcome => return outcome,
        }
    }
}
