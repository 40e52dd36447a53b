//! Who may call what: keys for inference and for administration, and Triton's restricted APIs.

use despina_tensor::{Error, ErrorCode, Quoted, Result};
use http::{HeaderMap, HeaderName, StatusCode, header::AUTHORIZATION};
use sha2::{Digest, Sha256};

/// Secrets are compared by digest, so that the time a comparison takes says nothing about one.
type Secret = [u8; 32];

/// Triton's groups of routes and RPCs.
#[derive(Clone, Copy, Debug, PartialEq)]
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

const APIS: [(&str, Api); 9] = [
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

/// The key that a route or an RPC takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Key {
    None,
    Either,
    Inference,
    Admin,
}

pub type Need = (Api, Key);

pub enum Refusal {
    NoKey,
    WrongKind(Key),
    /// With the header that opens it.
    Restricted(HeaderName),
    /// For another reason, which it gives.
    Denied(String),
}

/// What a caller has proved with its key.
#[derive(Clone, Copy, Default)]
pub struct Credential {
    /// The digest of its key, if that is one for inference.
    pub inference_key: Option<[u8; 32]>,
    pub is_admin: bool,
    /// Whether the server has any key.
    pub has_keys: bool,
}

#[derive(Clone, Default)]
pub struct Access {
    inference: Vec<Secret>,
    admin: Vec<Secret>,
    restrictions: Vec<(Api, HeaderName, Secret)>,
}

impl Access {
    /// With no keys for inference, it is open to all. With none for administration, that takes the others.
    pub fn new(inference: &[String], admin: &[String]) -> Result<Self> {
        let digest =
            |key: &String| match !key.is_empty() && key.bytes().all(|it| it.is_ascii_graphic()) {
                true => Ok(Sha256::digest(key).into()),
                false => Err(Error::invalid(
                    "an API key must be 1 or more visible ASCII characters, with no spaces",
                )),
            };
        let digests = |keys: &[String]| keys.iter().map(digest).collect::<Result<_>>();
        Ok(Self {
            inference: digests(inference)?,
            admin: digests(admin)?,
            restrictions: Vec::new(),
        })
    }

    /// `rule` is `API[,API...]:HEADER=VALUE`. An error never repeats it, since it holds a secret.
    pub fn restrict(&mut self, rule: &str, header_prefix: &str) -> Result<()> {
        let read = || {
            let (apis, header) = rule.split_once(':').filter(|it| !it.0.contains('='))?;
            let (name, value) =
                header.split_once('=').filter(|it| !it.0.is_empty() && !it.1.is_empty())?;
            Some((apis, HeaderName::try_from(format!("{header_prefix}{name}")).ok()?, value))
        };
        let (apis, header, value) =
            read().ok_or_else(|| Error::invalid("expected API[,API...]:HEADER=VALUE"))?;
        for name in apis.split(',') {
            let Some(&(_, api)) = APIS.iter().find(|it| it.0 == name) else {
                let (name, known) = (Quoted(name), APIS.map(|it| it.0).join(", "));
                return Err(Error::invalid(format!("there is no API {name}; they are {known}")));
            };
            if self.restrictions.iter().any(|it| it.0 == api) {
                return Err(Error::invalid(format!("'{name}' is restricted twice; keep one")));
            }
            self.restrictions.push((api, header.clone(), Sha256::digest(value).into()));
        }
        Ok(())
    }

    /// Whether some call needs no key, other than for health.
    pub fn is_keyless(&self) -> bool {
        self.inference.is_empty()
    }

    /// `need` is not asked for where nothing is guarded.
    pub fn check(
        &self,
        headers: &HeaderMap,
        need: impl FnOnce() -> Need,
    ) -> Result<Credential, Refusal> {
        let has_keys = !(self.inference.is_empty() && self.admin.is_empty());
        if !has_keys && self.restrictions.is_empty() {
            return Ok(Credential::default());
        }
        let presented = presented_key(headers);
        let credential = Credential {
            inference_key: presented.filter(|key| self.inference.contains(key)),
            is_admin: presented.is_some_and(|key| self.admin.contains(&key)),
            has_keys,
        };
        let (api, key) = need();
        self.check_key(credential, key)?;
        let Some((_, name, secret)) = self.restrictions.iter().find(|it| it.0 == api) else {
            return Ok(credential);
        };
        match headers.get(name).is_some_and(|value| Sha256::digest(value)[..] == secret[..]) {
            true => Ok(credential),
            false => Err(Refusal::Restricted(name.clone())),
        }
    }

    fn check_key(&self, credential: Credential, key: Key) -> Result<(), Refusal> {
        let is_known = credential.is_admin || credential.inference_key.is_some();
        let opens = match key {
            Key::None => true,
            Key::Admin if !self.admin.is_empty() => credential.is_admin,
            _ if self.inference.is_empty() => true,
            Key::Either => is_known,
            _ => credential.inference_key.is_some(),
        };
        match (opens, is_known) {
            (true, _) => Ok(()),
            (false, true) => Err(Refusal::WrongKind(key)),
            (false, false) => Err(Refusal::NoKey),
        }
    }
}

fn presented_key(headers: &HeaderMap) -> Option<Secret> {
    let (scheme, key) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| Sha256::digest(key.trim()).into())
}

impl Refusal {
    pub fn status(&self) -> StatusCode {
        if let Self::NoKey = self { StatusCode::UNAUTHORIZED } else { StatusCode::FORBIDDEN }
    }

    pub fn code(&self) -> ErrorCode {
        if let Self::NoKey = self { ErrorCode::InvalidApiKey } else { ErrorCode::PermissionDenied }
    }

    pub fn message(&self) -> String {
        match self {
            Self::NoKey => {
                "the API key is missing or wrong; send it in the header 'Authorization: Bearer KEY'"
                    .into()
            }
            Self::WrongKind(Key::Admin) => {
                "this call changes the server, and the key is for inference; send an --admin-key"
                    .into()
            }
            Self::WrongKind(_) => "the key is for administration; send an --api-key".into(),
            Self::Restricted(header) => {
                format!("This API is restricted, expecting header '{header}'")
            }
            Self::Denied(why) => why.clone(),
        }
    }
}
