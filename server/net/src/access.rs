//! Decides who may call what, from the keys for inference, the keys for administration, and
//! Triton's restricted APIs.

use despina_tensor::{Error, Quoted, Result};
use despina_web::{Credential, Refusal};
use hyper::{
    HeaderMap,
    header::{AUTHORIZATION, HeaderName},
};
use sha2::{Digest, Sha256};

/// Secrets are compared by their SHA-256 digests, so that the time a comparison takes says nothing
/// about a secret.
type SecretDigest = [u8; 32];

/// What a caller needs in order to use a route.
#[derive(Clone, Copy)]
pub struct AccessRule {
    pub key: RequiredKey,
    /// The groups that the route belongs to. For each that is restricted, a caller needs its header.
    pub apis: &'static [Api],
}

/// The kind of key that a route takes, on a server that has keys.
#[derive(Clone, Copy, PartialEq)]
pub enum RequiredKey {
    None,
    /// A key for inference or a key for administration.
    Either,
    Inference,
    Admin,
}

/// One of the groups into which Triton sorts its routes, so that each can be restricted.
#[derive(Clone, Copy, PartialEq)]
pub enum Api {
    Health,
    Metadata,
    Inference,
    SharedMemory,
    ModelConfig,
    ModelRepository,
    Statistics,
    Trace,
    Logging,
}

const API_NAMES: [(&str, Api); 9] = [
    ("health", Api::Health),
    ("metadata", Api::Metadata),
    ("inference", Api::Inference),
    ("shared-memory", Api::SharedMemory),
    ("model-config", Api::ModelConfig),
    ("model-repository", Api::ModelRepository),
    ("statistics", Api::Statistics),
    ("trace", Api::Trace),
    ("logging", Api::Logging),
];

/// The keys and the restricted APIs of one port.
#[derive(Clone)]
pub struct AccessControl {
    inference_keys: Vec<SecretDigest>,
    admin_keys: Vec<SecretDigest>,
    restrictions: Vec<Restriction>,
}

/// An API whose callers must send a header with a secret value, besides any key.
#[derive(Clone)]
struct Restriction {
    api: Api,
    header: HeaderName,
    value: SecretDigest,
}

impl AccessControl {
    /// With no inference keys, inference is open to everyone. With no admin keys, administration is
    /// open to whoever may run inference.
    pub fn new(inference_keys: &[String], admin_keys: &[String]) -> Result<Self> {
        Ok(Self {
            inference_keys: key_digests(inference_keys)?,
            admin_keys: key_digests(admin_keys)?,
            restrictions: Vec::new(),
        })
    }

    /// Restricts some APIs, by a rule in Triton's form `API[,API...]:HEADER=VALUE`. `header_prefix`
    /// goes in front of the header's name. An error never repeats the rule, which holds a secret.
    pub fn restrict(&mut self, rule: &str, header_prefix: &str) -> Result<()> {
        let malformed = || Error::invalid("expected API[,API...]:HEADER=VALUE");
        let (api_names, assignment) = rule.split_once(':').ok_or_else(malformed)?;
        let (header, value) = assignment.split_once('=').ok_or_else(malformed)?;
        if api_names.contains('=') || header.is_empty() || value.is_empty() {
            return Err(malformed());
        }
        let header =
            HeaderName::try_from(format!("{header_prefix}{header}")).map_err(|_| malformed())?;
        for name in api_names.split(',') {
            let api = Api::from_name(name)?;
            if self.restriction_of(api).is_some() {
                return Err(Error::invalid(format!("'{name}' is restricted twice; keep one")));
            }
            let value = Sha256::digest(value).into();
            self.restrictions.push(Restriction { api, header: header.clone(), value });
        }
        Ok(())
    }

    /// Returns whether a caller with no key may run inference.
    pub(crate) fn is_keyless(&self) -> bool {
        self.inference_keys.is_empty()
    }

    /// Checks a call's headers against the rule of its route, and returns what they prove.
    pub(crate) fn check(
        &self,
        headers: &HeaderMap,
        rule: &AccessRule,
    ) -> Result<Credential, Refusal> {
        let server_has_keys = !(self.inference_keys.is_empty() && self.admin_keys.is_empty());
        if !server_has_keys && self.restrictions.is_empty() {
            return Ok(Credential::default());
        }
        let presented = presented_key(headers);
        let credential = Credential {
            inference_key: presented.filter(|key| self.inference_keys.contains(key)),
            is_admin: presented.is_some_and(|key| self.admin_keys.contains(&key)),
            server_has_keys,
        };
        self.check_key(credential, rule.key)?;
        for restriction in rule.apis.iter().filter_map(|&api| self.restriction_of(api)) {
            let given = headers.get(&restriction.header).map(|value| Sha256::digest(value).into());
            if given != Some(restriction.value) {
                return Err(Refusal::Restricted(restriction.header.clone()));
            }
        }
        Ok(credential)
    }

    fn check_key(&self, credential: Credential, required: RequiredKey) -> Result<(), Refusal> {
        let has_valid_key = credential.is_admin || credential.inference_key.is_some();
        let is_allowed = match required {
            RequiredKey::None => true,
            RequiredKey::Admin if !self.admin_keys.is_empty() => credential.is_admin,
            _ if self.is_keyless() => true,
            RequiredKey::Either => has_valid_key,
            RequiredKey::Inference | RequiredKey::Admin => credential.inference_key.is_some(),
        };
        if is_allowed {
            Ok(())
        } else if !has_valid_key {
            Err(Refusal::NoKey)
        } else if required == RequiredKey::Admin {
            Err(Refusal::NeedsAdminKey)
        } else {
            Err(Refusal::NeedsInferenceKey)
        }
    }

    fn restriction_of(&self, api: Api) -> Option<&Restriction> {
        self.restrictions.iter().find(|restriction| restriction.api == api)
    }
}

impl Api {
    fn from_name(name: &str) -> Result<Self> {
        let found = API_NAMES.iter().find(|(known, _)| *known == name);
        found.map(|&(_, api)| api).ok_or_else(|| {
            let known = API_NAMES.map(|(known, _)| known).join(", ");
            Error::invalid(format!("there is no API {}; they are {known}", Quoted(name)))
        })
    }
}

fn key_digests(keys: &[String]) -> Result<Vec<SecretDigest>> {
    let is_valid =
        |key: &String| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
    if !keys.iter().all(is_valid) {
        return Err(Error::invalid(
            "an API key must be 1 or more visible ASCII characters, with no spaces",
        ));
    }
    Ok(keys.iter().map(|key| Sha256::digest(key).into()).collect())
}

/// Returns the digest of the key that a call presents, which it does as `Authorization: Bearer KEY`.
fn presented_key(headers: &HeaderMap) -> Option<SecretDigest> {
    let (scheme, key) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| Sha256::digest(key.trim()).into())
}
