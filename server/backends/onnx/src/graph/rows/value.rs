//! What the proof knows of one tensor.

use super::size::Size;
use crate::graph::schema::{FLOAT, INT32, INT64, TensorProto};

/// Longer tensors are not shapes, so their elements are not followed.
pub const MAX_ELEMENTS: usize = 64;

/// A tensor of one of three kinds.
///
/// - If a dimension has the batch as a factor, then cutting that axis into as many equal parts as
///   the batch has rows gives each row the tensor that it would get alone.
/// - If an element has the batch as a factor, the tensor is a list of sizes. Only the operators that
///   read sizes may take it.
/// - Any other tensor is the same for every batch, and for each of its rows alone.
#[derive(Clone)]
pub struct Value {
    pub dims: Vec<Size>,
    /// Those of a short list of integers, or of a single one.
    pub elements: Option<Vec<Element>>,
    /// Those of a short constant in FP32.
    pub floats: Option<Vec<f32>>,
}

/// `None` is an unknown integer of either sign, which is the same for every batch.
pub type Element = Option<Size>;

impl Value {
    pub fn new(dims: Vec<Size>) -> Self {
        Self { dims, elements: None, floats: None }
    }

    pub fn list(elements: Vec<Element>) -> Self {
        let dims = vec![Size::known(elements.len() as i64)];
        Self { dims, elements: Some(elements), floats: None }
    }

    pub fn constant(tensor: &TensorProto) -> Self {
        let mut value = Self::new(tensor.dims.iter().copied().map(Size::known).collect());
        let Some(count) = value.short_length() else { return value };
        match tensor.data_type {
            INT32 | INT64 => {
                let elements = tensor.integers().map(|integer| Some(Size::known(integer)));
                value.elements = Some(Vec::from_iter(elements)).filter(|all| all.len() == count);
            }
            FLOAT => value.floats = Some(tensor.floats().collect()),
            _ => {}
        }
        value
    }

    /// The number of its elements, if it is a scalar or a list that is short enough to follow.
    pub fn short_length(&self) -> Option<usize> {
        match &self.dims[..] {
            [] => Some(1),
            [length] => usize::try_from(length.value()?).ok().filter(|&it| it <= MAX_ELEMENTS),
            _ => None,
        }
    }

    pub fn rank(&self) -> usize {
        self.dims.len()
    }

    pub fn batch_axis(&self) -> Option<usize> {
        self.dims.iter().position(Size::has_batch)
    }

    /// Whether one of its elements tells how large the batch is.
    pub fn counts_rows(&self) -> bool {
        self.elements.iter().flatten().flatten().any(Size::has_batch)
    }

    /// Whether it is of the third kind.
    pub fn is_shared(&self) -> bool {
        self.batch_axis().is_none() && !self.counts_rows()
    }

    /// Its elements, with unknown ones where they have not been followed.
    pub fn sizes(&self) -> Option<Vec<Element>> {
        self.elements.clone().or_else(|| Some(vec![None; self.short_length()?]))
    }

    /// Its elements, if each is a known number.
    pub fn integers(&self) -> Option<Vec<i64>> {
        self.elements.as_ref()?.iter().map(|element| element.as_ref()?.value()).collect()
    }

    /// An axis, counted from the front.
    pub fn axis(&self, axis: i64) -> Option<usize> {
        position(axis, self.rank())
    }

    /// An axis that does not hold the batch.
    pub fn free_axis(&self, axis: i64) -> Option<usize> {
        self.axis(axis).filter(|&axis| !self.dims[axis].has_batch())
    }
}

/// A place in a list, where a negative index counts from the end.
pub fn position(index: i64, length: usize) -> Option<usize> {
    let from_front = if index < 0 { index + length as i64 } else { index };
    usize::try_from(from_front).ok().filter(|&at| at < length)
}
