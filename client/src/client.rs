use std::{fmt, sync::Arc, time::Duration};

use despina_bus::SequenceStep;
use despina_plane::{Connection, Descriptor, Dialer, Receiver};
use despina_proto as wire;
use despina_proto::grpc_inference_service_client::GrpcInferenceServiceClient;
use parking_lot::Mutex;
use tokio::{runtime::Handle, task::JoinSet, time::Instant};
use tonic::{
    Code, Status,
    metadata::{AsciiMetadataKey, AsciiMetadataValue},
};

use crate::{
    Builder, Error, ErrorKind, ModelEntry, ModelMetadata, Request, Response, Responses, Result,
    ServerMetadata,
    shared::{SharedResponses, SharedSender},
    transport::{Subject, Transport},
};

/// For what is done in the background after a drop.
pub(crate) const CLEAN_UP_TIME: Duration = Duration::from_secs(40);

type Service = GrpcInferenceServiceClient<Transport>;

/// A connection to a server. Clones share it, and any number of calls may be under way at once.
#[derive(Clone)]
pub struct Client(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    /// `None` once it is closed.
    transport: Mutex<Option<Transport>>,
    authorization: Option<AsciiMetadataValue>,
    timeout: Option<Duration>,
    pub receiver: Arc<Receiver>,
    runtime: Handle,
    chores: Mutex<JoinSet<()>>,
}

impl Client {
    /// Connects to a server's gRPC port, given as `http://HOST:PORT`, `https://HOST:PORT` or `HOST:PORT`;
    /// or to a Despina cluster's NATS, given as `nats://HOST:PORT` or `tls://HOST:PORT`.
    pub async fn connect(url: &str) -> Result<Self> {
        Self::builder(url).connect().await
    }

    /// For a connection with a key, a deadline or certificates.
    pub fn builder(url: &str) -> Builder {
        Builder::new(url)
    }

    pub(crate) fn over(
        transport: Transport,
        key: Option<String>,
        timeout: Option<Duration>,
        dialer: Dialer,
    ) -> Result<Self> {
        let authorization = key.map(|key| format!("Bearer {key}").parse()).transpose();
        let mut authorization: Option<AsciiMetadataValue> =
            authorization.map_err(|_| Error::invalid("an API key must be visible ASCII"))?;
        authorization.iter_mut().for_each(|value| value.set_sensitive(true));
        Ok(Self(Arc::new(Shared {
            transport: Mutex::new(Some(transport)),
            authorization,
            timeout,
            receiver: Receiver::new(usize::MAX, dialer),
            runtime: Handle::current(),
            chores: Mutex::default(),
        })))
    }

    /// Waits until the server has heard of each region and reference that was dropped, and then
    /// refuses new calls on every clone. Those that are under way go on.
    pub async fn close(self) {
        let mut chores = std::mem::take(&mut *self.0.chores.lock());
        while chores.join_next().await.is_some() {}
        self.0.transport.lock().take();
    }

    /// Whether the server is running.
    pub async fn is_live(&self) -> Result<bool> {
        Ok(self
            .call(wire::ServerLiveRequest {}, async |mut to, it| to.server_live(it).await)
            .await?
            .live)
    }

    /// Whether the server should be sent requests.
    pub async fn is_ready(&self) -> Result<bool> {
        Ok(self
            .call(wire::ServerReadyRequest {}, async |mut to, it| to.server_ready(it).await)
            .await?
            .ready)
    }

    /// Whether the server serves that version of a model, or with `None`, any version.
    pub async fn is_model_ready(&self, name: &str, version: Option<u64>) -> Result<bool> {
        let request = wire::ModelReadyRequest { name: name.to_owned(), version: spell(version) };
        match self
            .call(request, async |mut to, it| to.model_ready(about(it, name, version)).await)
            .await
        {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            answer => Ok(answer?.ready),
        }
    }

    pub async fn metadata(&self) -> Result<ServerMetadata> {
        let answer = self
            .call(wire::ServerMetadataRequest {}, async |mut to, it| to.server_metadata(it).await)
            .await?;
        Ok(ServerMetadata {
            name: answer.name,
            version: answer.version,
            extensions: answer.extensions,
        })
    }

    /// With `None`, of the version that the server prefers.
    pub async fn model_metadata(&self, name: &str, version: Option<u64>) -> Result<ModelMetadata> {
        let request = wire::ModelMetadataRequest { name: name.to_owned(), version: spell(version) };
        ModelMetadata::read(
            self.call(request, async |mut to, it| {
                to.model_metadata(about(it, name, version)).await
            })
            .await?,
        )
    }

    /// Not part of the stable interface, since its type is not.
    #[doc(hidden)]
    pub async fn model_config(
        &self,
        name: &str,
        version: Option<u64>,
    ) -> Result<wire::ModelConfig> {
        let request = wire::ModelConfigRequest { name: name.to_owned(), version: spell(version) };
        Ok(self
            .call(request, async |mut to, it| to.model_config(about(it, name, version)).await)
            .await?
            .config
            .unwrap_or_default())
    }

    /// Every version of every model that the server knows, loaded or not.
    pub async fn models(&self) -> Result<Vec<ModelEntry>> {
        if let Transport::Nats(cluster) = self.transport()? {
            return cluster.models().await;
        }
        let answer = self.call(wire::RepositoryIndexRequest::default(), async |mut to, it| {
            to.repository_index(it).await
        });
        Ok(answer.await?.models.into_iter().map(ModelEntry::read).collect())
    }

    /// Loads or reloads a model, and waits for that. The server must be in explicit mode.
    pub async fn load(&self, name: &str) -> Result<()> {
        self.require_one_server("loading")?;
        let request =
            wire::RepositoryModelLoadRequest { model_name: name.to_owned(), ..Default::default() };
        self.call(request, async |mut to, it| to.repository_model_load(it).await).await.map(drop)
    }

    pub async fn unload(&self, name: &str) -> Result<()> {
        self.require_one_server("unloading")?;
        let request = wire::RepositoryModelUnloadRequest {
            model_name: name.to_owned(),
            ..Default::default()
        };
        self.call(request, async |mut to, it| to.repository_model_unload(it).await).await.map(drop)
    }

    /// For a model that gives exactly one response.
    pub async fn infer(&self, request: Request) -> Result<Response> {
        let timeout = request.timeout.or(self.0.timeout);
        let route = Route::of(&request)?;
        let (message, mut held) = self.lighten(request).await?.encode(self)?;
        let answer = self
            .call_within(timeout, message, async |mut to, it| to.model_infer(route.mark(it)).await)
            .await?;
        Response::read(self, answer, &mut held, true)
    }

    /// For any model, and above all one that gives many responses. The deadline is for the whole stream.
    ///
    /// ```no_run
    /// # use despina_client::{Client, Request, Tensor};
    /// # async fn example(client: Client) -> despina_client::Result<()> {
    /// let request = Request::new("chat")
    ///     .input("text_input", Tensor::from_strings(["Monday, Tuesday,"])?)
    ///     .input("stream", despina_client::ndarray::array![true]);
    /// let mut responses = client.stream(request).await?;
    /// while let Some(mut response) = responses.next().await? {
    ///     if response.has("text_output") {
    ///         print!("{}", response.take("text_output").await?.strings()?[0]);
    ///     }
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub async fn stream(&self, request: Request) -> Result<Responses> {
        let timeout = request.timeout.or(self.0.timeout);
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let route = Route::of(&request)?;
        let (message, held) = self.lighten(request).await?.encode_for_stream(self)?;
        let mut request = route.mark(self.wrap(futures_util::stream::iter([message]), timeout));
        // So that a failure has a status code, and not only a text.
        request.metadata_mut().insert("triton_grpc_error", AsciiMetadataValue::from_static("true"));
        let mut service = self.service()?;
        let stream = until(deadline, service.model_stream_infer(request)).await?.into_inner();
        Ok(Responses::new(self.clone(), stream, held, deadline))
    }

    /// A stream for any number of requests, which the server takes in order. Their tensors must be
    /// in-band, and their headers are those of `like`. The call begins once the future is polled.
    #[doc(hidden)]
    pub fn shared_stream(
        &self,
        like: &Request,
    ) -> Result<(SharedSender, impl Future<Output = Result<SharedResponses>> + Send + use<>)> {
        self.require_one_server("a shared stream")?;
        let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel();
        let messages = futures_util::stream::poll_fn(move |context| receiver.poll_recv(context));
        let mut request = Route::of(like)?.mark(self.wrap(messages, None));
        request
            .metadata_mut()
            .insert(despina_plane::STATUS_CODE, AsciiMetadataValue::from_static("true"));
        let (client, mut service) = (self.clone(), self.service()?);
        Ok((SharedSender { client: self.clone(), sender }, async move {
            let stream = until(None, service.model_stream_infer(request)).await?.into_inner();
            Ok(SharedResponses { client, stream })
        }))
    }

    pub(crate) async fn call<M, T, F>(
        &self,
        message: M,
        method: impl FnOnce(Service, tonic::Request<M>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<tonic::Response<T>, Status>>,
    {
        self.call_within(self.0.timeout, message, method).await
    }

    pub(crate) async fn call_within<M, T, F>(
        &self,
        timeout: Option<Duration>,
        message: M,
        method: impl FnOnce(Service, tonic::Request<M>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<tonic::Response<T>, Status>>,
    {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        Ok(until(deadline, method(self.service()?, self.wrap(message, timeout)))
            .await?
            .into_inner())
    }

    fn transport(&self) -> Result<Transport> {
        self.0.transport.lock().clone().ok_or_else(|| Error::invalid("the client has been closed"))
    }

    pub(crate) fn owner_of(&self, descriptor: &Descriptor) -> Result<Connection> {
        match self.transport()? {
            Transport::Direct(channel) => Ok(Connection(channel)),
            Transport::Nats(_) => {
                let _runtime = self.0.runtime.enter();
                self.0.receiver.connect(descriptor).map_err(Error::of)
            }
        }
    }

    /// Over NATS, each call may reach another member.
    pub(crate) fn require_one_server(&self, what: &str) -> Result<()> {
        match self.transport()? {
            Transport::Direct(_) => Ok(()),
            Transport::Nats(_) => Err(Error::new(
                ErrorKind::Unsupported,
                format!(
                    "{what} is for one server, and not for a cluster; connect to its gRPC port"
                ),
            )),
        }
    }

    async fn lighten(&self, request: Request) -> Result<Request> {
        match self.transport()? {
            Transport::Direct(_) => Ok(request),
            Transport::Nats(cluster) => cluster.lighten(request).await,
        }
    }

    /// Runs in the background, for a drop. [`Self::close`] waits for it.
    pub(crate) fn later(&self, chore: impl Future<Output = ()> + Send + 'static) {
        let mut chores = self.0.chores.lock();
        while chores.try_join_next().is_some() {}
        chores.spawn_on(
            async { _ = tokio::time::timeout(CLEAN_UP_TIME, chore).await },
            &self.0.runtime,
        );
    }

    fn service(&self) -> Result<Service> {
        Ok(Service::new(self.transport()?).max_decoding_message_size(i32::MAX as usize))
    }

    fn wrap<M>(&self, message: M, timeout: Option<Duration>) -> tonic::Request<M> {
        // The header has eight digits, and tonic panics beyond them.
        const LONGEST: Duration = Duration::from_secs(99_999_999);
        let mut request = tonic::Request::new(message);
        timeout.into_iter().for_each(|timeout| request.set_timeout(timeout.min(LONGEST)));
        if let Some(value) = &self.0.authorization {
            request.metadata_mut().insert("authorization", value.clone());
        }
        request
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.chores.get_mut().detach_all();
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}

/// What decides the member that takes an inference over NATS, and the request's own headers.
struct Route(Subject, Option<SequenceStep>, Vec<(AsciiMetadataKey, AsciiMetadataValue)>);

impl Route {
    fn of(request: &Request) -> Result<Self> {
        let is_set = |flag: &str| request.parameters.get(flag).is_some_and(|value| *value == true);
        let sequence = request.parameters.get("sequence_id").map(|id| SequenceStep {
            id: id.to_string(),
            starts: is_set("sequence_start"),
            ends: is_set("sequence_end"),
        });
        let headers = request.headers.iter().map(|(name, value)| {
            let header = name.parse().ok().zip(value.parse().ok());
            header.ok_or_else(|| Error::invalid(format!("header {name:?} is not plain ASCII text")))
        });
        let headers = headers.collect::<Result<_>>()?;
        Ok(Self(Subject(request.model.clone(), request.version), sequence, headers))
    }

    fn mark<M>(&self, request: tonic::Request<M>) -> tonic::Request<M> {
        let mut request = about(request, &self.0.0, self.0.1);
        for (name, value) in self.2.iter().cloned() {
            request.metadata_mut().append(name, value);
        }
        self.1.iter().for_each(|it| _ = request.extensions_mut().insert(it.clone()));
        request
    }
}

fn about<M>(
    mut request: tonic::Request<M>,
    model: &str,
    version: Option<u64>,
) -> tonic::Request<M> {
    request.extensions_mut().insert(Subject(model.to_owned(), version));
    request
}

async fn until<T>(
    deadline: Option<Instant>,
    call: impl Future<Output = Result<T, Status>>,
) -> Result<T> {
    let outcome = match deadline {
        Some(deadline) => {
            tokio::time::timeout_at(deadline, call).await.map_err(|_| Error::timed_out())?
        }
        None => call.await,
    };
    outcome.map_err(|status| failure(status, deadline))
}

/// A server may reset a call whose deadline has passed, a moment before our own timer fires.
pub(crate) fn failure(status: Status, deadline: Option<Instant>) -> Error {
    match deadline {
        Some(deadline)
            if status.code() == Code::Cancelled
                && Instant::now() + Duration::from_millis(5) >= deadline =>
        {
            Error::timed_out()
        }
        _ => Error::of_status(status),
    }
}

pub(crate) fn spell(version: Option<u64>) -> String {
    version.map(|version| version.to_string()).unwrap_or_default()
}
