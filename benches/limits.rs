//! Prints in JSON how fast all cores together can read memory and multiply, each the best of several tries.

use std::{num::NonZero, thread, time::Instant};

use despina_engine::{Isa, peaks};
use memmap2::MmapMut;

/// Far more than any cache holds.
const BYTES: usize = 1 << 30;
const ROUNDS: usize = 5_000_000;

type Read = fn(Isa, &[u8], usize);

fn main() -> std::io::Result<()> {
    let (isa, threads) = (Isa::best(), thread::available_parallelism().map_or(1, NonZero::get));
    let mut memory = MmapMut::map_anon(BYTES)?;
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    memory.fill(1);
    let share = BYTES / threads / 64 * 64;
    let read = |(read, ahead): (Read, usize)| {
        rate(threads, |at| {
            read(isa, &memory[at * share..][..share], ahead);
            share
        })
    };
    let ways: [Read; 4] =
        [peaks::read::<1>, peaks::read::<8>, peaks::read::<17>, peaks::read::<31>];
    let ways = ways.into_iter().flat_map(|way| [(way, 0), (way, 6)]);
    let multiply = |on_bytes| rate(threads, |_| peaks::multiply_add(isa, on_bytes, ROUNDS));
    let limits = serde_json::json!({
        "one_stream": read((peaks::read::<1>, 0)),
        "bandwidth": ways.map(read).fold(0.0, f64::max),
        "floats": multiply(false),
        "bytes": multiply(true),
    });
    println!("{limits}");
    Ok(())
}

/// Units a second. `work` takes a thread's number, and gives the units that it did.
fn rate(threads: usize, work: impl Fn(usize) -> usize + Sync) -> f64 {
    let once = |_| {
        let (began, work) = (Instant::now(), &work);
        let units: usize = thread::scope(|scope| {
            let all = Vec::from_iter((0..threads).map(|at| scope.spawn(move || work(at))));
            all.into_iter().map(|thread| thread.join().expect("it only computes")).sum()
        });
        units as f64 / began.elapsed().as_secs_f64()
    };
    (0..5).map(once).fold(0.0, f64::max)
}
