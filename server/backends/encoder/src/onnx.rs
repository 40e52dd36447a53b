//! Uses an ONNX export as a model's transformer: chooses its output, and fills in its inputs.

use despina_base::spelling;
use despina_core::{
    Name, NamedTensor, RequestedOutput,
    scheduler::{TensorFunction, call_catching_panics},
};
use despina_models::encoder::EncoderSpec;
use despina_onnx::OnnxExport;
use despina_tensor::{DataType, Error, Quoted, Result, Shape, Tensor};
use despina_text::{ModelIdentity, encoding::EncoderInput};
use serde_json::Value;

/// The inputs that an export may require.
const KNOWN_INPUTS: [&str; 4] = ["input_ids", "attention_mask", "token_type_ids", "position_ids"];
/// The output of a classifier.
const LOGITS: &str = "logits";
/// The output of an export that includes the modules of sentence-transformers.
const SENTENCE_EMBEDDING: &str = "sentence_embedding";

/// An ONNX export, with what we have learned about how to call it.
pub struct OnnxTransformer {
    export: OnnxExport,
    /// The name and the type of each input that the export requires.
    inputs: Vec<(Name, DataType)>,
    /// The name of the only output that is computed.
    output: Name,
    /// Whether the output has one row in all, and not a row for each token.
    pub is_pooled: bool,
    /// The number of values in a row of the output.
    pub output_size: usize,
    /// The value of `position_ids` for the first token.
    first_position: usize,
}

impl OnnxTransformer {
    /// Checks the export's inputs and chooses its output. `config` is the model's config.json, and
    /// `has_pooling` says whether the model's files or settings name a pooling mode.
    pub fn new(export: OnnxExport, config: &Value, has_pooling: bool) -> Result<Self> {
        let inputs = export.inputs().map(|(name, data_type)| check_input(name, data_type));
        let inputs = inputs.collect::<Result<_>>()?;
        let candidates = export.outputs().filter_map(|(name, dims)| {
            output_priority(name, dims.len(), has_pooling).map(|priority| (priority, (name, dims)))
        });
        let Some((_, (output, dims))) = candidates.min_by_key(|&(priority, _)| priority) else {
            return Err(Error::unsupported(
                "it has no FP32 output with a text's states, its embedding or its logits",
            ));
        };
        Ok(Self {
            inputs,
            output: output.into(),
            is_pooled: dims.len() == 2 || [LOGITS, SENTENCE_EMBEDDING].contains(&output),
            output_size: output_size(output, dims, config)?,
            first_position: EncoderSpec::from_config(config)
                .map_or(0, |spec| spec.first_position()),
            export,
        })
    }

    /// Returns whether the chosen output is a classifier's logits.
    pub fn outputs_logits(&self) -> bool {
        self.output == LOGITS
    }

    pub fn weight_bytes(&self) -> usize {
        self.export.byte_size()
    }

    /// Returns a hash of the export and of how it is called. Call this before [`Self::start`].
    pub fn identity(&self) -> Result<ModelIdentity> {
        Ok(ModelIdentity::of("onnx")
            .with(&self.export.digest()?)
            .with(self.output.as_bytes())
            .with(&(self.first_position as u64).to_le_bytes()))
    }

    /// Loads the export. Returns the name of the engine, and the instance to pass to [`Self::run`].
    pub fn start(&self) -> Result<(String, Box<dyn TensorFunction>)> {
        self.export.start(&self.output)
    }

    /// Runs one input, and returns the rows of the output end to end. An input runs alone because
    /// padding would cost more than batching saves.
    pub fn run(&self, instance: &mut dyn TensorFunction, input: &EncoderInput) -> Result<Vec<f32>> {
        let tensors =
            self.inputs.iter().map(|(name, data_type)| self.input_tensor(name, *data_type, input));
        let mut tensors = tensors.collect::<Result<Vec<_>>>()?;
        let requested = [RequestedOutput { name: self.output.clone(), ..Default::default() }];
        let outputs = call_catching_panics(instance, &mut tensors, &requested)?;

        let bytes =
            outputs.first().map(|output| output.tensor.buffer().to_bytes()).unwrap_or_default();
        let values: Vec<f32> =
            bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)).collect();
        let token_count = input.tokens.len();
        let row_count = if self.is_pooled { 1 } else { token_count };
        if values.len() != self.output_size * row_count {
            return Err(Error::internal(format!(
                "output '{}' has {} values for {token_count} tokens, in rows of {}",
                self.output,
                values.len(),
                self.output_size
            )));
        }
        Ok(values)
    }

    /// Builds one of the [`KNOWN_INPUTS`], with the shape `[1, tokens]`.
    fn input_tensor(
        &self,
        name: &Name,
        data_type: DataType,
        input: &EncoderInput,
    ) -> Result<NamedTensor> {
        let value_at = |index: usize| match name.as_str() {
            "input_ids" => input.tokens[index],
            "token_type_ids" => input.types[index].into(),
            "position_ids" => (self.first_position + index) as u32,
            // This is `attention_mask`, which hides nothing, since there is no padding.
            _ => 1,
        };
        let token_count = input.tokens.len();
        // In little-endian order, an INT32 is the first half of the INT64 with the same value.
        let element_size = data_type.byte_size().unwrap_or(0);
        let bytes: Vec<u8> = (0..token_count)
            .flat_map(|index| {
                u64::from(value_at(index)).to_le_bytes().into_iter().take(element_size)
            })
            .collect();
        let tensor = Tensor::new(data_type, Shape::new([1, token_count])?, bytes)?;
        Ok(NamedTensor { name: name.clone(), tensor })
    }
}

/// Refuses an input that we could not fill in.
fn check_input(name: &str, data_type: Option<DataType>) -> Result<(Name, DataType)> {
    match data_type {
        Some(data_type @ (DataType::Int64 | DataType::Int32)) if KNOWN_INPUTS.contains(&name) => {
            Ok((name.into(), data_type))
        }
        _ => Err(Error::unsupported(format!(
            "input {} is not supported; an encoder's are INT64 or INT32, and among {}",
            Quoted(name),
            spelling::list(KNOWN_INPUTS)
        ))),
    }
}

/// Returns how good a choice an output is, where 0 is the best, or `None` if it is of no use.
///
/// `rank` is the number of the output's dimensions: 3 if it has a row for each token, 2 if it is
/// pooled, and 0 if the export states no shape.
fn output_priority(name: &str, rank: usize, has_pooling: bool) -> Option<u8> {
    match (name, rank) {
        // These logits are for each token, and not for the input as a whole.
        (LOGITS, 3) => None,
        // A pooling mode needs the hidden states.
        (_, 3) if has_pooling => Some(0),
        (SENTENCE_EMBEDDING, _) => Some(1),
        (LOGITS, _) => Some(2),
        (_, 0 | 3) => Some(3),
        (_, 2) => Some(4),
        _ => None,
    }
}

/// Returns the size of an output's last dimension, from the export or else from config.json.
fn output_size(output: &str, dims: &[i64], config: &Value) -> Result<usize> {
    let from_export = dims.last().and_then(|&size| usize::try_from(size).ok());
    let from_config = match output {
        LOGITS => config["id2label"].as_object().map(|labels| labels.len()),
        _ => config["hidden_size"].as_u64().map(|size| size as usize),
    };
    from_export.or(from_config).filter(|&size| size > 0).ok_or_else(|| {
        Error::invalid(format!(
            "the size of output '{output}' is not stated; put the model's config.json beside it"
        ))
    })
}
