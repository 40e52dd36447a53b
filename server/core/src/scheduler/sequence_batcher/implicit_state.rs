//! Implicit state: tensors that the batcher carries from one step's outputs to the next step's
//! inputs.
//!
//! With a config's `state`, a model that keeps nothing itself can serve sequences. The same means,
//! a [`Tap`] on each step's reply, also tells the batcher of any model when a step has failed.

use std::{collections::HashMap, sync::Arc};

use despina_proto::{
    ModelSequenceBatching,
    model_sequence_batching::{State, initial_state::StateData},
};
use despina_tensor::{DataType, Error, Result, Shape, Tensor, strings};
use parking_lot::Mutex;

use crate::{
    Name, NamedTensor, RequestedOutput, Response,
    backend::{Job, StartContext},
    config,
    reply::Tap,
};

const MAX_STATE_BYTES: usize = 2 << 30;

/// The states that a config declares.
pub(in crate::scheduler) struct ImplicitStates {
    /// The first value of each state, under the name of its input.
    initial: Vec<NamedTensor>,
    /// For each state, the name of the output that gives its next value.
    output_names: Vec<Name>,
    /// For each of those outputs, the indices of the states that it feeds.
    states_by_output: Arc<HashMap<Name, Vec<usize>>>,
}

/// What the steps of a sequence leave behind for the next one.
#[derive(Default)]
pub(super) struct SequenceMemory {
    /// The current value of each state. The list is empty until the first step runs.
    pub states: Vec<NamedTensor>,
    /// Whether any state has ever had another shape than its initial one.
    pub has_changed_shape: bool,
    /// Whether a step has ended with no answer, so that the state may lack that step.
    pub has_lost_step: bool,
}

/// Watches one step's reply, and records its new states or its failure in the sequence's memory.
struct StateTap {
    memory: Arc<Mutex<SequenceMemory>>,
    states_by_output: Arc<HashMap<Name, Vec<usize>>>,
    has_responded: bool,
}

impl ImplicitStates {
    pub(super) fn new(
        context: &StartContext<'_>,
        batching: &ModelSequenceBatching,
    ) -> Result<Self> {
        let mut initial = Vec::new();
        let mut output_names = Vec::new();
        let mut states_by_output = HashMap::<Name, Vec<usize>>::new();
        for (index, state) in batching.state.iter().enumerate() {
            let input_name = &state.input_name;
            let tensor = initial_value(context, state)
                .map_err(|error| error.context(format_args!("state '{input_name}'")))?;
            initial.push(NamedTensor { name: input_name.into(), tensor });
            let output_name = Name::from(&state.output_name);
            states_by_output.entry(output_name.clone()).or_default().push(index);
            output_names.push(output_name);
        }
        Ok(Self { initial, output_names, states_by_output: Arc::new(states_by_output) })
    }

    pub fn is_empty(&self) -> bool {
        self.initial.is_empty()
    }

    /// Returns the first value of each state, under the name of its input.
    pub fn initial(&self) -> &[NamedTensor] {
        &self.initial
    }

    /// Appends a sequence's states to a job's inputs, and asks the model for their next values,
    /// which will go to `memory`.
    pub(super) fn add_to(&self, job: &mut Job, memory: &Arc<Mutex<SequenceMemory>>) {
        let states = &mut memory.lock().states;
        if states.is_empty() {
            states.clone_from(&self.initial);
        }
        job.request.inputs.extend(states.iter().cloned());
        // A caller may ask for a state's output too. The model gets that request without the
        // caller's destination, since a state must not pass through memory that a client can write.
        let mut outputs = job.reply.outputs().to_vec();
        outputs.retain(|output| !self.states_by_output.contains_key(&output.name));
        outputs.extend(self.output_names.iter().cloned().map(RequestedOutput::named));
        let tap = StateTap {
            memory: Arc::clone(memory),
            states_by_output: Arc::clone(&self.states_by_output),
            has_responded: false,
        };
        job.reply.set_tap(outputs, Box::new(tap));
    }
}

impl Tap for StateTap {
    fn see(&mut self, _: &[RequestedOutput], response: &Response) {
        self.has_responded = true;
        let SequenceMemory { states, has_changed_shape, .. } = &mut *self.memory.lock();
        for output in &response.outputs {
            let Some(indices) = self.states_by_output.get(&output.name) else { continue };
            for &index in indices {
                let state = &mut states[index];
                *has_changed_shape |= output.tensor.shape() != state.tensor.shape();
                state.tensor = output.tensor.clone();
                state.tensor.make_private();
            }
        }
    }

    fn sees_cancelled(&self) -> bool {
        true
    }

    fn failed(&mut self, is_declined: bool) {
        // A model that keeps its own state, and gives an error for this step alone, has seen the
        // step and knows what the error means for that state. So its sequence goes on.
        let model_keeps_state = self.states_by_output.is_empty();
        let has_run = self.has_responded || (is_declined && model_keeps_state);
        self.memory.lock().has_lost_step |= !has_run;
    }
}

/// Returns a tensor of zeros, or of empty strings.
pub(super) fn zeros(data_type: DataType, shape: Shape) -> Result<Tensor> {
    let byte_size = shape.element_count() * data_type.byte_size().unwrap_or(strings::PREFIX_BYTES);
    if byte_size > MAX_STATE_BYTES {
        return Err(Error::invalid(format!(
            "shape {shape} is over the limit of {MAX_STATE_BYTES} bytes"
        )));
    }
    Tensor::new(data_type, shape, vec![0; byte_size])
}

/// Returns the value that a state has in a sequence's first step: zeros, or the contents of a file.
fn initial_value(context: &StartContext<'_>, state: &State) -> Result<Tensor> {
    let data_type = config::tensor_data_type(state.data_type())
        .ok_or_else(|| Error::invalid("it needs a data_type"))?;
    let initial_state = state.initial_state.first();
    let dims = initial_state.map_or(&state.dims, |initial_state| &initial_state.dims);
    // As in Triton, a variable dimension, which is written as -1, begins as 1.
    let sizes = dims.iter().map(|dim| dim.unsigned_abs() as usize);
    let batch_dimension = context.signature.is_batched().then_some(1);
    let shape = Shape::new(batch_dimension.into_iter().chain(sizes))?;
    let zeros = zeros(data_type, shape.clone())?;
    let data = initial_state.and_then(|initial_state| initial_state.state_data.as_ref());
    let Some(StateData::DataFile(file)) = data else { return Ok(zeros) };
    let path = context.folder.join("initial_state").join(file);
    // As in Triton, a file of numbers may be longer than needed.
    let max_bytes =
        if data_type == DataType::Bytes { MAX_STATE_BYTES } else { zeros.buffer().len() };
    let bytes = crate::files::read_prefix(&path, max_bytes)?;
    Tensor::new(data_type, shape, bytes).map_err(|error| error.context(path.display()))
}
