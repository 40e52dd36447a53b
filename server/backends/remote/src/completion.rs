//! Completes a config from the other server's, or checks it against that.

use std::time::Duration;

use despina_client::{Client, ErrorKind, TensorMetadata};
use despina_core::{Signature, TensorSpec, config::Draft, spelling};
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
    let is_language_model = inputs.iter().any(|input| input.name == "text_input")
        && outputs.iter().any(|output| output.name == "text_output");
    let is_whole = !ours.input.is_empty() && !ours.output.is_empty();
    let own_batch = if is_whole { ours.max_batch_size } else { theirs.max_batch_size };
    let shape = |batch: i32, dims: &[i64]| [&[-1][..usize::from(batch > 0)], dims].concat();
    let input =
        |batch| move |it: &ModelInput| (it.name.clone(), it.data_type(), shape(batch, &it.dims));
    let output =
        |batch| move |it: &ModelOutput| (it.name.clone(), it.data_type(), shape(batch, &it.dims));
    let their_batch = theirs.max_batch_size;
    compare(
        draft,
        "input",
        ours.input.iter().map(input(own_batch)),
        inputs.iter().map(input(their_batch)).collect(),
    );
    compare(
        draft,
        "output",
        ours.output.iter().map(output(own_batch)),
        outputs.iter().map(output(their_batch)).collect(),
    );
    let config = &mut draft.config;
    config.max_batch_size = if is_language_model { their_batch } else { own_batch };
    // OpenAI's connector and /generate tell from a language model's tensors what it can do, so it
    // has them all, whichever its config lists.
    if ours.input.is_empty() || is_language_model {
        config.input = inputs;
    }
    if ours.output.is_empty() || is_language_model {
        let listed = |output: ModelOutput| {
            let own = ours.output.iter().find(|own| own.name == output.name);
            let label_filename = own.map(|own| own.label_filename.clone()).unwrap_or_default();
            ModelOutput { label_filename, ..output }
        };
        config.output = outputs.into_iter().map(listed).collect();
    }
    config.model_transaction_policy = theirs.model_transaction_policy;
    config.scheduling_choice = None;
    config.model_warmup.clear();
}

/// The tensors of the other server's model that a config does not list.
pub fn unlisted(ours: &Signature, theirs: &ModelConfig) -> Vec<String> {
    let lacks = |specs: &[TensorSpec], name: &str| specs.iter().all(|spec| spec.name != name);
    let inputs = theirs.input.iter().map(|input| &input.name);
    let outputs = theirs.output.iter().map(|output| &output.name);
    (inputs.filter(|name| lacks(ours.inputs(), name)))
        .chain(outputs.filter(|name| lacks(ours.outputs(), name)))
        .cloned()
        .collect()
}

fn compare(
    draft: &mut Draft,
    side: &str,
    ours: impl Iterator<Item = (String, DataType, Vec<i64>)>,
    theirs: Vec<(String, DataType, Vec<i64>)>,
) {
    let fits = |(own, other): (&i64, &i64)| own == other || *own == -1 || *other == -1;
    for (at, (name, data_type, shape)) in ours.enumerate() {
        let problem = match theirs.iter().find(|their| their.0 == name) {
            Some((_, their_type, _)) if *their_type != data_type => {
                format!("is {} there, not {}", their_type.as_str_name(), data_type.as_str_name())
            }
            Some((.., other))
                if other.len() == shape.len() && shape.iter().zip(other).all(fits) =>
            {
                continue;
            }
            Some((.., other)) => format!("has shape {other:?} there, not {shape:?}"),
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
