//! The exporter that sends spans to a collector over OTLP, by HTTP or gRPC.

use std::{path::Path, thread, time::Duration};

use despina_base::text_file;
use despina_plane::pem;
use despina_tensor::{Error, Result};
use opentelemetry_otlp::{
    OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, Protocol, SpanExporter, WithExportConfig, WithHttpConfig,
    WithTonicConfig,
};
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

use super::environment::otlp_setting;

/// Makes the exporter that the `OTEL_EXPORTER_OTLP_` variables describe. `url` comes from a flag, and
/// overrides their endpoint.
pub fn exporter(url: Option<&str>) -> Result<SpanExporter> {
    // Triton accepts a URL without a scheme.
    let url =
        url.map(|url| if url.contains("://") { url.to_owned() } else { format!("http://{url}") });
    match otlp_setting("PROTOCOL").as_deref() {
        None | Some("http/protobuf") => http_exporter(url, Protocol::HttpBinary),
        Some("http/json") => http_exporter(url, Protocol::HttpJson),
        Some("grpc") => grpc_exporter(url),
        Some(other) => Err(Error::invalid(format!(
            "OTEL_EXPORTER_OTLP_PROTOCOL must be grpc, http/protobuf or http/json, not '{other}'"
        ))),
    }
}

fn grpc_exporter(url: Option<String>) -> Result<SpanExporter> {
    let mut builder = SpanExporter::builder().with_tonic();
    let endpoint = url.clone().or_else(|| otlp_setting("ENDPOINT"));
    if endpoint.is_some_and(|endpoint| grpc_uses_tls(&endpoint)) {
        // The exporter's own default trusts no certificate at all.
        let CollectorCredentials { authorities, identity } = CollectorCredentials::read()?;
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
    builder.build().map_err(with_causes)
}

/// Returns whether a gRPC endpoint has TLS. An endpoint with no scheme has it, unless the variable
/// `INSECURE` is true.
fn grpc_uses_tls(endpoint: &str) -> bool {
    match endpoint.split_once("://") {
        Some((scheme, _)) => scheme.eq_ignore_ascii_case("https"),
        None => !otlp_setting("INSECURE").is_some_and(|value| value.eq_ignore_ascii_case("true")),
    }
}

fn http_exporter(url: Option<String>, protocol: Protocol) -> Result<SpanExporter> {
    let endpoint = url.clone().or_else(|| otlp_setting("ENDPOINT")).unwrap_or_default();
    let CollectorCredentials { authorities, identity } = CollectorCredentials::read()?;
    let timeout = otlp_setting("TIMEOUT").and_then(|millis| millis.parse().ok());
    let mut client = reqwest::blocking::Client::builder()
        .timeout(timeout.map_or(OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, Duration::from_millis));
    if let Some(pem) = authorities {
        client = client
            .tls_certs_only(reqwest::Certificate::from_pem_bundle(&pem).map_err(with_causes)?);
    } else if !endpoint.to_ascii_lowercase().starts_with("https://") {
        // A plain endpoint must work in an image that has no certificates.
        client = client.tls_certs_only([]);
    }
    if let Some((certificate, key)) = identity {
        let both = [certificate, key].join(&b'\n');
        client = client.identity(reqwest::Identity::from_pem(&both).map_err(with_causes)?);
    }
    // A blocking client may not be built on one of tokio's threads.
    let client = thread::spawn(|| client.build()).join().expect("building a client does not panic");
    let mut builder = SpanExporter::builder()
        .with_http()
        .with_protocol(protocol)
        .with_http_client(client.map_err(with_causes)?);
    if let Some(url) = url {
        let trimmed = url.trim_end_matches('/');
        // A URL with no path has only the two slashes after its scheme.
        let has_path = trimmed.matches('/').count() != 2;
        builder =
            builder.with_endpoint(if has_path { url } else { format!("{trimmed}/v1/traces") });
    }
    builder.build().map_err(with_causes)
}

/// The files that OpenTelemetry's variables name, in PEM. The exporter reads none of them itself.
struct CollectorCredentials {
    /// The certificates to trust in place of the system's.
    authorities: Option<Vec<u8>>,
    /// The certificate that this server shows to the collector, and its key.
    identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl CollectorCredentials {
    fn read() -> Result<Self> {
        let file = |name: &str, check: fn(&[u8]) -> Result<()>| {
            let Some(path) = otlp_setting(name) else { return Ok(None) };
            let content =
                text_file::read(Path::new(&path)).and_then(|pem| check(&pem).map(|()| pem));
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

/// Converts a library's error, with each of its causes after it.
fn with_causes(error: impl std::error::Error) -> Error {
    let causes = std::iter::successors(error.source(), |cause| cause.source());
    Error::invalid(causes.fold(error.to_string(), |text, cause| format!("{text}: {cause}")))
}
