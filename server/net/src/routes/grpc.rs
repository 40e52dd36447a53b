//! The methods of the gRPC port, which a cluster member also serves over NATS.
//!
//! The first row that matches a call answers it. Inference is the first row, so it costs no search.

use despina_plane::DataPlaneService;
use despina_tensor::Quoted;
use despina_v2::GrpcEndpoint;
use tonic::Status;

use super::rules::*;
use crate::access::AccessRule;

const KSERVE: &str = "inference.GRPCInferenceService";

#[rustfmt::skip]
static ROUTES: &[GrpcRoute] = {
    use {GrpcEndpoint::*, MethodPattern::*};
    &[
        rpc(KSERVE, Named("ModelInfer"), INFERENCE, Infer),
        rpc(KSERVE, Named("ModelStreamInfer"), INFERENCE, StreamInfer).streaming(),
        rpc(KSERVE, Named("ServerLive"), SERVER_HEALTH, Admin).unlogged(),
        rpc(KSERVE, Named("ServerReady"), SERVER_HEALTH, Admin).unlogged(),
        rpc(KSERVE, Named("ModelReady"), MODEL_HEALTH, Admin),
        rpc(KSERVE, Named("ServerMetadata"), METADATA, Admin),
        rpc(KSERVE, Named("ModelMetadata"), METADATA, Admin),
        rpc(KSERVE, Named("ModelConfig"), MODEL_CONFIG, Admin),
        rpc(KSERVE, Named("ModelStatistics"), STATISTICS, Admin),
        rpc(KSERVE, Named("RepositoryIndex"), REPOSITORY_READ, Admin),
        rpc(KSERVE, Named("RepositoryModelLoad"), REPOSITORY_ADMIN, LoadModel),
        rpc(KSERVE, Named("RepositoryModelUnload"), REPOSITORY_ADMIN, Admin),
        rpc(KSERVE, Containing("SharedMemory"), SHARED_MEMORY, Admin),
        rpc(KSERVE, Named("TraceSetting"), TRACE_ADMIN, Admin),
        rpc(KSERVE, Named("LogSettings"), LOGGING_ADMIN, Admin),
        rpc(KSERVE, Missing, UNKNOWN_PATH, Admin),
        // A method that is added to the service without a row needs an admin key.
        rpc(KSERVE, Any, REPOSITORY_ADMIN, Admin),

        rpc(DataPlaneService::NAME, Any, INFERENCE, DataPlane),
        rpc("grpc.health.v1.Health", Any, SERVER_HEALTH, Health).unlogged(),
        rpc("grpc.reflection.v1.ServerReflection", Any, METADATA, Reflection).streaming(),
        rpc("grpc.reflection.v1alpha.ServerReflection", Any, METADATA, ReflectionV1Alpha).streaming(),
    ]
};

static UNKNOWN_SERVICE: GrpcRoute =
    GrpcRoute { endpoint: None, ..rpc("", MethodPattern::Any, UNKNOWN_PATH, GrpcEndpoint::Admin) };

/// One row of the table.
pub struct GrpcRoute {
    service: &'static str,
    method: MethodPattern,
    pub access: AccessRule,
    /// Whether the request log has a line for each call. Probes have none.
    pub is_logged: bool,
    /// Whether a call takes any number of requests, for as long as its client likes.
    pub is_streaming: bool,
    /// This is `None` for a service that does not exist.
    pub endpoint: Option<GrpcEndpoint>,
}

enum MethodPattern {
    Named(&'static str),
    Containing(&'static str),
    /// The path ends with the service's name.
    Missing,
    Any,
}

/// Returns the row for a call to this path.
pub fn find(path: &str) -> &'static GrpcRoute {
    let (service, method) = service_and_method(path);
    let is_match = |route: &&GrpcRoute| route.service == service && route.method.matches(method);
    ROUTES.iter().find(is_match).unwrap_or(&UNKNOWN_SERVICE)
}

/// Returns the status for a call whose row has no endpoint.
pub fn unknown_service(path: &str) -> Status {
    let (service, _) = service_and_method(path);
    Status::unimplemented(format!("there is no service {}; use {KSERVE}", Quoted(service)))
}

/// Returns whether a call to a cluster's data plane relays a client's request from a gateway. The
/// other calls between members are neither logged nor traced.
pub fn is_relayed_request(path: &str) -> bool {
    path.ends_with("/Call")
}

/// Splits a path of the form `/SERVICE/METHOD`.
fn service_and_method(path: &str) -> (&str, Option<&str>) {
    let path = path.strip_prefix('/').unwrap_or_default();
    path.split_once('/').map_or((path, None), |(service, method)| (service, Some(method)))
}

impl MethodPattern {
    fn matches(&self, method: Option<&str>) -> bool {
        match *self {
            Self::Named(name) => method == Some(name),
            Self::Containing(part) => method.is_some_and(|method| method.contains(part)),
            Self::Missing => method.is_none(),
            Self::Any => true,
        }
    }
}

impl GrpcRoute {
    const fn unlogged(mut self) -> Self {
        self.is_logged = false;
        self
    }

    const fn streaming(mut self) -> Self {
        self.is_streaming = true;
        self
    }
}

const fn rpc(
    service: &'static str,
    method: MethodPattern,
    access: AccessRule,
    endpoint: GrpcEndpoint,
) -> GrpcRoute {
    let endpoint = Some(endpoint);
    GrpcRoute { service, method, access, is_logged: true, is_streaming: false, endpoint }
}
