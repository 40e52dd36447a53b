//! The GPU's pool of KV pages, and the copies out of it and into it for a transfer between workers.
//!
//! A transfer runs between steps, when the executor's stream is idle. The copies of a batch are
//! queued on the default stream, and are waited for once.

use std::{ops::Range, ptr};

use despina_engine::{AllocateStaging, PageId};
use despina_tensor::{Buffer, Device, DeviceMemory, Result, cuda_call, cuda_driver::sys};

use crate::memory::{self, Address};

const DEFAULT_STREAM: sys::CUstream = ptr::null_mut();

/// The memory of all pages, in which page `n` begins at byte `n * page_bytes`.
pub struct PagePool {
    memory: DeviceMemory,
    page_bytes: usize,
}

/// Pages that are consecutive both in the pool and in a batch, and so take one copy.
#[derive(Debug, PartialEq)]
struct Run {
    in_pool: Range<usize>,
    in_batch: Range<usize>,
}

impl PagePool {
    pub fn new(device: Device, page_bytes: usize, pages: usize) -> Result<Self> {
        Ok(Self { memory: memory::allocate(device, pages.saturating_mul(page_bytes))?, page_bytes })
    }

    /// Replaces the pool with one of so many pages. The old one is freed first, so after an error
    /// there are no pages.
    pub fn resize(&mut self, pages: usize) -> Result<()> {
        let device = self.memory.device();
        // SAFETY: no byte is borrowed.
        self.memory = unsafe { DeviceMemory::borrow(device, 0, 0) };
        *self = Self::new(device, self.page_bytes, pages)?;
        Ok(())
    }

    pub fn count(&self) -> usize {
        self.memory.byte_size() / self.page_bytes
    }

    pub fn address(&self) -> Address {
        Address::of(&self.memory)
    }

    /// See [`despina_engine::Executor::read_pages`].
    pub fn read(&self, pages: &[PageId], staging: AllocateStaging<'_>) -> Result<Buffer> {
        let runs = find_runs(pages.iter().copied().map(Some), self.page_bytes);
        let byte_size = pages.len() * self.page_bytes;
        let device = self.memory.device();
        if byte_size > 0
            && let Some(staged) = staging(byte_size, device)
        {
            assert!(staged.device() == Some(device) && staged.byte_size() == byte_size);
            self.copy_runs(&runs, |pool_address, in_batch| {
                let target = staged.slice(in_batch.clone()).address().addr() as u64;
                // SAFETY: both ranges have been checked, and lie in two allocations of this GPU.
                unsafe {
                    cuda_call!(cuMemcpyDtoDAsync_v2(
                        target,
                        pool_address,
                        in_batch.len(),
                        DEFAULT_STREAM
                    ))
                }
            })?;
            return Ok(Buffer::Shared(staged));
        }
        let mut bytes = vec![0_u8; byte_size];
        let start = bytes.as_mut_ptr();
        self.copy_runs(&runs, |pool_address, in_batch| {
            // SAFETY: every run lies within `bytes`, which is not used until the copies have ended.
            unsafe {
                let target = start.add(in_batch.start).cast();
                cuda_call!(cuMemcpyDtoHAsync_v2(
                    target,
                    pool_address,
                    in_batch.len(),
                    DEFAULT_STREAM
                ))
            }
        })?;
        Ok(bytes.into())
    }

    /// See [`despina_engine::Executor::write_pages`].
    pub fn write(&self, source: &Buffer, targets: &[Option<PageId>]) -> Result<()> {
        let runs = find_runs(targets.iter().copied(), self.page_bytes);
        // Another GPU's memory counts as this one's if it was opened from here, with peer access.
        if source.device() == Some(self.memory.device()) {
            return self.copy_runs(&runs, |pool_address, in_batch| {
                let source = source.slice(in_batch.clone()).address().addr() as u64;
                // SAFETY: both ranges have been checked, and lie in two allocations that this GPU
                // can reach.
                unsafe {
                    cuda_call!(cuMemcpyDtoDAsync_v2(
                        pool_address,
                        source,
                        in_batch.len(),
                        DEFAULT_STREAM
                    ))
                }
            });
        }
        let bytes = source.to_bytes();
        self.copy_runs(&runs, |pool_address, in_batch| {
            let source = bytes[in_batch.clone()].as_ptr().cast();
            // SAFETY: both ranges have been checked, and `bytes` outlives the copies.
            unsafe {
                cuda_call!(cuMemcpyHtoDAsync_v2(
                    pool_address,
                    source,
                    in_batch.len(),
                    DEFAULT_STREAM
                ))
            }
        })
    }

    /// Has `queue_copy` start each run's copy, given its address in the pool and its range in the
    /// batch. No copy is still under way when this returns, even with an error.
    fn copy_runs(
        &self,
        runs: &[Run],
        queue_copy: impl Fn(u64, &Range<usize>) -> Result<()>,
    ) -> Result<()> {
        self.memory.device().enter(|| {
            let queued = runs.iter().try_for_each(|run| {
                queue_copy(self.memory.address_of(&run.in_pool), &run.in_batch)
            });
            // SAFETY: the default stream always exists.
            let finished = unsafe { cuda_call!(cuStreamSynchronize(DEFAULT_STREAM)) };
            queued.and(finished)
        })
    }
}

/// Joins the pages of a batch into runs. A place of the batch that has no page is left out.
fn find_runs(pages: impl Iterator<Item = Option<PageId>>, page_bytes: usize) -> Vec<Run> {
    let bytes_of = |page: usize| page * page_bytes..(page + 1) * page_bytes;
    let mut runs: Vec<Run> = Vec::new();
    for (index, page) in pages.enumerate() {
        let Some(page) = page else { continue };
        let next = Run { in_pool: bytes_of(page as usize), in_batch: bytes_of(index) };
        match runs.last_mut() {
            Some(last)
                if last.in_pool.end == next.in_pool.start
                    && last.in_batch.end == next.in_batch.start =>
            {
                last.in_pool.end = next.in_pool.end;
                last.in_batch.end = next.in_batch.end;
            }
            _ => runs.push(next),
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_ends_at_a_gap_in_the_pool_or_in_the_batch() {
        let pages = [Some(4), Some(5), None, Some(6), Some(2), Some(3), Some(2)];
        let runs = [(40..60, 0..20), (60..70, 30..40), (20..40, 40..60), (20..30, 60..70)];
        let runs = runs.map(|(in_pool, in_batch)| Run { in_pool, in_batch });
        assert_eq!(find_runs(pages.into_iter(), 10), runs);
    }
}
