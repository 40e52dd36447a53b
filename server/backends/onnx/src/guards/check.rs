//! The conditions that a guard can check, and how a guard node stores one in its attributes.

use std::collections::HashSet;

use crate::graph::schema::AttributeProto;

/// The domain of the custom operator.
pub const DOMAIN: &str = "despina";
/// The name of the custom operator.
pub const OPERATOR: &str = "Guard";
/// The attribute that names the guarded node, as an error message should show it.
pub const SUBJECT_ATTRIBUTE: &str = "subject";
const CHECK_ATTRIBUTE: &str = "check";
const AXES_ATTRIBUTE: &str = "axes";

/// A condition that the tensors which a guard checks must meet.
#[derive(Clone, Debug, PartialEq)]
pub enum GuardCheck {
    /// No dimension is 0, except at the exempt axes.
    NotEmpty { exempt_axes: Vec<i64> },
    /// The last two dimensions are equal, and not 0.
    Square,
    /// Each integer is above 0.
    Positive,
    /// If the tensors hold integers, dividing the first by the second does not trap.
    Quotient,
    /// If the tensors hold integers, taking the first modulo the second does not trap.
    Remainder,
    /// The strings that an `Expand` makes of the first tensor fit in the working memory.
    ExpandedStrings,
    /// The strings that a `Tile` makes of the first tensor fit in the working memory.
    TiledStrings,
    /// The strings that a `Gather` takes from the first tensor fit in the working memory.
    GatheredStrings { axis: i64 },
}

impl GuardCheck {
    /// Whether the check depends on the integers in a tensor, and not only on shapes and strings.
    pub fn reads_values(&self) -> bool {
        !matches!(self, Self::NotEmpty { .. } | Self::Square | Self::GatheredStrings { .. })
    }

    /// Encodes the check as the attributes of a guard node.
    pub(super) fn to_attributes(&self) -> Vec<AttributeProto> {
        let (name, axes) = match self {
            Self::NotEmpty { exempt_axes } => ("not-empty", exempt_axes.clone()),
            Self::Square => ("square", Vec::new()),
            Self::Positive => ("positive", Vec::new()),
            Self::Quotient => ("quotient", Vec::new()),
            Self::Remainder => ("remainder", Vec::new()),
            Self::ExpandedStrings => ("expanded-strings", Vec::new()),
            Self::TiledStrings => ("tiled-strings", Vec::new()),
            Self::GatheredStrings { axis } => ("gathered-strings", vec![*axis]),
        };
        let mut attributes = vec![AttributeProto::string(CHECK_ATTRIBUTE, name)];
        if !axes.is_empty() {
            attributes.push(AttributeProto::ints(AXES_ATTRIBUTE, axes));
        }
        attributes
    }

    /// Decodes what [`Self::to_attributes`] wrote. Each argument looks up an attribute by its name.
    pub fn from_attributes(
        get_string: impl Fn(&str) -> Option<String>,
        get_integers: impl Fn(&str) -> Option<Vec<i64>>,
    ) -> Option<Self> {
        let axes = get_integers(AXES_ATTRIBUTE).unwrap_or_default();
        Some(match get_string(CHECK_ATTRIBUTE)?.as_str() {
            "not-empty" => Self::NotEmpty { exempt_axes: axes },
            "square" => Self::Square,
            "positive" => Self::Positive,
            "quotient" => Self::Quotient,
            "remainder" => Self::Remainder,
            "expanded-strings" => Self::ExpandedStrings,
            "tiled-strings" => Self::TiledStrings,
            "gathered-strings" => Self::GatheredStrings { axis: *axes.first()? },
            _ => return None,
        })
    }
}

/// A borrowed tensor whose elements a guard reads.
#[derive(Clone, Copy)]
pub struct Operand<'a, T> {
    pub shape: &'a [i64],
    pub elements: &'a [T],
}

/// Whether a broadcast division would divide `lowest`, the type's minimum, by -1.
///
/// The cost is proportional to the sizes of the operands, and not to that of the result, which can
/// be far larger.
pub fn has_overflowing_pair<T: Copy + PartialEq + From<i8>>(
    dividend: Operand<'_, T>,
    divisor: Operand<'_, T>,
    lowest: T,
) -> bool {
    let minus_one = T::from(-1);
    if !divisor.elements.contains(&minus_one) || !dividend.elements.contains(&lowest) {
        return false;
    }
    let lowest_positions: HashSet<_> = shared_positions(dividend, divisor.shape, lowest).collect();
    shared_positions(divisor, dividend.shape, minus_one)
        .any(|position| lowest_positions.contains(&position))
}

/// For each element that equals `wanted`, returns its position along the axes on which both
/// operands have the same size, as one number.
///
/// Along a broadcast axis, every element meets every other. So two elements meet exactly if their
/// positions along the remaining axes are equal.
fn shared_positions<T: Copy + PartialEq>(
    operand: Operand<'_, T>,
    other_shape: &[i64],
    wanted: T,
) -> impl Iterator<Item = i64> {
    let matches = (0..).zip(operand.elements).filter(move |(_, element)| **element == wanted);
    matches.map(move |(mut flat_index, _)| {
        let mut position = 0;
        for (&size, &other_size) in operand.shape.iter().rev().zip(other_shape.iter().rev()) {
            if size == other_size {
                position = position * size + flat_index % size;
            }
            flat_index /= size;
        }
        position
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tensor<'a>(shape: &'a [i64], elements: &'a [i32]) -> Operand<'a, i32> {
        Operand { shape, elements }
    }

    #[test]
    fn only_elements_that_meet_can_overflow() {
        const LOW: i32 = i32::MIN;
        let overflows = |dividend, divisor| has_overflowing_pair(dividend, divisor, LOW);
        assert!(overflows(tensor(&[2], &[1, LOW]), tensor(&[2], &[1, -1])));
        assert!(!overflows(tensor(&[2], &[LOW, 1]), tensor(&[2], &[1, -1])));
        assert!(overflows(tensor(&[2], &[LOW, 1]), tensor(&[], &[-1])));
        assert!(overflows(tensor(&[2, 1], &[LOW, 1]), tensor(&[2], &[1, -1])));
        assert!(overflows(tensor(&[2, 2], &[1, 1, 1, LOW]), tensor(&[2], &[1, -1])));
        assert!(!overflows(tensor(&[2, 2], &[1, 1, LOW, 1]), tensor(&[2], &[1, -1])));
        assert!(!overflows(tensor(&[2, 2], &[1, LOW, 1, 1]), tensor(&[2, 1], &[1, -1])));
    }
}
