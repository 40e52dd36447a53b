//! Who is calling, and what that lets the call reach.

use despina_base::Tenant;
use despina_web::{Credential, Peer};
use http::{HeaderMap, HeaderName};

/// With this header, a server that forwards the calls of several tenants keeps them apart under its
/// one key.
const TENANT_HEADER: HeaderName = HeaderName::from_static("despina-tenant");

/// The flags that widen or narrow what callers may do.
#[derive(Clone, Copy, Default)]
pub struct CallerPolicy {
    /// `--allow-client-shm`. If it is not set, only local callers may use shared memory.
    pub shared_memory: Option<bool>,
    /// `--allow-client-files`. If it is not set, only trusted callers may send files with a load:
    /// those with an admin key or, on a server that has no keys, local callers.
    pub files: Option<bool>,
    /// Whether all tenants share the caches.
    pub shares_caches: bool,
}

/// One call's tenant and rights.
#[derive(Clone, Copy, Default)]
pub struct Principal {
    pub tenant: Tenant,
    pub(crate) may_share_memory: bool,
    pub(crate) may_send_files: bool,
}

impl CallerPolicy {
    /// Returns the rights of a call. Its tenant is derived from its key, and then from its
    /// `despina-tenant` header.
    pub fn principal(&self, credential: Credential, peer: &Peer, headers: &HeaderMap) -> Principal {
        let mut tenant = Tenant::default();
        if let Some(key) = &credential.inference_key {
            tenant = tenant.child(&key[..]);
        }
        if let Some(name) = headers.get(TENANT_HEADER) {
            tenant = tenant.child(name.as_bytes());
        }
        let is_local = peer.is_local(headers);
        let is_trusted = if credential.server_has_keys { credential.is_admin } else { is_local };
        Principal {
            tenant: if self.shares_caches { tenant.sharing_caches() } else { tenant },
            may_share_memory: self.shared_memory.unwrap_or(is_local),
            may_send_files: self.files.unwrap_or(is_trusted),
        }
    }
}
