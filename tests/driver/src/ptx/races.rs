//! Finds races, whatever order the warps and the blocks happen to run in.
//!
//! Each byte remembers its last write and its last reads. Two accesses by different threads race
//! if one of them writes and no barrier that both passed lies between them. A shuffle or an `mma`
//! is no such barrier, since it orders no memory. Nothing orders two blocks of one launch.

use std::collections::HashMap;

use super::{
    Outcome, fault,
    parse::Space,
    registers::{LANES, Mask, lanes},
};
use crate::status::Status;

/// Which accesses are checked. A checked block runs several times slower.
#[derive(Clone, Copy, Default)]
pub struct RaceChecks {
    /// How many blocks of each launch are checked.
    pub blocks: usize,
    /// Whether their global memory is checked as well as their shared memory.
    pub covers_global_memory: bool,
}

#[derive(Default)]
pub struct RaceDetector {
    pub checks: RaceChecks,
    /// Whether the current block is checked.
    pub is_on: bool,
    shared_cells: Vec<Cell>,
    global_cells: GlobalCells,
    clock: Clock,
}

/// The times of the barriers, which say whether two accesses are ordered.
#[derive(Default)]
struct Clock {
    /// Advances at each barrier and each block, so nothing has to be cleared there.
    now: u64,
    launch_start: u64,
    block_start: u64,
    last_block_barrier: u64,
    /// The time of each thread's last `bar.warp.sync`.
    last_warp_barriers: Vec<u64>,
}

/// The largest access. Every access is aligned to its size, and so lies within one cell.
const CELL_BYTES: usize = 16;

/// Keeps one history for each `unit` bytes, where that is the smallest access that the cell has had.
#[derive(Clone, Default)]
#[repr(C, align(64))]
struct Cell {
    /// When the block or the launch began that last used the cell.
    owner: u64,
    unit: usize,
    histories: [History; CELL_BYTES],
}

/// The cells of the global memory that a launch has used, in groups of neighbours.
#[derive(Default)]
struct GlobalCells {
    /// Later launches use the same cells for other addresses.
    groups: Vec<[Cell; GROUP_CELLS]>,
    /// The index in `groups` for each group's number.
    places: HashMap<u64, usize>,
    /// The entry of `places` that was used last.
    recent: Option<(u64, usize)>,
}

const GROUP_CELLS: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    /// `ldmatrix` hands what one lane points to to other lanes.
    ReadForWarp,
    /// `ld.global.nc` may see stale bytes if anything in the launch writes them.
    ReadNonCoherent,
    Write,
    /// A store of the value that is there already. Several threads may store the same value.
    Rewrite,
    Atomic,
    /// `cp.async` may write at any time from its start until the wait for it.
    StartCopy,
    FinishCopy,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Accessor {
    Thread(u16),
    /// Several lanes of the warp with this number.
    Warp(u16),
    #[default]
    SeveralWarps,
    /// Several blocks, or a non-coherent read. No barrier orders anything after it.
    WholeLaunch,
}

#[derive(Clone, Copy, Default)]
struct History {
    write_time: u64,
    read_time: u64,
    writer: Accessor,
    reader: Accessor,
    last_write: Option<Access>,
}

impl RaceDetector {
    pub fn start_launch(&mut self) {
        self.clock.now += 1;
        self.clock.launch_start = self.clock.now;
        self.global_cells.places.clear();
        self.global_cells.recent = None;
    }

    /// `turn` is the number of the launch's blocks that have run.
    pub fn start_block(&mut self, turn: usize, shared_bytes: usize) {
        self.is_on = turn < self.checks.blocks;
        self.pass_block_barrier();
        self.clock.block_start = self.clock.now;
        let cells = shared_bytes.div_ceil(CELL_BYTES);
        if self.is_on && self.shared_cells.len() < cells {
            self.shared_cells.resize(cells, Cell::default());
        }
        self.clock.last_warp_barriers.resize(LANES * LANES, 0);
    }

    pub fn pass_block_barrier(&mut self) {
        self.clock.now += 1;
        self.clock.last_block_barrier = self.clock.now;
    }

    pub fn pass_warp_barrier(&mut self, warp: usize, mask: Mask) {
        if self.is_on {
            self.clock.now += 1;
            lanes(mask).for_each(|lane| {
                self.clock.last_warp_barriers[warp * LANES + lane] = self.clock.now
            });
        }
    }

    /// `start` is an offset in shared memory, or an address in global memory.
    #[inline(always)]
    pub fn record(
        &mut self,
        access: Access,
        by: Accessor,
        space: Space,
        start: u64,
        byte_size: usize,
    ) -> Outcome {
        let number = start / CELL_BYTES as u64;
        let (cell, owner) = match space {
            Space::Shared => (&mut self.shared_cells[number as usize], self.clock.block_start),
            Space::Global if self.checks.covers_global_memory => {
                (self.global_cells.get(number), self.clock.launch_start)
            }
            _ => return Ok(()),
        };
        let shift = cell.prepare(owner, 1 << byte_size.trailing_zeros()).trailing_zeros();
        let histories = &mut cell.histories[(start as usize % CELL_BYTES) >> shift..];
        for (index, history) in histories[..byte_size >> shift].iter_mut().enumerate() {
            if let Err(conflict) = self.clock.update(history, access, by) {
                let verb = if access.reads() { "reads" } else { "writes" };
                let byte = start + ((index as u64) << shift);
                let earlier = self.clock.describe(conflict, history);
                let cause =
                    format!("a race: {by} {verb} byte {byte} of {space:?} memory, {earlier}");
                return fault(Status::LaunchFailed, cause);
            }
        }
        Ok(())
    }
}

/// The earlier access that a later one races with.
enum Conflict {
    Read,
    Write,
    UnfinishedCopy,
    WriteBeforeNonCoherentRead,
}

impl Clock {
    /// Adds an access to the history of some bytes.
    #[inline(always)]
    fn update(&self, bytes: &mut History, access: Access, by: Accessor) -> Result<(), Conflict> {
        if bytes.last_write == Some(Access::StartCopy) && access != Access::FinishCopy {
            return Err(Conflict::UnfinishedCopy);
        }
        if access == Access::ReadNonCoherent && bytes.last_write.is_some() {
            return Err(Conflict::WriteBeforeNonCoherentRead);
        }
        let both_are_atomic = access == Access::Atomic && bytes.last_write == Some(Access::Atomic);
        let may_overlap = both_are_atomic || access == Access::Rewrite;
        if !may_overlap && !self.is_ordered(bytes.write_time, bytes.writer, by) {
            return Err(Conflict::Write);
        }
        if access.reads() {
            bytes.reader = match access {
                Access::ReadNonCoherent => Accessor::WholeLaunch,
                _ => self.merge(bytes.read_time, bytes.reader, by),
            };
            bytes.read_time = self.now;
        } else if self.is_ordered(bytes.read_time, bytes.reader, by) {
            bytes.writer =
                if may_overlap { self.merge(bytes.write_time, bytes.writer, by) } else { by };
            bytes.write_time = self.now;
            bytes.last_write = Some(access);
        } else {
            return Err(Conflict::Read);
        }
        Ok(())
    }

    #[cold]
    fn describe(&self, conflict: Conflict, bytes: &History) -> String {
        let (time, earlier, verb) = match conflict {
            Conflict::Read => (bytes.read_time, bytes.reader, "read"),
            Conflict::Write => (bytes.write_time, bytes.writer, "wrote"),
            Conflict::UnfinishedCopy => {
                return format!("before {} has waited for its cp.async to that byte", bytes.writer);
            }
            Conflict::WriteBeforeNonCoherentRead => {
                return "which the launch has written, with ld.global.nc".into();
            }
        };
        match earlier {
            Accessor::WholeLaunch => format!("which another block {verb}, or ld.global.nc read"),
            _ if time < self.block_start => format!("which another block {verb}"),
            _ => format!("which {earlier} {verb} with no barrier between"),
        }
    }

    fn is_outside_block(&self, time: u64, earlier: Accessor) -> bool {
        earlier == Accessor::WholeLaunch || (self.launch_start..self.block_start).contains(&time)
    }

    #[inline(always)]
    fn is_ordered(&self, time: u64, earlier: Accessor, later: Accessor) -> bool {
        if self.is_outside_block(time, earlier) {
            return false;
        }
        if time < self.last_block_barrier {
            return true;
        }
        if earlier.warp().is_none() || earlier.warp() != later.warp() {
            return false;
        }
        let has_passed_barrier = |accessor| match accessor {
            Accessor::Thread(thread) => time < self.last_warp_barriers[usize::from(thread)],
            Accessor::Warp(warp) => {
                let threads = &self.last_warp_barriers[usize::from(warp) * LANES..][..LANES];
                threads.iter().any(|&barrier| time < barrier)
            }
            _ => false,
        };
        let is_same_thread = earlier == later && matches!(later, Accessor::Thread(_));
        is_same_thread || (has_passed_barrier(earlier) && has_passed_barrier(later))
    }

    /// Returns an accessor that stands for both, unless the later access makes the earlier one moot.
    #[inline(always)]
    fn merge(&self, time: u64, earlier: Accessor, later: Accessor) -> Accessor {
        match earlier.warp() {
            _ if self.is_ordered(time, earlier, later) => later,
            _ if self.is_outside_block(time, earlier) => Accessor::WholeLaunch,
            Some(warp) if later.warp() == Some(warp) => Accessor::Warp(warp),
            _ => Accessor::SeveralWarps,
        }
    }
}

impl GlobalCells {
    fn get(&mut self, cell: u64) -> &mut Cell {
        let group = cell / GROUP_CELLS as u64;
        let next = self.places.len();
        let index = match self.recent {
            Some((recent, index)) if recent == group => index,
            _ => *self.places.entry(group).or_insert(next),
        };
        self.recent = Some((group, index));
        if index == self.groups.len() {
            self.groups.push(Default::default());
        }
        &mut self.groups[index][cell as usize % GROUP_CELLS]
    }
}

impl Cell {
    /// Splits the cell's units until none is larger than an access, and returns their size.
    fn prepare(&mut self, owner: u64, byte_size: usize) -> usize {
        if self.owner != owner {
            self.owner = owner;
            self.unit = CELL_BYTES;
            self.histories[0] = History::default();
        }
        while self.unit > byte_size {
            self.unit /= 2;
            for index in (0..CELL_BYTES / self.unit).rev() {
                self.histories[index] = self.histories[index / 2];
            }
        }
        self.unit
    }
}

impl Access {
    fn reads(self) -> bool {
        matches!(self, Self::Read | Self::ReadForWarp | Self::ReadNonCoherent)
    }
}

impl Accessor {
    fn warp(self) -> Option<u16> {
        match self {
            Self::Thread(thread) => Some(thread / LANES as u16),
            Self::Warp(warp) => Some(warp),
            Self::SeveralWarps | Self::WholeLaunch => None,
        }
    }
}

impl std::fmt::Display for Accessor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Thread(thread) => write!(f, "thread {thread}"),
            Self::Warp(warp) => write!(f, "warp {warp}"),
            Self::SeveralWarps | Self::WholeLaunch => write!(f, "several warps"),
        }
    }
}
