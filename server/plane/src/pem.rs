//! Parses certificates and private keys from PEM, for `rustls`.

use std::sync::Arc;

use despina_tensor::{Error, Result};
use rustls::{
    RootCertStore,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

/// Returns the cryptography that `rustls` is to use.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but aws-lc can need CMake")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Parses a list of certificates, which must hold at least one.
pub fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => Err(Error::invalid("it does not hold certificates in PEM")),
    }
}

/// Returns a DNS name for which a certificate is valid, if it has any. A wildcard is replaced with
/// a label that it matches.
pub fn dns_name(certificate: &CertificateDer<'_>) -> Option<String> {
    let certificate = webpki::EndEntityCert::try_from(certificate).ok()?;
    Some(certificate.valid_dns_names().next()?.replace('*', "any"))
}

/// Parses a private key. The parser's error is dropped, since it could quote the secret text.
pub fn private_key(pem: &[u8]) -> Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(pem)
        .map_err(|_| Error::invalid("it does not hold a private key in PEM, with no passphrase"))
}

/// Returns the certificate authorities in `pem`, or the system's if `pem` is `None`.
pub fn roots(pem: Option<&[u8]>) -> Result<RootCertStore> {
    let authorities = match pem {
        Some(pem) => certificates(pem)?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(authorities);
    if roots.is_empty() {
        return Err(Error::invalid("no certificate was found that can be trusted"));
    }
    Ok(roots)
}
