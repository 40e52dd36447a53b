//! The standard health service. As in Triton, every service name gets the server's readiness.

use std::{sync::Arc, time::Duration};

use futures_util::stream;
use tonic::{Request, Response, Status, codegen::BoxStream};
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse, health_check_response::ServingStatus, health_server,
};

use crate::Server;

/// How often a `Watch` call checks whether the server's readiness has changed.
const WATCH_INTERVAL: Duration = Duration::from_millis(200);

/// The implementation of `grpc.health.v1.Health`.
pub struct HealthService(pub Arc<Server>);

fn report(server: &Server) -> HealthCheckResponse {
    let status = if server.is_ready() { ServingStatus::Serving } else { ServingStatus::NotServing };
    HealthCheckResponse { status: status.into() }
}

#[tonic::async_trait]
impl health_server::Health for HealthService {
    type WatchStream = BoxStream<HealthCheckResponse>;

    async fn check(
        &self,
        _: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        Ok(Response::new(report(&self.0)))
    }

    async fn watch(
        &self,
        _: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let changes = stream::unfold((Arc::clone(&self.0), None), |(server, last)| async move {
            loop {
                let current = report(&server);
                if Some(current) != last {
                    return Some((Ok(current), (server, Some(current))));
                }
                if server.models.is_closed() {
                    return None;
                }
                tokio::time::sleep(WATCH_INTERVAL).await;
            }
        });
        Ok(Response::new(Box::pin(changes)))
    }
}
