//! What a caller asks of a model, and what it gets back.

use std::{sync::Arc, time::Duration};

use despina_tensor::{Error, Lease, OutputAllocator, Quoted, Result, Tensor};

use crate::{Tenant, resume::Progress, routing::Routing, trace::Trace};

/// The name of a model, tensor or parameter. Cloning one never allocates.
pub type Name = smol_str::SmolStr;

pub type Parameters = Vec<(Name, Parameter)>;

/// The value of one of a request's or a response's `parameters`.
#[derive(Clone, Debug, PartialEq)]
pub enum Parameter {
    Bool(bool),
    Int(i64),
    Uint(u64),
    Float(f64),
    Text(String),
    /// An object, an array or null.
    Json(Box<serde_json::Value>),
}

impl Parameter {
    const JSON_PREFIX: &str = "JSON:";
    /// The limit on a structured value's text. Once parsed, the value takes many times this.
    const MAX_JSON_BYTES: usize = 1 << 20;

    /// Parses a string that holds a structured value. The protocol has no such values, so one
    /// travels as `JSON:` and then its JSON. `key` names the parameter, for errors.
    pub fn decoded(self, key: &str) -> Result<Self> {
        let json = match &self {
            Self::Text(text) => text.strip_prefix(Self::JSON_PREFIX),
            _ => None,
        };
        let problem = match json {
            None => return Ok(self),
            Some(json) if json.len() > Self::MAX_JSON_BYTES => {
                format!("has {} bytes, over the limit of {}", json.len(), Self::MAX_JSON_BYTES)
            }
            Some(json) => match serde_json::from_str::<serde_json::Value>(json) {
                Ok(value) => return Ok(value.into()),
                Err(error) => format!("is not JSON: {error}"),
            },
        };
        Err(Error::invalid(format!("what follows 'JSON:' in parameter {} {problem}", Quoted(key))))
    }

    /// Undoes [`Self::decoded`], and so never returns [`Self::Json`].
    pub fn encoded(self) -> Self {
        match self {
            Self::Text(ref text) if !text.starts_with(Self::JSON_PREFIX) => self,
            Self::Text(_) | Self::Json(_) => {
                Self::Text(format!("{}{}", Self::JSON_PREFIX, serde_json::Value::from(self)))
            }
            plain => plain,
        }
    }

    pub fn to_bool(&self, key: &str) -> Result<bool> {
        match self {
            Self::Bool(value) => Ok(*value),
            _ => Err(self.mismatch(key, "true or false")),
        }
    }

    pub fn to_unsigned(&self, key: &str) -> Result<u64> {
        match *self {
            Self::Uint(value) => Ok(value),
            Self::Int(value) if value >= 0 => Ok(value.unsigned_abs()),
            _ => Err(self.mismatch(key, "an integer, 0 or more")),
        }
    }

    pub fn to_text(&self, key: &str) -> Result<&str> {
        match self {
            Self::Text(value) => Ok(value),
            _ => Err(self.mismatch(key, "a string")),
        }
    }

    /// Returns the error for a value of the wrong type.
    fn mismatch(&self, key: &str, expected: &str) -> Error {
        let given = match self {
            Self::Bool(value) => value.to_string(),
            Self::Int(value) => value.to_string(),
            Self::Uint(value) => value.to_string(),
            Self::Float(value) => format!("{value:?}"),
            Self::Text(value) => format!("the string {}", Quoted(value)),
            Self::Json(_) => "a structure".to_owned(),
        };
        Error::invalid(format!("{} must be {expected}, not {given}", Quoted(key)))
    }
}

impl From<serde_json::Value> for Parameter {
    fn from(value: serde_json::Value) -> Self {
        match value {
            serde_json::Value::Bool(value) => Self::Bool(value),
            serde_json::Value::String(text) => Self::Text(text),
            other => (other.as_i64().map(Self::Int))
                .or(other.as_u64().map(Self::Uint))
                .or(other.as_f64().map(Self::Float))
                .unwrap_or_else(|| Self::Json(Box::new(other))),
        }
    }
}

impl From<Parameter> for serde_json::Value {
    /// A float that is not finite becomes its name, since null would mean that it is absent.
    fn from(parameter: Parameter) -> Self {
        match parameter {
            Parameter::Bool(value) => value.into(),
            Parameter::Int(value) => value.into(),
            Parameter::Uint(value) => value.into(),
            Parameter::Float(value) if value.is_finite() => value.into(),
            Parameter::Float(value) => value.to_string().into(),
            Parameter::Text(text) => text.into(),
            Parameter::Json(value) => *value,
        }
    }
}

/// An input or an output.
#[derive(Clone, Debug)]
pub struct NamedTensor {
    pub name: Name,
    pub tensor: Tensor,
}

/// One inference request.
#[derive(Debug, Default)]
pub struct Request {
    /// The caller's own id for the request, which may be empty.
    pub id: Name,
    /// A frontend sets the tenant from the caller's key. A model passes it on to those that it calls.
    pub tenant: Tenant,
    pub inputs: Vec<NamedTensor>,
    /// The outputs that the caller wants. An empty list means every output.
    pub outputs: Vec<RequestedOutput>,
    /// Whether the caller listed any outputs. It is set when the request is admitted.
    pub names_outputs: bool,
    /// Whether the caller asked for this version of the model by its number.
    pub names_version: bool,
    /// Whether the chat layer made the request, from the inputs that the model's config lists.
    pub is_from_chat_layer: bool,
    /// Whether the model sent the request to itself, as a part of a request that it is running.
    pub is_recursive: bool,
    /// Whether an ensemble sent the request to one of its steps. Its parameters may then be meant
    /// for another step.
    pub is_step: bool,
    pub parameters: Parameters,
    /// 1 is the most urgent, and 0 means the model's default.
    pub priority: u64,
    /// How long the request may wait in the queue, where the model's policy lets it choose.
    pub timeout: Option<Duration>,
    /// Provides memory for the outputs that have no destination, if the caller takes them by reference.
    pub output_allocator: Option<Arc<dyn OutputAllocator>>,
    /// The request's place in its call's trace. A model passes it on to those that it calls.
    pub trace: Option<Arc<Trace>>,
    /// At a gateway, where the caller asks for a worker and learns which one it got.
    pub routing: Option<Arc<Routing>>,
}

impl Request {
    /// Returns how much of our own memory the request holds while it waits.
    pub fn byte_size(&self) -> usize {
        let inputs = self.inputs.iter().map(NamedTensor::byte_size);
        self.id.len() + inputs.sum::<usize>() + parameter_bytes(&self.parameters)
    }
}

/// An output that a caller wants, and how it wants it.
#[derive(Clone, Debug, Default)]
pub struct RequestedOutput {
    pub name: Name,
    /// If this is not 0, the output is replaced by this many of its highest classes.
    pub classes: usize,
    /// The client's shared memory to write the output to, in place of sending it.
    pub destination: Option<Lease>,
    /// Provides a destination once the output's size is known, if it has none.
    pub output_allocator: Option<Arc<dyn OutputAllocator>>,
}

impl RequestedOutput {
    pub fn named(name: Name) -> Self {
        Self { name, ..Self::default() }
    }
}

/// One response of a model. A decoupled model may send any number for a request.
#[derive(Clone, Debug, Default)]
pub struct Response {
    pub outputs: Vec<NamedTensor>,
    pub parameters: Parameters,
    /// Only a [resumed](crate::Model::resume) generation has this, and then it has nothing else.
    pub progress: Option<Box<Progress>>,
}

impl Response {
    pub fn new(outputs: Vec<NamedTensor>, parameters: Parameters) -> Self {
        Self { outputs, parameters, progress: None }
    }

    /// The version is kept in this parameter, so that it stays with the response in a cache and through a gateway.
    const VERSION: &str = "despina_model_version";

    /// Records the version that answered, for a remote model whose own version has another number.
    pub fn set_version(&mut self, version: u64) {
        self.parameters.push((Self::VERSION.into(), Parameter::Uint(version)));
    }

    /// Takes out the version that a frontend reports in place of the model's own, if there is one.
    pub fn take_version(&mut self) -> Option<u64> {
        let position = self.parameters.iter().position(|(key, _)| key == Self::VERSION)?;
        let (_, version) = self.parameters.remove(position);
        version.to_unsigned(Self::VERSION).ok()
    }

    pub fn byte_size(&self) -> usize {
        let outputs = self.outputs.iter().map(NamedTensor::byte_size);
        let progress = self.progress.as_ref().map_or(0, |progress| progress.byte_size());
        size_of::<Self>() + outputs.sum::<usize>() + parameter_bytes(&self.parameters) + progress
    }
}

impl NamedTensor {
    fn byte_size(&self) -> usize {
        match self.tensor.buffer() {
            despina_tensor::Buffer::Host(bytes) => size_of::<Self>() + bytes.len(),
            despina_tensor::Buffer::Shared(_) => size_of::<Self>(),
        }
    }
}

fn parameter_bytes(parameters: &Parameters) -> usize {
    let heap_bytes = |value: &Parameter| match value {
        Parameter::Text(text) => text.len(),
        Parameter::Json(value) => json_bytes(value),
        _ => 0,
    };
    let entries = parameters.iter().map(|(key, value)| key.len() + heap_bytes(value));
    size_of_val(&parameters[..]) + entries.sum::<usize>()
}

fn json_bytes(value: &serde_json::Value) -> usize {
    size_of_val(value)
        + match value {
            serde_json::Value::String(text) => text.len(),
            serde_json::Value::Array(items) => items.iter().map(json_bytes).sum(),
            serde_json::Value::Object(map) => {
                map.iter().map(|(key, item)| key.len() + json_bytes(item)).sum()
            }
            _ => 0,
        }
}
