//! Writes an inference response's body: JSON, and after it the outputs that were asked for as
//! bytes.

use bytes::Bytes;
use despina_core::{Name, NamedTensor, Parameter, Response};
use despina_tensor::{Buffer, Result};
use http::{HeaderValue, StatusCode};
use smallvec::SmallVec;

use super::{
    Body, HEADER_LENGTH, JSON, elements,
    json::{write_float, write_integer, write_list, write_string},
    request::BinaryOutputs,
    respond,
};
use crate::parameters::about_tensor;

/// What a request settles about its response: the fields to repeat, and the form of each output.
pub struct ResponseLayout {
    pub model_name: Name,
    pub model_version: u64,
    pub id: Name,
    pub binary: BinaryOutputs,
}

impl ResponseLayout {
    /// Returns the size of the outputs that will be written as JSON text, which is the costly part.
    pub fn text_bytes(&self, response: &Response) -> usize {
        let is_text = |output: &&NamedTensor| {
            matches!(output.tensor.buffer(), Buffer::Host(_)) && !self.binary.includes(&output.name)
        };
        response.outputs.iter().filter(is_text).map(|output| output.tensor.buffer().len()).sum()
    }
}

/// Returns the HTTP response. The outputs that are sent as bytes are shared, and not copied.
pub fn encode(layout: &ResponseLayout, response: &Response) -> Result<http::Response<Body>> {
    let mut json = Vec::with_capacity(256 + 4 * layout.text_bytes(response));
    let mut tail = SmallVec::<[Bytes; 2]>::new();
    json.push(b'{');
    if !layout.id.is_empty() {
        json.extend_from_slice(br#""id":"#);
        write_string(&mut json, &layout.id);
        json.push(b',');
    }
    json.extend_from_slice(br#""model_name":"#);
    write_string(&mut json, &layout.model_name);
    json.extend_from_slice(br#","model_version":""#);
    write_integer(&mut json, layout.model_version);
    json.push(b'"');
    if !response.parameters.is_empty() {
        json.extend_from_slice(br#","parameters":{"#);
        write_list(&mut json, &response.parameters, |json, (key, value)| {
            write_member(json, key, value)
        });
        json.push(b'}');
    }
    json.extend_from_slice(br#","outputs":["#);
    for (at, output) in response.outputs.iter().enumerate() {
        if at > 0 {
            json.push(b',');
        }
        let is_binary = layout.binary.includes(&output.name);
        let bytes = write_output(&mut json, output, is_binary)
            .map_err(about_tensor("output", &output.name))?;
        if let Some(bytes) = bytes {
            tail.push(bytes);
        }
    }
    json.extend_from_slice(b"]}");

    if tail.is_empty() {
        return Ok(respond(StatusCode::OK, JSON, json));
    }
    let length = json.len();
    let mut response = respond(
        StatusCode::OK,
        const { HeaderValue::from_static("application/octet-stream") },
        Body::from_iter([json.into()].into_iter().chain(tail)),
    );
    response.headers_mut().insert(HEADER_LENGTH, length.into());
    Ok(response)
}

/// Writes an output's JSON object. For a binary output, returns the bytes to send after the JSON.
fn write_output(
    json: &mut Vec<u8>,
    NamedTensor { name, tensor }: &NamedTensor,
    is_binary: bool,
) -> Result<Option<Bytes>> {
    json.extend_from_slice(br#"{"name":"#);
    write_string(json, name);
    json.extend_from_slice(br#","datatype":""#);
    json.extend_from_slice(tensor.data_type().name().as_bytes());
    json.extend_from_slice(br#"","shape":["#);
    write_list(json, tensor.shape().iter().copied(), write_integer);
    json.push(b']');
    let tail = match tensor.buffer() {
        Buffer::Shared(_) => None,
        Buffer::Host(bytes) if is_binary => {
            json.extend_from_slice(br#","parameters":{"binary_data_size":"#);
            write_integer(json, bytes.len());
            json.push(b'}');
            Some(bytes.clone())
        }
        Buffer::Host(_) => {
            json.extend_from_slice(br#","data":"#);
            elements::write(json, tensor)?;
            None
        }
    };
    json.push(b'}');
    Ok(tail)
}

/// Writes a parameter as `"key":value`.
pub fn write_member(json: &mut Vec<u8>, key: &str, value: &Parameter) {
    write_string(json, key);
    json.push(b':');
    write_value(json, value.clone().encoded());
}

fn write_value(json: &mut Vec<u8>, value: Parameter) {
    match &value {
        Parameter::Json(_) => write_value(json, value.encoded()),
        Parameter::Bool(value) => json.extend_from_slice(if *value { b"true" } else { b"false" }),
        Parameter::Int(value) => write_integer(json, *value),
        Parameter::Uint(value) => write_integer(json, *value),
        Parameter::Float(value) => write_float(json, *value),
        Parameter::Text(value) => write_string(json, value),
    }
}
