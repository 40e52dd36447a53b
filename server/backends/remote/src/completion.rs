//! Completes a config from the other server's, or checks it against that.

use std::time::Duration;

use despina_client::{Client, ErrorKind, TensorMetadata};
use despina_core::{config::Draft, spelling};
use despina_proto::{DataType, ModelConfig, ModelInput, ModelOutput};
use despina_tensor::{Error, Result};

use crate::{convert, target::Target};

const PATIENCE: Duration = Duration::from_secs(15);

/// The model as its clients see it.
pub async fn describe(
    client: &Client,
    Target { model, version, .. }: &Target,
) -> Result<ModelConfig> {
    let ask = async {
        match client.model_config(model, *version).await {
            // Only Triton's extension has configs, and only those tell what is optional or decoupled.
            Err(error) if error.kind() == ErrorKind::Unsupported => {}
            outcome => return outcome,
        }
        let metadata = client.model_metadata(model, *version).await?;
        let parts = |TensorMetadata { name, data_type, shape, .. }| {
            let own = DataType::from_str_name(&format!(
                "TYPE_{}",
                data_type.name().replace("BYTES", "STRING")
            ));
            (name, own.unwrap_or_default().into(), shape)
        };
        let input = metadata.inputs.into_iter().map(parts).map(|(name, data_type, dims)| {
            ModelInput { name, data_type, dims, ..Default::default() }
        });
        let output = metadata.outputs.into_iter().map(parts).map(|(name, data_type, dims)| {
            ModelOutput { name, data_type, dims, ..Default::default() }
        });
        Ok(ModelConfig { input: input.collect(), output: output.collect(), ..Default::default() })
    };
    let answer = tokio::time::timeout(PATIENCE, ask).await;
    answer
        .map_err(|_| Error::unavailable(format!("it was silent for {PATIENCE:?}")))?
        .map_err(convert)
}

pub fn reconcile(draft: &mut Draft, theirs: ModelConfig) {
    // The other server reshapes for its model, and has the label files.
    let inputs =
        theirs.input.into_iter().map(|ModelInput { name, data_type, dims, optional, .. }| {
            ModelInput { name, data_type, dims, optional, ..Default::default() }
        });
    let outputs = theirs.output.into_iter().map(|ModelOutput { name, data_type, dims, .. }| {
        ModelOutput { name, data_type, dims, ..Default::default() }
    });
    let (inputs, outputs) = (Vec::from_iter(inputs), Vec::from_iter(outputs));
    let ours = draft.config.clone();
    let input = |input: &ModelInput| (input.name.clone(), input.data_type());
    let output = |output: &ModelOutput| (output.name.clone(), output.data_type());
    compare(draft, "input", ours.input.iter().map(input), inputs.iter().map(input).collect());
    compare(draft, "output", ours.output.iter().map(output), outputs.iter().map(output).collect());
    let config = &mut draft.config;
    if ours.input.is_empty() || ours.output.is_empty() {
        config.max_batch_size = theirs.max_batch_size;
    }
    if ours.input.is_empty() {
        config.input = inputs;
    }
    if ours.output.is_empty() {
        config.output = outputs;
    }
    config.model_transaction_policy = theirs.model_transaction_policy;
    config.scheduling_choice = None;
    config.model_warmup.clear();
}

fn compare(
    draft: &mut Draft,
    side: &str,
    ours: impl Iterator<Item = (String, DataType)>,
    theirs: Vec<(String, DataType)>,
) {
    for (at, (name, data_type)) in ours.enumerate() {
        let problem = match theirs.iter().find(|their| their.0 == name) {
            Some((_, their_type)) if *their_type == data_type => continue,
            Some((_, their_type)) => {
                format!("is {} there, not {}", their_type.as_str_name(), data_type.as_str_name())
            }
            None => format!(
                "is not there; {}",
                spelling::advice(&name, theirs.iter().map(|their| their.0.as_str()))
            ),
        };
        draft.error(
            &format!("{side}[{at}]"),
            format_args!("{side} '{name}' of the other server's model {problem}"),
        );
    }
}
