//! A session on a GPU, which reads and writes device memory where it lies. Only a GPU can test this.

use std::{
    collections::BTreeSet,
    ffi::{CStr, CString},
    ptr, slice,
};

use despina_core::{Name, Named, RequestedOutput};
use despina_tensor::{
    Buffer, DataType, Device, DeviceMemory, Error, Memory, Region, Result, Tensor,
};
use ort::{
    AsPointer,
    session::{RunOptions, builder::SessionBuilder},
    sys,
};

use super::{
    session::Session,
    value::{Inputs, Value, call, cpu_memory},
};
use crate::{accelerators::Accelerator, graph::Graph};

pub struct Gpu {
    pub device: Device,
    memory: Owned<sys::OrtMemoryInfo>,
    /// The outputs that a GPU cannot hold.
    strings: BTreeSet<Name>,
}

/// An object of the C API, and the function that releases it.
struct Owned<T>(*mut T, unsafe extern "system" fn(*mut T));

// SAFETY: ONNX Runtime's objects belong to no thread.
unsafe impl<T> Send for Owned<T> {}

/// A finished output, which keeps its memory on the GPU.
struct Output {
    _value: Value,
}

// SAFETY: any thread may release a value.
unsafe impl Send for Output {}
// SAFETY: nothing uses it but its drop.
unsafe impl Sync for Output {}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: we own it, and releasing null is allowed.
        unsafe { self.1(self.0) }
    }
}

impl Gpu {
    pub fn open(ordinal: u32, graph: &Graph) -> Result<Self> {
        let mut memory = Owned(ptr::null_mut(), ort::api().ReleaseMemoryInfo);
        let (kind, usage) =
            (sys::OrtAllocatorType::OrtDeviceAllocator, sys::OrtMemType::OrtMemTypeDefault);
        // SAFETY: it only writes the pointer.
        unsafe {
            call!(CreateMemoryInfo(c"Cuda".as_ptr(), kind, ordinal as i32, usage, &mut memory.0))?
        };
        let strings = graph.outputs.iter().filter(|port| port.data_type() == Ok(DataType::Bytes));
        let strings = strings.map(|port| Name::from(&port.name)).collect();
        Ok(Self { device: Device::open(ordinal.into())?, memory, strings })
    }

    /// Kernels load several elements at once, and a misaligned load would end the whole context.
    pub fn is_aligned(buffer: &Buffer) -> bool {
        buffer.address().addr().is_multiple_of(16)
    }

    /// As [`Session::run`]. An input is on this GPU or on the host, and a target on this GPU. The
    /// run has finished on the GPU by the time that this returns.
    pub fn run(
        &self,
        session: &Session,
        options: Option<&RunOptions>,
        inputs: &mut [Named],
        outputs: &[RequestedOutput],
        targets: &[Option<Tensor>],
    ) -> Result<Vec<Named>> {
        inputs.iter_mut().for_each(|input| input.tensor.align());
        for buffer in inputs.iter().map(|input| input.tensor.buffer()) {
            assert!(buffer.device().is_none() || self.can_use(buffer));
        }
        assert!(targets.iter().flatten().all(|target| self.can_use(target.buffer())));
        let stays = |output: &RequestedOutput| {
            let is_wanted_here = output.outbox.is_some()
                || output.destination.as_ref().is_some_and(|lease| lease.device().is_some());
            is_wanted_here && output.classes == 0 && !self.strings.contains(&output.name)
        };
        let raw = session.pointer();
        let run_options = options.map_or(ptr::null(), AsPointer::ptr);
        let mut binding = Owned(ptr::null_mut(), ort::api().ReleaseIoBinding);
        let (mut allocator, mut list, mut count) = (ptr::null_mut(), ptr::null_mut(), 0);
        // SAFETY: the tensors are aligned, and outlive the binding, which keeps its own reference
        // to each view. The list has `count` values for us to own, and is the allocator's to free.
        let values: Vec<_> = unsafe {
            let view = |tensor: &Tensor| match tensor.buffer().device() {
                Some(_) => Value::over_memory_in(
                    self.memory.0,
                    tensor.buffer().address().cast_mut(),
                    tensor,
                ),
                None => Value::over(tensor),
            };
            call!(CreateIoBinding(raw, &mut binding.0))?;
            for Named { name, tensor } in inputs.iter() {
                call!(BindInput(binding.0, session.c_name(name)?, view(tensor)?.as_raw()))?;
            }
            for (output, target) in outputs.iter().zip(targets) {
                let name = session.c_name(&output.name)?;
                let place = if stays(output) { self.memory.0.cast_const() } else { cpu_memory()? };
                match target {
                    Some(target) => call!(BindOutput(binding.0, name, view(target)?.as_raw()))?,
                    None => call!(BindOutputToDevice(binding.0, name, place))?,
                }
            }
            // Binding a host input starts a copy, on another stream than the run's.
            if inputs.iter().any(|input| input.tensor.buffer().device().is_none()) {
                call!(SynchronizeBoundInputs(binding.0))?;
            }
            call!(RunWithBinding(raw, run_options, binding.0))?;
            call!(GetAllocatorWithDefaultOptions(&mut allocator))?;
            call!(GetBoundOutputValues(binding.0, allocator, &mut list, &mut count))?;
            let values = (0..count).map(|at| Value::from_raw(*list.add(at))).collect();
            call!(AllocatorFree(allocator, list.cast()))?;
            values
        };
        let inputs = Inputs::new(inputs);
        let results = outputs.iter().zip(targets).zip(values).map(|((output, target), value)| {
            let tensor = match target {
                Some(target) => target.clone(),
                // SAFETY: it was bound to this GPU, and `inputs` are all that the run viewed.
                None if stays(output) => unsafe { self.adopt(value, &inputs)? },
                // SAFETY: as above, but it was bound to the host.
                None => unsafe { value.into_tensor(&inputs)? },
            };
            Ok(Named { name: output.name.clone(), tensor })
        });
        results.collect()
    }

    /// Takes over an output that ONNX Runtime has made.
    ///
    /// # Safety
    /// Its elements must be on this GPU, in memory that is its own or one of the `inputs`.
    unsafe fn adopt(&self, value: Value, inputs: &Inputs<'_>) -> Result<Tensor> {
        let (data_type, shape) = value.describe()?;
        let data = value.data()?;
        let byte_size = shape.element_count() * data_type.byte_size().unwrap_or(0);
        if let Some(input) = inputs.find(data, byte_size) {
            return Tensor::new(data_type, shape, input);
        }
        // SAFETY: the value owns that memory, and the region keeps the value.
        let memory = unsafe { DeviceMemory::borrow(self.device, data.addr() as u64, byte_size) };
        let lease = Region::new("output", Memory::Device(memory)).kept_by(Output { _value: value });
        Tensor::new(data_type, shape, Buffer::Shared(lease))
    }

    fn can_use(&self, buffer: &Buffer) -> bool {
        buffer.device() == Some(self.device) && Self::is_aligned(buffer)
    }
}

pub fn has_provider(name: &str) -> bool {
    let (mut list, mut count) = (ptr::null_mut(), 0);
    // SAFETY: on success the list has `count` strings, and is released once.
    unsafe {
        call!(GetAvailableProviders(&mut list, &mut count)).is_ok() && {
            let names = slice::from_raw_parts(list, count as usize);
            let is_there =
                names.iter().any(|&one| CStr::from_ptr(one).to_bytes() == name.as_bytes());
            call!(ReleaseAvailableProviders(list, count)).is_ok() && is_there
        }
    }
}

pub fn append(builder: &mut SessionBuilder, accelerator: &Accelerator, ordinal: u32) -> Result<()> {
    let (api, mut options) = (ort::api(), accelerator.options.clone());
    options.insert("device_id".to_owned(), ordinal.to_string());
    let texts = options.into_iter().flat_map(|(key, value)| [key, value]).map(CString::new);
    let texts: Vec<_> = texts
        .collect::<Result<_, _>>()
        .map_err(|_| Error::invalid("an accelerator's parameter holds a NUL"))?;
    let (keys, values): (Vec<_>, Vec<_>) =
        texts.chunks(2).map(|pair| (pair[0].as_ptr(), pair[1].as_ptr())).unzip();
    macro_rules! append {
        ($release:ident, $create:ident, $update:ident, $append:ident) => {{
            let mut options = Owned(ptr::null_mut(), api.$release);
            call!($create(&mut options.0))
                .and_then(|()| {
                    call!($update(options.0, keys.as_ptr(), values.as_ptr(), keys.len()))
                })
                .and_then(|()| call!($append(builder.ptr_mut(), options.0)))
        }};
    }
    // SAFETY: the strings and the builder are live, and the lists have one length.
    let (outcome, needs) = unsafe {
        match accelerator.is_tensorrt {
            true => (
                append!(
                    ReleaseTensorRTProviderOptions,
                    CreateTensorRTProviderOptions,
                    UpdateTensorRTProviderOptions,
                    SessionOptionsAppendExecutionProvider_TensorRT_V2
                ),
                "TensorRT's",
            ),
            false => (
                append!(
                    ReleaseCUDAProviderOptions,
                    CreateCUDAProviderOptions,
                    UpdateCUDAProviderOptions,
                    SessionOptionsAppendExecutionProvider_CUDA_V2
                ),
                "CUDA's and cuDNN's",
            ),
        }
    };
    outcome.map_err(|error| {
        Error::invalid(format!("{error}. Check the accelerator's parameters, and that {needs} libraries are on LD_LIBRARY_PATH (the current wheel needs CUDA 13); or pass --force-cpu"))
    })
}
