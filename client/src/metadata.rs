//! What a server says about itself and its models.

use despina_proto::{
    ModelMetadataResponse, model_metadata_response, repository_index_response::ModelIndex,
};

use crate::{DataType, Error, Result};

/// A server's description of itself, from [`Client::metadata`](crate::Client::metadata).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServerMetadata {
    /// The name of the server's software.
    pub name: String,
    /// The version of the server's software.
    pub version: String,
    /// The protocol extensions that the server supports, such as `model_repository`.
    pub extensions: Vec<String>,
}

/// A model's signature, from [`Client::model_metadata`](crate::Client::model_metadata).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelMetadata {
    /// The model's name.
    pub name: String,
    /// The versions of the model that the server has, as the protocol writes them.
    pub versions: Vec<String>,
    /// The model's platform or backend, such as `onnxruntime_onnx`.
    pub platform: String,
    /// The tensors that the model takes.
    pub inputs: Vec<TensorMetadata>,
    /// The tensors that the model returns.
    pub outputs: Vec<TensorMetadata>,
}

/// The description of one of a model's inputs or outputs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TensorMetadata {
    /// The name of the input or output.
    pub name: String,
    /// The type of the tensor's elements.
    pub data_type: DataType,
    /// The dimensions, beginning with the batch dimension if the model has one. A dimension of -1
    /// may have any size.
    pub shape: Vec<i64>,
}

/// One row of the server's repository index, from [`Client::models`](crate::Client::models).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelEntry {
    /// The model's name.
    pub name: String,
    /// The version that the row describes, or `None` if the server names none.
    pub version: Option<u64>,
    /// `READY`, `LOADING`, `UNLOADING` or `UNAVAILABLE`. It is empty if the model was never loaded.
    pub state: String,
    /// The server's explanation of why the model is not ready, if it has one.
    pub reason: String,
}

impl ModelMetadata {
    pub(crate) fn decode(response: ModelMetadataResponse) -> Result<Self> {
        let decode_tensors = |tensors: Vec<model_metadata_response::TensorMetadata>| {
            let tensors = tensors.into_iter().map(|tensor| {
                let data_type = tensor.datatype.parse().map_err(Error::from_internal)?;
                Ok(TensorMetadata { name: tensor.name, data_type, shape: tensor.shape })
            });
            tensors.collect::<Result<_>>()
        };
        let ModelMetadataResponse { name, versions, platform, inputs, outputs } = response;
        Ok(Self {
            name,
            versions,
            platform,
            inputs: decode_tensors(inputs)?,
            outputs: decode_tensors(outputs)?,
        })
    }
}

impl ModelEntry {
    pub(crate) fn decode(ModelIndex { name, version, state, reason }: ModelIndex) -> Self {
        Self { name, version: version.parse().ok(), state, reason }
    }
}
