//! Builds an ensemble again on other steps, without a look at its files, which may have changed.

use std::{path::Path, sync::Arc, time::Instant};

use despina_proto::ModelConfig;
use despina_tensor::Result;

use super::{Loader, plan, report};
use crate::{
    Model, Models, Signature,
    backend::Alive,
    config::Draft,
    ensemble::{self, EnsembleBackend, Found},
    files::LoadedFiles,
    scheduler::Handover,
    statistics::Statistics,
};

/// One version of an ensemble as it was loaded. Unlike the model, it does not hold the steps.
#[derive(Clone)]
pub(in crate::repository) struct Blueprint {
    pub version: u64,
    pub config: ModelConfig,
    pub files: Option<LoadedFiles>,
    signature: Arc<Signature>,
    statistics: Arc<Statistics>,
}

impl Blueprint {
    pub fn of(model: &Model) -> Self {
        Self {
            version: model.version,
            config: model.config.clone(),
            files: model.files.clone(),
            signature: Arc::clone(&model.signature),
            statistics: Arc::clone(&model.statistics),
        }
    }

    /// With the labels that its own label files had when it was loaded.
    fn signature_for(&self, config: &ModelConfig) -> Result<Signature> {
        let mut outputs = self.signature.outputs().iter();
        Signature::with_labels(config, |file| {
            let output = outputs.next().filter(|_| !file.is_empty());
            Ok(output.map(|output| output.labels.clone()).unwrap_or_default())
        })
    }
}

impl Loader {
    pub(in crate::repository) fn renew(&self, old: &Blueprint, models: &Models) -> Result<Model> {
        let began = Instant::now();
        let mut findings = Vec::new();
        let mut draft = Draft::of(old.config.clone());
        let find =
            |name: &str, version| ensemble::resolve(models, name, version).map(Found::Served);
        let sign = |config: &ModelConfig| old.signature_for(config);
        let nowhere = Path::new("");
        let planned =
            plan(&mut draft, &EnsembleBackend, &sign, nowhere, (true, &find), &mut findings);
        let fresh = (Alive::with_files(None), &Handover::default());
        let model =
            self.start(report(planned, findings)?, models, nowhere, old.version, fresh, began)?;
        Ok(Model { statistics: Arc::clone(&old.statistics), files: old.files.clone(), ..model })
    }
}
