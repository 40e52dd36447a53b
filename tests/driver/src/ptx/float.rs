//! What the floating-point instructions and the conversions compute in one lane.
//!
//! Each operation is done in `f64` and then rounded to its type. An approximate instruction, such
//! as `ex2.approx`, is therefore more exact here than on a GPU.

use std::cmp::Ordering;

use super::opcode::{Kind, LaneFunction, Opcode, Type, lane_function, predicate};

#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    Nearest,
    Zero,
    Down,
    Up,
}

/// A floating-point type, with an instruction's modifiers.
#[derive(Clone, Copy)]
pub struct Format {
    bits: u32,
    rounding: Rounding,
    flushes_subnormals: bool,
    saturates: bool,
}

pub fn decode(opcode: &mut Opcode) -> Option<LaneFunction> {
    let &[of] = opcode.types.as_slice() else { return None };
    let format = Format::take(opcode, of);
    if of.bits == 64 && format.rounding != Rounding::Nearest {
        return None;
    }
    let sign = if of.kind == Kind::HalfPair { 0x8000_8000 } else { 1 << (of.bits - 1) };
    let accuracy = opcode.take_one_of(&["approx", "full"]);
    let operation: fn(Format, f64, f64, f64) -> f64 = match opcode.name {
        "setp" if of.kind == Kind::Float => return compare(opcode, format),
        "copysign" => return lane_function(move |[a, b, ..]| a & sign | b & !sign),
        "neg" => |_, a, _, _| -a,
        "abs" => |_, a, _, _| a.abs(),
        "add" => |format, a, b, _| format.sum(a, b),
        "sub" => |format, a, b, _| format.sum(a, -b),
        "mul" => |_, a, b, _| a * b,
        "fma" | "mad" if of.bits == 64 => |_, a, b, c| a.mul_add(b, c),
        // The product of two narrower numbers is exact.
        "fma" | "mad" => |format, a, b, c| format.sum(a * b, c),
        "min" => |_, a, b, _| minimum(a, b),
        "max" => |_, a, b, _| -minimum(-a, -b),
        "div" if accuracy == Some("approx") => |_, a, b, _| {
            // It multiplies by the reciprocal, which is flushed to zero for the largest divisors.
            if b.abs() > power_of_two(126) { a * 0f64.copysign(b) } else { a / b }
        },
        "div" => |_, a, b, _| a / b,
        "rcp" => |_, a, _, _| 1.0 / a,
        "sqrt" => |_, a, _, _| a.sqrt(),
        "rsqrt" => |_, a, _, _| 1.0 / a.sqrt(),
        "ex2" => |_, a, _, _| a.exp2(),
        "lg2" => |_, a, _, _| a.log2(),
        "sin" => |_, a, _, _| a.sin(),
        "cos" => |_, a, _, _| a.cos(),
        "tanh" => |_, a, _, _| a.tanh(),
        _ => return None,
    };
    let one = move |a, b, c| {
        format.encode(operation(format, format.value(a), format.value(b), format.value(c)))
    };
    match of.kind {
        Kind::HalfPair => {
            lane_function(move |[a, b, c, _]| one(a, b, c) | one(a >> 16, b >> 16, c >> 16) << 16)
        }
        _ => lane_function(move |[a, b, c, _]| one(a, b, c)),
    }
}

/// Ignores a NaN, and counts -0 as less than +0.
fn minimum(a: f64, b: f64) -> f64 {
    if b.is_nan() || a < b || (a == b && a.is_sign_negative()) { a } else { b }
}

fn compare(opcode: &mut Opcode, format: Format) -> Option<LaneFunction> {
    let names = [
        "eq", "ne", "lt", "le", "gt", "ge", "equ", "neu", "ltu", "leu", "gtu", "geu", "num", "nan",
    ];
    let name = opcode.take_one_of(&names)?;
    let if_unordered = name.ends_with('u') || name == "nan";
    let holds: fn(Ordering) -> bool = match name.trim_end_matches('u') {
        "eq" => Ordering::is_eq,
        "ne" => Ordering::is_ne,
        "lt" => Ordering::is_lt,
        "le" => Ordering::is_le,
        "gt" => Ordering::is_gt,
        "ge" => Ordering::is_ge,
        "num" => |_| true,
        _ => |_| false,
    };
    lane_function(move |[a, b, ..]| {
        predicate(format.value(a).partial_cmp(&format.value(b)).map_or(if_unordered, holds))
    })
}

/// Decodes `cvt`.
pub fn convert(opcode: &mut Opcode) -> Option<LaneFunction> {
    let &[to, from] = opcode.types.as_slice() else { return None };
    let to_integer = opcode.take_one_of(&["rni", "rzi", "rmi", "rpi"]).map(Rounding::named);
    let modifiers = Format::take(opcode, to);
    // In a conversion, `.ftz` applies only to a side that is `f32`.
    let flushes =
        |side: Type| modifiers.flushes_subnormals && side == Type { kind: Kind::Float, bits: 32 };
    let target = Format { flushes_subnormals: flushes(to), ..modifiers };
    let source = Format { bits: from.bits, flushes_subnormals: flushes(from), ..modifiers };
    let read = move |raw| match to_integer {
        Some(rounding) => rounding.to_integer(source.value(raw)),
        None => source.value(raw),
    };
    match (to.kind, from.kind) {
        (_, Kind::HalfPair) => None,
        // The first source goes to the upper half.
        (Kind::HalfPair, _) => {
            lane_function(move |[a, b, ..]| target.encode(read(a)) << 16 | target.encode(read(b)))
        }
        (Kind::Float, Kind::Float) => lane_function(move |[a, ..]| target.encode(read(a))),
        (Kind::Float, _) => lane_function(move |[a, ..]| {
            let exact = from.integer(a);
            let nearest = exact as f64;
            let error = if to.bits == 64 { 0.0 } else { (exact - nearest as i128) as f64 };
            target.encode(round_to_odd(nearest, error))
        }),
        (_, Kind::Float) => lane_function(move |[a, ..]| match read(a) {
            // NaN becomes 0, unless one of the types has 64 bits.
            value if value.is_nan() && (to.bits == 64 || from.bits == 64) => 1 << (to.bits - 1),
            value => to.saturate(value as i128) as u64,
        }),
        _ if modifiers.saturates => {
            lane_function(move |[a, ..]| to.saturate(from.integer(a)) as u64)
        }
        _ => lane_function(move |[a, ..]| to.integer(from.integer(a) as u64) as u64),
    }
}

impl Format {
    pub const HALF: Self =
        Self { bits: 16, rounding: Rounding::Nearest, flushes_subnormals: false, saturates: false };

    fn take(opcode: &mut Opcode, of: Type) -> Self {
        Self {
            bits: if of.kind == Kind::HalfPair { 16 } else { of.bits },
            rounding: opcode
                .take_one_of(&["rn", "rz", "rm", "rp"])
                .map_or(Rounding::Nearest, Rounding::named),
            flushes_subnormals: opcode.take("ftz"),
            saturates: opcode.take("sat"),
        }
    }

    /// Returns the number of bits after the point, and the exponent of the smallest normal number.
    fn shape(self) -> (i32, i32) {
        match self.bits {
            16 => (10, -14),
            32 => (23, -126),
            _ => (52, -1022),
        }
    }

    pub fn value(self, raw: u64) -> f64 {
        let value = match self.bits {
            16 => {
                let fraction = (raw & 0x3FF) as f64;
                let magnitude = match (raw >> 10 & 0x1F) as i32 {
                    0 => fraction * power_of_two(-24),
                    31 if fraction == 0.0 => f64::INFINITY,
                    31 => f64::NAN,
                    exponent => (1024.0 + fraction) * power_of_two(exponent - 25),
                };
                if raw & 0x8000 == 0 { magnitude } else { -magnitude }
            }
            32 => f32::from_bits(raw as u32).into(),
            _ => f64::from_bits(raw),
        };
        let is_flushed = self.flushes_subnormals && value.abs() < power_of_two(self.shape().1);
        if is_flushed { 0f64.copysign(value) } else { value }
    }

    /// Rounds a value to the type. As on a GPU, every NaN becomes the one with all bits but the sign.
    pub fn encode(self, mut value: f64) -> u64 {
        if self.saturates {
            value = if value > 0.0 { value.min(1.0) } else { 0.0 };
        }
        let sign_bit = 1 << (self.bits - 1);
        if value.is_nan() {
            return sign_bit - 1;
        }
        if self.bits == 64 {
            return value.to_bits();
        }
        let (fraction_bits, least_exponent) = self.shape();
        let least_normal = 1 << fraction_bits;
        let infinity = sign_bit - least_normal;
        let sign = if value.is_sign_negative() { sign_bit } else { 0 };
        if value.is_infinite() {
            return sign | infinity;
        }
        let exponent = ((value.to_bits() >> 52 & 0x7FF) as i32 - 1023).max(least_exponent);
        let significand =
            self.rounding.to_integer(value * power_of_two(fraction_bits - exponent)).abs();
        // The significand's leading one adds to the exponent, which is also right after a carry.
        let magnitude = (exponent - least_exponent) as u64 * least_normal + significand as u64;
        let overflows_to_infinity = self.rounding.to_integer(0.75f64.copysign(value)) != 0.0;
        match magnitude {
            _ if magnitude >= infinity => sign | (infinity - u64::from(!overflows_to_infinity)),
            _ if magnitude < least_normal && self.flushes_subnormals => sign,
            _ => sign | magnitude,
        }
    }

    /// Adds two numbers in such a way that [`Self::encode`] rounds as if the sum were exact.
    fn sum(self, a: f64, b: f64) -> f64 {
        let sum = a + b;
        if sum == 0.0 && self.rounding == Rounding::Down {
            return -(-a - b);
        }
        if self.bits == 64 || !sum.is_finite() {
            return sum;
        }
        // Knuth's two-sum gives the error of the addition.
        let b_part = sum - a;
        round_to_odd(sum, (a - (sum - b_part)) + (b - b_part))
    }
}

impl Rounding {
    fn named(name: &str) -> Self {
        match name.trim_end_matches('i') {
            "rz" => Self::Zero,
            "rm" => Self::Down,
            "rp" => Self::Up,
            _ => Self::Nearest,
        }
    }

    fn to_integer(self, value: f64) -> f64 {
        match self {
            Self::Nearest => value.round_ties_even(),
            Self::Zero => value.trunc(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
        }
    }
}

/// Of the two neighbours of `nearest + error`, returns the one whose last bit is set. Rounding that
/// to a narrower type gives what rounding the exact value would.
fn round_to_odd(nearest: f64, error: f64) -> f64 {
    match error {
        _ if error == 0.0 || nearest.to_bits() & 1 == 1 => nearest,
        _ if error > 0.0 => nearest.next_up(),
        _ => nearest.next_down(),
    }
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}
