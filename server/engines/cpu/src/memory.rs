//! Memory for weights and KV pages, and scratch buffers that are reused from step to step.

use std::io;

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
