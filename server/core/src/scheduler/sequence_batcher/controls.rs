//! A config's `control_input`s: the tensors that tell a model where a row stands in its sequence.

use despina_proto::{
    ModelSequenceBatching,
    model_sequence_batching::{Control, control::Kind},
};
use despina_tensor::{DataType, Error, Result, Shape, Tensor};

use super::implicit_state::zeros;
use crate::{Name, NamedTensor, Sequence, SequenceId, backend::StartContext, config};

/// The control inputs of one model.
pub(in crate::scheduler) struct ControlInputs {
    /// Each control, with the name of its input.
    controls: Vec<(Name, Control)>,
    has_batch_dimension: bool,
}

impl ControlInputs {
    pub(super) fn new(context: &StartContext<'_>, batching: &ModelSequenceBatching) -> Self {
        let controls = batching.control_input.iter().flat_map(|input| {
            input.control.iter().map(|control| (input.name.as_str().into(), control.clone()))
        });
        Self { controls: controls.collect(), has_batch_dimension: context.signature.is_batched() }
    }

    /// Returns the control tensors for a step, or for a row of padding if `sequence` has no id.
    /// It fails if the id does not fit the type in which the model takes it.
    pub fn tensors(&self, sequence: &Sequence) -> Result<Vec<NamedTensor>> {
        let dims: &[usize] = if self.has_batch_dimension { &[1, 1] } else { &[1] };
        let make_input = |(name, control): &(Name, Control)| {
            let mut tensor = match control.kind() {
                Kind::ControlSequenceStart => flag_tensor(control, sequence.starts),
                Kind::ControlSequenceEnd => flag_tensor(control, sequence.ends),
                Kind::ControlSequenceReady => flag_tensor(control, sequence.id.is_some()),
                Kind::ControlSequenceCorrid => id_tensor(control, sequence.id.as_ref()),
            }?;
            tensor.reshape(Shape::new(dims.iter().copied())?)?;
            Ok(NamedTensor { name: name.clone(), tensor })
        };
        self.controls.iter().map(make_input).collect()
    }
}

/// Returns the value that the control's config gives for false or for true.
fn flag_tensor(control: &Control, flag: bool) -> Result<Tensor> {
    let index = usize::from(flag);
    if let Some(value) = control.int32_false_true.get(index) {
        Tensor::of_elements(DataType::Int32, [value.to_le_bytes()])
    } else if let Some(value) = control.fp32_false_true.get(index) {
        Tensor::of_elements(DataType::Fp32, [value.to_le_bytes()])
    } else {
        Tensor::of_elements(DataType::Bool, [[control.bool_false_true[index].into()]])
    }
}

/// Returns a sequence's id in the control's data type. Triton calls it the correlation id.
fn id_tensor(control: &Control, id: Option<&SequenceId>) -> Result<Tensor> {
    let data_type = config::tensor_data_type(control.data_type()).unwrap_or(DataType::Uint64);
    let Some(id) = id else { return zeros(data_type, Shape::new([1])?) };
    let max_id = match data_type {
        DataType::Int32 => i32::MAX as u64,
        DataType::Uint32 => u32::MAX.into(),
        _ => u64::MAX,
    };
    // Strings are the only type that has no fixed size.
    match (id, data_type.byte_size()) {
        (SequenceId::Text(text), None) => Tensor::of_strings([text.as_bytes()]),
        (SequenceId::Number(number), None) => Tensor::of_strings([number.to_string()]),
        (SequenceId::Number(number), Some(byte_size)) if *number <= max_id => {
            Tensor::new(data_type, Shape::new([1])?, number.to_le_bytes()[..byte_size].to_vec())
        }
        _ => Err(Error::invalid(format!(
            "the model takes 'sequence_id' as {data_type}, which cannot hold {id}"
        ))),
    }
}
