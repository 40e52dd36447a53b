//! A queue of work on a GPU, and the host memory that results are copied to.

use std::{ops::Range, ptr, slice};

use despina_tensor::{Device, DeviceMemory, Result, cuda_call, cuda_driver::sys};

use super::{Graph, Launch};

/// Work that runs in order, and does not wait for any other stream.
pub struct Stream {
    device: Device,
    /// The address of the driver's stream.
    handle: usize,
    /// The source of the last upload, which the driver may read until that has ended.
    uploaded: Vec<u32>,
}

/// Host memory that the GPU can write directly, which is several times faster than other memory.
pub struct PinnedBuffer {
    device: Device,
    address: usize,
    words: usize,
}

impl Stream {
    pub fn new(device: Device) -> Result<Self> {
        let mut stream = ptr::null_mut();
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the driver only writes `stream`.
        device.enter(|| unsafe { cuda_call!(cuStreamCreate(&mut stream, flags)) })?;
        Ok(Self { device, handle: stream.expose_provenance(), uploaded: Vec::new() })
    }

    /// Waits for all queued work, and then queues a copy of `words` to the start of `target`.
    pub fn upload(&mut self, target: &DeviceMemory, words: &[u32]) -> Result<()> {
        self.wait()?;
        words.clone_into(&mut self.uploaded);
        let source = self.uploaded.as_ptr().cast();
        let count = size_of_val(words);
        let address = target.address_of(&(0..count));
        // SAFETY: `address_of` has checked the range, and the source stays as it is until the stream
        // has been waited for.
        self.device.enter(|| unsafe {
            cuda_call!(cuMemcpyHtoDAsync_v2(address, source, count, self.handle()))
        })
    }

    /// Queues some launches.
    pub fn launch(&self, launches: &[Launch]) -> Result<()> {
        let launch_one = |launch: &Launch| {
            let [x, y, z] = launch.grid;
            let mut arguments = launch.arguments();
            // SAFETY: the driver copies the argument, whose size `Launch::new` has checked.
            unsafe {
                cuda_call!(cuLaunchKernel(
                    launch.handle(),
                    x,
                    y,
                    z,
                    launch.threads,
                    1,
                    1,
                    launch.shared_bytes(),
                    self.handle(),
                    arguments.as_mut_ptr(),
                    ptr::null_mut(),
                ))
            }
        };
        self.device.enter(|| launches.iter().try_for_each(launch_one))
    }

    /// Queues the launches of a graph.
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: both handles are alive.
        self.device.enter(|| unsafe { cuda_call!(cuGraphLaunch(graph.handle(), self.handle())) })
    }

    /// Waits for all queued work. Then copies ranges of `source`, which are whole words, to `target`
    /// one after another, and returns their words.
    pub fn download<'a>(
        &self,
        source: &DeviceMemory,
        ranges: &[Range<usize>],
        target: &'a mut PinnedBuffer,
    ) -> Result<&'a mut [u32]> {
        let byte_size: usize = ranges.iter().map(Range::len).sum();
        assert!(byte_size <= target.words * size_of::<u32>(), "the target is too small");
        let addresses: Vec<_> = ranges.iter().map(|range| source.address_of(range)).collect();
        let mut next = target.start().cast::<u8>();
        let copy = |(range, &address): (&Range<usize>, &u64)| {
            // SAFETY: both ranges have been checked, and nobody else can see the target until the
            // wait below has ended.
            unsafe {
                let start = next;
                next = next.add(range.len());
                cuda_call!(cuMemcpyDtoHAsync_v2(start.cast(), address, range.len(), self.handle()))
            }
        };
        let copies = self.device.enter(|| ranges.iter().zip(&addresses).try_for_each(copy));
        self.wait()?;
        copies?;
        // SAFETY: the copies have ended, and have written all of these words.
        Ok(unsafe { slice::from_raw_parts_mut(target.start(), byte_size / size_of::<u32>()) })
    }

    /// Waits for all queued work, and returns the error of any that has failed.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the handle is ours.
        self.device.enter(|| unsafe { cuda_call!(cuStreamSynchronize(self.handle())) })
    }

    fn handle(&self) -> sys::CUstream {
        ptr::with_exposed_provenance_mut(self.handle)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.wait();
        // SAFETY: the handle is ours.
        let _ = self.device.enter(|| unsafe { cuda_call!(cuStreamDestroy_v2(self.handle())) });
    }
}

impl PinnedBuffer {
    pub fn new(device: Device, words: usize) -> Result<Self> {
        let mut start = ptr::null_mut();
        let byte_size = words.max(1) * size_of::<u32>();
        // SAFETY: the driver only writes `start`.
        device.enter(|| unsafe { cuda_call!(cuMemHostAlloc(&mut start, byte_size, 0)) })?;
        Ok(Self { device, address: start.expose_provenance(), words })
    }

    fn start(&self) -> *mut u32 {
        ptr::with_exposed_provenance_mut(self.address)
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        // SAFETY: the driver gave us this memory, and no copy to it is under way.
        let _ = self.device.enter(|| unsafe { cuda_call!(cuMemFreeHost(self.start().cast())) });
    }
}
