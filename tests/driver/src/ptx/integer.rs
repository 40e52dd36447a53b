//! What the integer, logic and predicate instructions compute in one lane.

use super::opcode::{Kind, LaneFunction, Opcode, Type, lane_function, predicate};

pub fn decode(opcode: &mut Opcode) -> Option<LaneFunction> {
    let &[of] = opcode.types.as_slice() else { return None };
    let value = move |raw| of.integer(raw);
    let unsigned = move |raw| Type { kind: Kind::Unsigned, ..of }.integer(raw) as u64;
    match opcode.name {
        "add" => lane_function(|[a, b, ..]| a.wrapping_add(b)),
        "sub" => lane_function(|[a, b, ..]| a.wrapping_sub(b)),
        "neg" => lane_function(|[a, ..]| a.wrapping_neg()),
        "abs" => lane_function(move |[a, ..]| value(a).unsigned_abs() as u64),
        "min" => lane_function(move |[a, b, ..]| value(a).min(value(b)) as u64),
        "max" => lane_function(move |[a, b, ..]| value(a).max(value(b)) as u64),
        // A source that an instruction lacks is 0, so `mul` is `mad` without its addend.
        "mul" | "mad" => {
            let shift =
                if opcode.take_one_of(&["lo", "hi", "wide"])? == "hi" { of.bits } else { 0 };
            lane_function(move |[a, b, c, _]| {
                ((value(a).wrapping_mul(value(b)) >> shift) as u64).wrapping_add(c)
            })
        }
        // Division by zero does not trap, and its result is unspecified.
        "div" => {
            lane_function(move |[a, b, ..]| value(a).checked_div(value(b)).unwrap_or(-1) as u64)
        }
        "rem" => {
            lane_function(move |[a, b, ..]| value(a).checked_rem(value(b)).unwrap_or(-1) as u64)
        }
        "and" => lane_function(|[a, b, ..]| a & b),
        "or" => lane_function(|[a, b, ..]| a | b),
        "xor" => lane_function(|[a, b, ..]| a ^ b),
        "not" => lane_function(|[a, ..]| !a),
        "lop3" => lane_function(|[a, b, c, table]| {
            look_up(a as u32, b as u32, c as u32, table as u32).into()
        }),
        // A count above the width is clamped, where a processor would wrap it.
        "shl" => lane_function(|[a, count, ..]| a.unbounded_shl(count as u32)),
        "shr" => lane_function(move |[a, count, ..]| (value(a) >> (count as u32).min(64)) as u64),
        "shf" => funnel_shift(opcode),
        "popc" => lane_function(move |[a, ..]| unsigned(a).count_ones().into()),
        "clz" => lane_function(move |[a, ..]| (unsigned(a).leading_zeros() + of.bits - 64).into()),
        "brev" => lane_function(move |[a, ..]| a.reverse_bits() >> (64 - of.bits)),
        "bfind" => {
            let gives_shift = opcode.take("shiftamt");
            lane_function(move |[a, ..]| match value(a).max(!value(a)).checked_ilog2() {
                Some(position) if gives_shift => (of.bits - 1 - position).into(),
                position => position.unwrap_or(u32::MAX).into(),
            })
        }
        "bfe" => lane_function(move |[a, start, length, _]| match (length as u32 & 0xFF).min(64) {
            0 => 0,
            bits => Type { bits, ..of }.integer((value(a) >> (start & 0xFF).min(64)) as u64) as u64,
        }),
        "bfi" => lane_function(|[field, base, start, length]| {
            let start = start as u32 & 0xFF;
            let mask = (!u64::MAX.unbounded_shl(length as u32 & 0xFF)).unbounded_shl(start);
            base & !mask | field.unbounded_shl(start) & mask
        }),
        "prmt" => {
            lane_function(|[a, b, selector, _]| permute(a as u32, b as u32, selector as u32).into())
        }
        "setp" => {
            let names = ["eq", "ne", "lt", "le", "gt", "ge", "lo", "ls", "hi", "hs"];
            let holds = match opcode.take_one_of(&names)? {
                "eq" => i128::eq,
                "ne" => i128::ne,
                "lt" | "lo" => i128::lt,
                "le" | "ls" => i128::le,
                "gt" | "hi" => i128::gt,
                _ => i128::ge,
            };
            lane_function(move |[a, b, ..]| predicate(holds(&value(a), &value(b))))
        }
        _ => None,
    }
}

fn funnel_shift(opcode: &mut Opcode) -> Option<LaneFunction> {
    let is_left = opcode.take_one_of(&["l", "r"])? == "l";
    let clamps = opcode.take_one_of(&["clamp", "wrap"])? == "clamp";
    lane_function(move |[low, high, count, _]| {
        let count = if clamps { (count as u32).min(32) } else { count as u32 % 32 };
        let both = high << 32 | low & 0xFFFF_FFFF;
        if is_left { both << count >> 32 } else { both >> count }
    })
}

/// `lop3`: bit `4a + 2b + c` of the table is the result for the bits `a`, `b` and `c`.
#[inline(always)]
pub fn look_up(a: u32, b: u32, c: u32, table: u32) -> u32 {
    let entry = |index: u32| (table >> index & 1).wrapping_neg();
    let choose = |by: u32, one: u32, zero: u32| by & one | !by & zero;
    let by_c = |first: u32| choose(c, entry(first + 1), entry(first));
    choose(a, choose(b, by_c(6), by_c(4)), choose(b, by_c(2), by_c(0)))
}

/// `prmt`: each nibble of the selector picks one of eight bytes, and its top bit asks for that
/// byte's sign in all eight bits.
#[inline(always)]
pub fn permute(a: u32, b: u32, selector: u32) -> u32 {
    let byte = |position: u32| {
        let nibble = selector >> (4 * position);
        let picked = (if nibble & 4 == 0 { a } else { b }) >> (8 * (nibble & 3)) & 0xFF;
        (if nibble & 8 == 0 { picked } else { (picked >> 7) * 0xFF }) << (8 * position)
    };
    byte(0) | byte(1) | byte(2) | byte(3)
}
