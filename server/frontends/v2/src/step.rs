//! Ends a sequence whose step is refused or cancelled before any model has it.

use std::sync::Arc;

use despina_core::{Parameter, SequenceId, SequenceKey, Tenant};

use crate::Server;

/// With its model's name, and the version if it named one.
pub type Address = (String, Option<u64>, SequenceKey);

/// A step on its way to a model. Dropping it ends its sequence.
pub struct PendingStep {
    server: Arc<Server>,
    model: String,
    version: Option<u64>,
    /// `None` once a model has the step.
    sequence: Option<SequenceKey>,
}

impl PendingStep {
    /// Gives `None` if `id`, which is the request's `sequence_id`, names no sequence.
    pub fn new(
        server: &Arc<Server>,
        (model, version): (&str, &str),
        tenant: Tenant,
        id: &Parameter,
    ) -> Option<Box<Self>> {
        let sequence = Some(SequenceKey { tenant, id: SequenceId::read(id).ok()?? });
        let (server, model, version) = (Arc::clone(server), model.to_owned(), version.parse().ok());
        Some(Box::new(Self { server, model, version, sequence }))
    }

    pub fn address(&self) -> Option<Address> {
        Some((self.model.clone(), self.version, self.sequence.clone()?))
    }

    /// From here on, the model answers for the step.
    pub fn submitted(&mut self) {
        self.sequence = None;
    }
}

impl Drop for PendingStep {
    fn drop(&mut self) {
        if let Some(sequence) = &self.sequence {
            self.server.models.abort_sequence(&self.model, self.version, sequence);
        }
    }
}
