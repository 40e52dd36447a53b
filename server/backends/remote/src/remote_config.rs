//! Fetches the model's config from the other server, and completes or checks ours with it.

use std::time::Duration;

use despina_base::spelling;
use despina_client::{Client, ErrorKind, ModelMetadata};
use despina_core::{Signature, TensorSpec, config::ConfigDraft};
use despina_proto::{DataType, ModelConfig, ModelInput, ModelOutput};
use despina_tensor::{Error, Result};

use crate::{convert::from_client_error, target::Target};

const FETCH_TIMEOUT: Duration = Duration::from_secs(15);

/// An input or an output as a client sees it, so with the batch dimension in its shape.
struct ServedTensor<'a> {
    name: &'a str,
    data_type: DataType,
    shape: Vec<i64>,
}

/// Returns the other server's config for the model, or a config made from the model's metadata.
pub async fn fetch(client: &Client, target: &Target) -> Result<ModelConfig> {
    let Target { model, version, .. } = target;
    let ask_server = async {
        // Only a config tells what is optional or decoupled, but configs are Triton's extension.
        match client.model_config(model, *version).await {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                client.model_metadata(model, *version).await.map(config_from_metadata)
            }
            outcome => outcome,
        }
    };
    match tokio::time::timeout(FETCH_TIMEOUT, ask_server).await {
        Ok(outcome) => outcome.map_err(from_client_error),
        Err(_) => Err(Error::unavailable(format!("it was silent for {FETCH_TIMEOUT:?}"))),
    }
}

fn config_from_metadata(metadata: ModelMetadata) -> ModelConfig {
    let inputs = metadata.inputs.into_iter().map(|tensor| ModelInput {
        name: tensor.name,
        data_type: config_data_type(tensor.data_type).into(),
        dims: tensor.shape,
        ..Default::default()
    });
    let outputs = metadata.outputs.into_iter().map(|tensor| ModelOutput {
        name: tensor.name,
        data_type: config_data_type(tensor.data_type).into(),
        dims: tensor.shape,
        ..Default::default()
    });
    ModelConfig { input: inputs.collect(), output: outputs.collect(), ..Default::default() }
}

fn config_data_type(data_type: despina_client::DataType) -> DataType {
    let name = format!("TYPE_{}", data_type.name().replace("BYTES", "STRING"));
    DataType::from_str_name(&name).unwrap_or_default()
}

/// Reports each tensor in the draft that disagrees with the other server's config, and fills in what
/// the draft leaves out.
pub fn reconcile(draft: &mut ConfigDraft, remote: ModelConfig) {
    let local = draft.config.clone();
    let lists_tensors = !local.input.is_empty() && !local.output.is_empty();
    let local_batch_size = if lists_tensors { local.max_batch_size } else { remote.max_batch_size };
    report_mismatches(
        draft,
        "input",
        &served_inputs(&local, local_batch_size),
        &served_inputs(&remote, remote.max_batch_size),
    );
    report_mismatches(
        draft,
        "output",
        &served_outputs(&local, local_batch_size),
        &served_outputs(&remote, remote.max_batch_size),
    );

    // The chat layer and `/generate` tell from a language model's tensors what it can do. So such a
    // model gets all the other server's tensors, whichever of them its own config lists.
    let is_language_model = has_text_tensors(&remote);
    let config = &mut draft.config;
    config.max_batch_size =
        if is_language_model { remote.max_batch_size } else { local_batch_size };
    // Only some fields are copied, since the other server does the reshaping and has its own labels.
    if local.input.is_empty() || is_language_model {
        let copy = |ModelInput { name, data_type, dims, optional, .. }| ModelInput {
            name,
            data_type,
            dims,
            optional,
            ..Default::default()
        };
        config.input = remote.input.into_iter().map(copy).collect();
    }
    if local.output.is_empty() || is_language_model {
        let copy = |ModelOutput { name, data_type, dims, .. }| {
            let listed = local.output.iter().find(|listed| listed.name == name);
            let label_filename =
                listed.map(|listed| listed.label_filename.clone()).unwrap_or_default();
            ModelOutput { name, data_type, dims, label_filename, ..Default::default() }
        };
        config.output = remote.output.into_iter().map(copy).collect();
    }
    config.model_transaction_policy = remote.model_transaction_policy;
    config.scheduling_choice = None;
    config.model_warmup.clear();
}

/// Returns whether a model has the tensors by which a language model is recognised.
pub fn has_text_tensors(config: &ModelConfig) -> bool {
    config.input.iter().any(|input| input.name == "text_input")
        && config.output.iter().any(|output| output.name == "text_output")
}

/// Returns the names of the tensors that the other server's model has and our config does not list.
pub fn unlisted_tensors(local: &Signature, remote: &ModelConfig) -> Vec<String> {
    let lacks = |specs: &[TensorSpec], name: &str| specs.iter().all(|spec| spec.name != name);
    let inputs = remote.input.iter().map(|input| &input.name);
    let outputs = remote.output.iter().map(|output| &output.name);
    let unlisted_inputs = inputs.filter(|name| lacks(local.inputs(), name));
    let unlisted_outputs = outputs.filter(|name| lacks(local.outputs(), name));
    unlisted_inputs.chain(unlisted_outputs).cloned().collect()
}

fn served_inputs(config: &ModelConfig, max_batch_size: i32) -> Vec<ServedTensor<'_>> {
    let inputs = config.input.iter();
    inputs
        .map(|input| ServedTensor::new(&input.name, input.data_type(), &input.dims, max_batch_size))
        .collect()
}

fn served_outputs(config: &ModelConfig, max_batch_size: i32) -> Vec<ServedTensor<'_>> {
    let outputs = config.output.iter();
    outputs
        .map(|output| {
            ServedTensor::new(&output.name, output.data_type(), &output.dims, max_batch_size)
        })
        .collect()
}

/// Adds an error to the draft for each local tensor that does not fit the remote tensor of its name.
/// `field` is `input` or `output`.
fn report_mismatches(
    draft: &mut ConfigDraft,
    field: &str,
    local: &[ServedTensor<'_>],
    remote: &[ServedTensor<'_>],
) {
    for (index, tensor) in local.iter().enumerate() {
        if let Some(problem) = tensor.mismatch(remote) {
            let name = tensor.name;
            draft.error(
                &format!("{field}[{index}]"),
                format_args!("{field} '{name}' of the other server's model {problem}"),
            );
        }
    }
}

impl<'a> ServedTensor<'a> {
    fn new(name: &'a str, data_type: DataType, dims: &[i64], max_batch_size: i32) -> Self {
        let batch_dimension: &[i64] = if max_batch_size > 0 { &[-1] } else { &[] };
        Self { name, data_type, shape: [batch_dimension, dims].concat() }
    }

    /// Describes how this tensor differs from the other server's, or returns `None` if they agree.
    fn mismatch(&self, remote_tensors: &[ServedTensor<'_>]) -> Option<String> {
        let Some(remote) = remote_tensors.iter().find(|remote| remote.name == self.name) else {
            let names = remote_tensors.iter().map(|remote| remote.name);
            return Some(format!("is not there; {}", spelling::advice(self.name, names)));
        };
        if remote.data_type != self.data_type {
            let remote_type = remote.data_type.as_str_name();
            return Some(format!("is {remote_type} there, not {}", self.data_type.as_str_name()));
        }
        let sizes_agree =
            |(&left, &right): (&i64, &i64)| left == right || left == -1 || right == -1;
        let shapes_agree = remote.shape.len() == self.shape.len()
            && self.shape.iter().zip(&remote.shape).all(sizes_agree);
        if !shapes_agree {
            return Some(format!("has shape {:?} there, not {:?}", remote.shape, self.shape));
        }
        None
    }
}
