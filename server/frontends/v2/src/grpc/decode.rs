//! Decodes a message within limits. A large message is decoded off the connection's thread.
//!
//! Two bytes on the wire can decode to hundreds in memory, so a message's size is no limit on its
//! cost. The fields of a large message are therefore scanned first, to estimate that cost. Only
//! `raw_input_contents` needs no decoding. All other fields are called *structured* here.

use bytes::Bytes;
use despina_proto::{
    ModelInferRequest, RepositoryModelLoadRequest,
    model_infer_request::{InferInputTensor, InferRequestedOutputTensor},
};
use despina_tensor::{Error, Result};
use despina_web::{Charge, Offload, ReceivedBody};
use prost::{
    DecodeError, Message,
    encoding::{self, DecodeContext, WireType},
};

use super::{SMALL_BYTES, contents};

/// The most top-level fields that a message may have.
const MAX_FIELDS: usize = 1 << 17;
/// The limit on a message's structured fields, on the wire.
const MAX_STRUCTURED_BYTES: usize = 128 << 20;
/// The limit on the memory that a message's structured fields take once they are decoded.
const MAX_DECODED_BYTES: usize = 256 << 20;
/// The memory that a parameter takes in a map, apart from its text.
const PARAMETER_BYTES: usize = 256;
/// The number of the field `ModelInferRequest.raw_input_contents`.
const RAW_INPUT_CONTENTS: u32 = 7;

/// A decoded inference message.
pub struct DecodedRequest {
    pub message: ModelInferRequest,
    /// An error in the message's typed contents. It fails this request alone, and not its stream.
    pub contents_error: Option<Error>,
    /// The message's share of the budget for incoming bytes. A small message has none.
    pub charge: Option<Charge>,
}

impl From<ModelInferRequest> for DecodedRequest {
    fn from(message: ModelInferRequest) -> Self {
        Self { message, contents_error: None, charge: None }
    }
}

/// Decodes an inference message. A large message's typed contents are converted to raw contents
/// too.
pub async fn inference(offload: &Offload, received: ReceivedBody) -> Result<DecodedRequest> {
    if received.len() <= SMALL_BYTES {
        return ModelInferRequest::decode(&received[..])
            .map(DecodedRequest::from)
            .map_err(malformed);
    }
    let ReceivedBody { bytes, mut charge } = received;
    let raw_bytes = raw_bytes(&bytes)?;
    let structured_bytes = bytes.len() - raw_bytes;
    if structured_bytes > MAX_STRUCTURED_BYTES {
        return Err(Error::invalid(format!(
            "a request may have {MAX_STRUCTURED_BYTES} bytes outside raw_input_contents, not {structured_bytes}; send its tensors there"
        )));
    }
    let decode = move || {
        let decoded_bytes = decoded_bytes(&bytes, MessageKind::Request)?;
        if decoded_bytes > MAX_DECODED_BYTES {
            return Err(Error::invalid(format!(
                "what a request has outside raw_input_contents may take {MAX_DECODED_BYTES} bytes once decoded, not {decoded_bytes}; send its tensors there"
            )));
        }
        if structured_bytes > SMALL_BYTES {
            charge.resize(bytes.len() + decoded_bytes)?;
        }
        let mut message = ModelInferRequest::decode(bytes).map_err(malformed)?;
        // The raw tensors are slices of the message, and a model's queue counts only them. If they
        // are the smaller part, they are copied, so that they do not keep the rest in memory
        // uncounted.
        if raw_bytes < structured_bytes {
            for raw in &mut message.raw_input_contents {
                *raw = Bytes::copy_from_slice(raw);
            }
        }
        let contents_error = contents::make_raw(&mut message).err();
        Ok(DecodedRequest { message, contents_error, charge: Some(charge) })
    };
    // Boxed, so that a small request's future stays small.
    Box::pin(offload.run(structured_bytes, decode)).await
}

/// Decodes the message of a load call. The model's files stay in the message's buffer.
pub async fn load(offload: &Offload, wire: Bytes) -> Result<RepositoryModelLoadRequest> {
    let decode = |wire: Bytes| {
        // This is called only for its limit on the number of fields.
        raw_bytes(&wire)?;
        RepositoryModelLoadRequest::decode(wire).map_err(malformed)
    };
    offload.run(wire.len(), move || decode(wire)).await
}

/// Returns about how much memory a request holds while it is still a message.
pub fn held_bytes(message: &ModelInferRequest) -> usize {
    let inputs = message.inputs.iter().map(|input| {
        let contents = input.contents.as_ref().map_or(0, contents::max_held_bytes);
        let parameters = input.parameters.len() * PARAMETER_BYTES;
        size_of_val(input) + size_of_val(&input.shape[..]) + parameters + contents
    });
    let outputs = message.outputs.iter();
    let outputs =
        outputs.map(|output| size_of_val(output) + output.parameters.len() * PARAMETER_BYTES);
    message.encoded_len()
        + message.parameters.len() * PARAMETER_BYTES
        + size_of_val(&message.raw_input_contents[..])
        + inputs.chain(outputs).sum::<usize>()
}

fn malformed(error: DecodeError) -> Error {
    Error::internal(error.to_string())
}

/// One field of a message, with the bytes of its value.
struct WireField<'a> {
    number: u32,
    value: &'a [u8],
}

/// Reads one field from the front of `wire`, without decoding its value.
fn next_field<'a>(wire: &mut &'a [u8]) -> Result<WireField<'a>, DecodeError> {
    let (number, kind) = encoding::decode_key(wire)?;
    let mut value = *wire;
    encoding::skip_field(kind, number, wire, DecodeContext::default())?;
    value = &value[..value.len() - wire.len()];
    if kind == WireType::LengthDelimited {
        encoding::decode_varint(&mut value)?;
    }
    Ok(WireField { number, value })
}

/// Returns the size of a request's raw tensors, and checks the number of its top-level fields.
fn raw_bytes(mut wire: &[u8]) -> Result<usize> {
    let mut raw_bytes = 0;
    for _ in 0..=MAX_FIELDS {
        if wire.is_empty() {
            return Ok(raw_bytes);
        }
        let field = next_field(&mut wire).map_err(|error| Error::invalid(error.to_string()))?;
        if field.number == RAW_INPUT_CONTENTS {
            raw_bytes += field.value.len();
        }
    }
    Err(Error::invalid(format!(
        "a request may have at most {MAX_FIELDS} tensors, contents and parameters in all"
    )))
}

/// The messages that make up a `ModelInferRequest`.
#[derive(Clone, Copy)]
enum MessageKind {
    Request,
    Input,
    Output,
    Contents,
}

/// Returns about how much memory decoding `wire` will take. The field numbers are those of
/// `grpc_service.proto`.
fn decoded_bytes(mut wire: &[u8], message_kind: MessageKind) -> Result<usize> {
    let mut total = 0;
    while !wire.is_empty() {
        let WireField { number, value } = next_field(&mut wire).map_err(malformed)?;
        // Each varint ends with its only byte that is below 0x80.
        let varints = || value.iter().filter(|&&byte| byte < 0x80).count();
        total += match (message_kind, number) {
            // `inputs`
            (MessageKind::Request, 5) => {
                size_of::<InferInputTensor>() + decoded_bytes(value, MessageKind::Input)?
            }
            // `outputs`
            (MessageKind::Request, 6) => {
                size_of::<InferRequestedOutputTensor>() + decoded_bytes(value, MessageKind::Output)?
            }
            // `raw_input_contents` and `bytes_contents`, which are slices of the message
            (MessageKind::Request, RAW_INPUT_CONTENTS) | (MessageKind::Contents, 8) => {
                size_of::<Bytes>()
            }
            // `parameters`
            (MessageKind::Request | MessageKind::Input, 4) | (MessageKind::Output, 2) => {
                PARAMETER_BYTES + value.len()
            }
            // `contents`
            (MessageKind::Input, 5) => decoded_bytes(value, MessageKind::Contents)?,
            // `shape`, `int64_contents` and `uint64_contents`
            (MessageKind::Input, 3) | (MessageKind::Contents, 3 | 5) => {
                size_of::<u64>() * varints()
            }
            // `int_contents` and `uint_contents`
            (MessageKind::Contents, 2 | 4) => size_of::<u32>() * varints(),
            _ => value.len(),
        };
    }
    Ok(total)
}

#[cfg(test)]
mod tests {
    use despina_proto::InferTensorContents;

    use super::*;

    #[test]
    fn the_estimate_foresees_what_small_elements_decode_to() {
        let contents = InferTensorContents {
            int64_contents: vec![0; 10_000],
            bytes_contents: vec![Bytes::new(); 10_000],
            ..Default::default()
        };
        let input = InferInputTensor { contents: Some(contents), ..Default::default() };
        let wire = ModelInferRequest { inputs: vec![input], ..Default::default() }.encode_to_vec();
        let expected = size_of::<InferInputTensor>() + 10_000 * (8 + size_of::<Bytes>());
        assert_eq!(decoded_bytes(&wire, MessageKind::Request).unwrap(), expected);
    }
}
