//! What differs for a cluster that is reached over NATS, which takes only small messages.

use std::{collections::BTreeSet, net::SocketAddr};

use despina_bus::Directory;
use tokio::{sync::OnceCell, time::Instant};

use crate::{Error, Exporter, ModelEntry, Request, Result, request::Input};

/// An output of this size goes by reference, and so do inputs beyond this sum.
const MAX_INLINE_BYTES: usize = 256 << 10;

pub(crate) struct Cluster {
    pub directory: Directory,
    address: Option<SocketAddr>,
    /// From the first large input on.
    exporter: OnceCell<Exporter>,
}

impl Cluster {
    pub fn new(directory: Directory, address: Option<SocketAddr>) -> Self {
        Self { directory, address, exporter: OnceCell::new() }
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
                    let bind = async || {
                        let outward = async || Some((bus.local_address().await?, 0).into());
                        let address =
                            if self.address.is_some() { self.address } else { outward().await };
                        let unknown =
                            || Error::invalid("cannot tell this machine's address; set data_plane");
                        Exporter::bind(address.ok_or_else(unknown)?).await
                    };
                    *input =
                        Input::Reference(self.exporter.get_or_try_init(bind).await?.offer(tensor)?);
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
