//! Standing inputs and outputs for small requests of one shape.
//!
//! Making, describing and releasing ONNX Runtime's values costs a small model a third of its run.
//! Here they are made once, over memory of our own, and each request's few bytes are copied through.

use std::{cell::UnsafeCell, collections::BTreeSet, ffi::c_char, ptr, slice, sync::Arc};

use bytes::Bytes;
use despina_core::{Named, RequestedOutput};
use despina_tensor::{Result, Tensor};

use super::{placement::Seen, session::Session, value::Value};

/// For all the tensors together. Above this, the copies would cost more than they save.
const MAX_BYTES: usize = 8 << 10;

pub struct Stage {
    inputs: Side,
    outputs: Side,
    session: Arc<Session>,
}

/// Lists of one length, in the form that a run takes them.
#[derive(Default)]
struct Side {
    names: Vec<*const c_char>,
    /// Before `slots`, so that they are dropped before the memory that they view.
    values: Vec<Value>,
    slots: Vec<Slot>,
}

struct Slot {
    seen: Seen,
    byte_size: usize,
    /// ONNX Runtime writes here through a pointer that it keeps.
    memory: Vec<UnsafeCell<u64>>,
}

// SAFETY: the pointers lead into the stage's own memory and its session, neither tied to a thread.
unsafe impl Send for Stage {}

impl Stage {
    /// For requests like one that has just run, on a graph whose inputs' shapes settle its outputs'.
    pub fn new(session: &Arc<Session>, inputs: &[Named], outputs: &[Named]) -> Option<Self> {
        let tensors = || inputs.iter().chain(outputs).map(|named| &named.tensor);
        // An input that is also an output passes through without being written.
        let passes_through = || {
            let names = BTreeSet::from_iter(inputs.iter().map(|input| &input.name));
            outputs.iter().any(|output| names.contains(&output.name))
        };
        let suits = tensors().map(|tensor| tensor.buffer().len()).sum::<usize>() <= MAX_BYTES
            && tensors().all(|tensor| {
                tensor.data_type().byte_size().is_some() && !tensor.buffer().is_empty()
            })
            && !passes_through();
        let build = || {
            Some(Self {
                inputs: Side::new(session, inputs).ok()?,
                outputs: Side::new(session, outputs).ok()?,
                session: Arc::clone(session),
            })
        };
        suits.then(build)?
    }

    /// `None` if the request is not like the one that the stage was made for.
    pub fn run(
        &mut self,
        inputs: &[Named],
        outputs: &[RequestedOutput],
    ) -> Option<Result<Vec<Named>>> {
        let fits = inputs.len() == self.inputs.slots.len()
            && self.inputs.slots.iter().zip(inputs).all(|(slot, input)| slot.seen.matches(input))
            && self
                .outputs
                .slots
                .iter()
                .map(|slot| &slot.seen.name)
                .eq(outputs.iter().map(|output| &output.name));
        if !fits {
            return None;
        }
        for (slot, input) in self.inputs.slots.iter().zip(inputs) {
            // SAFETY: a tensor of the slot's type and shape has the slot's size, and `&mut self`
            // keeps anything else from using the slot.
            unsafe {
                ptr::copy_nonoverlapping(
                    input.tensor.buffer().as_ptr(),
                    slot.pointer(),
                    slot.byte_size,
                )
            };
        }
        // SAFETY: the names are the session's, and each value views a slot, which is ours to write.
        let ran = unsafe {
            self.session.run_values(
                None,
                &self.inputs.names,
                &self.inputs.values,
                &self.outputs.names,
                &mut self.outputs.values,
            )
        };
        Some(ran.and_then(|()| {
            let mut results = Vec::with_capacity(outputs.len());
            for slot @ Slot { seen, .. } in &self.outputs.slots {
                // SAFETY: the slot holds that many initialised bytes, and the run is over.
                let bytes = Bytes::copy_from_slice(unsafe {
                    slice::from_raw_parts(slot.pointer(), slot.byte_size)
                });
                results.push(Named {
                    name: seen.name.clone(),
                    tensor: Tensor::new(seen.data_type, seen.shape.clone(), bytes)?,
                });
            }
            Ok(results)
        }))
    }
}

impl Side {
    fn new(session: &Session, tensors: &[Named]) -> Result<Self> {
        let mut side = Self::default();
        for named @ Named { name, tensor } in tensors {
            let byte_size = tensor.buffer().len();
            let memory = (0..byte_size.div_ceil(8)).map(|_| UnsafeCell::new(0)).collect();
            let slot = Slot { seen: Seen::new(named), byte_size, memory };
            side.names.push(session.c_name(name)?);
            // SAFETY: the memory is aligned for any element, has the tensor's size, does not move
            // with the slot, and outlives the value.
            side.values.push(unsafe { Value::over_memory(slot.pointer(), tensor)? });
            side.slots.push(slot);
        }
        Ok(side)
    }
}

impl Slot {
    fn pointer(&self) -> *mut u8 {
        UnsafeCell::raw_get(self.memory.as_ptr()).cast()
    }
}
