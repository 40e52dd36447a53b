//! The state that all worker processes of one loaded model share, and that outlives their restarts.

use std::{
    collections::HashSet,
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use despina_core::{repository::Repository, sequence::SequenceGate};
use despina_tensor::{Error, Result};
use parking_lot::Mutex;

use super::{backpressure::ExcessBytes, metrics::CustomMetrics, tenants::SeenTenants};
use crate::{modules::ExternalModules, options::RepositoryHandle};

/// Beyond this many, a file that the model creates is taken to be another program's.
const MAX_CREATED_PATHS: usize = 10_000;

/// What the server needs in order to handle the messages of one model's worker processes.
pub struct ModelServices {
    pub model_name: String,
    /// Keeps the steps of each caller's sequence in order, once the model has started.
    pub gate: OnceLock<Arc<SequenceGate>>,
    pub seen_tenants: Mutex<SeenTenants>,
    pub modules: Mutex<ExternalModules>,
    /// The files and folders that the model's own code has added to its folder.
    pub created_paths: Mutex<HashSet<PathBuf>>,
    /// The unread bytes that all the model's requests have sent while their streams had no room.
    pub(super) excess: Arc<ExcessBytes>,
    host: RepositoryHandle,
    pub(super) metrics: Mutex<CustomMetrics>,
}

impl ModelServices {
    pub fn new(model_name: &str, host: RepositoryHandle) -> Arc<Self> {
        Arc::new(Self {
            model_name: model_name.to_owned(),
            gate: OnceLock::new(),
            seen_tenants: Mutex::default(),
            modules: Mutex::default(),
            created_paths: Mutex::default(),
            excess: Arc::default(),
            host,
            metrics: Mutex::default(),
        })
    }

    pub(super) fn repository(&self) -> Result<Arc<Repository>> {
        self.host.repository().ok_or_else(|| Error::unavailable("no server is running"))
    }

    pub(super) fn record_created_path(&self, path: PathBuf) {
        let mut created_paths = self.created_paths.lock();
        if created_paths.len() < MAX_CREATED_PATHS {
            created_paths.insert(path);
        }
    }
}
