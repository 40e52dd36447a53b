//! Lets ONNX Runtime compute an output straight into the caller's shared memory, which saves a copy.
//!
//! ONNX Runtime must be told such an output's shape before the run. If a graph's input shapes
//! determine its output shapes, then a run with the same input shapes as the last one also has the
//! same output shapes. So this module remembers the last run. An output whose shape cannot be
//! predicted in that way is computed in ONNX Runtime's memory, and copied afterwards.

use despina_core::{Name, NamedTensor, RequestedOutput};
use despina_tensor::{Buffer, DataType, Device, Shape, Tensor};
use smallvec::{SmallVec, smallvec};

/// Each target is compared with every other tensor of its request, so a request with more tensors
/// than this gets no targets.
const MAX_TENSORS: usize = 256;

/// The shapes of an instance's last run, from which the next run's outputs are predicted.
#[derive(Default)]
pub struct OutputPlacement {
    last_inputs: Vec<TensorDescription>,
    last_outputs: Vec<TensorDescription>,
}

/// A named tensor without its values.
pub struct TensorDescription {
    pub name: Name,
    pub data_type: DataType,
    pub shape: Shape,
}

impl TensorDescription {
    pub fn of(NamedTensor { name, tensor }: &NamedTensor) -> Self {
        Self { name: name.clone(), data_type: tensor.data_type(), shape: tensor.shape().clone() }
    }

    pub fn matches(&self, NamedTensor { name, tensor }: &NamedTensor) -> bool {
        self.name == *name && self.data_type == tensor.data_type() && self.shape == *tensor.shape()
    }
}

impl OutputPlacement {
    /// Records a run. Call it only for a graph whose input shapes determine its output shapes.
    pub fn record_run(&mut self, inputs: &[NamedTensor], outputs: &[NamedTensor]) {
        self.last_inputs.clear();
        self.last_inputs.extend(inputs.iter().map(TensorDescription::of));
        self.last_outputs.clear();
        self.last_outputs.extend(outputs.iter().map(TensorDescription::of));
    }

    /// Whether the inputs have the names, types and shapes of the last recorded run's.
    pub fn matches_last_run(&self, inputs: &[NamedTensor]) -> bool {
        !self.last_outputs.is_empty()
            && self.last_inputs.len() == inputs.len()
            && self.last_inputs.iter().zip(inputs).all(|(last, input)| last.matches(input))
    }

    /// Returns each output's target: a tensor in the caller's memory to compute the output into, or
    /// `None` if that is impossible or unsafe. `device` is the instance's GPU, if it has one.
    pub fn targets(
        &self,
        inputs: &[NamedTensor],
        outputs: &[RequestedOutput],
        device: Option<Device>,
    ) -> SmallVec<[Option<Tensor>; 2]> {
        if inputs.len() + outputs.len() > MAX_TENSORS || !self.matches_last_run(inputs) {
            return smallvec![None; outputs.len()];
        }
        outputs.iter().map(|output| self.target(inputs, outputs, output, device)).collect()
    }

    fn target(
        &self,
        inputs: &[NamedTensor],
        outputs: &[RequestedOutput],
        output: &RequestedOutput,
        device: Option<Device>,
    ) -> Option<Tensor> {
        // With classification, the destination gets the top classes and not the output itself.
        if output.classes != 0 {
            return None;
        }
        let expected = self.last_outputs.iter().find(|last| last.name == output.name)?;
        let byte_size = expected.data_type.byte_size()? * expected.shape.element_count();
        let destination = match &output.destination {
            Some(destination) => destination.clone(),
            // If the outbox has no room, delivery asks it again after the run and reports the error.
            None => output.output_allocator.as_ref()?.allocate(byte_size, device).ok()??,
        };
        if byte_size == 0 || byte_size > destination.byte_size() {
            return None;
        }
        let memory = destination.slice(0..byte_size);

        // An operator may write an element before it has read all of its input. And an input that
        // is also an output passes through without being written at all.
        let conflicts = |input: &NamedTensor| {
            input.name == output.name
                || matches!(input.tensor.buffer(), Buffer::Shared(source) if source.overlaps(&memory))
        };
        let mut other_destinations = outputs
            .iter()
            .filter(|other| other.name != output.name)
            .filter_map(|other| other.destination.as_ref());
        if inputs.iter().any(conflicts) || other_destinations.any(|other| other.overlaps(&memory)) {
            return None;
        }
        let target =
            Tensor::new(expected.data_type, expected.shape.clone(), Buffer::Shared(memory));
        target.ok().filter(Tensor::is_aligned)
    }
}
