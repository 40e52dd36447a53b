//! A pool of spinning threads.
//!
//! A forward pass is hundreds of short *phases*, each a set of tasks that may run in parallel. So
//! between phases the workers spin. They yield if the wait goes on, and then sleep. A phase never
//! waits for a worker that has not joined it, so a core that is taken away costs only its share.

mod partition;

use std::{
    cell::UnsafeCell,
    hint, io,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicU64, AtomicUsize,
            Ordering::{Acquire, Relaxed, Release, SeqCst},
        },
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

pub use self::partition::Tiling;

const SPINS_BETWEEN_YIELDS: u32 = 512;
/// A worker that has had nothing to do for this long goes to sleep.
const SPIN_TIME: Duration = Duration::from_micros(500);

/// These bits of [`Phase::state`] count the workers that are inside the phase.
const WORKERS_INSIDE: u64 = 0xffff;
/// This bit of the state is set while workers may join the phase.
const IS_OPEN: u64 = 1 << 16;
/// The bits of the state from this one up count the phases.
const ONE_PHASE: u64 = 1 << 17;

/// What each thread does in a phase. It is given the thread's number.
type PhaseBody<'a> = &'a (dyn Fn(usize) + Sync);

/// A fixed set of threads. The thread that calls its methods is number 0, and the workers follow.
pub struct ThreadPool {
    shared: Arc<PoolState>,
    workers: Vec<JoinHandle<()>>,
}

struct PoolState {
    phase: CachePadded<Phase>,
    /// The next task in each thread's share.
    cursors: Box<[CachePadded<AtomicUsize>]>,
    sleeping_workers: AtomicUsize,
    panicked: AtomicBool,
    stopped: AtomicBool,
}

/// The current phase, which workers join and leave.
struct Phase {
    state: AtomicU64,
    body: UnsafeCell<PhaseBody<'static>>,
}

// SAFETY: the body is written only while the phase is closed with no worker inside, and is read
// only by workers that are inside.
unsafe impl Sync for Phase {}

/// Keeps a value off its neighbours' cache lines.
#[derive(Default)]
#[repr(align(128))]
struct CachePadded<T>(T);

impl ThreadPool {
    /// Starts a pool of `count` threads, of which the caller is one.
    pub fn start(count: usize) -> io::Result<Self> {
        let shared = Arc::new(PoolState {
            phase: CachePadded(Phase { state: AtomicU64::new(0), body: UnsafeCell::new(&|_| {}) }),
            cursors: (0..count.max(1)).map(|_| CachePadded::default()).collect(),
            sleeping_workers: AtomicUsize::new(0),
            panicked: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
        });
        let mut pool = Self { shared, workers: Vec::new() };
        for number in 1..count {
            let shared = Arc::clone(&pool.shared);
            let builder = thread::Builder::new().name(format!("engine-{number}"));
            pool.workers.push(builder.spawn(move || shared.run_worker(number))?);
        }
        Ok(pool)
    }

    pub fn count(&self) -> usize {
        self.shared.cursors.len()
    }

    /// Runs each task exactly once, with the numbers of its thread and of itself. A thread takes
    /// its own share first, and then steals from the others.
    fn run_phase(&mut self, tasks: usize, task: &(impl Fn(usize, usize) + Sync)) {
        let shared = &*self.shared;
        let threads = self.count();
        if tasks < 2 || threads < 2 {
            for number in 0..tasks {
                task(0, number);
            }
            return;
        }
        for (thread, cursor) in shared.cursors.iter().enumerate() {
            cursor.0.store(initial_share(tasks, thread, threads).start, Relaxed);
        }
        let body = |thread: usize| {
            for owner in (thread..threads).chain(0..thread) {
                let cursor = &shared.cursors[owner].0;
                let end = initial_share(tasks, owner, threads).end;
                // The plain load keeps a finished share's cache line from bouncing between cores.
                while cursor.load(Relaxed) < end {
                    let number = cursor.fetch_add(1, Relaxed);
                    if number >= end {
                        break;
                    }
                    task(thread, number);
                }
            }
        };
        let phase = &shared.phase.0;
        // SAFETY: `&mut self` and the wait below mean that the phase is closed and empty. That
        // wait, which a panic cannot skip, also ends every use of the body before the body is
        // dropped.
        unsafe {
            *phase.body.get() = std::mem::transmute::<PhaseBody<'_>, PhaseBody<'static>>(&body);
        }
        phase.state.fetch_add(ONE_PHASE | IS_OPEN, SeqCst);
        if shared.sleeping_workers.load(SeqCst) > 0 {
            for worker in &self.workers {
                worker.thread().unpark();
            }
        }
        shared.run_catching_panics(&body, 0);

        // Every task has been taken. Close the phase, and wait for the workers that are still in
        // it.
        let mut inside = phase.state.fetch_and(!IS_OPEN, Acquire) & WORKERS_INSIDE;
        let mut spins = 0;
        while inside > 0 {
            spin_or_yield(&mut spins);
            inside = phase.state.load(Acquire) & WORKERS_INSIDE;
        }
        if shared.panicked.load(Relaxed) {
            shared.panicked.store(false, Relaxed);
            panic!("a task of the engine panicked");
        }
    }
}

/// Returns the tasks that a thread starts a phase with. No two shares differ by more than one task.
pub fn initial_share(tasks: usize, thread: usize, threads: usize) -> Range<usize> {
    (tasks * thread).div_ceil(threads)..(tasks * (thread + 1)).div_ceil(threads)
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.stopped.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}

impl PoolState {
    /// Joins each phase once, until the pool is dropped.
    fn run_worker(&self, thread: usize) {
        let Phase { state, body } = &self.phase.0;
        let can_join =
            |state: u64, last_phase| state & IS_OPEN != 0 && state / ONE_PHASE != last_phase;
        let mut last_phase = 0;
        let mut spins = 0;
        let mut idle_since = None;
        while !self.stopped.load(Relaxed) {
            let seen = state.load(Relaxed);
            if can_join(seen, last_phase) {
                if state.compare_exchange_weak(seen, seen + 1, Acquire, Relaxed).is_ok() {
                    // SAFETY: this worker is inside the phase, so the body is there and stays.
                    self.run_catching_panics(unsafe { *body.get() }, thread);
                    state.fetch_sub(1, Release);
                    last_phase = seen / ONE_PHASE;
                    spins = 0;
                    idle_since = None;
                }
                continue;
            }
            // The clock is read only after a yield, which most waits are too short to reach.
            let has_yielded = spin_or_yield(&mut spins);
            if has_yielded && idle_since.get_or_insert_with(Instant::now).elapsed() > SPIN_TIME {
                // Either this worker sees the next phase, or whoever opens it sees this count.
                self.sleeping_workers.fetch_add(1, SeqCst);
                if !can_join(state.load(SeqCst), last_phase) && !self.stopped.load(SeqCst) {
                    thread::park();
                }
                self.sleeping_workers.fetch_sub(1, SeqCst);
                idle_since = None;
            }
        }
    }

    fn run_catching_panics(&self, body: PhaseBody<'_>, thread: usize) {
        if catch_unwind(AssertUnwindSafe(|| body(thread))).is_err() {
            self.panicked.store(true, Relaxed);
        }
    }
}

/// Waits for a moment. Returns whether the thread yielded its core, which it does now and then.
fn spin_or_yield(spins: &mut u32) -> bool {
    *spins = (*spins + 1) % SPINS_BETWEEN_YIELDS;
    let yields = *spins == 0;
    if yields {
        thread::yield_now();
    } else {
        hint::spin_loop();
    }
    yields
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_task_runs_once_on_its_own_columns() {
        let mut pool = ThreadPool::start(3).unwrap();
        for round in 0..2000 {
            let length = round % 23 + 1;
            let width = round % 4 + 1;
            let start = round % 3 % length;
            let mut buffer = vec![0; 2 * length];
            let mut tasks_by_thread = [0; 3];
            pool.for_each_column_block(
                &mut tasks_by_thread,
                &mut buffer,
                length,
                start..length,
                width,
                |tasks, number, mut block| {
                    *tasks += 1;
                    for row in 0..2 {
                        for cell in block.row(row) {
                            *cell += number + 1;
                        }
                    }
                },
            );
            let mark =
                |column: usize| column.checked_sub(start).map_or(0, |offset| offset / width + 1);
            let expected: Vec<_> = (0..2 * length).map(|index| mark(index % length)).collect();
            assert_eq!(buffer, expected);
            assert_eq!(tasks_by_thread.iter().sum::<usize>(), (length - start).div_ceil(width));
        }
    }

    #[test]
    fn each_tile_and_each_item_goes_to_one_task() {
        let mut pool = ThreadPool::start(3).unwrap();
        let mut buffer = [0; 12];
        let mut items = [0; 4];
        let tiling = Tiling { row_length: 3, bands: &[0..1, 2..4], block_width: 2 };
        pool.for_each_tile(
            &mut [(); 3],
            &mut buffer,
            tiling,
            &mut items,
            |(), task, mut tile, item| {
                *item += task + 1;
                for row in 0..=task / 2 {
                    tile.row(row).fill(task + 1);
                }
            },
        );
        assert_eq!(buffer, [1, 1, 2, 0, 0, 0, 3, 3, 4, 3, 3, 4]);
        assert_eq!(items, [1, 2, 3, 4]);
    }

    #[test]
    fn shares_are_even_and_leave_no_gap_for_up_to_64_threads() {
        for threads in 1..=64 {
            for tasks in 0..300 {
                let shares = (0..threads).map(|thread| initial_share(tasks, thread, threads));
                assert!(shares.clone().all(|share| share.len().abs_diff(tasks / threads) <= 1));
                assert!(shares.flatten().eq(0..tasks));
            }
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_threads_go_on() {
        let mut pool = ThreadPool::start(2).unwrap();
        let mut buffer = [0; 8];
        let failing =
            || pool.for_each_chunk(&mut [(); 2], &mut buffer, 1, |(), task, _| assert!(task != 6));
        assert!(catch_unwind(AssertUnwindSafe(failing)).is_err());
        pool.for_each_chunk(&mut [(); 2], &mut buffer, 1, |(), _, cell| cell[0] = 1);
        assert_eq!(buffer, [1; 8]);
    }
}
