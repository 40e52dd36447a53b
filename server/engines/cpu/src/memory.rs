//! Memory for weights and KV pages, and scratch buffers that are reused from step to step.

use std::{io, ops::Range};

use memmap2::MmapMut;

/// Maps zeroed memory that the system provides as it is touched, in huge pages where it can.
pub fn map_zeroed(byte_size: usize) -> io::Result<MmapMut> {
    let memory = MmapMut::map_anon(byte_size)?;
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}

/// Returns the first `length` elements of a scratch buffer, which grows if it is shorter. They keep
/// whatever was last written to them.
pub fn grow_to<T: Copy + Default>(buffer: &mut Vec<T>, length: usize) -> &mut [T] {
    if buffer.len() < length {
        buffer.resize(length, T::default());
    }
    &mut buffer[..length]
}

/// Returns these `ranges` of `memory`, of which no two may overlap, in the order in which they are
/// given.
pub fn split_disjoint<'a, T>(mut memory: &'a mut [T], ranges: &[Range<usize>]) -> Vec<&'a mut [T]> {
    let mut order: Vec<_> = (0..ranges.len()).collect();
    order.sort_unstable_by_key(|&index| ranges[index].start);
    let mut parts: Vec<&mut [T]> = ranges.iter().map(|_| Default::default()).collect();
    for index in order.into_iter().rev() {
        let tail =
            memory.split_off_mut(ranges[index].start..).expect("the memory holds each range");
        parts[index] = &mut tail[..ranges[index].len()];
    }
    parts
}
