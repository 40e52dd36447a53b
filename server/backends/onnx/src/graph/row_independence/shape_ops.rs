//! The rules for constants, and for the short integer lists with which a graph computes shapes.
//!
//! An exporter writes `x.view(x.size(0), -1)` as a `Shape`, a `Gather`, an `Unsqueeze` and a
//! `Concat` that feed a `Reshape`. These rules evaluate such a chain element by element, so that the
//! rule for `Reshape` sees the target `[B, -1]` and can tell where the batch ends up.

use std::ops::Range;

use super::{
    node_context::NodeContext,
    sym_int::SymInt,
    sym_tensor::{MAX_TRACKED_ELEMENTS, SymElement, SymTensor, normalize_index},
};
use crate::graph::schema::{INT32, INT64};

impl NodeContext<'_> {
    /// Returns the output of a node that makes a constant or computes on tracked integers. After
    /// `None`, one of the other rules may still apply.
    pub(super) fn infer_shape_op(&mut self) -> Option<SymTensor> {
        let operator = self.node.op_type.as_str();
        match operator {
            "Constant" => return self.constant(),
            "ConstantOfShape" => return self.constant_of_shape(),
            "Shape" => return self.shape(),
            _ => {}
        }
        let are_short = self.present_inputs().all(|input| input.short_length().is_some());
        // Types are not tracked, so only an input with tracked elements shows that these are integers.
        let are_integers = self.present_inputs().any(|input| input.elements.is_some());
        if !are_short || !are_integers {
            return None;
        }
        let first = self.input(0)?;
        match operator {
            "Identity" => Some(first.clone()),
            "Cast" if [INT32, INT64].contains(&(self.node.int_attribute("to", 0) as i32)) => {
                Some(first.clone())
            }
            "Concat" => {
                let joined = SymTensor::list(self.input_elements()?.concat());
                joined.short_length().is_some().then_some(joined)
            }
            "Reshape" | "Squeeze" | "Unsqueeze" => {
                let elements = self.data_input()?.elements.clone()?;
                let output = self.infer_layout_op()?.pop()?;
                let keeps_length = output.short_length() == first.short_length();
                keeps_length.then_some(SymTensor { elements: Some(elements), ..output })
            }
            "Gather" => {
                let elements = first.elements.as_ref()?;
                let indices = self.input(1)?;
                let mut picked = Vec::new();
                for index in indices.known_integers()? {
                    picked.push(elements[normalize_index(index, elements.len())?].clone());
                }
                Some(SymTensor { elements: Some(picked), ..indices.clone() })
            }
            "Slice" => {
                let elements = first.elements.as_ref()?;
                let kept = self.slice_range(0, elements.len())?;
                Some(SymTensor::list(elements[kept].to_vec()))
            }
            "Add" | "Sub" | "Mul" | "Div" | "Equal" => {
                self.map_elements(|operands| match operands {
                    [left, right] => binary_op(operator, left, right),
                    _ => None,
                })
            }
            "Where" => self.map_elements(|operands| match operands {
                [Some(condition), if_true, if_false] => {
                    Some(if condition.value()? != 0 { if_true.clone() } else { if_false.clone() })
                }
                _ => None,
            }),
            _ => None,
        }
    }

    fn constant(&self) -> Option<SymTensor> {
        let [attribute] = &self.node.attribute[..] else { return None };
        let known = |&integer: &i64| Some(SymInt::known(integer));
        match attribute.name.as_str() {
            "value" => attribute.t.as_ref().map(SymTensor::constant),
            "value_int" => {
                let elements = Some(vec![known(&attribute.i)]);
                Some(SymTensor { dims: Vec::new(), elements, floats: None })
            }
            "value_ints" if attribute.ints.len() <= MAX_TRACKED_ELEMENTS => {
                Some(SymTensor::list(attribute.ints.iter().map(known).collect()))
            }
            "value_float" => Some(SymTensor::new(Vec::new())),
            "value_floats" => {
                Some(SymTensor::new(vec![SymInt::known(attribute.floats.len() as i64)]))
            }
            _ => None,
        }
    }

    fn constant_of_shape(&mut self) -> Option<SymTensor> {
        let mut output = SymTensor::new(self.dims_from_list(self.input(0)?)?);
        let fill_tensor = self.node.attribute("value").and_then(|value| value.t.as_ref());
        let fill = fill_tensor.and_then(|tensor| SymTensor::constant(tensor).elements?.pop());
        if let (Some(fill), Some(length)) = (fill, output.short_length()) {
            output.elements = Some(vec![fill; length]);
        }
        Some(output)
    }

    fn shape(&self) -> Option<SymTensor> {
        let dims = &self.input(0)?.dims;
        let start = self.node.int_attribute("start", 0);
        let end = self.node.int_attribute("end", i64::MAX);
        let kept = &dims[clamp_range(start, end, dims.len())];
        Some(SymTensor::list(kept.iter().cloned().map(Some).collect()))
    }

    /// Returns the range that a `Slice` keeps of the `nth` axis that it cuts, provided that the
    /// bounds are known and the step is 1. `length` is the size of that axis.
    pub(super) fn slice_range(&self, nth: usize, length: usize) -> Option<Range<usize>> {
        let start = *self.int_list("starts", 1)?.get(nth)?;
        let end = *self.int_list("ends", 2)?.get(nth)?;
        let step = self.int_list("steps", 4)?.get(nth).copied().unwrap_or(1);
        (step == 1).then(|| clamp_range(start, end, length))
    }

    /// Returns the elements of each input, provided that all inputs are short lists.
    fn input_elements(&self) -> Option<Vec<Vec<SymElement>>> {
        self.present_inputs().map(SymTensor::elements_or_unknown).collect()
    }

    /// Evaluates an elementwise operator. `rule` gets one element of each input, and returns the
    /// output's element, or `None` if that cannot be tracked.
    fn map_elements(
        &mut self,
        rule: impl Fn(&[SymElement]) -> Option<SymElement>,
    ) -> Option<SymTensor> {
        let lists = self.input_elements()?;
        let mut output = SymTensor::new(self.broadcast_inputs()?);
        let mut elements = Vec::new();
        for index in 0..output.short_length()? {
            let mut operands = Vec::new();
            for list in &lists {
                let broadcast_index = if list.len() == 1 { 0 } else { index };
                operands.push(list.get(broadcast_index)?.clone());
            }
            elements.push(rule(&operands)?);
        }
        output.elements = Some(elements);
        Some(output)
    }
}

/// Evaluates `Add`, `Sub`, `Mul`, `Div` or `Equal` on two elements. Returns `None` if the result
/// depends on the batch size other than by being a multiple of it, as `B + 1` does.
fn binary_op(operator: &str, left: &SymElement, right: &SymElement) -> Option<SymElement> {
    if let (Some(left), Some(right)) = (left, right)
        && let Some(result) = exact_binary_op(operator, left, right)
    {
        return Some(Some(result));
    }
    let has_batch = [left, right].into_iter().flatten().any(SymInt::has_batch);
    let unknown: SymElement = None;
    if has_batch { None } else { Some(unknown) }
}

/// Returns the result of a binary operator, if a [`SymInt`] can represent it.
fn exact_binary_op(operator: &str, left: &SymInt, right: &SymInt) -> Option<SymInt> {
    let result = match operator {
        "Add" => SymInt::known(left.value()?.checked_add(right.value()?)?),
        "Sub" => SymInt::known(left.value()?.checked_sub(right.value()?)?),
        "Mul" => left.checked_mul(right)?,
        "Div" => left.exact_div(right)?,
        // The remaining arms are for `Equal`.
        _ if left == right => SymInt::ONE,
        _ if left.value().is_some() && right.value().is_some() => SymInt::known(0),
        _ if left.is_negative() != right.is_negative() => SymInt::known(0),
        _ => return None,
    };
    // A product of symbols must never be negative, since `Equal` compares signs above.
    (result.value().is_some() || !result.is_negative()).then_some(result)
}

/// Returns the range that Python's `[start:end]` takes of a list of this length.
fn clamp_range(start: i64, end: i64, length: usize) -> Range<usize> {
    let length = length as i64;
    let clamp = |index: i64| {
        let from_front = if index < 0 { index + length } else { index };
        from_front.clamp(0, length) as usize
    };
    clamp(start)..clamp(end).max(clamp(start))
}
