//! Decodes a model's responses, one by one or from a stream.

use std::{
    collections::BTreeMap,
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use despina_proto::{
    InferTensorContents, ModelInferResponse, ModelStreamInferResponse,
    model_infer_response::InferOutputTensor,
};
use despina_tensor::{Buffer, Lease, Shape, strings};
use futures_util::{Stream, StreamExt};
use serde_json::Value;
use tokio::time::{Instant, Sleep, sleep_until};
use tonic::Streaming;

use crate::{
    Client, DataType, Error, ErrorKind, Reference, Result, Tensor,
    call::call_error,
    parameters::{self, FINAL_RESPONSE},
    reference::OwnerHandle,
    request::RequestMemory,
};

/// One response of a model. [`take`](Self::take) moves its outputs out by name.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Response {
    /// The id that was set with [`Request::id`](crate::Request::id), if the request had one.
    pub id: String,
    /// The name of the model that answered.
    pub model_name: String,
    /// The version of the model that answered.
    pub model_version: String,
    /// The parameters that the model or the server added to the response.
    pub parameters: BTreeMap<String, Value>,
    /// Whether this is the request's last response. The last response of a stream may have no
    /// outputs.
    pub is_final: bool,
    outputs: Vec<(String, Output)>,
}

/// The data of one output.
#[derive(Debug)]
enum Output {
    /// The bytes came in the message, or are in one of our regions.
    Inline(Tensor),
    /// The bytes are still with the server.
    Reference(Reference),
}

impl Response {
    /// Returns the names of the outputs that have not been taken yet, in the server's order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.outputs.iter().map(|(name, _)| name.as_str())
    }

    /// Returns whether the response has an output of this name that has not been taken yet.
    pub fn has(&self, name: &str) -> bool {
        self.names().any(|output_name| output_name == name)
    }

    /// Removes an output from the response and returns it. An output that came by reference is
    /// taken from the server first, as [`Reference::take`] does.
    ///
    /// # Errors
    /// Fails with [`ErrorKind::NotFound`] if there is no such output, or if it has been taken
    /// already.
    pub async fn take(&mut self, name: &str) -> Result<Tensor> {
        let index = self.names().position(|output_name| output_name == name).ok_or_else(|| {
            let names: Vec<_> = self.names().collect();
            Error::new(
                ErrorKind::NotFound,
                format!("the response has no output '{name}'; it has {names:?}"),
            )
        })?;
        let (_, output) = self.outputs.remove(index);
        match output {
            Output::Inline(tensor) => Ok(tensor),
            Output::Reference(reference) => Ok(reference.take().await?.0),
        }
    }

    /// Removes an output that came by reference, and returns the reference without moving the
    /// tensor's bytes.
    ///
    /// Returns `None`, and leaves the response as it is, if the output is missing or did not come
    /// by reference.
    pub fn reference(&mut self, name: &str) -> Option<Reference> {
        let index = self.outputs.iter().position(|(output_name, output)| {
            output_name == name && matches!(output, Output::Reference(_))
        })?;
        match self.outputs.remove(index) {
            (_, Output::Reference(reference)) => Some(reference),
            (_, Output::Inline(_)) => None,
        }
    }

    /// Decodes a response to the request that uses `memory`.
    pub(crate) fn decode(
        client: &Client,
        message: ModelInferResponse,
        memory: &mut RequestMemory,
        is_final: bool,
    ) -> Result<Self> {
        // The server has taken the inputs that went by reference, so they need no release.
        for reference in memory.references.drain(..) {
            reference.drop_without_release();
        }
        // An output in a region has either an empty entry in `raw_output_contents` or none at all,
        // depending on the server.
        let has_placeholders = message.raw_output_contents.len() == message.outputs.len();
        let mut raw_contents = message.raw_output_contents.into_iter();
        let mut outputs = Vec::new();
        for mut output in message.outputs {
            let name = std::mem::take(&mut output.name);
            let destination = memory
                .destinations
                .iter()
                .find(|(output_name, _)| *output_name == name)
                .map(|(_, lease)| lease);
            let raw =
                if destination.is_none() || has_placeholders { raw_contents.next() } else { None };
            let output = Output::decode(client, output, destination, raw).map_err(|error| {
                let message = format!("the server's output '{name}' is not valid: {error}");
                Error::new(ErrorKind::Internal, message)
            })?;
            outputs.push((name, output));
        }
        let parameters = message
            .parameters
            .into_iter()
            .filter(|(key, _)| key != FINAL_RESPONSE)
            .map(|(key, value)| (key, parameters::decode(value)))
            .collect();
        let ModelInferResponse { id, model_name, model_version, .. } = message;
        Ok(Self { id, model_name, model_version, parameters, is_final, outputs })
    }
}

impl Output {
    /// Decodes an output that came by reference, was written to `destination`, or has its bytes in
    /// `raw` or in its own typed fields.
    fn decode(
        client: &Client,
        mut output: InferOutputTensor,
        destination: Option<&Lease>,
        raw: Option<Bytes>,
    ) -> despina_tensor::Result<Self> {
        let data_type: DataType = output.datatype.parse()?;
        let shape = Shape::from_signed(&output.shape)?;
        let descriptor =
            output.parameters.remove(despina_plane::REFERENCE_PARAMETER).map(parameters::decode);
        if let Some(Value::String(descriptor)) = descriptor {
            return Ok(Self::Reference(Reference {
                data_type,
                shape: shape.to_vec(),
                descriptor: descriptor.parse()?,
                owner: Some(OwnerHandle::Server(client.clone())),
            }));
        }
        let buffer = match (destination, data_type.byte_size()) {
            (Some(destination), Some(element_size)) => {
                let byte_size = destination.byte_size().min(element_size * shape.element_count());
                Buffer::Shared(destination.slice(0..byte_size))
            }
            // Only a BYTES tensor's own lengths tell where it ends, so they are read from a copy.
            (Some(destination), None) => {
                let copy = Buffer::Shared(destination.clone()).to_bytes();
                let elements = strings::elements(&copy).take(shape.element_count());
                let byte_size: usize =
                    elements.map(|element| strings::PREFIX_BYTES + element.len()).sum();
                copy.slice(..byte_size).into()
            }
            (None, _) => match raw {
                Some(raw) => raw.into(),
                None => decode_typed_contents(data_type, output.contents.unwrap_or_default())?,
            },
        };
        Ok(Self::Inline(Tensor(despina_tensor::Tensor::new(data_type, shape, buffer)?)))
    }
}

/// Converts the typed fields, in which some servers answer, to raw bytes. A valid response fills
/// only the field for its data type.
fn decode_typed_contents(
    data_type: DataType,
    contents: InferTensorContents,
) -> despina_tensor::Result<Buffer> {
    /// Keeps the low `size` bytes of each value, since narrow integers travel in 32-bit fields.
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

/// The responses to one request, from [`Client::stream`].
///
/// Read them with [`next`](Self::next), or through the [`Stream`] trait. The stream ends after a
/// response whose [`is_final`](Response::is_final) is set, or after an error. Dropping it earlier
/// cancels the request.
pub struct Responses {
    /// The call, or `None` once the stream has ended.
    open: Option<OpenStream>,
}

/// A streaming call that is still under way.
struct OpenStream {
    client: Client,
    stream: Streaming<ModelStreamInferResponse>,
    memory: RequestMemory,
    deadline: Option<Pin<Box<Sleep>>>,
    /// Whether any response has said if it is the last. From a server that says so, a stream that
    /// ends without a final response has been cut short.
    has_final_flags: bool,
}

impl Responses {
    pub(crate) fn new(
        client: Client,
        stream: Streaming<ModelStreamInferResponse>,
        memory: RequestMemory,
        deadline: Option<Instant>,
    ) -> Self {
        let deadline = deadline.map(|deadline| Box::pin(sleep_until(deadline)));
        Self { open: Some(OpenStream { client, stream, memory, deadline, has_final_flags: false }) }
    }

    /// Waits for the next response. Returns `None` after the final response or an error.
    pub async fn next(&mut self) -> Result<Option<Response>> {
        StreamExt::next(self).await.transpose()
    }
}

impl OpenStream {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Response>> {
        if let Some(deadline) = &mut self.deadline
            && deadline.as_mut().poll(context).is_ready()
        {
            return Poll::Ready(Err(Error::timed_out()));
        }
        Poll::Ready(match ready!(self.stream.poll_next_unpin(context)) {
            Some(Ok(message)) if !message.error_message.is_empty() => {
                Err(Error::new(ErrorKind::Internal, message.error_message))
            }
            Some(Ok(message)) => {
                let message = message.infer_response.unwrap_or_default();
                let flag = message.parameters.get(FINAL_RESPONSE).cloned().map(parameters::decode);
                self.has_final_flags |= flag.is_some();
                let is_final = flag == Some(true.into());
                Response::decode(&self.client, message, &mut self.memory, is_final)
            }
            Some(Err(status)) => {
                Err(call_error(status, self.deadline.as_ref().map(|deadline| deadline.deadline())))
            }
            None if self.has_final_flags => {
                Err(Error::new(ErrorKind::Unavailable, "the stream ended before its last response"))
            }
            // This server marks no response as the last, so the end of the stream stands for one.
            None => Ok(Response { is_final: true, ..Response::default() }),
        })
    }
}

impl Stream for Responses {
    type Item = Result<Response>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some(open) = &mut self.open else { return Poll::Ready(None) };
        let next = ready!(open.poll(context));
        let has_ended = next.as_ref().map_or(true, |response| response.is_final);
        if has_ended {
            self.open = None;
        }
        Poll::Ready(Some(next))
    }
}

impl fmt::Debug for Responses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Responses").finish_non_exhaustive()
    }
}
