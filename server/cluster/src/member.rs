//! One process's part in a cluster, from joining to leaving.

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use despina_bus::{Bus, Card, Options, Role, tunnel::Listener};
use despina_core::kv_events::OnChange;
use despina_core::{Models, scheduler::QueueLimits};
use despina_plane::{Owner, Receiver, Service as Plane};
use despina_proto::cluster::worker_server::{SERVICE_NAME, WorkerServer};
use despina_tensor::{ErrorKind, Result};
use http::{Request, Response};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, sleep},
};
use tonic::{
    Status,
    body::Body,
    codegen::{BoxFuture, Service, StdError},
};

use crate::{
    gateway::Gateway,
    link::TOKEN_HEADER,
    router::Policy,
    secret::Secret,
    worker::{self, Worker},
};

/// For each of a few things that wait at the start or the end.
const GRACE: Duration = Duration::from_secs(5);

pub struct Settings {
    pub name: String,
    pub role: Role,
    /// Without one, members share a generated one through NATS.
    pub secret: Option<Vec<u8>>,
    pub policy: Policy,
    /// The fewest uncached tokens for which a prompt goes to a prefill worker.
    pub prefill_threshold: usize,
    /// How long a worker's model may leave all its requests unanswered before gateways avoid it.
    pub stall_timeout: Duration,
    pub limits: QueueLimits,
    pub threads: usize,
}

/// Tells a worker's gateways that there is news.
#[derive(Clone, Default)]
pub struct Changes(pub(crate) watch::Sender<()>);

impl Changes {
    pub fn notifier(&self) -> OnChange {
        let changes = self.clone();
        Arc::new(move || changes.notify())
    }

    pub(crate) fn notify(&self) {
        self.0.send_replace(());
    }
}

pub struct Member {
    bus: Bus,
    card: Card,
    secret: Arc<Secret>,
    shares_secret: bool,
    models: Arc<Models>,
    owner: Arc<Owner>,
    part: Part,
    tasks: parking_lot::Mutex<JoinSet<()>>,
    listener: std::sync::OnceLock<Listener>,
}

enum Part {
    Worker(Arc<Worker>),
    Gateway(Arc<Gateway>),
}

impl Member {
    /// Waits for NATS for as long as it takes, unless NATS refuses us.
    pub async fn connect(options: &Options) -> Result<Bus> {
        persist(async || options.connect().await).await
    }

    /// `address` is its data plane's. Nobody knows of it before [`Self::announce`].
    pub async fn new(
        bus: Bus,
        settings: Settings,
        address: String,
        models: Arc<Models>,
        (owner, receiver): (Arc<Owner>, Arc<Receiver>),
        changes: Changes,
    ) -> Result<Arc<Self>> {
        let secret = Arc::new(match &settings.secret {
            Some(given) => Secret::new(given),
            None => {
                let ours =
                    [(); 2].map(|()| format!("{:032x}", despina_plane::random_id())).concat();
                Secret::new(&persist(async || bus.share_secret(ours.as_bytes()).await).await?)
            }
        });
        let (id, name, role) =
            (despina_plane::random_id() as u64, settings.name.clone(), settings.role);
        let part = match role {
            Role::Gateway => {
                let (models, secret) = (Arc::clone(&models), Arc::clone(&secret));
                Part::Gateway(Gateway::new(id, &settings, models, secret, receiver.dialer.clone()))
            }
            _ => Part::Worker(Worker::new(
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
            name,
            role,
            address,
            signature: String::new(),
            models: Vec::new(),
            has_rejoined: false,
        };
        let (shares_secret, (tasks, listener)) = (settings.secret.is_none(), Default::default());
        let member =
            Self { bus, card, secret, shares_secret, models, owner, part, tasks, listener };
        match &member.part {
            Part::Gateway(gateway) => gateway.start(&member.bus, GRACE).await?,
            Part::Worker(worker) => worker.start().await,
        }
        Ok(Arc::new(member))
    }

    pub fn name(&self) -> &str {
        &self.card.name
    }

    /// Those that NATS knows of, and that hold the cluster's secret.
    pub async fn members(&self) -> Result<Vec<Card>> {
        let mut cards = self.bus.members().await?;
        cards.retain(|card| self.secret.token_for(card).is_some());
        Ok(cards)
    }

    /// Joins. `handle` answers the gRPC calls that clients send over NATS.
    pub async fn announce<F: Future<Output = Response<Body>> + Send + 'static>(
        self: &Arc<Self>,
        handle: impl Fn(Request<http_body_util::Full<Bytes>>) -> F + Send + 'static,
    ) -> Result<()> {
        let _ = self.listener.set(Listener::start(&self.bus, self.card.id, handle).await?);
        if let Err(error) = self.bus.enrol(&self.card()).await {
            tracing::warn!("clients that use NATS cannot find this member yet: {error}");
        }
        let mut tasks = self.tasks.lock();
        // Apart, so that a slow JetStream does not hold up the announcements.
        let member = Arc::clone(self);
        tasks.spawn(repeat(self.bus.clone(), move || {
            let member = Arc::clone(&member);
            async move { member.bus.announce(member.card()).await }
        }));
        let member = Arc::clone(self);
        tasks.spawn(repeat(self.bus.clone(), move || {
            let member = Arc::clone(&member);
            async move { member.renew_enrolment().await }
        }));
        Ok(())
    }

    async fn renew_enrolment(&self) -> Result<()> {
        let mut shared = Ok(());
        // A NATS that has come back empty may hold another secret, which the card must be signed with.
        if self.shares_secret {
            let stored = self.bus.share_secret(&self.secret.latest()).await;
            shared = stored.map(|secret| self.secret.adopt(&secret));
        }
        self.bus.enrol(&self.card()).await.and(shared)
    }

    /// After a load or an unload, returns once requests through a gateway can no longer reach the old model.
    pub async fn settle(&self) {
        if let Part::Worker(worker) = &self.part {
            worker.settle().await;
        }
    }

    /// Once its models have been closed. Requests that were accepted go on.
    pub async fn leave(&self) {
        self.listener.get().into_iter().for_each(Listener::turn_away);
        self.tasks.lock().abort_all();
        let resigning = tokio::time::timeout(Card::INTERVAL, self.bus.resign(self.card.id));
        match &self.part {
            Part::Worker(worker) => _ = tokio::join!(resigning, worker.leave()),
            Part::Gateway(_) => _ = resigning.await,
        }
    }

    /// Once its models have finished, waits until NATS has their answers.
    pub async fn finish(&self) {
        let deadline = Instant::now() + GRACE;
        while self.listener.get().is_some_and(|it| !it.is_idle()) && Instant::now() < deadline {
            sleep(Duration::from_millis(5)).await;
        }
        self.bus.flush().await;
    }

    /// Serves the data plane's port.
    pub fn handle<B>(&self, request: Request<B>) -> BoxFuture<Response<Body>, Infallible>
    where
        B: http_body::Body<Data = Bytes, Error: Into<StdError> + Send> + Send + 'static,
    {
        let service = request.uri().path().split('/').nth(1).unwrap_or_default();
        let token = request.headers().get(TOKEN_HEADER).and_then(|token| token.to_str().ok());
        let is_member = || token.is_some_and(|token| self.secret.admits(self.card.id, token));
        match (service, &self.part) {
            (Plane::NAME, _) if Plane::admits(&self.owner, request.headers()) => {
                Plane::server(Arc::clone(&self.owner)).call(request)
            }
            (SERVICE_NAME, Part::Worker(worker)) if is_member() => {
                let server = WorkerServer::new(worker::Service(Arc::clone(worker)));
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

    fn card(&self) -> Card {
        let models = self.models.all().into_iter().map(|it| (it.name().to_string(), it.version()));
        let has_rejoined =
            self.bus.reconnected_at().is_some_and(|at| at.elapsed() < Card::LIFETIME);
        let mut card = Card { models: models.collect(), has_rejoined, ..self.card.clone() };
        self.secret.sign(&mut card);
        card
    }
}

/// Begins again at once when NATS has come back, since what was asked meanwhile may get no answer.
async fn repeat<F: Future<Output = Result<()>>>(bus: Bus, work: impl Fn() -> F) {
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

/// Members and NATS start in any order.
async fn persist<T>(attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    let mut warned: Option<Instant> = None;
    loop {
        match attempt().await {
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                if warned.is_none_or(|warned| warned.elapsed() > 2 * GRACE) {
                    tracing::warn!("{error}; trying again");
                    warned = Some(Instant::now());
                }
                sleep(Duration::from_millis(250)).await;
            }
            outcome => return outcome,
        }
    }
}
