//! Writes the messages of an inference call. A large output is sent from the buffer that it was
//! computed in, and is compressed off the connection's thread.

use std::sync::LazyLock;

use bytes::{BufMut, Bytes, BytesMut};
use despina_core::Parameter;
use despina_proto::ModelInferResponse;
use despina_tensor::Result;
use despina_web::{Offload, coding::Coding};
use http::{HeaderMap, HeaderValue, Response, header::CONTENT_TYPE};
use prost::{
    Message,
    encoding::{self, WireType, encode_key, encode_varint},
};
use smallvec::SmallVec;
use tonic::body::Body;

use super::{
    PREFIX_BYTES, SMALL_BYTES,
    inbound::{ACCEPT_ENCODING, ENCODING},
    wire_parameter,
};

/// The number of the field `ModelInferResponse.raw_output_contents`.
const RAW_OUTPUT_CONTENTS: u32 = 6;
/// The number of the field `ModelStreamInferResponse.error_message`.
const ERROR_MESSAGE: u32 = 1;
/// The number of the field `ModelStreamInferResponse.infer_response`.
const INFER_RESPONSE: u32 = 2;

const FINAL_RESPONSE: &str = "triton_final_response";

/// Two encoded responses that have only the parameter [`FINAL_RESPONSE`], as false and as true. In
/// protobuf, joining two messages merges them, which costs less than a map for each response.
static FINAL_FLAGS: LazyLock<[Vec<u8>; 2]> = LazyLock::new(|| {
    [false, true].map(|is_final| {
        let parameter =
            (FINAL_RESPONSE.to_owned(), wire_parameter::encode(Parameter::Bool(is_final)));
        ModelInferResponse { parameters: [parameter].into(), ..Default::default() }.encode_to_vec()
    })
});

/// An encoded message with its prefix, in the buffers that hold it. A large output is a buffer of
/// its own.
pub type MessageParts = SmallVec<[Bytes; 1]>;

/// Returns the first compression that the client accepts and the server supports.
pub fn accepted_coding(headers: &HeaderMap) -> Option<Coding> {
    headers.get(ACCEPT_ENCODING)?.to_str().ok()?.split(',').find_map(Coding::from_name)
}

/// Returns a gRPC response with `body`. `headers` are the request's, whose allocation is reused.
pub fn respond(mut headers: HeaderMap, coding: Option<Coding>, body: Body) -> Response<Body> {
    headers.clear();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    if let Some(coding) = coding {
        headers.insert(ENCODING, HeaderValue::from_static(coding.name()));
    }
    let mut response = Response::new(body);
    *response.headers_mut() = headers;
    response
}

/// Encodes the response of a `ModelInfer` call.
pub fn unary_message(message: ModelInferResponse) -> MessageParts {
    let byte_size = message.encoded_len();
    let buffer = begin(&message, byte_size);
    finish(buffer, message)
}

/// Encodes a `ModelStreamInferResponse` around `message`, with `is_final` as its parameter
/// [`FINAL_RESPONSE`]. An empty `error_message` means success.
pub fn stream_message(
    mut message: ModelInferResponse,
    error_message: String,
    is_final: bool,
) -> MessageParts {
    message.parameters.remove(FINAL_RESPONSE);
    let flag = &FINAL_FLAGS[usize::from(is_final)];
    let inner_bytes = flag.len() + message.encoded_len();
    let mut byte_size =
        encoding::key_len(INFER_RESPONSE) + prost::length_delimiter_len(inner_bytes) + inner_bytes;
    let has_error = !error_message.is_empty();
    if has_error {
        byte_size += encoding::string::encoded_len(ERROR_MESSAGE, &error_message);
    }
    let mut buffer = begin(&message, byte_size);
    if has_error {
        encoding::string::encode(ERROR_MESSAGE, &error_message, &mut buffer);
    }
    encode_key(INFER_RESPONSE, WireType::LengthDelimited, &mut buffer);
    encode_varint(inner_bytes as u64, &mut buffer);
    buffer.extend_from_slice(flag);
    finish(buffer, message)
}

/// Returns a buffer that holds the prefix for `byte_size` bytes, and has room for all of the
/// message but its large outputs.
fn begin(message: &ModelInferResponse, byte_size: usize) -> BytesMut {
    let sizes = message.raw_output_contents.iter().map(Bytes::len);
    let large_bytes: usize = sizes.filter(|&size| size > SMALL_BYTES).sum();
    let mut buffer = BytesMut::with_capacity(PREFIX_BYTES + byte_size - large_bytes);
    buffer.put_u8(0);
    buffer.put_u32(byte_size as u32);
    buffer
}

/// Appends `message` to the buffer from [`begin`]. Small outputs are copied, and large outputs are
/// shared.
fn finish(mut buffer: BytesMut, mut message: ModelInferResponse) -> MessageParts {
    let raws = std::mem::take(&mut message.raw_output_contents);
    message.encode(&mut buffer).expect("the buffer grows");
    let mut parts = MessageParts::new();
    for raw in raws {
        encode_key(RAW_OUTPUT_CONTENTS, WireType::LengthDelimited, &mut buffer);
        encode_varint(raw.len() as u64, &mut buffer);
        if raw.len() > SMALL_BYTES {
            parts.extend([buffer.split().freeze(), raw]);
        } else {
            buffer.extend_from_slice(&raw);
        }
    }
    if !buffer.is_empty() {
        parts.push(buffer.freeze());
    }
    parts
}

pub fn byte_size(parts: &[Bytes]) -> usize {
    parts.iter().map(Bytes::len).sum()
}

/// Returns the message compressed, with a new prefix that says so.
pub async fn compress(
    offload: &Offload,
    coding: Coding,
    mut parts: MessageParts,
) -> Result<MessageParts> {
    let byte_size = byte_size(&parts);
    let compress = move || {
        parts[0] = parts[0].slice(PREFIX_BYTES..);
        // The prefix's first byte, 1, flags compression. Its length is filled in afterwards.
        let mut message = coding.append(&parts, vec![1; PREFIX_BYTES])?;
        let length = (message.len() - PREFIX_BYTES) as u32;
        message[1..PREFIX_BYTES].copy_from_slice(&length.to_be_bytes());
        Ok(MessageParts::from_buf([message.into()]))
    };
    offload.run(byte_size, compress).await
}

#[cfg(test)]
mod tests {
    use despina_proto::ModelStreamInferResponse;

    use super::*;

    #[test]
    fn a_stream_message_in_parts_reads_as_the_whole_with_our_own_final_flag() {
        let flag =
            |value| (FINAL_RESPONSE.to_owned(), wire_parameter::encode(Parameter::Bool(value)));
        let other = ("other".to_owned(), wire_parameter::encode(Parameter::Int(1)));
        for (error_message, is_final) in [("", false), ("it failed", true)] {
            let raw_output_contents = vec![vec![1; SMALL_BYTES + 1].into(), vec![2; 3].into()];
            let mut inner =
                ModelInferResponse { id: "7".into(), raw_output_contents, ..Default::default() };
            inner.parameters.extend([other.clone(), flag(!is_final)]);
            let wire = stream_message(inner.clone(), error_message.into(), is_final).concat();
            inner.parameters.extend([flag(is_final)]);
            let expected = ModelStreamInferResponse {
                error_message: error_message.into(),
                infer_response: Some(inner),
            };
            assert_eq!(ModelStreamInferResponse::decode(&wire[PREFIX_BYTES..]).unwrap(), expected);
            assert_eq!(wire[1..PREFIX_BYTES], (expected.encoded_len() as u32).to_be_bytes());
        }
    }
}
