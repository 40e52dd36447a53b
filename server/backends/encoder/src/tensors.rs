//! The model's inputs and outputs.

use despina_core::{config::Draft, spelling};
use despina_proto::{DataType, DataType::*, ModelInput, ModelOutput};
use despina_text::{Encoding, encoding::Purpose};

const INPUTS: [(&str, DataType); 5] = [
    ("text_input", TypeString),
    ("text_pair", TypeString),
    ("input_ids", TypeInt32),
    ("input_lengths", TypeInt32),
    ("token_type_ids", TypeInt32),
];

pub const COUNTS: &str = "num_input_tokens";

/// Notes what a config asks for that an encoder cannot have.
pub fn check(draft: &mut Draft) {
    let config = draft.config.clone();
    let instances: i32 = config.instance_group.iter().map(|group| group.count).sum();
    let batches = "one engine packs the texts of all requests";
    let unused = [
        ("max_batch_size", config.max_batch_size > 0, batches),
        ("dynamic_batching", config.scheduling_choice.is_some(), batches),
        ("instance_group", instances > 1, batches),
        ("model_warmup", !config.model_warmup.is_empty(), "the model warms itself up"),
        (
            "model_transaction_policy",
            config.model_transaction_policy.is_some_and(|it| it.decoupled),
            "a request gets one response",
        ),
    ];
    for (field, _, why) in unused.into_iter().filter(|unused| unused.1) {
        draft.warn(field, format_args!("'{field}' has no effect, because {why}"));
    }
}

/// The vectors' name.
pub fn output(purpose: Purpose) -> &'static str {
    if purpose == Purpose::Embeds { "embedding" } else { "score" }
}

pub fn complete(draft: &mut Draft, encoding: &Encoding) {
    let (written, outputs) =
        (draft.config.clone(), [(output(encoding.purpose), TypeFp32), (COUNTS, TypeUint32)]);
    let inputs = written.input.iter().map(|it| ("input", &it.name, it.data_type(), &INPUTS[..]));
    let listed = written.output.iter().map(|it| ("output", &it.name, it.data_type(), &outputs[..]));
    for (at, (side, name, data_type, known)) in inputs.enumerate().chain(listed.enumerate()) {
        let problem = match known.iter().find(|known| known.0 == name) {
            Some(known) if [known.1, TypeInvalid].contains(&data_type) => continue,
            Some(known) => format!("is {}, not {}", known.1.as_str_name(), data_type.as_str_name()),
            None => format!(
                "does not exist; {}",
                spelling::advice(name, known.iter().map(|known| known.0))
            ),
        };
        draft.error(
            &format!("{side}[{at}]"),
            format_args!("this encoder's {side} '{name}' {problem}"),
        );
    }
    let input = |(name, data_type): (&str, DataType)| ModelInput {
        name: name.to_owned(),
        data_type: data_type.into(),
        dims: vec![-1],
        optional: true,
        ..ModelInput::default()
    };
    let output = |((name, data_type), dims): ((&str, DataType), Vec<i64>)| ModelOutput {
        name: name.to_owned(),
        data_type: data_type.into(),
        dims,
        ..ModelOutput::default()
    };
    let config = &mut draft.config;
    config.input = INPUTS.map(input).into();
    config.output = outputs
        .into_iter()
        .zip([vec![-1, encoding.dimensions as i64], vec![-1]])
        .map(output)
        .collect();
    (config.max_batch_size, config.scheduling_choice, config.model_transaction_policy) =
        (0, None, None);
    config.model_warmup.clear();
}
