//! A session on a GPU, which reads and writes device memory where it lies. Only a GPU can test this.

use std::{
    ffi::{CStr, CString},
    ptr, slice,
};

use despina_core::{Name, Named, RequestedOutput};
use despina_tensor::{
    Buffer, DataType, Device, DeviceMemory, Error, Memory, Region, Result, Tensor,
};
use ort::{AsPointer, session::builder::SessionBuilder, sys};

use super::{
    session::Session,
    value::{Value, call, cpu_memory},
};
use crate::{accelerators::Accelerator, graph::Graph};

pub struct Gpu {
    pub device: Device,
    memory: Owned<sys::OrtMemoryInfo>,
    /// The outputs that a GPU cannot hold.
    strings: Vec<Name>,
}

/// An object of the C API, and the function that releases it.
struct Owned<T>(*mut T, unsafe extern "system" fn(*mut T));

// SAFETY: ONNX Runtime's objects belong to no thread.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: the only one that is shared is a finished output, which nothing uses but its drop.
unsafe impl Sync for Owned<sys::OrtValue> {}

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
        inputs: &mut [Named],
        outputs: &[RequestedOutput],
        targets: &[Option<Tensor>],
    ) -> Result<Vec<Named>> {
        inputs.iter_mut().for_each(|input| input.tensor.align());
        let stays = |output: &RequestedOutput| {
            let is_wanted_here = output.outbox.is_some()
                || output.destination.as_ref().is_some_and(|lease| lease.device().is_some());
            is_wanted_here && output.classes == 0 && !self.strings.contains(&output.name)
        };
        let ((raw, run_options), mut binding) =
            (session.pointers(), Owned(ptr::null_mut(), ort::api().ReleaseIoBinding));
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
                call!(BindInput(binding.0, session.c_name(name)?, view(tensor)?.0))?;
            }
            for (output, target) in outputs.iter().zip(targets) {
                let name = session.c_name(&output.name)?;
                let place = if stays(output) { self.memory.0.cast_const() } else { cpu_memory()? };
                match target {
                    Some(target) => call!(BindOutput(binding.0, name, view(target)?.0))?,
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
            let values = (0..count).map(|at| Value(*list.add(at))).collect();
            call!(AllocatorFree(allocator, list.cast()))?;
            values
        };
        let buffers = || inputs.iter().map(|input| input.tensor.buffer());
        let results = outputs.iter().zip(targets).zip(values).map(|((output, target), value)| {
            let tensor = match target {
                Some(target) => target.clone(),
                None if stays(output) => self.adopt(value, buffers().cloned().collect())?,
                None => value.into_tensor(buffers())?,
            };
            Ok(Named { name: output.name.clone(), tensor })
        });
        results.collect()
    }

    /// An output that ONNX Runtime made on the GPU. It may be one of the `inputs`, as it is.
    fn adopt(&self, mut value: Value, inputs: Vec<Buffer>) -> Result<Tensor> {
        let ((data_type, shape), data) = (value.describe()?, value.data()?);
        if let Some(input) =
            inputs.into_iter().find(|input| input.address() == data.cast_const().cast())
        {
            return Tensor::new(data_type, shape, input);
        }
        let byte_size = shape.element_count() * data_type.byte_size().unwrap_or(0);
        let memory =
            Memory::Device(DeviceMemory::borrow(self.device, data.addr() as u64, byte_size));
        let owner = Owned(std::mem::take(&mut value.0), ort::api().ReleaseValue);
        Tensor::new(data_type, shape, Buffer::Shared(Region::new("output", memory).kept_by(owner)))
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
        Error::invalid(format!("{error}. Check the accelerator's parameters, and that {needs} libraries are on LD_LIBRARY_PATH; or pass --force-cpu"))
    })
}
