//! Certificates and keys, from PEM.

use std::sync::Arc;

use despina_tensor::{Error, Result};
use rustls::{
    RootCertStore,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but aws-lc can need CMake")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// At least one.
pub fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
    all.ok()
        .filter(|all| !all.is_empty())
        .ok_or_else(|| Error::invalid("it does not hold certificates in PEM"))
}

/// A name for which a certificate is valid, if it has any.
pub fn dns_name(certificate: &CertificateDer<'_>) -> Option<String> {
    let certificate = webpki::EndEntityCert::try_from(certificate).ok()?;
    Some(certificate.valid_dns_names().next()?.replace('*', "any"))
}

/// An error never repeats the text.
pub fn private_key(pem: &[u8]) -> Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(pem)
        .map_err(|_| Error::invalid("it does not hold a private key in PEM, with no passphrase"))
}

/// Without any, the system's.
pub fn roots(pem: Option<&[u8]>) -> Result<RootCertStore> {
    let system = || Ok(rustls_native_certs::load_native_certs().certs);
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(pem.map_or_else(system, certificates)?);
    match roots.is_empty() {
        true => Err(Error::invalid("no certificate was found that can be trusted")),
        false => Ok(roots),
    }
}
