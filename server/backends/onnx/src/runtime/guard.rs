//! The operator that runs the guards which `crate::guards` puts into a graph.

use ort::{
    operator::{
        ComputeContext, Kernel, KernelContext, Operator, OperatorDomain, OperatorInput,
        OperatorOutput,
    },
    value::{DynValue, PrimitiveTensorElementType, TensorElementType},
};

use super::value::string_lengths;
use crate::{
    guards::{self, Check, has_overflowing_pair},
    limits::Limits,
};

/// ONNX Runtime wraps a node's error in words of its own, after which ours begin with this.
pub const REFUSAL_PREFIX: &str = "despina refuses: ";

/// The first version that is known to compute the remainder of the lowest integer and -1.
const SAFE_REMAINDER_MINOR_VERSION: u32 = 32;

#[derive(Clone, Copy)]
struct Settings {
    limits: Limits,
    has_safe_remainder: bool,
}

struct Guard {
    settings: Settings,
    check: Check,
    subject: String,
}

pub fn domain(minor_version: u32, limits: Limits) -> ort::Result<OperatorDomain> {
    let has_safe_remainder = minor_version >= SAFE_REMAINDER_MINOR_VERSION;
    OperatorDomain::new(guards::DOMAIN)?.add(Settings { limits, has_safe_remainder })
}

impl Operator for Settings {
    type Kernel<'attr> = Guard;

    fn name(&self) -> &str {
        guards::OPERATOR
    }

    fn versions(&self) -> std::ops::RangeInclusive<u32> {
        1..=i32::MAX.unsigned_abs()
    }

    /// The tensor whose shape it gives, and then those that it examines.
    fn inputs(&self) -> impl IntoIterator<Item = OperatorInput> {
        [OperatorInput::variadic(2)]
    }

    fn outputs(&self) -> impl IntoIterator<Item = OperatorOutput> {
        [OperatorOutput::required(TensorElementType::Int64)]
    }

    fn create_kernel<'attr>(&self, node: &KernelContext<'attr>) -> ort::Result<Guard> {
        let check = Check::read(|name| node.get(name), |name| node.get(name));
        Ok(Guard {
            settings: *self,
            check: check
                .ok_or_else(|| ort::Error::new("the domain 'despina' is the server's own"))?,
            subject: node.get(guards::SUBJECT).unwrap_or_default(),
        })
    }
}

impl Kernel for Guard {
    /// Instances that share a session call this at the same time, and `ort` makes its `&mut` from
    /// one pointer with no lock. The reference is thus not exclusive, and nothing may be written
    /// through it, so all the work is done through a shared one.
    fn compute(&mut self, context: &ComputeContext) -> ort::Result<()> {
        fn shared<T: Sync>(kernel: &T) -> &T {
            kernel
        }
        shared(self).run(context)
    }
}

impl Guard {
    fn run(&self, context: &ComputeContext) -> ort::Result<()> {
        let absent = || ort::Error::new("a guard lacks a tensor");
        let inputs = (0..context.num_inputs()?).map(|at| context.input(at)?.ok_or_else(absent));
        let inputs = inputs.collect::<ort::Result<Vec<_>>>()?;
        let examined = Vec::from_iter(inputs[1..].iter().map(|input| &**input));
        if let Some(problem) = self.problem(&examined)? {
            return Err(ort::Error::new(format!("{REFUSAL_PREFIX}{} {problem}", self.subject)));
        }
        let shape = dims(&inputs[0]);
        let mut output = context.output(0, [shape.len()])?.ok_or_else(absent)?;
        if !shape.is_empty() {
            output.try_extract_tensor_mut::<i64>()?.1.copy_from_slice(shape);
        }
        Ok(())
    }

    /// Completes a sentence that begins with the guarded node.
    fn problem(&self, examined: &[&DynValue]) -> ort::Result<Option<String>> {
        let first = examined[0];
        let last = examined[examined.len() - 1];
        Ok(match &self.check {
            Check::NotEmpty(exempt_axes) => {
                let mut shapes = examined.iter().map(|value| dims(value));
                shapes.find(|shape| is_empty(shape, exempt_axes)).map(|shape| {
                    format!(
                        "cannot take the empty tensor of shape {shape:?}; send one with elements"
                    )
                })
            }
            Check::Square => match dims(first) {
                [.., rows, columns] if rows == columns && *rows > 0 => None,
                shape => Some(format!("takes square matrices, not the shape {shape:?}")),
            },
            Check::Positive => (integers(first)?.into_iter().find(|&length| length <= 0))
                .map(|length| format!("takes a length of 1 or more, not {length}")),
            Check::Quotient => division_problem(first, last, true)?,
            Check::Remainder => division_problem(first, last, !self.settings.has_safe_remainder)?,
            Check::ExpandedStrings => {
                let own_sizes = dims(first).iter().rev().chain(std::iter::repeat(&1));
                let sizes = integers(last)?.into_iter().rev().zip(own_sizes);
                let factors = sizes.filter(|(_, own)| **own == 1).map(|(size, _)| size);
                self.excess(string_lengths(first)?.total, product(factors))
            }
            Check::TiledStrings => {
                self.excess(string_lengths(first)?.total, product(integers(last)?))
            }
            Check::GatheredStrings(axis) => {
                let lengths = string_lengths(first)?;
                let shape = dims(first);
                let others = (0..shape.len()).filter(|&at| !is_axis(at, *axis, shape.len()));
                let per_index = lengths.longest.saturating_mul(product(others.map(|at| shape[at])));
                self.excess(per_index.min(lengths.total), product(dims(last).iter().copied()))
            }
        })
    }

    fn excess(&self, byte_size: usize, copies: usize) -> Option<String> {
        let limits = self.settings.limits;
        (byte_size.saturating_mul(copies) > limits.working_bytes)
            .then(|| format!("would copy strings into {}", limits.more_than_working_bytes()))
    }
}

fn division_problem(
    dividend: &DynValue,
    divisor: &DynValue,
    may_overflow: bool,
) -> ort::Result<Option<String>> {
    // Narrower integers are widened before they are divided, so they cannot overflow.
    let (has_zero, overflows) = match divisor.dtype().tensor_type() {
        Some(TensorElementType::Int64) => {
            let overflows = has_overflowing_pair(parts(dividend)?, parts(divisor)?, i64::MIN);
            (has_zero::<i64>(divisor)?, overflows)
        }
        Some(TensorElementType::Int32) => {
            let overflows = has_overflowing_pair(parts(dividend)?, parts(divisor)?, i32::MIN);
            (has_zero::<i32>(divisor)?, overflows)
        }
        Some(TensorElementType::Int16) => (has_zero::<i16>(divisor)?, false),
        Some(TensorElementType::Int8) => (has_zero::<i8>(divisor)?, false),
        Some(TensorElementType::Uint64) => (has_zero::<u64>(divisor)?, false),
        Some(TensorElementType::Uint32) => (has_zero::<u32>(divisor)?, false),
        Some(TensorElementType::Uint16) => (has_zero::<u16>(divisor)?, false),
        Some(TensorElementType::Uint8) => (has_zero::<u8>(divisor)?, false),
        _ => (false, false),
    };
    Ok(if has_zero && !dims(dividend).contains(&0) {
        Some("cannot divide an integer by zero".to_owned())
    } else if overflows && may_overflow {
        Some("cannot divide the lowest integer by -1, since the result does not fit".to_owned())
    } else {
        None
    })
}

fn has_zero<T: PrimitiveTensorElementType + Default + PartialEq>(
    value: &DynValue,
) -> ort::Result<bool> {
    Ok(parts::<T>(value)?.1.contains(&T::default()))
}

/// A tensor's shape and its elements.
fn parts<T: PrimitiveTensorElementType>(value: &DynValue) -> ort::Result<(&[i64], &[T])> {
    let shape = dims(value);
    Ok((shape, if shape.contains(&0) { &[] } else { value.try_extract_tensor()?.1 }))
}

fn dims(value: &DynValue) -> &[i64] {
    value.dtype().tensor_shape().map_or(&[], |shape| shape)
}

fn integers(value: &DynValue) -> ort::Result<Vec<i64>> {
    Ok(match value.dtype().tensor_type() {
        Some(TensorElementType::Int32) => {
            parts::<i32>(value)?.1.iter().map(|&it| it.into()).collect()
        }
        _ => parts::<i64>(value)?.1.to_vec(),
    })
}

fn is_empty(shape: &[i64], exempt_axes: &[i64]) -> bool {
    let is_exempt = |at| exempt_axes.iter().any(|&axis| is_axis(at, axis, shape.len()));
    (0..shape.len()).any(|at| shape[at] == 0 && !is_exempt(at))
}

/// A negative axis counts from the end.
fn is_axis(at: usize, axis: i64, rank: usize) -> bool {
    axis == at as i64 || axis == at as i64 - rank as i64
}

/// A negative size counts as 0, and is left for the guarded node to refuse.
fn product(sizes: impl IntoIterator<Item = i64>) -> usize {
    sizes.into_iter().map(|size| usize::try_from(size).unwrap_or(0)).fold(1, usize::saturating_mul)
}
