//! Hashes all that two workers' models must agree on for either to take the other's requests.

use std::{collections::HashSet, sync::Arc};

use despina_core::{Model, config};
use despina_proto::{ModelConfig, ModelSequenceBatching, model_config::SchedulingChoice};
use despina_text::serialization;
use prost::Message;
use sha2::{Digest, Sha256};

/// Returns a model, followed by all the models that it runs or may call, directly or not. `served`
/// must be in order of name, so that every worker finds the same order.
pub fn parts(model: &Arc<Model>, served: &[Arc<Model>]) -> Vec<Arc<Model>> {
    let mut parts = vec![Arc::clone(model)];
    let mut seen = HashSet::from([Arc::as_ptr(model)]);
    let mut next = 0;
    while let Some(part) = parts.get(next).cloned() {
        let served = if part.may_call_models() { served } else { &[] };
        let callees = served.iter().filter(|other| part.names_model(other.name()));
        for other in part.steps().iter().chain(callees) {
            if seen.insert(Arc::as_ptr(other)) {
                parts.push(Arc::clone(other));
            }
        }
        next += 1;
    }
    parts
}

/// Returns a hash of all that decides the answers of a model with these [`parts`]. Computing it may
/// read their files.
pub fn identity(parts: &[Arc<Model>]) -> [u8; 32] {
    let hashes = parts.iter().map(|part| part_identity(part));
    hashes.fold(Sha256::new(), Digest::chain_update).finalize().into()
}

fn part_identity(model: &Model) -> [u8; 32] {
    let mut hasher = Sha256::new();
    hasher.update(model.text().map(serialization::identity).unwrap_or_default());
    hasher.update(tensor_fields(model.config()).encode_length_delimited_to_vec());
    // For a model on one of our engines, the hash of its text interface covers its weights and
    // settings, wherever they came from.
    let is_on_our_engine = model.resumable().is_some() || model.encoding().is_some();
    if !is_on_our_engine {
        hasher.update(computation_fields(model.config()).encode_length_delimited_to_vec());
        match model.content_digest() {
            Some(digest) => hasher.update(digest),
            // Nothing shows that this model is like any other, so it gets a hash of its own.
            None => hasher.update(despina_plane::random_id().to_le_bytes()),
        }
    }
    hasher.finalize().into()
}

/// Returns the fields of a config that describe the model's inputs and outputs.
fn tensor_fields(config: &ModelConfig) -> ModelConfig {
    ModelConfig {
        max_batch_size: config.max_batch_size,
        input: config.input.clone(),
        output: config.output.clone(),
        model_transaction_policy: config.model_transaction_policy,
        ..Default::default()
    }
}

/// Returns the fields of a config that can change an answer. Those that only place, batch or time
/// requests are left out.
fn computation_fields(config: &ModelConfig) -> ModelConfig {
    let sequences = config::sequence_batching(config).map(|batching| ModelSequenceBatching {
        control_input: batching.control_input.clone(),
        state: batching.state.clone(),
        iterative_sequence: batching.iterative_sequence,
        ..Default::default()
    });
    let scheduling_choice = match &config.scheduling_choice {
        steps @ Some(SchedulingChoice::EnsembleScheduling(_)) => steps.clone(),
        _ => sequences.map(SchedulingChoice::SequenceBatching),
    };
    // ONNX Runtime's parameters are about threads and memory, while a model's code may read any.
    let has_own_parameters = config.backend != "onnxruntime";
    ModelConfig {
        backend: config.backend.clone(),
        runtime: config.runtime.clone(),
        default_model_filename: config.default_model_filename.clone(),
        batch_input: config.batch_input.clone(),
        batch_output: config.batch_output.clone(),
        model_operations: config.model_operations.clone(),
        parameters: if has_own_parameters { config.parameters.clone() } else { Default::default() },
        scheduling_choice,
        ..Default::default()
    }
}
