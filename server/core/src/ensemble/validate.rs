//! Checks an ensemble against the configs of its steps' models, where those are known.
//!
//! Both public functions take `configs`, which has an entry for each of the graph's steps. The
//! entry is `None` if the config is not known, and what depends on that step is then left
//! unchecked.

use std::collections::{HashMap, HashSet};

use despina_proto::{DataType, ModelConfig, ModelTensorReshape, ModelTransactionPolicy};

use super::graph::{EnsembleGraph, EnsembleStep};
use crate::config::ConfigDraft;

/// A model's input or output as its config declares it. It writes or reads one of the ensemble's
/// tensors.
struct DeclaredTensor<'a> {
    /// The names of the tensor and of its model, for an error.
    label: String,
    data_type: DataType,
    dims: &'a [i64],
    has_batch_dimension: bool,
}

/// For each of the ensemble's tensors, how its writer declares it, if that is known so far.
type WriterDeclarations<'a> = [Option<DeclaredTensor<'a>>];

/// Checks that each step's maps name its model's inputs and outputs, and that the writer and the
/// readers of each tensor agree on its type and shape. Each fault is noted on the draft.
pub(super) fn check_steps(
    draft: &mut ConfigDraft,
    graph: &EnsembleGraph,
    configs: &[Option<&ModelConfig>],
) {
    let ensemble = draft.config.clone();
    let mut writers = Vec::new();
    for input in &ensemble.input {
        let dims = dims_after_reshape(&input.dims, &input.reshape);
        writers.push(Some(DeclaredTensor::new(&ensemble, &input.name, input.data_type(), dims)));
    }
    writers.resize_with(graph.tensors.len(), || None);

    for (step, config) in graph.steps.iter().zip(configs) {
        let Some(config) = config else { continue };
        if (1..ensemble.max_batch_size).contains(&config.max_batch_size) {
            draft.error(
                "max_batch_size",
                format_args!(
                    "max_batch_size is {}, but step '{}' takes {}; lower it, or raise that",
                    ensemble.max_batch_size, step.model, config.max_batch_size
                ),
            );
        }
        check_inputs(draft, step, config, &writers);
        declare_outputs(draft, step, config, &mut writers);
    }

    for (index, output) in ensemble.output.iter().enumerate() {
        if let Some(writer) = &writers[graph.tensors_by_name[output.name.as_str()]] {
            let dims = dims_after_reshape(&output.dims, &output.reshape);
            let reader = DeclaredTensor::new(&ensemble, &output.name, output.data_type(), dims);
            writer.check_reader(&reader, draft, &format!("output[{index}]"));
        }
    }
}

/// Checks a step's `input_map` against its model's inputs, and against the writers of its tensors.
fn check_inputs(
    draft: &mut ConfigDraft,
    step: &EnsembleStep,
    config: &ModelConfig,
    writers: &WriterDeclarations<'_>,
) {
    let model = &step.model;
    let inputs: HashMap<&str, _> = config.input.iter().map(|input| (&*input.name, input)).collect();
    for mapping in &step.inputs {
        let name = &mapping.name;
        let path = step.config_path(&format!("input_map[{name}]"));
        let Some(input) = inputs.get(name.as_str()) else {
            let advice = draft.advice(name, config.input.iter().map(|input| &*input.name));
            draft.error(&path, format_args!("'{model}' has no input '{name}'; {advice}"));
            continue;
        };
        if let Some(writer) = &writers[mapping.tensor] {
            let reader = DeclaredTensor::new(config, name, input.data_type(), &input.dims);
            writer.check_reader(&reader, draft, &path);
        }
    }
    let mapped: HashSet<&str> = step.inputs.iter().map(|mapping| mapping.name.as_str()).collect();
    for input in &config.input {
        if !input.optional && !mapped.contains(input.name.as_str()) {
            draft.error(
                &step.config_path("model_name"),
                format_args!("'{model}' needs input '{}'; add it to the input_map", input.name),
            );
        }
    }
}

/// Checks a step's `output_map` against its model's outputs, and enters those among the writers.
fn declare_outputs<'a>(
    draft: &mut ConfigDraft,
    step: &EnsembleStep,
    config: &'a ModelConfig,
    writers: &mut WriterDeclarations<'a>,
) {
    let outputs: HashMap<&str, _> =
        config.output.iter().map(|output| (&*output.name, output)).collect();
    for mapping in &step.outputs {
        let name = &mapping.name;
        if let Some(output) = outputs.get(name.as_str()) {
            let writer = DeclaredTensor::new(config, name, output.data_type(), &output.dims);
            writers[mapping.tensor] = Some(writer);
        } else {
            let advice = draft.advice(name, config.output.iter().map(|output| &*output.name));
            draft.error(
                &step.config_path(&format!("output_map[{name}]")),
                format_args!("'{}' has no output '{name}'; {advice}", step.model),
            );
        }
    }
}

/// Sets the [stream](super::graph::EnsembleTensor::stream) of each tensor that follows a decoupled
/// step, and refuses a step that reads from two streams. An ensemble that has a stream is itself
/// decoupled, and this writes that into its config.
pub(super) fn mark_streams(
    draft: &mut ConfigDraft,
    graph: &mut EnsembleGraph,
    configs: &[Option<&ModelConfig>],
) {
    let EnsembleGraph { steps, tensors, .. } = graph;
    for (index, (step, config)) in steps.iter().zip(configs).enumerate() {
        let mut input_streams = step.inputs.iter().filter_map(|input| tensors[input.tensor].stream);
        let input_stream = input_streams.next();
        if let Some(first) = input_stream
            && let Some(second) = input_streams.find(|&stream| stream != first)
        {
            draft.error(
                &step.config_path("model_name"),
                format_args!(
                    "'{}' reads from the decoupled steps '{}' and '{}', whose responses cannot be paired; join them in a Python model",
                    step.model, steps[first].model, steps[second].model
                ),
            );
        }
        let policy = config.and_then(|config| config.model_transaction_policy);
        let is_decoupled = policy.is_some_and(|policy| policy.decoupled);
        let output_stream = if is_decoupled { Some(index) } else { input_stream };
        for tensor in step.output_tensors() {
            tensors[tensor].stream = output_stream;
        }
    }
    let decoupled = tensors.iter().any(|tensor| tensor.stream.is_some());
    draft.config.model_transaction_policy = Some(ModelTransactionPolicy { decoupled });
}

impl<'a> DeclaredTensor<'a> {
    fn new(config: &ModelConfig, name: &str, data_type: DataType, dims: &'a [i64]) -> Self {
        let label = format!("'{name}' of '{}'", config.name);
        Self { label, data_type, dims, has_batch_dimension: config.max_batch_size > 0 }
    }

    /// Returns the dims, after a -1 for the batch dimension if there is one.
    fn full_dims(&self) -> Vec<i64> {
        let batch_dimension = self.has_batch_dimension.then_some(-1);
        batch_dimension.into_iter().chain(self.dims.iter().copied()).collect()
    }

    /// Notes an error at `path` if `reader` cannot take this tensor. As in Triton, the shapes must
    /// agree either with or without their batch dimensions.
    fn check_reader(&self, reader: &DeclaredTensor<'_>, draft: &mut ConfigDraft, path: &str) {
        let mut report = |written: &str, read: &str| {
            let message = format_args!(
                "{} is {written}, but feeds {}, which is {read}; make them agree",
                self.label, reader.label
            );
            draft.error(path, message);
        };
        if self.data_type != reader.data_type {
            report(self.data_type.as_str_name(), reader.data_type.as_str_name());
        } else if !dims_agree(self.dims, reader.dims)
            && !dims_agree(&self.full_dims(), &reader.full_dims())
        {
            report(&format!("{:?}", self.full_dims()), &format!("{:?}", reader.full_dims()));
        }
    }
}

/// Returns whether some shape fits both lists, in which -1 stands for any size.
fn dims_agree(left: &[i64], right: &[i64]) -> bool {
    left.len() == right.len()
        && left.iter().zip(right).all(|(&left, &right)| left == right || left == -1 || right == -1)
}

/// Returns the dims that one of the ensemble's own inputs or outputs has inside the ensemble.
fn dims_after_reshape<'a>(dims: &'a [i64], reshape: &'a Option<ModelTensorReshape>) -> &'a [i64] {
    reshape.as_ref().map_or(dims, |reshape| &reshape.shape)
}
