//! Finds races in shared memory, whatever order the warps happen to run in.
//!
//! Each byte remembers its last write and its last reads. Two accesses by different threads race
//! if one of them writes and no barrier that both passed lies between them. A shuffle or an `mma`
//! is no such barrier, since it orders no memory.

use std::ops::Range;

use super::{
    Outcome, fault,
    registers::{LANES, Mask, lanes},
};
use crate::status::Status;

#[derive(Default)]
pub struct RaceDetector {
    pub is_on: bool,
    bytes: Vec<History>,
    /// Advances at each barrier and each block, so old accesses never have to be cleared.
    now: u64,
    block_start: u64,
    last_block_barrier: u64,
    /// The time of each thread's last `bar.warp.sync`.
    last_warp_barriers: Vec<u64>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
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

#[derive(Clone, Copy, Default, PartialEq)]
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
        if is_on && self.bytes.len() < shared_bytes {
            self.bytes.resize(shared_bytes, History::default());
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

    pub fn record(&mut self, access: Access, by: Accessor, bytes: Range<usize>) -> Outcome {
        let mut offset = bytes.start;
        while offset < bytes.end {
            let before = self.bytes[offset];
            let after = self.after(before, access, by).or_else(|earlier| {
                let verb = if access == Access::Read { "reads" } else { "writes" };
                fault(
                    Status::LaunchFailed,
                    format!("a race: {by} {verb} byte {offset} of shared memory, {earlier}"),
                )
            })?;
            // Neighbouring bytes mostly have the same history.
            while offset < bytes.end && self.bytes[offset] == before {
                self.bytes[offset] = after;
                offset += 1;
            }
        }
        Ok(())
    }

    /// Returns a byte's history after an access, or describes the earlier access that it races with.
    fn after(&self, mut byte: History, access: Access, by: Accessor) -> Result<History, String> {
        let is_being_copied =
            byte.last_write == Some(Access::StartCopy) && byte.write_time >= self.block_start;
        if is_being_copied && access != Access::FinishCopy {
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
