//! A fast path for small requests that keep coming with the same shapes.
//!
//! Creating, inspecting and releasing ONNX Runtime's values takes a third of a small model's run.
//! Here the values are created once, as views of buffers that we own. Each request then only copies
//! its few bytes into those buffers, and copies the results out.

use std::{cell::UnsafeCell, collections::BTreeSet, ffi::c_char, ptr, slice, sync::Arc};

use bytes::Bytes;
use despina_core::{NamedTensor, RequestedOutput};
use despina_tensor::{Result, Tensor};

use super::{placement::TensorDescription, session::InferenceSession, value::OwnedValue};

/// The most bytes in all inputs and outputs together. Above this, the copies cost more than they save.
const MAX_BYTES: usize = 8 << 10;

/// Reusable inputs and outputs for one session and one set of shapes.
pub struct PreboundRun {
    inputs: PreboundTensors,
    outputs: PreboundTensors,
    session: Arc<InferenceSession>,
}

/// A run's inputs or its outputs, as the parallel arrays that the C API takes.
#[derive(Default)]
struct PreboundTensors {
    names: Vec<*const c_char>,
    /// This field comes before `buffers`, so the values are dropped before the memory that they view.
    values: Vec<OwnedValue>,
    buffers: Vec<PreboundBuffer>,
}

/// The memory for one tensor.
struct PreboundBuffer {
    description: TensorDescription,
    byte_size: usize,
    /// ONNX Runtime writes here through a pointer that it keeps. `u64` aligns it for any element.
    memory: Vec<UnsafeCell<u64>>,
}

// SAFETY: the pointers lead into the struct's own memory and its session, and neither is tied to a
// thread.
unsafe impl Send for PreboundRun {}

impl PreboundRun {
    /// Prepares for more requests like one that has just run, or returns `None` if it is unsuitable.
    /// The graph's input shapes must determine its output shapes.
    pub fn new(
        session: &Arc<InferenceSession>,
        inputs: &[NamedTensor],
        outputs: &[NamedTensor],
    ) -> Option<Self> {
        let tensors = || inputs.iter().chain(outputs).map(|named| &named.tensor);
        let total_bytes: usize = tensors().map(|tensor| tensor.buffer().len()).sum();
        let has_numbers = |tensor: &Tensor| {
            tensor.data_type().byte_size().is_some() && !tensor.buffer().is_empty()
        };
        if total_bytes > MAX_BYTES || !tensors().all(has_numbers) {
            return None;
        }
        // An input that is also an output passes through, and its output buffer is never written.
        let input_names: BTreeSet<_> = inputs.iter().map(|input| &input.name).collect();
        if outputs.iter().any(|output| input_names.contains(&output.name)) {
            return None;
        }
        Some(Self {
            inputs: PreboundTensors::new(session, inputs).ok()?,
            outputs: PreboundTensors::new(session, outputs).ok()?,
            session: Arc::clone(session),
        })
    }

    /// Whether a request has the inputs, and asks for the outputs, that the buffers were made for.
    fn fits(&self, inputs: &[NamedTensor], outputs: &[RequestedOutput]) -> bool {
        let expected_inputs = self.inputs.buffers.iter().map(|buffer| &buffer.description);
        let output_names = self.outputs.buffers.iter().map(|buffer| &buffer.description.name);
        inputs.len() == self.inputs.buffers.len()
            && expected_inputs.zip(inputs).all(|(expected, input)| expected.matches(input))
            && output_names.eq(outputs.iter().map(|output| &output.name))
    }

    /// Runs a request, or returns `None` if it does not fit the buffers.
    pub fn try_run(
        &mut self,
        inputs: &[NamedTensor],
        outputs: &[RequestedOutput],
    ) -> Option<Result<Vec<NamedTensor>>> {
        if !self.fits(inputs, outputs) {
            return None;
        }
        for (buffer, input) in self.inputs.buffers.iter().zip(inputs) {
            let source = input.tensor.buffer().as_ptr();
            // SAFETY: a tensor of the buffer's type and shape has the buffer's size, and `&mut self`
            // keeps anything else from using the buffer.
            unsafe { ptr::copy_nonoverlapping(source, buffer.pointer(), buffer.byte_size) };
        }
        // SAFETY: the names are the session's, and each value views a buffer that is ours to write.
        let ran = unsafe {
            self.session.run_values(
                None,
                &self.inputs.names,
                &self.inputs.values,
                &self.outputs.names,
                &mut self.outputs.values,
            )
        };
        Some(ran.and_then(|()| self.copy_outputs()))
    }

    fn copy_outputs(&self) -> Result<Vec<NamedTensor>> {
        let mut results = Vec::with_capacity(self.outputs.buffers.len());
        for buffer in &self.outputs.buffers {
            // SAFETY: the buffer holds that many initialised bytes, and no run is writing to it.
            let bytes = unsafe { slice::from_raw_parts(buffer.pointer(), buffer.byte_size) };
            let TensorDescription { name, data_type, shape } = &buffer.description;
            let tensor = Tensor::new(*data_type, shape.clone(), Bytes::copy_from_slice(bytes))?;
            results.push(NamedTensor { name: name.clone(), tensor });
        }
        Ok(results)
    }
}

impl PreboundTensors {
    fn new(session: &InferenceSession, tensors: &[NamedTensor]) -> Result<Self> {
        let mut prebound = Self::default();
        for named in tensors {
            let byte_size = named.tensor.buffer().len();
            let word_count = byte_size.div_ceil(size_of::<u64>());
            let memory = (0..word_count).map(|_| UnsafeCell::new(0)).collect();
            let description = TensorDescription::of(named);
            let buffer = PreboundBuffer { description, byte_size, memory };
            prebound.names.push(session.c_name(&named.name)?);
            // SAFETY: the memory is aligned for any element, has the tensor's size, does not move
            // when the buffer does, and outlives the value.
            let value = unsafe { OwnedValue::view_host_memory(buffer.pointer(), &named.tensor)? };
            prebound.values.push(value);
            prebound.buffers.push(buffer);
        }
        Ok(prebound)
    }
}

impl PreboundBuffer {
    fn pointer(&self) -> *mut u8 {
        UnsafeCell::raw_get(self.memory.as_ptr()).cast()
    }
}
