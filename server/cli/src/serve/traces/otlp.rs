//! The exporter that sends spans to a collector, and its TLS.

use std::{path::Path, thread, time::Duration};

use despina_core::config::read_text;
use despina_plane::pem;
use despina_tensor::{Error, Result};
use opentelemetry_otlp::{
    OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, Protocol, SpanExporter, WithExportConfig, WithHttpConfig,
    WithTonicConfig,
};
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

use super::variable;

/// The variable for traces, or else the one for every signal.
pub fn setting(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

/// `url` comes from a flag, and overrides the variables.
pub fn exporter(url: Option<&str>) -> Result<SpanExporter> {
    // Triton's may lack its scheme.
    let url =
        url.map(|url| if url.contains("://") { url.to_owned() } else { format!("http://{url}") });
    match setting("PROTOCOL").as_deref() {
        None | Some("http/protobuf") => over_http(url, Protocol::HttpBinary),
        Some("http/json") => over_http(url, Protocol::HttpJson),
        Some("grpc") => over_grpc(url),
        Some(other) => Err(Error::invalid(format!(
            "OTEL_EXPORTER_OTLP_PROTOCOL must be grpc, http/protobuf or http/json, not '{other}'"
        ))),
    }
}

fn over_grpc(url: Option<String>) -> Result<SpanExporter> {
    let mut builder = SpanExporter::builder().with_tonic();
    // An endpoint with no scheme has TLS unless the variable INSECURE says otherwise.
    let has_tls =
        url.clone().or_else(|| setting("ENDPOINT")).is_some_and(|endpoint| {
            match endpoint.split_once("://") {
                Some((scheme, _)) => scheme.eq_ignore_ascii_case("https"),
                None => {
                    !setting("INSECURE").is_some_and(|value| value.eq_ignore_ascii_case("true"))
                }
            }
        });
    if has_tls {
        // The exporter's own default trusts no certificate at all.
        let Credentials { authorities, identity } = Credentials::read()?;
        let mut tls = match authorities {
            Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let Some((certificate, key)) = identity {
            tls = tls.identity(Identity::from_pem(certificate, key));
        }
        builder = builder.with_tls_config(tls);
    }
    if let Some(url) = url {
        builder = builder.with_endpoint(url);
    }
    builder.build().map_err(invalid)
}

fn over_http(url: Option<String>, protocol: Protocol) -> Result<SpanExporter> {
    let endpoint = url.clone().or_else(|| setting("ENDPOINT")).unwrap_or_default();
    let Credentials { authorities, identity } = Credentials::read()?;
    let timeout = setting("TIMEOUT").and_then(|millis| millis.parse().ok());
    let mut client = reqwest::blocking::Client::builder()
        .timeout(timeout.map_or(OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, Duration::from_millis));
    if let Some(pem) = authorities {
        client =
            client.tls_certs_only(reqwest::Certificate::from_pem_bundle(&pem).map_err(invalid)?);
    } else if !endpoint.to_ascii_lowercase().starts_with("https://") {
        // A plain endpoint must work in an image that has no certificates.
        client = client.tls_certs_only([]);
    }
    if let Some((certificate, key)) = identity {
        let both = [certificate, key].join(&b'\n');
        client = client.identity(reqwest::Identity::from_pem(&both).map_err(invalid)?);
    }
    // A blocking client may not be built on one of tokio's threads.
    let client = thread::spawn(|| client.build()).join().expect("building a client does not panic");
    let mut builder = SpanExporter::builder()
        .with_http()
        .with_protocol(protocol)
        .with_http_client(client.map_err(invalid)?);
    if let Some(url) = url {
        builder = builder.with_endpoint(match url.trim_end_matches('/') {
            bare if bare.matches('/').count() == 2 => format!("{bare}/v1/traces"),
            _ => url,
        });
    }
    builder.build().map_err(invalid)
}

/// The files that OpenTelemetry's variables name, in PEM. The exporter reads none of them itself.
struct Credentials {
    /// Trusted in place of the system's certificates.
    authorities: Option<Vec<u8>>,
    /// Our certificate and its key.
    identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl Credentials {
    fn read() -> Result<Self> {
        let file = |name: &str, check: fn(&[u8]) -> Result<()>| {
            let Some(path) = setting(name) else { return Ok(None) };
            let content = read_text(Path::new(&path)).and_then(|pem| check(&pem).map(|()| pem));
            content
                .map(Some)
                .map_err(|error| error.context(format_args!("OTEL_EXPORTER_OTLP_{name}")))
        };
        let certificates = |pem: &[u8]| pem::certificates(pem).map(drop);
        let certificate = file("CLIENT_CERTIFICATE", certificates)?;
        let key = file("CLIENT_KEY", |pem| pem::private_key(pem).map(drop))?;
        if certificate.is_some() != key.is_some() {
            return Err(Error::invalid(
                "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY go together",
            ));
        }
        Ok(Self { authorities: file("CERTIFICATE", certificates)?, identity: certificate.zip(key) })
    }
}

fn invalid(error: impl std::error::Error) -> Error {
    let causes = std::iter::successors(error.source(), |cause| cause.source());
    Error::invalid(causes.fold(error.to_string(), |text, cause| format!("{text}: {cause}")))
}
