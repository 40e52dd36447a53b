//! Converts the parameters of requests, responses and tensors between JSON values and protobuf.

use std::collections::BTreeMap;

use despina_proto::{InferParameter, infer_parameter::ParameterChoice};
use serde_json::Value;

/// The parameter with which Triton and Despina mark the last response to a request on a stream.
pub(crate) const FINAL_RESPONSE: &str = "triton_final_response";

/// The protocol has only scalar parameters, so any other value travels as a string: this prefix,
/// and then the value's JSON.
const JSON_PREFIX: &str = "JSON:";

pub(crate) fn encode_all(
    values: impl IntoIterator<Item = (String, Value)>,
) -> BTreeMap<String, InferParameter> {
    values
        .into_iter()
        .map(|(key, value)| (key, InferParameter { parameter_choice: Some(encode_value(value)) }))
        .collect()
}

fn encode_value(value: Value) -> ParameterChoice {
    match value {
        Value::Bool(value) => ParameterChoice::BoolParam(value),
        // A string that begins with the prefix goes to the next arm, which wraps it so that it
        // arrives unchanged.
        Value::String(text) if !text.starts_with(JSON_PREFIX) => ParameterChoice::StringParam(text),
        other => {
            if let Some(number) = other.as_i64() {
                ParameterChoice::Int64Param(number)
            } else if let Some(number) = other.as_u64() {
                ParameterChoice::Uint64Param(number)
            } else if let Some(number) = other.as_f64() {
                ParameterChoice::DoubleParam(number)
            } else {
                ParameterChoice::StringParam(format!("{JSON_PREFIX}{other}"))
            }
        }
    }
}

pub(crate) fn decode(parameter: InferParameter) -> Value {
    match parameter.parameter_choice {
        Some(ParameterChoice::BoolParam(value)) => value.into(),
        Some(ParameterChoice::Int64Param(value)) => value.into(),
        Some(ParameterChoice::Uint64Param(value)) => value.into(),
        Some(ParameterChoice::DoubleParam(value)) => value.into(),
        Some(ParameterChoice::StringParam(text)) => {
            let parsed =
                text.strip_prefix(JSON_PREFIX).and_then(|json| serde_json::from_str(json).ok());
            parsed.unwrap_or(text.into())
        }
        None => Value::Null,
    }
}
