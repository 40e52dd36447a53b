use std::{
    collections::BTreeMap,
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use despina_proto::{
    InferParameter, InferTensorContents, ModelInferResponse, ModelStreamInferResponse,
    infer_parameter::ParameterChoice, model_infer_response::InferOutputTensor,
};
use despina_tensor::{Buffer, Lease, Shape};
use futures_util::{Stream, StreamExt};
use serde_json::Value;
use tokio::time::{Instant, Sleep, sleep_until};
use tonic::Streaming;

use crate::{
    Client, DataType, Error, ErrorKind, Reference, Result, Tensor,
    client::failure,
    reference::Holder,
    request::{Held, JSON_PREFIX},
};

pub(crate) const FINAL: &str = "triton_final_response";

/// One answer of a model.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Response {
    pub id: String,
    pub model_name: String,
    pub model_version: String,
    pub parameters: BTreeMap<String, Value>,
    /// Whether no other follows. A stream's last may have no outputs.
    pub is_final: bool,
    outputs: Vec<(String, Output)>,
}

#[derive(Debug)]
enum Output {
    Here(Tensor),
    Remote(Reference),
}

impl Response {
    /// The outputs that have not been taken out, in the server's order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.outputs.iter().map(|(name, _)| name.as_str())
    }

    pub fn has(&self, name: &str) -> bool {
        self.names().any(|own| own == name)
    }

    /// Takes an output out of the response, and from its owner if it came by reference.
    pub async fn take(&mut self, name: &str) -> Result<Tensor> {
        let at = self.names().position(|own| own == name).ok_or_else(|| {
            let names = Vec::from_iter(self.names());
            Error::new(
                ErrorKind::NotFound,
                format!("the response has no output '{name}'; it has {names:?}"),
            )
        })?;
        match self.outputs.remove(at).1 {
            Output::Here(tensor) => Ok(tensor),
            Output::Remote(reference) => Ok(reference.take().await?.0),
        }
    }

    /// Takes out an output that came by reference, and leaves its bytes where they are.
    pub fn reference(&mut self, name: &str) -> Option<Reference> {
        let at = self
            .outputs
            .iter()
            .position(|(own, output)| own == name && matches!(output, Output::Remote(_)))?;
        if let Output::Remote(reference) = self.outputs.remove(at).1 {
            Some(reference)
        } else {
            None
        }
    }

    pub(crate) fn read(
        client: &Client,
        message: ModelInferResponse,
        held: &mut Held,
        is_final: bool,
    ) -> Result<Self> {
        // The server has taken them.
        held.references.drain(..).for_each(|mut reference| reference.owner = None);
        let has_placeholders = message.raw_output_contents.len() == message.outputs.len();
        let (mut raw, mut outputs) = (message.raw_output_contents.into_iter(), Vec::new());
        for mut output in message.outputs {
            let name = std::mem::take(&mut output.name);
            let place =
                held.destinations.iter().find(|(own, _)| *own == name).map(|(_, lease)| lease);
            let bytes = if place.is_none() || has_placeholders { raw.next() } else { None };
            let output = Output::read(client, output, place, bytes);
            outputs.push((
                name.clone(),
                output.map_err(|error| {
                    Error::new(
                        ErrorKind::Internal,
                        format!("the server's output '{name}' is not valid: {error}"),
                    )
                })?,
            ));
        }
        let parameters = message.parameters.into_iter().filter(|(key, _)| key != FINAL);
        let parameters = parameters.map(|(key, value)| (key, decode(value))).collect();
        let ModelInferResponse { id, model_name, model_version, .. } = message;
        Ok(Self { id, model_name, model_version, parameters, is_final, outputs })
    }
}

impl Output {
    fn read(
        client: &Client,
        mut output: InferOutputTensor,
        place: Option<&Lease>,
        raw: Option<Bytes>,
    ) -> despina_tensor::Result<Self> {
        let (data_type, shape): (DataType, _) =
            (output.datatype.parse()?, Shape::from_signed(&output.shape)?);
        if let Some(Value::String(text)) =
            output.parameters.remove(despina_plane::REFERENCE).map(decode)
        {
            let (descriptor, owner) = (text.parse()?, Some(Holder::Server(client.clone())));
            return Ok(Self::Remote(Reference {
                data_type,
                shape: shape.to_vec(),
                descriptor,
                owner,
            }));
        }
        let buffer = match (place, data_type.byte_size()) {
            (Some(place), Some(size)) => {
                Buffer::Shared(place.slice(0..place.byte_size().min(size * shape.element_count())))
            }
            (Some(place), None) => {
                let whole = Buffer::Shared(place.clone()).to_bytes();
                let elements =
                    despina_tensor::strings::elements(&whole).take(shape.element_count());
                whole.slice(..elements.map(|element| 4 + element.len()).sum::<usize>()).into()
            }
            (None, _) => raw.map_or_else(
                || typed(data_type, output.contents.unwrap_or_default()),
                |raw| Ok(raw.into()),
            )?,
        };
        Ok(Self::Here(Tensor(despina_tensor::Tensor::new(data_type, shape, buffer)?)))
    }
}

/// Some servers answer in typed fields, where narrow integers travel as wide ones.
fn typed(data_type: DataType, contents: InferTensorContents) -> despina_tensor::Result<Buffer> {
    fn pack<T: Copy, const N: usize>(
        values: &[T],
        size: usize,
        bytes: fn(T) -> [u8; N],
    ) -> Vec<u8> {
        values.iter().flat_map(|&value| bytes(value).into_iter().take(size)).collect()
    }
    let Some(size) = data_type.byte_size() else {
        return Ok(despina_tensor::Tensor::of_strings(contents.bytes_contents)?.buffer().clone());
    };
    let parts = [
        pack(&contents.bool_contents, size, |value| [value.into()]),
        pack(&contents.int_contents, size, i32::to_le_bytes),
        pack(&contents.int64_contents, size, i64::to_le_bytes),
        pack(&contents.uint_contents, size, u32::to_le_bytes),
        pack(&contents.uint64_contents, size, u64::to_le_bytes),
        pack(&contents.fp32_contents, size, f32::to_le_bytes),
        pack(&contents.fp64_contents, size, f64::to_le_bytes),
    ];
    Ok(parts.concat().into())
}

pub(crate) fn decode(parameter: InferParameter) -> Value {
    match parameter.parameter_choice {
        Some(ParameterChoice::BoolParam(value)) => value.into(),
        Some(ParameterChoice::Int64Param(value)) => value.into(),
        Some(ParameterChoice::Uint64Param(value)) => value.into(),
        Some(ParameterChoice::DoubleParam(value)) => value.into(),
        Some(ParameterChoice::StringParam(text)) => {
            let structure =
                text.strip_prefix(JSON_PREFIX).and_then(|json| serde_json::from_str(json).ok());
            structure.unwrap_or(text.into())
        }
        None => Value::Null,
    }
}

/// A request's responses. It ends after one that is final, or after an error. Dropping it cancels
/// the request.
pub struct Responses {
    /// `None` once it has ended.
    open: Option<Open>,
}

struct Open {
    client: Client,
    stream: Streaming<ModelStreamInferResponse>,
    held: Held,
    deadline: Option<Pin<Box<Sleep>>>,
    /// Whether the server says which response is the last.
    has_flags: bool,
}

impl Responses {
    pub(crate) fn new(
        client: Client,
        stream: Streaming<ModelStreamInferResponse>,
        held: Held,
        deadline: Option<Instant>,
    ) -> Self {
        let deadline = deadline.map(|deadline| Box::pin(sleep_until(deadline)));
        Self { open: Some(Open { client, stream, held, deadline, has_flags: false }) }
    }

    /// The next response, or `None` after the last.
    pub async fn next(&mut self) -> Result<Option<Response>> {
        StreamExt::next(self).await.transpose()
    }
}

impl Open {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Response>> {
        if self.deadline.as_mut().is_some_and(|deadline| deadline.as_mut().poll(context).is_ready())
        {
            return Poll::Ready(Err(Error::timed_out()));
        }
        Poll::Ready(match ready!(self.stream.poll_next_unpin(context)) {
            Some(Ok(message)) if !message.error_message.is_empty() => {
                Err(Error::new(ErrorKind::Internal, message.error_message))
            }
            Some(Ok(message)) => {
                let message = message.infer_response.unwrap_or_default();
                let flag = message.parameters.get(FINAL).cloned().map(decode);
                self.has_flags |= flag.is_some();
                Response::read(&self.client, message, &mut self.held, flag == Some(true.into()))
            }
            Some(Err(status)) => {
                Err(failure(status, self.deadline.as_ref().map(|deadline| deadline.deadline())))
            }
            None if self.has_flags => {
                Err(Error::new(ErrorKind::Unavailable, "the stream ended before its last response"))
            }
            None => Ok(Response { is_final: true, ..Response::default() }),
        })
    }
}

impl Stream for Responses {
    type Item = Result<Response>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some(open) = &mut self.open else { return Poll::Ready(None) };
        let next = ready!(open.poll(context));
        self.open.take_if(|_| next.as_ref().map_or(true, |response| response.is_final));
        Poll::Ready(Some(next))
    }
}

impl fmt::Debug for Responses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Responses").finish_non_exhaustive()
    }
}
