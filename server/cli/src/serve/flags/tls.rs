//! The flags for TLS, on the server's ports and on its calls to other servers.

use std::path::PathBuf;

use clap::{ArgAction::Set, Args, builder::BoolishValueParser as Boolish};
use despina_base::text_file;
use despina_net::{Alpn, ServerTls, TlsFiles};
use despina_plane::{Credentials, Dialer, pem};
use despina_tensor::{Error, Result};

#[derive(Args)]
#[command(next_help_heading = "TLS")]
pub struct TlsFlags {
    /// The certificate and its chain, in PEM, for every port; it is read again when it changes
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,

    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,

    /// Admit only clients with a certificate from these authorities
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_client_ca: Option<PathBuf>,

    /// The authorities of cluster members and of references' owners [default: --tls-client-ca, or the system's]
    #[arg(long, value_name = "FILE")]
    tls_peer_ca: Option<PathBuf>,

    /// With --tls-cert, still call members and references' owners that have no TLS, in the clear
    #[arg(long, value_name = "BOOL", action = Set, value_parser = Boolish::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true")]
    tls_allow_plain_peers: bool,

    /// Triton's TLS, for the gRPC port alone
    #[arg(long, value_name = "BOOL", default_value = "false", action = Set, value_parser = Boolish::new())]
    grpc_use_ssl: bool,
    /// The same, and clients need a certificate from --grpc-root-cert
    #[arg(long, value_name = "BOOL", default_value = "false", action = Set, value_parser = Boolish::new())]
    grpc_use_ssl_mutual: bool,
    #[arg(long, value_name = "FILE")]
    grpc_server_cert: Option<PathBuf>,
    #[arg(long, value_name = "FILE")]
    grpc_server_key: Option<PathBuf>,
    #[arg(long, value_name = "FILE")]
    grpc_root_cert: Option<PathBuf>,
}

impl TlsFlags {
    /// Returns the TLS of the HTTP port or of the metrics port, if they have any.
    pub fn for_http(&self) -> Result<Option<ServerTls>> {
        self.files().map(|files| ServerTls::new(files, Alpn::Http1)).transpose()
    }

    pub fn for_data_plane(&self) -> Result<Option<ServerTls>> {
        self.files().map(|files| ServerTls::new(files, Alpn::Http2)).transpose()
    }

    /// Returns the TLS of the gRPC port, for which Triton's flags override `--tls-cert`.
    pub fn for_grpc(&self) -> Result<Option<ServerTls>> {
        let files = self.triton_grpc_files()?.or_else(|| self.files());
        files.map(|files| ServerTls::new(files, Alpn::Http2)).transpose()
    }

    /// Returns the dialer with which the server calls cluster members and the owners of references.
    pub fn dialer(&self) -> Result<Dialer> {
        let files = self.files();
        let authorities = self.tls_peer_ca.clone().or(self.tls_client_ca.clone());
        // The dialer reads its files only when it calls, so a bad one is looked for now.
        if let Some(file) = &authorities {
            pem::roots(Some(&text_file::read(file)?))
                .map_err(|error| error.context(file.display()))?;
        }
        let dialer = Dialer::new(move || {
            let content = files.as_ref().map(TlsFiles::read).transpose()?;
            Ok(Credentials {
                authorities: authorities.as_deref().map(text_file::read).transpose()?,
                identity: content.map(|content| (content.certificate, content.key)),
            })
        });
        if self.tls_cert.is_some() && !self.tls_allow_plain_peers {
            return Ok(dialer.requiring_tls("give it --tls-cert, or pass --tls-allow-plain-peers"));
        }
        Ok(dialer)
    }

    fn files(&self) -> Option<TlsFiles> {
        Some(TlsFiles {
            certificate: self.tls_cert.clone()?,
            key: self.tls_key.clone()?,
            client_authorities: self.tls_client_ca.clone(),
        })
    }

    /// Returns the files that Triton's flags name, or `None` if those flags do not turn TLS on.
    fn triton_grpc_files(&self) -> Result<Option<TlsFiles>> {
        if !self.grpc_use_ssl && !self.grpc_use_ssl_mutual {
            let files = [&self.grpc_server_cert, &self.grpc_server_key, &self.grpc_root_cert];
            if files.iter().any(|file| file.is_some()) {
                tracing::warn!(
                    "--grpc-server-cert, --grpc-server-key and --grpc-root-cert have no effect without --grpc-use-ssl=true"
                );
            }
            return Ok(None);
        }
        let missing =
            || Error::invalid("--grpc-use-ssl needs --grpc-server-cert and --grpc-server-key");
        let certificate = self.grpc_server_cert.clone().ok_or_else(missing)?;
        let key = self.grpc_server_key.clone().ok_or_else(missing)?;
        let client_authorities = if self.grpc_use_ssl_mutual {
            let missing = || Error::invalid("--grpc-use-ssl-mutual needs --grpc-root-cert");
            Some(self.grpc_root_cert.clone().ok_or_else(missing)?)
        } else {
            self.tls_client_ca.clone()
        };
        Ok(Some(TlsFiles { certificate, key, client_authorities }))
    }
}
