//! The state of one node while a request runs through an ensemble, and the values that wait for it.

use std::collections::VecDeque;

use despina_tensor::{Result, Shape, Tensor};

use super::graph::{EnsembleGraph, TensorMapping};
use crate::{Name, Responses, Sequence, sequence::GateTurn, signature::fits};

/// A part of a run that consumes tensors. It is either a step, or a *sink*, which makes the
/// ensemble's responses. A node *fires* when it takes a value from each of its inputs and acts on
/// them.
pub(super) struct RunNode {
    /// The index of the node's step, or `None` for a sink.
    pub step: Option<usize>,
    pub inputs: Vec<NodeInput>,
    /// The requests to the step's model that have not ended, from the oldest.
    pub in_flight: VecDeque<StepRequest>,
    /// How many of the inputs have no value at present.
    empty_inputs: usize,
    /// Whether some input has no value and will never get one.
    pub is_starved: bool,
    /// Whether the node will not fire again.
    pub is_done_firing: bool,
    /// Whether, in addition, its requests have ended and its readers have been told so.
    pub is_finished: bool,
    /// The request's turn at the step's sequence gate, which is held until the node is done firing.
    pub turn: Option<GateTurn>,
    /// Whether the run must wait for this node to finish. That holds for a sink. It also holds for
    /// a step that may keep state for the request's sequence, even if nothing reads its outputs any
    /// more.
    pub must_finish: bool,
}

/// One input of a node, with the values that have arrived there and have not been used.
pub(super) struct NodeInput {
    /// The name that the step's model has for the input. At a sink, it is the name of an ensemble
    /// output.
    pub name: Name,
    pub tensor: usize,
    /// Whether the tensor has a value for each response of a decoupled step, and not just one.
    is_stream: bool,
    pub values: VecDeque<TensorValue>,
    /// Whether the tensor's writer has finished, so that no more values will arrive.
    is_closed: bool,
}

/// What a step's node has submitted to its model on one firing.
pub(super) struct StepRequest {
    /// The model's responses, or `None` if the firing was skipped. A skipped firing still yields
    /// absent values in its turn, which keeps the tensors of a stream in line with each other.
    pub responses: Option<Responses>,
    /// The sequence that an earlier step has put the request into, if any.
    pub sequence: Option<Sequence>,
}

/// One value of one of the ensemble's tensors.
#[derive(Clone, Default)]
pub(super) struct TensorValue {
    /// The tensor, or `None` if the caller or the writing step left it out.
    pub tensor: Option<Tensor>,
    /// Whether the model that the tensor comes from has a batch dimension.
    pub has_batch_dimension: bool,
    /// The sequence that a step's response has named. The steps after it use that, and not the
    /// caller's.
    pub sequence: Option<Sequence>,
}

impl RunNode {
    /// Makes the node of a step. A step that is not needed gets no inputs, and never fires.
    pub fn for_step(graph: &EnsembleGraph, step: usize, is_needed: bool) -> Self {
        let inputs = if is_needed { &graph.steps[step].inputs[..] } else { &[] };
        Self { step: Some(step), is_done_firing: !is_needed, ..Self::new(graph, inputs.iter()) }
    }

    /// Makes a sink, whose responses have these outputs.
    pub fn sink<'a>(
        graph: &EnsembleGraph,
        outputs: impl Iterator<Item = &'a TensorMapping>,
    ) -> Self {
        Self { must_finish: true, ..Self::new(graph, outputs) }
    }

    fn new<'a>(graph: &EnsembleGraph, inputs: impl Iterator<Item = &'a TensorMapping>) -> Self {
        let inputs: Vec<NodeInput> = inputs
            .map(|mapping| NodeInput {
                name: mapping.name.clone(),
                tensor: mapping.tensor,
                is_stream: graph.tensors[mapping.tensor].stream.is_some(),
                values: VecDeque::new(),
                is_closed: false,
            })
            .collect();
        Self {
            step: None,
            empty_inputs: inputs.len(),
            inputs,
            in_flight: VecDeque::new(),
            is_starved: false,
            is_done_firing: false,
            is_finished: false,
            turn: None,
            must_finish: false,
        }
    }

    /// Returns whether the node may still fire, and has a value at each input.
    pub fn is_ready(&self) -> bool {
        !self.is_done_firing && self.empty_inputs == 0
    }

    /// Returns whether the node fires for each value of a stream, and not just once.
    pub fn reads_stream(&self) -> bool {
        self.inputs.iter().any(|input| input.is_stream)
    }

    pub fn push_value(&mut self, input: usize, value: TensorValue) {
        let values = &mut self.inputs[input].values;
        if values.is_empty() {
            self.empty_inputs -= 1;
        }
        values.push_back(value);
    }

    /// Notes that no more values will arrive at an input.
    pub fn close_input(&mut self, input: usize) {
        let input = &mut self.inputs[input];
        input.is_closed = true;
        self.is_starved |= input.values.is_empty();
    }

    /// Takes a value from each input, for one firing. A node that reads a stream keeps the single
    /// values of its other inputs, since it uses them again at each firing.
    pub fn take_values(&mut self) -> Vec<TensorValue> {
        let reads_stream = self.reads_stream();
        self.is_done_firing = !reads_stream;
        let take_value = |input: &mut NodeInput| {
            let is_reused = reads_stream && !input.is_stream;
            let value =
                if is_reused { input.values.front().cloned() } else { input.values.pop_front() };
            value.unwrap_or_default()
        };
        let values = self.inputs.iter_mut().map(take_value).collect();
        let empty_inputs = self.inputs.iter().filter(|input| input.values.is_empty());
        self.is_starved = empty_inputs.clone().any(|input| input.is_closed);
        self.empty_inputs = empty_inputs.count();
        values
    }

    /// Returns whether any of these values, which are one for each input, is a tensor from a
    /// stream.
    pub fn has_streamed_tensor(&self, values: &[TensorValue]) -> bool {
        self.inputs
            .iter()
            .zip(values)
            .any(|(input, value)| input.is_stream && value.tensor.is_some())
    }
}

impl TensorValue {
    /// Returns the tensor for a reader with these dims, which include the batch dimension if the
    /// reader has one. Between a model that batches and one that does not, a batch dimension of 1
    /// is added or removed as needed.
    pub fn into_tensor_for(self, dims: &[i64], reader_has_batch: bool) -> Result<Option<Tensor>> {
        let Some(mut tensor) = self.tensor else { return Ok(None) };
        let shape = tensor.shape().clone();
        let writer_has_batch = self.has_batch_dimension;
        if reader_has_batch && !writer_has_batch && fits(&shape, &dims[1..]) {
            tensor.reshape(Shape::new([1].into_iter().chain(shape.iter().copied()))?)?;
        } else if writer_has_batch
            && !reader_has_batch
            && let [1, row_shape @ ..] = &*shape
            && !fits(&shape, dims)
        {
            tensor.reshape(Shape::new(row_shape.iter().copied())?)?;
        }
        Ok(Some(tensor))
    }
}
