//! The custom operator `despina.Guard`, which ONNX Runtime calls for each guard node in a graph.
//!
//! [`crate::guards`] explains why the nodes exist, and inserts them. This module evaluates a node's
//! check on the actual tensors, and fails the run with a message for the caller if it does not hold.

use std::{iter, ops::RangeInclusive};

use ort::{
    operator::{
        ComputeContext, Kernel, KernelContext, Operator, OperatorDomain, OperatorInput,
        OperatorOutput,
    },
    value::{DynValue, PrimitiveTensorElementType, TensorElementType},
};

use super::{api::REFUSAL_PREFIX, value::string_lengths};
use crate::{
    guards::{self, GuardCheck, Operand, has_overflowing_pair},
    limits::MemoryLimits,
};

/// The first minor version of ONNX Runtime that is known not to trap on the lowest integer modulo -1.
const SAFE_REMAINDER_MINOR_VERSION: u32 = 32;

/// The operator, with the settings that all guard nodes share.
#[derive(Clone, Copy)]
struct GuardOperator {
    limits: MemoryLimits,
    has_safe_remainder: bool,
}

/// The state for one guard node.
struct GuardKernel {
    operator: GuardOperator,
    check: GuardCheck,
    /// The guarded node, as an error message names it.
    subject: String,
}

/// Returns the domain that holds the operator, for this version of ONNX Runtime.
pub fn domain(minor_version: u32, limits: MemoryLimits) -> ort::Result<OperatorDomain> {
    let has_safe_remainder = minor_version >= SAFE_REMAINDER_MINOR_VERSION;
    OperatorDomain::new(guards::DOMAIN)?.add(GuardOperator { limits, has_safe_remainder })
}

impl Operator for GuardOperator {
    type Kernel<'attr> = GuardKernel;

    fn name(&self) -> &str {
        guards::OPERATOR
    }

    fn versions(&self) -> RangeInclusive<u32> {
        1..=i32::MAX.unsigned_abs()
    }

    /// The first input is the tensor whose shape the node returns. The others are checked.
    fn inputs(&self) -> impl IntoIterator<Item = OperatorInput> {
        [OperatorInput::variadic(2)]
    }

    fn outputs(&self) -> impl IntoIterator<Item = OperatorOutput> {
        [OperatorOutput::required(TensorElementType::Int64)]
    }

    fn create_kernel<'attr>(&self, node: &KernelContext<'attr>) -> ort::Result<GuardKernel> {
        // A node without a valid check was not written by us, but came with the model.
        let check = GuardCheck::from_attributes(|name| node.get(name), |name| node.get(name))
            .ok_or_else(|| ort::Error::new("the domain 'despina' is the server's own"))?;
        let subject = node.get(guards::SUBJECT_ATTRIBUTE).unwrap_or_default();
        Ok(GuardKernel { operator: *self, check, subject })
    }
}

impl Kernel for GuardKernel {
    /// Instances that share a session call this at the same time, and `ort` makes each `&mut self`
    /// from one pointer with no lock. The reference is thus not exclusive, and nothing may be written
    /// through it. So all the work is done through a shared reference, which needs the kernel to be
    /// `Sync`.
    fn compute(&mut self, context: &ComputeContext) -> ort::Result<()> {
        fn as_shared<T: Sync>(kernel: &T) -> &T {
            kernel
        }
        as_shared(self).run(context)
    }
}

impl GuardKernel {
    fn run(&self, context: &ComputeContext) -> ort::Result<()> {
        let missing = || ort::Error::new("a guard lacks a tensor");
        let inputs =
            (0..context.num_inputs()?).map(|index| context.input(index)?.ok_or_else(missing));
        let inputs = inputs.collect::<ort::Result<Vec<_>>>()?;
        let checked: Vec<_> = inputs[1..].iter().map(|input| &**input).collect();
        if let Some(problem) = self.find_problem(&checked)? {
            return Err(ort::Error::new(format!("{REFUSAL_PREFIX}{} {problem}", self.subject)));
        }
        let shape = shape_of(&inputs[0]);
        let mut output = context.output(0, [shape.len()])?.ok_or_else(missing)?;
        if !shape.is_empty() {
            let (_, elements) = output.try_extract_tensor_mut::<i64>()?;
            elements.copy_from_slice(shape);
        }
        Ok(())
    }

    /// Returns `None` if the check holds. Otherwise it returns the rest of a sentence that begins
    /// with the guarded node, such as "cannot divide an integer by zero".
    fn find_problem(&self, checked: &[&DynValue]) -> ort::Result<Option<String>> {
        let first = checked[0];
        let last = checked[checked.len() - 1];
        Ok(match &self.check {
            GuardCheck::NotEmpty { exempt_axes } => {
                let mut shapes = checked.iter().map(|value| shape_of(value));
                shapes.find(|shape| has_empty_axis(shape, exempt_axes)).map(|shape| {
                    format!(
                        "cannot take the empty tensor of shape {shape:?}; send one with elements"
                    )
                })
            }
            GuardCheck::Square => match shape_of(first) {
                [.., rows, columns] if rows == columns && *rows > 0 => None,
                shape => Some(format!("takes square matrices, not the shape {shape:?}")),
            },
            GuardCheck::Positive => {
                let bad_length = integers(first)?.into_iter().find(|&length| length <= 0);
                bad_length.map(|length| format!("takes a length of 1 or more, not {length}"))
            }
            GuardCheck::Quotient => {
                let overflow_traps = true;
                division_problem(first, last, overflow_traps)?
            }
            GuardCheck::Remainder => {
                let overflow_traps = !self.operator.has_safe_remainder;
                division_problem(first, last, overflow_traps)?
            }
            GuardCheck::ExpandedStrings => {
                // Shapes align at their ends, and only a dimension of 1 is expanded.
                let own_sizes = shape_of(first).iter().rev().chain(iter::repeat(&1));
                let sizes = integers(last)?.into_iter().rev().zip(own_sizes);
                let factors = sizes.filter(|(_, own)| **own == 1).map(|(target, _)| target);
                self.copy_problem(string_lengths(first)?.total, product(factors))
            }
            GuardCheck::TiledStrings => {
                self.copy_problem(string_lengths(first)?.total, product(integers(last)?))
            }
            GuardCheck::GatheredStrings { axis } => {
                // Each index copies one slice, which is bounded as if all its strings were the longest.
                let lengths = string_lengths(first)?;
                let shape = shape_of(first);
                let other_axes =
                    (0..shape.len()).filter(|&index| !is_axis(index, *axis, shape.len()));
                let strings_per_index = product(other_axes.map(|index| shape[index]));
                let bytes_per_index =
                    lengths.longest.saturating_mul(strings_per_index).min(lengths.total);
                self.copy_problem(bytes_per_index, product(shape_of(last).iter().copied()))
            }
        })
    }

    /// Returns a problem if that many copies of `byte_size` bytes exceed the working memory.
    fn copy_problem(&self, byte_size: usize, copies: usize) -> Option<String> {
        let limits = self.operator.limits;
        (byte_size.saturating_mul(copies) > limits.working_bytes)
            .then(|| format!("would copy strings into {}", limits.more_than_working_bytes()))
    }
}

/// Returns a problem if the tensors hold integers whose division would trap. `overflow_traps` says
/// whether the kernel traps on the lowest integer and -1.
fn division_problem(
    dividend: &DynValue,
    divisor: &DynValue,
    overflow_traps: bool,
) -> ort::Result<Option<String>> {
    let element_type = divisor.dtype().tensor_type();
    // Narrower integers are widened before they are divided, so they cannot overflow.
    let overflows = match element_type {
        Some(TensorElementType::Int64) => {
            has_overflowing_pair(operand(dividend)?, operand(divisor)?, i64::MIN)
        }
        Some(TensorElementType::Int32) => {
            has_overflowing_pair(operand(dividend)?, operand(divisor)?, i32::MIN)
        }
        _ => false,
    };
    let divisor_has_zero = match element_type {
        Some(TensorElementType::Int64) => has_zero::<i64>(divisor)?,
        Some(TensorElementType::Int32) => has_zero::<i32>(divisor)?,
        Some(TensorElementType::Int16) => has_zero::<i16>(divisor)?,
        Some(TensorElementType::Int8) => has_zero::<i8>(divisor)?,
        Some(TensorElementType::Uint64) => has_zero::<u64>(divisor)?,
        Some(TensorElementType::Uint32) => has_zero::<u32>(divisor)?,
        Some(TensorElementType::Uint16) => has_zero::<u16>(divisor)?,
        Some(TensorElementType::Uint8) => has_zero::<u8>(divisor)?,
        _ => false,
    };
    // With an empty dividend, nothing is divided.
    Ok(if divisor_has_zero && !shape_of(dividend).contains(&0) {
        Some("cannot divide an integer by zero".to_owned())
    } else if overflows && overflow_traps {
        Some("cannot divide the lowest integer by -1, since the result does not fit".to_owned())
    } else {
        None
    })
}

fn has_zero<T: PrimitiveTensorElementType + Default + PartialEq>(
    value: &DynValue,
) -> ort::Result<bool> {
    Ok(operand::<T>(value)?.elements.contains(&T::default()))
}

/// Borrows a tensor's shape and its elements.
fn operand<T: PrimitiveTensorElementType>(value: &DynValue) -> ort::Result<Operand<'_, T>> {
    let shape = shape_of(value);
    if shape.contains(&0) {
        return Ok(Operand { shape, elements: &[] });
    }
    let (_, elements) = value.try_extract_tensor()?;
    Ok(Operand { shape, elements })
}

fn shape_of(value: &DynValue) -> &[i64] {
    value.dtype().tensor_shape().map_or(&[], |shape| shape)
}

/// Returns the elements of an INT32 or INT64 tensor.
fn integers(value: &DynValue) -> ort::Result<Vec<i64>> {
    Ok(match value.dtype().tensor_type() {
        Some(TensorElementType::Int32) => {
            operand::<i32>(value)?.elements.iter().copied().map(i64::from).collect()
        }
        _ => operand::<i64>(value)?.elements.to_vec(),
    })
}

fn has_empty_axis(shape: &[i64], exempt_axes: &[i64]) -> bool {
    let is_exempt = |index| exempt_axes.iter().any(|&axis| is_axis(index, axis, shape.len()));
    (0..shape.len()).any(|index| shape[index] == 0 && !is_exempt(index))
}

/// Whether `axis`, which counts from the end if it is negative, is the dimension at `index`.
fn is_axis(index: usize, axis: i64, rank: usize) -> bool {
    axis == index as i64 || axis == index as i64 - rank as i64
}

/// Multiplies sizes, and saturates on overflow. A negative size counts as 0, which leaves it for the
/// guarded node to refuse.
fn product(sizes: impl IntoIterator<Item = i64>) -> usize {
    sizes.into_iter().map(|size| usize::try_from(size).unwrap_or(0)).fold(1, usize::saturating_mul)
}
