use despina_proto::{
    ModelMetadataResponse, model_metadata_response, repository_index_response::ModelIndex,
};

use crate::{DataType, Error, Result};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServerMetadata {
    pub name: String,
    pub version: String,
    pub extensions: Vec<String>,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelMetadata {
    pub name: String,
    pub versions: Vec<String>,
    pub platform: String,
    pub inputs: Vec<TensorMetadata>,
    pub outputs: Vec<TensorMetadata>,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TensorMetadata {
    pub name: String,
    pub data_type: DataType,
    /// With the batch dimension, if there is one. -1 is any size.
    pub shape: Vec<i64>,
}

/// A line of the server's repository index.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelEntry {
    pub name: String,
    pub version: Option<u64>,
    /// `READY`, `LOADING`, `UNLOADING`, `UNAVAILABLE`, or empty if it was never loaded.
    pub state: String,
    /// Why it is not ready.
    pub reason: String,
}

impl ModelMetadata {
    pub(crate) fn read(answer: ModelMetadataResponse) -> Result<Self> {
        let side = |tensors: Vec<model_metadata_response::TensorMetadata>| {
            let tensors = tensors.into_iter().map(|tensor| {
                let data_type = tensor.datatype.parse().map_err(Error::of)?;
                Ok(TensorMetadata { name: tensor.name, data_type, shape: tensor.shape })
            });
            tensors.collect::<Result<_>>()
        };
        let ModelMetadataResponse { name, versions, platform, inputs, outputs } = answer;
        Ok(Self { name, versions, platform, inputs: side(inputs)?, outputs: side(outputs)? })
    }
}

impl ModelEntry {
    pub(crate) fn read(ModelIndex { name, version, state, reason }: ModelIndex) -> Self {
        Self { name, version: version.parse().ok(), state, reason }
    }
}
