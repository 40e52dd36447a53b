//! The conditions under which rten agrees with ONNX Runtime on an operator.
//!
//! The last column of `operators.txt` names them for each operator, and `guards` checks them at each
//! run.

/// A condition on the inputs of one node.
#[derive(Clone, Copy, PartialEq)]
pub enum Precondition {
    /// No input holds NaN.
    NoNan,
    /// The first input holds no NaN, no infinity and no number whose square may overflow.
    Moderate,
    /// The first input has elements.
    NotEmpty,
    /// The second input has elements.
    SecondNotEmpty,
    /// The first input does not have exactly one element.
    NotSingle,
    /// An integer result fits in rten's 32 bits.
    FitsInt32,
    /// Unless its mode is `constant`, a `Pad` adds less than an axis holds, and removes nothing.
    ShortPads,
}

impl Precondition {
    /// Parses a name from `operators.txt`.
    pub fn parse(name: &str) -> Option<Self> {
        Some(match name {
            "no-nan" => Self::NoNan,
            "moderate" => Self::Moderate,
            "not-empty" => Self::NotEmpty,
            "second-not-empty" => Self::SecondNotEmpty,
            "not-single" => Self::NotSingle,
            "fits" => Self::FitsInt32,
            "short-pads" => Self::ShortPads,
            _ => return None,
        })
    }

    /// Describes a violation in words that follow the operator's name, as in "Relu of NaN".
    pub fn describe_violation(self) -> &'static str {
        match self {
            Self::NoNan => "of NaN",
            Self::Moderate => "of NaN or of numbers as large as these",
            Self::NotEmpty | Self::SecondNotEmpty => "of an empty tensor",
            Self::NotSingle => "of a single element",
            Self::FitsInt32 => "with a result that may not fit in 32 bits",
            Self::ShortPads => "with pads that are negative or as long as their axis",
        }
    }
}
