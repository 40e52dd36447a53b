//! Runs small kernels. The expected values are worked out from the PTX ISA.

#![allow(unsafe_code)]

mod arithmetic;
mod faults;
mod warps;

use super::{Fault, Launch, Module, Processor, RaceChecks, Region};

/// Where the kernels' buffer of 256 words seems to be.
const BUFFER: u64 = 0x7_0000_0000 - 64;
const POISON: u32 = u32::MAX;

/// Runs one block of a kernel, and returns the value that each thread ends with in `%r0`.
///
/// The body finds its thread's number in `%r1`, the address of 256 bytes of shared memory in `%r2`,
/// and that of the thread's word there in `%r3`. `%rd0` points to a buffer whose word `i` is `1000 + i`.
fn run(threads: u32, body: &str) -> Result<Vec<u32>, Fault> {
    run_with(&mut checked(), threads, body)
}

fn run_with(processor: &mut Processor, threads: u32, body: &str) -> Result<Vec<u32>, Fault> {
    run_blocks(processor, 1, threads, body)
}

fn run_blocks(
    processor: &mut Processor,
    blocks: u32,
    threads: u32,
    body: &str,
) -> Result<Vec<u32>, Fault> {
    let module = Module::load(&kernel(body)).unwrap();
    let mut words: Vec<u32> = (1000..1256).collect();
    // SAFETY: the words outlive the launch.
    let region = unsafe { Region::new(BUFFER, words.as_mut_ptr().cast(), 1024, false) };
    let parameters = BUFFER.to_le_bytes().to_vec();
    let launch = Launch {
        grid: [blocks, 1, 1],
        block: [threads, 1, 1],
        dynamic_shared_bytes: 256,
        parameters,
    };
    processor.run(&module.kernels[0], &launch, [region].into_iter())?;
    Ok(words[128..][..threads as usize].to_vec())
}

fn checked() -> Processor {
    Processor::new(RaceChecks { blocks: usize::MAX, covers_global_memory: true }, None)
}

fn unchecked() -> Processor {
    Processor::new(RaceChecks::default(), None)
}

/// The body begins on line 2.
fn kernel(body: &str) -> String {
    let start = ".version 8.0 .target sm_80 .address_size 64 .extern .shared .align 16 .b8 dynamic[]; \
        .const .align 4 .b8 table[8] = {1, 0, 0, 0, 2}; .entry test(.param .u64 buffer) { \
        .reg .b32 %r<16>; .reg .b64 %rd<8>; .reg .pred %p<4>; ld.param.u64 %rd0, [buffer]; \
        mov.u32 %r0, 0; mov.u32 %r1, %tid.x; mov.u32 %r2, dynamic; mad.lo.s32 %r3, %r1, 4, %r2;";
    let end = "mul.wide.u32 %rd7, %r1, 4; add.s64 %rd7, %rd7, %rd0; st.global.u32 [%rd7+512], %r0; ret; }";
    format!("{start}\n{body}\n{end}")
}

#[track_caller]
fn check(threads: u32, body: &str, expected: impl Fn(u32) -> u32) {
    assert_eq!(run(threads, body).unwrap(), Vec::from_iter((0..threads).map(expected)), "{body}");
}
