//! Capturing a stream's work into a graph, and replaying it.

use std::{
    sync::Arc,
    thread::{self, ThreadId},
};

use super::{
    Driver, Handle, Out, Result, give,
    streams::{NULL_STREAM, Work},
    with_context,
};
use crate::status::Status;

/// One stream's capture is a chain.
pub type Graph = Vec<Work>;

pub struct Capture {
    mode: CaptureMode,
    thread: ThreadId,
    /// It is `None` once a call has invalidated the capture.
    graph: Option<Graph>,
}

/// Says which threads must not make calls that a capture cannot record.
#[derive(Clone, Copy, PartialEq)]
enum CaptureMode {
    Global,
    ThreadLocal,
    Relaxed,
}

impl Capture {
    pub fn add(&mut self, work: Work) -> Result {
        match work {
            Work::Transfer(transfer) if transfer.uses_pageable_memory() => {
                Err(self.invalidate("a copy with pageable memory"))
            }
            Work::Graph(_) => Err(self.invalidate("launching a graph")),
            _ => {
                self.graph.as_mut().map(|graph| graph.push(work)).ok_or(Status::CaptureInvalidated)
            }
        }
    }

    pub fn invalidate(&mut self, action: &str) -> Status {
        self.graph = None;
        Status::CaptureUnsupported.because(format!("{action} is not allowed during a capture"))
    }
}

impl Driver {
    /// Fails, and invalidates the captures concerned, if one forbids this thread an unsafe call.
    pub fn check_no_capture(&mut self, action: &str) -> Result {
        let streams = self.contexts.iter_mut().flat_map(|context| context.streams.values_mut());
        let mut result = Ok(());
        for capture in streams.filter_map(|stream| stream.capture.as_mut()) {
            let forbids = match capture.mode {
                CaptureMode::Global => true,
                CaptureMode::ThreadLocal => capture.thread == thread::current().id(),
                CaptureMode::Relaxed => false,
            };
            if forbids {
                result = Err(capture.invalidate(action));
            }
        }
        result
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> u32 {
    with_context(|driver, device| {
        let modes = [CaptureMode::Global, CaptureMode::ThreadLocal, CaptureMode::Relaxed];
        let mode = *modes.get(mode as usize).ok_or(Status::InvalidValue)?;
        if stream == NULL_STREAM {
            return Err(Status::CaptureUnsupported.because("the null stream cannot be captured"));
        }
        let capture = &mut driver.contexts[device].stream(stream)?.capture;
        if capture.is_some() {
            return Err(Status::IllegalState.because("the stream is being captured already"));
        }
        *capture =
            Some(Capture { mode, thread: thread::current().id(), graph: Some(Graph::new()) });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) -> u32 {
    with_context(|driver, device| {
        let graph = graph.ok_or(Status::InvalidValue)?.write(0);
        let capture = driver.contexts[device].stream(stream)?.capture.take();
        let capture = capture
            .ok_or_else(|| Status::IllegalState.because("the stream is not being captured"))?;
        if capture.mode != CaptureMode::Relaxed && capture.thread != thread::current().id() {
            return Err(Status::CaptureWrongThread);
        }
        let captured = capture.graph.ok_or(Status::CaptureInvalidated)?;
        *graph = driver.new_handle();
        driver.contexts[device].graphs.insert(*graph, Arc::new(captured));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(
    executable: Out<Handle>,
    graph: Handle,
    _flags: u64,
) -> u32 {
    with_context(|driver, device| {
        let handle = driver.new_handle();
        let context = &mut driver.contexts[device];
        let graph = context.graphs.get(&graph).ok_or(Status::InvalidValue)?;
        context.executable_graphs.insert(handle, Arc::clone(graph));
        driver.settings.count("graph", 1);
        give(executable, handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(executable: Handle, stream: Handle) -> u32 {
    with_context(|driver, device| {
        let graph = driver.contexts[device]
            .executable_graphs
            .get(&executable)
            .ok_or(Status::InvalidValue)?;
        driver.enqueue(device, stream, Work::Graph(Arc::clone(graph)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Handle) -> u32 {
    with_context(|driver, device| {
        driver.contexts[device].graphs.remove(&graph).map(drop).ok_or(Status::InvalidValue)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(executable: Handle) -> u32 {
    with_context(|driver, device| {
        driver.contexts[device]
            .executable_graphs
            .remove(&executable)
            .map(drop)
            .ok_or(Status::InvalidValue)
    })
}
