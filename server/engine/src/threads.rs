//! The engine's threads, and safe ways for them to write parts of one buffer.
//!
//! A forward pass is hundreds of short phases, so between phases the threads spin. They yield if
//! the wait goes on, and then sleep. A phase never waits for a thread that has not joined it, so
//! a core that is taken away costs only its share.

use std::{
    cell::UnsafeCell,
    hint, io,
    marker::PhantomData,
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

const SPINS_BETWEEN_YIELDS: u32 = 512;
const AWAKE_TIME: Duration = Duration::from_micros(500);

/// The state's low bits count the helpers inside the phase, and its high bits count phases.
const HELPERS: u64 = 0xffff;
const OPEN: u64 = 1 << 16;
const PHASE: u64 = 1 << 17;

type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// The calling thread is number 0, and the helpers follow.
pub struct Threads {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
}

struct Shared {
    gate: Apart<Gate>,
    /// The next task in each thread's share.
    cursors: Box<[Apart<AtomicUsize>]>,
    sleepers: AtomicUsize,
    panicked: AtomicBool,
    stopped: AtomicBool,
}

struct Gate {
    state: AtomicU64,
    job: UnsafeCell<Job<'static>>,
}

// SAFETY: the job is written only while the gate is closed with no helper inside, and read only
// by helpers that are inside.
unsafe impl Sync for Gate {}

/// Keeps a value off its neighbours' cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

impl Threads {
    pub fn start(count: usize) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            gate: Apart(Gate { state: AtomicU64::new(0), job: UnsafeCell::new(&|_| {}) }),
            cursors: (0..count.max(1)).map(|_| Apart::default()).collect(),
            sleepers: AtomicUsize::new(0),
            panicked: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
        });
        let mut threads = Self { shared, helpers: Vec::new() };
        for number in 1..count {
            let shared = Arc::clone(&threads.shared);
            let builder = thread::Builder::new().name(format!("engine-{number}"));
            threads.helpers.push(builder.spawn(move || shared.help(number))?);
        }
        Ok(threads)
    }

    pub fn count(&self) -> usize {
        self.shared.cursors.len()
    }

    /// Takes `buffer` as rows of `row_length`, and runs a task for each `width` columns. A task
    /// gets its thread's own local, its number, and its columns.
    pub fn columns<L: Send, T: Send>(
        &mut self,
        locals: &mut [L],
        buffer: &mut [T],
        row_length: usize,
        tasks: Range<usize>,
        width: usize,
        task: impl Fn(&mut L, usize, Columns<'_, T>) + Sync,
    ) {
        assert!(locals.len() >= self.count());
        let rows = buffer.len().checked_div(row_length).unwrap_or(0);
        let (locals, start) = (Pointer(locals.as_mut_ptr()), Pointer(buffer.as_mut_ptr()));
        self.run(tasks.len(), &|thread, number| {
            let number = tasks.start + number;
            let columns = (number * width).min(row_length)..((number + 1) * width).min(row_length);
            let part = Columns { start: start.get(), rows, row_length, columns, _of: PhantomData };
            // SAFETY: `locals` is borrowed for this call, and no two threads have one number.
            task(unsafe { &mut *locals.get().add(thread) }, number, part);
        });
    }

    /// Runs a task for each `length` elements of `buffer`.
    pub fn chunks<L: Send, T: Send>(
        &mut self,
        locals: &mut [L],
        buffer: &mut [T],
        length: usize,
        task: impl Fn(&mut L, usize, &mut [T]) + Sync,
    ) {
        let all = buffer.len();
        self.columns(
            locals,
            buffer,
            all,
            0..all.div_ceil(length),
            length,
            |local, at, mut part| {
                task(local, at, part.row(0));
            },
        );
    }

    /// Runs each task exactly once. A thread takes its own share first, and then helps the others.
    fn run(&mut self, tasks: usize, task: &(impl Fn(usize, usize) + Sync)) {
        let (shared, threads) = (&*self.shared, self.count());
        if tasks < 2 || threads < 2 {
            return (0..tasks).for_each(|number| task(0, number));
        }
        for (thread, cursor) in shared.cursors.iter().enumerate() {
            cursor.0.store(share(tasks, thread, threads).start, Relaxed);
        }
        let job = |thread: usize| {
            for owner in (thread..threads).chain(0..thread) {
                let (cursor, end) = (&shared.cursors[owner].0, share(tasks, owner, threads).end);
                while cursor.load(Relaxed) < end {
                    match cursor.fetch_add(1, Relaxed) {
                        number if number < end => task(thread, number),
                        _ => break,
                    }
                }
            }
        };
        let Gate { state, job: slot } = &shared.gate.0;
        // SAFETY: `&mut self` and the wait below mean that the gate is closed and empty. That
        // wait, which a panic cannot skip, also ends every use of the job before the job goes.
        unsafe { *slot.get() = std::mem::transmute::<Job<'_>, Job<'static>>(&job) };
        state.fetch_add(PHASE | OPEN, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            self.helpers.iter().for_each(|helper| helper.thread().unpark());
        }
        shared.contain(&job, 0);
        let (mut inside, mut spins) = (state.fetch_and(!OPEN, Acquire) & HELPERS, 0);
        while inside > 0 {
            pause(&mut spins);
            inside = state.load(Acquire) & HELPERS;
        }
        if shared.panicked.load(Relaxed) {
            shared.panicked.store(false, Relaxed);
            panic!("a task of the engine panicked");
        }
    }
}

/// The tasks that a thread starts with. No two shares differ by more than one.
pub fn share(tasks: usize, thread: usize, threads: usize) -> Range<usize> {
    (tasks * thread).div_ceil(threads)..(tasks * (thread + 1)).div_ceil(threads)
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.shared.stopped.store(true, SeqCst);
        for helper in self.helpers.drain(..) {
            helper.thread().unpark();
            let _ = helper.join();
        }
    }
}

impl Shared {
    fn help(&self, number: usize) {
        let Gate { state, job } = &self.gate.0;
        let (mut done, mut spins, mut idle_since) = (0, 0, None);
        let is_new = |state: u64, done| state & OPEN != 0 && state / PHASE != done;
        while !self.stopped.load(Relaxed) {
            let seen = state.load(Relaxed);
            if is_new(seen, done) {
                if state.compare_exchange_weak(seen, seen + 1, Acquire, Relaxed).is_ok() {
                    // SAFETY: this helper is inside, so the job is there and stays.
                    self.contain(unsafe { *job.get() }, number);
                    state.fetch_sub(1, Release);
                    (done, spins, idle_since) = (seen / PHASE, 0, None);
                }
            } else if pause(&mut spins)
                && idle_since.get_or_insert_with(Instant::now).elapsed() > AWAKE_TIME
            {
                self.sleepers.fetch_add(1, SeqCst);
                if !is_new(state.load(SeqCst), done) && !self.stopped.load(SeqCst) {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
                idle_since = None;
            }
        }
    }

    fn contain(&self, job: Job<'_>, thread: usize) {
        if catch_unwind(AssertUnwindSafe(|| job(thread))).is_err() {
            self.panicked.store(true, Relaxed);
        }
    }
}

/// Gives whether it yielded.
fn pause(spins: &mut u32) -> bool {
    *spins = (*spins + 1) % SPINS_BETWEEN_YIELDS;
    if *spins == 0 {
        thread::yield_now()
    } else {
        hint::spin_loop()
    }
    *spins == 0
}

struct Pointer<T>(*mut T);

// SAFETY: threads use it to reach elements that no other thread reaches.
unsafe impl<T: Send> Sync for Pointer<T> {}

impl<T> Pointer<T> {
    fn get(&self) -> *mut T {
        self.0
    }
}

/// The same columns of each row of a buffer.
pub struct Columns<'a, T> {
    start: *mut T,
    rows: usize,
    row_length: usize,
    columns: Range<usize>,
    _of: PhantomData<&'a mut [T]>,
}

impl<T> Columns<'_, T> {
    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [T] {
        assert!(row < self.rows);
        let first = row * self.row_length + self.columns.start;
        // SAFETY: the row and the columns lie inside the buffer, and no other task has these columns.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(first), self.columns.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_task_runs_once_on_its_own_columns() {
        let mut threads = Threads::start(3).unwrap();
        for round in 0..2000 {
            let (length, width) = (round % 23 + 1, round % 4 + 1);
            let (mut buffer, mut ran) = (vec![0; 2 * length], [0; 3]);
            let tasks = 0..length.div_ceil(width);
            threads.columns(
                &mut ran,
                &mut buffer,
                length,
                tasks.clone(),
                width,
                |ran, at, mut part| {
                    *ran += 1;
                    (0..2)
                        .for_each(|row| part.row(row).iter_mut().for_each(|cell| *cell += at + 1));
                },
            );
            let expected: Vec<_> = (0..2 * length).map(|at| at % length / width + 1).collect();
            assert_eq!((buffer, ran.iter().sum()), (expected, tasks.len()));
        }
    }

    #[test]
    fn shares_are_even_and_leave_no_gap_for_up_to_64_threads() {
        for (threads, tasks) in (1..=64).flat_map(|threads| (0..300).map(move |it| (threads, it))) {
            let shares = Vec::from_iter((0..threads).map(|thread| share(tasks, thread, threads)));
            assert!(shares.iter().all(|share| share.len().abs_diff(tasks / threads) <= 1));
            assert!(shares.into_iter().flatten().eq(0..tasks));
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_threads_go_on() {
        let (mut threads, mut buffer) = (Threads::start(2).unwrap(), [0; 8]);
        let failing = || threads.chunks(&mut [(); 2], &mut buffer, 1, |(), at, _| assert!(at != 6));
        assert!(catch_unwind(AssertUnwindSafe(failing)).is_err());
        threads.chunks(&mut [(); 2], &mut buffer, 1, |(), _, cell| cell[0] = 1);
        assert_eq!(buffer, [1; 8]);
    }
}
