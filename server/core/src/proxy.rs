//! A proxy model, with which a gateway serves a model that runs on its workers.

use std::{any::Any, sync::Arc, time::Duration};

use despina_proto::ModelConfig;
use despina_tensor::Result;

use crate::{
    Model, Signature,
    backend::{ModelLease, StartedModel},
    labels::Labels,
    statistics::Statistics,
};

/// All that a caller can see of a model's tensors. A worker sends this to its gateways.
#[derive(Clone)]
pub struct TensorInterface {
    pub config: ModelConfig,
    /// The labels of each output.
    pub labels: Vec<Labels>,
    pub takes_batch_of_one: bool,
}

impl Model {
    pub fn interface(&self) -> TensorInterface {
        TensorInterface {
            config: self.config.clone(),
            labels: self.signature.outputs().iter().map(|spec| spec.labels.clone()).collect(),
            takes_batch_of_one: self.signature.takes_batch_of_one,
        }
    }

    /// Makes a model that has no files here, around the scheduler that `start` returns.
    ///
    /// Its jobs keep their callers' shapes, since the real model reshapes them. With `keeps_order`,
    /// the order of inputs and outputs is left to the real model too.
    pub fn proxy(
        TensorInterface { config, labels, takes_batch_of_one }: TensorInterface,
        version: u64,
        keeps_order: bool,
        statistics: Arc<Statistics>,
        start: impl FnOnce(ModelLease) -> StartedModel,
    ) -> Result<Self> {
        let mut without_reshapes = config.clone();
        for input in &mut without_reshapes.input {
            input.reshape = None;
        }
        for output in &mut without_reshapes.output {
            output.reshape = None;
        }
        let mut labels = labels.into_iter();
        let mut signature =
            Signature::with_labels(&without_reshapes, |_| Ok(labels.next().unwrap_or_default()))?;
        signature.takes_batch_of_one = takes_batch_of_one;
        signature.keeps_order = keeps_order;
        let signature = Arc::new(signature);
        let lease = ModelLease::default();
        let StartedModel { engine, scheduler, text } = start(lease.clone());
        let load_duration = Duration::ZERO;
        Ok(Self {
            version,
            config,
            signature,
            statistics,
            engine,
            load_duration,
            scheduler: scheduler.into(),
            instances: None,
            text,
            lease,
            cache: None,
            files: None,
        })
    }

    /// Returns the model's scheduler if that is a `T`. A crate uses this only to recognise the models
    /// that it made itself. What other crates need is a capability, such as [`Self::resumable`].
    pub fn scheduler<T: Any>(&self) -> Option<&T> {
        (&*self.scheduler as &dyn Any).downcast_ref()
    }
}
