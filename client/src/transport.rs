//! What carries a call: a connection to one server, or a cluster's NATS.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use despina_bus::SequenceStep;
use http_body_util::BodyExt;
use tonic::{
    Status,
    body::Body,
    codegen::{BoxFuture, Service, StdError, http},
    transport::Channel,
};

use crate::cluster::Cluster;

#[derive(Clone)]
pub(crate) enum Transport {
    Direct(Channel),
    Nats(Arc<Cluster>),
}

/// A request's extension: the model that it is about, and its version.
#[derive(Clone)]
pub(crate) struct Subject(pub String, pub Option<u64>);

impl Service<http::Request<Body>> for Transport {
    type Response = http::Response<Body>;
    type Error = StdError;
    type Future = BoxFuture<Self::Response, StdError>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), StdError>> {
        match self {
            Self::Direct(channel) => channel.poll_ready(context).map_err(Into::into),
            Self::Nats(_) => Poll::Ready(Ok(())),
        }
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let cluster = match self {
            Self::Direct(channel) => {
                let response = channel.call(request);
                return Box::pin(async { Ok(response.await?) });
            }
            Self::Nats(cluster) => Arc::clone(cluster),
        };
        Box::pin(async move {
            // Each of our calls sends one message.
            let (head, body) = request.into_parts();
            let body = body.collect().await?.to_bytes();
            let model = head.extensions.get().map(|Subject(name, version)| (&**name, *version));
            let step = head.extensions.get::<SequenceStep>();
            let response = cluster.directory.call(model, step, &head, body).await;
            Ok(response
                .map_err(|it| Status::new(despina_plane::code_of(it.kind()), it.message()))?)
        })
    }
}
