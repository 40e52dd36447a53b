//! Whose a request is. Each API key is a tenant, and what one tenant leaves in the server (cached
//! prompts and responses, regions, sequences) is out of every other's reach.

/// The owner of a request. The default is the one tenant of a server that has no keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Tenant {
    id: [u8; Self::ID_BYTES],
    shares_caches: bool,
}

impl Tenant {
    const ID_BYTES: usize = 16;

    /// Returns a tenant within this one: a key of this server, or a caller of the server that holds that key.
    /// No `name` leads to a tenant that lies outside this one.
    pub fn child(self, name: &[u8]) -> Self {
        let mut hasher = blake3::Hasher::new_derive_key("despina tenant");
        let mut id = [0; Self::ID_BYTES];
        hasher.update(&self.id).update(name).finalize_xof().fill(&mut id);
        Self { id, ..self }
    }

    /// Returns the same tenant, but with the caches that all such tenants share.
    pub fn sharing_caches(self) -> Self {
        Self { shares_caches: true, ..self }
    }

    /// Returns what must be part of the key of whatever belongs to this tenant.
    pub fn id(self) -> [u8; Self::ID_BYTES] {
        self.id
    }

    /// Returns what must be part of the key of everything that is cached for this tenant.
    pub fn cache_scope(self) -> [u8; Self::ID_BYTES] {
        if self.shares_caches { [0; Self::ID_BYTES] } else { self.id }
    }

    /// Encodes the tenant for another member of the cluster. The default tenant has no bytes.
    pub fn to_bytes(self) -> Vec<u8> {
        if self == Self::default() {
            return Vec::new();
        }
        [&self.id[..], &[self.shares_caches.into()]].concat()
    }

    /// Undoes [`Self::to_bytes`].
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        match bytes.split_last() {
            None => Some(Self::default()),
            Some((&shares, id)) => {
                Some(Self { id: id.try_into().ok()?, shares_caches: shares != 0 })
            }
        }
    }
}
