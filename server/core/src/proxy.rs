//! A model that runs in other processes, and has no files here.

use std::{any::Any, sync::Arc, time::Duration};

use despina_proto::ModelConfig;
use despina_tensor::Result;

use crate::{
    Model, Signature,
    backend::{Alive, Started},
    labels::Labels,
    statistics::Statistics,
};

/// All that a caller can see of a model's tensors.
#[derive(Clone)]
pub struct TensorInterface {
    pub config: ModelConfig,
    /// For each output.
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

    /// Its jobs keep their callers' shapes, since the real model reshapes them. With `keeps_order`,
    /// the order of inputs and outputs is left to the real model too.
    pub fn proxy(
        TensorInterface { config, labels, takes_batch_of_one }: TensorInterface,
        version: u64,
        keeps_order: bool,
        statistics: Arc<Statistics>,
        start: impl FnOnce(Alive) -> Started,
    ) -> Result<Self> {
        let mut plain = config.clone();
        plain.input.iter_mut().for_each(|input| input.reshape = None);
        plain.output.iter_mut().for_each(|output| output.reshape = None);
        let mut labels = labels.into_iter();
        let mut signature =
            Signature::with_labels(&plain, |_| Ok(labels.next().unwrap_or_default()))?;
        signature.takes_batch_of_one = takes_batch_of_one;
        signature.keeps_order = keeps_order;
        let (signature, alive) = (Arc::new(signature), Alive::default());
        let Started { engine, scheduler, text } = start(alive.clone());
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
            alive,
            cache: None,
            files: None,
        })
    }

    /// What takes its jobs, if that is a `T`.
    pub fn scheduler<T: Any>(&self) -> Option<&T> {
        (&*self.scheduler as &dyn Any).downcast_ref()
    }
}
