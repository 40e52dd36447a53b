//! What a backend declares about itself, so that this crate never has to ask for its name.

/// The ways in which backends differ once they have been chosen.
///
/// The default is a backend that honours no optional field and runs no code from a model's folder.
#[derive(Clone, Copy, Default)]
pub struct BackendTraits {
    /// The optional config fields that take effect. A config that sets any other gets an error or a
    /// warning.
    pub honoured_fields: &'static [OptionalField],
    /// Whether a model brings code of its own, which may read any file in the model's folder.
    pub runs_model_code: bool,
    /// Whether a reload that changes only `instance_group` can keep the running instances. The
    /// backend's plans must then start only those that are not [kept](super::StartContext::is_kept).
    pub keeps_instances: bool,
    /// Whether outputs that differ from the config reach the caller, with a warning in the log.
    pub has_loose_outputs: bool,
}

impl BackendTraits {
    pub fn honours(&self, field: OptionalField) -> bool {
        self.honoured_fields.contains(&field)
    }
}

/// A config field, or a group of related fields, that only some backends honour.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OptionalField {
    /// `sequence_batching`.
    SequenceBatching,
    /// `batch_input`, `batch_output`, and an input's `allow_ragged_batch`.
    RaggedBatching,
    /// An instance group's `rate_limiter`.
    RateLimiter,
    /// `ensemble_scheduling`.
    EnsembleScheduling,
    /// A `runtime` that names a `.py` file.
    ScriptRuntime,
    /// `model_operations`, which lists libraries of custom operators.
    ModelOperations,
    /// `optimization.execution_accelerators`. The backend's own check says which ones it can use.
    ExecutionAccelerators,
    /// A tensor's `is_shape_tensor` and `is_non_linear_format_io`.
    TensorFormats,
    /// The parameter `DESPINA_OPTIONAL`, with which a failed load leaves the server ready.
    OptionalLoad,
}
