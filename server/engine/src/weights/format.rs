//! The formats of weights, and how each is laid out for the kernels.
//!
//! A matrix is cut into *strips* of 32 outputs, each two *panels* of 16. A strip is a row of
//! *records*. A float record has the 32 weights for each of 8 inputs. An integer record is a *block* of
//! 32 inputs: its scales, and then each panel's values, with four inputs of one output in each lane.
//!
//! A record's parts do not lie together, but each in a *plane* of its own, and a plane runs through
//! all of a model's strips of that format. So a kernel reads 8 to 17 long streams at once. A core
//! keeps more reads in flight that way, and gets a third more bandwidth than from one stream.

pub const STRIP: usize = 32;
pub const BLOCK: usize = 32;
/// The inputs in a float record.
pub const FLOAT_PLANES: usize = 8;
/// The blocks that share an outer scale, in the formats that have two levels of scales.
pub const SUPER_BLOCK: usize = 8;

/// GGUF's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(non_camel_case_types)]
pub enum Format {
    F32,
    F16,
    BF16,
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q4_K,
    Q5_K,
    Q6_K,
}

/// What float weights can become as they load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantize {
    Q8_0,
    Q4_0,
}

impl Quantize {
    /// The error is what was expected.
    pub fn parse(name: &str) -> Result<Option<Self>, &'static str> {
        match name.to_lowercase().as_str() {
            "none" => Ok(None),
            "q8_0" => Ok(Some(Self::Q8_0)),
            "q4_0" => Ok(Some(Self::Q4_0)),
            _ => Err("q8_0, q4_0 or none"),
        }
    }
}

/// A weight is `scale * (value - zero) - minimum`.
#[derive(Clone, Copy)]
pub struct Integers {
    pub bits: usize,
    /// With a minimum `zero` is 0, and otherwise the middle of the range.
    pub has_minimum: bool,
    /// Whether a super-block's F16 scale and minimum are multiplied by a byte in each block. The
    /// super-blocks' lie after the planes. With no minimum, each half block has its own scale.
    pub two_levels: bool,
}

impl Format {
    /// By GGUF's numbers.
    pub const ALL: [(u32, Self); 11] = [
        (0, Self::F32),
        (1, Self::F16),
        (30, Self::BF16),
        (8, Self::Q8_0),
        (2, Self::Q4_0),
        (3, Self::Q4_1),
        (6, Self::Q5_0),
        (7, Self::Q5_1),
        (12, Self::Q4_K),
        (13, Self::Q5_K),
        (14, Self::Q6_K),
    ];

    pub const fn integers(self) -> Option<Integers> {
        let (bits, has_minimum, two_levels) = match self {
            Self::F32 | Self::F16 | Self::BF16 => return None,
            Self::Q8_0 => (8, false, false),
            Self::Q4_0 => (4, false, false),
            Self::Q4_1 => (4, true, false),
            Self::Q5_0 => (5, false, false),
            Self::Q5_1 => (5, true, false),
            Self::Q4_K => (4, true, true),
            Self::Q5_K => (5, true, true),
            Self::Q6_K => (6, false, true),
        };
        Some(Integers { bits, has_minimum, two_levels })
    }

    /// How many weights a file stores together, and in how many bytes.
    pub fn stored_unit(self) -> (usize, usize) {
        match self {
            Self::F32 => (1, 4),
            Self::F16 | Self::BF16 => (1, 2),
            Self::Q8_0 => (32, 34),
            Self::Q4_0 => (32, 18),
            Self::Q4_1 => (32, 20),
            Self::Q5_0 => (32, 22),
            Self::Q5_1 => (32, 24),
            Self::Q4_K => (256, 144),
            Self::Q5_K => (256, 176),
            Self::Q6_K => (256, 210),
        }
    }

    pub const fn planes(self) -> usize {
        match self.integers() {
            Some(integers) => integers.record_lines(),
            None => FLOAT_PLANES,
        }
    }

    /// The cache lines that so many blocks take in each plane.
    pub fn plane_lines(self, blocks: usize) -> usize {
        match self.integers() {
            Some(_) => blocks,
            None => blocks * BLOCK / FLOAT_PLANES * STRIP * self.stored_unit().1 / 64,
        }
    }

    /// The cache lines of their super-blocks' scales.
    pub fn outer_lines(self, blocks: usize) -> usize {
        let integers = self.integers().filter(|integers| integers.two_levels);
        integers.map_or(0, |integers| blocks / SUPER_BLOCK * integers.scale_lines())
    }
}

impl Integers {
    /// A line of F16 scales, and one of minimums.
    pub const fn scale_lines(self) -> usize {
        1 + self.has_minimum as usize
    }

    /// Where a panel's values begin in a record.
    pub const fn values_line(self, panel: usize) -> usize {
        (if self.two_levels { 1 } else { self.scale_lines() }) + panel * self.bits
    }

    pub const fn record_lines(self) -> usize {
        self.values_line(2)
    }

    pub const fn zero(self) -> u8 {
        if self.has_minimum { 0 } else { 1 << (self.bits - 1) }
    }

    /// Under 8 bits, the low four of each value lie two to a byte, and the rest in the lines after.
    /// Gives the line and the shift of that rest, for the `quad`th four inputs of a block.
    pub const fn high_bits(self, quad: usize) -> (usize, usize) {
        let bit = quad * (self.bits - 4);
        (4 + bit / 8, bit % 8)
    }
}
