use std::{fmt, net::SocketAddr, sync::Arc};

use despina_plane::{Limits, Outlet, Owner, Service, dialer, pem};
use despina_tensor::Outbox;
use tokio::task::JoinSet;
use tonic::transport::{Identity, Server, ServerTlsConfig, server::TcpIncoming};

use crate::{Error, ErrorKind, Reference, Result, Tensor, reference::Holder};

/// Offers this process's tensors by reference, to a server that was started with
/// `--allow-reference-from`. It holds at most 4 GiB, and each tensor for a minute.
///
/// A server on this host keeps the memory mapped for later tensors, and so could read those. Use
/// one exporter for each server that should not see another's.
pub struct Exporter {
    outlet: Outlet,
    address: String,
    _server: JoinSet<()>,
}

impl Exporter {
    /// Listens for servers that cannot map its memory. The address must be one at which they can
    /// reach this process, and a port of 0 picks a free one. They read in the clear, unlike from
    /// [`Self::bind_with_tls`].
    pub async fn bind(address: SocketAddr) -> Result<Self> {
        Self::with_budget(address, Limits::DEFAULT.bytes).await
    }

    /// As [`Self::bind`], with another limit on the bytes on offer.
    pub async fn with_budget(address: SocketAddr, byte_size: usize) -> Result<Self> {
        Self::start(address, byte_size, None)
    }

    /// As [`Self::bind`], with TLS. The certificate and its key are in PEM. A server verifies the
    /// certificate's first DNS name, or else the address, against its `--tls-peer-ca`.
    pub async fn bind_with_tls(
        address: SocketAddr,
        certificate: impl AsRef<[u8]>,
        key: impl AsRef<[u8]>,
    ) -> Result<Self> {
        let chain = pem::certificates(certificate.as_ref()).map_err(Error::of)?;
        let name = pem::dns_name(&chain[0]).unwrap_or_else(|| address.ip().to_string());
        let tls = ServerTlsConfig::new().identity(Identity::from_pem(certificate, key));
        Self::start(address, Limits::DEFAULT.bytes, Some((name, tls)))
    }

    fn start(
        address: SocketAddr,
        byte_size: usize,
        tls: Option<(String, ServerTlsConfig)>,
    ) -> Result<Self> {
        if address.ip().is_unspecified() {
            return Err(Error::invalid(format!(
                "a server cannot reach {address}; give one of this machine's own addresses"
            )));
        }
        let failed = |error| {
            Error::new(ErrorKind::Unavailable, format!("cannot listen on {address}: {error}"))
        };
        let incoming = TcpIncoming::bind(address).map_err(failed)?.with_nodelay(Some(true));
        let (name, tls) = tls.unzip();
        let address = dialer::join(name.as_deref(), incoming.local_addr().map_err(failed)?);
        let builder = tls.into_iter().try_fold(Server::builder(), Server::tls_config);
        let builder = builder.map_err(|error| {
            Error::caused(ErrorKind::Invalid, "the certificate or key is not valid", Some(&error))
        })?;
        let (owner, mut server) =
            (Owner::start(Limits { bytes: byte_size, ..Limits::DEFAULT }), JoinSet::new());
        let service = Service::server(Arc::clone(&owner));
        server.spawn(async move { _ = builder.serve_with_incoming(service, incoming).await });
        Ok(Self {
            outlet: Outlet { owner, id: despina_plane::random_id(), threshold: 0 },
            address,
            _server: server,
        })
    }

    /// Copies a tensor that is not empty into memory that can be shared, on its own GPU if it has one.
    pub fn offer(&self, tensor: &Tensor) -> Result<Reference> {
        let (buffer, owner) = (tensor.0.buffer(), &self.outlet.owner);
        let lease = self.outlet.allocate(buffer.len(), buffer.device()).map_err(Error::of)?;
        let lease = lease.ok_or_else(|| {
            Error::invalid("an empty tensor cannot go by reference; send it as it is")
        })?;
        lease.write(buffer).map_err(Error::of)?;
        Ok(Reference {
            data_type: tensor.data_type(),
            shape: tensor.shape().to_vec(),
            descriptor: owner.offer(&lease, &self.address).expect("its own outlet allocated it"),
            owner: Some(Holder::Local(Arc::clone(owner))),
        })
    }
}

impl fmt::Debug for Exporter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Exporter({})", self.address)
    }
}
