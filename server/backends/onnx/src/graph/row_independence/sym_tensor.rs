//! What the proof knows about one tensor: its symbolic shape, and the elements of a short list.

use super::sym_int::SymInt;
use crate::graph::schema::{FLOAT, INT32, INT64, TensorProto};

/// A longer tensor cannot be a shape, so its elements are not tracked.
pub const MAX_TRACKED_ELEMENTS: usize = 64;

/// A proven tensor, which is of one of three kinds.
///
/// - It **has a batch axis** if one of its dimensions has the batch size as a factor. Cutting that
///   axis into one equal part for each row gives each row the tensor that it would get alone.
/// - It **holds the batch size** if one of its elements has the batch size as a factor, as the
///   result of a `Shape` does. Only operators that read it as a list of sizes may take it.
/// - Any other tensor is **batch-invariant**: it is the same for every batch, and for each row alone.
#[derive(Clone)]
pub struct SymTensor {
    pub dims: Vec<SymInt>,
    /// The elements of an integer scalar or of a short list of integers, if they are tracked.
    pub elements: Option<Vec<SymElement>>,
    /// The elements of a short FP32 constant, such as the scales of a `Resize`.
    pub floats: Option<Vec<f32>>,
}

/// One tracked element. `None` is an unknown integer of either sign that is the same for every batch.
pub type SymElement = Option<SymInt>;

impl SymTensor {
    /// Returns a tensor of this shape whose elements are not tracked.
    pub fn new(dims: Vec<SymInt>) -> Self {
        Self { dims, elements: None, floats: None }
    }

    /// Returns a one-dimensional tensor with these elements.
    pub fn list(elements: Vec<SymElement>) -> Self {
        let dims = vec![SymInt::known(elements.len() as i64)];
        Self { dims, elements: Some(elements), floats: None }
    }

    /// Describes a constant of the model, and tracks its elements if there are few enough.
    pub fn constant(proto: &TensorProto) -> Self {
        let mut tensor = Self::new(proto.dims.iter().copied().map(SymInt::known).collect());
        let Some(length) = tensor.short_length() else { return tensor };
        match proto.data_type {
            INT32 | INT64 => {
                let elements: Vec<_> = proto.integers().map(SymInt::known).map(Some).collect();
                // The lengths differ if the data is external.
                tensor.elements = (elements.len() == length).then_some(elements);
            }
            FLOAT => tensor.floats = Some(proto.floats().collect()),
            _ => {}
        }
        tensor
    }

    /// Returns the number of elements, if the tensor is a scalar or a list short enough to track.
    pub fn short_length(&self) -> Option<usize> {
        match &self.dims[..] {
            [] => Some(1),
            [length] => {
                let length = usize::try_from(length.value()?).ok()?;
                (length <= MAX_TRACKED_ELEMENTS).then_some(length)
            }
            _ => None,
        }
    }

    pub fn rank(&self) -> usize {
        self.dims.len()
    }

    /// Returns the axis whose size has the batch size as a factor, if there is one.
    pub fn batch_axis(&self) -> Option<usize> {
        self.dims.iter().position(SymInt::has_batch)
    }

    /// Whether one of the elements has the batch size as a factor.
    pub fn holds_batch_size(&self) -> bool {
        let Some(elements) = &self.elements else { return false };
        elements.iter().flatten().any(SymInt::has_batch)
    }

    /// Whether the tensor is the same for every batch, and for each row alone.
    pub fn is_batch_invariant(&self) -> bool {
        self.batch_axis().is_none() && !self.holds_batch_size()
    }

    /// Returns the elements of a short list. If they are not tracked, each is unknown.
    pub fn elements_or_unknown(&self) -> Option<Vec<SymElement>> {
        match &self.elements {
            Some(elements) => Some(elements.clone()),
            None => Some(vec![None; self.short_length()?]),
        }
    }

    /// Returns the elements, provided that each is a known number.
    pub fn known_integers(&self) -> Option<Vec<i64>> {
        self.elements.as_ref()?.iter().map(|element| element.as_ref()?.value()).collect()
    }

    /// Converts an axis that may count from the end. Returns `None` if it is out of range.
    pub fn normalize_axis(&self, axis: i64) -> Option<usize> {
        normalize_index(axis, self.rank())
    }

    /// Converts an axis as [`Self::normalize_axis`] does, provided that it does not hold the batch.
    pub fn non_batch_axis(&self, axis: i64) -> Option<usize> {
        self.normalize_axis(axis).filter(|&axis| !self.dims[axis].has_batch())
    }

    /// Converts all of the axes, provided that none holds the batch.
    pub fn non_batch_axes(&self, axes: &[i64]) -> Option<Vec<usize>> {
        axes.iter().map(|&axis| self.non_batch_axis(axis)).collect()
    }

    /// Returns the shape with these axes removed.
    pub fn dims_without(&self, axes: &[usize]) -> Vec<SymInt> {
        let kept = self.dims.iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
        kept.map(|(_, dim)| dim.clone()).collect()
    }
}

/// Converts an index that counts from the end if it is negative. Returns `None` if it is out of range.
pub fn normalize_index(index: i64, length: usize) -> Option<usize> {
    let from_front = if index < 0 { index + length as i64 } else { index };
    usize::try_from(from_front).ok().filter(|&index| index < length)
}
