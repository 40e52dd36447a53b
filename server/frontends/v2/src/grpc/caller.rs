//! One gRPC connection's view of the server, and the references in its requests and responses.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;
use despina_core::CallContext;
use despina_core::{Model, Parameter};
use despina_plane::{Descriptor, Outlet, REFERENCE, THRESHOLD};
use despina_proto::{InferParameter, ModelInferRequest};
use despina_tensor::{Buffer, DataType, Error, Lease, Outbox, Result, Shape};
use despina_web::{Charge, Peer, RequestBody, coding::Coding};
use http::HeaderMap;
use prost::Message;
use tonic::Status;

use super::{
    decode::Decoded,
    inbound::{self, Inbound},
    infer::{parameter, wire_parameter},
    outbound,
};
use crate::{Principal, Server, Source, parameters::about, step::PendingStep};

pub struct Caller {
    pub server: Arc<Server>,
    pub peer: Arc<Peer>,
    /// Its outlet's id, and the address at which it reached us.
    pub outlet: OnceLock<(u128, String)>,
    pub source: Option<Source>,
    pub max_message_bytes: usize,
    pub compresses_responses: bool,
}

/// A request that has been read, and that no model has yet.
pub struct Arrival {
    pub message: ModelInferRequest,
    pub principal: Principal,
    pub step: Option<Box<PendingStep>>,
    /// A fault that decoding found in its contents.
    pub fault: Option<Error>,
    /// Counts a large one until a model's queue does.
    pub charge: Option<Charge>,
}

/// What a request has had to wait for.
#[derive(Default)]
pub struct Taken {
    /// The inputs that came by reference, in order.
    pub inputs: Vec<Buffer>,
    /// Keeps a model that loads on demand until it has the request.
    _held: Option<Arc<Model>>,
}

impl Caller {
    /// The messages of a call. `first` is what has been read from its body already.
    pub fn inbound<B: RequestBody>(
        &self,
        headers: &HeaderMap,
        body: B,
        first: Bytes,
    ) -> Result<Inbound<B>, Status> {
        let offload = Arc::clone(&self.server.offload);
        Ok(Inbound::new(body, first, inbound::coding(headers)?, self.max_message_bytes, offload))
    }

    pub fn response_coding(&self, headers: &HeaderMap) -> Option<Coding> {
        self.compresses_responses.then(|| outbound::accepted_coding(headers))?
    }

    pub fn arrival(&self, principal: Principal, decoded: Decoded) -> Arrival {
        let Decoded { message, fault, charge } = decoded;
        let model = (&*message.model_name, &*message.model_version);
        let step = message.parameters.get_key_value("sequence_id").and_then(|(key, id)| {
            let id = parameter(key, id.clone()).ok()?;
            PendingStep::new(&self.server, model, principal.tenant, &id)
        });
        Arrival { message, principal, step, fault, charge }
    }

    /// Whether [`Self::take`] has anything to do.
    pub fn must_wait(&self, message: &ModelInferRequest) -> bool {
        self.server.models.is_on_demand() || has_references(message)
    }

    /// Takes nothing unless the model has each such input, and each reference its tensor's size.
    pub async fn take(&self, message: &ModelInferRequest, context: &CallContext) -> Result<Taken> {
        let _held = self
            .server
            .models
            .ensure_loaded(&message.model_name, message.encoded_len(), context)
            .await?;
        if !has_references(message) {
            return Ok(Taken { inputs: Vec::new(), _held });
        }
        let model = self.server.model(&message.model_name, &message.model_version)?;
        let specs = BTreeMap::from_iter(
            model.signature().inputs().iter().map(|spec| (spec.name.clone(), spec.data_type)),
        );
        // A slow owner must not keep the model from being unloaded.
        drop(model);
        let inputs = specs.len();
        let mut descriptors = Vec::new();
        for input in &message.inputs {
            let Some(reference) = input.parameters.get(REFERENCE) else { continue };
            let read = || {
                let descriptor: Descriptor =
                    parameter(REFERENCE, reference.clone())?.to_text(REFERENCE)?.parse()?;
                let (data_type, shape): (DataType, _) =
                    (input.datatype.parse()?, Shape::from_signed(&input.shape)?);
                if specs.get(input.name.as_str()) != Some(&data_type) {
                    let known =
                        specs.iter().map(|(name, data_type)| format!("'{name}' ({data_type})"));
                    let known = Vec::from_iter(known).join(", ");
                    return Err(Error::invalid(format!(
                        "the model has no such input of type {data_type}; it has {known}"
                    )));
                }
                match data_type.byte_size().map(|size| size * shape.element_count()) {
                    Some(expected) if expected != descriptor.byte_size => {
                        Err(Error::invalid(format!(
                            "{data_type} of shape {shape} takes {expected} bytes, but the reference has {}",
                            descriptor.byte_size
                        )))
                    }
                    _ if descriptors.len() == inputs => {
                        Err(Error::invalid(format!("the model has only {inputs} inputs")))
                    }
                    _ => Ok(descriptor),
                }
            };
            descriptors.push((&input.name, read().map_err(about("input", &input.name))?));
        }
        let takes = descriptors.iter().map(async |(name, descriptor)| {
            self.server
                .references
                .take(descriptor, self.source.as_ref())
                .await
                .map_err(about("input", name))
        });
        let inputs = futures_util::future::try_join_all(Vec::from_iter(takes)).await?;
        Ok(Taken { inputs, _held })
    }

    pub fn outbox(&self, threshold: InferParameter) -> Result<Arc<dyn Outbox>> {
        let threshold = parameter(THRESHOLD, threshold)?.to_unsigned(THRESHOLD)? as usize;
        let owner = Arc::clone(&self.server.references.owner);
        Ok(Arc::new(Outlet { owner, id: self.outlet().0, threshold }))
    }

    /// The parameter that stands for an output, if the output is in our outbox.
    pub fn offer(&self, lease: &Lease) -> Option<(String, InferParameter)> {
        let descriptor = self.server.references.owner.offer(lease, &self.outlet.get()?.1)?;
        Some((REFERENCE.to_owned(), wire_parameter(Parameter::Text(descriptor.to_string()))))
    }

    fn outlet(&self) -> &(u128, String) {
        let address = || {
            std::net::SocketAddr::new(self.peer.local.ip().to_canonical(), self.peer.local.port())
        };
        self.outlet.get_or_init(|| {
            (
                despina_plane::random_id(),
                despina_plane::dialer::join(self.peer.tls_name.as_deref(), address()),
            )
        })
    }
}

fn has_references(message: &ModelInferRequest) -> bool {
    message.inputs.iter().any(|input| input.parameters.contains_key(REFERENCE))
}
