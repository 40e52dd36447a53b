//! An inference request, from the arrival of its body until a model has it.

use std::sync::Arc;

use bytes::Bytes;
use despina_core::{CallContext, Model, Parameter, Request, Responses};
use despina_tensor::Result;

use super::{HttpCall, json::JsonReader};
use crate::{Principal, Server, sequence_abort::PendingStep, server::names_version};

/// The most occurrences of `"sequence_id"` that are tried in a refused body.
const MAX_CANDIDATES: usize = 16;
/// The most bytes that are read after each occurrence.
const MAX_VALUE_BYTES: usize = 1024;

/// A request that has not been submitted. Dropping it unsubmitted aborts the sequence that its body
/// names.
pub struct PendingRequest<'a> {
    pub server: &'a Arc<Server>,
    pub principal: Principal,
    context: &'a CallContext,
    name: &'a str,
    version: &'a str,
    /// The request's body, or nothing once the request has been submitted.
    body: Bytes,
}

impl<'a> PendingRequest<'a> {
    pub fn new(server: &'a Arc<Server>, call: &HttpCall<'a>, body: &Bytes) -> Self {
        let &HttpCall { principal, context, name, version, .. } = call;
        Self { server, principal, context, name, version, body: body.clone() }
    }

    /// Returns the request's model, and first waits for it if it loads on demand.
    pub async fn model(&self) -> Result<Arc<Model>> {
        self.server.get(self.name, self.version, self.body.len(), self.context).await
    }

    /// Submits the request. This consumes `model`, since an unloaded model stays in memory for as
    /// long as anyone holds it.
    pub fn submit(mut self, model: Arc<Model>, mut request: Request) -> Responses {
        self.body = Bytes::new();
        request.tenant = self.principal.tenant;
        request.names_version = names_version(self.version);
        model.submit_in(self.context, request)
    }
}

impl Drop for PendingRequest<'_> {
    fn drop(&mut self) {
        if !self.body.is_empty()
            && let Some(id) = sequence_id(&self.body)
        {
            let tenant = self.principal.tenant;
            // Dropping the step aborts its sequence.
            drop(PendingStep::new(self.server, self.name, self.version, tenant, &id));
        }
    }
}

/// Finds the `sequence_id` in a body that may be malformed or cut anywhere, and may have tensors
/// after its JSON.
fn sequence_id(body: &[u8]) -> Option<Parameter> {
    // This cannot match within a JSON string, where the quotes would be escaped.
    const KEY: &[u8] = br#""sequence_id""#;
    memchr::memmem::find_iter(body, KEY).take(MAX_CANDIDATES).find_map(|at| {
        let rest = &body[at + KEY.len()..];
        let value =
            rest[..rest.len().min(MAX_VALUE_BYTES)].trim_ascii_start().strip_prefix(b":")?;
        let text = value.utf8_chunks().next()?.valid();
        JsonReader::new(text.as_bytes()).ok()?.parameter().ok()
    })
}
