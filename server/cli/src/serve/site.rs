//! The HTTP port: origins, keys, and which frontend a path belongs to.

use std::sync::Arc;

use despina_cluster::Routing;
use despina_openai::OpenAi;
use despina_v2::Http;
use despina_web::{Body, Cors, Incoming, Keys, Peer, body};
use hyper::{
    Request, Response, StatusCode,
    header::{HeaderValue, WWW_AUTHENTICATE},
};

pub struct Site {
    pub v2: Http,
    pub openai: OpenAi,
    pub keys: Arc<Keys>,
    pub cors: Cors,
    pub is_gateway: bool,
}

impl Site {
    pub async fn handle(
        &self,
        request: Request<impl Incoming>,
        peer: &Arc<Peer>,
    ) -> Response<Body> {
        let (path, cors) = (request.uri().path(), self.cors.headers(&request));
        let is_openai = !path.starts_with("/v2/") && OpenAi::owns(path);
        // The rarer ones are boxed, so that their size is not added to every inference.
        let mut response = if cors.is_some() && Cors::is_preflight(&request) {
            // A browser sends no key with it.
            let mut response = Response::new(Body::from_iter([]));
            *response.status_mut() = StatusCode::NO_CONTENT;
            response
        } else if !self.keys.admit(request.headers()) && !Http::is_health(path) {
            Box::pin(refuse(request, is_openai)).await
        } else if self.is_gateway {
            Box::pin(self.route(request, peer, is_openai)).await
        } else if is_openai {
            Box::pin(self.openai.handle(request)).await
        } else {
            self.v2.handle(request, peer).await
        };
        if let Some(cors) = cors {
            response.headers_mut().extend(*cors);
        }
        response
    }

    async fn route(
        &self,
        request: Request<impl Incoming>,
        peer: &Arc<Peer>,
        is_openai: bool,
    ) -> Response<Body> {
        let routing = Routing::new(request.headers());
        let mut response = match is_openai {
            true => routing.scope(self.openai.handle(request)).await,
            false => routing.scope(self.v2.handle(request, peer)).await,
        };
        if !response.status().is_success() {
            routing.name_worker(response.headers_mut());
            return response;
        }
        match routing.sign(response.headers_mut()).await {
            // A stream has not begun yet, so it can still have the error's own status.
            Err(error) if is_openai => despina_openai::failure(&error.into()),
            _ => response,
        }
    }
}

async fn refuse(request: Request<impl Incoming>, is_openai: bool) -> Response<Body> {
    let (head, body) = request.into_parts();
    body::refuse(&head.headers, body).await;
    let mut response =
        if is_openai { despina_openai::unauthorized() } else { Http::unauthorized() };
    response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    response
}
