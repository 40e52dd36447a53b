//! The flags with which the client commands trust a server, and prove themselves to it.

use std::{path::PathBuf, sync::Arc};

use clap::Args;
use despina_base::text_file;
use despina_plane::{Credentials, pem};
use despina_tensor::{Error, Result};
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};

#[derive(Args)]
pub struct CertificateFlags {
    /// Certificates to trust, in PEM [default: the system's]
    #[arg(long, value_name = "FILE")]
    ca_certificate: Option<PathBuf>,

    /// A certificate to show to the server, in PEM
    #[arg(long, value_name = "FILE", requires = "private_key")]
    certificate: Option<PathBuf>,

    /// Its key, in PEM
    #[arg(long, value_name = "FILE", requires = "certificate")]
    private_key: Option<PathBuf>,
}

impl CertificateFlags {
    /// Reads the files that the flags name.
    pub fn read(&self) -> Result<Credentials> {
        let read = |file: &Option<PathBuf>| file.as_deref().map(text_file::read).transpose();
        let identity = read(&self.certificate)?.zip(read(&self.private_key)?);
        Ok(Credentials { authorities: read(&self.ca_certificate)?, identity })
    }

    /// Returns the same certificates as a configuration for the HTTP client.
    pub fn for_http(&self) -> Result<TlsConfig> {
        let Credentials { authorities, identity } = self.read()?;
        let roots = match authorities {
            Some(text) => RootCerts::Specific(Arc::new(certificates(&text, "--ca-certificate")?)),
            None => RootCerts::PlatformVerifier,
        };
        let identity = identity.map(|(chain, key)| client_identity(&chain, &key)).transpose()?;
        let builder = TlsConfig::builder().root_certs(roots).client_cert(identity);
        Ok(builder.unversioned_rustls_crypto_provider(pem::provider()).build())
    }
}

fn client_identity(chain: &[u8], key: &[u8]) -> Result<ClientCert> {
    let key = PrivateKey::from_pem(key)
        .map_err(|_| Error::invalid("--private-key does not hold a key in PEM"))?;
    Ok(ClientCert::new_with_certs(&certificates(chain, "--certificate")?, key))
}

/// Parses the certificates in a PEM file. An error names `flag`.
fn certificates(text: &[u8], flag: &str) -> Result<Vec<Certificate<'static>>> {
    let parsed = pem::certificates(text).map_err(|error| error.context(flag))?;
    Ok(parsed.iter().map(|der| Certificate::from_der(der).to_owned()).collect())
}
