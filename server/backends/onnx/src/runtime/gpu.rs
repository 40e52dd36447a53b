//! Runs a session on a GPU through ONNX Runtime's I/O binding.
//!
//! A plain run leaves its outputs on the host. With a binding, each input and output is given a
//! location beforehand, so a tensor in CUDA shared memory is read or written where it is and never
//! crosses to the host. Only a machine with a GPU can test this module.

use std::{collections::BTreeSet, ptr};

use despina_core::{Name, NamedTensor, RequestedOutput};
use despina_tensor::{Buffer, DataType, Device, DeviceMemory, Memory, Region, Result, Tensor};
use ort::{AsPointer, session::RunOptions, sys};

use super::{
    api::ort_call,
    session::InferenceSession,
    value::{InputBuffers, OrtHandle, OwnedValue, cpu_memory_info},
};
use crate::graph_info::GraphInfo;

/// Kernels load several elements at once, and a misaligned load would end the whole CUDA context.
const DEVICE_ALIGNMENT: usize = 16;

/// What one instance needs to bind tensors to its GPU.
pub struct GpuBinder {
    pub device: Device,
    /// ONNX Runtime's description of this GPU's memory.
    memory_info: OrtHandle<sys::OrtMemoryInfo>,
    /// The names of the BYTES outputs, which a GPU cannot hold.
    string_outputs: BTreeSet<Name>,
}

/// A finished output, which keeps its memory on the GPU allocated.
struct DeviceOutput {
    _value: OwnedValue,
}

// SAFETY: any thread may release a value.
unsafe impl Send for DeviceOutput {}
// SAFETY: the value is never used except to drop it.
unsafe impl Sync for DeviceOutput {}

impl GpuBinder {
    pub fn open(ordinal: u32, graph: &GraphInfo) -> Result<Self> {
        let mut memory_info = OrtHandle::null(ort::api().ReleaseMemoryInfo);
        // SAFETY: the call only writes the pointer.
        unsafe {
            ort_call!(CreateMemoryInfo(
                c"Cuda".as_ptr(),
                sys::OrtAllocatorType::OrtDeviceAllocator,
                ordinal as i32,
                sys::OrtMemType::OrtMemTypeDefault,
                &mut memory_info.pointer
            ))?
        };
        let strings = graph.outputs.iter().filter(|port| port.data_type() == Ok(DataType::Bytes));
        let string_outputs = strings.map(|port| Name::from(&port.name)).collect();
        Ok(Self { device: Device::open(ordinal.into())?, memory_info, string_outputs })
    }

    /// Whether a GPU's kernels can use the buffer's address.
    pub fn is_aligned(buffer: &Buffer) -> bool {
        buffer.address().addr().is_multiple_of(DEVICE_ALIGNMENT)
    }

    /// Does what [`InferenceSession::run`] does, and returns once the GPU has finished.
    ///
    /// Each input must be on this GPU or on the host, and each target on this GPU.
    pub fn run(
        &self,
        session: &InferenceSession,
        options: Option<&RunOptions>,
        inputs: &mut [NamedTensor],
        outputs: &[RequestedOutput],
        targets: &[Option<Tensor>],
    ) -> Result<Vec<NamedTensor>> {
        for input in inputs.iter_mut() {
            input.tensor.align();
        }
        for buffer in inputs.iter().map(|input| input.tensor.buffer()) {
            assert!(buffer.device().is_none() || self.can_use(buffer));
        }
        assert!(targets.iter().flatten().all(|target| self.can_use(target.buffer())));
        let raw_session = session.as_raw();
        let run_options = options.map_or(ptr::null(), AsPointer::ptr);
        let mut binding = OrtHandle::null(ort::api().ReleaseIoBinding);
        let mut allocator = ptr::null_mut();
        let mut list = ptr::null_mut();
        let mut count = 0;
        // SAFETY: the tensors are aligned, and outlive the binding, which keeps its own reference
        // to each view. The list has `count` values for us to own, and is the allocator's to free.
        let values: Vec<_> = unsafe {
            let view = |tensor: &Tensor| match tensor.buffer().device() {
                Some(_) => OwnedValue::view_memory(
                    self.memory_info.pointer,
                    tensor.buffer().address().cast_mut(),
                    tensor,
                ),
                None => OwnedValue::from_tensor(tensor),
            };
            ort_call!(CreateIoBinding(raw_session, &mut binding.pointer))?;
            let binding = binding.pointer;
            for NamedTensor { name, tensor } in inputs.iter() {
                ort_call!(BindInput(binding, session.c_name(name)?, view(tensor)?.as_raw()))?;
            }
            for (output, target) in outputs.iter().zip(targets) {
                let name = session.c_name(&output.name)?;
                let location = if self.stays_on_gpu(output) {
                    self.memory_info.pointer.cast_const()
                } else {
                    cpu_memory_info()?
                };
                match target {
                    Some(target) => ort_call!(BindOutput(binding, name, view(target)?.as_raw()))?,
                    None => ort_call!(BindOutputToDevice(binding, name, location))?,
                }
            }
            // Binding a host input starts a copy, on a different stream from the run's.
            if inputs.iter().any(|input| input.tensor.buffer().device().is_none()) {
                ort_call!(SynchronizeBoundInputs(binding))?;
            }
            ort_call!(RunWithBinding(raw_session, run_options, binding))?;
            ort_call!(GetAllocatorWithDefaultOptions(&mut allocator))?;
            ort_call!(GetBoundOutputValues(binding, allocator, &mut list, &mut count))?;
            let values = (0..count).map(|index| OwnedValue::from_raw(*list.add(index))).collect();
            ort_call!(AllocatorFree(allocator, list.cast()))?;
            values
        };
        let inputs = InputBuffers::new(inputs);
        let results = outputs.iter().zip(targets).zip(values).map(|((output, target), value)| {
            let tensor = match target {
                Some(target) => target.clone(),
                // SAFETY: the output was bound to this GPU, and `inputs` are all that the run viewed.
                None if self.stays_on_gpu(output) => unsafe { self.take_output(value, &inputs)? },
                // SAFETY: the output was bound to the host, and `inputs` are all that the run viewed.
                None => unsafe { value.into_tensor(&inputs)? },
            };
            Ok(NamedTensor { name: output.name.clone(), tensor })
        });
        results.collect()
    }

    /// Whether an output should be left in device memory, because the caller can take it from
    /// there. Classification reads an output on the host.
    fn stays_on_gpu(&self, output: &RequestedOutput) -> bool {
        let is_wanted_on_gpu = output.output_allocator.is_some()
            || output.destination.as_ref().is_some_and(|lease| lease.device().is_some());
        is_wanted_on_gpu && output.classes == 0 && !self.string_outputs.contains(&output.name)
    }

    /// Wraps an output that ONNX Runtime has allocated in a tensor, without copying it.
    ///
    /// # Safety
    /// The value's elements must be on this GPU, in its own memory or in one of the `inputs`.
    unsafe fn take_output(&self, value: OwnedValue, inputs: &InputBuffers<'_>) -> Result<Tensor> {
        let (data_type, shape) = value.type_and_shape()?;
        let data = value.data()?;
        let byte_size = shape.element_count() * data_type.byte_size().unwrap_or(0);
        if let Some(input) = inputs.find(data, byte_size) {
            return Tensor::new(data_type, shape, input);
        }
        // SAFETY: the value owns that memory, and the region keeps the value alive.
        let memory = unsafe { DeviceMemory::borrow(self.device, data.addr() as u64, byte_size) };
        let region = Region::new("output", Memory::Device(memory));
        let lease = region.into_lease(DeviceOutput { _value: value });
        Tensor::new(data_type, shape, Buffer::Shared(lease))
    }

    fn can_use(&self, buffer: &Buffer) -> bool {
        buffer.device() == Some(self.device) && Self::is_aligned(buffer)
    }
}
