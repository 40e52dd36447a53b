//! A config on its way to being served, with where each field was written and what is wrong with it.

use std::{
    collections::HashMap,
    fmt::{self, Display},
    path::Path,
    sync::Arc,
};

use despina_base::{spelling, text_file};
use despina_proto::{ModelConfig, ModelInstanceGroup, model_instance_group::Kind};
use despina_tensor::{Error, Result};

use super::{
    FieldSupport, json,
    lexer::{Position, SyntaxError},
    text,
};
use crate::{
    cancellation::Cancellation,
    files::{LateFiles, TreeFingerprint, TreeOrigin, TreeScope, WrittenConfig},
};

/// Advice on a misspelt name compares it with every other, so only this many of a config's faults get any.
const MAX_ADVISED: usize = 20;

/// A config that is being checked and completed.
///
/// A fault does not end the checks. Each is added to the draft as a [`Finding`], so that the user hears of
/// all of them at once. A backend also tells the draft which files the model depends on.
pub struct ConfigDraft {
    pub config: ModelConfig,
    /// Whether a backend may fill in what the config leaves out.
    pub may_complete: bool,
    /// Whether only running the model would tell the rest of its config.
    pub is_partial: bool,
    /// Whether the config leaves the number of instances open: it has at most one group, with no count.
    pub may_choose_instance_count: bool,
    /// Each instance group as it was before the defaults filled in its kind and its GPUs.
    pub written_groups: Vec<ModelInstanceGroup>,
    /// Whether the server may use no GPU (`--force-cpu`).
    pub force_cpu: bool,
    /// Whether the model's folder is a temporary copy, which nothing else changes.
    pub has_fixed_files: bool,
    /// Whether the backend has run code of the model's own, which is free to write into the model's
    /// folder. A change there then does not make the load begin again.
    pub runs_own_code: bool,
    /// A backend that learns of the model's files only after planning puts its own list of them here.
    pub late_files: LateFiles,
    /// The signal that the load which this draft is for has been given up.
    pub cancellation: Cancellation,
    /// The optional fields that the model's backend honours.
    pub(crate) field_support: FieldSupport,
    /// The files that the backend has named with [`Self::track_file`] and [`Self::track_environment`].
    pub(crate) external_files: Vec<Arc<TreeFingerprint>>,
    /// Where the config came from, such as its file's path. Each finding begins with it.
    origin: String,
    /// Where each field was written, by its path, such as `input[0].dims` or `parameters[key]`.
    positions: HashMap<String, Position>,
    /// The top-level fields of a config in JSON, which has no positions.
    json_fields: Vec<String>,
    findings: Vec<Finding>,
}

/// An error or a warning about a config.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Finding {
    pub severity: Severity,
    /// The message begins with the config's file, and with the line and column if the field was written.
    pub message: String,
}

/// Whether a finding stops the model from loading.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Severity {
    /// The model cannot load.
    Error,
    /// The model loads, and something that it asks for has no effect.
    Warning,
}

impl ConfigDraft {
    /// Returns the draft of a model that has no config.
    pub fn empty(origin: impl Display) -> Self {
        Self::new(origin, ModelConfig::default(), HashMap::new())
    }

    /// Returns a draft of a config that has been loaded before.
    pub(crate) fn from_config(config: ModelConfig) -> Self {
        Self::new("its config", config, HashMap::new())
    }

    pub fn from_file(path: &Path) -> Result<Self> {
        Self::from_text(path.display(), &text_file::read(path)?)
    }

    /// Parses a config in protobuf's text format.
    pub fn from_text(origin: impl Display, text: &[u8]) -> Result<Self> {
        let (config, positions) = text::parse(text).map_err(|error| {
            let SyntaxError { position, problem } = error;
            Error::invalid(format!("{origin}:{position}: {problem}"))
        })?;
        Ok(Self::new(origin, config, positions))
    }

    pub fn from_json(origin: impl Display, json: &str) -> Result<Self> {
        let config =
            json::parse(json).map_err(|problem| Error::invalid(format!("{origin}: {problem}")))?;
        let json_fields = json::top_level_fields(json);
        Ok(Self { json_fields, ..Self::new(origin, config, HashMap::new()) })
    }

    fn new(
        origin: impl Display,
        config: ModelConfig,
        positions: HashMap<String, Position>,
    ) -> Self {
        Self {
            config,
            may_complete: true,
            is_partial: false,
            may_choose_instance_count: false,
            written_groups: Vec::new(),
            force_cpu: false,
            has_fixed_files: false,
            runs_own_code: false,
            late_files: LateFiles::default(),
            cancellation: Cancellation::default(),
            field_support: FieldSupport::default(),
            origin: origin.to_string(),
            positions,
            json_fields: Vec::new(),
            findings: Vec::new(),
            external_files: Vec::new(),
        }
    }

    /// Returns whether a top-level field was written, even if only with its default value.
    pub fn is_written(&self, field: &str) -> bool {
        self.positions.contains_key(field) || self.json_fields.iter().any(|name| name == field)
    }

    /// Returns whether KIND_GPU was written for an instance group, and not only filled in.
    pub fn needs_gpu(&self) -> bool {
        self.written_groups.iter().any(|group| group.kind() == Kind::Gpu)
    }

    /// Returns the config as it is now, in the form that a later reload compares with its own.
    pub(crate) fn written_config(&self) -> WrittenConfig {
        WrittenConfig {
            config: self.config.clone(),
            has_max_batch_size: self.is_written("max_batch_size"),
            may_choose_instance_count: self.may_choose_instance_count,
            needs_gpu: self.needs_gpu(),
        }
    }

    /// Names a file or folder that the model is loaded from and that may lie outside its own folder.
    /// A backend calls this before it first reads there.
    pub fn track_file(&mut self, path: &Path) {
        let tree = TreeFingerprint::before_reading(path, TreeScope::Whole, TreeOrigin::Original);
        self.external_files.push(Arc::new(tree));
    }

    /// Names installed software that the model runs on. A change there is a change to the model, but
    /// its contents are no part of the model's [digest](crate::Model::content_digest).
    pub fn track_environment(&mut self, environment: &Path) {
        let tree = TreeFingerprint::new(environment, TreeScope::Environment, TreeOrigin::Original);
        self.external_files.push(Arc::new(tree));
    }

    /// Adds an error about the field at `path`, such as `input[0].dims`. An empty path means the whole
    /// config.
    pub fn error(&mut self, path: &str, message: impl Display) {
        self.add_finding(Severity::Error, path, message);
    }

    /// Adds a warning about the field at `path`.
    pub fn warn(&mut self, path: &str, message: impl Display) {
        self.add_finding(Severity::Warning, path, message);
    }

    /// Returns [`spelling::advice`] for a fault that a config may have once for each of its tensors. After
    /// many findings, the advice is only general.
    pub fn advice<'a>(
        &self,
        given: &str,
        candidates: impl IntoIterator<Item = &'a str> + Clone,
    ) -> String {
        if self.findings.len() < MAX_ADVISED {
            spelling::advice(given, candidates)
        } else {
            "correct the name".to_owned()
        }
    }

    pub fn has_errors(&self) -> bool {
        self.findings.iter().any(|finding| finding.severity == Severity::Error)
    }

    pub(crate) fn take_findings(&mut self) -> Vec<Finding> {
        std::mem::take(&mut self.findings)
    }

    pub(crate) fn add_findings(&mut self, findings: Vec<Finding>) {
        self.findings.extend(findings);
    }

    /// Returns a copy to complete for one version. It has no findings and no files yet.
    pub(crate) fn fork(&self) -> Self {
        Self {
            may_complete: self.may_complete,
            may_choose_instance_count: self.may_choose_instance_count,
            written_groups: self.written_groups.clone(),
            force_cpu: self.force_cpu,
            has_fixed_files: self.has_fixed_files,
            cancellation: self.cancellation.clone(),
            field_support: self.field_support.clone(),
            json_fields: self.json_fields.clone(),
            ..Self::new(&self.origin, self.config.clone(), self.positions.clone())
        }
    }

    fn add_finding(&mut self, severity: Severity, path: &str, message: impl Display) {
        let origin = &self.origin;
        let message = match self.position_of(path) {
            Some(position) => format!("{origin}:{position}: {message}"),
            None => format!("{origin}: {message}"),
        };
        self.findings.push(Finding { severity, message });
    }

    /// Returns where a field was written. For a field that was left out, it returns the position of the
    /// nearest field that should have held it.
    fn position_of(&self, mut path: &str) -> Option<Position> {
        loop {
            if let Some(position) = self.positions.get(path) {
                return Some(*position);
            }
            path = &path[..path.rfind(['.', '['])?];
        }
    }
}

impl From<Error> for Finding {
    fn from(error: Error) -> Self {
        Self { severity: Severity::Error, message: error.to_string() }
    }
}

impl Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let label = match self.severity {
            Severity::Error => "error",
            Severity::Warning => "warning",
        };
        write!(f, "{label}: {}", self.message)
    }
}
