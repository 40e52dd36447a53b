//! `cp.async`, whose bytes reach shared memory only when their thread waits for them.

use super::{
    Outcome,
    block::Block,
    decode::{Action, Decoder, action},
    fault,
    memory::{Address, Extent, Places, take_cache_hints, take_space},
    opcode::Opcode,
    parse::{Operand, Space},
    races::Access,
    registers::{ALL_LANES, LANES, Mask, Register, Row, contains, each_lane, lanes, lanes_where},
    warp::Warp,
};
use crate::status::Status;

/// The copies that a warp has started and not yet waited for.
#[derive(Default)]
pub struct AsyncCopies {
    pending: std::collections::VecDeque<Copy>,
    /// How many groups each lane has committed.
    committed: Row,
}

struct Copy {
    /// The lanes whose bytes have not arrived yet.
    mask: Mask,
    /// The number of the group that the copy belongs to, in each lane.
    groups: Row,
    targets: Places,
    bytes: [[u8; 16]; LANES],
    byte_size: usize,
}

impl AsyncCopies {
    pub fn clear(&mut self) {
        self.pending.clear();
        self.committed = [0; LANES];
    }

    fn commit(&mut self, mask: Mask) {
        self.committed = each_lane(|lane| self.committed[lane] + u32::from(contains(mask, lane)));
    }
}

pub fn decode(decoder: &mut Decoder, opcode: &mut Opcode, operands: &[Operand]) -> Option<Action> {
    opcode.take("async").then_some(())?;
    match (opcode.take_one_of(&["commit_group", "wait_group", "wait_all"]), operands) {
        (Some("commit_group"), []) => action(|warp, _, mask| {
            warp.copies.commit(mask);
            Ok(())
        }),
        (Some("wait_group"), &[Operand::Immediate(newest)]) => {
            action(move |warp, block, mask| wait(warp, block, mask, newest as u32))
        }
        (Some("wait_all"), []) => action(|warp, block, mask| {
            warp.copies.commit(mask);
            wait(warp, block, mask, 0)
        }),
        (None, [target, source, Operand::Immediate(byte_size), source_size @ ..]) => {
            take_cache_hints(opcode);
            (take_space(opcode) == Space::Shared && take_space(opcode) == Space::Global)
                .then_some(())?;
            let target = Address::decode(decoder, Space::Shared, target)?;
            let source = Address::decode(decoder, Space::Global, source)?;
            let source_size = match source_size {
                [] => decoder.constant(*byte_size),
                [size] if !decoder.entry.is_predicate(size) => decoder.register(size)?,
                _ => return None,
            };
            match byte_size {
                4 => start::<4>(target, source, source_size),
                8 => start::<8>(target, source, source_size),
                16 => start::<16>(target, source, source_size),
                _ => None,
            }
        }
        _ => None,
    }
}

/// Reads `source_size` bytes, and pads them with zeros to `BYTES`.
fn start<const BYTES: usize>(
    target: Address,
    source: Address,
    source_size: Register,
) -> Option<Action> {
    action(move |warp, block, mask| {
        let targets = target.locate(warp, block, mask, Extent::aligned(BYTES, true))?;
        targets.record(warp, block, mask, Access::StartCopy)?;
        let mut bytes = [[0; 16]; LANES];
        let sizes = warp.registers.row(source_size);
        let whole = mask & lanes_where(|lane| sizes[lane] == BYTES as u32);
        let sources = source.locate(warp, block, whole, Extent::aligned(BYTES, false))?;
        for lane in lanes(whole) {
            bytes[lane][..BYTES].copy_from_slice(&sources.read::<BYTES>(lane));
        }
        // A lane whose size is 0 reads nothing, so its address may be anything.
        for lane in lanes(mask & !whole).filter(|&lane| sizes[lane] != 0) {
            let byte_size = sizes[lane] as usize;
            if byte_size > BYTES {
                return fault(
                    Status::IllegalInstruction,
                    format!("a cp.async of {BYTES} bytes has a source of {byte_size}"),
                );
            }
            let extent = Extent { byte_size, alignment: BYTES, writes: false };
            bytes[lane] = source.locate(warp, block, 1 << lane, extent)?.read_padded(lane);
        }
        let groups = warp.copies.committed;
        warp.copies.pending.push_back(Copy { mask, groups, targets, bytes, byte_size: BYTES });
        Ok(())
    })
}

/// Finishes the committed copies of the lanes in a mask, apart from their `newest` groups.
fn wait(warp: &mut Warp, block: &mut Block, mask: Mask, newest: u32) -> Outcome {
    let mut pending = std::mem::take(&mut warp.copies.pending);
    let committed = &warp.copies.committed;
    // A lane's groups are in order, so once it has a copy that is not due, no later one is.
    let mut waiting = mask;
    for copy in &mut pending {
        let due =
            waiting & copy.mask & lanes_where(|lane| copy.groups[lane] + newest < committed[lane]);
        copy.targets.record(warp, block, due, Access::FinishCopy)?;
        match copy.byte_size {
            4 => copy.deliver::<4>(due),
            8 => copy.deliver::<8>(due),
            _ => copy.deliver::<16>(due),
        }
        waiting &= !copy.mask;
        if waiting == 0 {
            break;
        }
    }
    while pending.front().is_some_and(|copy| copy.mask == 0) {
        pending.pop_front();
    }
    warp.copies.pending = pending;
    Ok(())
}

impl Copy {
    fn deliver<const BYTES: usize>(&mut self, mask: Mask) {
        let write = |lane: usize| {
            self.targets.write::<BYTES>(
                lane,
                *self.bytes[lane].first_chunk().expect("a copy has at most 16 bytes"),
            )
        };
        if mask == ALL_LANES {
            (0..LANES).for_each(write)
        } else {
            lanes(mask).for_each(write)
        }
        self.mask &= !mask;
    }
}
