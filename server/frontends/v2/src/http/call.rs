//! An inference call, from its body's arrival until a model has its request.

use std::sync::Arc;

use bytes::Bytes;
use despina_core::{Model, Parameter, Request, Responses};
use despina_tensor::Result;

use super::json::Reader;
use crate::{Principal, Server, server::names_version, step::PendingStep};

const SEQUENCE_ID: &str = "sequence_id";

/// If this is dropped unsubmitted, the sequence that its body names ends.
pub struct Call<'a> {
    pub server: &'a Arc<Server>,
    pub principal: Principal,
    name: &'a str,
    version: &'a str,
    /// Empty once it has been submitted.
    body: Bytes,
}

impl<'a> Call<'a> {
    pub fn new(
        server: &'a Arc<Server>,
        principal: Principal,
        (name, version): (&'a str, &'a str),
        body: &Bytes,
    ) -> Self {
        Self { server, principal, name, version, body: body.clone() }
    }

    pub async fn model(&self) -> Result<Arc<Model>> {
        let _held = self.server.models.summon(self.name, self.body.len()).await?;
        self.server.model(self.name, self.version)
    }

    /// It takes the model, since one that has been unloaded stays for as long as someone holds it.
    pub fn submit(mut self, model: Arc<Model>, mut request: Request) -> Responses {
        self.body = Bytes::new();
        request.tenant = self.principal.tenant;
        request.names_version = names_version(self.version);
        model.submit(request)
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

/// Reads as little as it can of a body that may be wrong anywhere, and have tensors after its JSON.
fn sequence_id(body: &[u8]) -> Option<Parameter> {
    fn search(reader: &mut Reader<'_>, is_top: bool, id: &mut Option<Parameter>) -> Result<()> {
        reader.object(|reader, key| match key {
            SEQUENCE_ID => reader.parameter().map(|value| *id = Some(value)),
            "parameters" if is_top => search(reader, false, id),
            _ => reader.skip(),
        })
    }
    memchr::memmem::find(body, SEQUENCE_ID.as_bytes())?;
    let (json, mut id) = (body.utf8_chunks().next()?.valid(), None);
    let _ = search(&mut Reader::new(json.as_bytes()).ok()?, true, &mut id);
    id
}
