//! Runs the blocks of a launch in a shuffled order. Within a block, each warp runs ahead to its
//! next barrier before another starts, and the order of the warps varies too.

use super::{
    Fault, Outcome, POISON,
    address::Region,
    decode::Kernel,
    fault,
    layout::TABLES_START,
    mma::WrongArithmetic,
    races::{RaceChecks, RaceDetector},
    registers::{ALL_LANES, LANES, Register, each_lane, lanes_where},
    warp::{Stop, Warp},
};
use crate::status::Status;

#[derive(Clone)]
pub struct Launch {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared_bytes: u32,
    pub parameters: Vec<u8>,
}

/// The memory and settings that the warps of a block share.
#[derive(Default)]
pub struct Block {
    /// Global memory, sorted by address.
    pub regions: Vec<Region>,
    pub parameters: Vec<u8>,
    pub shared: Vec<u8>,
    /// The local memory of each thread in turn.
    pub local: Vec<u8>,
    pub local_bytes: usize,
    pub races: RaceDetector,
    pub wrong_arithmetic: Option<WrongArithmetic>,
}

/// Keeps its buffers from one launch to the next.
pub struct Processor {
    warps: Vec<Warp>,
    block: Block,
    random: fastrand::Rng,
}

/// The first rows of the special registers that have an x, a y and a z.
const THREAD_INDEX: u32 = 0;
const BLOCK_SIZE: u32 = 3;
const BLOCK_INDEX: u32 = 6;
const GRID_SIZE: u32 = 9;
const LANE_INDEX: u32 = 12;
const DYNAMIC_SHARED_SIZE: u32 = 13;

impl Processor {
    pub fn new(checks: RaceChecks, wrong_arithmetic: Option<WrongArithmetic>) -> Self {
        let mut block = Block { wrong_arithmetic, ..Block::default() };
        block.races.checks = checks;
        Self { warps: Vec::new(), block, random: fastrand::Rng::with_seed(0) }
    }

    /// Runs a kernel, which may use the given regions of global memory. They must be sorted.
    pub fn run(
        &mut self,
        kernel: &Kernel,
        launch: &Launch,
        regions: impl Iterator<Item = Region>,
    ) -> Result<(), Fault> {
        let threads = launch.block.iter().product::<u32>() as usize;
        let block = &mut self.block;
        block.races.start_launch();
        block.regions.clear();
        block.regions.extend(regions);
        block.regions.push(Region::read_only(TABLES_START, &kernel.storage.tables));
        block.parameters.clone_from(&launch.parameters);
        block
            .shared
            .resize(kernel.storage.static_shared_bytes + launch.dynamic_shared_bytes as usize, 0);
        block.local_bytes = kernel.storage.local_bytes;
        block.local.resize(threads * block.local_bytes, 0);

        let mut order: Vec<usize> = (0..threads.div_ceil(LANES)).collect();
        if self.warps.len() < order.len() {
            self.warps.resize_with(order.len(), Warp::default);
        }
        for &index in &order {
            prepare(&mut self.warps[index], index, kernel, launch);
        }

        let mut blocks: Vec<u64> =
            (0..launch.grid.iter().map(|&size| u64::from(size)).product()).collect();
        self.random.shuffle(&mut blocks);
        for (turn, &number) in blocks.iter().enumerate() {
            let position = coordinates(number, launch.grid);
            self.start_block(position, threads, turn);
            self.run_block(kernel, &mut order).map_err(|(index, fault)| {
                let line = kernel.instructions[self.warps[index].stopped_at].line;
                let place = format!(
                    "kernel {}, PTX line {line}, block {position:?}, warp {index}",
                    kernel.name
                );
                Fault { status: fault.status, cause: format!("{place}: {}", fault.cause) }
            })?;
        }
        Ok(())
    }

    fn start_block(&mut self, position: [u32; 3], threads: usize, turn: usize) {
        self.block.shared.fill(POISON);
        self.block.local.fill(POISON);
        self.block.races.start_block(turn, self.block.shared.len());
        for warp in &mut self.warps[..threads.div_ceil(LANES)] {
            warp.start(lanes_where(|lane| warp.thread(lane) < threads));
            for (row, coordinate) in (BLOCK_INDEX..).zip(position) {
                set_special(warp, row, |_| coordinate);
            }
        }
    }

    /// A failure comes with the number of its warp.
    fn run_block(
        &mut self,
        kernel: &Kernel,
        order: &mut [usize],
    ) -> Result<(), (usize, Box<Fault>)> {
        loop {
            self.random.shuffle(order);
            let mut waiting = None;
            for &index in order.iter() {
                let stop = self.warps[index]
                    .run(kernel, &mut self.block)
                    .map_err(|fault| (index, fault))?;
                if stop == Stop::AtBarrier {
                    waiting = Some(index);
                }
            }
            let Some(waiting) = waiting else { return Ok(()) };
            self.pass_barrier(order).map_err(|fault| (waiting, fault))?;
        }
    }

    fn pass_barrier(&mut self, warps: &[usize]) -> Outcome {
        if let Some(index) = warps.iter().find(|&&index| self.warps[index].has_exits) {
            return fault(
                Status::LaunchFailed,
                format!("threads of warp {index} exited without reaching this barrier"),
            );
        }
        self.block.races.pass_block_barrier();
        Ok(())
    }
}

/// Sets the registers that are the same in every block.
fn prepare(warp: &mut Warp, index: usize, kernel: &Kernel, launch: &Launch) {
    warp.index = index;
    warp.registers.reset(kernel.rows);
    for (&value, &register) in &kernel.constants {
        warp.registers.set_wide(register, ALL_LANES, &[value; LANES]);
    }
    let threads = each_lane(|lane| coordinates(warp.thread(lane) as u64, launch.block));
    for (offset, axis) in (0..).zip(0..3) {
        set_special(warp, THREAD_INDEX + offset, |lane| threads[lane][axis]);
        set_special(warp, BLOCK_SIZE + offset, |_| launch.block[axis]);
        set_special(warp, GRID_SIZE + offset, |_| launch.grid[axis]);
    }
    set_special(warp, LANE_INDEX, |lane| lane as u32);
    set_special(warp, DYNAMIC_SHARED_SIZE, |_| launch.dynamic_shared_bytes);
}

fn set_special(warp: &mut Warp, row: u32, value: impl Fn(usize) -> u32) {
    warp.registers.set_row(Register { row, is_wide: false }, ALL_LANES, &each_lane(value));
}

fn coordinates(number: u64, sizes: [u32; 3]) -> [u32; 3] {
    let [width, height, _] = sizes.map(u64::from);
    [number % width, number / width % height, number / width / height]
        .map(|coordinate| coordinate as u32)
}
