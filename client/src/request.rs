use std::{collections::BTreeMap, ops::Range, time::Duration};

use despina_proto::{
    InferParameter, ModelInferRequest,
    infer_parameter::ParameterChoice,
    model_infer_request::{InferInputTensor, InferRequestedOutputTensor},
};
use despina_tensor::{Buffer, Lease};
use serde_json::Value;

use crate::{
    Client, Error, Reference, Region, Result, Tensor, client::spell, region::Registration,
};

pub(crate) const JSON_PREFIX: &str = "JSON:";

/// One inference.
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

#[derive(Debug)]
pub(crate) enum Input {
    Tensor(Tensor),
    Reference(Reference),
}

type Destination = (Region, Range<usize>);

/// What must stay as it is until the server has answered.
#[derive(Default)]
pub(crate) struct Held {
    sources: Vec<Lease>,
    pub references: Vec<Reference>,
    pub destinations: Vec<(String, Lease)>,
}

impl Request {
    pub fn new(model: impl Into<String>) -> Self {
        Self { model: model.into(), ..Self::default() }
    }

    /// By default the server picks, usually the highest.
    pub fn version(self, version: u64) -> Self {
        Self { version: Some(version), ..self }
    }

    /// Each response repeats it.
    pub fn id(self, id: impl Into<String>) -> Self {
        Self { id: id.into(), ..self }
    }

    /// The call's deadline, which the server is told too.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Adds to the call's metadata, as `traceparent` and `x-request-id` are sent.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// A tensor in one of this client's regions is read where it lies.
    pub fn input(mut self, name: impl Into<String>, tensor: impl Into<Tensor>) -> Self {
        self.inputs.push((name.into(), Input::Tensor(tensor.into())));
        self
    }

    /// The server takes the tensor from its owner. Only Despina can.
    pub fn input_reference(mut self, name: impl Into<String>, reference: Reference) -> Self {
        self.inputs.push((name.into(), Input::Reference(reference)));
        self
    }

    /// Asks for an output. With none asked for, the server sends all.
    pub fn output(mut self, name: impl Into<String>) -> Self {
        self.outputs.push((name.into(), None));
        self
    }

    /// Asks for an output, to be written at the start of these bytes of a region.
    pub fn output_into(
        mut self,
        name: impl Into<String>,
        region: &Region,
        bytes: Range<usize>,
    ) -> Self {
        self.outputs.push((name.into(), Some((region.clone(), bytes))));
        self
    }

    /// Asks that outputs of at least so many bytes come as a [`Reference`]. A server other than
    /// Despina sends them as usual, and [`Response::take`](crate::Response::take) works either way.
    pub fn outputs_by_reference(self, min_bytes: usize) -> Self {
        self.parameter(despina_plane::THRESHOLD, min_bytes)
    }

    /// An object, an array or null travels as the string `JSON:` and then its JSON, which Despina
    /// decodes for the model.
    pub fn parameter(mut self, key: impl Into<String>, value: impl Into<Value>) -> Self {
        self.parameters.insert(key.into(), value.into());
        self
    }

    pub(crate) fn encode_for_stream(self, client: &Client) -> Result<(ModelInferRequest, Held)> {
        self.parameter("triton_enable_empty_final_response", true).encode(client)
    }

    pub(crate) fn encode(self, client: &Client) -> Result<(ModelInferRequest, Held)> {
        let is_ours = |lease: &Lease| {
            lease.keeper::<Registration>().is_some_and(|region| region.is_with(client))
        };
        let (mut message, mut held) = (ModelInferRequest::default(), Held::default());
        for (name, input) in self.inputs {
            let (data_type, shape) = match &input {
                Input::Tensor(tensor) => (tensor.data_type(), tensor.shape()),
                Input::Reference(reference) => (reference.data_type(), reference.shape()),
            };
            let (datatype, shape) =
                (data_type.name().to_owned(), shape.iter().map(|&dim| dim as i64).collect());
            let mut parameters = BTreeMap::new();
            match input {
                Input::Reference(reference) => {
                    parameters = encode([(
                        despina_plane::REFERENCE.to_owned(),
                        reference.descriptor.to_string().into(),
                    )]);
                    held.references.push(reference);
                }
                Input::Tensor(tensor) => match tensor.0.buffer() {
                    Buffer::Shared(lease) if is_ours(lease) => {
                        parameters = place(lease);
                        held.sources.push(lease.clone());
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
                .map(|(region, bytes)| region.place(bytes.start, bytes.len()))
                .transpose()?;
            if lease.as_ref().is_some_and(|lease| !is_ours(lease)) {
                return Err(Error::invalid(format!(
                    "the region for output '{name}' is not registered through this client"
                )));
            }
            let parameters = lease.as_ref().map(place).unwrap_or_default();
            held.destinations.extend(lease.map(|lease| (name.clone(), lease)));
            message.outputs.push(InferRequestedOutputTensor { name, parameters });
        }
        (message.model_name, message.model_version) = (self.model, spell(self.version));
        (message.id, message.parameters) = (self.id, encode(self.parameters));
        Ok((message, held))
    }
}

fn place(lease: &Lease) -> BTreeMap<String, InferParameter> {
    let values = [
        ("region", lease.region().name().into()),
        ("offset", lease.offset().into()),
        ("byte_size", lease.byte_size().into()),
    ];
    encode(values.map(|(key, value)| (format!("shared_memory_{key}"), value)))
}

fn encode(values: impl IntoIterator<Item = (String, Value)>) -> BTreeMap<String, InferParameter> {
    let choice = |value: Value| match value {
        Value::Bool(value) => ParameterChoice::BoolParam(value),
        Value::String(text) if !text.starts_with(JSON_PREFIX) => ParameterChoice::StringParam(text),
        other => (other.as_i64().map(ParameterChoice::Int64Param))
            .or(other.as_u64().map(ParameterChoice::Uint64Param))
            .or(other.as_f64().map(ParameterChoice::DoubleParam))
            .unwrap_or_else(|| ParameterChoice::StringParam(format!("{JSON_PREFIX}{other}"))),
    };
    values
        .into_iter()
        .map(|(key, value)| (key, InferParameter { parameter_choice: Some(choice(value)) }))
        .collect()
}
