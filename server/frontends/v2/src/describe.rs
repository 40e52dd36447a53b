//! Metadata and statistics, in messages that serve as HTTP's JSON too.

use std::{
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use despina_core::{CallContext, Model, TensorSpec, statistics::Spent};
use despina_proto::{
    InferBatchStatistics, InferStatistics, ModelMetadataResponse, ModelStatistics,
    ModelStatisticsResponse, ServerMetadataResponse, StatisticDuration,
    cuda_shared_memory_status_response::RegionStatus as CudaStatus,
    model_metadata_response::TensorMetadata, system_shared_memory_status_response::RegionStatus,
};
use despina_tensor::{Memory, Object, Region, Result};

use crate::{Principal, Server};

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
    // Our own: the server honours the header `despina-tenant`.
    "despina_tenants",
];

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
    Ok(ModelMetadataResponse {
        name: name.to_owned(),
        versions: server
            .select(name, version)?
            .iter()
            .map(|model| model.version().to_string())
            .collect(),
        platform: [platform, backend]
            .into_iter()
            .find(|it| !it.is_empty())
            .cloned()
            .unwrap_or_default(),
        inputs: model.signature().inputs().iter().map(tensor).collect(),
        outputs: model.signature().outputs().iter().map(tensor).collect(),
    })
}

pub fn statistics(server: &Server, name: &str, version: &str) -> Result<ModelStatisticsResponse> {
    Ok(ModelStatisticsResponse {
        model_stats: server
            .select(name, version)?
            .iter()
            .map(|model| model_statistics(model))
            .collect(),
    })
}

fn model_statistics(model: &Model) -> ModelStatistics {
    let totals = model.statistics().totals();
    let spent = |Spent { count, nanos }| Some(StatisticDuration { count, ns: nanos });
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

/// An empty name means every region.
pub fn regions(server: &Server, principal: Principal, name: &str) -> Result<Vec<RegionStatus>> {
    let status = |region: Arc<Region>| {
        let Memory::Object(Object { key, offset, .. }) = region.memory() else { return None };
        let (name, byte_size) = (region.name().to_owned(), region.byte_size());
        Some(RegionStatus { name, key: key.clone(), offset: *offset, byte_size })
    };
    Ok(server.find_regions(principal, name, false)?.into_iter().filter_map(status).collect())
}

pub fn cuda_regions(server: &Server, principal: Principal, name: &str) -> Result<Vec<CudaStatus>> {
    let status = |region: Arc<Region>| {
        let (name, byte_size) = (region.name().to_owned(), region.byte_size());
        Some(CudaStatus { name, device_id: region.device()?.ordinal().into(), byte_size })
    };
    Ok(server.find_regions(principal, name, true)?.into_iter().filter_map(status).collect())
}
