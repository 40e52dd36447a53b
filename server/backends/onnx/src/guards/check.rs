//! What a guard checks, and how its node spells that.

use std::collections::HashSet;

use crate::graph::schema::AttributeProto;

const NAME: &str = "check";
const AXES: &str = "axes";

/// A condition on the tensors that a guard examines.
#[derive(Clone, Debug, PartialEq)]
pub enum Check {
    /// No dimension is 0, other than those at these axes.
    NotEmpty(Vec<i64>),
    /// The last two dimensions are equal, and not 0.
    Square,
    /// Each integer is above 0.
    Positive,
    /// The first tensor can be divided by the second, if they hold integers.
    Quotient,
    /// The same for the remainder.
    Remainder,
    /// The strings that an `Expand` makes of the first tensor fit in memory.
    ExpandedStrings,
    /// The same for `Tile`.
    TiledStrings,
    /// The same for `Gather` along this axis.
    GatheredStrings(i64),
}

impl Check {
    pub fn reads_values(&self) -> bool {
        !matches!(self, Self::NotEmpty(_) | Self::Square | Self::GatheredStrings(_))
    }

    pub(super) fn attributes(&self) -> Vec<AttributeProto> {
        let (name, axes) = match self {
            Self::NotEmpty(axes) => ("not-empty", axes.clone()),
            Self::Square => ("square", Vec::new()),
            Self::Positive => ("positive", Vec::new()),
            Self::Quotient => ("quotient", Vec::new()),
            Self::Remainder => ("remainder", Vec::new()),
            Self::ExpandedStrings => ("expanded-strings", Vec::new()),
            Self::TiledStrings => ("tiled-strings", Vec::new()),
            Self::GatheredStrings(axis) => ("gathered-strings", vec![*axis]),
        };
        let axes = (!axes.is_empty()).then(|| AttributeProto::ints(AXES, axes));
        [AttributeProto::string(NAME, name)].into_iter().chain(axes).collect()
    }

    /// Undoes [`Self::attributes`], given a way to read an attribute of each type.
    pub fn read(
        string: impl Fn(&str) -> Option<String>,
        integers: impl Fn(&str) -> Option<Vec<i64>>,
    ) -> Option<Self> {
        let axes = integers(AXES).unwrap_or_default();
        Some(match string(NAME)?.as_str() {
            "not-empty" => Self::NotEmpty(axes),
            "square" => Self::Square,
            "positive" => Self::Positive,
            "quotient" => Self::Quotient,
            "remainder" => Self::Remainder,
            "expanded-strings" => Self::ExpandedStrings,
            "tiled-strings" => Self::TiledStrings,
            "gathered-strings" => Self::GatheredStrings(*axes.first()?),
            _ => return None,
        })
    }
}

/// Whether broadcasting puts `lowest` in the dividend against -1 in the divisor. Each is a shape and
/// its elements. The cost follows the sizes of the two, and not that of the result.
pub fn has_overflowing_pair<T: Copy + PartialEq + From<i8>>(
    dividend: (&[i64], &[T]),
    divisor: (&[i64], &[T]),
    lowest: T,
) -> bool {
    let minus_one = T::from(-1);
    if !divisor.1.contains(&minus_one) || !dividend.1.contains(&lowest) {
        return false;
    }
    let places = HashSet::<_>::from_iter(common_places(dividend, divisor.0, lowest));
    common_places(divisor, dividend.0, minus_one).any(|place| places.contains(&place))
}

/// For each element that equals `wanted`, its place along the axes that neither tensor is broadcast over.
fn common_places<T: Copy + PartialEq>(
    (shape, elements): (&[i64], &[T]),
    other_shape: &[i64],
    wanted: T,
) -> impl Iterator<Item = i64> {
    let found = (0..).zip(elements).filter(move |(_, element)| **element == wanted);
    found.map(move |(mut rest, _)| {
        let mut place = 0;
        for (&size, &other_size) in shape.iter().rev().zip(other_shape.iter().rev()) {
            if size == other_size {
                place = place * size + rest % size;
            }
            rest /= size;
        }
        place
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_elements_that_meet_can_overflow() {
        const LOW: i32 = i32::MIN;
        let check = |dividend, divisor| has_overflowing_pair::<i32>(dividend, divisor, LOW);
        assert!(check((&[2], &[1, LOW]), (&[2], &[1, -1])));
        assert!(!check((&[2], &[LOW, 1]), (&[2], &[1, -1])));
        assert!(check((&[2], &[LOW, 1]), (&[], &[-1])));
        assert!(check((&[2, 1], &[LOW, 1]), (&[2], &[1, -1])));
        assert!(check((&[2, 2], &[1, 1, 1, LOW]), (&[2], &[1, -1])));
        assert!(!check((&[2, 2], &[1, 1, LOW, 1]), (&[2], &[1, -1])));
        assert!(!check((&[2, 2], &[1, LOW, 1, 1]), (&[2, 1], &[1, -1])));
    }
}
