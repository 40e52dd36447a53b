//! The handlers of the gRPC service `despina.cluster.Worker`, which `cluster.proto` describes.

use std::sync::Arc;

use despina_proto::cluster::{
    AbortRequest, AbortResponse, CallEvent, CallRequest, ExportRequest, ExportResponse,
    ModelDescription, ModelKey, WatchRequest, WorkerReport, worker_server,
};
use despina_tensor::Error;
use futures_util::{StreamExt, stream, stream::BoxStream};
use tokio::time::sleep;
use tonic::{Request, Response, Status};

use super::{Worker, reports, sequences::ModelSequence, transfer};
use crate::wire;

/// Serves calls whose token has been checked already.
pub struct WorkerService(pub Arc<Worker>);

type MessageStream<T> = BoxStream<'static, Result<T, Status>>;
type RpcResult<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl worker_server::Worker for WorkerService {
    type WatchStream = MessageStream<WorkerReport>;
    type CallStream = MessageStream<CallEvent>;
    type ExportStream = MessageStream<ExportResponse>;

    async fn watch(&self, request: Request<WatchRequest>) -> RpcResult<Self::WatchStream> {
        let gateway = request.get_ref().gateway;
        self.0.sequences.abort_all_of(gateway);
        Ok(reports::stream_for(Arc::clone(&self.0), gateway).map(Ok).boxed().into())
    }

    async fn describe(&self, request: Request<ModelKey>) -> RpcResult<ModelDescription> {
        let offered = self.0.catalog.find(request.get_ref()).map_err(to_status)?;
        Ok(offered.description.clone().into())
    }

    async fn call(&self, request: Request<CallRequest>) -> RpcResult<Self::CallStream> {
        let (_, mut extensions, request) = request.into_parts();
        let context = extensions.remove().unwrap_or_default();
        let (first, in_flight) = match self.0.submit(request, &context).await {
            Ok(in_flight) => in_flight.first_event(),
            Err(error) => (wire::pack_error(&error), None),
        };
        let rest = stream::try_unfold(in_flight, async |in_flight| match in_flight {
            Some(in_flight) => in_flight.next_event().await.map(Some),
            None => Ok(None),
        });
        Ok(stream::iter([Ok(first)]).chain(rest).boxed().into())
    }

    async fn abort(&self, request: Request<AbortRequest>) -> RpcResult<AbortResponse> {
        let request = request.into_inner();
        let sequence = wire::unpack_abort(&request).map_err(to_status)?;
        let model = request.model.into();
        self.0.sequences.abort(&ModelSequence { model, version: request.version, sequence });
        Ok(AbortResponse {}.into())
    }

    async fn export(&self, request: Request<ExportRequest>) -> RpcResult<Self::ExportStream> {
        let request = request.into_inner();
        let key = request.key.clone().unwrap_or_default();
        let offered = self.0.catalog.find(&key).map_err(to_status)?;
        let export = self.0.transfers.export(&offered, request).await.map_err(to_status)?;
        let response = ExportResponse { reference: export.reference() };
        // The stream holds the pages until the other worker closes the call, or time runs out.
        let holding = stream::once(async move {
            let _export = export;
            sleep(transfer::BATCH_TIMEOUT).await;
            Err(Status::deadline_exceeded("the pages were not taken in time"))
        });
        Ok(stream::iter([Ok(response)]).chain(holding).boxed().into())
    }
}

fn to_status(error: Error) -> Status {
    Status::new(despina_plane::code_of(error.kind()), error.message())
}
