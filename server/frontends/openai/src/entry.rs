//! Where a request enters this frontend, once `despina-net` has found its endpoint.

use despina_core::{CallContext, Tenant};
use despina_web::{
    Body, RequestBody,
    body::{self, BodyLimit},
};
use http::{Response, request::Parts};

use crate::{Endpoint, OpenAi, error};

impl OpenAi {
    /// Returns the limit on the size of a request's body.
    pub fn body_limit(&self) -> BodyLimit {
        self.limit
    }

    /// Reads a request's body and answers it. `model_name` is the model that the path names, if any.
    ///
    /// Dropping the future, or the response's body, cancels the request.
    pub async fn handle(
        &self,
        endpoint: Endpoint,
        model_name: &str,
        head: &Parts,
        tenant: Tenant,
        context: &CallContext,
        body: impl RequestBody,
    ) -> Response<Body> {
        let outcome = match body::read(&head.headers, body, self.limit, || 0).await {
            Ok(body) => self.serve(endpoint, model_name, head, tenant, context, body).await,
            Err(error) => Err(error),
        };
        outcome.unwrap_or_else(|error| {
            tracing::debug!("{} {}: {}", head.method, head.uri.path(), error);
            error::failure(&error)
        })
    }
}
