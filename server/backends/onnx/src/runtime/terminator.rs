//! Ends a run whose callers have left, since a request's values can make a `Loop` go on for ever.
//!
//! ONNX Runtime reads a terminate flag in a run's options before each node, in subgraphs too. The
//! running thread is blocked meanwhile, so the flag is set by a waker that each caller's departure
//! calls.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Wake, Waker},
};

use despina_core::Reply;
use ort::session::RunOptions;

/// The options for one run, and the waker that terminates that run.
pub struct RunTerminator {
    pub options: RunOptions,
    /// The number of callers that must still leave before the run is terminated.
    remaining: AtomicUsize,
}

impl RunTerminator {
    /// Arranges for the run with these `options` to end once `count` of the callers have left.
    pub fn watch(
        options: RunOptions,
        callers: &mut dyn Iterator<Item = &Reply>,
        count: usize,
    ) -> Arc<Self> {
        let terminator = Arc::new(Self { options, remaining: count.into() });
        let waker = Waker::from(Arc::clone(&terminator));
        let wake_on_room = false;
        for caller in callers {
            let has_left =
                caller.poll_change(&Context::from_waker(&waker), wake_on_room).is_ready();
            if has_left {
                waker.wake_by_ref();
            }
        }
        terminator
    }
}

impl Wake for RunTerminator {
    fn wake(self: Arc<Self>) {
        if self.remaining.fetch_sub(1, Relaxed) == 1 {
            // This only sets a flag, which cannot fail.
            let _ = self.options.terminate();
        }
    }
}
