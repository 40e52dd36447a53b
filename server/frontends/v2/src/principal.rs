//! Who is calling, and what that lets the call reach.

use despina_core::Tenant;
use despina_web::{Credential, Peer};
use http::{HeaderMap, HeaderName};

/// With this header, a server that calls us for several callers keeps them apart under its one key.
const TENANT_HEADER: HeaderName = HeaderName::from_static("despina-tenant");

/// The flags that widen or narrow what callers may do. `None` is a flag's default.
#[derive(Clone, Copy, Default)]
pub struct Policy {
    pub shared_memory: Option<bool>,
    pub files: Option<bool>,
    pub shares_caches: bool,
}

/// One call's rights.
#[derive(Clone, Copy, Default)]
pub struct Principal {
    pub tenant: Tenant,
    pub(crate) may_share_memory: bool,
    pub(crate) may_send_files: bool,
}

impl Policy {
    pub fn principal(&self, credential: Credential, peer: &Peer, headers: &HeaderMap) -> Principal {
        let names = (credential.inference_key.iter().map(|key| &key[..]))
            .chain(headers.get(TENANT_HEADER).map(|name| name.as_bytes()));
        let tenant = names.fold(Tenant::default(), Tenant::child);
        let is_local = peer.is_local(headers);
        let is_trusted = if credential.server_has_keys { credential.is_admin } else { is_local };
        Principal {
            tenant: if self.shares_caches { tenant.sharing_caches() } else { tenant },
            may_share_memory: self.shared_memory.unwrap_or(is_local),
            may_send_files: self.files.unwrap_or(is_trusted),
        }
    }
}
