//! Runs the lanes of one warp, which may take different paths and meet again.

use super::{
    Outcome,
    async_copy::AsyncCopies,
    block::Block,
    decode::{Condition, Kernel, Members, Step},
    fault,
    registers::{ALL_LANES, LANES, Mask, Register, Registers, contains, lanes, lanes_where},
};
use crate::status::Status;

/// A warp that branches this often in one block is taken to loop for ever.
const MAX_BRANCHES: u32 = if cfg!(test) { 1 << 16 } else { 1 << 26 };

#[derive(Default)]
pub struct Warp {
    /// The warp's number in its block.
    pub index: usize,
    pub registers: Registers,
    pub copies: AsyncCopies,
    /// The instruction at which the warp last stopped or failed.
    pub stopped_at: usize,
    /// The lanes that exist and have not exited.
    live: Mask,
    /// Whether some lanes have exited.
    pub has_exits: bool,
    paths: Vec<Path>,
    branches: u32,
}

/// Lanes that are at the same instruction.
#[derive(Clone, Copy)]
struct Path {
    next: usize,
    lanes: Mask,
    /// Whether the lanes wait at that instruction for others.
    is_waiting: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stop {
    AtBarrier,
    Exited,
}

impl Warp {
    pub fn start(&mut self, live: Mask) {
        self.live = live;
        self.has_exits = false;
        self.branches = 0;
        self.copies.clear();
        self.paths.clear();
        self.add_path(0, live, false);
    }

    pub fn thread(&self, lane: usize) -> usize {
        self.index * LANES + lane
    }

    /// Runs until all lanes are at a barrier of the block, or have exited.
    ///
    /// Of several paths, the one with the lowest rank runs, so paths tend to meet where they join.
    /// That only saves time. What makes it right is that lanes wait at instructions that need others.
    pub fn run(&mut self, kernel: &Kernel, block: &mut Block) -> Outcome<Stop> {
        while self.live != 0 {
            let rank =
                |path: &Path| if path.is_waiting { u32::MAX } else { kernel.ranks[path.next] };
            let first = (0..self.paths.len()).min_by_key(|&index| rank(&self.paths[index]));
            let first = first.expect("each live lane is on a path");
            if self.paths[first].is_waiting {
                self.join_warp_barriers(kernel, block)?;
                continue;
            }
            let path = self.paths.swap_remove(first);
            let rank_limit = self.paths.iter().map(rank).min().unwrap_or(u32::MAX);
            if self.follow(path, rank_limit, kernel, block)? {
                return Ok(Stop::AtBarrier);
            }
        }
        Ok(Stop::Exited)
    }

    /// Runs one path until it splits, waits, or passes `rank_limit`. Returns whether the warp has
    /// arrived at a barrier of the block.
    fn follow(
        &mut self,
        path: Path,
        rank_limit: u32,
        kernel: &Kernel,
        block: &mut Block,
    ) -> Outcome<bool> {
        let mut next = path.next;
        loop {
            self.stopped_at = next;
            let instruction = &kernel.instructions[next];
            let active = match instruction.guard {
                Some(guard) => path.lanes & self.lanes_where(guard),
                None => path.lanes,
            };
            next += 1;
            match &instruction.step {
                _ if active == 0 => {}
                Step::Lanes(action) => action(self, block, active)?,
                &Step::Branch(target) => {
                    self.count_branch()?;
                    if active != path.lanes {
                        self.add_path(target, active, false);
                        self.add_path(next, path.lanes & !active, false);
                        return Ok(false);
                    }
                    next = target;
                }
                Step::Exit => {
                    self.exit(active);
                    self.add_path(next, path.lanes & !active, false);
                    return Ok(false);
                }
                step if self.needed_lanes(step, active)? & !active != 0 => {
                    self.add_path(next - 1, active, true);
                    self.add_path(next, path.lanes & !active, false);
                    return Ok(false);
                }
                Step::Together(_, action) => action(self, block, active)?,
                Step::WarpBarrier(_) => block.races.pass_warp_barrier(self.index, active),
                Step::BlockBarrier => {
                    self.add_path(next, active, false);
                    return Ok(true);
                }
            }
            if rank_limit != u32::MAX && kernel.ranks[next] >= rank_limit {
                self.add_path(next, path.lanes, false);
                return Ok(false);
            }
        }
    }

    /// Returns the lanes that must be at an instruction before the active ones may run it.
    fn needed_lanes(&self, step: &Step, active: Mask) -> Outcome<Mask> {
        match *step {
            Step::Together(Members::WholeWarp, _) => Ok(ALL_LANES),
            Step::Together(Members::Named(members), _) | Step::WarpBarrier(members) => {
                Ok(self.named_lanes(members, active)? & self.live)
            }
            _ => Ok(self.live),
        }
    }

    fn named_lanes(&self, members: Register, active: Mask) -> Outcome<Mask> {
        let masks = self.registers.row(members);
        if masks.iter().fold(ALL_LANES, |common, mask| common & mask) == ALL_LANES {
            return Ok(ALL_LANES);
        }
        match lanes(active & lanes_where(|lane| !contains(masks[lane], lane))).next() {
            Some(lane) => {
                fault(Status::IllegalInstruction, format!("lane {lane} is not in its own mask"))
            }
            None => Ok(lanes(active).fold(0, |named, lane| named | masks[lane])),
        }
    }

    /// Is called when every path waits. Lanes may meet at different `bar.warp.sync` instructions,
    /// but any other wait will never end.
    fn join_warp_barriers(&mut self, kernel: &Kernel, block: &mut Block) -> Outcome {
        let step = |path: &Path| &kernel.instructions[path.next].step;
        let is_at_warp_barrier = |path: &Path| matches!(step(path), Step::WarpBarrier(_));
        let arrived = self.paths.iter().filter(|path| is_at_warp_barrier(path));
        let arrived = arrived.fold(0, |all, path| all | path.lanes);
        for path in self.paths.clone().iter().filter(|path| is_at_warp_barrier(path)) {
            let needed = self.needed_lanes(step(path), path.lanes)?;
            if needed & !arrived == 0 {
                block.races.pass_warp_barrier(self.index, needed);
                for path in std::mem::take(&mut self.paths) {
                    self.add_path(path.next + 1, path.lanes & needed, false);
                    self.add_path(path.next, path.lanes & !needed, true);
                }
                return Ok(());
            }
        }
        let path = self.paths[0];
        self.stopped_at = path.next;
        let missing = self.needed_lanes(step(&path), path.lanes)? & !path.lanes;
        let cause =
            format!("lanes {:#010x} wait for lanes {missing:#010x}, which never come", path.lanes);
        fault(Status::IllegalInstruction, cause)
    }

    fn add_path(&mut self, next: usize, lanes: Mask, is_waiting: bool) {
        if lanes == 0 {
            return;
        }
        match self.paths.iter_mut().find(|path| path.next == next) {
            Some(path) => *path = Path { next, lanes: path.lanes | lanes, is_waiting: false },
            None => self.paths.push(Path { next, lanes, is_waiting }),
        }
    }

    fn exit(&mut self, lanes: Mask) {
        self.live &= !lanes;
        self.has_exits = true;
        // The others may have waited only for these lanes.
        self.paths.iter_mut().for_each(|path| path.is_waiting = false);
    }

    fn count_branch(&mut self) -> Outcome {
        self.branches += 1;
        if self.branches > MAX_BRANCHES {
            return fault(Status::LaunchTimeout, format!("it has branched {MAX_BRANCHES} times"));
        }
        Ok(())
    }

    #[inline(always)]
    pub fn lanes_where(&self, condition: Condition) -> Mask {
        let mask = self.registers.mask(condition.predicate);
        if condition.is_negated { !mask } else { mask }
    }
}
