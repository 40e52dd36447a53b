//! Lets ONNX Runtime compute an output straight into a client's region, or an outbox.
//!
//! It must be told the output's shape beforehand. Where the shapes of the inputs settle that, a
//! run with the same shapes as the last one gives the same again. Any other output is computed in
//! ONNX Runtime's memory and copied.

use despina_core::{Name, Named, RequestedOutput};
use despina_tensor::{Buffer, DataType, Device, Lease, Shape, Tensor};
use smallvec::SmallVec;

/// Each place is compared with every other tensor of its request, so a larger request gets none.
const MAX_TENSORS: usize = 256;

#[derive(Default)]
pub struct Placement {
    inputs: Vec<Seen>,
    outputs: Vec<Seen>,
}

/// A tensor without its values.
pub struct Seen {
    pub name: Name,
    pub data_type: DataType,
    pub shape: Shape,
}

impl Seen {
    pub fn new(Named { name, tensor }: &Named) -> Self {
        Self { name: name.clone(), data_type: tensor.data_type(), shape: tensor.shape().clone() }
    }

    pub fn matches(&self, Named { name, tensor }: &Named) -> bool {
        self.name == *name && self.data_type == tensor.data_type() && self.shape == *tensor.shape()
    }
}

impl Placement {
    pub fn remember(&mut self, inputs: &[Named], outputs: &[Named]) {
        self.inputs.clear();
        self.inputs.extend(inputs.iter().map(Seen::new));
        self.outputs.clear();
        self.outputs.extend(outputs.iter().map(Seen::new));
    }

    /// Whether the inputs are like those that were last remembered.
    pub fn repeats(&self, inputs: &[Named]) -> bool {
        !self.outputs.is_empty()
            && self.inputs.len() == inputs.len()
            && self.inputs.iter().zip(inputs).all(|(seen, input)| seen.matches(input))
    }

    /// For each output, the tensor in its destination to compute it into, if that is safe.
    pub fn targets(
        &self,
        inputs: &[Named],
        outputs: &[RequestedOutput],
        device: Option<Device>,
    ) -> SmallVec<[Option<Tensor>; 2]> {
        let repeats = inputs.len() + outputs.len() <= MAX_TENSORS && self.repeats(inputs);
        outputs
            .iter()
            .map(|output| repeats.then(|| self.target(inputs, outputs, output, device))?)
            .collect()
    }

    fn target(
        &self,
        inputs: &[Named],
        outputs: &[RequestedOutput],
        output: &RequestedOutput,
        device: Option<Device>,
    ) -> Option<Tensor> {
        let seen =
            self.outputs.iter().find(|seen| seen.name == output.name && output.classes == 0)?;
        let byte_size = seen.data_type.byte_size()? * seen.shape.element_count();
        // If the outbox has no room, delivery asks again and reports it.
        let allocate = || output.outbox.as_ref()?.allocate(byte_size, device).ok()?;
        let destination = output.destination.clone().or_else(allocate)?;
        let place = (1..=destination.byte_size())
            .contains(&byte_size)
            .then(|| destination.slice(0..byte_size))?;

        // An operator may write an element before it has read all of its input. And an input that
        // is also an output passes through without being written at all.
        let clashes = |input: &Named| {
            input.name == output.name
                || matches!(input.tensor.buffer(), Buffer::Shared(source) if source.overlaps(&place))
        };
        let mut others = outputs
            .iter()
            .filter(|other| other.name != output.name)
            .filter_map(|other| other.destination.as_ref());
        if inputs.iter().any(clashes) || others.any(|other: &Lease| other.overlaps(&place)) {
            return None;
        }
        Tensor::new(seen.data_type, seen.shape.clone(), Buffer::Shared(place))
            .ok()
            .filter(Tensor::is_aligned)
    }
}
