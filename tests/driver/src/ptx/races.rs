//! Finds races in shared memory, whatever order the warps happen to run in.
//!
//! Each byte remembers its last write and its last reads. Two accesses by different threads race
//! if one of them writes and no barrier that both passed lies between them. A shuffle or an `mma`
//! is no such barrier, since it orders no memory.

use super::{
    Outcome, fault,
    registers::{LANES, Mask, lanes},
};
use crate::status::Status;

#[derive(Default)]
pub struct RaceDetector {
    pub is_on: bool,
    cells: Vec<Cell>,
    /// Advances at each barrier and each block, so nothing has to be cleared there.
    now: u64,
    block_start: u64,
    last_block_barrier: u64,
    /// The time of each thread's last `bar.warp.sync`.
    last_warp_barriers: Vec<u64>,
}

/// The largest access. Every access is aligned to its size, and so lies within one cell.
const CELL_BYTES: usize = 16;

/// Keeps one history for each `unit` bytes, where that is the smallest access that the cell has had.
#[derive(Clone, Default)]
#[repr(C)]
struct Cell {
    /// The cell is empty if it was last used by an earlier block.
    block_start: u64,
    unit: usize,
    histories: [History; CELL_BYTES],
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    /// `ldmatrix` hands what one lane points to to other lanes.
    ReadForWarp,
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
    pub fn start_block(&mut self, is_on: bool, shared_bytes: usize) {
        self.is_on = is_on;
        self.pass_block_barrier();
        self.block_start = self.now;
        let cells = shared_bytes.div_ceil(CELL_BYTES);
        if is_on && self.cells.len() < cells {
            self.cells.resize(cells, Cell::default());
        }
        self.last_warp_barriers.resize(LANES * LANES, 0);
    }

    pub fn pass_block_barrier(&mut self) {
        self.now += 1;
        self.last_block_barrier = self.now;
    }

    pub fn pass_warp_barrier(&mut self, warp: usize, mask: Mask) {
        if self.is_on {
            self.now += 1;
            lanes(mask).for_each(|lane| self.last_warp_barriers[warp * LANES + lane] = self.now);
        }
    }

    pub fn record(
        &mut self,
        access: Access,
        by: Accessor,
        offset: usize,
        byte_size: usize,
    ) -> Outcome {
        let cell = offset / CELL_BYTES;
        let shift = self.cells[cell].prepare(self.block_start, byte_size).trailing_zeros();
        let first = (offset % CELL_BYTES) >> shift;
        for index in first..first + (byte_size >> shift) {
            let before = self.cells[cell].histories[index];
            self.cells[cell].histories[index] =
                self.after(before, access, by).or_else(|earlier| {
                    let verb = if access == Access::Read { "reads" } else { "writes" };
                    let byte = cell * CELL_BYTES + (index << shift);
                    let cause =
                        format!("a race: {by} {verb} byte {byte} of shared memory, {earlier}");
                    fault(Status::LaunchFailed, cause)
                })?;
        }
        Ok(())
    }

    /// Returns a byte's history after an access, or describes the earlier access that it races with.
    fn after(&self, mut byte: History, access: Access, by: Accessor) -> Result<History, String> {
        if byte.last_write == Some(Access::StartCopy) && access != Access::FinishCopy {
            return Err(format!("before {} has waited for its cp.async to that byte", byte.writer));
        }
        let follows_write = self.is_ordered(byte.write_time, byte.writer, by);
        let follows_reads = self.is_ordered(byte.read_time, byte.reader, by);
        let both_are_atomic = access == Access::Atomic && byte.last_write == Some(Access::Atomic);
        if !follows_write && !both_are_atomic && access != Access::Rewrite {
            return Err(format!("which {} wrote with no barrier between", byte.writer));
        }
        if access == Access::Read {
            byte.reader = self.merge(byte.read_time, byte.reader, by);
            byte.read_time = self.now;
        } else if follows_reads {
            byte.writer =
                if follows_write { by } else { self.merge(byte.write_time, byte.writer, by) };
            byte.write_time = self.now;
            byte.last_write = Some(access);
        } else {
            return Err(format!("which {} read with no barrier between", byte.reader));
        }
        Ok(byte)
    }

    fn is_ordered(&self, time: u64, earlier: Accessor, later: Accessor) -> bool {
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
            Accessor::SeveralWarps => false,
        };
        let is_same_thread = earlier == later && matches!(later, Accessor::Thread(_));
        is_same_thread || (has_passed_barrier(earlier) && has_passed_barrier(later))
    }

    /// Returns an accessor that stands for both, unless the later access makes the earlier one moot.
    fn merge(&self, time: u64, earlier: Accessor, later: Accessor) -> Accessor {
        match earlier.warp() {
            _ if self.is_ordered(time, earlier, later) => later,
            Some(warp) if later.warp() == Some(warp) => Accessor::Warp(warp),
            _ => Accessor::SeveralWarps,
        }
    }
}

impl Cell {
    /// Splits the cell's units until none is larger than an access, and returns their size.
    fn prepare(&mut self, block_start: u64, byte_size: usize) -> usize {
        if self.block_start != block_start {
            self.block_start = block_start;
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

impl Accessor {
    fn warp(self) -> Option<u16> {
        match self {
            Self::Thread(thread) => Some(thread / LANES as u16),
            Self::Warp(warp) => Some(warp),
            Self::SeveralWarps => None,
        }
    }
}

impl std::fmt::Display for Accessor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Thread(thread) => write!(f, "thread {thread}"),
            Self::Warp(warp) => write!(f, "warp {warp}"),
            Self::SeveralWarps => write!(f, "several warps"),
        }
    }
}
