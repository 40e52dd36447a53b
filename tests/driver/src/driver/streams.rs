//! Streams. Their work runs only when the caller waits for it, so a missing wait shows.

use std::{mem, sync::Arc};

use super::{
    Context, Driver, Handle, Out, Result,
    copies::Transfer,
    give,
    graphs::{Capture, Graph},
    with_context,
};
use crate::{ptx::Launch, status::Status};

pub const NULL_STREAM: Handle = 0;

pub struct Stream {
    /// A stream that orders with the null stream shares that stream's queue, and has none here.
    pub own_queue: Option<Vec<Work>>,
    pub capture: Option<Capture>,
}

#[derive(Clone)]
pub enum Work {
    Transfer(Transfer),
    Kernel { function: Handle, launch: Launch },
    Graph(Arc<Graph>),
}

impl Context {
    pub fn stream(&mut self, stream: Handle) -> Result<&mut Stream> {
        let unknown = || Status::InvalidHandle.because("the current context has no such stream");
        self.streams.get_mut(&stream).ok_or_else(unknown)
    }

    pub fn capture(&mut self, stream: Handle) -> Option<&mut Capture> {
        self.streams.get_mut(&stream)?.capture.as_mut()
    }

    fn queue(&mut self, stream: Handle) -> Result<&mut Vec<Work>> {
        if stream == NULL_STREAM {
            let blocking = self.streams.values_mut().filter(|stream| stream.own_queue.is_none());
            if let Some(capture) = blocking.filter_map(|stream| stream.capture.as_mut()).next() {
                capture.invalidate("using the null stream");
                return Err(Status::CaptureImplicit);
            }
        } else {
            self.stream(stream)?;
        }
        let own_queue = self.streams.get_mut(&stream).and_then(|stream| stream.own_queue.as_mut());
        Ok(own_queue.unwrap_or(&mut self.null_queue))
    }
}

impl Driver {
    pub fn enqueue(&mut self, device: usize, stream: Handle, work: Work) -> Result {
        let context = &mut self.contexts[device];
        if let Some(capture) = context.capture(stream) {
            return capture.add(work);
        }
        match work {
            Work::Kernel { .. } => self.settings.count("launch", 1),
            Work::Graph(_) => self.settings.count("graph_launch", 1),
            Work::Transfer(_) => {}
        }
        context.queue(stream)?.push(work);
        Ok(())
    }

    pub fn finish_stream(&mut self, device: usize, stream: Handle) -> Result {
        let queue = mem::take(self.contexts[device].queue(stream)?);
        self.run(device, &queue)
    }

    /// Runs the null stream's work last, since no other stream's may rely on it.
    pub fn finish_all_work(&mut self, device: usize) -> Result {
        let context = &mut self.contexts[device];
        let own_queues =
            context.streams.values_mut().filter_map(|stream| stream.own_queue.as_mut());
        let queues: Vec<_> = own_queues.chain([&mut context.null_queue]).map(mem::take).collect();
        queues.iter().try_for_each(|queue| self.run(device, queue))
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
    const NON_BLOCKING: u32 = 1;
    with_context(|driver, device| {
        if flags > NON_BLOCKING {
            return Err(Status::InvalidValue);
        }
        let handle = driver.new_handle();
        let own_queue = (flags == NON_BLOCKING).then(Vec::new);
        driver.contexts[device].streams.insert(handle, Stream { own_queue, capture: None });
        give(stream, handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: Handle) -> u32 {
    with_context(|driver, device| {
        driver.contexts[device].stream(stream)?;
        // The work that it was given still completes.
        let result = driver.finish_stream(device, stream);
        driver.contexts[device].streams.remove(&stream);
        result
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Handle) -> u32 {
    with_context(|driver, device| {
        if let Some(capture) = driver.contexts[device].capture(stream) {
            return Err(capture.invalidate("waiting for its stream"));
        }
        driver.check_no_capture("waiting for a stream")?;
        driver.finish_stream(device, stream)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> u32 {
    with_context(|driver, device| {
        let captures = driver.contexts[device]
            .streams
            .values_mut()
            .filter_map(|stream| stream.capture.as_mut());
        match captures.map(|capture| capture.invalidate("waiting for its context")).last() {
            Some(status) => Err(status),
            None => driver.finish_all_work(device),
        }
    })
}
