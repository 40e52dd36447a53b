//! Aborts a sequence whose step is refused or cancelled before any model has it. The sequence's
//! later steps would otherwise run on a state that lacks this step.

use std::sync::Arc;

use despina_base::Tenant;
use despina_core::{Parameter, SequenceId, SequenceKey};

use crate::Server;

/// Identifies a sequence among those of all models.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct SequenceAddress {
    pub model: String,
    /// The model's version, if the request named it.
    pub version: Option<u64>,
    pub key: SequenceKey,
}

/// A step of a sequence on its way to a model. Dropping it before it is
/// [submitted](Self::submitted) aborts its sequence.
pub struct PendingStep {
    server: Arc<Server>,
    model: String,
    version: Option<u64>,
    /// This is `None` once a model has the step.
    sequence: Option<SequenceKey>,
}

impl PendingStep {
    /// Returns `None` if `id`, which is the request's `sequence_id`, names no sequence. The step is
    /// boxed, so that it adds little to the size of the requests that have none.
    pub fn new(
        server: &Arc<Server>,
        model: &str,
        version: &str,
        tenant: Tenant,
        id: &Parameter,
    ) -> Option<Box<Self>> {
        let id = SequenceId::read(id).ok()??;
        Some(Box::new(Self {
            server: Arc::clone(server),
            model: model.to_owned(),
            version: version.parse().ok(),
            sequence: Some(SequenceKey { tenant, id }),
        }))
    }

    /// Returns the step's sequence, or `None` once the step has been submitted.
    pub fn address(&self) -> Option<SequenceAddress> {
        Some(SequenceAddress {
            model: self.model.clone(),
            version: self.version,
            key: self.sequence.clone()?,
        })
    }

    /// Records that a model, or someone else, is now responsible for the step's sequence.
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
