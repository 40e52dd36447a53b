//! Triton's forms of a repository's URL, with credentials from the environment.

use std::{env, sync::Arc, time::Duration};

use despina_tensor::{Error, Result};
use object_store::{
    ClientConfigKey, ObjectStore, RetryConfig,
    aws::{AmazonS3Builder, AmazonS3ConfigKey},
    azure::{AzureConfigKey, MicrosoftAzureBuilder},
    gcp::{GoogleCloudStorageBuilder, GoogleConfigKey},
    path::Path,
};

const FORMS: &str =
    "s3://[[https://]HOST:PORT/]BUCKET/PATH, gs://BUCKET/PATH or as://ACCOUNT/CONTAINER/PATH";
/// The limit is on silence, since a large model takes as long as it takes. Each comes with the end of
/// the name of the variable that overrides it.
const TIME_LIMITS: [(ClientConfigKey, &str, &str); 2] = [
    (ClientConfigKey::Timeout, "TIMEOUT", "24h"),
    (ClientConfigKey::ReadTimeout, "READ_TIMEOUT", "30s"),
];

pub struct Address {
    pub objects: Arc<dyn ObjectStore>,
    pub prefix: Path,
    /// Triton's name for where its copies go.
    pub scratch_variable: &'static str,
}

pub fn is_url(repository: &str) -> bool {
    repository.contains("://")
}

impl Address {
    pub fn parse(url: &str) -> Result<Self> {
        if url.contains(['@', '?']) {
            return Err(Error::invalid(
                "a repository's URL may not hold credentials; put them in the environment",
            ));
        }
        if env::var_os("TRITON_CLOUD_CREDENTIAL_PATH").is_some() {
            tracing::warn!(
                "TRITON_CLOUD_CREDENTIAL_PATH is not supported, and has no effect; use the store's own variables"
            );
        }
        let malformed = || Error::invalid(format!("{url} is not a folder, nor {FORMS}"));
        let (scheme, rest) = url.split_once("://").ok_or_else(malformed)?;
        let (endpoint, rest) = if scheme == "s3" { endpoint(rest) } else { (None, rest) };
        let (bucket, path) = first_part(rest).ok_or_else(malformed)?;
        let (objects, path, scratch_variable) = match scheme {
            "s3" => (amazon(endpoint, bucket), path, "TRITON_AWS_MOUNT_DIRECTORY"),
            "gs" => (google(bucket), path, "TRITON_GCS_MOUNT_DIRECTORY"),
            "as" => {
                let (container, path) = first_part(path).ok_or_else(malformed)?;
                (azure(bucket, container), path, "TRITON_AZURE_MOUNT_DIRECTORY")
            }
            _ => return Err(malformed()),
        };
        let objects = objects.map_err(|error| Error::invalid(format!("{url}: {error}")))?;
        Ok(Self { objects, prefix: Path::parse(path).map_err(|_| malformed())?, scratch_variable })
    }
}

fn first_part(path: &str) -> Option<(&str, &str)> {
    Some(path.split_once('/').unwrap_or((path, ""))).filter(|it| !it.0.is_empty())
}

/// As in Triton, a host with a port and no scheme takes plain HTTP.
fn endpoint(rest: &str) -> (Option<String>, &str) {
    let (scheme, place) = rest.split_once("://").map_or((None, rest), |it| (Some(it.0), it.1));
    match first_part(place).filter(|(host, _)| scheme.is_some() || host.contains(':')) {
        Some((host, rest)) => (Some(format!("{}://{host}", scheme.unwrap_or("http"))), rest),
        None => (None, rest),
    }
}

/// `prefix` is how the names of the store's variables begin.
fn time_limits(prefix: &str) -> [(ClientConfigKey, String); 2] {
    TIME_LIMITS.map(|(key, name, default)| {
        (key, env::var(format!("{prefix}_{name}")).unwrap_or_else(|_| default.to_owned()))
    })
}

/// Only the number of tries is limited. `retry_timeout` counts from a request's start, so it would
/// leave a long download with none.
fn retries() -> RetryConfig {
    RetryConfig { max_retries: 4, retry_timeout: Duration::MAX, ..Default::default() }
}

type Opened = object_store::Result<Arc<dyn ObjectStore>>;

fn amazon(endpoint: Option<String>, bucket: &str) -> Opened {
    let mut builder = AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retries());
    for (key, value) in time_limits("AWS") {
        builder = builder.with_config(AmazonS3ConfigKey::Client(key), value);
    }
    if let Some(endpoint) = endpoint {
        builder = builder.with_config(AmazonS3ConfigKey::S3Endpoint, endpoint);
    }
    // Only an endpoint that the user has written with http:// is plain.
    Ok(Arc::new(builder.with_allow_http(true).build()?))
}

fn google(bucket: &str) -> Opened {
    let mut builder = GoogleCloudStorageBuilder::from_env().with_bucket_name(bucket);
    let allow_http = (ClientConfigKey::AllowHttp, "true".to_owned());
    for (key, value) in time_limits("GOOGLE").into_iter().chain([allow_http]) {
        builder = builder.with_config(GoogleConfigKey::Client(key), value);
    }
    Ok(Arc::new(builder.with_retry(retries()).build()?))
}

fn azure(account: &str, container: &str) -> Opened {
    let account = account.trim_end_matches(".blob.core.windows.net");
    let mut builder = MicrosoftAzureBuilder::from_env().with_account(account).with_allow_http(true);
    for (key, value) in time_limits("AZURE") {
        builder = builder.with_config(AzureConfigKey::Client(key), value);
    }
    // Triton's name for it.
    if let Ok(key) = env::var("AZURE_STORAGE_KEY") {
        builder = builder.with_access_key(key);
    }
    Ok(Arc::new(builder.with_container_name(container).with_retry(retries()).build()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_s3_url_may_begin_with_its_server() {
        for (rest, server, left) in [
            ("bucket/a:b", None, "bucket/a:b"),
            ("host:9000/bucket/a", Some("http://host:9000"), "bucket/a"),
            ("https://host/bucket", Some("https://host"), "bucket"),
        ] {
            assert_eq!(endpoint(rest), (server.map(str::to_owned), left));
        }
    }
}
