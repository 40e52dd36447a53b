//! Spreads tokenised requests over the batch loops of a model's instances.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
    mpsc,
};

use despina_placement::InstanceHealth;

use crate::batch_loop::TokenizedRequest;

/// The way into one instance's batch loop, which ends once this has been dropped.
pub struct InstanceInbox {
    requests: mpsc::Sender<(TokenizedRequest, LoadTicket)>,
    health: InstanceHealth,
    /// The tokens of the instance's requests that have not ended.
    tokens: Arc<AtomicUsize>,
}

/// Counts a request's tokens as its instance's load, until it is dropped.
pub struct LoadTicket {
    load: Arc<AtomicUsize>,
    tokens: usize,
}

impl InstanceInbox {
    pub fn new(
        requests: mpsc::Sender<(TokenizedRequest, LoadTicket)>,
        health: InstanceHealth,
    ) -> Self {
        Self { requests, health, tokens: Arc::default() }
    }
}

/// Sends a whole request to the instance that has the fewest tokens, of those that have not failed.
pub fn send_to_least_loaded(instances: &[InstanceInbox], request: TokenizedRequest) {
    let rank = |instance: &&InstanceInbox| {
        (instance.health.failure().is_some(), instance.tokens.load(Relaxed))
    };
    let instance = instances.iter().min_by_key(rank).expect("a model has an instance");
    let ticket = LoadTicket { load: Arc::clone(&instance.tokens), tokens: request.token_count() };
    instance.tokens.fetch_add(ticket.tokens, Relaxed);
    // If the batch loop has ended, the request comes back, and dropping it answers it.
    drop(instance.requests.send((request, ticket)));
}

impl Drop for LoadTicket {
    fn drop(&mut self) {
        self.load.fetch_sub(self.tokens, Relaxed);
    }
}
