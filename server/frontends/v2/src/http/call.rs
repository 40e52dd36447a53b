//! An inference call, from its body's arrival until a model has its request.

use std::sync::Arc;

use bytes::Bytes;
use despina_core::CallContext;
use despina_core::{Model, Parameter, Request, Responses};
use despina_tensor::Result;
use despina_web::{Charge, Offload};

use super::json::Reader;
use crate::{Principal, Server, server::names_version, step::PendingStep};

/// These bound the search for a refused body's `sequence_id`.
const MAX_CANDIDATES: usize = 16;
const MAX_VALUE_BYTES: usize = 1024;

/// If this is dropped unsubmitted, the sequence that its body names ends.
pub struct Call<'a> {
    pub server: &'a Arc<Server>,
    pub principal: Principal,
    context: &'a CallContext,
    name: &'a str,
    version: &'a str,
    /// Empty once it has been submitted.
    body: Bytes,
}

impl<'a> Call<'a> {
    pub fn new(
        server: &'a Arc<Server>,
        principal: Principal,
        context: &'a CallContext,
        (name, version): (&'a str, &'a str),
        body: &Bytes,
    ) -> Self {
        Self { server, principal, context, name, version, body: body.clone() }
    }

    pub async fn model(&self) -> Result<Arc<Model>> {
        self.server.get(self.name, self.version, self.body.len(), self.context).await
    }

    /// It takes the model, since one that has been unloaded stays for as long as someone holds it.
    pub fn submit(mut self, model: Arc<Model>, mut request: Request) -> Responses {
        self.body = Bytes::new();
        request.tenant = self.principal.tenant;
        request.names_version = names_version(self.version);
        model.submit_in(self.context, request)
    }
}

/// Counts a response while it waits for a thread that formats or compresses it.
pub struct Formatting {
    charge: Charge,
    is_step: bool,
}

impl Formatting {
    /// Takes the charge of the body, which ends here because the model's queue counts the request.
    pub fn of(request: &Request, mut charge: Charge) -> Self {
        charge.release();
        Self { charge, is_step: request.parameters.iter().any(|(key, _)| key == "sequence_id") }
    }

    pub fn charge(mut self, byte_size: usize) -> Result<Charge> {
        match byte_size {
            ..Offload::MIN_BYTES => {}
            // The step has run, so a client that was refused now would go on to repeat it.
            _ if self.is_step => self.charge.force(byte_size),
            _ => self.charge.resize(byte_size)?,
        }
        Ok(self.charge)
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        if !self.body.is_empty()
            && let Some(id) = sequence_id(&self.body)
        {
            let model = (self.name, self.version);
            drop(PendingStep::new(self.server, model, self.principal.tenant, &id));
        }
    }
}

/// Finds it in a body that may be wrong or cut anywhere, and have tensors after its JSON.
fn sequence_id(body: &[u8]) -> Option<Parameter> {
    // Within a JSON string, the quotes would be escaped.
    const KEY: &[u8] = br#""sequence_id""#;
    memchr::memmem::find_iter(body, KEY).take(MAX_CANDIDATES).find_map(|at| {
        let rest = &body[at + KEY.len()..];
        let value =
            rest[..rest.len().min(MAX_VALUE_BYTES)].trim_ascii_start().strip_prefix(b":")?;
        Reader::new(value.utf8_chunks().next()?.valid().as_bytes()).ok()?.parameter().ok()
    })
}
