//! Converts between our tensors and ONNX Runtime's `OrtValue`, without a copy except for strings.
//!
//! The `ort` crate's own value types need a Rust slice, which a client's shared memory must never
//! be, and each of them allocates several times. So this module calls the C API directly.

use std::{ffi::c_void, ptr, slice, sync::OnceLock};

use bytes::Bytes;
use despina_core::NamedTensor;
use despina_tensor::{Buffer, BufferMut, DataType, Error, Result, Shape, Tensor, strings};
use ort::{
    AsPointer,
    sys::{self, ONNXTensorElementDataType as ElementType},
    value::DynValue,
};
use smallvec::{SmallVec, smallvec};

use super::api::ort_call;
use crate::graph::schema;

/// An `OrtValue` that is released on drop, or null for an output that ONNX Runtime is to allocate.
///
/// The layout is that of the pointer, so a slice of these can be passed to the C API as an array.
#[repr(transparent)]
pub struct OwnedValue(*mut sys::OrtValue);

impl OwnedValue {
    pub const NULL: Self = Self(ptr::null_mut());

    /// # Safety
    /// `value` must be a live value that nothing else will release.
    pub unsafe fn from_raw(value: *mut sys::OrtValue) -> Self {
        Self(value)
    }

    pub fn as_raw(&self) -> *mut sys::OrtValue {
        self.0
    }

    /// Returns a view of a tensor on the host, or a copy if the tensor holds strings.
    ///
    /// # Safety
    /// The tensor must be aligned, and must outlive the value.
    pub unsafe fn from_tensor(tensor: &Tensor) -> Result<Self> {
        let buffer = tensor.buffer();
        if tensor.data_type() != DataType::Bytes {
            // SAFETY: the caller vouches for the tensor's memory.
            return unsafe { Self::view_host_memory(buffer.as_ptr().cast_mut(), tensor) };
        }
        let dims: SmallVec<[i64; 8]> = tensor.shape().signed().collect();
        let mut value = Self::NULL;
        // SAFETY: a BYTES tensor holds as many elements as its shape says, and each is copied into
        // a buffer of its own length. Unlike `FillStringTensor`, this way keeps NUL bytes.
        unsafe {
            let mut allocator = ptr::null_mut();
            ort_call!(GetAllocatorWithDefaultOptions(&mut allocator))?;
            ort_call!(CreateTensorAsOrtValue(
                allocator,
                dims.as_ptr(),
                dims.len(),
                element_type(DataType::Bytes),
                &mut value.0
            ))?;
            for (index, text) in strings::elements(&buffer.to_bytes()).enumerate() {
                let mut copy = ptr::null_mut();
                ort_call!(GetResizedStringTensorElementBuffer(
                    value.0,
                    index,
                    text.len(),
                    &mut copy
                ))?;
                ptr::copy_nonoverlapping(text.as_ptr(), copy.cast(), text.len());
            }
        }
        Ok(value)
    }

    /// Returns a view of `data` with the type, shape and size of `like`, which is not BYTES.
    ///
    /// # Safety
    /// The memory must be on the host, aligned and as large as `like`, and must outlive the value.
    pub unsafe fn view_host_memory(data: *mut u8, like: &Tensor) -> Result<Self> {
        // SAFETY: the caller vouches for the memory, which is the host's.
        unsafe { Self::view_memory(cpu_memory_info()?, data, like) }
    }

    /// Does what [`Self::view_host_memory`] does, for memory on any device.
    ///
    /// # Safety
    /// `location` must describe where the memory is. The memory must be aligned and as large as
    /// `like`, and must outlive the value.
    pub unsafe fn view_memory(
        location: *const sys::OrtMemoryInfo,
        data: *mut u8,
        like: &Tensor,
    ) -> Result<Self> {
        let dims: SmallVec<[i64; 8]> = like.shape().signed().collect();
        let mut value = Self::NULL;
        // SAFETY: a tensor's size is exactly what its shape calls for.
        unsafe {
            ort_call!(CreateTensorWithDataAsOrtValue(
                location,
                data.cast(),
                like.buffer().len(),
                dims.as_ptr(),
                dims.len(),
                element_type(like.data_type()),
                &mut value.0
            ))?
        };
        Ok(value)
    }

    /// Turns an output that ONNX Runtime has allocated into a tensor.
    ///
    /// # Safety
    /// The value's elements must be on the host, in its own memory or in one of the `inputs`.
    pub unsafe fn into_tensor(self, inputs: &InputBuffers<'_>) -> Result<Tensor> {
        let (data_type, shape) = self.type_and_shape()?;
        let count = shape.element_count();
        let buffer = match data_type.byte_size() {
            _ if count == 0 => Bytes::new().into(),
            None => self.copy_strings(count)?.into(),
            Some(element_size) => {
                let data = self.data()?;
                let byte_size = count * element_size;
                match inputs.find(data, byte_size) {
                    Some(input) => input,
                    None => Bytes::from_owner(HostOutput { _value: self, data, byte_size }).into(),
                }
            }
        };
        Tensor::new(data_type, shape, buffer)
    }

    /// Returns the address of the elements. Call it only after [`Self::type_and_shape`] has shown
    /// that the value is a tensor.
    pub fn data(&self) -> Result<*mut c_void> {
        let mut data = ptr::null_mut();
        // SAFETY: the value is live, and the call only writes the pointer.
        unsafe { ort_call!(GetTensorMutableData(self.0, &mut data))? };
        Ok(data)
    }

    /// Returns the type and the shape of one of a run's outputs.
    pub fn type_and_shape(&self) -> Result<(DataType, Shape)> {
        if self.0.is_null() {
            return Err(Error::internal("ONNX Runtime left an output empty"));
        }
        let mut info = ptr::null_mut();
        let mut element = ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
        let mut rank = 0;
        // SAFETY: the value is live, and is one of the model's outputs, whose types were checked at
        // load. `dims` has room for `rank` sizes, and `info` is released once.
        let dims = unsafe {
            ort_call!(GetTensorTypeAndShape(self.0, &mut info))?;
            // Errors are returned only after `info` has been released.
            let got_type = ort_call!(GetTensorElementType(info, &mut element));
            let got_rank = ort_call!(GetDimensionsCount(info, &mut rank));
            let mut dims: SmallVec<[i64; 8]> = smallvec![0; rank];
            let got_dims = ort_call!(GetDimensions(info, dims.as_mut_ptr(), rank));
            (ort::api().ReleaseTensorTypeAndShapeInfo)(info);
            got_type.and(got_rank).and(got_dims)?;
            dims
        };
        let data_type = schema::data_type(element as i32)
            .ok_or_else(|| Error::internal(format!("an output is {element:?}")))?;
        Ok((data_type, Shape::from_signed(&dims)?))
    }

    /// Copies a tensor's strings into the length-prefixed form of BYTES. It takes one element at a
    /// time, so that no buffer but the result is as large as the tensor.
    fn copy_strings(&self, count: usize) -> Result<Bytes> {
        let mut byte_size = 0;
        // SAFETY: the value is live, and the call only writes the size.
        unsafe { ort_call!(GetStringTensorDataLength(self.0, &mut byte_size))? };
        let mut framed = BufferMut::try_with_capacity(byte_size + count * strings::PREFIX_BYTES)?;
        let mut text = Vec::<u8>::new();
        for index in 0..count {
            let mut length = 0;
            // SAFETY: ONNX Runtime checks the type and the index, and `text` holds `length` bytes.
            unsafe {
                ort_call!(GetStringTensorElementLength(self.0, index, &mut length))?;
                text.resize(length, 0);
                ort_call!(GetStringTensorElement(self.0, length, index, text.as_mut_ptr().cast()))?;
            }
            strings::push(&mut framed, &text)?;
        }
        Ok(framed.freeze())
    }
}

impl Drop for OwnedValue {
    fn drop(&mut self) {
        // SAFETY: we own the value, and releasing null is allowed.
        unsafe { (ort::api().ReleaseValue)(self.0) }
    }
}

/// The buffers of a run's inputs, sorted by address and size.
///
/// A graph may return one of its inputs unchanged. The output's value then does not own its memory,
/// so the output's tensor must share the input's buffer to keep that memory alive.
pub struct InputBuffers<'a>(SmallVec<[&'a Buffer; 4]>);

impl<'a> InputBuffers<'a> {
    pub fn new(inputs: &'a [NamedTensor]) -> Self {
        let mut buffers: SmallVec<[&Buffer; 4]> =
            inputs.iter().map(|input| input.tensor.buffer()).collect();
        buffers.sort_unstable_by_key(|buffer| (buffer.address(), buffer.len()));
        Self(buffers)
    }

    /// Returns the input's buffer that has exactly this address and size, if there is one.
    pub fn find(&self, data: *mut c_void, byte_size: usize) -> Option<Buffer> {
        let wanted = (data.cast_const().cast(), byte_size);
        let found = self.0.binary_search_by_key(&wanted, |buffer| (buffer.address(), buffer.len()));
        found.ok().map(|index| self.0[index].clone())
    }
}

/// The memory of an output on the host. The value keeps its allocator alive, so an output may
/// outlive its session.
struct HostOutput {
    _value: OwnedValue,
    data: *mut c_void,
    byte_size: usize,
}

// SAFETY: nothing writes to a finished output, and any thread may release it.
unsafe impl Send for HostOutput {}

impl AsRef<[u8]> for HostOutput {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the value owns that many initialised bytes there, and lives as long as `self`.
        unsafe { slice::from_raw_parts(self.data.cast(), self.byte_size) }
    }
}

/// Any other object of the C API, together with the function that releases it on drop.
pub struct OrtHandle<T> {
    /// The object. Only the `Create` function that matches `release` may write this field.
    pub pointer: *mut T,
    release: unsafe extern "system" fn(*mut T),
}

// SAFETY: ONNX Runtime's objects belong to no thread.
unsafe impl<T> Send for OrtHandle<T> {}

impl<T> OrtHandle<T> {
    /// Returns an empty handle, for a `Create` function of the C API to fill.
    pub fn null(release: unsafe extern "system" fn(*mut T)) -> Self {
        Self { pointer: ptr::null_mut(), release }
    }
}

impl<T> Drop for OrtHandle<T> {
    fn drop(&mut self) {
        // SAFETY: we own the object, and releasing null is allowed.
        unsafe { (self.release)(self.pointer) }
    }
}

/// The lengths of the strings in a tensor, in bytes.
#[derive(Default)]
pub struct StringLengths {
    pub total: usize,
    pub longest: usize,
}

/// Measures a tensor's strings in place. The `ort` crate would copy them, and refuses any that is
/// not UTF-8.
pub fn string_lengths(tensor: &DynValue) -> ort::Result<StringLengths> {
    let mut lengths = StringLengths::default();
    let count = tensor.dtype().tensor_shape().map_or(0, |shape| shape.num_elements());
    for index in 0..count {
        let mut length = 0;
        // SAFETY: the value is live, and ONNX Runtime checks the type and the index.
        unsafe {
            let measure = ort::api().GetStringTensorElementLength;
            ort::Error::result_from_status(measure(tensor.ptr(), index, &mut length))?;
        }
        lengths.total += length;
        lengths.longest = lengths.longest.max(length);
    }
    Ok(lengths)
}

/// Returns ONNX Runtime's description of host memory, which is created once and never freed.
pub fn cpu_memory_info() -> Result<*const sys::OrtMemoryInfo> {
    // A static cannot hold a raw pointer, so it holds the address.
    static ADDRESS: OnceLock<Result<usize>> = OnceLock::new();
    let address = ADDRESS.get_or_init(|| {
        let mut info = ptr::null_mut();
        // SAFETY: the call only writes the pointer.
        unsafe {
            ort_call!(CreateCpuMemoryInfo(
                sys::OrtAllocatorType::OrtDeviceAllocator,
                sys::OrtMemType::OrtMemTypeDefault,
                &mut info
            ))?
        };
        Ok(info.expose_provenance())
    });
    address.clone().map(ptr::with_exposed_provenance)
}

fn element_type(data_type: DataType) -> ElementType {
    match data_type {
        DataType::Bool => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL,
        DataType::Uint8 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8,
        DataType::Uint16 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16,
        DataType::Uint32 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32,
        DataType::Uint64 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64,
        DataType::Int8 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8,
        DataType::Int16 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16,
        DataType::Int32 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32,
        DataType::Int64 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64,
        DataType::Fp16 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16,
        DataType::Bf16 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16,
        DataType::Fp32 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,
        DataType::Fp64 => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE,
        DataType::Bytes => ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING,
    }
}
