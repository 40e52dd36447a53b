//! Says whether a model's instances can still compute.

use std::sync::{Arc, OnceLock};

use despina_core::backend::Health;
use despina_tensor::Error;

use crate::shared_gpu::SharedGpu;

/// The state of one instance, which any thread can read. The default is that of an instance on the
/// CPU, which never fails.
#[derive(Clone, Default)]
pub struct InstanceHealth {
    own_failure: Arc<OnceLock<Error>>,
    gpu: Option<Arc<SharedGpu>>,
}

impl InstanceHealth {
    pub(crate) fn on(gpu: Arc<SharedGpu>) -> Self {
        Self { own_failure: Arc::default(), gpu: Some(gpu) }
    }

    /// Returns why the instance computes nothing more. Another model may have ruined its GPU.
    pub fn failure(&self) -> Option<&Error> {
        self.own_failure.get().or_else(|| self.gpu.as_ref()?.fault.get())
    }

    /// Marks the instance as failed, and returns the first reason that it was given.
    pub(crate) fn fail(&self, failure: Error) -> Error {
        let failure = self.failure().cloned().unwrap_or(failure);
        self.own_failure.get_or_init(|| failure).clone()
    }

    /// Returns the failure of the first of a model's instances, if all of them have failed.
    pub fn failure_of_all(instances: &[Self]) -> Option<&Error> {
        let all_have_failed = instances.iter().all(|instance| instance.failure().is_some());
        instances.first()?.failure().filter(|_| all_have_failed)
    }

    /// Returns the health of a model that has these instances.
    pub fn of_model(instances: &[Self]) -> Health {
        match instances.iter().find_map(Self::failure) {
            None => Health::Ready,
            Some(failure) if Self::failure_of_all(instances).is_some() => {
                Health::Down(failure.to_string())
            }
            Some(failure) => Health::Degraded(failure.to_string()),
        }
    }
}
