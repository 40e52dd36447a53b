//! Loads, stores and atomics.

use super::{
    address::{Address, Extent, WINDOWS},
    decode::{Action, Decoder, action},
    opcode::{Kind, LaneFunction, Opcode, Type, lane_function},
    parse::{Operand, Space},
    races::Access,
    registers::{LANES, Register, contains, each_lane, lanes},
    vectorised,
};

pub fn take_space(opcode: &mut Opcode) -> Space {
    match opcode.take_one_of(&["param", "shared", "shared::cta", "local", "global", "const"]) {
        Some("param") => Space::Param,
        Some("shared" | "shared::cta") => Space::Shared,
        Some("local") => Space::Local,
        Some(_) => Space::Global,
        None => Space::Generic,
    }
}

/// Takes the modifiers that only advise the caches.
pub fn take_cache_hints(opcode: &mut Opcode) {
    opcode.take_one_of(&["ca", "cg", "cs", "lu", "cv", "wb", "wt"]);
    opcode.take_one_of(&["L1::no_allocate", "L1::evict_first", "L1::evict_last"]);
    opcode.take_one_of(&["L2::64B", "L2::128B", "L2::256B"]);
}

/// Decodes `cvta`.
pub fn convert_address(opcode: &mut Opcode) -> Option<LaneFunction> {
    let space = take_space(opcode);
    let window = WINDOWS.into_iter().find(|&(of, _)| of == space).map_or(0, |(_, start)| start);
    let shift = if opcode.take("to") { window.wrapping_neg() } else { window };
    lane_function(move |[address, ..]| address.wrapping_add(shift))
}

pub fn decode(decoder: &mut Decoder, opcode: &mut Opcode, operands: &[Operand]) -> Option<Action> {
    let space = take_space(opcode);
    let &[of] = opcode.types.as_slice() else { return None };
    let (address, values) = match (opcode.name, operands) {
        ("ld", [values, address]) | ("st", [address, values]) => (address, values),
        ("atom" | "red", _) => return atomic(decoder, opcode, space, of, operands),
        _ => return None,
    };
    take_cache_hints(opcode);
    opcode.take("volatile");
    let access = if opcode.take("nc") { Access::ReadNonCoherent } else { Access::Read };
    opcode.take_one_of(&["v2", "v4"]);
    let values = decoder.registers(values.items())?;
    if let Some(offset) = decoder
        .parameter_offset(address, of.bytes() * values.len())
        .filter(|_| space == Space::Param)
    {
        return load_parameter(offset, of, values);
    }
    let address = Address::decode(decoder, space, address)?;
    macro_rules! by_shape {
        ($(($element:literal, $count:literal)),*) => {
            match (of.bytes(), values.len(), opcode.name) {
                $(($element, $count, "ld") => load::<$element, $count, { $element * $count }>(address, of, access, values.try_into().ok()?),
                ($element, $count, _) => store::<$element, $count, { $element * $count }>(address, values.try_into().ok()?),)*
                _ => None,
            }
        };
    }
    by_shape!(
        (1, 1),
        (1, 2),
        (1, 4),
        (2, 1),
        (2, 2),
        (2, 4),
        (4, 1),
        (4, 2),
        (4, 4),
        (8, 1),
        (8, 2)
    )
}

/// Only checks the address, since the ISA does not promise that a bad one is harmless.
pub fn prefetch(decoder: &mut Decoder, opcode: &mut Opcode, address: &Operand) -> Option<Action> {
    opcode.take_one_of(&["L1", "L2"])?;
    let address = Address::decode(decoder, take_space(opcode), address)?;
    action(move |warp, block, mut remaining| {
        while remaining != 0 {
            address.locate(warp, block, &mut remaining, Extent::aligned(1, false))?;
        }
        Ok(())
    })
}

/// Loads from an offset that was checked when it was decoded, and is the same for all lanes.
fn load_parameter(offset: usize, of: Type, results: Vec<Register>) -> Option<Action> {
    vectorised::action(
        #[inline(always)]
        move |warp, block, mask| {
            for (bytes, &result) in block.parameters[offset..].chunks(of.bytes()).zip(&results) {
                let value = of.integer(
                    bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)),
                );
                warp.registers.set_wide(result, mask, &[value as u64; LANES]);
            }
            Ok(())
        },
    )
}

/// Loads `COUNT` elements of `ELEMENT` bytes, which are `BYTES` bytes in all.
fn load<const ELEMENT: usize, const COUNT: usize, const BYTES: usize>(
    address: Address,
    of: Type,
    access: Access,
    results: [Register; COUNT],
) -> Option<Action> {
    let is_signed = of.kind == Kind::Signed;
    vectorised::action(
        #[inline(always)]
        move |warp, block, mask| {
            let mut loaded = [[0; BYTES]; LANES];
            address.read_all(warp, block, mask, access, &mut loaded)?;
            for (index, &result) in results.iter().enumerate() {
                let element =
                    |lane: usize| little_endian(&loaded[lane][index * ELEMENT..][..ELEMENT]);
                if ELEMENT == 8 {
                    warp.registers.set_wide(result, mask, &each_lane(element));
                } else if result.is_wide || (is_signed && ELEMENT < 4) {
                    warp.registers.set_wide(
                        result,
                        mask,
                        &each_lane(|lane| of.integer(element(lane)) as u64),
                    );
                } else {
                    warp.registers.set_row(result, mask, &each_lane(|lane| element(lane) as u32));
                }
            }
            Ok(())
        },
    )
}

fn store<const ELEMENT: usize, const COUNT: usize, const BYTES: usize>(
    address: Address,
    sources: [Register; COUNT],
) -> Option<Action> {
    action(move |warp, block, mut remaining| {
        let words = sources.map(|source| warp.registers.words(source));
        while remaining != 0 {
            let places =
                address.locate(warp, block, &mut remaining, Extent::aligned(BYTES, true))?;
            for lane in lanes(places.mask()) {
                let mut bytes = [0; BYTES];
                for (element, [low, high]) in bytes.chunks_exact_mut(ELEMENT).zip(words) {
                    let value = u64::from(high[lane]) << 32 | u64::from(low[lane]);
                    element.copy_from_slice(&value.to_le_bytes()[..ELEMENT]);
                }
                if block.races.is_on {
                    let access =
                        if places.read(lane) == bytes { Access::Rewrite } else { Access::Write };
                    places.record(warp, block, 1 << lane, access)?;
                }
                places.write(lane, bytes);
            }
        }
        Ok(())
    })
}

/// Decodes the atomics on integers. Those on floats are left out, since their result depends on the
/// order of the threads.
fn atomic(
    decoder: &mut Decoder,
    opcode: &mut Opcode,
    space: Space,
    of: Type,
    operands: &[Operand],
) -> Option<Action> {
    let (result, address, value) = match operands {
        [result, address, value] => (result, address, value),
        [address, value] => (&Operand::Symbol("_"), address, value),
        _ => return None,
    };
    let combine: fn(i128, i128) -> i128 =
        match opcode.take_one_of(&["add", "min", "max", "and", "or", "xor", "exch"])? {
            _ if of.is_float() || of.bits < 32 => return None,
            "add" => |old, new| old + new,
            "min" => i128::min,
            "max" => i128::max,
            "and" => |old, new| old & new,
            "or" => |old, new| old | new,
            "xor" => |old, new| old ^ new,
            _ => |_, new| new,
        };
    let result = decoder.register(result)?;
    let address = Address::decode(decoder, space, address)?;
    let value = decoder.register(value)?;
    action(move |warp, block, mask| {
        let mut values = warp.registers.wide(value);
        // A GPU promises no order among the lanes, so the least expected one is taken.
        for lane in (0..LANES).rev().filter(|&lane| contains(mask, lane)) {
            let places =
                address.locate(warp, block, &mut (1 << lane), Extent::aligned(of.bytes(), true))?;
            places.record(warp, block, 1 << lane, Access::Atomic)?;
            let old = match of.bits {
                32 => little_endian(&places.read::<4>(lane)),
                _ => little_endian(&places.read::<8>(lane)),
            };
            let new = combine(of.integer(old), of.integer(values[lane]));
            match of.bits {
                32 => places.write(lane, (new as u32).to_le_bytes()),
                _ => places.write(lane, (new as u64).to_le_bytes()),
            }
            values[lane] = old;
        }
        warp.registers.set_wide(result, mask, &values);
        Ok(())
    })
}

#[inline(always)]
pub fn little_endian(bytes: &[u8]) -> u64 {
    let mut padded = [0; 8];
    padded[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(padded)
}
