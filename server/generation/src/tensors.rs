//! A language model's inputs and outputs: those of Triton's vLLM backend, then those of its TensorRT-LLM
//! ensemble, and token ids.

use despina_base::spelling;
use despina_core::config::ConfigDraft;
use despina_proto::{
    DataType, DataType::*, ModelConfig, ModelInput, ModelOutput, ModelTransactionPolicy,
};

/// A tensor's name, data type and dimensions.
type Spec = (&'static str, DataType, &'static [i64]);

const ONE: &[i64] = &[1];
const ANY: &[i64] = &[-1];

const INPUTS: [Spec; 32] = [
    ("text_input", TypeString, ONE),
    ("sampling_parameters", TypeString, ONE),
    ("image", TypeString, ANY),
    ("stream", TypeBool, ONE),
    ("exclude_input_in_output", TypeBool, ONE),
    ("return_finish_reason", TypeBool, ONE),
    ("return_cumulative_logprob", TypeBool, ONE),
    ("return_logprobs", TypeBool, ONE),
    ("return_num_input_tokens", TypeBool, ONE),
    ("return_num_output_tokens", TypeBool, ONE),
    ("max_tokens", TypeInt32, ONE),
    ("min_tokens", TypeInt32, ONE),
    ("min_length", TypeInt32, ONE),
    ("stop_words", TypeString, ANY),
    ("bad_words", TypeString, ANY),
    ("end_id", TypeInt32, ONE),
    ("pad_id", TypeInt32, ONE),
    ("beam_width", TypeInt32, ONE),
    ("num_return_sequences", TypeInt32, ONE),
    ("top_k", TypeInt32, ONE),
    ("top_p", TypeFp32, ONE),
    ("temperature", TypeFp32, ONE),
    ("length_penalty", TypeFp32, ONE),
    ("repetition_penalty", TypeFp32, ONE),
    ("presence_penalty", TypeFp32, ONE),
    ("frequency_penalty", TypeFp32, ONE),
    ("seed", TypeUint64, ONE),
    ("random_seed", TypeUint64, ONE),
    ("input_ids", TypeInt32, ANY),
    ("return_output_ids", TypeBool, ONE),
    ("return_num_cached_tokens", TypeBool, ONE),
    ("add_special_tokens", TypeBool, ONE),
];

const OUTPUTS: [Spec; 9] = [
    ("text_output", TypeString, ANY),
    ("finish_reason", TypeString, ANY),
    ("cumulative_logprob", TypeFp32, ANY),
    ("logprobs", TypeString, ANY),
    ("num_input_tokens", TypeUint32, ONE),
    ("num_output_tokens", TypeUint32, ANY),
    ("output_ids", TypeInt32, &[-1, -1]),
    ("num_cached_tokens", TypeUint32, ONE),
    ("prompt_logprobs", TypeString, ONE),
];

/// Notes on the draft what its config asks for that a language model cannot have.
pub fn check(draft: &mut ConfigDraft) {
    let config = draft.config.clone();
    let inputs = config.input.iter().map(|input| (&input.name, input.data_type()));
    let outputs = config.output.iter().map(|output| (&output.name, output.data_type()));
    check_side(draft, "input", inputs, &INPUTS);
    check_side(draft, "output", outputs, &OUTPUTS);
    let batches = "one engine batches all requests, a token at a time";
    let unused = [
        ("max_batch_size", config.max_batch_size > 0, batches),
        ("dynamic_batching", config.scheduling_choice.is_some(), batches),
        ("model_warmup", !config.model_warmup.is_empty(), "the model warms itself up"),
        (
            "model_transaction_policy",
            config.model_transaction_policy.is_some_and(|policy| !policy.decoupled),
            "the model is always decoupled",
        ),
    ];
    for (field, is_set, why) in unused {
        if is_set {
            draft.warn(field, format_args!("'{field}' has no effect, because {why}"));
        }
    }
}

/// Notes each listed tensor that a language model lacks, or has with another type. `side` is
/// "input" or "output".
fn check_side<'a>(
    draft: &mut ConfigDraft,
    side: &str,
    listed: impl Iterator<Item = (&'a String, DataType)>,
    specs: &[Spec],
) {
    for (at, (name, data_type)) in listed.enumerate() {
        let problem = match specs.iter().find(|(known, ..)| known == name) {
            // A config that leaves out `data_type` has TYPE_INVALID.
            Some((_, own, _)) if *own == data_type || data_type == TypeInvalid => continue,
            Some((_, own, _)) => {
                format!("is {}, not {}", own.as_str_name(), data_type.as_str_name())
            }
            None => format!(
                "does not exist; {}",
                spelling::advice(name, specs.iter().map(|(known, ..)| *known))
            ),
        };
        draft.error(
            &format!("{side}[{at}]"),
            format_args!("a language model's {side} '{name}' {problem}"),
        );
    }
}

/// Replaces the config's tensors and scheduling with those that every language model has.
pub fn complete(config: &mut ModelConfig) {
    let input = |(name, data_type, dims): Spec| ModelInput {
        name: name.to_owned(),
        data_type: data_type.into(),
        dims: dims.to_vec(),
        // Even `text_input` is optional, since `input_ids` can take its place.
        optional: true,
        ..ModelInput::default()
    };
    let output = |(name, data_type, dims): Spec| ModelOutput {
        name: name.to_owned(),
        data_type: data_type.into(),
        dims: dims.to_vec(),
        ..ModelOutput::default()
    };
    config.input = INPUTS.map(input).into();
    config.output = OUTPUTS.map(output).into();
    config.max_batch_size = 0;
    config.scheduling_choice = None;
    config.model_warmup.clear();
    config.model_transaction_policy = Some(ModelTransactionPolicy { decoupled: true });
}
