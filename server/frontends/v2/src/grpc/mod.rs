//! The gRPC port: `inference.GRPCInferenceService`, the data plane, health and reflection.

mod caller;
mod contents;
mod decode;
mod health;
mod inbound;
mod infer;
mod outbound;
mod service;
mod stream;
mod unary;

use std::{
    convert::Infallible,
    fmt::Display,
    future::ready,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;
use despina_plane::Service as Plane;
use despina_proto::grpc_inference_service_server::GrpcInferenceServiceServer;
use despina_tensor::{Error, Quoted};
use despina_web::{Access, Api, Intake, Key, Metered, Need, Peer, Refusal};
use http::{HeaderMap, HeaderValue, Request, Response, header::CONTENT_TYPE};
use http_body_util::BodyExt;
use tonic::{
    Status,
    codec::CompressionEncoding,
    codegen::{BoxFuture, Service, StdError},
};
use tonic_health::pb::health_server::HealthServer;

pub use self::stream::StreamBacklog;
use self::{caller::Caller, health::Health, service::Inference};
use crate::{Principal, Server, Source};

/// Clients drop a call whose metadata passes 8 KiB, and a status message may triple as it is encoded.
const MAX_STATUS_BYTES: usize = 2400;
/// A message begins with a flag for compression, and its length.
const PREFIX_BYTES: usize = 5;
/// Up to this size, copying a message or a tensor costs less than sharing it.
const SMALL_BYTES: usize = 16 << 10;
/// For the calls other than inference and load, which tonic reads on the connection's thread.
const MAX_OTHER_MESSAGE_BYTES: usize = 64 << 10;

#[derive(Clone)]
pub struct GrpcOptions {
    pub max_message_bytes: usize,
    pub compress_responses: bool,
    pub access: Arc<Access>,
    pub intake: Arc<Intake>,
}

/// For one connection.
pub struct Grpc {
    server: Arc<Server>,
    caller: Arc<Caller>,
    inference: GrpcInferenceServiceServer<Inference>,
    health: HealthServer<Health>,
    options: GrpcOptions,
}

impl Grpc {
    pub fn new(server: Arc<Server>, options: &GrpcOptions, peer: Arc<Peer>) -> Self {
        Self::of(server, options, peer, OnceLock::new(), None)
    }

    /// For a call that came with no connection. Its references are offered at `address`, and it may
    /// offer its own from that host.
    pub fn detached(server: Arc<Server>, options: &GrpcOptions, address: &str) -> Self {
        let nowhere = ([0; 4], 0).into();
        let (peer, outlet) = (
            Peer::new(nowhere, nowhere, None).into(),
            (despina_plane::random_id(), address.to_owned()).into(),
        );
        let place = despina_plane::dialer::split(address).1;
        let source = place.rsplit_once(':').and_then(|(host, _)| host.parse().ok());
        Self::of(server, options, peer, outlet, source)
    }

    fn of(
        server: Arc<Server>,
        options: &GrpcOptions,
        peer: Arc<Peer>,
        outlet: OnceLock<(u128, String)>,
        source: Option<Source>,
    ) -> Self {
        let caller = Arc::new(Caller {
            server: Arc::clone(&server),
            peer,
            outlet,
            source,
            max_message_bytes: options.max_message_bytes,
            compresses_responses: options.compress_responses,
        });
        let mut inference = GrpcInferenceServiceServer::new(Inference(Arc::clone(&caller)))
            .max_decoding_message_size(options.max_message_bytes.min(MAX_OTHER_MESSAGE_BYTES));
        for encoding in [CompressionEncoding::Gzip, CompressionEncoding::Deflate] {
            inference = inference.accept_compressed(encoding);
            if options.compress_responses {
                inference = inference.send_compressed(encoding);
            }
        }
        Self {
            caller,
            inference,
            health: HealthServer::new(Health(Arc::clone(&server))),
            server,
            options: options.clone(),
        }
    }

    /// Whether a call's response should be polled as a [`StreamBacklog`] describes.
    pub fn has_backlog(path: &str) -> bool {
        path == stream::PATH
    }

    /// Whether a call takes any number of requests, for as long as its client likes.
    pub fn is_stream(path: &str) -> bool {
        matches!(path.rsplit('/').next(), Some("ModelStreamInfer" | "ServerReflectionInfo"))
    }

    pub fn handle<B>(
        &self,
        request: Request<B>,
    ) -> BoxFuture<Response<tonic::body::Body>, Infallible>
    where
        B: http_body::Body<Data = Bytes, Error: Into<StdError> + Display + Send>
            + Unpin
            + Send
            + 'static,
    {
        let principal = match self.admit(request.uri().path(), request.headers()) {
            Ok(principal) => principal,
            Err(status) => return Box::pin(ready(Ok(status.into_http()))),
        };
        let request = request.map(|body| self.options.intake.meter(body));
        let caller = || Arc::clone(&self.caller);
        match request.uri().path() {
            unary::INFER_PATH => Box::pin(unary::infer(caller(), principal, request)),
            unary::LOAD_PATH => Box::pin(unary::load(caller(), principal, request)),
            stream::PATH => {
                let request = request.map(Metered::of_messages);
                let response = stream::open(caller(), principal, request);
                Box::pin(ready(Ok(response.unwrap_or_else(Status::into_http))))
            }
            path => {
                let is_stream = Self::is_stream(path);
                let frame = |body: Metered<B>| if is_stream { body.of_messages() } else { body };
                self.route(principal, request.map(|body| frame(body).map_err(status)))
            }
        }
    }

    fn admit(&self, path: &str, headers: &HeaderMap) -> Result<Principal, Status> {
        // Over TLS a browser speaks HTTP/2, but no page may give a request gRPC's type unasked.
        let is_grpc = |kind: &HeaderValue| kind.as_bytes().starts_with(b"application/grpc");
        if self.caller.peer.tls_name.is_some() && !headers.get(CONTENT_TYPE).is_some_and(is_grpc) {
            return Err(Status::invalid_argument("the content type must be application/grpc"));
        }
        let is_receiver = || {
            path.split('/').nth(1) == Some(Plane::NAME)
                && Plane::admits(&self.server.references.owner, headers)
        };
        match self.options.access.check(headers, || need(path)) {
            Ok(key) => Ok(self.server.policy.principal(key, &self.caller.peer, headers)),
            Err(_) if is_receiver() => Ok(Principal::default()),
            Err(refusal) => Err(refusal_status(refusal)),
        }
    }

    fn route<B>(
        &self,
        principal: Principal,
        request: Request<B>,
    ) -> BoxFuture<Response<tonic::body::Body>, Infallible>
    where
        B: http_body::Body<Data = Bytes, Error: Into<StdError> + Send> + Send + 'static,
    {
        let (path, owner) = (request.uri().path(), &self.server.references.owner);
        let service = path.split('/').nth(1).unwrap_or_default();
        // Made for each call, which is rare, so that an idle server does not hold the schema.
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(despina_proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        const VALID: &str = "the descriptors were made by the build";
        // tonic's services are always ready, so none is asked.
        match service {
            Plane::NAME => Plane::server(Arc::clone(owner)).call(request),
            "inference.GRPCInferenceService" => {
                let mut request = request;
                request.extensions_mut().insert(principal);
                self.inference.clone().call(request)
            }
            "grpc.health.v1.Health" => self.health.clone().call(request),
            "grpc.reflection.v1.ServerReflection" => {
                reflection().build_v1().expect(VALID).call(request)
            }
            "grpc.reflection.v1alpha.ServerReflection" => {
                reflection().build_v1alpha().expect(VALID).call(request)
            }
            other => {
                let message = format!(
                    "there is no service {}; use inference.GRPCInferenceService",
                    Quoted(other)
                );
                Box::pin(ready(Ok(Status::unimplemented(message).into_http())))
            }
        }
    }
}

fn need(path: &str) -> Need {
    let Some(method) = path.strip_prefix("/inference.GRPCInferenceService/") else {
        return match path.split('/').nth(1).unwrap_or_default() {
            "grpc.health.v1.Health" => (Api::Health, Key::None),
            Plane::NAME => (Api::Inference, Key::Inference),
            _ => (Api::Metadata, Key::Either),
        };
    };
    match method {
        "ServerLive" | "ServerReady" => (Api::Health, Key::None),
        "ModelReady" => (Api::Health, Key::Either),
        "ServerMetadata" | "ModelMetadata" => (Api::Metadata, Key::Either),
        "ModelConfig" => (Api::ModelConfig, Key::Either),
        "ModelStatistics" => (Api::Statistics, Key::Either),
        "ModelInfer" | "ModelStreamInfer" => (Api::Inference, Key::Inference),
        "RepositoryIndex" => (Api::ModelRepository, Key::Either),
        "TraceSetting" => (Api::Trace, Key::Admin),
        "LogSettings" => (Api::Logging, Key::Admin),
        _ if method.contains("SharedMemory") => (Api::SharedMemory, Key::Inference),
        // Loading, unloading, and whatever is added without a line here.
        _ => (Api::ModelRepository, Key::Admin),
    }
}

fn refusal_status(refusal: Refusal) -> Status {
    let message = format!("{}: {}", refusal.code().name(), refusal.message());
    match refusal {
        Refusal::NoKey => Status::unauthenticated(message),
        // Triton's code and words, which clients match on.
        Refusal::Restricted(header) => {
            Status::unavailable(format!("This protocol is restricted, expecting header '{header}'"))
        }
        _ => Status::permission_denied(message),
    }
}

fn status(error: Error) -> Status {
    let code = despina_plane::code_of(error.kind());
    let message = error.message();
    tracing::debug!("a gRPC call failed: {message}");
    match message.floor_char_boundary(MAX_STATUS_BYTES) {
        end if end < message.len() => Status::new(code, format!("{}...", &message[..end])),
        _ => Status::new(code, message),
    }
}
