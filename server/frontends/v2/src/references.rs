//! Tensors by reference: those that the server offers, and the hosts whose offers it may take.
//!
//! A request or a response can carry a tensor's descriptor in place of its bytes. The receiver then
//! takes the tensor from its owner, through the data plane.

use std::{net::IpAddr, str::FromStr, sync::Arc};

use despina_plane::{
    DataPlaneService, Descriptor, Dialer, Receiver, ReferenceLimits, ReferenceOwner,
};
use despina_tensor::{Buffer, Error, Result};
use http::HeaderMap;
use ipnet::IpNet;

/// The server's two ends of the data plane.
pub struct References {
    /// Holds the tensors that this server offers.
    pub(crate) owner: Arc<ReferenceOwner>,
    /// Takes the tensors that others offer.
    receiver: Arc<Receiver>,
    /// The hosts that `--allow-reference-from` lists.
    sources: Vec<ReferenceSource>,
}

/// A place from which references may be taken, written as `HOST`, `HOST:PORT` or `ADDRESS/BITS`. A
/// host's name matches only itself, and is not looked up.
#[derive(Clone, Debug)]
pub enum ReferenceSource {
    Host(String, Option<u16>),
    Network(IpNet),
}

impl References {
    /// Starts both ends. This must be called in a tokio runtime, which they go on using.
    pub fn start(limits: ReferenceLimits, sources: Vec<ReferenceSource>, dialer: Dialer) -> Self {
        Self {
            owner: ReferenceOwner::start(limits),
            receiver: Receiver::new(limits.bytes, dialer),
            sources,
        }
    }

    /// Returns the end that offers tensors, and the end that takes them.
    pub fn owner_and_receiver(&self) -> (Arc<ReferenceOwner>, Arc<Receiver>) {
        (Arc::clone(&self.owner), Arc::clone(&self.receiver))
    }

    /// Returns whether the headers of a call to the data plane name a tensor that is on offer. Such
    /// a call needs no API key, since the tensor's id cannot be guessed.
    pub fn is_named_by(&self, headers: &HeaderMap) -> bool {
        DataPlaneService::admits(&self.owner, headers)
    }

    /// Takes the tensor that `descriptor` names, if it is this server's own or comes from an
    /// allowed source. `extra` is a source that this caller alone may name.
    pub(crate) async fn take(
        &self,
        descriptor: &Descriptor,
        extra: Option<&ReferenceSource>,
    ) -> Result<Buffer> {
        let address = &descriptor.address;
        if self.owner.issued(descriptor) {
            return self.owner.take(descriptor).map(Buffer::Shared);
        }
        if !self.sources.iter().chain(extra).any(|source| source.allows(address)) {
            return Err(Error::invalid(format!(
                "the server takes no references from {address}; start it with --allow-reference-from, or send the bytes"
            )));
        }
        let owner = self.receiver.connect(descriptor)?;
        let may_share = true;
        let (buffer, _route) = self.receiver.take(descriptor, &owner, may_share).await?;
        Ok(buffer)
    }
}

impl ReferenceSource {
    /// Returns whether `address`, which must be `HOST:PORT`, belongs to this source.
    fn allows(&self, address: &str) -> bool {
        let Ok(Self::Host(host, port @ Some(_))) = address.parse() else { return false };
        match self {
            Self::Host(ours, our_port) => {
                *ours == host && (our_port.is_none() || *our_port == port)
            }
            Self::Network(network) => host.parse().is_ok_and(|ip: IpAddr| network.contains(&ip)),
        }
    }
}

impl FromStr for ReferenceSource {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // The halves are parsed here, since `IpNet`'s own parser refuses a prefix length that is
        // written as `008` or `+8`.
        let network = || {
            let (address, prefix_bits) = text.split_once('/')?;
            IpNet::new(address.parse().ok()?, prefix_bits.parse().ok()?).ok().map(Self::Network)
        };
        let with_port = || {
            let (host, port) = text.rsplit_once(':')?;
            Some(Self::Host(canonical_host(host)?, Some(port.parse().ok()?)))
        };
        // A bare IPv6 address has colons too, so the text is tried without a port first.
        let without_port = || Some(Self::Host(canonical_host(text)?, None));
        let source = network().or_else(without_port).or_else(with_port);
        source.ok_or("expected HOST, HOST:PORT or ADDRESS/BITS")
    }
}

/// Returns the one spelling of an IP address or of a host's name, or `None` if `host` is neither.
fn canonical_host(host: &str) -> Option<String> {
    if let Ok(ip) = host.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>() {
        return Some(ip.to_canonical().to_string());
    }
    let is_name_byte = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
    let is_name = !host.is_empty() && host.bytes().all(is_name_byte);
    is_name.then(|| host.to_ascii_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_allows_only_its_own_addresses() {
        for (source, address, expected) in [
            ("127.0.0.1", "127.0.0.1:9", true),
            ("127.0.0.1", "127.0.0.10:9", false),
            ("127.0.0.1", "127.0.0.1", false),
            ("127.0.0.1:8", "127.0.0.1:9", false),
            ("::1", "[::1]:9", true),
            ("Worker-1:9", "worker-1:9", true),
            ("worker", "worker.example:9", false),
            ("10.1.0.0/16", "10.1.200.3:9", true),
            ("10.1.0.0/16", "10.2.0.3:9", false),
            ("10.1.0.0/16", "[::ffff:10.1.0.1]:9", true),
            ("10.1.2.3/16", "10.1.200.3:9", true),
            ("fd00::/8", "[fd12::1]:9", true),
            ("0.0.0.0/0", "192.0.2.1:9", true),
            ("10.0.0.0/008", "10.9.9.9:9", true),
            ("0.0.0.0/0", "[::2]:9", false),
            ("0.0.0.0/0", "name:9", false),
        ] {
            assert_eq!(
                source.parse::<ReferenceSource>().unwrap().allows(address),
                expected,
                "{source} {address}"
            );
        }
        assert!(
            ["*", "", "10.0.0.0/33", "010.0.0.0/8", "::/129", "a:b"]
                .iter()
                .all(|source| source.parse::<ReferenceSource>().is_err())
        );
    }
}
