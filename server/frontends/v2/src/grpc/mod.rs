//! The gRPC port: `inference.GRPCInferenceService`, the data plane, health and reflection.
//!
//! Inference bypasses tonic's generic layers, to save copies and to count memory. [`unary`] and
//! [`stream`] each take a request through the same stages: [`inbound`] cuts its message from the
//! body, [`decode`] parses it, [`prefetch`] waits for what it needs, [`infer`] submits it and
//! converts its responses, and [`outbound`] writes those. tonic dispatches the other methods, to
//! [`service`] and [`health`].

mod connection;
mod contents;
mod decode;
mod health;
mod inbound;
mod infer;
mod outbound;
mod prefetch;
mod received;
mod service;
mod stream;
mod unary;
mod wire_parameter;

use std::{
    convert::Infallible,
    fmt::Display,
    future::ready,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;
use despina_core::CallContext;
use despina_plane::DataPlaneService;
use despina_proto::grpc_inference_service_server::GrpcInferenceServiceServer;
use despina_tensor::Error;
use despina_web::{IncomingBudget, MeteredBody, Peer, Refusal, RequestBody};
use http::{Request, Response};
use http_body_util::{BodyExt, combinators::MapErr};
use tonic::{
    Status,
    codec::CompressionEncoding,
    codegen::{BoxFuture, Service, StdError},
};
use tonic_health::pb::health_server::HealthServer;

pub use self::stream::StreamFlowState;
use self::{
    connection::{GrpcConnection, OfferOrigin},
    health::HealthService,
    service::{CallExtension, InferenceService},
};
use crate::{Principal, ReferenceSource, Server};

/// Clients drop a call whose metadata passes 8 KiB, and a status message may triple as it is encoded.
const MAX_STATUS_BYTES: usize = 2400;
/// The size of a message's prefix: one byte that flags compression, and four for the length.
const PREFIX_BYTES: usize = 5;
/// Up to this size, copying a message or a tensor costs less than sharing it.
const SMALL_BYTES: usize = 16 << 10;
/// The limit on a message of the calls other than inference and load. It is small because tonic
/// reads those messages on the connection's thread.
const MAX_OTHER_MESSAGE_BYTES: usize = 64 << 10;
const VALID_DESCRIPTORS: &str = "the descriptors were made by the build";

/// The settings that all gRPC connections share.
#[derive(Clone)]
pub struct GrpcOptions {
    pub max_message_bytes: usize,
    pub compress_responses: bool,
    pub incoming: Arc<IncomingBudget>,
}

/// The handler of a gRPC method.
#[derive(Clone, Copy, PartialEq)]
pub enum GrpcEndpoint {
    Infer,
    StreamInfer,
    LoadModel,
    /// Any other method of `inference.GRPCInferenceService`, which tonic dispatches.
    Admin,
    DataPlane,
    Health,
    Reflection,
    ReflectionV1Alpha,
}

/// What is known about a gRPC call once it has been routed and admitted.
pub struct GrpcCall {
    pub endpoint: GrpcEndpoint,
    pub principal: Principal,
    pub context: CallContext,
    /// For [`GrpcEndpoint::StreamInfer`], the counters that the connection shares with the stream,
    /// if it keeps any.
    pub flow_state: Option<Arc<StreamFlowState>>,
}

/// The frontend that answers the gRPC calls of one connection.
pub struct GrpcFrontend {
    server: Arc<Server>,
    connection: Arc<GrpcConnection>,
    inference: GrpcInferenceServiceServer<InferenceService>,
    health: HealthServer<HealthService>,
    options: GrpcOptions,
}

impl GrpcFrontend {
    pub fn new(server: Arc<Server>, options: &GrpcOptions, peer: Arc<Peer>) -> Self {
        Self::build(server, options, peer, OnceLock::new(), None)
    }

    /// Returns a frontend for a call that came with no connection. Its outputs by reference are
    /// offered at `address`, and its inputs by reference may come from that host.
    pub fn detached(server: Arc<Server>, options: &GrpcOptions, address: &str) -> Self {
        let nowhere = ([0; 4], 0).into();
        let peer = Arc::new(Peer::new(nowhere, nowhere, None));
        let origin = OfferOrigin { id: despina_plane::random_id(), address: address.to_owned() };
        let host_and_port = despina_plane::dialer::split(address).1;
        let source = host_and_port.rsplit_once(':').and_then(|(host, _)| host.parse().ok());
        Self::build(server, options, peer, OnceLock::from(origin), source)
    }

    fn build(
        server: Arc<Server>,
        options: &GrpcOptions,
        peer: Arc<Peer>,
        offer_origin: OnceLock<OfferOrigin>,
        source: Option<ReferenceSource>,
    ) -> Self {
        let connection = Arc::new(GrpcConnection {
            server: Arc::clone(&server),
            peer,
            offer_origin,
            source,
            max_message_bytes: options.max_message_bytes,
            compresses_responses: options.compress_responses,
        });
        let service = InferenceService { connection: Arc::clone(&connection) };
        let mut inference = GrpcInferenceServiceServer::new(service)
            .max_decoding_message_size(options.max_message_bytes.min(MAX_OTHER_MESSAGE_BYTES));
        for encoding in [CompressionEncoding::Gzip, CompressionEncoding::Deflate] {
            inference = inference.accept_compressed(encoding);
            if options.compress_responses {
                inference = inference.send_compressed(encoding);
            }
        }
        Self {
            connection,
            inference,
            health: HealthServer::new(HealthService(Arc::clone(&server))),
            server,
            options: options.clone(),
        }
    }

    pub fn peer(&self) -> &Peer {
        &self.connection.peer
    }

    /// Answers a call. Dropping the future, or the response's body, cancels the call's requests.
    pub fn handle<B>(
        &self,
        call: GrpcCall,
        request: Request<B>,
    ) -> BoxFuture<Response<tonic::body::Body>, Infallible>
    where
        B: http_body::Body<Data = Bytes, Error: Into<StdError> + Display + Send>
            + Unpin
            + Send
            + 'static,
    {
        let GrpcCall { endpoint, principal, context, flow_state } = call;
        let mut request = request.map(|body| self.options.incoming.meter(body));
        let connection = || Arc::clone(&self.connection);
        // tonic's services are always ready, so none is polled for that first.
        match endpoint {
            GrpcEndpoint::Infer => {
                Box::pin(unary::infer(connection(), principal, context, request))
            }
            GrpcEndpoint::LoadModel => Box::pin(unary::load(connection(), principal, request)),
            GrpcEndpoint::StreamInfer => {
                let request = request.map(MeteredBody::with_grpc_framing);
                let response = stream::start(connection(), principal, context, flow_state, request);
                Box::pin(ready(Ok(response.unwrap_or_else(Status::into_http))))
            }
            GrpcEndpoint::Admin => {
                request.extensions_mut().insert(CallExtension { principal, context });
                self.inference.clone().call(for_tonic(request))
            }
            GrpcEndpoint::DataPlane => {
                let owner = Arc::clone(&self.server.references.owner);
                DataPlaneService::server(owner).call(for_tonic(request))
            }
            GrpcEndpoint::Health => self.health.clone().call(for_tonic(request)),
            GrpcEndpoint::Reflection => {
                let request = request.map(MeteredBody::with_grpc_framing);
                reflection().build_v1().expect(VALID_DESCRIPTORS).call(for_tonic(request))
            }
            GrpcEndpoint::ReflectionV1Alpha => {
                let request = request.map(MeteredBody::with_grpc_framing);
                reflection().build_v1alpha().expect(VALID_DESCRIPTORS).call(for_tonic(request))
            }
        }
    }

    /// Returns the status for a call that its caller may not make.
    pub fn refusal(refusal: Refusal) -> Status {
        let message = format!("{}: {}", refusal.code().name(), refusal.message());
        match refusal {
            Refusal::NoKey => Status::unauthenticated(message),
            // These are Triton's code and words, which clients match on.
            Refusal::Restricted(header) => Status::unavailable(format!(
                "This protocol is restricted, expecting header '{header}'"
            )),
            _ => Status::permission_denied(message),
        }
    }
}

/// Turns the errors of a request's body into the statuses that tonic's services expect.
fn for_tonic<B: RequestBody>(
    request: Request<B>,
) -> Request<MapErr<B, impl FnMut(Error) -> Status + use<B>>> {
    request.map(|body| body.map_err(to_status))
}

/// Begins to build the reflection service. It is built for each call, since calls are rare and an
/// idle server should not hold the schema.
fn reflection() -> tonic_reflection::server::Builder<'static> {
    tonic_reflection::server::Builder::configure()
        .register_encoded_file_descriptor_set(despina_proto::DESCRIPTORS)
        .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
}

/// Returns the gRPC status for an error, with its message cut to a length that clients accept.
fn to_status(error: Error) -> Status {
    let code = despina_plane::code_of(error.kind());
    let message = error.message();
    tracing::debug!("a gRPC call failed: {message}");
    let end = message.floor_char_boundary(MAX_STATUS_BYTES);
    if end < message.len() {
        Status::new(code, format!("{}...", &message[..end]))
    } else {
        Status::new(code, message)
    }
}
