//! An encoder's input and output tensors, in its model config and in its responses.

use despina_base::spelling;
use despina_core::{NamedTensor, Response, config::ConfigDraft};
use despina_proto::{
    DataType::{self, TypeFp32, TypeInt32, TypeInvalid, TypeString, TypeUint32},
    ModelInput, ModelOutput,
};
use despina_tensor::{Result, Shape, Tensor};
use despina_text::{
    Encoding,
    encoding::{EncoderInput, EncoderPurpose},
};

/// The input tensors. A request has either the first two or the last three, so each is optional.
const INPUTS: [(&str, DataType); 5] = [
    ("text_input", TypeString),
    ("text_pair", TypeString),
    ("input_ids", TypeInt32),
    ("input_lengths", TypeInt32),
    ("token_type_ids", TypeInt32),
];

/// The name of the output that has the number of tokens in each input.
const TOKEN_COUNTS_OUTPUT: &str = "num_input_tokens";

/// Returns the name of the output that has the vectors.
fn vectors_output(purpose: EncoderPurpose) -> &'static str {
    match purpose {
        EncoderPurpose::Embeds => "embedding",
        EncoderPurpose::Scores => "score",
    }
}

/// Warns of each field of a config that has no effect on an encoder.
pub fn warn_of_unused_fields(draft: &mut ConfigDraft) {
    const BATCHES_ITSELF: &str = "one engine packs the texts of all requests";
    let config = draft.config.clone();
    let mut warn = |field: &str, reason: &str| {
        draft.warn(field, format_args!("'{field}' has no effect, because {reason}"));
    };
    if config.max_batch_size > 0 {
        warn("max_batch_size", BATCHES_ITSELF);
    }
    if config.scheduling_choice.is_some() {
        warn("dynamic_batching", BATCHES_ITSELF);
    }
    if !config.model_warmup.is_empty() {
        warn("model_warmup", "the model warms itself up");
    }
    if config.model_transaction_policy.is_some_and(|policy| policy.decoupled) {
        warn("model_transaction_policy", "a request gets one response");
    }
}

/// Checks the tensors that a config lists, and replaces them with all of the encoder's. Also clears
/// the config's batching, warm-up and transaction policy, which have no effect.
pub fn complete_config(draft: &mut ConfigDraft, encoding: &Encoding) {
    let vectors_name = vectors_output(encoding.purpose);
    let outputs = [(vectors_name, TypeFp32), (TOKEN_COUNTS_OUTPUT, TypeUint32)];
    let written = draft.config.clone();
    let listed = written.input.iter().map(|input| (input.name.as_str(), input.data_type()));
    check_listed_tensors(draft, "input", listed, &INPUTS);
    let listed = written.output.iter().map(|output| (output.name.as_str(), output.data_type()));
    check_listed_tensors(draft, "output", listed, &outputs);

    let optional_input = |(name, data_type): (&str, DataType)| ModelInput {
        name: name.to_owned(),
        data_type: data_type.into(),
        dims: vec![-1],
        optional: true,
        ..ModelInput::default()
    };
    let output = |(name, data_type): (&str, DataType), dims: Vec<i64>| ModelOutput {
        name: name.to_owned(),
        data_type: data_type.into(),
        dims,
        ..ModelOutput::default()
    };
    let [vectors, token_counts] = outputs;
    let config = &mut draft.config;
    config.input = INPUTS.map(optional_input).into();
    config.output =
        vec![output(vectors, vec![-1, encoding.dimensions as i64]), output(token_counts, vec![-1])];
    config.max_batch_size = 0;
    config.scheduling_choice = None;
    config.model_transaction_policy = None;
    config.model_warmup.clear();
}

/// Reports each listed tensor that is not among the `known` ones, or that has another type. `field`
/// is the config's field that lists them: `input` or `output`.
fn check_listed_tensors<'a>(
    draft: &mut ConfigDraft,
    field: &str,
    listed: impl Iterator<Item = (&'a str, DataType)>,
    known: &[(&'static str, DataType)],
) {
    for (index, (name, data_type)) in listed.enumerate() {
        let problem = match known.iter().find(|&&(known_name, _)| known_name == name) {
            // A config may leave the type out, which reads as `TypeInvalid`.
            Some(&(_, expected)) if data_type == expected || data_type == TypeInvalid => continue,
            Some(&(_, expected)) => {
                format!("is {}, not {}", expected.as_str_name(), data_type.as_str_name())
            }
            None => {
                let known_names = known.iter().map(|&(known_name, _)| known_name);
                format!("does not exist; {}", spelling::advice(name, known_names))
            }
        };
        draft.error(
            &format!("{field}[{index}]"),
            format_args!("this encoder's {field} '{name}' {problem}"),
        );
    }
}

/// Builds the response to a request. `vector_bytes` has the vector of each input, end to end.
pub fn response(
    inputs: &[EncoderInput],
    vector_bytes: Vec<u8>,
    encoding: &Encoding,
) -> Result<Response> {
    let shape = Shape::new([inputs.len(), encoding.dimensions])?;
    let vectors = Tensor::new(despina_tensor::DataType::Fp32, shape, vector_bytes)?;
    let token_counts = inputs.iter().map(|input| (input.tokens.len() as u32).to_le_bytes());
    let token_counts = Tensor::of_elements(despina_tensor::DataType::Uint32, token_counts)?;
    let outputs = vec![
        NamedTensor { name: vectors_output(encoding.purpose).into(), tensor: vectors },
        NamedTensor { name: TOKEN_COUNTS_OUTPUT.into(), tensor: token_counts },
    ];
    Ok(Response { outputs, ..Response::default() })
}
