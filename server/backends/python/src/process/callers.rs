//! Which tenant a model's call to another model is made for.

use std::hash::{BuildHasher, RandomState};

use despina_core::{Request, Sequence, Tenant};
use despina_tensor::{Error, Result};

/// The tenants whose requests a model has been given.
#[derive(Clone, Copy, Default)]
pub enum Callers {
    #[default]
    Nobody,
    One(Tenant),
    /// With one of them.
    Several(Tenant),
}

impl Callers {
    pub fn add(&mut self, tenant: Tenant) {
        *self = match *self {
            Self::Nobody => Self::One(tenant),
            Self::One(only) if only != tenant => Self::Several(tenant),
            same => same,
        };
    }

    /// For a call from a thread or task that the worker cannot tie to a request.
    pub fn tenant_for(self, call: &Request) -> Result<Tenant> {
        match self {
            Self::Nobody => Ok(Tenant::default()),
            Self::One(only) => Ok(only),
            Self::Several(_) if Sequence::read(&call.parameters)?.id.is_some() => {
                Err(Error::invalid(
                    "a sequence belongs to one API key, and a call from outside execute does not tell which; \
                     give the call trace=request.trace()",
                ))
            }
            // A tenant for this call alone, which finds nothing of another's and leaves nothing for it.
            Self::Several(some) => Ok(some.child(&RandomState::new().hash_one(()).to_le_bytes())),
        }
    }
}
