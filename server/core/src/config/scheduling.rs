//! Sequence batching and ragged batching: the rules for their fields, and the tensors that they add to
//! a model.

use std::collections::HashSet;

use despina_proto::{
    DataType::{self, *},
    ModelConfig, ModelSequenceBatching,
    model_config::SchedulingChoice,
    model_sequence_batching::{
        Control, ControlInput, State, StrategyChoice, control::Kind, initial_state::StateData,
    },
};

use super::{ConfigDraft, paths::check_inside_folder};

/// The data types that a sequence's id may have.
const SEQUENCE_ID_TYPES: [DataType; 5] = [TypeUint64, TypeInt64, TypeUint32, TypeInt32, TypeString];

/// A tensor that the server gives to the model, or takes from it, and that no client sees.
pub struct ImplicitTensor {
    pub name: String,
    pub data_type: DataType,
    /// The path of the config field that calls for the tensor.
    pub path: String,
}

pub fn sequence_batching(config: &ModelConfig) -> Option<&ModelSequenceBatching> {
    match &config.scheduling_choice {
        Some(SchedulingChoice::SequenceBatching(batching)) => Some(batching),
        _ => None,
    }
}

/// Returns the inputs that the server supplies: a sequence's controls and states, and each `batch_input`.
pub fn implicit_inputs(config: &ModelConfig) -> Vec<ImplicitTensor> {
    let mut inputs = Vec::new();
    let mut add = |name: &String, data_type, path| {
        inputs.push(ImplicitTensor { name: name.clone(), data_type, path })
    };
    if let Some(batching) = sequence_batching(config) {
        for (index, input) in batching.control_input.iter().enumerate() {
            let data_type = input.control.first().map_or(TypeInvalid, control_data_type);
            add(&input.name, data_type, format!("sequence_batching.control_input[{index}]"));
        }
        for (index, state) in batching.state.iter().enumerate() {
            add(&state.input_name, state.data_type(), format!("sequence_batching.state[{index}]"));
        }
    }
    for (index, input) in config.batch_input.iter().enumerate() {
        for name in &input.target_name {
            add(name, input.data_type(), format!("batch_input[{index}]"));
        }
    }
    inputs
}

/// Returns the outputs that hold a sequence's next states. The config may list one as an ordinary output
/// too.
pub fn implicit_outputs(config: &ModelConfig) -> Vec<ImplicitTensor> {
    let Some(batching) = sequence_batching(config) else { return Vec::new() };
    let output = |(index, state): (usize, &State)| {
        let path = format!("sequence_batching.state[{index}]");
        ImplicitTensor { name: state.output_name.clone(), data_type: state.data_type(), path }
    };
    batching.state.iter().enumerate().map(output).collect()
}

/// Returns the names of the tensors that a batch holds end to end, and not row by row.
pub fn ragged_names(config: &ModelConfig) -> HashSet<&str> {
    if config.max_batch_size <= 0 {
        return HashSet::new();
    }
    let inputs = config.input.iter().filter(|input| input.allow_ragged_batch);
    let outputs = config.batch_output.iter().flat_map(|output| &output.target_name);
    inputs.map(|input| &input.name).chain(outputs).map(String::as_str).collect()
}

/// Returns the data type of a control's tensor, or TYPE_INVALID if the control is malformed.
///
/// The control for a sequence's id states its type. Any other is a flag, whose type follows from which of
/// three lists holds its values for false and true.
fn control_data_type(control: &Control) -> DataType {
    let value_counts = (
        control.int32_false_true.len(),
        control.fp32_false_true.len(),
        control.bool_false_true.len(),
    );
    if control.kind() == Kind::ControlSequenceCorrid {
        return if value_counts == (0, 0, 0) { control.data_type() } else { TypeInvalid };
    }
    match value_counts {
        (2, 0, 0) => TypeInt32,
        (0, 2, 0) => TypeFp32,
        (0, 0, 2) => TypeBool,
        _ => TypeInvalid,
    }
}

/// Reports the faults in `sequence_batching`, `batch_input` and `batch_output`.
pub(super) fn check(draft: &mut ConfigDraft) {
    let config = draft.config.clone();
    let mut names: HashSet<String> = config.input.iter().map(|input| input.name.clone()).collect();
    for ImplicitTensor { name, path, .. } in implicit_inputs(&config) {
        if name.is_empty() || !names.insert(name.clone()) {
            let message = format_args!(
                "the server supplies '{name}', so it needs a name that no other input has"
            );
            draft.error(&path, message);
        }
    }
    if let Some(batching) = sequence_batching(&config) {
        check_sequence_batching(draft, batching);
    }
    check_batch_sources(draft, &config);
    check_batch_targets(draft, &config);
}

/// Checks that each `batch_input` and `batch_output` is derived from one of the model's inputs.
fn check_batch_sources(draft: &mut ConfigDraft, config: &ModelConfig) {
    let input_names = || config.input.iter().map(|input| input.name.as_str());
    let known_inputs: HashSet<&str> = input_names().collect();
    let mut check_sources = |field: &str, index: usize, sources: &[String]| {
        let problem = match sources {
            _ if config.max_batch_size == 0 => "needs a max_batch_size above 0".to_owned(),
            [source] if known_inputs.contains(source.as_str()) => return,
            [source] => {
                let advice = draft.advice(source, input_names());
                format!("reads '{source}', which is not an input; {advice}")
            }
            _ => "needs exactly one source_input".to_owned(),
        };
        draft.error(&format!("{field}[{index}]"), format_args!("{field} {problem}"));
    };
    for (index, input) in config.batch_input.iter().enumerate() {
        check_sources("batch_input", index, &input.source_input);
    }
    for (index, output) in config.batch_output.iter().enumerate() {
        check_sources("batch_output", index, &output.source_input);
    }
}

/// Checks the data type of each `batch_input`, and the outputs that each `batch_output` names.
fn check_batch_targets(draft: &mut ConfigDraft, config: &ModelConfig) {
    for (index, input) in config.batch_input.iter().enumerate() {
        if ![TypeInt32, TypeInt64, TypeFp32].contains(&input.data_type()) {
            let message = "batch_input needs a data_type of TYPE_INT32, TYPE_INT64 or TYPE_FP32";
            draft.error(&format!("batch_input[{index}]"), message);
        }
    }
    let output_names = || config.output.iter().map(|output| output.name.as_str());
    let known_outputs: HashSet<&str> = output_names().collect();
    for (index, output) in config.batch_output.iter().enumerate() {
        for name in output.target_name.iter().filter(|name| !known_outputs.contains(name.as_str()))
        {
            let advice = draft.advice(name, output_names());
            let message =
                format_args!("batch_output names '{name}', which is not an output; {advice}");
            draft.error(&format!("batch_output[{index}]"), message);
        }
    }
}

fn check_sequence_batching(draft: &mut ConfigDraft, batching: &ModelSequenceBatching) {
    let mut seen_kinds = HashSet::new();
    for (index, input) in batching.control_input.iter().enumerate() {
        if let Some(problem) = control_problem(input, &mut seen_kinds) {
            let path = format!("sequence_batching.control_input[{index}]");
            draft.error(&path, format_args!("control input '{}' {problem}", input.name));
        }
    }
    for (index, state) in batching.state.iter().enumerate() {
        let path = format!("sequence_batching.state[{index}]");
        if state.use_growable_memory || state.use_same_buffer_for_input_output {
            draft.warn(
                &path,
                "use_growable_memory and use_same_buffer_for_input_output have no effect",
            );
        }
        if let Some(initial) = state.initial_state.first()
            && let Some(StateData::DataFile(file)) = &initial.state_data
        {
            check_inside_folder(draft, &path, file);
        }
        if let Some(problem) = state_problem(state) {
            draft.error(&path, format_args!("state '{}' {problem}", state.input_name));
        }
    }
    let max_rows = draft.config.max_batch_size.max(1);
    match &batching.strategy_choice {
        Some(StrategyChoice::Direct(direct))
            if !(0.0..=1.0).contains(&direct.minimum_slot_utilization) =>
        {
            draft.error("sequence_batching.direct", "minimum_slot_utilization must be from 0 to 1");
        }
        Some(StrategyChoice::Oldest(oldest))
            if oldest.preferred_batch_size.iter().any(|size| !(1..=max_rows).contains(size)) =>
        {
            let message = format_args!(
                "preferred_batch_size must be from 1 to max_batch_size, which is {max_rows}"
            );
            draft.error("sequence_batching.oldest.preferred_batch_size", message);
        }
        _ => {}
    }
}

/// Returns what is wrong with a control input, if anything, and adds its kind to `seen_kinds`.
fn control_problem(input: &ControlInput, seen_kinds: &mut HashSet<i32>) -> Option<&'static str> {
    let [control] = &input.control[..] else { return Some("needs exactly one control") };
    if !seen_kinds.insert(control.kind) {
        return Some("has the kind of an earlier one; remove it");
    }
    let data_type = control_data_type(control);
    if control.kind() == Kind::ControlSequenceCorrid && !SEQUENCE_ID_TYPES.contains(&data_type) {
        return Some("needs only a data_type: TYPE_STRING, or an integer of 32 or 64 bits");
    }
    if data_type == TypeInvalid {
        return Some(
            "needs two values in one of int32_false_true, fp32_false_true and bool_false_true",
        );
    }
    None
}

/// Returns what is wrong with a sequence's state, if anything.
fn state_problem(state: &State) -> Option<&'static str> {
    if state.output_name.is_empty() || state.data_type() == TypeInvalid {
        return Some("needs an output_name and a data_type");
    }
    if state.dims.iter().any(|&dim| dim < -1) {
        return Some("needs dims of -1 or more");
    }
    let initial = match &state.initial_state[..] {
        [] => return None,
        [initial] => initial,
        _ => return Some("may have only one initial_state"),
    };
    let fits = |(&dim, &declared): (&i64, &i64)| dim >= 0 && (declared == -1 || declared == dim);
    let has_fitting_dims =
        initial.dims.len() == state.dims.len() && initial.dims.iter().zip(&state.dims).all(fits);
    if initial.data_type != state.data_type || !has_fitting_dims {
        return Some(
            "needs an initial_state of its own data_type, with dims that fit its own and no -1",
        );
    }
    if initial.state_data.is_none() {
        return Some("needs zero_data or a data_file in its initial_state");
    }
    None
}
