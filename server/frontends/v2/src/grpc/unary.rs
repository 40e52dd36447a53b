//! `ModelInfer` without compression, which is most of all calls, past tonic's generic layers.
//!
//! A small request is decoded from the frame that it came in, and a large output is sent from the
//! buffer that it was computed in.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::{BufMut, Bytes};
use despina_proto::{
    ModelInferRequest, ModelInferResponse,
    codec::{Codec, SMALL_BYTES},
};
use futures_util::{StreamExt, stream};
use http::{HeaderMap, HeaderValue, Request, Response, header::CONTENT_TYPE};
use http_body::Frame;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use prost::{
    Message,
    encoding::{WireType, encode_key, encode_varint},
};
use smallvec::SmallVec;
use tonic::{Status, Streaming, body::Body, codec::Codec as _, codegen::StdError};

use super::{caller::Caller, infer, status};
use crate::Principal;

pub const PATH: &str = "/inference.GRPCInferenceService/ModelInfer";
const RAW_OUTPUT_CONTENTS: u32 = 6;
/// A flag for compression, and the message's length.
const PREFIX_BYTES: usize = 5;

pub async fn call<B>(
    caller: Arc<Caller>,
    principal: Principal,
    request: Request<B>,
    limit: usize,
) -> Result<Response<Body>, Infallible>
where
    B: http_body::Body<Data = Bytes, Error: Into<StdError> + Send> + Send + 'static,
{
    let (http::request::Parts { mut headers, .. }, body) = request.into_parts();
    let answer = match receive(&caller, principal, Box::pin(body), limit).await {
        Ok(message) => answer(&caller, principal, message, timeout(&headers)).await,
        Err(status) => Err(status),
    };
    Ok(answer.map_or_else(Status::into_http, |answer| {
        let mut response = Response::new(Body::new(Answer::new(answer)));
        headers.clear();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        *response.headers_mut() = headers;
        response
    }))
}

pub async fn answer(
    caller: &Caller,
    principal: Principal,
    message: ModelInferRequest,
    timeout: Option<Duration>,
) -> Result<ModelInferResponse, Status> {
    let response = std::pin::pin!(async {
        let arrival = caller.arrival(principal, message);
        let taken = match caller.must_wait(&arrival.message) {
            true => Box::pin(caller.take(&arrival.message)).await,
            false => Ok(Default::default()),
        };
        let (head, submitted) = infer::submit(caller, arrival, taken, false);
        infer::encode(caller, head, submitted?.responses.single().await?)
    });
    // A client that has lost its connection cannot cancel, so its deadline is ours too.
    let outcome = match timeout {
        Some(timeout) => (tokio::time::timeout(timeout, response).await)
            .map_err(|_| Status::deadline_exceeded("Deadline Exceeded"))?,
        None => response.await,
    };
    outcome.map_err(status)
}

async fn receive<B>(
    caller: &Caller,
    principal: Principal,
    mut body: Pin<Box<B>>,
    limit: usize,
) -> Result<ModelInferRequest, Status>
where
    B: http_body::Body<Data = Bytes, Error: Into<StdError> + Send> + Send + 'static,
{
    let first = body.frame().await;
    if let Some(Ok(frame)) = &first
        && let Some(([0, length @ ..], wire)) =
            frame.data_ref().and_then(|it| it.split_first_chunk::<PREFIX_BYTES>())
        && u32::from_be_bytes(*length) as usize == wire.len()
        && wire.len() <= SMALL_BYTES.min(limit)
        && body.is_end_stream()
        && let Ok(message) = ModelInferRequest::decode(wire)
    {
        return Ok(message);
    }
    // A message begins with its model and its parameters.
    let beginning = first.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref());
    let beginning = beginning.and_then(|data| data.get(PREFIX_BYTES..data.len().min(SMALL_BYTES)));
    let beginning = beginning.map(<[u8]>::to_vec).unwrap_or_default();
    // Anything else, and so every fault, is tonic's to read.
    let body = StreamBody::new(stream::iter(first).chain(BodyStream::new(body)));
    let decoder = Codec::<ModelInferResponse, ModelInferRequest>::default().decoder();
    let mut messages = Box::new(Streaming::new_request(decoder, body, None, Some(limit)));
    let read = async move {
        let message =
            messages.message().await?.ok_or_else(|| Status::internal("the call has no message"))?;
        match messages.message().await? {
            None => Ok(message),
            Some(_) => {
                Err(Status::internal("the call has more than one message; use ModelStreamInfer"))
            }
        }
    };
    Box::pin(read).await.inspect_err(|_| {
        // Decoding fails where the bytes end, and keeps the fields before that.
        let mut partial = ModelInferRequest::default();
        let _ = partial.merge(&beginning[..]);
        // This ends its sequence, if it has one.
        drop(caller.arrival(principal, partial));
    })
}

/// A message in parts, and then the status.
struct Answer {
    parts: smallvec::IntoIter<[Bytes; 1]>,
    is_over: bool,
}

impl Answer {
    fn new(mut message: ModelInferResponse) -> Self {
        let (byte_size, raws) =
            (message.encoded_len(), std::mem::take(&mut message.raw_output_contents));
        let large: usize = raws.iter().map(Bytes::len).filter(|&it| it > SMALL_BYTES).sum();
        let (mut own, mut parts) =
            (bytes::BytesMut::with_capacity(PREFIX_BYTES + byte_size - large), SmallVec::new());
        own.put_u8(0);
        own.put_u32(byte_size as u32);
        message.encode(&mut own).expect("the buffer grows");
        for raw in raws {
            encode_key(RAW_OUTPUT_CONTENTS, WireType::LengthDelimited, &mut own);
            encode_varint(raw.len() as u64, &mut own);
            match raw.len() > SMALL_BYTES {
                true => parts.extend([own.split().freeze(), raw]),
                false => own.extend_from_slice(&raw),
            }
        }
        parts.extend((!own.is_empty()).then(|| own.freeze()));
        Self { parts: parts.into_iter(), is_over: false }
    }
}

impl http_body::Body for Answer {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let frame = self.parts.next().map(Frame::data).or_else(|| {
            let success =
                || HeaderMap::from_iter([(Status::GRPC_STATUS, HeaderValue::from_static("0"))]);
            (!std::mem::replace(&mut self.is_over, true)).then(|| Frame::trailers(success()))
        });
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.is_over
    }
}

/// The `grpc-timeout` header: a number and a letter for its unit.
pub fn timeout(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = text.split_at(text.len().checked_sub(1)?);
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}
