//! What the calls of one gRPC connection share: the server, the limits on messages, and the address
//! at which their outputs are offered by reference.

use std::{
    net::SocketAddr,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;
use despina_core::Parameter;
use despina_plane::{OfferAllocator, REFERENCE_PARAMETER, REFERENCE_THRESHOLD_PARAMETER};
use despina_proto::InferParameter;
use despina_tensor::{Lease, OutputAllocator, Result};
use despina_web::{Peer, RequestBody, coding::Coding};
use http::HeaderMap;
use tonic::Status;

use super::{
    inbound::{self, MessageReader},
    outbound, wire_parameter,
};
use crate::{ReferenceSource, Server};

/// One gRPC connection, as its calls see it.
pub struct GrpcConnection {
    pub server: Arc<Server>,
    pub peer: Arc<Peer>,
    /// This is set when the first request asks for its outputs by reference.
    pub offer_origin: OnceLock<OfferOrigin>,
    /// A host from which this connection alone may name references.
    pub source: Option<ReferenceSource>,
    pub max_message_bytes: usize,
    pub compresses_responses: bool,
}

/// Identifies the tensors that one connection's responses offer by reference.
pub struct OfferOrigin {
    pub id: u128,
    /// The address from which the tensors can be fetched. It is the one that the client reached.
    pub address: String,
}

impl GrpcConnection {
    /// Returns a reader of a call's messages. `first` is what has been read from its body already.
    pub fn inbound<B: RequestBody>(
        &self,
        headers: &HeaderMap,
        body: B,
        first: Bytes,
    ) -> Result<MessageReader<B>, Status> {
        let offload = Arc::clone(&self.server.offload);
        let coding = inbound::coding(headers)?;
        Ok(MessageReader::new(body, first, coding, self.max_message_bytes, offload))
    }

    /// Returns the compression for a call's responses, if the server and the client both want any.
    pub fn response_coding(&self, headers: &HeaderMap) -> Option<Coding> {
        if self.compresses_responses { outbound::accepted_coding(headers) } else { None }
    }

    /// Returns the allocator for a request's outputs by reference. `threshold` is the request's
    /// parameter that says from which size on an output goes there.
    pub fn output_allocator(&self, threshold: InferParameter) -> Result<Arc<dyn OutputAllocator>> {
        let threshold = wire_parameter::decode(REFERENCE_THRESHOLD_PARAMETER, threshold)?
            .to_unsigned(REFERENCE_THRESHOLD_PARAMETER)? as usize;
        let owner = Arc::clone(&self.server.references.owner);
        Ok(Arc::new(OfferAllocator { owner, id: self.offer_origin().id, threshold }))
    }

    /// Offers an output by reference, and returns the parameter that stands for it. Returns `None`
    /// if the output is in other shared memory, such as a client's region.
    pub fn offer(&self, lease: &Lease) -> Option<(String, InferParameter)> {
        let descriptor =
            self.server.references.owner.offer(lease, &self.offer_origin.get()?.address)?;
        Some((
            REFERENCE_PARAMETER.to_owned(),
            wire_parameter::encode(Parameter::Text(descriptor.to_string())),
        ))
    }

    fn offer_origin(&self) -> &OfferOrigin {
        self.offer_origin.get_or_init(|| {
            let local =
                SocketAddr::new(self.peer.local.ip().to_canonical(), self.peer.local.port());
            OfferOrigin {
                id: despina_plane::random_id(),
                address: despina_plane::dialer::join(self.peer.tls_name.as_deref(), local),
            }
        })
    }
}
