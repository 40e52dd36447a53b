//! The calls that take one message of any size: `ModelInfer`, which is most of all calls, and
//! `RepositoryModelLoad`. They go past tonic's generic layers.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use despina_core::CallContext;
use despina_proto::{
    ModelInferRequest, ModelInferResponse, grpc_inference_service_server::GrpcInferenceService,
};
use despina_web::RequestBody;
use http::{HeaderMap, HeaderValue, Request, Response};
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt;
use prost::Message;
use tonic::{Status, body::Body};

use super::{
    PREFIX_BYTES, SMALL_BYTES,
    caller::Caller,
    decode::{self, Decoded},
    infer,
    outbound::{self, Parts},
    service::{CallExtension, Inference},
    status,
};
use crate::Principal;

pub async fn infer(
    caller: Arc<Caller>,
    principal: Principal,
    context: CallContext,
    request: Request<impl RequestBody + Send>,
) -> Result<Response<Body>, Infallible> {
    let (http::request::Parts { headers, .. }, body) = request.into_parts();
    let coding = caller.response_coding(&headers);
    let outcome = async {
        let request = receive(&caller, principal, &headers, body).await?;
        let response = answer(&caller, principal, &context, request, timeout(&headers)).await?;
        let parts = outbound::unary_message(response);
        let Some(coding) = coding else { return Ok(parts) };
        Box::pin(outbound::compress(&caller.server.offload, coding, parts)).await.map_err(status)
    };
    Ok(match outcome.await {
        Ok(parts) => outbound::respond(headers, coding, Answer::body(parts)),
        Err(status) => status.into_http(),
    })
}

pub async fn load(
    caller: Arc<Caller>,
    principal: Principal,
    request: Request<impl RequestBody + Send>,
) -> Result<Response<Body>, Infallible> {
    let (http::request::Parts { headers, .. }, body) = request.into_parts();
    let outcome = async {
        // It stays counted until the load is over, since its files are in it.
        let message = caller.inbound(&headers, body, Bytes::new())?.only().await?;
        let decoded = decode::load(&caller.server.offload, message.bytes.clone()).await;
        let mut request = tonic::Request::new(decoded.map_err(status)?);
        request
            .extensions_mut()
            .insert(CallExtension { principal, context: CallContext::default() });
        Inference(Arc::clone(&caller)).repository_model_load(request).await
    };
    let empty_message = Parts::from_buf([Bytes::from_static(&[0; PREFIX_BYTES])]);
    Ok(match outcome.await {
        Ok(_) => outbound::respond(headers, None, Answer::body(empty_message)),
        Err(status) => status.into_http(),
    })
}

async fn answer(
    caller: &Caller,
    principal: Principal,
    context: &CallContext,
    request: Decoded,
    timeout: Option<Duration>,
) -> Result<ModelInferResponse, Status> {
    let response = std::pin::pin!(async {
        let arrival = caller.arrival(principal, request);
        let taken = match caller.must_wait(&arrival.message) {
            true => Box::pin(caller.take(&arrival.message, context)).await,
            false => Ok(Default::default()),
        };
        let (head, submitted) = infer::submit(caller, context, arrival, taken, false);
        let responses = submitted.map(|submitted| submitted.responses)?;
        Ok(infer::encode(caller, head, infer::check_size(responses.single().await?)?))
    });
    // A client that has lost its connection cannot cancel, so its deadline is ours too.
    let outcome = match timeout {
        Some(timeout) => (tokio::time::timeout(timeout, response).await)
            .map_err(|_| Status::deadline_exceeded("Deadline Exceeded"))?,
        None => response.await,
    };
    outcome.map_err(status)
}

async fn receive(
    caller: &Caller,
    principal: Principal,
    headers: &HeaderMap,
    mut body: impl RequestBody + Send,
) -> Result<Decoded, Status> {
    let first = body.frame().await.transpose().map_err(status)?;
    let first = first.and_then(|frame| frame.into_data().ok()).unwrap_or_default();
    // A small request is decoded from the frame that it came in.
    if let Some(([0, length @ ..], wire)) = first.split_first_chunk::<PREFIX_BYTES>()
        && u32::from_be_bytes(*length) as usize == wire.len()
        && wire.len() <= SMALL_BYTES.min(caller.max_message_bytes)
        && body.is_end_stream()
        && let Ok(message) = ModelInferRequest::decode(wire)
    {
        return Ok(message.into());
    }
    // A message begins with its model and its parameters.
    let beginning = first.get(PREFIX_BYTES..first.len().min(SMALL_BYTES));
    let beginning = beginning.map(<[u8]>::to_vec).unwrap_or_default();
    let read = async move {
        let message = caller.inbound(headers, body, first)?.only().await?;
        decode::inference(&caller.server.offload, message).await.map_err(status)
    };
    Box::pin(read).await.inspect_err(|_| {
        // Decoding fails where the bytes end, and keeps the fields before that.
        let mut partial = ModelInferRequest::default();
        let _ = partial.merge(&beginning[..]);
        // This ends its sequence, if it has one.
        drop(caller.arrival(principal, partial.into()));
    })
}

/// A message in parts, and then the status.
struct Answer {
    parts: smallvec::IntoIter<[Bytes; 1]>,
    is_over: bool,
}

impl Answer {
    fn body(parts: Parts) -> Body {
        Body::new(Self { parts: parts.into_iter(), is_over: false })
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

    fn size_hint(&self) -> SizeHint {
        // An exact size would become a header.
        let mut hint = SizeHint::new();
        hint.set_lower(outbound::byte_size(self.parts.as_slice()) as u64);
        hint
    }
}

/// The `grpc-timeout` header: a number and a letter for its unit.
fn timeout(headers: &HeaderMap) -> Option<Duration> {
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
