//! Builds an inference request, and encodes it as a protobuf message.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use despina_proto::{
    InferParameter, ModelInferRequest,
    model_infer_request::{InferInputTensor, InferRequestedOutputTensor},
};
use despina_tensor::{Buffer, Lease};
use serde_json::Value;

use crate::{Client, Error, Reference, Region, Result, Tensor, parameters, region::Registration};

/// An inference request, for [`Client::infer`] or [`Client::stream`].
///
/// ```
/// use despina_client::{Request, ndarray::array};
///
/// let request = Request::new("add_sub")
///     .input("A", array![[1f32, 2.0, 3.0, 4.0]])
///     .input("B", array![[1f32, 1.0, 1.0, 1.0]])
///     .output("SUM")
///     .timeout(std::time::Duration::from_secs(5));
/// ```
#[derive(Debug, Default)]
#[must_use]
pub struct Request {
    pub(crate) model: String,
    pub(crate) version: Option<u64>,
    id: String,
    pub(crate) inputs: Vec<(String, Input)>,
    outputs: Vec<(String, Option<Destination>)>,
    pub(crate) parameters: BTreeMap<String, Value>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) headers: Vec<(String, String)>,
}

/// The data of one input.
#[derive(Debug)]
pub(crate) enum Input {
    Tensor(Tensor),
    Reference(Reference),
}

/// The region, and the range of bytes in it, that an output is to be written to.
type Destination = (Region, Range<usize>);

/// The memory outside its message that a request uses. Holding this until the server has answered
/// keeps regions registered and references on offer.
#[derive(Default)]
pub(crate) struct RequestMemory {
    /// The inputs that the server reads from regions.
    sources: Vec<Lease>,
    /// The inputs that the server takes from their owners.
    pub references: Vec<Reference>,
    /// The ranges of regions that the server writes outputs to, by the output's name.
    pub destinations: Vec<(String, Lease)>,
}

impl Request {
    /// Starts a request to the model with this name.
    pub fn new(model: impl Into<String>) -> Self {
        Self { model: model.into(), ..Self::default() }
    }

    /// Chooses the model's version. By default the server chooses, usually the highest.
    pub fn version(self, version: u64) -> Self {
        Self { version: Some(version), ..self }
    }

    /// Sets an id, which the server repeats in each [`Response::id`](crate::Response::id).
    pub fn id(self, id: impl Into<String>) -> Self {
        Self { id: id.into(), ..self }
    }

    /// Sets how long the call may take, in place of the client's default. The server is told the
    /// deadline too.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Adds a gRPC header, such as `traceparent` or `x-request-id`. The call fails if the name or
    /// the value is not valid in a header.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// Adds an input, given as a [`Tensor`] or an `ndarray` array.
    ///
    /// If the tensor is in a [`Region`] of the client that sends the request, the server reads it
    /// in place. Any other tensor is sent in the message, which may hold 2 GiB in all.
    pub fn input(mut self, name: impl Into<String>, tensor: impl Into<Tensor>) -> Self {
        self.inputs.push((name.into(), Input::Tensor(tensor.into())));
        self
    }

    /// Adds an input that the server takes directly from the tensor's owner. Only Despina supports
    /// this.
    pub fn input_reference(mut self, name: impl Into<String>, reference: Reference) -> Self {
        self.inputs.push((name.into(), Input::Reference(reference)));
        self
    }

    /// Asks for an output by name. If a request asks for none, the server returns all outputs.
    pub fn output(mut self, name: impl Into<String>) -> Self {
        self.outputs.push((name.into(), None));
        self
    }

    /// Asks for an output, and has the server write it into a region, at the start of the range
    /// `bytes`.
    ///
    /// The range must be large enough for the output, and the region must belong to the client that
    /// sends the request. The tensor in the response points into the region, unless it is a BYTES
    /// tensor, which is copied out.
    pub fn output_into(
        mut self,
        name: impl Into<String>,
        region: &Region,
        bytes: Range<usize>,
    ) -> Self {
        self.outputs.push((name.into(), Some((region.clone(), bytes))));
        self
    }

    /// Asks that each output of at least `min_bytes` stay on the server and come as a
    /// [`Reference`].
    ///
    /// A server other than Despina sends the outputs as usual.
    /// [`Response::take`](crate::Response::take) works either way.
    pub fn outputs_by_reference(self, min_bytes: usize) -> Self {
        self.parameter(despina_plane::REFERENCE_THRESHOLD_PARAMETER, min_bytes)
    }

    /// Sets a request parameter, such as `sequence_id`, `priority` or `temperature`.
    ///
    /// The protocol has only booleans, numbers and strings. An object, an array or null therefore
    /// travels as the string `JSON:` followed by its JSON, which Despina decodes for the model.
    pub fn parameter(mut self, key: impl Into<String>, value: impl Into<Value>) -> Self {
        self.parameters.insert(key.into(), value.into());
        self
    }

    /// Encodes the request as [`Self::encode`] does, and asks the server to mark the end of its
    /// responses even if that takes an empty one.
    pub(crate) fn encode_for_stream(
        self,
        client: &Client,
    ) -> Result<(ModelInferRequest, RequestMemory)> {
        self.parameter("triton_enable_empty_final_response", true).encode(client)
    }

    /// Returns the message, and the memory that must be held until the server has answered it.
    pub(crate) fn encode(self, client: &Client) -> Result<(ModelInferRequest, RequestMemory)> {
        let is_in_own_region = |lease: &Lease| {
            lease
                .attachment::<Registration>()
                .is_some_and(|region| region.is_registered_with(client))
        };
        let mut message = ModelInferRequest::default();
        let mut memory = RequestMemory::default();
        for (name, input) in self.inputs {
            let (data_type, shape) = match &input {
                Input::Tensor(tensor) => (tensor.data_type(), tensor.shape()),
                Input::Reference(reference) => (reference.data_type(), reference.shape()),
            };
            let datatype = data_type.name().to_owned();
            let shape = shape.iter().map(|&dim| dim as i64).collect();
            let mut parameters = BTreeMap::new();
            match input {
                Input::Reference(reference) => {
                    let descriptor = reference.descriptor.to_string().into();
                    parameters = parameters::encode_all([(
                        despina_plane::REFERENCE_PARAMETER.to_owned(),
                        descriptor,
                    )]);
                    memory.references.push(reference);
                }
                Input::Tensor(tensor) => match tensor.0.buffer() {
                    Buffer::Shared(lease) if is_in_own_region(lease) => {
                        parameters = shared_memory_parameters(lease);
                        memory.sources.push(lease.clone());
                    }
                    _ => message.raw_input_contents.push(tensor.to_bytes()?),
                },
            }
            message.inputs.push(InferInputTensor {
                name,
                datatype,
                shape,
                parameters,
                contents: None,
            });
        }
        let byte_size: usize = message.raw_input_contents.iter().map(|raw| raw.len()).sum();
        if byte_size > i32::MAX as usize {
            return Err(Error::invalid(format!(
                "the inputs take {byte_size} bytes, over gRPC's limit of 2 GiB; use a region or a reference"
            )));
        }
        for (name, destination) in self.outputs {
            let lease = destination
                .map(|(region, bytes)| region.lease(bytes.start, bytes.len()))
                .transpose()?;
            if lease.as_ref().is_some_and(|lease| !is_in_own_region(lease)) {
                return Err(Error::invalid(format!(
                    "the region for output '{name}' is not registered through this client"
                )));
            }
            let mut parameters = BTreeMap::new();
            if let Some(lease) = lease {
                parameters = shared_memory_parameters(&lease);
                memory.destinations.push((name.clone(), lease));
            }
            message.outputs.push(InferRequestedOutputTensor { name, parameters });
        }
        message.model_name = self.model;
        message.model_version = version_string(self.version);
        message.id = self.id;
        message.parameters = parameters::encode_all(self.parameters);
        Ok((message, memory))
    }
}

/// Returns the parameters that tell the server where in a region a tensor is.
fn shared_memory_parameters(lease: &Lease) -> BTreeMap<String, InferParameter> {
    let values = [
        ("region", lease.region().name().into()),
        ("offset", lease.offset().into()),
        ("byte_size", lease.byte_size().into()),
    ];
    parameters::encode_all(values.map(|(key, value)| (format!("shared_memory_{key}"), value)))
}

/// Writes a version as the protocol does, where an empty string leaves the choice to the server.
pub(crate) fn version_string(version: Option<u64>) -> String {
    version.map(|version| version.to_string()).unwrap_or_default()
}
