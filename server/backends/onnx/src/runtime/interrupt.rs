//! Ends a run whose callers have left. A request's values can make a `Loop` go on for ever.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Wake, Waker},
};

use despina_core::Reply;
use ort::session::RunOptions;

/// For one run. ONNX Runtime looks at its options before each node, in subgraphs too.
pub struct Interrupt {
    pub options: RunOptions,
    /// How many more callers must leave.
    remaining: AtomicUsize,
}

impl Interrupt {
    /// Sets `options` to terminate once `count` of the callers have left.
    pub fn watch(
        options: RunOptions,
        callers: &mut dyn Iterator<Item = &Reply>,
        count: usize,
    ) -> Arc<Self> {
        let interrupt = Arc::new(Self { options, remaining: count.into() });
        let waker = Waker::from(Arc::clone(&interrupt));
        for caller in callers {
            if caller.poll_change(&Context::from_waker(&waker), false).is_ready() {
                waker.wake_by_ref();
            }
        }
        interrupt
    }
}

impl Wake for Interrupt {
    fn wake(self: Arc<Self>) {
        if self.remaining.fetch_sub(1, Relaxed) == 1 {
            // It only sets a flag, which cannot fail.
            let _ = self.options.terminate();
        }
    }
}
