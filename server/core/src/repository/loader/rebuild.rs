//! Builds an ensemble again on the steps that are served now. The ensemble's own files are not read,
//! because they may have changed since its load.

use std::{path::Path, sync::Arc, time::Instant};

use despina_proto::ModelConfig;
use despina_tensor::Result;

use super::{
    Loader,
    planning::{StartOptions, VersionPlanner},
    report_findings,
};
use crate::{
    Model, Models, Signature,
    backend::ModelLease,
    config::ConfigDraft,
    ensemble::{self, EnsembleBackend, StepModel},
    files::LoadedFiles,
    scheduler::SchedulerHandover,
    statistics::Statistics,
};

/// One version of an ensemble as it was loaded. Unlike the model, it does not keep the steps in memory.
#[derive(Clone)]
pub(in crate::repository) struct SavedEnsemble {
    pub version: u64,
    pub config: ModelConfig,
    pub files: Option<LoadedFiles>,
    signature: Arc<Signature>,
    statistics: Arc<Statistics>,
}

impl SavedEnsemble {
    pub fn of(model: &Model) -> Self {
        Self {
            version: model.version,
            config: model.config.clone(),
            files: model.files.clone(),
            signature: Arc::clone(&model.signature),
            statistics: Arc::clone(&model.statistics),
        }
    }

    /// Returns a signature with the labels that the ensemble's own label files had when it was loaded.
    fn signature_for(&self, config: &ModelConfig) -> Result<Signature> {
        // The closure is called once for each output, in their order.
        let mut saved_outputs = self.signature.outputs().iter();
        Signature::with_labels(config, |label_file| match saved_outputs.next() {
            Some(output) if !label_file.is_empty() => Ok(output.labels.clone()),
            _ => Ok(Default::default()),
        })
    }
}

impl Loader {
    pub(in crate::repository) fn rebuild_ensemble(
        &self,
        saved: &SavedEnsemble,
        models: &Models,
    ) -> Result<Model> {
        let began = Instant::now();
        let no_folder = Path::new("");
        let mut findings = Vec::new();
        let mut draft = ConfigDraft::from_config(saved.config.clone());
        let planner = VersionPlanner {
            backend: &EnsembleBackend,
            version_folder: no_folder,
            may_download: true,
            find_step: &|name, version| {
                ensemble::resolve(models, name, version).map(StepModel::Served)
            },
            make_signature: &|config| saved.signature_for(config),
        };
        let planned = planner.plan(&mut draft, &mut findings);
        let options = StartOptions {
            models,
            folder: no_folder,
            version: saved.version,
            lease: ModelLease::with_files(None),
            handover: &SchedulerHandover::default(),
            began,
        };
        let model = self.start(report_findings(planned, findings)?, options)?;
        let statistics = Arc::clone(&saved.statistics);
        Ok(Model { statistics, files: saved.files.clone(), ..model })
    }
}
