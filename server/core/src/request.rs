//! What a caller asks of a model, and what it gets back.

use std::time::Duration;

use despina_tensor::{Error, Lease, Quoted, Result, Tensor};

/// The name of a model, tensor or parameter. Cloning one never allocates.
pub type Name = smol_str::SmolStr;

pub type Parameters = Vec<(Name, Parameter)>;

#[derive(Clone, Debug, PartialEq)]
pub enum Parameter {
    Bool(bool),
    Int(i64),
    Uint(u64),
    Float(f64),
    Text(String),
}

impl Parameter {
    pub fn to_bool(&self, key: &str) -> Result<bool> {
        match self {
            Self::Bool(value) => Ok(*value),
            _ => Err(self.is_not(key, "true or false")),
        }
    }

    pub fn to_unsigned(&self, key: &str) -> Result<u64> {
        match *self {
            Self::Uint(value) => Ok(value),
            Self::Int(value) if value >= 0 => Ok(value.unsigned_abs()),
            _ => Err(self.is_not(key, "an integer, 0 or more")),
        }
    }

    pub fn to_text(&self, key: &str) -> Result<&str> {
        match self {
            Self::Text(value) => Ok(value),
            _ => Err(self.is_not(key, "a string")),
        }
    }

    fn is_not(&self, key: &str, expected: &str) -> Error {
        let given = match self {
            Self::Bool(value) => value.to_string(),
            Self::Int(value) => value.to_string(),
            Self::Uint(value) => value.to_string(),
            Self::Float(value) => format!("{value:?}"),
            Self::Text(value) => format!("the string {}", Quoted(value)),
        };
        Error::invalid(format!("{} must be {expected}, not {given}", Quoted(key)))
    }
}

#[derive(Clone, Debug)]
pub struct Named {
    pub name: Name,
    pub tensor: Tensor,
}

#[derive(Debug, Default)]
pub struct Request {
    pub id: Name,
    pub inputs: Vec<Named>,
    /// Empty means every output.
    pub outputs: Vec<RequestedOutput>,
    pub parameters: Parameters,
    /// 1 is the most urgent, and 0 means the model's default.
    pub priority: u64,
    /// How long the request may wait in the queue, where the model's policy lets it choose.
    pub timeout: Option<Duration>,
}

impl Request {
    /// How much of our own memory the request holds while it waits.
    pub fn byte_size(&self) -> usize {
        let inputs = self.inputs.iter().map(Named::byte_size);
        self.id.len() + inputs.sum::<usize>() + parameter_bytes(&self.parameters)
    }
}

#[derive(Clone, Debug, Default)]
pub struct RequestedOutput {
    pub name: Name,
    /// If not 0, the output is replaced by this many of its highest classes.
    pub classes: usize,
    /// Where to write the output, in place of sending it.
    pub destination: Option<Lease>,
}

#[derive(Debug, Default)]
pub struct Response {
    pub outputs: Vec<Named>,
    pub parameters: Parameters,
}

impl Response {
    pub fn byte_size(&self) -> usize {
        let outputs = self.outputs.iter().map(Named::byte_size);
        size_of::<Self>() + outputs.sum::<usize>() + parameter_bytes(&self.parameters)
    }
}

impl Named {
    fn byte_size(&self) -> usize {
        match self.tensor.buffer() {
            despina_tensor::Buffer::Host(bytes) => size_of::<Self>() + bytes.len(),
            despina_tensor::Buffer::Shared(_) => size_of::<Self>(),
        }
    }
}

fn parameter_bytes(parameters: &Parameters) -> usize {
    let text = |value: &Parameter| if let Parameter::Text(text) = value { text.len() } else { 0 };
    parameters.iter().map(|entry| size_of_val(entry) + entry.0.len() + text(&entry.1)).sum()
}
