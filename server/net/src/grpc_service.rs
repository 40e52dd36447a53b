//! Answers a gRPC call: finds its route, checks its caller, and calls the v2 frontend.

use std::{convert::Infallible, fmt::Display, future::ready, sync::Arc};

use bytes::Bytes;
use despina_core::{CallContext, trace::CallKind};
use despina_v2::{
    GrpcCall, GrpcEndpoint, GrpcFrontend, GrpcOptions, Principal, Server, StreamFlowState,
};
use despina_web::Peer;
use futures_util::future;
use http_body_util::Full;
use hyper::{
    HeaderMap, Request, Response,
    header::{CONTENT_TYPE, HeaderValue},
};
use tonic::{
    Status,
    body::Body,
    codegen::{BoxFuture, StdError},
};

use crate::{
    access::AccessControl,
    observer::{CallObserver, ObservedCall},
    routes::grpc::{self as routes, GrpcRoute},
    worker_header::{self, WorkerInTrailers},
};

type ResponseFuture = BoxFuture<Response<Body>, Infallible>;

/// The state that all gRPC calls share, whether they come over a socket or over NATS.
pub struct GrpcService {
    pub server: Arc<Server>,
    pub options: GrpcOptions,
    pub access: AccessControl,
    pub observer: Arc<CallObserver>,
    pub is_gateway: bool,
}

impl GrpcService {
    /// Answers a call that arrived over NATS, and so has no connection. The outputs that it gets by
    /// reference are offered at `data_plane_address`.
    pub fn handle_from_nats(
        &self,
        data_plane_address: &str,
        request: Request<Full<Bytes>>,
    ) -> future::BoxFuture<'static, Response<Body>> {
        let frontend =
            GrpcFrontend::detached(Arc::clone(&self.server), &self.options, data_plane_address);
        let route = routes::find(request.uri().path());
        let observed = self.observe(route, &request);
        let response = self.dispatch(&frontend, route, &observed, None, request);
        Box::pin(async move {
            let Ok(response) = observed.answer(response).await;
            response.map(Body::new)
        })
    }

    /// Returns the frontend for the calls of one connection.
    pub(crate) fn frontend_for(&self, peer: Arc<Peer>) -> GrpcFrontend {
        GrpcFrontend::new(Arc::clone(&self.server), &self.options, peer)
    }

    pub(crate) fn observe<B>(&self, route: &GrpcRoute, request: &Request<B>) -> ObservedCall {
        let kind = if route.is_streaming { CallKind::Stream } else { CallKind::Single };
        self.observer.begin_grpc(request, kind, route.is_logged)
    }

    /// Checks the caller, and passes the call to the endpoint of its route.
    pub(crate) fn dispatch<B>(
        &self,
        frontend: &GrpcFrontend,
        route: &GrpcRoute,
        observed: &ObservedCall,
        flow_state: Option<Arc<StreamFlowState>>,
        request: Request<B>,
    ) -> ResponseFuture
    where
        B: hyper::body::Body<Data = Bytes, Error: Into<StdError> + Display + Send>
            + Unpin
            + Send
            + 'static,
    {
        let principal = match self.admit(route, request.headers(), frontend.peer()) {
            Ok(principal) => principal,
            Err(status) => return fail_with(status),
        };
        let Some(endpoint) = route.endpoint else {
            return fail_with(routes::unknown_service(request.uri().path()));
        };
        let routing = self.is_gateway.then(|| worker_header::read(request.headers()));
        let context = CallContext { trace: observed.trace(), routing: routing.clone() };
        let response =
            frontend.handle(GrpcCall { endpoint, principal, context, flow_state }, request);
        let Some(routing) = routing else { return response };
        // A gateway tells its caller which worker had the call.
        Box::pin(async move {
            let mut response = response.await?;
            worker_header::write(&routing, response.headers_mut());
            Ok(response.map(|body| Body::new(WorkerInTrailers { routing, body })))
        })
    }

    /// Checks the caller against a route's rule, and returns the caller's rights.
    fn admit(
        &self,
        route: &GrpcRoute,
        headers: &HeaderMap,
        peer: &Peer,
    ) -> Result<Principal, Status> {
        // Over TLS a browser speaks HTTP/2, so a web page could reach this port. But a page cannot
        // give a request gRPC's content type without a preflight, which this port never allows.
        let is_grpc = |value: &HeaderValue| value.as_bytes().starts_with(b"application/grpc");
        if peer.is_tls() && !headers.get(CONTENT_TYPE).is_some_and(is_grpc) {
            return Err(Status::invalid_argument("the content type must be application/grpc"));
        }
        // The receiver of a reference needs no key, since it proves itself with the tensor's id.
        let is_taking_reference = || {
            route.endpoint == Some(GrpcEndpoint::DataPlane)
                && self.server.references.is_named_by(headers)
        };
        match self.access.check(headers, &route.access) {
            Ok(credential) => Ok(self.server.policy.principal(credential, peer, headers)),
            Err(_) if is_taking_reference() => Ok(Principal::default()),
            Err(refusal) => Err(GrpcFrontend::refusal(refusal)),
        }
    }
}

/// Answers a call with this status and nothing else.
pub fn fail_with(status: Status) -> ResponseFuture {
    Box::pin(ready(Ok(status.into_http())))
}
