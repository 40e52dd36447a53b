//! Answers a request on the HTTP port: finds its route, checks its caller, and calls its frontend.

use std::{
    convert::Infallible,
    pin::pin,
    sync::{Arc, OnceLock},
};

use despina_cluster::{Card, ClusterMember};
use despina_console::{Console, Endpoint as ConsoleEndpoint};
use despina_core::{CallContext, routing::Routing};
use despina_openai::OpenAi;
use despina_tensor::Error;
use despina_v2::{CallerPolicy, HttpCall, HttpFrontend, Principal};
use despina_web::{Body, IncomingBudget, Peer, Refusal, RequestBody, body};
use hyper::{
    Request, Response, StatusCode,
    body::Incoming,
    header::{ALLOW, HeaderValue, WWW_AUTHENTICATE},
    http::request::Parts,
};
use serde_json::json;

use crate::{
    access::{AccessControl, AccessRule, RequiredKey},
    activity::OpenCall,
    cors::{self, Cors},
    observer::{CallObserver, ObservedBody},
    routes::{
        http::{Frontend, RouteEndpoint},
        lookup::{self, RouteLookup, RouteMiss},
    },
    worker_header,
};

/// The frontends of the HTTP port, and the checks that come before them.
pub struct HttpService {
    pub v2: HttpFrontend,
    pub openai: OpenAi,
    pub console: Console,
    pub access: AccessControl,
    pub policy: CallerPolicy,
    pub cors: Cors,
    pub incoming: Arc<IncomingBudget>,
    pub observer: Arc<CallObserver>,
    pub is_gateway: bool,
    /// This is set once the server has joined a cluster.
    pub member: Arc<OnceLock<Arc<ClusterMember>>>,
}

impl HttpService {
    /// Answers one request. With `overload`, the port has no room for the connection, and the answer
    /// is that error.
    ///
    /// Every future here but the v2 frontend's is boxed, so that its size is not added to the future
    /// of each inference.
    pub(crate) async fn handle(
        &self,
        request: Request<Incoming>,
        open_call: OpenCall,
        peer: &Arc<Peer>,
        overload: Option<&Error>,
    ) -> Result<Response<ObservedBody<Body>>, Infallible> {
        let (head, body) = request.into_parts();
        let body = self.incoming.meter(body);
        let route = lookup::find(&head.method, head.uri.path());
        let observed = self.observer.begin_http(&head, route.is_logged).holding(open_call);
        let routing = self.is_gateway.then(|| worker_header::read(&head.headers));
        let context = CallContext { trace: observed.trace(), routing };
        let admission = self.admit(&head, route.access, peer);

        let answer = pin!(async {
            let cors_headers = self.cors.response_headers(&head);
            let mut response = match (overload, &admission) {
                // A browser sends no key with a preflight.
                _ if cors_headers.is_some() && cors::is_preflight(&head) => no_content(),
                (Some(error), _) => {
                    Box::pin(discard_body(&head, body, failure(route.frontend, error))).await
                }
                (None, Err(reason)) => {
                    Box::pin(discard_body(&head, body, refusal(route.frontend, reason))).await
                }
                (None, Ok(principal)) => {
                    self.dispatch(&route, &head, body, peer, *principal, &context).await
                }
            };
            if let Some(routing) = &context.routing {
                response = Box::pin(finish_at_gateway(routing, route.frontend, response)).await;
            }
            if let Some(cors_headers) = cors_headers {
                response.headers_mut().extend(*cors_headers);
            }
            Ok(response)
        });
        observed.answer(answer).await
    }

    /// Checks the caller against a route's rule, and returns the caller's rights.
    fn admit(&self, head: &Parts, rule: &AccessRule, peer: &Peer) -> Result<Principal, Refusal> {
        if self.access.is_keyless() && rule.key != RequiredKey::None {
            self.cors.check_cross_site(head, peer)?;
        }
        let credential = self.access.check(&head.headers, rule)?;
        Ok(self.policy.principal(credential, peer, &head.headers))
    }

    /// Passes an admitted request to the endpoint of its route.
    async fn dispatch(
        &self,
        route: &RouteLookup<'_>,
        head: &Parts,
        body: impl RequestBody,
        peer: &Arc<Peer>,
        principal: Principal,
        context: &CallContext,
    ) -> Response<Body> {
        let name = &*route.params.name;
        match route.endpoint {
            Ok(RouteEndpoint::V2(endpoint)) => {
                let version = &*route.params.version;
                let call = HttpCall { endpoint, name, version, head, peer, principal, context };
                self.v2.handle(&call, body).await
            }
            Ok(RouteEndpoint::OpenAi(endpoint)) => {
                Box::pin(self.openai.handle(endpoint, name, head, principal.tenant, context, body))
                    .await
            }
            Ok(RouteEndpoint::Console(endpoint)) => {
                Box::pin(self.answer_console(endpoint, head, body)).await
            }
            Err(ref miss) => Box::pin(self.answer_miss(route.frontend, miss, head, body)).await,
        }
    }

    async fn answer_console(
        &self,
        endpoint: ConsoleEndpoint,
        head: &Parts,
        body: impl RequestBody,
    ) -> Response<Body> {
        let describe = |card: Card| {
            let Card { name, role, address, models, .. } = card;
            json!({"name": name, "role": role, "address": address, "models": models})
        };
        let members = async {
            let cards = self.member.get()?.members().await;
            Some(cards.map(|cards| cards.into_iter().map(describe).collect()))
        };
        let outcome = self.console.handle(endpoint, members).await;
        let response = outcome.unwrap_or_else(|error| failure(Frontend::Console, &error));
        discard_body(head, body, response).await
    }

    /// Answers a request that no route takes with 404 or 405.
    ///
    /// Its body is read first, as that of any other request to its frontend would be. A client that
    /// is still sending would otherwise get a reset in place of the answer.
    async fn answer_miss(
        &self,
        frontend: Frontend,
        miss: &RouteMiss,
        head: &Parts,
        body: impl RequestBody,
    ) -> Response<Body> {
        let limit = match frontend {
            Frontend::V2 => self.v2.body_limit(),
            Frontend::OpenAi => self.openai.body_limit(),
            Frontend::Console => return discard_body(head, body, console_miss(miss)).await,
        };
        let error = match (body::read(&head.headers, body, limit, || 0).await, miss) {
            (Err(error), _) => error,
            (Ok(_), RouteMiss::UnknownPath(error)) => error.clone(),
            (Ok(_), RouteMiss::WrongMethod { allowed }) => {
                let method = lookup::routed_method(&head.method);
                let message = format!("this route takes {allowed}, not {method}");
                return method_not_allowed(frontend, allowed, message);
            }
        };
        tracing::debug!("{} {}: {error}", head.method, head.uri.path());
        failure(frontend, &error)
    }
}

/// Waits until a worker has accepted a gateway's request, and names that worker in the response. A
/// call that has made no request to a model waits for nothing, and gets no header.
async fn finish_at_gateway(
    routing: &Routing,
    frontend: Frontend,
    mut response: Response<Body>,
) -> Response<Body> {
    if response.status().is_success()
        && let Err(error) = routing.wait().await
        && frontend == Frontend::OpenAi
    {
        // A stream has not begun yet, so it can still have the error's own status.
        return failure(frontend, &error);
    }
    worker_header::write(routing, response.headers_mut());
    response
}

/// Returns `response` once the request's body, which is not wanted, has been read.
async fn discard_body(
    head: &Parts,
    body: impl RequestBody,
    response: Response<Body>,
) -> Response<Body> {
    body::refuse(&head.headers, body).await;
    response
}

/// Writes an error in a frontend's own form.
fn failure(frontend: Frontend, error: &Error) -> Response<Body> {
    match frontend {
        Frontend::V2 | Frontend::Console => HttpFrontend::failure(error),
        Frontend::OpenAi => despina_openai::failure(error),
    }
}

/// Writes a refusal in a frontend's own form.
fn refusal(frontend: Frontend, reason: &Refusal) -> Response<Body> {
    let mut response = match frontend {
        Frontend::V2 | Frontend::Console => HttpFrontend::refusal(reason),
        Frontend::OpenAi => despina_openai::refusal(reason),
    };
    if let Refusal::NoKey = reason {
        response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

fn method_not_allowed(frontend: Frontend, allowed: &str, message: String) -> Response<Body> {
    let mut response = failure(frontend, &Error::invalid(message));
    *response.status_mut() = StatusCode::METHOD_NOT_ALLOWED;
    response.headers_mut().insert(ALLOW, allowed.parse().expect("methods are plain words"));
    response
}

fn console_miss(miss: &RouteMiss) -> Response<Body> {
    match miss {
        RouteMiss::UnknownPath(error) => failure(Frontend::Console, error),
        RouteMiss::WrongMethod { allowed } => {
            let message = format!("this route takes {allowed}");
            let mut response = method_not_allowed(Frontend::Console, allowed, message);
            despina_console::add_security_headers(&mut response);
            response
        }
    }
}

fn no_content() -> Response<Body> {
    let mut response = Response::new(Body::from(Vec::new()));
    *response.status_mut() = StatusCode::NO_CONTENT;
    response
}
