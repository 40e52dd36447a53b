//! `POST /v2/models/NAME/infer`: one request in, and one response out.

use std::sync::Arc;

use bytes::Bytes;
use despina_tensor::{Error, Result};
use despina_web::{Body, ReceivedBody, coding::Coding};
use http::{HeaderMap, Response};

use super::{
    HEADER_LENGTH,
    pending::PendingRequest,
    request,
    response::{self, ResponseLayout},
    response_charge::ResponseCharge,
};

/// JSON up to this size may stay in memory with the tensors that follow it.
const SMALL_JSON_BYTES: usize = 4096;

/// Parses a body, submits its request, and formats the response. Large JSON is parsed and written
/// off the connection's thread.
pub async fn infer(
    pending: PendingRequest<'_>,
    headers: &HeaderMap,
    body: ReceivedBody,
) -> Result<Response<Body>> {
    let ReceivedBody { bytes: mut body, charge } = body;
    let server = pending.server;
    let principal = pending.principal;
    let model = pending.model().await?;
    if model.is_decoupled() {
        return Err(Error::unsupported(format!(
            "model '{}' is decoupled; call it with /generate_stream, or gRPC's ModelStreamInfer",
            model.name()
        )));
    }
    let (request, binary) = match header_length(headers)? {
        Some(0) => request::decode_raw(model.signature(), body)?,
        Some(length) if length > body.len() => {
            let message = format!(
                "Inference-Header-Content-Length is {length}, but the whole body has {} bytes",
                body.len()
            );
            return Err(Error::invalid(message));
        }
        length => {
            let json = body.split_to(length.unwrap_or(body.len()));
            let shared_server = Arc::clone(server);
            if json.len() > body.len().max(SMALL_JSON_BYTES) {
                // The tensors are slices of the body, and a model's queue counts only them. They
                // are the smaller part, so they are copied, or they would keep the JSON in memory
                // uncounted.
                body = Bytes::copy_from_slice(&body);
            }
            server
                .offload
                .run(json.len(), move || {
                    request::decode(shared_server.reachable_regions(principal), &json, body)
                })
                .await?
        }
    };
    let mut layout = ResponseLayout {
        model_name: model.name().clone(),
        model_version: model.version(),
        id: request.id.clone(),
        binary,
    };
    let response_charge = ResponseCharge::new(&request, charge);
    let responses = pending.submit(model, request);
    let mut response = responses.single().await?;
    layout.model_version = response.take_version().unwrap_or(layout.model_version);
    let coding = Coding::accepted(headers);
    let text_bytes = layout.text_bytes(&response);
    let _charge =
        response_charge.count(if coding.is_some() { response.byte_size() } else { text_bytes })?;
    let response =
        server.offload.run(text_bytes, move || response::encode(&layout, &response)).await?;
    match coding {
        Some(coding) => Box::pin(coding.compress(&server.offload, response)).await,
        None => Ok(response),
    }
}

/// Returns the value of `Inference-Header-Content-Length`, if the request has that header.
pub(super) fn header_length(headers: &HeaderMap) -> Result<Option<usize>> {
    let Some(value) = headers.get(HEADER_LENGTH) else { return Ok(None) };
    match value.to_str().ok().and_then(|text| text.parse().ok()) {
        Some(length) => Ok(Some(length)),
        None => Err(Error::invalid(format!(
            "Inference-Header-Content-Length must be a number of bytes, not {value:?}"
        ))),
    }
}
