//! `POST /v2/models/NAME/infer`

use std::sync::Arc;

use bytes::Bytes;
use despina_tensor::{Error, Result};
use despina_web::{Body, Received, coding::Coding};
use http::{HeaderMap, Response};

use super::{
    HEADER_LENGTH,
    call::{Call, Formatting},
    request,
    response::{self, Head},
};

const SMALL_JSON_BYTES: usize = 4096;

pub async fn infer(call: Call<'_>, headers: &HeaderMap, body: Received) -> Result<Response<Body>> {
    let Received { bytes: mut body, charge } = body;
    let (server, principal, model) = (call.server, call.principal, call.model().await?);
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
            let (json, shared) = (body.split_to(length.unwrap_or(body.len())), Arc::clone(server));
            if json.len() > body.len().max(SMALL_JSON_BYTES) {
                // A few queued bytes, which count, must not keep alive a large body, which does not.
                body = Bytes::copy_from_slice(&body);
            }
            server
                .offload
                .run(json.len(), move || request::decode(shared.reachable(principal), &json, body))
                .await?
        }
    };
    let mut head = Head {
        model_name: model.name().clone(),
        model_version: model.version(),
        id: request.id.clone(),
        binary,
    };
    let formatting = Formatting::of(&request, charge);
    let responses = call.submit(model, request);
    let mut response = responses.single().await?;
    head.model_version = response.take_version().unwrap_or(head.model_version);
    let coding = Coding::accepted(headers);
    let text_bytes = head.text_bytes(&response);
    let _charge =
        formatting.charge(if coding.is_some() { response.byte_size() } else { text_bytes })?;
    let response =
        server.offload.run(text_bytes, move || response::encode(&head, &response)).await?;
    match coding {
        Some(coding) => Box::pin(coding.compress(&server.offload, response)).await,
        None => Ok(response),
    }
}

pub(super) fn header_length(headers: &HeaderMap) -> Result<Option<usize>> {
    let parse = |value: &http::HeaderValue| {
        let length = value.to_str().ok().and_then(|text| text.parse().ok());
        length.ok_or_else(|| {
            Error::invalid(format!(
                "Inference-Header-Content-Length must be a number of bytes, not {value:?}"
            ))
        })
    };
    headers.get(HEADER_LENGTH).map(parse).transpose()
}
