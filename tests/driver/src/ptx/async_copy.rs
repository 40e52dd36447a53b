//! `cp.async`, whose bytes reach shared memory only when their thread waits for them.

use super::{
    Outcome,
    address::{Address, Extent, Places},
    block::Block,
    decode::{Action, Decoder, action},
    fault,
    memory::{take_cache_hints, take_space},
    opcode::Opcode,
    parse::{Operand, Space},
    races::Access,
    registers::{ALL_LANES, LANES, Mask, Register, Row, contains, each_lane, lanes, lanes_where},
    vectorised,
    warp::Warp,
};
use crate::status::Status;

/// The copies that a warp has started and not yet waited for.
#[derive(Default)]
pub struct AsyncCopies {
    pending: std::collections::VecDeque<Copy>,
    /// What the pending copies have read, and some that earlier ones have.
    bytes: Vec<u8>,
    /// How many groups each lane has committed.
    committed: Row,
}

struct Copy {
    /// The lanes whose bytes have not arrived yet.
    mask: Mask,
    /// The number of the group that the copy belongs to, in each lane.
    groups: Row,
    targets: Places,
    /// Where its bytes begin in the warp's buffer, lane by lane.
    first_byte: usize,
    byte_size: usize,
}

impl AsyncCopies {
    pub fn clear(&mut self) {
        self.pending.clear();
        self.bytes.clear();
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
    vectorised::action(
        #[inline(always)]
        move |warp, block, mask| {
            let sizes = warp.registers.row(source_size);
            let whole = mask & lanes_where(|lane| sizes[lane] == BYTES as u32);
            let mut read = [[0; BYTES]; LANES];
            if whole != 0 {
                source.read_all(warp, block, whole, Access::Read, &mut read)?;
                lanes(mask & !whole).for_each(|lane| read[lane] = [0; BYTES]);
            }
            // A lane whose size is 0 reads nothing, so its address may be anything.
            for lane in lanes(mask & !whole & lanes_where(|lane| sizes[lane] != 0)) {
                let byte_size = sizes[lane] as usize;
                if byte_size > BYTES {
                    let cause = format!("a cp.async of {BYTES} bytes has a source of {byte_size}");
                    return fault(Status::IllegalInstruction, cause);
                }
                let extent = Extent { byte_size, alignment: BYTES, writes: false };
                source.read_each(warp, block, 1 << lane, extent, Access::Read, &mut read)?;
            }
            let mut remaining = mask;
            while remaining != 0 {
                let targets =
                    target.locate(warp, block, &mut remaining, Extent::aligned(BYTES, true))?;
                targets.record(warp, block, targets.mask(), Access::StartCopy)?;
                let copies = &mut warp.copies;
                let first_byte = copies.bytes.len();
                copies.bytes.extend_from_slice(read.as_flattened());
                let groups = copies.committed;
                copies.pending.push_back(Copy {
                    mask: targets.mask(),
                    groups,
                    targets,
                    first_byte,
                    byte_size: BYTES,
                });
            }
            Ok(())
        },
    )
}

/// Finishes the committed copies of the lanes in a mask, apart from their `newest` groups.
fn wait(warp: &mut Warp, block: &mut Block, mask: Mask, newest: u32) -> Outcome {
    let mut pending = std::mem::take(&mut warp.copies.pending);
    let AsyncCopies { committed, bytes, .. } = &warp.copies;
    // A lane's groups are in order, so once it has a copy that is not due, no later one is.
    let mut waiting = mask;
    for copy in &mut pending {
        let due =
            waiting & copy.mask & lanes_where(|lane| copy.groups[lane] + newest < committed[lane]);
        copy.targets.record(warp, block, due, Access::FinishCopy)?;
        match copy.byte_size {
            4 => copy.deliver::<4>(due, bytes),
            8 => copy.deliver::<8>(due, bytes),
            _ => copy.deliver::<16>(due, bytes),
        }
        waiting &= !copy.mask;
        if waiting == 0 {
            break;
        }
    }
    while pending.front().is_some_and(|copy| copy.mask == 0) {
        pending.pop_front();
    }
    // The buffer must not grow with the length of a loop.
    let unused = pending.front().map_or(bytes.len(), |copy| copy.first_byte);
    if unused > bytes.len() / 8 * 7 {
        warp.copies.bytes.drain(..unused);
        pending.iter_mut().for_each(|copy| copy.first_byte -= unused);
    }
    warp.copies.pending = pending;
    Ok(())
}

impl Copy {
    fn deliver<const BYTES: usize>(&mut self, mask: Mask, bytes: &[u8]) {
        let values = &bytes[self.first_byte..].as_chunks::<BYTES>().0[..LANES];
        let targets = self.targets;
        let write = |lane: usize| targets.write(lane, values[lane]);
        if mask == ALL_LANES {
            (0..LANES).for_each(write)
        } else {
            lanes(mask).for_each(write)
        }
        self.mask &= !mask;
    }
}
