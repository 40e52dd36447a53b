//! Streams. Their work runs only when the caller waits for it, so a missing wait shows.

use std::{mem, sync::Arc};

use super::{Context, Driver, Handle, Out, Result, copies::Transfer, give, with_context};
use crate::{ptx::Launch, status::Status};

pub const NULL_STREAM: Handle = 0;

pub enum Stream {
    /// It orders with the null stream, and so shares that stream's queue.
    Blocking,
    NonBlocking(Vec<Work>),
}

#[derive(Clone)]
pub enum Work {
    Transfer(Transfer),
    Kernel { function: Handle, launch: Launch },
    Graph(Arc<[Work]>),
}

impl Context {
    pub fn enqueue(&mut self, stream: Handle, work: Work) -> Result {
        self.queue(stream)?.push(work);
        Ok(())
    }

    fn queue(&mut self, stream: Handle) -> Result<&mut Vec<Work>> {
        match self.streams.get_mut(&stream) {
            Some(Stream::NonBlocking(queue)) => Ok(queue),
            None if stream != NULL_STREAM => {
                Err(Status::InvalidHandle.because("the current context has no such stream"))
            }
            _ => Ok(&mut self.null_queue),
        }
    }
}

impl Driver {
    pub fn finish_stream(&mut self, device: usize, stream: Handle) -> Result {
        let queue = mem::take(self.contexts[device].queue(stream)?);
        self.run(device, &queue)
    }

    /// Runs the null stream's work last, since a non-blocking stream must not rely on it.
    pub fn finish_all_work(&mut self, device: usize) -> Result {
        let streams = self.contexts[device].streams.keys().copied().chain([NULL_STREAM]);
        Vec::from_iter(streams)
            .into_iter()
            .try_for_each(|stream| self.finish_stream(device, stream))
    }

    /// A failure drops the rest of the work, and stays with the context.
    fn run(&mut self, device: usize, queue: &[Work]) -> Result {
        let result = queue.iter().try_for_each(|work| match work {
            Work::Transfer(transfer) => self.run_transfer(device, transfer),
            Work::Kernel { function, launch } => self.run_kernel(device, *function, launch),
            Work::Graph(graph) => self.run(device, graph),
        });
        result.inspect_err(|&status| self.contexts[device].fault = Some(status))
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<Handle>, flags: u32) -> u32 {
    with_context(|driver, device| {
        let created = match flags {
            0 => Stream::Blocking,
            1 => Stream::NonBlocking(Vec::new()),
            _ => return Err(Status::InvalidValue),
        };
        let handle = driver.new_handle();
        driver.contexts[device].streams.insert(handle, created);
        give(stream, handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: Handle) -> u32 {
    with_context(|driver, device| {
        // The work that it was given still completes.
        driver.finish_stream(device, stream)?;
        driver.contexts[device].streams.remove(&stream).map(drop).ok_or(Status::InvalidHandle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Handle) -> u32 {
    with_context(|driver, device| driver.finish_stream(device, stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> u32 {
    with_context(Driver::finish_all_work)
}
