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
    infer::wire_parameter,
};

const RAW_OUTPUT_CONTENTS: u32 = 6;
/// The fields of `ModelStreamInferResponse`.
const ERROR_MESSAGE: u32 = 1;
const INFER_RESPONSE: u32 = 2;

const FINAL_RESPONSE: &str = "triton_final_response";

/// Two responses that have only that parameter, as false and as true. In protobuf, joining two
/// messages merges them, which costs less than a map for each response.
static FINAL_FLAGS: LazyLock<[Vec<u8>; 2]> = LazyLock::new(|| {
    [false, true].map(|is_final| {
        let parameter = (FINAL_RESPONSE.to_owned(), wire_parameter(Parameter::Bool(is_final)));
        ModelInferResponse { parameters: [parameter].into(), ..Default::default() }.encode_to_vec()
    })
});

/// A message with its prefix, in the buffers that hold it.
pub type Parts = SmallVec<[Bytes; 1]>;

/// The first of our codings that the client takes.
pub fn accepted_coding(headers: &HeaderMap) -> Option<Coding> {
    headers.get(ACCEPT_ENCODING)?.to_str().ok()?.split(',').find_map(Coding::from_name)
}

/// `headers` are the request's, whose room is used again.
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

pub fn unary_message(message: ModelInferResponse) -> Parts {
    let byte_size = message.encoded_len();
    let own = begin(&message, byte_size);
    finish(own, message)
}

pub fn stream_message(
    mut message: ModelInferResponse,
    error_message: String,
    is_final: bool,
) -> Parts {
    message.parameters.remove(FINAL_RESPONSE);
    let flag = &FINAL_FLAGS[usize::from(is_final)];
    let inner_bytes = flag.len() + message.encoded_len();
    let mut byte_size =
        encoding::key_len(INFER_RESPONSE) + prost::length_delimiter_len(inner_bytes) + inner_bytes;
    let has_error = !error_message.is_empty();
    if has_error {
        byte_size += encoding::string::encoded_len(ERROR_MESSAGE, &error_message);
    }
    let mut own = begin(&message, byte_size);
    if has_error {
        encoding::string::encode(ERROR_MESSAGE, &error_message, &mut own);
    }
    encode_key(INFER_RESPONSE, WireType::LengthDelimited, &mut own);
    encode_varint(inner_bytes as u64, &mut own);
    own.extend_from_slice(flag);
    finish(own, message)
}

/// A buffer with the prefix, and with room for all but the large outputs.
fn begin(message: &ModelInferResponse, byte_size: usize) -> BytesMut {
    let sizes = message.raw_output_contents.iter().map(Bytes::len);
    let large_bytes: usize = sizes.filter(|&size| size > SMALL_BYTES).sum();
    let mut own = BytesMut::with_capacity(PREFIX_BYTES + byte_size - large_bytes);
    own.put_u8(0);
    own.put_u32(byte_size as u32);
    own
}

fn finish(mut own: BytesMut, mut message: ModelInferResponse) -> Parts {
    let raws = std::mem::take(&mut message.raw_output_contents);
    message.encode(&mut own).expect("the buffer grows");
    let mut parts = Parts::new();
    for raw in raws {
        encode_key(RAW_OUTPUT_CONTENTS, WireType::LengthDelimited, &mut own);
        encode_varint(raw.len() as u64, &mut own);
        match raw.len() > SMALL_BYTES {
            true => parts.extend([own.split().freeze(), raw]),
            false => own.extend_from_slice(&raw),
        }
    }
    parts.extend((!own.is_empty()).then(|| own.freeze()));
    parts
}

pub fn byte_size(parts: &[Bytes]) -> usize {
    parts.iter().map(Bytes::len).sum()
}

pub async fn compress(offload: &Offload, coding: Coding, mut parts: Parts) -> Result<Parts> {
    let byte_size = byte_size(&parts);
    let compress = move || {
        parts[0] = parts[0].slice(PREFIX_BYTES..);
        let mut message = coding.append(&parts, vec![1; PREFIX_BYTES])?;
        let length = (message.len() - PREFIX_BYTES) as u32;
        message[1..PREFIX_BYTES].copy_from_slice(&length.to_be_bytes());
        Ok(Parts::from_buf([message.into()]))
    };
    offload.run(byte_size, compress).await
}

#[cfg(test)]
mod tests {
    use despina_proto::ModelStreamInferResponse;

    use super::*;

    #[test]
    fn a_stream_message_in_parts_reads_as_the_whole_with_our_own_final_flag() {
        let flag = |value| (FINAL_RESPONSE.to_owned(), wire_parameter(Parameter::Bool(value)));
        let other = ("other".to_owned(), wire_parameter(Parameter::Int(1)));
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
