//! The HTTP port: origins, keys, and which frontend a path belongs to.

use std::{
    convert::Infallible,
    sync::{Arc, OnceLock},
};

use despina_cluster::Member;
use despina_console::Console;
use despina_openai::OpenAi;
use despina_tensor::Error;
use despina_v2::{Http, Policy, Principal};
use despina_web::{Access, Body, Cors, Credential, Incoming, Intake, Key, Peer, Refusal, body};
use hyper::{
    Request, Response, StatusCode,
    header::{HeaderValue, WWW_AUTHENTICATE},
};

use super::worker_header::{begin_routing, name_worker};

pub struct Site {
    pub v2: Http,
    pub openai: OpenAi,
    pub console: Console,
    pub access: Access,
    pub policy: Policy,
    pub cors: Cors,
    pub intake: Arc<Intake>,
    pub is_gateway: bool,
    /// Set once the server has joined a cluster.
    pub member: Arc<OnceLock<Arc<Member>>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Owner {
    V2,
    OpenAi,
    Console,
}

impl Site {
    pub async fn handle(
        &self,
        request: Request<hyper::body::Incoming>,
        peer: &Arc<Peer>,
        overload: Option<&Error>,
    ) -> Result<Response<Body>, Infallible> {
        let mut request = request.map(|body| self.intake.meter(body));
        let (owner, cors) = (Owner::of(request.uri().path()), self.cors.headers(&request));
        // The rarer ones are boxed, so that their size is not added to every inference.
        let mut response = if cors.is_some() && Cors::is_preflight(&request) {
            // A browser sends no key with it.
            let mut response = Response::new(Body::from_iter([]));
            *response.status_mut() = StatusCode::NO_CONTENT;
            response
        } else if let Some(error) = overload {
            Box::pin(refuse(request, owner.failure(error))).await
        } else {
            let admitted = self.admit(&request, peer, owner);
            let principal = admitted.map(|key| self.policy.principal(key, peer, request.headers()));
            if let (Ok(principal), Owner::OpenAi) = (&principal, owner) {
                request.extensions_mut().insert(principal.tenant);
            }
            match (principal, owner) {
                (Err(refusal), _) => Box::pin(refuse(request, owner.refusal(&refusal))).await,
                (_, Owner::Console) => Box::pin(self.show(request)).await,
                (Ok(principal), _) if self.is_gateway => {
                    Box::pin(self.route(request, peer, principal, owner)).await
                }
                (_, Owner::OpenAi) => Box::pin(self.openai.handle(request)).await,
                (Ok(principal), Owner::V2) => self.v2.handle(request, peer, principal).await,
            }
        };
        if let Some(cors) = cors {
            response.headers_mut().extend(*cors);
        }
        Ok(response)
    }

    fn admit<B>(
        &self,
        request: &Request<B>,
        peer: &Peer,
        owner: Owner,
    ) -> Result<Credential, Refusal> {
        let (headers, path) = (request.headers(), request.uri().path());
        // Health and the empty page are for anyone.
        let is_public = || match owner {
            Owner::V2 => Http::need(path).1 == Key::None,
            Owner::OpenAi => false,
            Owner::Console => Console::needs(path).is_empty(),
        };
        if self.access.is_keyless()
            && let Err(refusal) = self.cors.check_page(request, peer)
            && !is_public()
        {
            return Err(refusal);
        }
        match owner {
            Owner::V2 => self.access.check(headers, || Http::need(path)),
            Owner::OpenAi => self.access.check(headers, || OpenAi::need(path)),
            Owner::Console => Console::needs(path)
                .iter()
                .try_fold(Credential::default(), |_, &need| self.access.check(headers, || need)),
        }
    }

    async fn show(&self, request: Request<impl Incoming>) -> Response<Body> {
        let members = async {
            let cards = self.member.get()?.members().await;
            let shown = |card: despina_cluster::Card| serde_json::json!({"name": card.name, "role": card.role, "address": card.address, "models": card.models});
            Some(cards.map(|cards| cards.into_iter().map(shown).collect()))
        };
        let response = self.console.handle(request.method(), request.uri().path(), members).await;
        refuse(request, response.unwrap_or_else(|error| Http::failure(&error))).await
    }

    async fn route(
        &self,
        mut request: Request<impl Incoming>,
        peer: &Arc<Peer>,
        principal: Principal,
        owner: Owner,
    ) -> Response<Body> {
        let routing = begin_routing(&mut request);
        let mut response = match owner {
            Owner::OpenAi => self.openai.handle(request).await,
            _ => self.v2.handle(request, peer, principal).await,
        };
        if !response.status().is_success() {
            name_worker(&routing, response.headers_mut());
            return response;
        }
        let routed = routing.wait().await;
        name_worker(&routing, response.headers_mut());
        match routed {
            // A stream has not begun yet, so it can still have the error's own status.
            Err(error) if owner == Owner::OpenAi => owner.failure(&error),
            _ => response,
        }
    }
}

impl Owner {
    fn of(path: &str) -> Self {
        match path {
            _ if path.starts_with("/v2/") => Self::V2,
            _ if OpenAi::owns(path) => Self::OpenAi,
            _ if Console::owns(path) => Self::Console,
            _ => Self::V2,
        }
    }

    fn failure(self, error: &Error) -> Response<Body> {
        match self {
            Self::OpenAi => despina_openai::failure(error),
            _ => Http::failure(error),
        }
    }

    fn refusal(self, refusal: &Refusal) -> Response<Body> {
        let mut response = match self {
            Self::OpenAi => despina_openai::refusal(refusal),
            _ => Http::refusal(refusal),
        };
        if let Refusal::NoKey = refusal {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

/// Answers a request whose body is not wanted.
async fn refuse(request: Request<impl Incoming>, response: Response<Body>) -> Response<Body> {
    let (head, body) = request.into_parts();
    body::refuse(&head.headers, body).await;
    response
}
