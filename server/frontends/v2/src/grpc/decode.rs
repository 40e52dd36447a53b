//! Decodes a message within limits, and a large one off the connection's thread.
//!
//! Two bytes on the wire can decode to hundreds in memory, so a message's size is no limit on its
//! cost. A large one is surveyed first. Only `raw_input_contents` is taken as it is.

use bytes::Bytes;
use despina_proto::{
    ModelInferRequest, RepositoryModelLoadRequest,
    model_infer_request::{InferInputTensor, InferRequestedOutputTensor},
};
use despina_tensor::{Error, Result};
use despina_web::{Charge, Offload, Received};
use prost::{
    DecodeError, Message,
    encoding::{self, DecodeContext, WireType},
};

use super::{SMALL_BYTES, contents};

const MAX_FIELDS: usize = 1 << 17;
const MAX_STRUCTURED_BYTES: usize = 128 << 20;
const MAX_DECODED_BYTES: usize = 256 << 20;
/// What a parameter takes in a map, apart from its text.
const PARAMETER_BYTES: usize = 256;
const RAW_INPUT_CONTENTS: u32 = 7;

pub struct Decoded {
    pub message: ModelInferRequest,
    /// A fault in its contents, which fails this request alone.
    pub fault: Option<Error>,
    /// `None` for a small one that came whole.
    pub charge: Option<Charge>,
}

impl From<ModelInferRequest> for Decoded {
    fn from(message: ModelInferRequest) -> Self {
        Self { message, fault: None, charge: None }
    }
}

pub async fn inference(offload: &Offload, received: Received) -> Result<Decoded> {
    if received.len() <= SMALL_BYTES {
        return ModelInferRequest::decode(&received[..]).map(Decoded::from).map_err(malformed);
    }
    let Received { bytes, mut charge } = received;
    let raw_bytes = raw_bytes(&bytes)?;
    let structured_bytes = bytes.len() - raw_bytes;
    if structured_bytes > MAX_STRUCTURED_BYTES {
        return Err(Error::invalid(format!(
            "a request may have {MAX_STRUCTURED_BYTES} bytes outside raw_input_contents, not {structured_bytes}; send its tensors there"
        )));
    }
    let decode = move || {
        let decoded_bytes = decoded_bytes(&bytes, Part::Request)?;
        if decoded_bytes > MAX_DECODED_BYTES {
            return Err(Error::invalid(format!(
                "what a request has outside raw_input_contents may take {MAX_DECODED_BYTES} bytes once decoded, not {decoded_bytes}; send its tensors there"
            )));
        }
        if structured_bytes > SMALL_BYTES {
            charge.resize(bytes.len() + decoded_bytes)?;
        }
        let mut message = ModelInferRequest::decode(bytes).map_err(malformed)?;
        // A few queued bytes, which count, must not keep alive a large message, which does not.
        if raw_bytes < structured_bytes {
            for raw in &mut message.raw_input_contents {
                *raw = Bytes::copy_from_slice(raw);
            }
        }
        let fault = contents::make_raw(&mut message).err();
        Ok(Decoded { message, fault, charge: Some(charge) })
    };
    // Boxed, so that a small request's future stays small.
    Box::pin(offload.run(structured_bytes, decode)).await
}

/// Its files stay in the message's buffer.
pub async fn load(offload: &Offload, wire: Bytes) -> Result<RepositoryModelLoadRequest> {
    let decode = |wire: Bytes| {
        raw_bytes(&wire)?;
        RepositoryModelLoadRequest::decode(wire).map_err(malformed)
    };
    offload.run(wire.len(), move || decode(wire)).await
}

/// About how much memory a request holds while it is still a message.
pub fn held_bytes(message: &ModelInferRequest) -> usize {
    let inputs = message.inputs.iter().map(|input| {
        let contents = input.contents.as_ref().map_or(0, contents::held_bytes);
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
struct Field<'a> {
    number: u32,
    value: &'a [u8],
}

fn next_field<'a>(wire: &mut &'a [u8]) -> Result<Field<'a>, DecodeError> {
    let (number, kind) = encoding::decode_key(wire)?;
    let mut value = *wire;
    encoding::skip_field(kind, number, wire, DecodeContext::default())?;
    value = &value[..value.len() - wire.len()];
    if kind == WireType::LengthDelimited {
        encoding::decode_varint(&mut value)?;
    }
    Ok(Field { number, value })
}

/// The size of a request's raw tensors. It also checks the number of top-level fields.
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
enum Part {
    Request,
    Input,
    Output,
    Contents,
}

/// About how much memory decoding will take. The numbers are those of `grpc_service.proto`.
fn decoded_bytes(mut wire: &[u8], part: Part) -> Result<usize> {
    let mut total = 0;
    while !wire.is_empty() {
        let Field { number, value } = next_field(&mut wire).map_err(malformed)?;
        let varints = || value.iter().filter(|&&byte| byte < 0x80).count();
        total += match (part, number) {
            (Part::Request, 5) => {
                size_of::<InferInputTensor>() + decoded_bytes(value, Part::Input)?
            }
            (Part::Request, 6) => {
                size_of::<InferRequestedOutputTensor>() + decoded_bytes(value, Part::Output)?
            }
            (Part::Request, RAW_INPUT_CONTENTS) | (Part::Contents, 8) => size_of::<Bytes>(),
            (Part::Request | Part::Input, 4) | (Part::Output, 2) => PARAMETER_BYTES + value.len(),
            (Part::Input, 5) => decoded_bytes(value, Part::Contents)?,
            (Part::Input, 3) | (Part::Contents, 3 | 5) => size_of::<u64>() * varints(),
            (Part::Contents, 2 | 4) => size_of::<u32>() * varints(),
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
    fn the_survey_foresees_what_small_elements_decode_to() {
        let contents = InferTensorContents {
            int64_contents: vec![0; 10_000],
            bytes_contents: vec![Bytes::new(); 10_000],
            ..Default::default()
        };
        let input = InferInputTensor { contents: Some(contents), ..Default::default() };
        let wire = ModelInferRequest { inputs: vec![input], ..Default::default() }.encode_to_vec();
        let expected = size_of::<InferInputTensor>() + 10_000 * (8 + size_of::<Bytes>());
        assert_eq!(decoded_bytes(&wire, Part::Request).unwrap(), expected);
    }
}
