//! The thread that owns an instance's engine. It receives messages between steps, and sleeps when idle.

use std::{
    sync::{Arc, mpsc},
    thread::{self, Thread},
    time::Duration,
};

use bytemuck::must_cast_slice;
use despina_core::resume::{CacheTask, Imported, KvCache, PageKey};
use despina_engine::{AllocateStaging, Import, PrefixCache};
use despina_tensor::{Buffer, Device, Result};

use crate::engine_core::{EngineCore, WaitingRequest};

/// How often the loop looks again when every request waits for its reader or for its grammar.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// What other threads send to the engine loop.
pub enum EngineMessage {
    Request(Box<WaitingRequest>),
    /// Work on the prefix cache, such as a transfer of pages between workers.
    CacheTask(CacheTask),
    /// The instance's GPU has failed, or its share of the GPU has changed.
    GpuChanged,
}

/// The sending side of the engine loop's channel. The loop ends once this has been dropped.
pub struct EngineInbox {
    messages: Arc<mpsc::Sender<EngineMessage>>,
    thread: Thread,
}

impl EngineInbox {
    pub fn new(messages: Arc<mpsc::Sender<EngineMessage>>, thread: Thread) -> Self {
        Self { messages, thread }
    }

    pub fn send(&self, message: EngineMessage) {
        // If the thread has gone, dropping a request answers it.
        let _ = self.messages.send(message);
        self.thread.unpark();
    }
}

/// Runs steps until the model has been dropped and its last request has ended. If the device fails,
/// this frees the engine, and refuses the requests that still come.
pub fn run(mut core: EngineCore, messages: &mpsc::Receiver<EngineMessage>) {
    let Err(failure) = run_steps(&mut core, messages) else { return };
    core.shut_down(&failure);
    for message in messages {
        if let EngineMessage::Request(request) = message {
            request.fail(failure.clone());
        }
    }
}

fn run_steps(core: &mut EngineCore, messages: &mpsc::Receiver<EngineMessage>) -> Result<()> {
    loop {
        let first = if core.is_idle() {
            let Ok(message) = messages.recv() else { return Ok(()) };
            Some(message)
        } else {
            None
        };
        // The messages are collected first, so that a steady flow of them cannot put off the step.
        let received: Vec<_> = first.into_iter().chain(messages.try_iter()).collect();
        for message in received {
            match message {
                EngineMessage::Request(request) => core.add_request(*request),
                EngineMessage::CacheTask(task) => {
                    core.with_prefix_cache(|cache| task(&mut PrefixCacheAdapter(cache)));
                }
                EngineMessage::GpuChanged => {}
            }
        }
        let made_progress = core.step()?;
        if !made_progress && !core.is_idle() {
            thread::park_timeout(POLL_INTERVAL);
        }
    }
}

/// Presents the engine's prefix cache in the terms of `despina_core`, which knows no engine.
struct PrefixCacheAdapter<'a>(&'a mut dyn PrefixCache);

impl KvCache for PrefixCacheAdapter<'_> {
    fn missing(&self, chain: &[PageKey], max_bytes: usize) -> Vec<PageKey> {
        must_cast_slice(&self.0.missing_blocks(must_cast_slice(chain), max_bytes)).to_vec()
    }

    fn gpu(&self) -> Option<Device> {
        self.0.gpu()
    }

    fn export(
        &self,
        blocks: &[PageKey],
        max_bytes: usize,
        staging: AllocateStaging<'_>,
    ) -> Result<Buffer> {
        self.0.export_blocks(must_cast_slice(blocks), max_bytes, staging)
    }

    fn import(
        &mut self,
        chain: &[PageKey],
        blocks: &[PageKey],
        pages: &Buffer,
    ) -> Result<Imported> {
        let Import { tokens, had_room } =
            self.0.import_blocks(must_cast_slice(chain), must_cast_slice(blocks), pages)?;
        Ok(Imported { tokens, had_room })
    }
}
