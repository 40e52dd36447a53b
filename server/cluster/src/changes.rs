//! Signals that a worker has something new to report to its gateways.

use std::sync::Arc;

use despina_core::kv_events::OnChange;
use tokio::sync::watch;

/// Wakes a worker's streams of reports when its models, loads or KV blocks change.
#[derive(Clone, Default)]
pub struct ChangeNotifier(watch::Sender<()>);

impl ChangeNotifier {
    /// Returns a callback for a model's log of KV events.
    pub fn notifier(&self) -> OnChange {
        let changes = self.clone();
        Arc::new(move || changes.notify())
    }

    pub(crate) fn notify(&self) {
        self.0.send_replace(());
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<()> {
        self.0.subscribe()
    }
}
