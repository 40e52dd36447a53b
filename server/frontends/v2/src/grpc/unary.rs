//! The calls that take one message of any size: `ModelInfer`, which is the server's hottest path,
//! and `RepositoryModelLoad`. They bypass tonic's generic layers.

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
    connection::GrpcConnection,
    decode::{self, DecodedRequest},
    infer::{self, InferMethod},
    outbound::{self, MessageParts},
    prefetch::{self, Prefetched},
    received::ReceivedRequest,
    service::{CallExtension, InferenceService},
    to_status,
};
use crate::Principal;

/// Answers a `ModelInfer` call. Its rare branches are boxed, here and in what it calls, so that the
/// future of a small, plain request stays small.
pub async fn infer(
    connection: Arc<GrpcConnection>,
    principal: Principal,
    context: CallContext,
    request: Request<impl RequestBody + Send>,
) -> Result<Response<Body>, Infallible> {
    let (http::request::Parts { headers, .. }, body) = request.into_parts();
    let coding = connection.response_coding(&headers);
    let outcome = async {
        let request = receive(&connection, principal, &headers, body).await?;
        let response = answer(&connection, principal, &context, request, timeout(&headers)).await?;
        let parts = outbound::unary_message(response);
        let Some(coding) = coding else { return Ok(parts) };
        Box::pin(outbound::compress(&connection.server.offload, coding, parts))
            .await
            .map_err(to_status)
    };
    Ok(match outcome.await {
        Ok(parts) => outbound::respond(headers, coding, UnaryBody::body(parts)),
        Err(status) => status.into_http(),
    })
}

/// Answers a `RepositoryModelLoad` call.
pub async fn load(
    connection: Arc<GrpcConnection>,
    principal: Principal,
    request: Request<impl RequestBody + Send>,
) -> Result<Response<Body>, Infallible> {
    let (http::request::Parts { headers, .. }, body) = request.into_parts();
    let outcome = async {
        // The message stays counted until the load is over, since it holds the model's files.
        let message = connection.inbound(&headers, body, Bytes::new())?.only().await?;
        let decoded = decode::load(&connection.server.offload, message.bytes.clone()).await;
        let mut request = tonic::Request::new(decoded.map_err(to_status)?);
        request
            .extensions_mut()
            .insert(CallExtension { principal, context: CallContext::default() });
        let service = InferenceService { connection: Arc::clone(&connection) };
        service.repository_model_load(request).await
    };
    let empty_message = MessageParts::from_buf([Bytes::from_static(&[0; PREFIX_BYTES])]);
    Ok(match outcome.await {
        Ok(_) => outbound::respond(headers, None, UnaryBody::body(empty_message)),
        Err(status) => status.into_http(),
    })
}

/// Submits a request, and waits for its one response or for the call's timeout.
async fn answer(
    connection: &GrpcConnection,
    principal: Principal,
    context: &CallContext,
    request: DecodedRequest,
    timeout: Option<Duration>,
) -> Result<ModelInferResponse, Status> {
    let response = std::pin::pin!(async {
        let received = ReceivedRequest::new(&connection.server, principal, request);
        let prefetched = if prefetch::is_needed(connection, &received.message) {
            Box::pin(prefetch::run(connection, &received.message, context)).await
        } else {
            Ok(Prefetched::default())
        };
        let (identity, submitted) =
            infer::submit(connection, context, received, prefetched, InferMethod::Unary);
        let responses = submitted.map(|submitted| submitted.responses)?;
        Ok(infer::encode(connection, identity, infer::check_size(responses.single().await?)?))
    });
    // A client that has lost its connection cannot cancel, so the server enforces its deadline too.
    let outcome = match timeout {
        Some(timeout) => (tokio::time::timeout(timeout, response).await)
            .map_err(|_| Status::deadline_exceeded("Deadline Exceeded"))?,
        None => response.await,
    };
    outcome.map_err(to_status)
}

/// Reads and decodes the call's one message. If that fails for a step of a sequence, the sequence
/// is aborted.
async fn receive(
    connection: &GrpcConnection,
    principal: Principal,
    headers: &HeaderMap,
    mut body: impl RequestBody + Send,
) -> Result<DecodedRequest, Status> {
    let first = body.frame().await.transpose().map_err(to_status)?;
    let first = first.and_then(|frame| frame.into_data().ok()).unwrap_or_default();
    // A small request is decoded from the frame that it came in.
    if let Some(([0, length @ ..], wire)) = first.split_first_chunk::<PREFIX_BYTES>()
        && u32::from_be_bytes(*length) as usize == wire.len()
        && wire.len() <= SMALL_BYTES.min(connection.max_message_bytes)
        && body.is_end_stream()
        && let Ok(message) = ModelInferRequest::decode(wire)
    {
        return Ok(message.into());
    }
    // A message begins with its model and its parameters, which name its sequence if reading fails.
    let beginning = first.get(PREFIX_BYTES..first.len().min(SMALL_BYTES));
    let beginning = beginning.map(<[u8]>::to_vec).unwrap_or_default();
    let read = async move {
        let message = connection.inbound(headers, body, first)?.only().await?;
        decode::inference(&connection.server.offload, message).await.map_err(to_status)
    };
    Box::pin(read).await.inspect_err(|_| {
        // Decoding fails where the bytes end, and keeps the fields before that.
        let mut partial = ModelInferRequest::default();
        let _ = partial.merge(&beginning[..]);
        // Dropping the request aborts its sequence, if it has any.
        drop(ReceivedRequest::new(&connection.server, principal, partial.into()));
    })
}

/// The body of a successful call: the buffers of one message, and then trailers with the status OK.
struct UnaryBody {
    parts: smallvec::IntoIter<[Bytes; 1]>,
    is_over: bool,
}

impl UnaryBody {
    fn body(parts: MessageParts) -> Body {
        Body::new(Self { parts: parts.into_iter(), is_over: false })
    }
}

impl http_body::Body for UnaryBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if let Some(part) = self.parts.next() {
            return Poll::Ready(Some(Ok(Frame::data(part))));
        }
        if self.is_over {
            return Poll::Ready(None);
        }
        self.is_over = true;
        let success = HeaderMap::from_iter([(Status::GRPC_STATUS, HeaderValue::from_static("0"))]);
        Poll::Ready(Some(Ok(Frame::trailers(success))))
    }

    fn is_end_stream(&self) -> bool {
        self.is_over
    }

    fn size_hint(&self) -> SizeHint {
        // An exact size would become a `content-length` header.
        let mut hint = SizeHint::new();
        hint.set_lower(outbound::byte_size(self.parts.as_slice()) as u64);
        hint
    }
}

/// Parses the `grpc-timeout` header, which is a number and a letter for its unit.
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
