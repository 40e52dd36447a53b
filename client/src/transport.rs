//! Carries the generated gRPC client's calls, either to one server or over a cluster's NATS.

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

use crate::{call::TargetModel, cluster::Cluster};

/// The HTTP service underneath the gRPC client.
#[derive(Clone)]
pub(crate) enum Transport {
    /// An HTTP/2 connection to one server.
    Direct(Channel),
    /// A tunnel over NATS, to whichever member suits each call.
    Nats(Arc<Cluster>),
}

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
            // Every call that goes over NATS sends exactly one message, so the body can be read to
            // its end before anything is sent.
            let (head, body) = request.into_parts();
            let body = body.collect().await?.to_bytes();
            let target = head.extensions.get::<TargetModel>();
            let model = target.map(|target| (target.name.as_str(), target.version));
            let step = head.extensions.get::<SequenceStep>();
            let response = cluster.directory.call(model, step, &head, body).await;
            Ok(response.map_err(|error| {
                Status::new(despina_plane::code_of(error.kind()), error.message())
            })?)
        })
    }
}
