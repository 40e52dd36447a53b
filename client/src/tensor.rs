use bytemuck::{CheckedBitPattern, NoUninit, checked};
use bytes::Bytes;
use despina_tensor::{Buffer, Shape, strings};
use half::{bf16, f16};
use ndarray::{Array, ArrayView, CowArray, Dimension, IxDyn};

use crate::{DataType, Error, Result};

/// A type, a shape and row-major elements: in this process, in a [`Region`](crate::Region), or in
/// memory that its owner lent. Clones share the elements.
///
/// ```
/// use despina_client::{Tensor, half::f16, ndarray::Array2};
///
/// let array = Array2::from_elem((2, 3), f16::ONE);
/// let address = array.as_ptr();
/// let tensor = Tensor::from(array);
/// assert_eq!(tensor.shape(), [2, 3]);
/// assert_eq!(tensor.view::<f16>()?.as_ptr(), address);
/// assert!(tensor.view::<f32>().is_err());
/// # Ok::<_, despina_client::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Tensor(pub(crate) despina_tensor::Tensor);

/// The Rust type of a tensor's elements.
pub trait Element: NoUninit + CheckedBitPattern + Send + sealed::Sealed {
    const DATA_TYPE: DataType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($type:ty: $name:ident),*) => {$(
        impl sealed::Sealed for $type {}

        impl Element for $type {
            const DATA_TYPE: DataType = DataType::$name;
        }
    )*};
}
elements!(bool: Bool, u8: Uint8, u16: Uint16, u32: Uint32, u64: Uint64, i8: Int8, i16: Int16, i32: Int32);
elements!(i64: Int64, f16: Fp16, bf16: Bf16, f32: Fp32, f64: Fp64);

impl Tensor {
    /// From the protocol's own layout: little-endian, with a 4-byte length before each BYTES element.
    pub fn from_bytes(
        data_type: DataType,
        shape: &[usize],
        bytes: impl Into<Bytes>,
    ) -> Result<Self> {
        Self::over(data_type, shape, Buffer::Host(bytes.into()))
    }

    /// A BYTES tensor of one dimension.
    pub fn from_strings(elements: impl IntoIterator<Item: AsRef<[u8]>>) -> Result<Self> {
        despina_tensor::Tensor::of_strings(elements).map(Self).map_err(Error::of)
    }

    pub(crate) fn over(data_type: DataType, shape: &[usize], buffer: Buffer) -> Result<Self> {
        let tensor = Shape::new(shape.iter().copied())
            .and_then(|shape| despina_tensor::Tensor::new(data_type, shape, buffer));
        tensor.map(Self).map_err(Error::of)
    }

    pub fn data_type(&self) -> DataType {
        self.0.data_type()
    }

    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    pub fn byte_size(&self) -> usize {
        self.0.buffer().len()
    }

    /// The CUDA device that holds the elements, if one does.
    pub fn device(&self) -> Option<u32> {
        self.0.buffer().device().map(|device| device.ordinal())
    }

    /// The same elements in another shape.
    pub fn reshape(mut self, shape: &[usize]) -> Result<Self> {
        Shape::new(shape.iter().copied())
            .and_then(|shape| self.0.reshape(shape))
            .map_err(Error::of)?;
        Ok(self)
    }

    /// Borrows the elements. They are copied only if they are misaligned, in a region, which can
    /// change, or on a GPU.
    pub fn view<T: Element>(&self) -> Result<CowArray<'_, T, IxDyn>> {
        self.expect(T::DATA_TYPE)?;
        const FITS: &str = "a tensor's size is what its shape calls for";
        match self.0.buffer() {
            Buffer::Host(bytes) if self.0.is_aligned() => {
                Ok(ArrayView::from_shape(self.shape(), cast(bytes)?).expect(FITS).into())
            }
            buffer => {
                let copy = cast(&buffer.aligned_copy())?.to_vec();
                buffer.verify().map_err(Error::of)?;
                Ok(Array::from_shape_vec(self.shape(), copy).expect(FITS).into())
            }
        }
    }

    /// The elements of a BYTES tensor.
    pub fn byte_strings(&self) -> Result<Vec<Bytes>> {
        let bytes = self.expect(DataType::Bytes).and_then(|()| self.to_bytes())?;
        Ok(strings::elements(&bytes).map(|element| bytes.slice_ref(element)).collect())
    }

    /// The elements of a BYTES tensor that holds UTF-8.
    pub fn strings(&self) -> Result<Vec<String>> {
        let texts = self.byte_strings()?.into_iter().map(|bytes| String::from_utf8(bytes.into()));
        texts
            .collect::<Result<_, _>>()
            .map_err(|_| Error::invalid("an element is not UTF-8; use byte_strings"))
    }

    /// In the layout of [`Self::from_bytes`]. They are copied only out of a region or a GPU.
    pub fn to_bytes(&self) -> Result<Bytes> {
        let bytes = self.0.buffer().to_bytes();
        self.0.buffer().verify().map(|()| bytes).map_err(Error::of)
    }

    fn expect(&self, wanted: DataType) -> Result<()> {
        match self.data_type() {
            own if own == wanted => Ok(()),
            own => Err(Error::invalid(format!("the tensor is {own}, not {wanted}"))),
        }
    }
}

fn cast<T: Element>(bytes: &[u8]) -> Result<&[T]> {
    match bytes {
        [] => Ok(&[]),
        _ => checked::try_cast_slice(bytes)
            .map_err(|_| Error::invalid("a BOOL element is neither 0 nor 1; use to_bytes")),
    }
}

struct Elements<T, D>(Array<T, D>);

impl<T: Element, D: Dimension> AsRef<[u8]> for Elements<T, D> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(self.0.as_slice().expect("it is in row-major order"))
    }
}

/// Without a copy, if the array is in row-major order.
///
/// # Panics
/// If it has more than 64 dimensions.
impl<T: Element, D: Dimension + 'static> From<Array<T, D>> for Tensor {
    fn from(array: Array<T, D>) -> Self {
        let array = if array.is_standard_layout() {
            array
        } else {
            array.as_standard_layout().into_owned()
        };
        let shape = array.shape().to_vec();
        Self::from_bytes(T::DATA_TYPE, &shape, Bytes::from_owner(Elements(array)))
            .expect("it has at most 64 dimensions")
    }
}

/// With one copy.
impl<T: Element, D: Dimension + 'static> From<ArrayView<'_, T, D>> for Tensor {
    fn from(view: ArrayView<'_, T, D>) -> Self {
        view.as_standard_layout().into_owned().into()
    }
}

#[cfg(test)]
mod tests {
    use ndarray::{array, s};

    use super::*;

    #[test]
    fn any_layout_becomes_row_major() {
        let array = array![[1i16, 2, 3], [4, 5, 6]];
        for array in [
            array.clone().reversed_axes(),
            array.clone().slice_move(s![1.., ..]),
            array.slice_move(s![.., ..;-2]),
        ] {
            let expected = array.clone().into_dyn();
            assert_eq!(Tensor::from(array.view()).view::<i16>().unwrap(), expected);
            assert_eq!(Tensor::from(array).view::<i16>().unwrap(), expected);
        }
    }

    #[test]
    fn misaligned_elements_are_copied_and_a_bad_bool_is_refused() {
        let bytes = Tensor::from(array![0x0100u16, 0x0302]).to_bytes().unwrap();
        let tensor = Tensor::from_bytes(DataType::Uint16, &[1], bytes.slice(1..3)).unwrap();
        let view = tensor.view::<u16>().unwrap();
        assert_eq!((view.is_owned(), view[0]), (true, 0x0201));
        assert!(Tensor::from_bytes(DataType::Bool, &[4], bytes).unwrap().view::<bool>().is_err());
        assert!(
            Tensor::from_bytes(DataType::Fp64, &[0, 2], vec![])
                .unwrap()
                .view::<f64>()
                .unwrap()
                .is_empty()
        );
    }
}
