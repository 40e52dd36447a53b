//! The running copies of one model, as the threads that send them work see them.

use despina_engine::{PrefixKey, Prompt};
use despina_placement::InstanceHealth;
use parking_lot::Mutex;

use crate::{
    balancer::Balancer,
    engine_core::WaitingRequest,
    engine_loop::{EngineInbox, EngineMessage},
};

/// The engine loops of a model. They end once this has been dropped.
pub struct Instances {
    inboxes: Vec<EngineInbox>,
    pub health: Vec<InstanceHealth>,
    /// A model that has only one instance needs no balancer.
    balancer: Option<Mutex<Balancer>>,
}

impl Instances {
    pub fn new(inboxes: Vec<EngineInbox>, health: Vec<InstanceHealth>) -> Self {
        let balancer = (inboxes.len() > 1).then(|| Mutex::new(Balancer::new(inboxes.len())));
        Self { inboxes, health, balancer }
    }

    /// Sends a request to the instance that suits it best. All of its choices run there.
    pub fn send_request(&self, mut waiting: WaitingRequest, long_rope_after: Option<usize>) {
        let mut index = 0;
        if let Some(balancer) = &self.balancer {
            let prompt = Prompt::new(&waiting.request.prompt, &waiting.salt);
            let keys = prompt.with_long_rope_after(long_rope_after).prefix_keys();
            let mut balancer = balancer.lock();
            index = balancer.choose(&keys, |index| self.can_serve(index));
            waiting.load = Some(balancer.add_load(index, waiting.request.sampling.n));
        }
        self.inboxes[index].send(EngineMessage::Request(Box::new(waiting)));
    }

    /// Returns the instance whose prefix cache has these pages, or is to get them.
    pub fn holder_of(&self, keys: &[PrefixKey]) -> &EngineInbox {
        let find = |balancer: &Mutex<Balancer>| balancer.lock().find(keys, |at| self.can_serve(at));
        &self.inboxes[self.balancer.as_ref().map_or(0, find)]
    }

    fn can_serve(&self, index: usize) -> bool {
        self.health[index].failure().is_none()
    }
}
