//! A config on its way to being served, with where each field was written and what is wrong.

use std::{
    collections::HashMap,
    fmt::{self, Display},
    path::Path,
    sync::Arc,
};

use despina_proto::ModelConfig;
use despina_tensor::{Error, Result};

use super::{FieldSupport, json, lexer::Position, read_text, text};
use crate::{
    backend::Cancellation,
    files::{LateFiles, Scope, Tree},
    spelling,
};

/// Advice on a name takes a look at every other, so only this many of a config's faults get any.
const MAX_ADVISED: usize = 20;

pub struct Draft {
    pub config: ModelConfig,
    /// Whether a backend may fill in what the config leaves out.
    pub may_complete: bool,
    /// Only running the model would tell the rest of its config.
    pub is_partial: bool,
    /// The config has at most one group of instances, and gave it no count.
    pub is_count_open: bool,
    /// The model's folder is a temporary copy, which nothing else changes.
    pub has_fixed_files: bool,
    /// The backend runs code of the model's own, which is free to write into the model's folder. So a
    /// change there does not make the load begin again.
    pub runs_own_code: bool,
    /// A backend that learns of files only later puts a list of its own here.
    pub late_files: LateFiles,
    /// Tells when the load that this draft is for has been given up.
    pub cancellation: Cancellation,
    /// The optional fields that the model's backend honours.
    pub(crate) field_support: FieldSupport,
    origin: String,
    /// By field path, such as `input[0].dims` or `parameters[key]`.
    positions: HashMap<String, Position>,
    /// JSON has no positions, so its top-level fields are listed here.
    json_fields: Vec<String>,
    findings: Vec<Finding>,
    /// What the backend has named with [`Self::reads`].
    pub(crate) named_files: Vec<Arc<Tree>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Finding {
    pub severity: Severity,
    /// Begins with the file, and the line and column if the field was written there.
    pub message: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Severity {
    /// The model cannot load.
    Error,
    /// The model loads, and something that it asks for has no effect.
    Warning,
}

impl Draft {
    /// For a model with no config.
    pub fn empty(origin: impl Display) -> Self {
        Self::new(origin, ModelConfig::default(), HashMap::new())
    }

    pub(crate) fn of(config: ModelConfig) -> Self {
        Self::new("its config", config, HashMap::new())
    }

    pub fn from_file(path: &Path) -> Result<Self> {
        Self::from_text(path.display(), &read_text(path)?)
    }

    pub fn from_text(origin: impl Display, text: &[u8]) -> Result<Self> {
        match text::parse(text) {
            Ok((config, positions)) => Ok(Self::new(origin, config, positions)),
            Err((position, problem)) => {
                Err(Error::invalid(format!("{origin}:{position}: {problem}")))
            }
        }
    }

    pub fn from_json(origin: impl Display, json: &str) -> Result<Self> {
        match json::parse(json) {
            Ok(config) => Ok(Self {
                json_fields: json::fields(json),
                ..Self::new(origin, config, HashMap::new())
            }),
            Err(problem) => Err(Error::invalid(format!("{origin}: {problem}"))),
        }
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
            is_count_open: false,
            has_fixed_files: false,
            runs_own_code: false,
            late_files: LateFiles::default(),
            cancellation: Cancellation::default(),
            field_support: FieldSupport::default(),
            origin: origin.to_string(),
            positions,
            json_fields: Vec::new(),
            findings: Vec::new(),
            named_files: Vec::new(),
        }
    }

    /// Tells a top-level field that was set to its default from one that was left out.
    pub fn is_written(&self, field: &str) -> bool {
        self.positions.contains_key(field) || self.json_fields.iter().any(|name| name == field)
    }

    /// Names a file or folder that the model is loaded from and that may lie outside its own folder.
    /// A backend calls this before it first reads there.
    pub fn reads(&mut self, path: &Path) {
        self.named_files.push(Arc::new(Tree::before_reading(path, Scope::Whole, false)));
    }

    /// Names installed software that the model runs on. A change there is a change to the model, but
    /// its contents are no part of the model's [digest](crate::Model::content_digest).
    pub fn runs_on(&mut self, environment: &Path) {
        self.named_files.push(Arc::new(Tree::new(environment, Scope::Environment, false)));
    }

    pub fn error(&mut self, path: &str, message: impl Display) {
        self.note(Severity::Error, path, message);
    }

    pub fn warn(&mut self, path: &str, message: impl Display) {
        self.note(Severity::Warning, path, message);
    }

    /// As [`spelling::advice`], for a fault that a config may have once for each of its tensors.
    pub fn advice<'a>(
        &self,
        given: &str,
        candidates: impl IntoIterator<Item = &'a str> + Clone,
    ) -> String {
        match self.findings.len() < MAX_ADVISED {
            true => spelling::advice(given, candidates),
            false => "correct the name".to_owned(),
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

    /// A copy to complete for one version.
    pub(crate) fn fork(&self) -> Self {
        Self {
            may_complete: self.may_complete,
            is_count_open: self.is_count_open,
            has_fixed_files: self.has_fixed_files,
            cancellation: self.cancellation.clone(),
            field_support: self.field_support.clone(),
            json_fields: self.json_fields.clone(),
            ..Self::new(&self.origin, self.config.clone(), self.positions.clone())
        }
    }

    fn note(&mut self, severity: Severity, mut path: &str, message: impl Display) {
        // A field that is missing is reported at whatever should have held it.
        let position = loop {
            match (self.positions.get(path), path.rfind(['.', '['])) {
                (None, Some(end)) => path = &path[..end],
                (position, _) => break position,
            }
        };
        let position = position.map(|position| format!(":{position}")).unwrap_or_default();
        self.findings
            .push(Finding { severity, message: format!("{}{position}: {message}", self.origin) });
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
