//! Barriers, and the instructions with which the lanes of a warp exchange values.

use super::{
    decode::{Action, Decoder, Members, Step, action},
    opcode::{Kind, Opcode, predicate},
    parse::Operand,
    registers::{LANES, Register, contains, each_lane, lanes},
    vectorised,
};

pub fn decode(decoder: &mut Decoder, opcode: &mut Opcode, operands: &[Operand]) -> Option<Step> {
    opcode.take("sync").then_some(())?;
    let (last, operands) = operands.split_last()?;
    let members = decoder.register(last)?;
    let action = match (opcode.name, operands) {
        ("bar", []) if opcode.take("warp") => return Some(Step::WarpBarrier(members)),
        // Only barrier 0 for the whole block is supported, which is `__syncthreads`.
        ("bar", []) => return matches!(last, Operand::Immediate(0)).then_some(Step::BlockBarrier),
        ("shfl", [results, sources @ ..]) => {
            let sources = decoder.registers(sources)?.try_into().ok()?;
            shuffle(opcode, decoder.registers(results.items())?, sources, members)
        }
        ("vote", [result, condition]) => vote(decoder, opcode, result, condition, members),
        ("redux", [result, value]) => {
            reduce(opcode, decoder.register(result)?, decoder.register(value)?, members)
        }
        _ => None,
    };
    Some(Step::Together(Members::Named(members), action?))
}

fn shuffle(
    opcode: &mut Opcode,
    results: Vec<Register>,
    sources: [Register; 3],
    members: Register,
) -> Option<Action> {
    #[derive(Clone, Copy)]
    enum Mode {
        Up,
        Down,
        Butterfly,
        Index,
    }
    let mode = match opcode.take_one_of(&["up", "down", "bfly", "idx"])? {
        "up" => Mode::Up,
        "down" => Mode::Down,
        "bfly" => Mode::Butterfly,
        _ => Mode::Index,
    };
    vectorised::action(
        #[inline(always)]
        move |warp, _, mask| {
            let [values, operands, limits] = sources.map(|source| warp.registers.row(source));
            let members = warp.registers.row(members);
            let mut in_range = [0; LANES];
            let origins = each_lane(|index| {
                let lane = index as i32;
                let operand = operands[index] as i32 & 31;
                let segment = limits[index] as i32 >> 8 & 31;
                let bound = lane & segment | limits[index] as i32 & 31 & !segment;
                let (origin, is_in_range) = match mode {
                    Mode::Up => (lane - operand, lane - operand >= bound),
                    Mode::Down => (lane + operand, lane + operand <= bound),
                    Mode::Butterfly => (lane ^ operand, lane ^ operand <= bound),
                    Mode::Index => {
                        let origin = lane & segment | operand & !segment;
                        (origin, origin <= bound)
                    }
                };
                in_range[index] = predicate(is_in_range) as u32;
                if is_in_range { origin } else { lane }
            });
            // The value of a lane that does not take part is undefined.
            let shuffled = each_lane(|lane| {
                let origin = origins[lane] as usize % LANES;
                if contains(mask & members[lane], origin) { values[origin] } else { u32::MAX }
            });
            for (&result, values) in results.iter().zip([&shuffled, &in_range]) {
                warp.registers.set_row(result, mask, values);
            }
            Ok(())
        },
    )
}

fn vote(
    decoder: &mut Decoder,
    opcode: &mut Opcode,
    result: &Operand,
    condition: &Operand,
    members: Register,
) -> Option<Action> {
    let count: fn(u32, u32) -> u64 = match opcode.take_one_of(&["all", "any", "uni", "ballot"])? {
        "all" => |ayes, voters| predicate(ayes == voters),
        "any" => |ayes, _| predicate(ayes != 0),
        "uni" => |ayes, voters| predicate(ayes == 0 || ayes == voters),
        _ => |ayes, _| ayes.into(),
    };
    let result = decoder.register(result)?;
    let condition = decoder.condition(condition)?;
    action(move |warp, _, mask| {
        let ayes = warp.lanes_where(condition) & mask;
        let members = warp.registers.row(members);
        let counts = each_lane(|lane| count(ayes & members[lane], mask & members[lane]) as u32);
        warp.registers.set_row(result, mask, &counts);
        Ok(())
    })
}

fn reduce(
    opcode: &mut Opcode,
    result: Register,
    value: Register,
    members: Register,
) -> Option<Action> {
    let is_signed = opcode.types.first()?.kind == Kind::Signed;
    let combine: fn(u32, u32) -> u32 = match opcode.take_one_of(&["add", "min", "max"])? {
        "add" => u32::wrapping_add,
        "min" if is_signed => |a, b| (a as i32).min(b as i32) as u32,
        "max" if is_signed => |a, b| (a as i32).max(b as i32) as u32,
        "min" => u32::min,
        _ => u32::max,
    };
    action(move |warp, _, mask| {
        let values = warp.registers.row(value);
        let members = warp.registers.row(members);
        let totals = each_lane(|lane| {
            lanes(mask & members[lane]).map(|other| values[other]).reduce(combine).unwrap_or(0)
        });
        warp.registers.set_row(result, mask, &totals);
        Ok(())
    })
}
