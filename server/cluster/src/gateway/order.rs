//! Keeps each sequence's requests in order on their way to its worker.

use std::{collections::HashMap, sync::Arc};

use despina_core::SequenceId;
use parking_lot::Mutex;
use tokio::sync::oneshot;

/// For each sequence, the end of its latest turn.
#[derive(Clone, Default)]
pub struct Order(Arc<Mutex<HashMap<SequenceId, oneshot::Receiver<()>>>>);

/// The next request waits until this is dropped.
pub struct Turn {
    order: Order,
    id: SequenceId,
    earlier: Option<oneshot::Receiver<()>>,
    own: Option<oneshot::Sender<()>>,
}

impl Order {
    pub fn join(&self, id: SequenceId) -> Turn {
        let (own, end) = oneshot::channel();
        let earlier = self.0.lock().insert(id.clone(), end);
        Turn { order: self.clone(), id, earlier, own: Some(own) }
    }
}

impl Turn {
    pub async fn wait(&mut self) {
        if let Some(earlier) = self.earlier.take() {
            let _ = earlier.await;
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut latest = self.order.0.lock();
        self.own = None;
        let has_ended = |it: &mut oneshot::Receiver<()>| {
            it.try_recv() != Err(oneshot::error::TryRecvError::Empty)
        };
        if latest.get_mut(&self.id).is_some_and(has_ended) {
            latest.remove(&self.id);
        }
    }
}
