//! The calls of `inference.GRPCInferenceService`, other than inference.

use std::sync::Arc;

use despina_core::{CallContext, Parameter, State};
use despina_proto::{grpc_inference_service_server::GrpcInferenceService, *};
use despina_tensor::{Error, Quoted};
use tonic::{Request, Response, Status, Streaming, codegen::BoxStream};

use super::{Grpc, caller::Caller, status};
use crate::{Principal, describe, load::LoadParameter};

/// The trait asks for the inference calls too, but [`super::Grpc`] never gives those to tonic.
const ROUTED_ELSEWHERE: &str = "an inference call reached the wrong handler";

type Reply<T> = Result<Response<T>, Status>;

fn reply<T>(result: Result<T, Error>) -> Reply<T> {
    result.map(Response::new).map_err(status)
}

/// What a handler needs besides its message. tonic's trait has no argument for it, so it travels in
/// the request's extensions.
#[derive(Clone)]
pub struct CallExtension {
    pub principal: Principal,
    pub context: CallContext,
}

/// Returns the caller's rights. Every call is given them as it is admitted, and the default has none.
fn principal<T>(request: &Request<T>) -> Principal {
    request.extensions().get::<CallExtension>().map(|call| call.principal).unwrap_or_default()
}

fn call_context<T>(request: &Request<T>) -> CallContext {
    request.extensions().get::<CallExtension>().map(|call| call.context.clone()).unwrap_or_default()
}

pub struct Inference(pub Arc<Caller>);

#[tonic::async_trait]
impl GrpcInferenceService for Inference {
    type ModelStreamInferStream = BoxStream<ModelStreamInferResponse>;

    async fn model_infer(&self, _: Request<ModelInferRequest>) -> Reply<ModelInferResponse> {
        Err(Status::internal(ROUTED_ELSEWHERE))
    }

    async fn model_stream_infer(
        &self,
        _: Request<Streaming<ModelInferRequest>>,
    ) -> Reply<Self::ModelStreamInferStream> {
        Err(Status::internal(ROUTED_ELSEWHERE))
    }

    async fn server_live(&self, _: Request<ServerLiveRequest>) -> Reply<ServerLiveResponse> {
        reply(Ok(ServerLiveResponse { live: true }))
    }

    async fn server_ready(&self, _: Request<ServerReadyRequest>) -> Reply<ServerReadyResponse> {
        reply(Ok(ServerReadyResponse { ready: self.0.server.is_ready() }))
    }

    async fn model_ready(&self, request: Request<ModelReadyRequest>) -> Reply<ModelReadyResponse> {
        let ModelReadyRequest { name, version } = request.get_ref();
        reply(Ok(ModelReadyResponse { ready: self.0.server.check_ready(name, version).is_ok() }))
    }

    async fn server_metadata(
        &self,
        _: Request<ServerMetadataRequest>,
    ) -> Reply<ServerMetadataResponse> {
        reply(Ok(describe::server(&self.0.server)))
    }

    async fn model_metadata(
        &self,
        request: Request<ModelMetadataRequest>,
    ) -> Reply<ModelMetadataResponse> {
        let ModelMetadataRequest { name, version } = request.get_ref();
        reply(describe::model(&self.0.server, name, version, &call_context(&request)).await)
    }

    async fn model_config(
        &self,
        request: Request<ModelConfigRequest>,
    ) -> Reply<ModelConfigResponse> {
        let ModelConfigRequest { name, version } = request.get_ref();
        let model = self.0.server.get(name, version, 0, &call_context(&request)).await;
        reply(model.map(|model| ModelConfigResponse { config: Some(model.config().clone()) }))
    }

    async fn model_statistics(
        &self,
        request: Request<ModelStatisticsRequest>,
    ) -> Reply<ModelStatisticsResponse> {
        reply(describe::statistics(
            &self.0.server,
            &request.get_ref().name,
            &request.get_ref().version,
        ))
    }

    async fn repository_index(
        &self,
        request: Request<RepositoryIndexRequest>,
    ) -> Reply<RepositoryIndexResponse> {
        any_repository(&request.get_ref().repository_name)?;
        let index = self.0.server.index(request.get_ref().ready).await.map_err(status)?;
        let models = index.into_iter().map(|entry| repository_index_response::ModelIndex {
            name: entry.name.into(),
            version: entry.version.map(|version| version.to_string()).unwrap_or_default(),
            state: entry.state.map_or("", State::name).to_owned(),
            reason: entry.reason,
        });
        reply(Ok(RepositoryIndexResponse { models: models.collect() }))
    }

    async fn repository_model_load(
        &self,
        request: Request<RepositoryModelLoadRequest>,
    ) -> Reply<RepositoryModelLoadResponse> {
        use model_repository_parameter::ParameterChoice;
        let (principal, request) = (principal(&request), request.into_inner());
        any_repository(&request.repository_name)?;
        let parameters =
            request.parameters.into_iter().map(|(key, value)| match value.parameter_choice {
                Some(ParameterChoice::StringParam(text)) => (key, LoadParameter::Text(text)),
                Some(ParameterChoice::BytesParam(bytes)) => (key, LoadParameter::Bytes(bytes)),
                _ => (key, LoadParameter::Other),
            });
        let loaded = self.0.server.load(principal, request.model_name, parameters.collect());
        loaded.await.map_err(status)?.map_err(Grpc::refusal)?;
        reply(Ok(Default::default()))
    }

    async fn repository_model_unload(
        &self,
        request: Request<RepositoryModelUnloadRequest>,
    ) -> Reply<RepositoryModelUnloadResponse> {
        let request = request.into_inner();
        any_repository(&request.repository_name)?;
        let parameters =
            request.parameters.into_iter().map(|(key, value)| match value.parameter_choice {
                Some(model_repository_parameter::ParameterChoice::BoolParam(flag)) => {
                    (key, Some(flag))
                }
                _ => (key, None),
            });
        reply(
            self.0
                .server
                .unload(request.model_name, parameters.collect())
                .await
                .map(|()| Default::default()),
        )
    }

    async fn system_shared_memory_status(
        &self,
        request: Request<SystemSharedMemoryStatusRequest>,
    ) -> Reply<SystemSharedMemoryStatusResponse> {
        let regions =
            describe::regions(&self.0.server, principal(&request), &request.get_ref().name)
                .map_err(status)?;
        let regions = regions.into_iter().map(|region| (region.name.clone(), region)).collect();
        reply(Ok(SystemSharedMemoryStatusResponse { regions }))
    }

    async fn system_shared_memory_register(
        &self,
        request: Request<SystemSharedMemoryRegisterRequest>,
    ) -> Reply<SystemSharedMemoryRegisterResponse> {
        let SystemSharedMemoryRegisterRequest { name, key, offset, byte_size } = request.get_ref();
        reply(
            self.0
                .server
                .regions(principal(&request))
                .and_then(|regions| regions.register(name, key, *offset, *byte_size))
                .map(|()| Default::default()),
        )
    }

    async fn system_shared_memory_unregister(
        &self,
        request: Request<SystemSharedMemoryUnregisterRequest>,
    ) -> Reply<SystemSharedMemoryUnregisterResponse> {
        reply(
            self.0
                .server
                .unregister(principal(&request), &request.get_ref().name, false)
                .await
                .map(|()| Default::default()),
        )
    }

    async fn cuda_shared_memory_status(
        &self,
        request: Request<CudaSharedMemoryStatusRequest>,
    ) -> Reply<CudaSharedMemoryStatusResponse> {
        let regions =
            describe::cuda_regions(&self.0.server, principal(&request), &request.get_ref().name)
                .map_err(status)?;
        let regions = regions.into_iter().map(|region| (region.name.clone(), region)).collect();
        reply(Ok(CudaSharedMemoryStatusResponse { regions }))
    }

    async fn cuda_shared_memory_register(
        &self,
        request: Request<CudaSharedMemoryRegisterRequest>,
    ) -> Reply<CudaSharedMemoryRegisterResponse> {
        let principal = principal(&request);
        let CudaSharedMemoryRegisterRequest { name, raw_handle, device_id, byte_size } =
            request.into_inner();
        let registered = self.0.server.register_cuda(
            &self.0.peer,
            principal,
            name,
            raw_handle.into(),
            (device_id, byte_size),
        );
        reply(registered.await.map(|()| Default::default()))
    }

    async fn cuda_shared_memory_unregister(
        &self,
        request: Request<CudaSharedMemoryUnregisterRequest>,
    ) -> Reply<CudaSharedMemoryUnregisterResponse> {
        reply(
            self.0
                .server
                .unregister(principal(&request), &request.get_ref().name, true)
                .await
                .map(|()| Default::default()),
        )
    }

    async fn trace_setting(
        &self,
        request: Request<TraceSettingRequest>,
    ) -> Reply<TraceSettingResponse> {
        let request = request.into_inner();
        let changes =
            request.settings.into_iter().map(|(key, setting)| (key, setting.value)).collect();
        let settings =
            self.0.server.trace_settings(&request.model_name, changes).map_err(status)?;
        let settings = settings
            .into_iter()
            .map(|(key, value)| (key, trace_setting_response::SettingValue { value }));
        reply(Ok(TraceSettingResponse { settings: settings.collect() }))
    }

    async fn log_settings(
        &self,
        request: Request<LogSettingsRequest>,
    ) -> Reply<LogSettingsResponse> {
        use log_settings_request::setting_value::ParameterChoice as Given;
        use log_settings_response::{SettingValue, setting_value::ParameterChoice as Shown};
        // tritonclient sends a key with no value to leave it as it is.
        let changes = request.into_inner().settings.into_iter().filter_map(|(key, setting)| {
            let value = match setting.parameter_choice? {
                Given::BoolParam(value) => Parameter::Bool(value),
                Given::Uint32Param(value) => Parameter::Uint(value.into()),
                Given::StringParam(value) => Parameter::Text(value),
            };
            Some((key.into(), value))
        });
        self.0.server.log.update(&changes.collect()).map_err(status)?;
        let settings = self.0.server.log.list().map(|(key, value)| {
            let parameter_choice = match value {
                Parameter::Bool(value) => Some(Shown::BoolParam(value)),
                Parameter::Uint(value) => value.try_into().ok().map(Shown::Uint32Param),
                Parameter::Text(value) => Some(Shown::StringParam(value)),
                Parameter::Int(_) | Parameter::Float(_) | Parameter::Json(_) => None,
            };
            (key.to_owned(), SettingValue { parameter_choice })
        });
        reply(Ok(LogSettingsResponse { settings: settings.into() }))
    }
}

fn any_repository(name: &str) -> Result<(), Status> {
    if name.is_empty() {
        return Ok(());
    }
    Err(Status::unimplemented(format!(
        "repository_name {} is not supported; leave it empty to mean all",
        Quoted(name)
    )))
}
