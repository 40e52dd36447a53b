//! Tensors into and out of ONNX Runtime, without a copy except for strings.
//!
//! `ort`'s own values need a Rust slice, which a client's shared memory cannot be, and allocate
//! several times each. These go through its bindings to the C API.

use std::{ffi::c_void, ptr, slice, sync::OnceLock};

use bytes::Bytes;
use despina_core::Named;
use despina_tensor::{Buffer, BufferMut, DataType, Error, Result, Shape, Tensor, strings};
use ort::{
    AsPointer,
    sys::{self, ONNXTensorElementDataType as Element},
    value::DynValue,
};
use smallvec::{SmallVec, smallvec};

/// Calls a function of the C API that gives a status.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        ort::Error::result_from_status((ort::api().$function)($($argument),*)).map_err(super::convert)
    };
}
pub(super) use call;

/// Owns an `OrtValue`, or is null for an output that ONNX Runtime is to allocate.
#[repr(transparent)]
pub struct Value(*mut sys::OrtValue);

/// The buffers of a run's inputs, in the order of their addresses and sizes.
pub struct Inputs<'a>(SmallVec<[&'a Buffer; 4]>);

impl<'a> Inputs<'a> {
    pub fn new(inputs: &'a [Named]) -> Self {
        let mut buffers = SmallVec::from_iter(inputs.iter().map(|input| input.tensor.buffer()));
        buffers.sort_unstable_by_key(|buffer: &&Buffer| (buffer.address(), buffer.len()));
        Self(buffers)
    }

    /// A graph may hand back one of its inputs as it is, and then the memory is that input's.
    pub fn find(&self, data: *mut c_void, byte_size: usize) -> Option<Buffer> {
        let wanted = (data.cast_const().cast(), byte_size);
        let found = self.0.binary_search_by_key(&wanted, |buffer| (buffer.address(), buffer.len()));
        found.ok().map(|at| self.0[at].clone())
    }
}

impl Value {
    pub const NULL: Self = Self(ptr::null_mut());

    /// # Safety
    /// It must be a live value that nothing else will release.
    pub unsafe fn from_raw(value: *mut sys::OrtValue) -> Self {
        Self(value)
    }

    pub fn as_raw(&self) -> *mut sys::OrtValue {
        self.0
    }

    /// A view of the tensor's own memory, or a copy if it holds strings.
    ///
    /// # Safety
    /// The tensor must be aligned, and must outlive the value.
    pub unsafe fn over(tensor: &Tensor) -> Result<Self> {
        let buffer = tensor.buffer();
        if tensor.data_type() != DataType::Bytes {
            // SAFETY: the caller vouches for the tensor's own memory.
            return unsafe { Self::over_memory(buffer.as_ptr().cast_mut(), tensor) };
        }
        let dims: SmallVec<[i64; 8]> = tensor.shape().signed().collect();
        let (element, mut value) = (element(DataType::Bytes), Self::NULL);
        // SAFETY: a BYTES tensor holds as many elements as its shape says, and each is copied into
        // room of its own length. This call, unlike FillStringTensor, keeps NUL bytes.
        unsafe {
            let mut allocator = ptr::null_mut();
            call!(GetAllocatorWithDefaultOptions(&mut allocator))?;
            call!(CreateTensorAsOrtValue(
                allocator,
                dims.as_ptr(),
                dims.len(),
                element,
                &mut value.0
            ))?;
            for (at, text) in strings::elements(&buffer.to_bytes()).enumerate() {
                let mut room = ptr::null_mut();
                call!(GetResizedStringTensorElementBuffer(value.0, at, text.len(), &mut room))?;
                ptr::copy_nonoverlapping(text.as_ptr(), room.cast(), text.len());
            }
        }
        Ok(value)
    }

    /// A view of `data` with the type, shape and size of `like`, which is not BYTES.
    ///
    /// # Safety
    /// The memory must be aligned and that large, and must outlive the value.
    pub unsafe fn over_memory(data: *mut u8, like: &Tensor) -> Result<Self> {
        // SAFETY: the caller vouches for the memory, which is the host's.
        unsafe { Self::over_memory_in(cpu_memory()?, data, like) }
    }

    /// # Safety
    /// As for [`Self::over_memory`], and `place` must describe where the memory is.
    pub unsafe fn over_memory_in(
        place: *const sys::OrtMemoryInfo,
        data: *mut u8,
        like: &Tensor,
    ) -> Result<Self> {
        let dims: SmallVec<[i64; 8]> = like.shape().signed().collect();
        let (element, byte_size, mut value) =
            (element(like.data_type()), like.buffer().len(), Self::NULL);
        // SAFETY: a tensor's size is exactly what its shape calls for.
        unsafe {
            call!(CreateTensorWithDataAsOrtValue(
                place,
                data.cast(),
                byte_size,
                dims.as_ptr(),
                dims.len(),
                element,
                &mut value.0
            ))?
        };
        Ok(value)
    }

    /// Takes over an output that ONNX Runtime has made.
    ///
    /// # Safety
    /// Its elements must be on the host, in memory that is its own or one of the `inputs`.
    pub unsafe fn into_tensor(self, inputs: &Inputs<'_>) -> Result<Tensor> {
        let (data_type, shape) = self.describe()?;
        let count = shape.element_count();
        let buffer = match data_type.byte_size() {
            _ if count == 0 => Bytes::new().into(),
            None => self.strings(count)?.into(),
            Some(size) => {
                let data = self.data()?;
                let byte_size = count * size;
                let own = || Bytes::from_owner(Output { _value: self, data, byte_size }).into();
                inputs.find(data, byte_size).unwrap_or_else(own)
            }
        };
        Tensor::new(data_type, shape, buffer)
    }

    /// For a value that [`Self::describe`] has shown to be a tensor.
    pub fn data(&self) -> Result<*mut c_void> {
        let mut data = ptr::null_mut();
        // SAFETY: the value is live, and this only writes the pointer.
        unsafe { call!(GetTensorMutableData(self.0, &mut data)) }.map(|()| data)
    }

    pub fn describe(&self) -> Result<(DataType, Shape)> {
        if self.0.is_null() {
            return Err(Error::internal("ONNX Runtime left an output empty"));
        }
        let (mut info, mut element, mut rank) =
            (ptr::null_mut(), Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED, 0);
        // SAFETY: the value is live, and one of the model's outputs, whose types were checked at
        // load. `dims` has the room that the rank asks for, and `info` is released once.
        let dims = unsafe {
            call!(GetTensorTypeAndShape(self.0, &mut info))?;
            let ranked = call!(GetTensorElementType(info, &mut element))
                .and(call!(GetDimensionsCount(info, &mut rank)));
            let mut dims: SmallVec<[i64; 8]> = smallvec![0; rank];
            let read = ranked.and(call!(GetDimensions(info, dims.as_mut_ptr(), rank)));
            (ort::api().ReleaseTensorTypeAndShapeInfo)(info);
            read.map(|()| dims)?
        };
        let data_type = crate::graph::data_type(element as i32)
            .ok_or_else(|| Error::internal(format!("an output is {element:?}")))?;
        Ok((data_type, Shape::from_signed(&dims)?))
    }

    /// It copies one element at a time, so that nothing but the result is as large as the tensor.
    fn strings(&self, count: usize) -> Result<Bytes> {
        let mut byte_size = 0;
        // SAFETY: the value is live, and this only writes the size.
        unsafe { call!(GetStringTensorDataLength(self.0, &mut byte_size))? };
        let mut framed = BufferMut::try_with_capacity(byte_size + count * strings::PREFIX_BYTES)?;
        let mut text = Vec::<u8>::new();
        for at in 0..count {
            let mut length = 0;
            // SAFETY: ONNX Runtime checks the type and the index, and `text` has the room asked for.
            unsafe {
                call!(GetStringTensorElementLength(self.0, at, &mut length))?;
                text.resize(length, 0);
                call!(GetStringTensorElement(self.0, length, at, text.as_mut_ptr().cast()))?;
            }
            strings::push(&mut framed, &text)?;
        }
        Ok(framed.freeze())
    }
}

/// In bytes.
#[derive(Default)]
pub struct StringLengths {
    pub total: usize,
    pub longest: usize,
}

/// `ort` would copy the strings, and refuses those that are not UTF-8.
pub fn string_lengths(tensor: &DynValue) -> ort::Result<StringLengths> {
    let mut lengths = StringLengths::default();
    for at in 0..tensor.dtype().tensor_shape().map_or(0, |shape| shape.num_elements()) {
        let mut length = 0;
        // SAFETY: the value is live, and ONNX Runtime checks the type and the index.
        unsafe {
            let measure = ort::api().GetStringTensorElementLength;
            ort::Error::result_from_status(measure(tensor.ptr(), at, &mut length))?;
        }
        lengths.total += length;
        lengths.longest = lengths.longest.max(length);
    }
    Ok(lengths)
}

impl Drop for Value {
    fn drop(&mut self) {
        // SAFETY: we own the value, and releasing null is allowed.
        unsafe { (ort::api().ReleaseValue)(self.0) }
    }
}

/// An output's memory. The value keeps its allocator alive, so it may outlive its session.
struct Output {
    _value: Value,
    data: *mut c_void,
    byte_size: usize,
}

// SAFETY: nothing writes to a finished output, and any thread may release it.
unsafe impl Send for Output {}

impl AsRef<[u8]> for Output {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the value owns that many initialised bytes there, and lives as long as `self`.
        unsafe { slice::from_raw_parts(self.data.cast(), self.byte_size) }
    }
}

/// The description of ordinary memory, made once and never freed.
pub fn cpu_memory() -> Result<*const sys::OrtMemoryInfo> {
    static ADDRESS: OnceLock<Result<usize>> = OnceLock::new();
    let address = ADDRESS.get_or_init(|| {
        let mut info = ptr::null_mut();
        // SAFETY: it only writes the pointer.
        unsafe {
            call!(CreateCpuMemoryInfo(
                sys::OrtAllocatorType::OrtDeviceAllocator,
                sys::OrtMemType::OrtMemTypeDefault,
                &mut info
            ))?
        };
        Ok(info.expose_provenance())
    });
    address.clone().map(ptr::with_exposed_provenance)
}

fn element(data_type: DataType) -> Element {
    match data_type {
        DataType::Bool => Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL,
        DataType::Uint8 => Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8,
        DataType::Uint16 => Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16,
        DataType::Uint32 => Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32,
        DataType::Uint64 => Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64,
        DataType::Int8 => Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8,
        DataType::Int16 => Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16,
        DataType::Int32 => Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32,
        DataType::Int64 => Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64,
        DataType::Fp16 => Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16,
        DataType::Bf16 => Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16,
        DataType::Fp32 => Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,
        DataType::Fp64 => Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE,
        DataType::Bytes => Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING,
    }
}
