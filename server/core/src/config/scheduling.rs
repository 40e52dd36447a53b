//! Sequences and ragged batches: the rules for their fields, and the tensors that they add.

use std::collections::HashSet;

use despina_proto::{
    DataType::{self, *},
    ModelConfig, ModelSequenceBatching,
    model_config::SchedulingChoice,
    model_sequence_batching::{
        Control, State, StrategyChoice, control::Kind, initial_state::StateData,
    },
};

use super::{Draft, validate::inside_folder};

/// A tensor of the model's that is not among the config's inputs or outputs.
pub struct Implicit {
    pub name: String,
    pub data_type: DataType,
    /// The field that calls for it.
    pub path: String,
}

pub fn sequence_batching(config: &ModelConfig) -> Option<&ModelSequenceBatching> {
    match &config.scheduling_choice {
        Some(SchedulingChoice::SequenceBatching(batching)) => Some(batching),
        _ => None,
    }
}

/// Controls, states and `batch_input`s.
pub fn implicit_inputs(config: &ModelConfig) -> Vec<Implicit> {
    let mut found = Vec::new();
    let mut add = |name: &String, data_type, path| {
        found.push(Implicit { name: name.clone(), data_type, path })
    };
    if let Some(batching) = sequence_batching(config) {
        for (at, input) in batching.control_input.iter().enumerate() {
            let data_type = input.control.first().map_or(TypeInvalid, control_type);
            add(&input.name, data_type, format!("sequence_batching.control_input[{at}]"));
        }
        for (at, state) in batching.state.iter().enumerate() {
            add(&state.input_name, state.data_type(), format!("sequence_batching.state[{at}]"));
        }
    }
    for (at, input) in config.batch_input.iter().enumerate() {
        input
            .target_name
            .iter()
            .for_each(|it| add(it, input.data_type(), format!("batch_input[{at}]")));
    }
    found
}

/// The next states. The config may list one as an output too.
pub fn implicit_outputs(config: &ModelConfig) -> Vec<Implicit> {
    let states = sequence_batching(config).into_iter().flat_map(|it| it.state.iter().enumerate());
    let output = |(at, state): (usize, &State)| {
        let path = format!("sequence_batching.state[{at}]");
        Implicit { name: state.output_name.clone(), data_type: state.data_type(), path }
    };
    states.map(output).collect()
}

/// The tensors that a batch holds end to end, and not row by row.
pub fn ragged_names(config: &ModelConfig) -> HashSet<&str> {
    if config.max_batch_size <= 0 {
        return HashSet::new();
    }
    let inputs = config.input.iter().filter(|input| input.allow_ragged_batch);
    let outputs = config.batch_output.iter().flat_map(|output| &output.target_name);
    inputs.map(|input| &input.name).chain(outputs).map(String::as_str).collect()
}

fn control_type(control: &Control) -> DataType {
    match (
        &control.int32_false_true[..],
        &control.fp32_false_true[..],
        &control.bool_false_true[..],
    ) {
        ([], [], []) if control.kind() == Kind::ControlSequenceCorrid => control.data_type(),
        _ if control.kind() == Kind::ControlSequenceCorrid => TypeInvalid,
        ([_, _], [], []) => TypeInt32,
        ([], [_, _], []) => TypeFp32,
        ([], [], [_, _]) => TypeBool,
        _ => TypeInvalid,
    }
}

pub(super) fn check(draft: &mut Draft) {
    let config = draft.config.clone();
    let mut names = HashSet::<_>::from_iter(config.input.iter().map(|input| input.name.clone()));
    for Implicit { name, path, .. } in implicit_inputs(&config) {
        if name.is_empty() || !names.insert(name.clone()) {
            let message = format_args!(
                "the server supplies '{name}', so it needs a name that no other input has"
            );
            draft.error(&path, message);
        }
    }
    sequence_batching(&config).into_iter().for_each(|it| sequences(draft, it));
    let input_names = HashSet::<&String>::from_iter(config.input.iter().map(|it| &it.name));
    let output_names = HashSet::<&String>::from_iter(config.output.iter().map(|it| &it.name));
    let inputs =
        config.batch_input.iter().enumerate().map(|(at, it)| ("input", at, &it.source_input));
    let outputs =
        config.batch_output.iter().enumerate().map(|(at, it)| ("output", at, &it.source_input));
    for (side, at, sources) in inputs.chain(outputs) {
        let known = || config.input.iter().map(|input| input.name.as_str());
        let problem = match &sources[..] {
            _ if config.max_batch_size == 0 => "needs a max_batch_size above 0".to_owned(),
            [source] if input_names.contains(source) => continue,
            [source] => format!(
                "reads '{source}', which is not an input; {}",
                draft.advice(source, known())
            ),
            _ => "needs exactly one source_input".to_owned(),
        };
        draft.error(&format!("batch_{side}[{at}]"), format_args!("batch_{side} {problem}"));
    }
    for (at, input) in config.batch_input.iter().enumerate() {
        if ![TypeInt32, TypeInt64, TypeFp32].contains(&input.data_type()) {
            let message = "batch_input needs a data_type of TYPE_INT32, TYPE_INT64 or TYPE_FP32";
            draft.error(&format!("batch_input[{at}]"), message);
        }
    }
    for (at, output) in config.batch_output.iter().enumerate() {
        for name in output.target_name.iter().filter(|name| !output_names.contains(name)) {
            let advice = draft.advice(name, config.output.iter().map(|it| it.name.as_str()));
            let message =
                format_args!("batch_output names '{name}', which is not an output; {advice}");
            draft.error(&format!("batch_output[{at}]"), message);
        }
    }
}

fn sequences(draft: &mut Draft, batching: &ModelSequenceBatching) {
    let mut kinds = HashSet::new();
    for (at, input) in batching.control_input.iter().enumerate() {
        const IDS: [DataType; 5] = [TypeUint64, TypeInt64, TypeUint32, TypeInt32, TypeString];
        let problem = match &input.control[..] {
            [control] if !kinds.insert(control.kind) => "has the kind of an earlier one; remove it",
            [control] if control.kind() == Kind::ControlSequenceCorrid => {
                match IDS.contains(&control_type(control)) {
                    true => continue,
                    false => "needs only a data_type: TYPE_STRING, or an integer of 32 or 64 bits",
                }
            }
            [control] if control_type(control) != TypeInvalid => continue,
            [_] => {
                "needs two values in one of int32_false_true, fp32_false_true and bool_false_true"
            }
            _ => "needs exactly one control",
        };
        let path = format!("sequence_batching.control_input[{at}]");
        draft.error(&path, format_args!("control input '{}' {problem}", input.name));
    }
    for (at, state) in batching.state.iter().enumerate() {
        let path = format!("sequence_batching.state[{at}]");
        let fits = |dims: &[i64]| {
            dims.len() == state.dims.len()
                && dims
                    .iter()
                    .zip(&state.dims)
                    .all(|(&dim, &want)| dim >= 0 && (want == -1 || want == dim))
        };
        if state.use_growable_memory || state.use_same_buffer_for_input_output {
            draft.warn(
                &path,
                "use_growable_memory and use_same_buffer_for_input_output have no effect",
            );
        }
        if let Some(StateData::DataFile(file)) =
            state.initial_state.first().and_then(|it| it.state_data.as_ref())
        {
            inside_folder(draft, &path, file);
        }
        let problem = match &state.initial_state[..] {
            _ if state.output_name.is_empty() || state.data_type() == TypeInvalid => {
                "needs an output_name and a data_type"
            }
            _ if state.dims.iter().any(|&dim| dim < -1) => "needs dims of -1 or more",
            [] => continue,
            [it] if it.data_type != state.data_type || !fits(&it.dims) => {
                "needs an initial_state of its own data_type, with dims that fit its own and no -1"
            }
            [it] if it.state_data.is_none() => {
                "needs zero_data or a data_file in its initial_state"
            }
            [_] => continue,
            _ => "may have only one initial_state",
        };
        draft.error(&path, format_args!("state '{}' {problem}", state.input_name));
    }
    let rows = draft.config.max_batch_size.max(1);
    match &batching.strategy_choice {
        Some(StrategyChoice::Direct(it)) if !(0.0..=1.0).contains(&it.minimum_slot_utilization) => {
            draft.error("sequence_batching.direct", "minimum_slot_utilization must be from 0 to 1");
        }
        Some(StrategyChoice::Oldest(it))
            if it.preferred_batch_size.iter().any(|it| !(1..=rows).contains(it)) =>
        {
            let message = format_args!(
                "preferred_batch_size must be from 1 to max_batch_size, which is {rows}"
            );
            draft.error("sequence_batching.oldest.preferred_batch_size", message);
        }
        _ => {}
    }
}
