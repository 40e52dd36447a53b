//! `POST /v2/models/NAME/infer`

use std::sync::Arc;

use bytes::Bytes;
use despina_tensor::{Error, Result};
use despina_web::{Body, coding::Coding};
use http::{HeaderMap, Response};

use super::{
    HEADER_LENGTH, request,
    response::{self, Head},
};
use crate::Server;

const SMALL_JSON_BYTES: usize = 4096;

pub async fn infer(
    server: &Arc<Server>,
    name: &str,
    version: &str,
    headers: &HeaderMap,
    mut body: Bytes,
) -> Result<Response<Body>> {
    let held = server.models.summon(name, body.len()).await?;
    let model = server.model(name, version)?;
    drop(held);
    if model.is_decoupled() {
        return Err(Error::unsupported(format!(
            "model '{name}' is decoupled; call it with /generate_stream, or gRPC's ModelStreamInfer"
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
                .run(json.len(), move || request::decode(shared.regions.as_ref(), &json, body))
                .await?
        }
    };
    let head = Head {
        model_name: model.name().clone(),
        model_version: model.version(),
        id: request.id.clone(),
        binary,
    };
    let responses = model.submit(request);
    // A model that has been unloaded stays for as long as someone holds it.
    drop(model);
    let response = responses.single().await?;
    let response = server
        .offload
        .run(head.text_bytes(&response), move || response::encode(&head, &response))
        .await?;
    match Coding::accepted(headers) {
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
