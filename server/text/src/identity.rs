//! A hash of what a backend computes with, by which a cluster tells whether two workers have the same
//! model.

use std::{fs::File, path::Path};

use despina_base::text_file::unreadable;
use despina_tensor::Result;
use serde::{Deserialize, Serialize};

/// A hash of a model's engine, its settings and every byte of its weights. No path or time goes into
/// the hash, so it is the same on every machine.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModelIdentity(pub [u8; 32]);

impl ModelIdentity {
    /// Starts a hash with the name of an engine.
    pub fn of(engine: &str) -> Self {
        Self([0; 32]).with(engine.as_bytes())
    }

    /// Adds bytes to the hash.
    pub fn with(self, bytes: &[u8]) -> Self {
        Self(blake3::keyed_hash(&self.0, bytes).into())
    }

    /// Adds the whole content of a file to the hash.
    pub fn with_file(self, path: &Path) -> Result<Self> {
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        let read = File::open(path).and_then(|file| hasher.update_reader(file).map(drop));
        read.map_err(|error| unreadable(path, &error))?;
        Ok(Self(hasher.finalize().into()))
    }
}
