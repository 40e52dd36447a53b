//! The API keys that callers must present.

use despina_tensor::{Error, Result};
use http::{HeaderMap, header::AUTHORIZATION};
use sha2::{Digest, Sha256};

/// Holds digests, so that the time a comparison takes says nothing about a key.
pub struct Keys(Vec<[u8; 32]>);

impl Keys {
    pub const REFUSAL: &str =
        "the API key is missing or wrong; send it in the header 'Authorization: Bearer KEY'";

    pub fn new<'a>(keys: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let digest =
            |key: &str| match !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic()) {
                true => Ok(Sha256::digest(key).into()),
                false => Err(Error::invalid(
                    "an API key must be 1 or more visible ASCII characters, with no spaces",
                )),
            };
        keys.into_iter().map(digest).collect::<Result<_>>().map(Self)
    }

    /// With no keys, everyone is admitted.
    pub fn admit(&self, headers: &HeaderMap) -> bool {
        let presented = || {
            let (scheme, key) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
            scheme.eq_ignore_ascii_case("bearer").then(|| Sha256::digest(key.trim()).into())
        };
        self.0.is_empty() || presented().is_some_and(|digest| self.0.contains(&digest))
    }
}
