//! Prints in JSON how fast all cores together can read memory and multiply. Each figure is the best
//! of several tries.

use std::{num::NonZero, thread, time::Instant};

use despina_cpu::{
    Isa,
    peaks::{self, Operands},
};
use memmap2::MmapMut;

/// The memory to read, which is far more than any cache holds.
const BYTES: usize = 1 << 30;
const MULTIPLY_ROUNDS: usize = 5_000_000;
const TRIES: usize = 5;

/// One instance of [`peaks::read`].
type ReadLoop = fn(Isa, &[u8], usize);

fn main() -> std::io::Result<()> {
    let isa = Isa::best();
    let threads = thread::available_parallelism().map_or(1, NonZero::get);
    let mut memory = MmapMut::map_anon(BYTES)?;
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    memory.fill(1);

    let bytes_per_thread = BYTES / threads / 64 * 64;
    let read_rate = |read: ReadLoop, prefetch_lead: usize| {
        best_rate(threads, |thread| {
            read(isa, &memory[thread * bytes_per_thread..][..bytes_per_thread], prefetch_lead);
            bytes_per_thread
        })
    };
    let read_loops: [ReadLoop; 4] =
        [peaks::read::<1>, peaks::read::<8>, peaks::read::<17>, peaks::read::<31>];
    // Each loop is tried without prefetching and with it.
    let read_rates =
        read_loops.into_iter().flat_map(|read| [read_rate(read, 0), read_rate(read, 6)]);
    let multiply_rate =
        |operands| best_rate(threads, |_| peaks::multiply_add(isa, operands, MULTIPLY_ROUNDS));
    let limits = serde_json::json!({
        "one_stream": read_rate(peaks::read::<1>, 0),
        "bandwidth": read_rates.fold(0.0, f64::max),
        "floats": multiply_rate(Operands::F32),
        "bytes": multiply_rate(Operands::Int8),
    });
    println!("{limits}");
    Ok(())
}

/// Returns the units of work that all threads do in a second. `work` is given a thread's number,
/// and returns the units that it did.
fn best_rate(threads: usize, work: impl Fn(usize) -> usize + Sync) -> f64 {
    let work = &work;
    let measure_once = |_| {
        let began = Instant::now();
        let units: usize = thread::scope(|scope| {
            let spawn = |number| scope.spawn(move || work(number));
            let handles: Vec<_> = (0..threads).map(spawn).collect();
            handles.into_iter().map(|handle| handle.join().expect("the work only computes")).sum()
        });
        units as f64 / began.elapsed().as_secs_f64()
    };
    (0..TRIES).map(measure_once).fold(0.0, f64::max)
}
