//! What differs for a cluster that is reached over NATS, which takes only small messages.

use std::{collections::BTreeSet, net::SocketAddr};

use despina_bus::{Bus, Directory, Options};
use tokio::{sync::OnceCell, time::Instant};

use crate::{Error, Exporter, ModelEntry, Request, Result, request::Input};

/// An output of this size goes by reference, and so do inputs beyond this sum.
const MAX_INLINE_BYTES: usize = 256 << 10;

pub(crate) struct Cluster {
    pub directory: Directory,
    /// Whether tensors must not cross the network in the clear.
    pub requires_tls: bool,
    /// A certificate and its key.
    identity: Option<(Vec<u8>, Vec<u8>)>,
    address: Option<SocketAddr>,
    /// From the first large input on.
    exporter: OnceCell<Exporter>,
}

impl Cluster {
    pub fn new(options: Options, address: Option<SocketAddr>, allows_plain: bool) -> Result<Self> {
        let (requires_tls, identity) =
            (options.has_tls() && !allows_plain, options.identity.clone());
        let directory = Directory::new(options).map_err(Error::of)?;
        Ok(Self { directory, requires_tls, identity, address, exporter: OnceCell::new() })
    }

    async fn bind_exporter(&self, bus: &Bus) -> Result<Exporter> {
        let address = match self.address {
            None => bus.local_address().await.map(|ip| (ip, 0).into()),
            given => given,
        };
        let address = address
            .ok_or_else(|| Error::invalid("cannot tell this machine's address; set data_plane"))?;
        match &self.identity {
            _ if !self.requires_tls => Exporter::bind(address).await,
            Some((certificate, key)) => Exporter::bind_with_tls(address, certificate, key).await,
            None => Err(Error::invalid(
                "an input is too large for NATS, and offering it with TLS takes a certificate; set identity, or call allow_plain_peers()",
            )),
        }
    }

    pub async fn models(&self) -> Result<Vec<ModelEntry>> {
        let members = self.directory.members(Instant::now()).await.map_err(Error::of)?;
        let models = BTreeSet::from_iter(members.iter().flat_map(|card| card.models.clone()));
        let entry = |(name, version)| ModelEntry {
            name,
            version: Some(version),
            state: "READY".to_owned(),
            reason: String::new(),
        };
        Ok(models.into_iter().map(entry).collect())
    }

    /// Leaves only small tensors in a request and its responses.
    pub async fn lighten(&self, mut request: Request) -> Result<Request> {
        let bus = self.directory.bus().await.map_err(Error::of)?;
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
            .entry(despina_plane::THRESHOLD.to_owned())
            .or_insert(MAX_INLINE_BYTES.into());
        Ok(request)
    }
}
