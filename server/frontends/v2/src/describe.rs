//! Describes the server, its models and its regions, in gRPC messages that serve as HTTP's JSON
//! too.

use std::{
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use despina_core::{CallContext, Model, TensorSpec, statistics::TimeSpent};
use despina_proto::{
    InferBatchStatistics, InferStatistics, ModelMetadataResponse, ModelStatistics,
    ModelStatisticsResponse, ServerMetadataResponse, StatisticDuration,
    cuda_shared_memory_status_response::RegionStatus as CudaStatus,
    model_metadata_response::TensorMetadata, system_shared_memory_status_response::RegionStatus,
};
use despina_tensor::{Memory, Object, Region, Result};

use crate::{Principal, Server, regions::RegionKind};

/// The protocol's extensions that the server always has.
const EXTENSIONS: [&str; 14] = [
    "despina_reference",
    "generate",
    "classification",
    "sequence",
    "model_repository",
    "model_repository(unload_dependents)",
    "schedule_policy",
    "model_configuration",
    "binary_tensor_data",
    "parameters",
    "statistics",
    "trace",
    "logging",
    // This extension is Despina's own: the server honours the header `despina-tenant`.
    "despina_tenants",
];

/// Returns the server's metadata.
pub fn server(server: &Server) -> ServerMetadataResponse {
    let shared_memory = ["system_shared_memory", "cuda_shared_memory"];
    let shared_memory =
        shared_memory.into_iter().filter(|_| server.policy.shared_memory != Some(false));
    ServerMetadataResponse {
        name: server.name.clone(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        extensions: EXTENSIONS.into_iter().chain(shared_memory).map(str::to_owned).collect(),
    }
}

/// Returns a model's metadata, and first waits for the model if it loads on demand.
pub async fn model(
    server: &Server,
    name: &str,
    version: &str,
    context: &CallContext,
) -> Result<ModelMetadataResponse> {
    let model = server.get(name, version, 0, context).await?;
    let despina_proto::ModelConfig { platform, backend, .. } = model.config();
    let tensor = |spec: &TensorSpec| TensorMetadata {
        name: spec.name.to_string(),
        datatype: spec.data_type.to_string(),
        shape: spec.dims.clone(),
    };
    let versions = server.select(name, version)?;
    let platform = if platform.is_empty() { backend } else { platform };
    Ok(ModelMetadataResponse {
        name: name.to_owned(),
        versions: versions.iter().map(|model| model.version().to_string()).collect(),
        platform: platform.clone(),
        inputs: model.signature().inputs().iter().map(tensor).collect(),
        outputs: model.signature().outputs().iter().map(tensor).collect(),
    })
}

/// Returns the statistics of the models that match. An empty name or version matches all.
pub fn statistics(server: &Server, name: &str, version: &str) -> Result<ModelStatisticsResponse> {
    let models = server.select(name, version)?;
    let model_stats = models.iter().map(|model| model_statistics(model)).collect();
    Ok(ModelStatisticsResponse { model_stats })
}

fn model_statistics(model: &Model) -> ModelStatistics {
    let totals = model.statistics().totals();
    let spent = |TimeSpent { count, nanos }| Some(StatisticDuration { count, ns: nanos });
    let since_epoch = |last: std::time::Instant| {
        (SystemTime::now() - last.elapsed()).duration_since(UNIX_EPOCH).ok()
    };
    let batches = totals.batches.iter().map(|(&rows, compute)| InferBatchStatistics {
        batch_size: rows as u64,
        compute_input: spent(compute.input),
        compute_infer: spent(compute.infer),
        compute_output: spent(compute.output),
    });
    ModelStatistics {
        name: model.name().to_string(),
        version: model.version().to_string(),
        last_inference: totals
            .last_inference
            .and_then(since_epoch)
            .map_or(0, |time| time.as_millis() as u64),
        inference_count: totals.inference_count,
        execution_count: totals.execution_count,
        inference_stats: Some(InferStatistics {
            success: spent(totals.success),
            fail: spent(totals.fail),
            queue: spent(totals.queue),
            compute_input: spent(totals.compute.input),
            compute_infer: spent(totals.compute.infer),
            compute_output: spent(totals.compute.output),
            cache_hit: spent(totals.cache_hit),
            cache_miss: spent(totals.cache_miss),
        }),
        batch_stats: batches.collect(),
        ..Default::default()
    }
}

/// Returns the status of a caller's system region. An empty name means all of them.
pub fn regions(server: &Server, principal: Principal, name: &str) -> Result<Vec<RegionStatus>> {
    let status = |region: Arc<Region>| {
        let Memory::Object(Object { key, offset, .. }) = region.memory() else { return None };
        Some(RegionStatus {
            name: region.name().to_owned(),
            key: key.clone(),
            offset: *offset,
            byte_size: region.byte_size(),
        })
    };
    let regions = server.find_regions(principal, name, RegionKind::System)?;
    Ok(regions.into_iter().filter_map(status).collect())
}

/// Returns the status of a caller's CUDA region. An empty name means all of them.
pub fn cuda_regions(server: &Server, principal: Principal, name: &str) -> Result<Vec<CudaStatus>> {
    let status = |region: Arc<Region>| {
        Some(CudaStatus {
            name: region.name().to_owned(),
            device_id: region.device()?.ordinal().into(),
            byte_size: region.byte_size(),
        })
    };
    let regions = server.find_regions(principal, name, RegionKind::Cuda)?;
    Ok(regions.into_iter().filter_map(status).collect())
}
