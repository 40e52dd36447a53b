//! An inference request between its decoding and its submission to a model.

use std::sync::Arc;

use despina_proto::ModelInferRequest;
use despina_tensor::Error;
use despina_web::Charge;

use super::{decode::DecodedRequest, wire_parameter};
use crate::{Principal, Server, sequence_abort::PendingStep};

/// A request that has been read, and that no model has yet. If it is a step of a sequence, dropping
/// it aborts the sequence.
pub struct ReceivedRequest {
    pub message: ModelInferRequest,
    pub principal: Principal,
    pub step: Option<Box<PendingStep>>,
    /// An error that decoding found in the request's typed contents.
    pub contents_error: Option<Error>,
    /// Counts a large request against the budget for incoming bytes, until a model's queue counts
    /// it.
    pub charge: Option<Charge>,
}

impl ReceivedRequest {
    pub fn new(server: &Arc<Server>, principal: Principal, decoded: DecodedRequest) -> Self {
        let DecodedRequest { message, contents_error, charge } = decoded;
        let step = message.parameters.get_key_value("sequence_id").and_then(|(key, id)| {
            let id = wire_parameter::decode(key, id.clone()).ok()?;
            PendingStep::new(
                server,
                &message.model_name,
                &message.model_version,
                principal.tenant,
                &id,
            )
        });
        Self { message, principal, step, contents_error, charge }
    }
}
