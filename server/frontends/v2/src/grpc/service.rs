//! The calls of `inference.GRPCInferenceService`, other than inference.

use std::sync::Arc;

use despina_core::{CallContext, ModelState, Parameter};
use despina_proto::{grpc_inference_service_server::GrpcInferenceService, *};
use despina_tensor::{Error, Quoted};
use tonic::{Request, Response, Status, Streaming, codegen::BoxStream};

use super::{GrpcFrontend, connection::GrpcConnection, to_status};
use crate::{Principal, Server, describe, load::LoadParameter, regions::RegionKind};

/// The error of the inference methods. tonic's trait requires them, but [`super::GrpcFrontend`] never
/// passes those calls to tonic.
const ROUTED_ELSEWHERE: &str = "an inference call reached the wrong handler";

type GrpcReply<T> = Result<Response<T>, Status>;

fn reply<T>(result: Result<T, Error>) -> GrpcReply<T> {
    result.map(Response::new).map_err(to_status)
}

/// Returns the reply of a method whose response has no fields.
fn empty_reply<T: Default>(result: Result<(), Error>) -> GrpcReply<T> {
    reply(result.map(|()| T::default()))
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

/// The implementation of `inference.GRPCInferenceService` for one connection.
pub struct InferenceService {
    pub connection: Arc<GrpcConnection>,
}

impl InferenceService {
    fn server(&self) -> &Arc<Server> {
        &self.connection.server
    }
}

#[tonic::async_trait]
impl GrpcInferenceService for InferenceService {
    type ModelStreamInferStream = BoxStream<ModelStreamInferResponse>;

    async fn model_infer(&self, _: Request<ModelInferRequest>) -> GrpcReply<ModelInferResponse> {
        Err(Status::internal(ROUTED_ELSEWHERE))
    }

    async fn model_stream_infer(
        &self,
        _: Request<Streaming<ModelInferRequest>>,
    ) -> GrpcReply<Self::ModelStreamInferStream> {
        Err(Status::internal(ROUTED_ELSEWHERE))
    }

    async fn server_live(&self, _: Request<ServerLiveRequest>) -> GrpcReply<ServerLiveResponse> {
        reply(Ok(ServerLiveResponse { live: true }))
    }

    async fn server_ready(&self, _: Request<ServerReadyRequest>) -> GrpcReply<ServerReadyResponse> {
        reply(Ok(ServerReadyResponse { ready: self.server().is_ready() }))
    }

    async fn model_ready(
        &self,
        request: Request<ModelReadyRequest>,
    ) -> GrpcReply<ModelReadyResponse> {
        let ModelReadyRequest { name, version } = request.get_ref();
        reply(Ok(ModelReadyResponse { ready: self.server().check_ready(name, version).is_ok() }))
    }

    async fn server_metadata(
        &self,
        _: Request<ServerMetadataRequest>,
    ) -> GrpcReply<ServerMetadataResponse> {
        reply(Ok(describe::server(self.server())))
    }

    async fn model_metadata(
        &self,
        request: Request<ModelMetadataRequest>,
    ) -> GrpcReply<ModelMetadataResponse> {
        let ModelMetadataRequest { name, version } = request.get_ref();
        reply(describe::model(self.server(), name, version, &call_context(&request)).await)
    }

    async fn model_config(
        &self,
        request: Request<ModelConfigRequest>,
    ) -> GrpcReply<ModelConfigResponse> {
        let ModelConfigRequest { name, version } = request.get_ref();
        let model = self.server().get(name, version, 0, &call_context(&request)).await;
        reply(model.map(|model| ModelConfigResponse { config: Some(model.config().clone()) }))
    }

    async fn model_statistics(
        &self,
        request: Request<ModelStatisticsRequest>,
    ) -> GrpcReply<ModelStatisticsResponse> {
        let ModelStatisticsRequest { name, version } = request.get_ref();
        reply(describe::statistics(self.server(), name, version))
    }

    async fn repository_index(
        &self,
        request: Request<RepositoryIndexRequest>,
    ) -> GrpcReply<RepositoryIndexResponse> {
        any_repository(&request.get_ref().repository_name)?;
        let index = self.server().index(request.get_ref().ready).await.map_err(to_status)?;
        let models = index.into_iter().map(|entry| repository_index_response::ModelIndex {
            name: entry.name.into(),
            version: entry.version.map(|version| version.to_string()).unwrap_or_default(),
            state: entry.state.map_or("", ModelState::name).to_owned(),
            reason: entry.reason,
        });
        reply(Ok(RepositoryIndexResponse { models: models.collect() }))
    }

    async fn repository_model_load(
        &self,
        request: Request<RepositoryModelLoadRequest>,
    ) -> GrpcReply<RepositoryModelLoadResponse> {
        use model_repository_parameter::ParameterChoice;
        let principal = principal(&request);
        let request = request.into_inner();
        any_repository(&request.repository_name)?;
        let parameters =
            request.parameters.into_iter().map(|(key, value)| match value.parameter_choice {
                Some(ParameterChoice::StringParam(text)) => (key, LoadParameter::Text(text)),
                Some(ParameterChoice::BytesParam(bytes)) => (key, LoadParameter::Bytes(bytes)),
                _ => (key, LoadParameter::Other),
            });
        let loaded = self.server().load(principal, request.model_name, parameters.collect());
        loaded.await.map_err(to_status)?.map_err(GrpcFrontend::refusal)?;
        reply(Ok(Default::default()))
    }

    async fn repository_model_unload(
        &self,
        request: Request<RepositoryModelUnloadRequest>,
    ) -> GrpcReply<RepositoryModelUnloadResponse> {
        let request = request.into_inner();
        any_repository(&request.repository_name)?;
        let parameters =
            request.parameters.into_iter().map(|(key, value)| match value.parameter_choice {
                Some(model_repository_parameter::ParameterChoice::BoolParam(flag)) => {
                    (key, Some(flag))
                }
                _ => (key, None),
            });
        empty_reply(self.server().unload(request.model_name, parameters.collect()).await)
    }

    async fn system_shared_memory_status(
        &self,
        request: Request<SystemSharedMemoryStatusRequest>,
    ) -> GrpcReply<SystemSharedMemoryStatusResponse> {
        let regions =
            describe::regions(self.server(), principal(&request), &request.get_ref().name)
                .map_err(to_status)?;
        let regions = regions.into_iter().map(|region| (region.name.clone(), region)).collect();
        reply(Ok(SystemSharedMemoryStatusResponse { regions }))
    }

    async fn system_shared_memory_register(
        &self,
        request: Request<SystemSharedMemoryRegisterRequest>,
    ) -> GrpcReply<SystemSharedMemoryRegisterResponse> {
        let SystemSharedMemoryRegisterRequest { name, key, offset, byte_size } = request.get_ref();
        let regions = self.server().regions(principal(&request));
        empty_reply(regions.and_then(|regions| regions.register(name, key, *offset, *byte_size)))
    }

    async fn system_shared_memory_unregister(
        &self,
        request: Request<SystemSharedMemoryUnregisterRequest>,
    ) -> GrpcReply<SystemSharedMemoryUnregisterResponse> {
        let name = &request.get_ref().name;
        empty_reply(self.server().unregister(principal(&request), name, RegionKind::System).await)
    }

    async fn cuda_shared_memory_status(
        &self,
        request: Request<CudaSharedMemoryStatusRequest>,
    ) -> GrpcReply<CudaSharedMemoryStatusResponse> {
        let regions =
            describe::cuda_regions(self.server(), principal(&request), &request.get_ref().name)
                .map_err(to_status)?;
        let regions = regions.into_iter().map(|region| (region.name.clone(), region)).collect();
        reply(Ok(CudaSharedMemoryStatusResponse { regions }))
    }

    async fn cuda_shared_memory_register(
        &self,
        request: Request<CudaSharedMemoryRegisterRequest>,
    ) -> GrpcReply<CudaSharedMemoryRegisterResponse> {
        let principal = principal(&request);
        let CudaSharedMemoryRegisterRequest { name, raw_handle, device_id, byte_size } =
            request.into_inner();
        let registered = self.server().register_cuda(
            &self.connection.peer,
            principal,
            name,
            raw_handle.into(),
            device_id,
            byte_size,
        );
        empty_reply(registered.await)
    }

    async fn cuda_shared_memory_unregister(
        &self,
        request: Request<CudaSharedMemoryUnregisterRequest>,
    ) -> GrpcReply<CudaSharedMemoryUnregisterResponse> {
        let name = &request.get_ref().name;
        empty_reply(self.server().unregister(principal(&request), name, RegionKind::Cuda).await)
    }

    async fn trace_setting(
        &self,
        request: Request<TraceSettingRequest>,
    ) -> GrpcReply<TraceSettingResponse> {
        let request = request.into_inner();
        let changes =
            request.settings.into_iter().map(|(key, setting)| (key, setting.value)).collect();
        let settings =
            self.server().trace_settings(&request.model_name, changes).map_err(to_status)?;
        let settings = settings
            .into_iter()
            .map(|(key, value)| (key, trace_setting_response::SettingValue { value }));
        reply(Ok(TraceSettingResponse { settings: settings.collect() }))
    }

    async fn log_settings(
        &self,
        request: Request<LogSettingsRequest>,
    ) -> GrpcReply<LogSettingsResponse> {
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
        self.server().log.update(&changes.collect()).map_err(to_status)?;
        let settings = self.server().log.list().map(|(key, value)| {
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

/// Refuses a request that names one repository, since every call acts on all of them.
fn any_repository(name: &str) -> Result<(), Status> {
    if name.is_empty() {
        return Ok(());
    }
    Err(Status::unimplemented(format!(
        "repository_name {} is not supported; leave it empty to mean all",
        Quoted(name)
    )))
}
