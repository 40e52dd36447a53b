//! The inputs that the sequence batcher adds to a request: controls, and the state from the last one.

use std::{collections::HashMap, sync::Arc};

use despina_proto::{
    ModelSequenceBatching,
    model_sequence_batching::{Control, State, control::Kind, initial_state::StateData},
};
use despina_tensor::{DataType, Error, Result, Shape, Tensor, strings};
use parking_lot::Mutex;

use crate::{
    Name, Named, RequestedOutput, Response, Sequence, SequenceId,
    backend::{Context, Job},
    config,
    reply::Tap,
};

const MAX_STATE_BYTES: usize = 2 << 30;

pub struct Controls {
    controls: Vec<(Name, Control)>,
    is_batched: bool,
    /// Under their names as inputs.
    initial: Vec<Named>,
    /// For each of those, the output that replaces it.
    outputs: Vec<Name>,
    /// The place of each in that list.
    places: Arc<HashMap<Name, Vec<usize>>>,
}

/// What a sequence's last request left behind.
#[derive(Default)]
pub struct Memory {
    pub states: Vec<Named>,
    /// One has changed its shape.
    pub has_grown: bool,
    /// A request ended with no answer, so the state may lack it.
    pub has_gap: bool,
}

impl Controls {
    pub fn new(context: &Context<'_>, batching: &ModelSequenceBatching) -> Result<Self> {
        let controls = batching.control_input.iter().flat_map(|input| {
            input.control.iter().map(|control| (input.name.as_str().into(), control.clone()))
        });
        let initial = batching.state.iter().map(|state| {
            let name = &state.input_name;
            let tensor =
                initial(context, state).map_err(|it| it.context(format_args!("state '{name}'")))?;
            Ok(Named { name: name.into(), tensor })
        });
        let outputs = Vec::from_iter(batching.state.iter().map(|it| Name::from(&it.output_name)));
        let mut places = HashMap::<Name, Vec<usize>>::new();
        for (at, name) in outputs.iter().enumerate() {
            places.entry(name.clone()).or_default().push(at);
        }
        Ok(Self {
            controls: controls.collect(),
            is_batched: context.signature.is_batched(),
            initial: initial.collect::<Result<_>>()?,
            outputs,
            places: Arc::new(places),
        })
    }

    pub fn initial(&self) -> &[Named] {
        &self.initial
    }

    /// For a sequence with no id, those of a row that only fills a place. Fails if the id does not fit.
    pub fn tensors(&self, sequence: &Sequence) -> Result<Vec<Named>> {
        let tensor = |(name, control): &(Name, Control)| {
            let mut tensor = match control.kind() {
                Kind::ControlSequenceStart => flag(control, sequence.starts),
                Kind::ControlSequenceEnd => flag(control, sequence.ends),
                Kind::ControlSequenceReady => flag(control, sequence.id.is_some()),
                Kind::ControlSequenceCorrid => id(control, sequence.id.as_ref()),
            }?;
            tensor
                .reshape(Shape::new([1, 1].into_iter().take(1 + usize::from(self.is_batched)))?)?;
            Ok(Named { name: name.clone(), tensor })
        };
        self.controls.iter().map(tensor).collect()
    }

    /// Adds a job's controls and state. The model is to give the next state too, which goes to `memory`.
    pub fn supply(&self, job: &mut Job, memory: &Arc<Mutex<Memory>>) {
        let sequence = Sequence::read(&job.request.parameters);
        // Both were checked when it was submitted.
        job.request.inputs.extend(sequence.and_then(|it| self.tensors(&it)).unwrap_or_default());
        let states = &mut memory.lock().states;
        if states.is_empty() {
            states.clone_from(&self.initial);
        }
        job.request.inputs.extend(states.iter().cloned());
        let mut outputs = job.reply.outputs().to_vec();
        // A state must not pass through memory that a client can write.
        outputs.retain(|output| !self.places.contains_key(&output.name));
        outputs.extend(self.outputs.iter().cloned().map(RequestedOutput::named));
        let keeper = Keeper {
            memory: Arc::clone(memory),
            places: Arc::clone(&self.places),
            has_answered: false,
        };
        job.reply.set_tap(outputs, Box::new(keeper));
    }
}

struct Keeper {
    memory: Arc<Mutex<Memory>>,
    places: Arc<HashMap<Name, Vec<usize>>>,
    has_answered: bool,
}

impl Tap for Keeper {
    fn see(&mut self, _: &[RequestedOutput], response: &Response) {
        self.has_answered = true;
        let Memory { states, has_grown, .. } = &mut *self.memory.lock();
        for output in &response.outputs {
            for &at in self.places.get(&output.name).into_iter().flatten() {
                let state = &mut states[at];
                *has_grown |= output.tensor.shape() != state.tensor.shape();
                state.tensor = output.tensor.clone();
                state.tensor.make_private();
            }
        }
    }

    fn sees_cancelled(&self) -> bool {
        true
    }

    fn failed(&mut self, is_declined: bool) {
        // A model that keeps its own state knows what its error means for that.
        let has_run = self.has_answered || (is_declined && self.places.is_empty());
        self.memory.lock().has_gap |= !has_run;
    }
}

fn flag(control: &Control, value: bool) -> Result<Tensor> {
    let at = usize::from(value);
    match (control.int32_false_true.get(at), control.fp32_false_true.get(at)) {
        (Some(number), _) => Tensor::of_elements(DataType::Int32, [number.to_le_bytes()]),
        (_, Some(number)) => Tensor::of_elements(DataType::Fp32, [number.to_le_bytes()]),
        _ => Tensor::of_elements(DataType::Bool, [[control.bool_false_true[at].into()]]),
    }
}

fn id(control: &Control, id: Option<&SequenceId>) -> Result<Tensor> {
    let data_type = config::data_type(control.data_type()).unwrap_or(DataType::Uint64);
    let largest = match data_type {
        DataType::Int32 => i32::MAX as u64,
        DataType::Uint32 => u32::MAX.into(),
        _ => u64::MAX,
    };
    match (id, data_type.byte_size()) {
        (None, _) => zeros(data_type, Shape::new([1])?),
        (Some(SequenceId::Text(text)), None) => Tensor::of_strings([text.as_bytes()]),
        (Some(number), None) => Tensor::of_strings([number.to_string()]),
        (Some(SequenceId::Number(number)), Some(size)) if *number <= largest => {
            Tensor::new(data_type, Shape::new([1])?, number.to_le_bytes()[..size].to_vec())
        }
        (Some(id), _) => Err(Error::invalid(format!(
            "the model takes 'sequence_id' as {data_type}, which cannot hold {id}"
        ))),
    }
}

/// Or empty strings.
pub fn zeros(data_type: DataType, shape: Shape) -> Result<Tensor> {
    let byte_size = shape.element_count() * data_type.byte_size().unwrap_or(strings::PREFIX_BYTES);
    if byte_size > MAX_STATE_BYTES {
        return Err(Error::invalid(format!(
            "shape {shape} is over the limit of {MAX_STATE_BYTES} bytes"
        )));
    }
    Tensor::new(data_type, shape, vec![0; byte_size])
}

fn initial(context: &Context<'_>, state: &State) -> Result<Tensor> {
    let data_type = config::data_type(state.data_type())
        .ok_or_else(|| Error::invalid("it needs a data_type"))?;
    let given = state.initial_state.first();
    // As in Triton, a free dimension begins as 1.
    let dims =
        given.map_or(&state.dims, |it| &it.dims).iter().map(|dim| dim.unsigned_abs() as usize);
    let shape = Shape::new(context.signature.is_batched().then_some(1).into_iter().chain(dims))?;
    let zeros = zeros(data_type, shape.clone())?;
    let Some(StateData::DataFile(file)) = given.and_then(|it| it.state_data.as_ref()) else {
        return Ok(zeros);
    };
    let path = context.folder.join("initial_state").join(file);
    // As in Triton, a file of numbers may be longer than needed.
    let is_text = data_type == DataType::Bytes;
    let byte_size = if is_text { MAX_STATE_BYTES } else { zeros.buffer().len() };
    let bytes = config::read_start(&path, byte_size)?;
    Tensor::new(data_type, shape, bytes).map_err(|error| error.context(path.display()))
}
