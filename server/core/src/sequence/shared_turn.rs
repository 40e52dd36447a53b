//! A turn at a gate that lasts until its step has been run, and not only until it has been queued.

use std::sync::Arc;

use parking_lot::Mutex;

use super::gate::GateTurn;

/// A [`GateTurn`] with several holders. Whichever event comes first settles it: the step's first
/// response, its end, or, at a decoupled model, the return of `execute`.
#[derive(Clone)]
pub(crate) struct SharedTurn(Arc<Mutex<Option<GateTurn>>>);

impl SharedTurn {
    pub fn new(turn: GateTurn) -> Self {
        Self(Arc::new(Mutex::new(Some(turn))))
    }

    /// Passes the turn if the step has run, and otherwise drops it, which ends the sequence. Only
    /// the first call has an effect.
    pub fn settle(&self, has_run: bool) {
        // The lock is released first, since passing or dropping a turn can run other steps' code.
        let turn = self.0.lock().take();
        if has_run && let Some(turn) = turn {
            turn.pass();
        }
    }
}
