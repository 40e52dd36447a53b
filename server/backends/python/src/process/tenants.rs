//! Decides which tenant a BLS request is made for, when the worker process cannot tell.

use std::hash::{BuildHasher, RandomState};

use despina_base::Tenant;
use despina_core::{Request, Sequence};
use despina_tensor::{Error, Result};

/// The tenants whose requests a model has executed so far.
#[derive(Clone, Copy, Default)]
pub enum SeenTenants {
    #[default]
    None,
    One(Tenant),
    /// The model has served several tenants, of which this is one.
    Several(Tenant),
}

impl SeenTenants {
    pub fn add(&mut self, tenant: Tenant) {
        *self = match *self {
            Self::None => Self::One(tenant),
            Self::One(only) if only != tenant => Self::Several(tenant),
            unchanged => unchanged,
        };
    }

    /// Returns the tenant for a BLS request from a thread or task that the worker cannot tie to one
    /// of the model's own requests.
    pub fn tenant_for(self, request: &Request) -> Result<Tenant> {
        match self {
            Self::None => Ok(Tenant::default()),
            Self::One(only) => Ok(only),
            Self::Several(_) if Sequence::read(&request.parameters)?.id.is_some() => {
                Err(Error::invalid(
                    "a sequence belongs to one API key, and a call from outside execute does not tell which; \
                     give the call trace=request.trace()",
                ))
            }
            // The request gets a random tenant of its own. It can then neither read another tenant's
            // cache entries nor leave any for them.
            Self::Several(any) => Ok(any.child(&RandomState::new().hash_one(()).to_le_bytes())),
        }
    }
}
