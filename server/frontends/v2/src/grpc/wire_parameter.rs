//! Converts between the server's parameters and gRPC's `InferParameter`.

use despina_core::Parameter;
use despina_proto::{InferParameter, infer_parameter::ParameterChoice};
use despina_tensor::{Error, Quoted, Result};

/// Returns the value of a client's parameter. `key` is only for the error.
pub fn decode(key: &str, value: InferParameter) -> Result<Parameter> {
    Ok(match value.parameter_choice {
        Some(ParameterChoice::BoolParam(value)) => Parameter::Bool(value),
        Some(ParameterChoice::Int64Param(value)) => Parameter::Int(value),
        Some(ParameterChoice::Uint64Param(value)) => Parameter::Uint(value),
        Some(ParameterChoice::DoubleParam(value)) => Parameter::Float(value),
        Some(ParameterChoice::StringParam(value)) => Parameter::Text(value),
        None => return Err(Error::invalid(format!("parameter {} has no value", Quoted(key)))),
    })
}

/// Returns a parameter as gRPC carries it. gRPC has no JSON values, so those are sent as text.
pub fn encode(value: Parameter) -> InferParameter {
    let choice = match value.encoded() {
        structure @ Parameter::Json(_) => return encode(structure),
        Parameter::Bool(value) => ParameterChoice::BoolParam(value),
        Parameter::Int(value) => ParameterChoice::Int64Param(value),
        Parameter::Uint(value) => ParameterChoice::Uint64Param(value),
        Parameter::Float(value) => ParameterChoice::DoubleParam(value),
        Parameter::Text(value) => ParameterChoice::StringParam(value),
    };
    InferParameter { parameter_choice: Some(choice) }
}
