//! Offers this process's own tensors to servers by reference.

use std::{fmt, net::SocketAddr, sync::Arc};

use despina_plane::{
    DataPlaneService, OfferAllocator, ReferenceLimits, ReferenceOwner, dialer, pem,
};
use despina_tensor::OutputAllocator;
use tokio::task::JoinSet;
use tonic::transport::{Identity, Server, ServerTlsConfig, server::TcpIncoming};

use crate::{Error, ErrorKind, Reference, Result, Tensor, reference::OwnerHandle};

/// Offers this process's tensors by reference, so that they need not fit into a gRPC message.
///
/// A server on this machine maps an offered tensor's memory, and any other server fetches it from
/// the exporter's address. The server must have been started with `--allow-reference-from`. By
/// default an exporter holds at most 4 GiB, and each offer lasts a minute. Keep the exporter until
/// the server has answered.
///
/// A server on this machine keeps the memory mapped, and so could read later tensors that reuse it.
/// Use a separate exporter for each server that should not see another's inputs.
///
/// ```no_run
/// # use despina_client::{Client, Exporter, Request, Tensor};
/// # async fn example(client: Client, video: Tensor) -> despina_client::Result<()> {
/// let exporter = Exporter::bind(([127, 0, 0, 1], 0).into()).await?;
/// let request = Request::new("caption").input_reference("VIDEO", exporter.offer(&video)?);
/// let response = client.infer(request).await?;
/// # Ok(())
/// # }
/// ```
pub struct Exporter {
    allocator: OfferAllocator,
    /// The address that goes into each descriptor, as `[TLS-NAME@]HOST:PORT`.
    address: String,
    /// The task of the gRPC server, which is aborted when the exporter is dropped.
    _server: JoinSet<()>,
}

impl Exporter {
    /// Starts an exporter that listens on `address` for servers that cannot map its memory.
    ///
    /// Servers must be able to reach this process at that address, so `0.0.0.0` is refused. Port 0
    /// picks a free port. Tensors are fetched unencrypted; see [`Self::bind_with_tls`].
    pub async fn bind(address: SocketAddr) -> Result<Self> {
        Self::with_budget(address, ReferenceLimits::DEFAULT.bytes).await
    }

    /// Starts an exporter as [`Self::bind`] does, but one that holds at most `byte_size` bytes.
    /// When it is full, a new offer ends the oldest ones.
    pub async fn with_budget(address: SocketAddr, byte_size: usize) -> Result<Self> {
        Self::start(address, byte_size, None)
    }

    /// Starts an exporter as [`Self::bind`] does, but with TLS. The certificate and its private key
    /// are in PEM.
    ///
    /// A server verifies the certificate against its `--tls-peer-ca`, for the certificate's first
    /// DNS name or, if it has none, for the IP address.
    pub async fn bind_with_tls(
        address: SocketAddr,
        certificate: impl AsRef<[u8]>,
        key: impl AsRef<[u8]>,
    ) -> Result<Self> {
        let chain = pem::certificates(certificate.as_ref()).map_err(Error::from_internal)?;
        let name = pem::dns_name(&chain[0]).unwrap_or_else(|| address.ip().to_string());
        let tls = ServerTlsConfig::new().identity(Identity::from_pem(certificate, key));
        Self::start(address, ReferenceLimits::DEFAULT.bytes, Some((name, tls)))
    }

    /// `tls` holds the name for servers to verify, and the TLS settings.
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
        let mut builder = Server::builder();
        if let Some(tls) = tls {
            builder = builder.tls_config(tls).map_err(|error| {
                let message = "the certificate or key is not valid";
                Error::with_root_cause(ErrorKind::Invalid, message, Some(&error))
            })?;
        }
        let owner =
            ReferenceOwner::start(ReferenceLimits { bytes: byte_size, ..ReferenceLimits::DEFAULT });
        let service = DataPlaneService::server(Arc::clone(&owner));
        let mut server = JoinSet::new();
        server.spawn(async move { _ = builder.serve_with_incoming(service, incoming).await });
        Ok(Self {
            allocator: OfferAllocator { owner, id: despina_plane::random_id(), threshold: 0 },
            address,
            _server: server,
        })
    }

    /// Copies a tensor into memory that can be shared, and returns a reference for
    /// [`Request::input_reference`](crate::Request::input_reference). The copy of a tensor on a GPU
    /// stays on that GPU.
    ///
    /// # Errors
    /// Fails if the tensor is empty, or if the exporter's budget has no room for it.
    pub fn offer(&self, tensor: &Tensor) -> Result<Reference> {
        let buffer = tensor.0.buffer();
        let owner = &self.allocator.owner;
        let lease =
            self.allocator.allocate(buffer.len(), buffer.device()).map_err(Error::from_internal)?;
        let lease = lease.ok_or_else(|| {
            Error::invalid("an empty tensor cannot go by reference; send it as it is")
        })?;
        lease.write(buffer).map_err(Error::from_internal)?;
        Ok(Reference {
            data_type: tensor.data_type(),
            shape: tensor.shape().to_vec(),
            descriptor: owner.offer(&lease, &self.address).expect("its own outlet allocated it"),
            owner: Some(OwnerHandle::Local(Arc::clone(owner))),
        })
    }
}

impl fmt::Debug for Exporter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Exporter({})", self.address)
    }
}
