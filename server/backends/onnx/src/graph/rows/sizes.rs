//! The rules for the short lists of integers with which a graph computes its shapes.

use super::{
    Step,
    size::Size,
    value::{Element, MAX_ELEMENTS, Value, position},
};
use crate::graph::schema::{INT32, INT64};

impl Step<'_> {
    pub(super) fn on_sizes(&mut self) -> Option<Value> {
        let operator = self.node.op_type.as_str();
        match operator {
            "Constant" => return self.constant(),
            "ConstantOfShape" => return self.constant_of_shape(),
            "Shape" => return self.shape(),
            _ if self.given().any(|input| input.short_length().is_none()) => return None,
            // Without one such input, these may be floats.
            _ if self.given().all(|input| input.elements.is_none()) => return None,
            _ => {}
        }
        let first = self.input(0)?;
        match operator {
            "Identity" => Some(first.clone()),
            "Cast" if [INT32, INT64].contains(&(self.integer("to", 0) as i32)) => {
                Some(first.clone())
            }
            "Concat" => {
                let lists: Vec<_> = self.given().map(Value::sizes).collect::<Option<_>>()?;
                Some(Value::list(lists.concat())).filter(|list| list.short_length().is_some())
            }
            "Reshape" | "Squeeze" | "Unsqueeze" => {
                let elements = Some(self.data()?.elements.clone()?);
                let output = self.layout()?.pop()?;
                (output.short_length() == first.short_length())
                    .then_some(Value { elements, ..output })
            }
            "Gather" => {
                let all = first.elements.as_ref()?;
                let indices = self.input(1)?;
                let pick = |index| Some(all[position(index, all.len())?].clone());
                let picked = indices.integers()?.into_iter().map(pick).collect::<Option<_>>()?;
                Some(Value { elements: Some(picked), ..indices.clone() })
            }
            "Slice" => {
                let all = first.elements.as_ref()?;
                Some(Value::list(all[self.slice_range(0, all.len())?].to_vec()))
            }
            "Add" | "Sub" | "Mul" | "Div" | "Equal" => {
                self.each_element(|operands| match operands {
                    [left, right] => arithmetic(operator, left, right),
                    _ => None,
                })
            }
            "Where" => self.each_element(|operands| match operands {
                [Some(condition), chosen, other] => {
                    Some(if condition.value()? != 0 { chosen.clone() } else { other.clone() })
                }
                _ => None,
            }),
            _ => None,
        }
    }

    fn constant(&self) -> Option<Value> {
        let [given] = &self.node.attribute[..] else { return None };
        let known = |&integer: &i64| Some(Size::known(integer));
        match given.name.as_str() {
            "value" => given.t.as_ref().map(Value::constant),
            "value_int" => Some(Value { dims: Vec::new(), ..Value::list(vec![known(&given.i)]) }),
            "value_ints" if given.ints.len() <= MAX_ELEMENTS => {
                Some(Value::list(given.ints.iter().map(known).collect()))
            }
            "value_float" => Some(Value::new(Vec::new())),
            "value_floats" => Some(Value::new(vec![Size::known(given.floats.len() as i64)])),
            _ => None,
        }
    }

    fn constant_of_shape(&mut self) -> Option<Value> {
        let mut output = Value::new(self.dims_from(self.input(0)?)?);
        let fill = self.node.attribute("value").and_then(|value| value.t.as_ref());
        let fill = fill.and_then(|fill| Value::constant(fill).elements?.pop());
        output.elements = fill.zip(output.short_length()).map(|(fill, count)| vec![fill; count]);
        Some(output)
    }

    fn shape(&self) -> Option<Value> {
        let dims = &self.input(0)?.dims;
        let range = clamp(self.integer("start", 0), self.integer("end", i64::MAX), dims.len());
        Some(Value::list(dims[range].iter().cloned().map(Some).collect()))
    }

    /// The dimensions that a list of sizes stands for.
    pub(super) fn dims_from(&mut self, list: &Value) -> Option<Vec<Size>> {
        Some(list.sizes()?.into_iter().map(|size| size.unwrap_or_else(|| self.fresh())).collect())
    }

    /// What a `Slice` keeps of the `nth` axis that it cuts, if that is known and has no gaps.
    pub(super) fn slice_range(&self, nth: usize, length: usize) -> Option<std::ops::Range<usize>> {
        let start = *self.integers("starts", 1)?.get(nth)?;
        let end = *self.integers("ends", 2)?.get(nth)?;
        let step = self.integers("steps", 4)?.get(nth).copied().unwrap_or(1);
        (step == 1).then(|| clamp(start, end, length))
    }

    fn each_element(&mut self, rule: impl Fn(&[Element]) -> Option<Element>) -> Option<Value> {
        let lists: Vec<_> = self.given().map(Value::sizes).collect::<Option<_>>()?;
        let mut output = self.elementwise()?;
        let element = |at: usize| {
            let operands = lists.iter().map(|list| list.get(if list.len() == 1 { 0 } else { at }));
            rule(&operands.map(Option::<&Element>::cloned).collect::<Option<Vec<_>>>()?)
        };
        output.elements = Some((0..output.short_length()?).map(element).collect::<Option<_>>()?);
        Some(output)
    }
}

/// `None` if the result depends on the size of the batch, other than by being a multiple of it.
fn arithmetic(operator: &str, left: &Element, right: &Element) -> Option<Element> {
    let exact = || {
        let (left, right) = left.as_ref().zip(right.as_ref())?;
        let numbers = left.value().zip(right.value());
        let result = match operator {
            "Add" => Size::known(numbers.and_then(|(left, right)| left.checked_add(right))?),
            "Sub" => Size::known(numbers.and_then(|(left, right)| left.checked_sub(right))?),
            "Mul" => left.times(right)?,
            "Div" => left.divided_by(right)?,
            _ if left == right => Size::ONE,
            _ if numbers.is_some() || left.is_negative() != right.is_negative() => Size::known(0),
            _ => return None,
        };
        // A product of symbols must never be negative, which the last arms above rely on.
        Some(result).filter(|result| result.value().is_some() || !result.is_negative())
    };
    let has_batch = [left, right].into_iter().flatten().any(Size::has_batch);
    exact().map(Some).or((!has_batch).then_some(None))
}

fn clamp(start: i64, end: i64, length: usize) -> std::ops::Range<usize> {
    let length = length as i64;
    let bound = |at: i64| (if at < 0 { at + length } else { at }).clamp(0, length) as usize;
    bound(start)..bound(end).max(bound(start))
}
