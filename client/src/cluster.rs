//! The client's state for a Despina cluster, which it reaches over NATS.
//!
//! NATS carries only small messages. Large inputs and outputs therefore travel by reference,
//! directly between this process and the member that serves the request.

use std::{collections::BTreeSet, net::SocketAddr};

use despina_bus::{Bus, Directory, NatsOptions};
use tokio::{sync::OnceCell, time::Instant};

use crate::{Error, Exporter, ModelEntry, Request, Result, request::Input};

/// An output of at least this size comes by reference. A request's inputs may take this much in
/// all, and the rest go by reference.
const MAX_INLINE_BYTES: usize = 256 << 10;

/// A cluster's members, and this process's means of offering them large inputs.
pub(crate) struct Cluster {
    pub directory: Directory,
    /// Whether tensors must be encrypted on their way to and from members.
    pub requires_tls: bool,
    /// The client's certificate and its private key, in PEM.
    identity: Option<(Vec<u8>, Vec<u8>)>,
    /// The address for the exporter to listen on, if the user chose one.
    address: Option<SocketAddr>,
    /// The exporter, which starts with the first large input.
    exporter: OnceCell<Exporter>,
}

impl Cluster {
    pub fn new(
        options: NatsOptions,
        address: Option<SocketAddr>,
        allows_plain: bool,
    ) -> Result<Self> {
        let requires_tls = options.has_tls() && !allows_plain;
        let identity = options.identity.clone();
        let directory = Directory::new(options).map_err(Error::from_internal)?;
        Ok(Self { directory, requires_tls, identity, address, exporter: OnceCell::new() })
    }

    async fn bind_exporter(&self, bus: &Bus) -> Result<Exporter> {
        let address = match self.address {
            None => bus.local_address().await.map(|ip| (ip, 0).into()),
            given => given,
        };
        let address = address
            .ok_or_else(|| Error::invalid("cannot tell this machine's address; set data_plane"))?;
        if !self.requires_tls {
            return Exporter::bind(address).await;
        }
        match &self.identity {
            Some((certificate, key)) => Exporter::bind_with_tls(address, certificate, key).await,
            None => Err(Error::invalid(
                "an input is too large for NATS, and offering it with TLS takes a certificate; set identity, or call allow_plain_peers()",
            )),
        }
    }

    /// Lists each version of a model that at least one member serves.
    pub async fn models(&self) -> Result<Vec<ModelEntry>> {
        let members = self.directory.members(Instant::now()).await.map_err(Error::from_internal)?;
        let models: BTreeSet<_> = members.iter().flat_map(|card| card.models.clone()).collect();
        let entry = |(name, version)| ModelEntry {
            name,
            version: Some(version),
            state: "READY".to_owned(),
            reason: String::new(),
        };
        Ok(models.into_iter().map(entry).collect())
    }

    /// Replaces a request's large inputs with references, and asks for large outputs by reference
    /// unless the request has a threshold of its own.
    pub async fn offload_large_inputs(&self, mut request: Request) -> Result<Request> {
        let bus = self.directory.bus().await.map_err(Error::from_internal)?;
        let mut room = MAX_INLINE_BYTES.min(bus.max_payload() / 2);
        for (_, input) in &mut request.inputs {
            let Input::Tensor(tensor) = input else { continue };
            match room.checked_sub(tensor.0.buffer().len()) {
                Some(left) => room = left,
                None => {
                    let exporter = self.exporter.get_or_try_init(|| self.bind_exporter(bus));
                    *input = Input::Reference(exporter.await?.offer(tensor)?);
                }
            }
        }
        request
            .parameters
            .entry(despina_plane::REFERENCE_THRESHOLD_PARAMETER.to_owned())
            .or_insert(MAX_INLINE_BYTES.into());
        Ok(request)
    }
}
