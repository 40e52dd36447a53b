//! The [`Client`], with one method for each call of the KServe v2 protocol.

use std::{fmt, sync::Arc, time::Duration};

use despina_plane::{Connection, Descriptor, Dialer, Receiver};
use despina_proto as wire;
use despina_proto::grpc_inference_service_client::GrpcInferenceServiceClient;
use parking_lot::Mutex;
use tokio::{runtime::Handle, task::JoinSet};
use tonic::{Status, metadata::AsciiMetadataValue};

use crate::{
    Builder, Error, ErrorKind, ModelEntry, ModelMetadata, Request, Response, Responses, Result,
    ServerMetadata,
    call::{CallMetadata, deadline_after, with_deadline, with_target},
    request::version_string,
    shared::{SharedResponses, SharedSender},
    transport::Transport,
};

/// How long a background task may take to unregister a region or release a reference.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(40);

type GrpcClient = GrpcInferenceServiceClient<Transport>;

/// A connection to one inference server, or to a Despina cluster.
///
/// Clones are cheap and share the connection, and any number of calls may be under way at once.
/// Call [`close`](Self::close) before the program ends, so that the server learns of the regions
/// and references that were dropped.
#[derive(Clone)]
pub struct Client(pub(crate) Arc<ClientState>);

/// What all clones of a client share.
pub(crate) struct ClientState {
    /// The transport, or `None` once the client is closed.
    transport: Mutex<Option<Transport>>,
    /// The value of each call's `authorization` header.
    authorization: Option<AsciiMetadataValue>,
    /// The timeout of a call that has none of its own.
    timeout: Option<Duration>,
    /// Takes the outputs that come by reference.
    pub receiver: Arc<Receiver>,
    /// Runs the cleanup tasks, since a drop may happen on a thread that has no runtime.
    runtime: Handle,
    cleanup_tasks: Mutex<JoinSet<()>>,
}

impl Client {
    /// Connects with the default settings. [`Builder::connect`] lists the errors.
    ///
    /// | `url` | Connects to |
    /// |---|---|
    /// | `HOST:PORT` or `http://HOST:PORT` | A server's gRPC port |
    /// | `https://HOST:PORT` | A server's gRPC port, with TLS |
    /// | `nats://HOST:PORT` | A Despina cluster's NATS |
    /// | `tls://HOST:PORT` | A Despina cluster's NATS, with TLS |
    pub async fn connect(url: &str) -> Result<Self> {
        Self::builder(url).connect().await
    }

    /// Returns a builder for a client with an API key, a timeout or certificates. `url` is as for
    /// [`connect`](Self::connect).
    pub fn builder(url: &str) -> Builder {
        Builder::new(url)
    }

    pub(crate) fn new(
        transport: Transport,
        key: Option<String>,
        timeout: Option<Duration>,
        dialer: Dialer,
    ) -> Result<Self> {
        let authorization = key.map(|key| format!("Bearer {key}").parse()).transpose();
        let mut authorization: Option<AsciiMetadataValue> =
            authorization.map_err(|_| Error::invalid("an API key must be visible ASCII"))?;
        if let Some(value) = &mut authorization {
            value.set_sensitive(true);
        }
        Ok(Self(Arc::new(ClientState {
            transport: Mutex::new(Some(transport)),
            authorization,
            timeout,
            receiver: Receiver::new(usize::MAX, dialer),
            runtime: Handle::current(),
            cleanup_tasks: Mutex::default(),
        })))
    }

    /// Closes this client and all its clones.
    ///
    /// It first waits until the server has been told of each [`Region`](crate::Region) and
    /// [`Reference`](crate::Reference) that was dropped. After that, new calls fail. Calls that are
    /// already under way go on.
    pub async fn close(self) {
        let mut cleanup_tasks = std::mem::take(&mut *self.0.cleanup_tasks.lock());
        while cleanup_tasks.join_next().await.is_some() {}
        self.0.transport.lock().take();
    }

    /// Returns whether the server is running.
    pub async fn is_live(&self) -> Result<bool> {
        let request = wire::ServerLiveRequest {};
        let response =
            self.call(request, async |mut grpc, request| grpc.server_live(request).await).await?;
        Ok(response.live)
    }

    /// Returns whether the server is ready for inference requests.
    pub async fn is_ready(&self) -> Result<bool> {
        let request = wire::ServerReadyRequest {};
        let response =
            self.call(request, async |mut grpc, request| grpc.server_ready(request).await).await?;
        Ok(response.ready)
    }

    /// Returns whether the server serves that version of a model, or any version if `version` is
    /// `None`. A model that the server does not know is not ready, which is no error.
    pub async fn is_model_ready(&self, name: &str, version: Option<u64>) -> Result<bool> {
        let request =
            wire::ModelReadyRequest { name: name.to_owned(), version: version_string(version) };
        let call = self.call(request, async |mut grpc, request| {
            grpc.model_ready(with_target(request, name, version)).await
        });
        match call.await {
            Ok(response) => Ok(response.ready),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Returns the server's name, its version, and the protocol extensions that it supports.
    pub async fn metadata(&self) -> Result<ServerMetadata> {
        let request = wire::ServerMetadataRequest {};
        let response = self
            .call(request, async |mut grpc, request| grpc.server_metadata(request).await)
            .await?;
        Ok(ServerMetadata {
            name: response.name,
            version: response.version,
            extensions: response.extensions,
        })
    }

    /// Returns a model's inputs and outputs. If `version` is `None`, the server chooses a version.
    pub async fn model_metadata(&self, name: &str, version: Option<u64>) -> Result<ModelMetadata> {
        let request =
            wire::ModelMetadataRequest { name: name.to_owned(), version: version_string(version) };
        let call = self.call(request, async |mut grpc, request| {
            grpc.model_metadata(with_target(request, name, version)).await
        });
        ModelMetadata::decode(call.await?)
    }

    /// Returns a model's config. The result is a generated protobuf type that may change, so this
    /// method is not part of the stable interface.
    #[doc(hidden)]
    pub async fn model_config(
        &self,
        name: &str,
        version: Option<u64>,
    ) -> Result<wire::ModelConfig> {
        let request =
            wire::ModelConfigRequest { name: name.to_owned(), version: version_string(version) };
        let call = self.call(request, async |mut grpc, request| {
            grpc.model_config(with_target(request, name, version)).await
        });
        Ok(call.await?.config.unwrap_or_default())
    }

    /// Lists every version of every model in the server's repositories, loaded or not. For a
    /// cluster, it lists the versions that some member serves.
    pub async fn models(&self) -> Result<Vec<ModelEntry>> {
        if let Transport::Nats(cluster) = self.transport()? {
            return cluster.models().await;
        }
        let request = wire::RepositoryIndexRequest::default();
        let response = self
            .call(request, async |mut grpc, request| grpc.repository_index(request).await)
            .await?;
        Ok(response.models.into_iter().map(ModelEntry::decode).collect())
    }

    /// Loads or reloads a model, and waits until that has finished.
    ///
    /// The server must run with `--model-control-mode=explicit`. On a cluster this fails with
    /// [`ErrorKind::Unsupported`].
    pub async fn load(&self, name: &str) -> Result<()> {
        self.require_one_server("loading")?;
        let request =
            wire::RepositoryModelLoadRequest { model_name: name.to_owned(), ..Default::default() };
        self.call(request, async |mut grpc, request| grpc.repository_model_load(request).await)
            .await?;
        Ok(())
    }

    /// Unloads a model. The conditions of [`load`](Self::load) apply here too.
    pub async fn unload(&self, name: &str) -> Result<()> {
        self.require_one_server("unloading")?;
        let request = wire::RepositoryModelUnloadRequest {
            model_name: name.to_owned(),
            ..Default::default()
        };
        self.call(request, async |mut grpc, request| grpc.repository_model_unload(request).await)
            .await?;
        Ok(())
    }

    /// Runs one inference and returns its response. A decoupled model, which may return any number
    /// of responses, needs [`stream`](Self::stream) instead.
    ///
    /// Dropping the future cancels the request.
    pub async fn infer(&self, request: Request) -> Result<Response> {
        let timeout = request.timeout.or(self.0.timeout);
        let metadata = CallMetadata::new(&request)?;
        let (message, mut memory) = self.offload_large_inputs(request).await?.encode(self)?;
        let call = self.call_with_timeout(timeout, message, async |mut grpc, request| {
            grpc.model_infer(metadata.apply(request)).await
        });
        let response = call.await?;
        let is_final = true;
        Response::decode(self, response, &mut memory, is_final)
    }

    /// Runs one inference and returns its responses as they arrive. This works for any model, and
    /// is the only way to call a decoupled one.
    ///
    /// The timeout covers the whole stream. Dropping the [`Responses`] cancels the request.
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
        let deadline = deadline_after(timeout);
        let metadata = CallMetadata::new(&request)?;
        let (message, memory) =
            self.offload_large_inputs(request).await?.encode_for_stream(self)?;
        let messages = futures_util::stream::iter([message]);
        let mut request = metadata.apply(self.grpc_request(messages, timeout));
        // With this header, a failure arrives as a gRPC status with a code, and not only as text.
        request.metadata_mut().insert("triton_grpc_error", AsciiMetadataValue::from_static("true"));
        let mut grpc = self.grpc_client()?;
        let stream = with_deadline(deadline, grpc.model_stream_infer(request)).await?.into_inner();
        Ok(Responses::new(self.clone(), stream, memory, deadline))
    }

    /// Opens one stream for any number of requests, which the server takes in order.
    ///
    /// The stream's headers are those of the request `like`. Tensors must travel inside the
    /// messages, not in regions or by reference. The call begins once the future is polled.
    #[doc(hidden)]
    pub fn shared_stream(
        &self,
        like: &Request,
    ) -> Result<(SharedSender, impl Future<Output = Result<SharedResponses>> + Send + use<>)> {
        self.require_one_server("a shared stream")?;
        let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel();
        let messages = futures_util::stream::poll_fn(move |context| receiver.poll_recv(context));
        let mut request = CallMetadata::new(like)?.apply(self.grpc_request(messages, None));
        request
            .metadata_mut()
            .insert(despina_plane::STATUS_CODE_PARAMETER, AsciiMetadataValue::from_static("true"));
        let client = self.clone();
        let mut grpc = self.grpc_client()?;
        let responses = async move {
            let stream = with_deadline(None, grpc.model_stream_infer(request)).await?.into_inner();
            Ok(SharedResponses { client, stream })
        };
        Ok((SharedSender { client: self.clone(), sender }, responses))
    }

    /// Makes a unary call with the client's default timeout. `method` picks the gRPC method.
    pub(crate) async fn call<M, T, F>(
        &self,
        message: M,
        method: impl FnOnce(GrpcClient, tonic::Request<M>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<tonic::Response<T>, Status>>,
    {
        self.call_with_timeout(self.0.timeout, message, method).await
    }

    pub(crate) async fn call_with_timeout<M, T, F>(
        &self,
        timeout: Option<Duration>,
        message: M,
        method: impl FnOnce(GrpcClient, tonic::Request<M>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<tonic::Response<T>, Status>>,
    {
        let deadline = deadline_after(timeout);
        let call = method(self.grpc_client()?, self.grpc_request(message, timeout));
        Ok(with_deadline(deadline, call).await?.into_inner())
    }

    fn transport(&self) -> Result<Transport> {
        self.0.transport.lock().clone().ok_or_else(|| Error::invalid("the client has been closed"))
    }

    /// Returns a connection to the process that holds a referenced output. A single server is
    /// reached over the client's own connection, and a cluster's member at the descriptor's
    /// address.
    pub(crate) fn connection_to_owner(&self, descriptor: &Descriptor) -> Result<Connection> {
        match self.transport()? {
            Transport::Direct(channel) => Ok(Connection(channel)),
            Transport::Nats(_) => {
                // Making a channel spawns a task, and a reference may be dropped outside the
                // runtime.
                let _runtime = self.0.runtime.enter();
                self.0.receiver.connect(descriptor).map_err(Error::from_internal)
            }
        }
    }

    /// Refuses an operation that changes one server's state if this client calls a cluster, where
    /// each call may reach another member. `what` names the operation in the error.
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

    /// Replaces inputs that are too large for the transport with references.
    async fn offload_large_inputs(&self, request: Request) -> Result<Request> {
        match self.transport()? {
            Transport::Direct(_) => Ok(request),
            Transport::Nats(cluster) => cluster.offload_large_inputs(request).await,
        }
    }

    /// Runs the asynchronous part of a drop in the background. [`Self::close`] waits for it.
    pub(crate) fn spawn_cleanup(&self, task: impl Future<Output = ()> + Send + 'static) {
        let mut cleanup_tasks = self.0.cleanup_tasks.lock();
        // Finished tasks stay in the set until they are joined.
        while cleanup_tasks.try_join_next().is_some() {}
        let bounded = async { _ = tokio::time::timeout(CLEANUP_TIMEOUT, task).await };
        cleanup_tasks.spawn_on(bounded, &self.0.runtime);
    }

    fn grpc_client(&self) -> Result<GrpcClient> {
        Ok(GrpcClient::new(self.transport()?).max_decoding_message_size(i32::MAX as usize))
    }

    /// Wraps a message in a request that carries the timeout and the API key.
    fn grpc_request<M>(&self, message: M, timeout: Option<Duration>) -> tonic::Request<M> {
        // The `grpc-timeout` header has room for eight digits, and tonic panics beyond them.
        const LONGEST: Duration = Duration::from_secs(99_999_999);
        let mut request = tonic::Request::new(message);
        if let Some(timeout) = timeout {
            request.set_timeout(timeout.min(LONGEST));
        }
        if let Some(value) = &self.0.authorization {
            request.metadata_mut().insert("authorization", value.clone());
        }
        request
    }
}

impl Drop for ClientState {
    fn drop(&mut self) {
        // A `JoinSet` aborts its tasks when it is dropped, but the cleanup should still finish.
        self.cleanup_tasks.get_mut().detach_all();
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}
