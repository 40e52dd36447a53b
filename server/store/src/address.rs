//! Parses the URL of a model repository in Triton's forms, and opens its object store with
//! credentials from the environment.

use std::{env, sync::Arc, time::Duration};

use despina_tensor::{Error, Result};
use object_store::{
    ClientConfigKey, ObjectStore, RetryConfig,
    aws::{AmazonS3Builder, AmazonS3ConfigKey},
    azure::{AzureConfigKey, MicrosoftAzureBuilder},
    gcp::{GoogleCloudStorageBuilder, GoogleConfigKey},
    path::Path,
};

const URL_FORMS: &str =
    "s3://[[https://]HOST:PORT/]BUCKET/PATH, gs://BUCKET/PATH or as://ACCOUNT/CONTAINER/PATH";
/// The client's timeouts, each with the suffix of the variable that overrides it and its default.
/// The one that matters is on silence, since a large model may take any time to download.
const TIMEOUTS: [(ClientConfigKey, &str, &str); 2] = [
    (ClientConfigKey::Timeout, "TIMEOUT", "24h"),
    (ClientConfigKey::ReadTimeout, "READ_TIMEOUT", "30s"),
];

/// A model repository's place in an object store.
pub struct StoreAddress {
    pub objects: Arc<dyn ObjectStore>,
    /// The key prefix under which each model has a folder.
    pub prefix: Path,
    /// The name of Triton's environment variable for the folder that holds this store's copies.
    pub scratch_variable: &'static str,
}

/// Returns whether a repository is given as a URL rather than as a local folder.
pub fn is_url(repository: &str) -> bool {
    repository.contains("://")
}

impl StoreAddress {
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
        let malformed = || Error::invalid(format!("{url} is not a folder, nor {URL_FORMS}"));
        let (scheme, rest) = url.split_once("://").ok_or_else(malformed)?;
        let (endpoint, rest) = if scheme == "s3" { split_endpoint(rest) } else { (None, rest) };
        let (bucket, path) = split_first_segment(rest).ok_or_else(malformed)?;
        let (objects, path, scratch_variable) = match scheme {
            "s3" => (open_s3(endpoint, bucket), path, "TRITON_AWS_MOUNT_DIRECTORY"),
            "gs" => (open_gcs(bucket), path, "TRITON_GCS_MOUNT_DIRECTORY"),
            "as" => {
                // For Azure the first segment is the account, and the second is the container.
                let (container, path) = split_first_segment(path).ok_or_else(malformed)?;
                (open_azure(bucket, container), path, "TRITON_AZURE_MOUNT_DIRECTORY")
            }
            _ => return Err(malformed()),
        };
        let objects = objects.map_err(|error| Error::invalid(format!("{url}: {error}")))?;
        Ok(Self { objects, prefix: Path::parse(path).map_err(|_| malformed())?, scratch_variable })
    }
}

/// Splits a path at its first slash. Returns `None` if the first segment is empty.
fn split_first_segment(path: &str) -> Option<(&str, &str)> {
    let (first, rest) = path.split_once('/').unwrap_or((path, ""));
    (!first.is_empty()).then_some((first, rest))
}

/// Splits what follows `s3://` into the server's URL, if it names one, and `BUCKET/PATH`. As in
/// Triton, a host with a port and no scheme uses plain HTTP.
fn split_endpoint(rest: &str) -> (Option<String>, &str) {
    let (scheme, after_scheme) = match rest.split_once("://") {
        Some((scheme, after_scheme)) => (Some(scheme), after_scheme),
        None => (None, rest),
    };
    match split_first_segment(after_scheme)
        .filter(|(host, _)| scheme.is_some() || host.contains(':'))
    {
        Some((host, rest)) => (Some(format!("{}://{host}", scheme.unwrap_or("http"))), rest),
        None => (None, rest),
    }
}

/// Returns the timeouts for a store whose environment variables begin with `prefix`.
fn timeouts(prefix: &str) -> [(ClientConfigKey, String); 2] {
    TIMEOUTS.map(|(key, name, default)| {
        (key, env::var(format!("{prefix}_{name}")).unwrap_or_else(|_| default.to_owned()))
    })
}

/// Limits only the number of retries. `retry_timeout` counts from a request's start, so it would
/// leave a long download without any.
fn retries() -> RetryConfig {
    RetryConfig { max_retries: 4, retry_timeout: Duration::MAX, ..Default::default() }
}

type OpenResult = object_store::Result<Arc<dyn ObjectStore>>;

fn open_s3(endpoint: Option<String>, bucket: &str) -> OpenResult {
    let mut builder = AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retries());
    for (key, value) in timeouts("AWS") {
        builder = builder.with_config(AmazonS3ConfigKey::Client(key), value);
    }
    if let Some(endpoint) = endpoint {
        builder = builder.with_config(AmazonS3ConfigKey::S3Endpoint, endpoint);
    }
    // This only permits plain HTTP, which is used if the user has written the endpoint that way.
    Ok(Arc::new(builder.with_allow_http(true).build()?))
}

fn open_gcs(bucket: &str) -> OpenResult {
    let mut builder = GoogleCloudStorageBuilder::from_env().with_bucket_name(bucket);
    let allow_http = (ClientConfigKey::AllowHttp, "true".to_owned());
    for (key, value) in timeouts("GOOGLE").into_iter().chain([allow_http]) {
        builder = builder.with_config(GoogleConfigKey::Client(key), value);
    }
    Ok(Arc::new(builder.with_retry(retries()).build()?))
}

fn open_azure(account: &str, container: &str) -> OpenResult {
    let account = account.trim_end_matches(".blob.core.windows.net");
    let mut builder = MicrosoftAzureBuilder::from_env().with_account(account).with_allow_http(true);
    for (key, value) in timeouts("AZURE") {
        builder = builder.with_config(AzureConfigKey::Client(key), value);
    }
    // This is Triton's name for the account's key.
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
            assert_eq!(split_endpoint(rest), (server.map(str::to_owned), left));
        }
    }
}
