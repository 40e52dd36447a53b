//! What each gateway has given a worker. A gateway knows its own share at once, so it is told only
//! of the others', and nothing is counted twice.

use std::{collections::HashMap, sync::Arc};

use despina_proto::cluster::{Load, ModelKey};
use parking_lot::Mutex;

use crate::Changes;

/// By model, and then by gateway.
pub struct Loads(Mutex<HashMap<ModelKey, HashMap<u64, Load>>>, Changes);

/// One request's part, until it is dropped.
pub struct Share {
    loads: Arc<Loads>,
    key: ModelKey,
    gateway: u64,
    load: Load,
}

impl Loads {
    pub fn new(changes: Changes) -> Arc<Self> {
        Arc::new(Self(Mutex::default(), changes))
    }

    pub fn add(self: &Arc<Self>, key: &ModelKey, gateway: u64, load: Option<Load>) -> Share {
        let mut share =
            Share { loads: Arc::clone(self), key: key.clone(), gateway, load: Load::default() };
        share.set(load.unwrap_or_default());
        share
    }

    pub fn of_others(&self, key: &ModelKey, gateway: u64) -> Load {
        let loads = self.0.lock();
        let others = loads.get(key).into_iter().flatten().filter(|it| *it.0 != gateway);
        others.fold(Load::default(), |sum, (_, load)| change(sum, Load::default(), *load))
    }
}

impl Share {
    /// Its prompt has been computed.
    pub fn begin(&mut self) {
        self.set(Load { prefill_tokens: 0, ..self.load });
    }

    fn set(&mut self, load: Load) {
        let old = std::mem::replace(&mut self.load, load);
        if old == load {
            return;
        }
        let mut models = self.loads.0.lock();
        let gateways = models.entry(self.key.clone()).or_default();
        let total = change(gateways.remove(&self.gateway).unwrap_or_default(), old, load);
        gateways.extend((total.requests > 0).then_some((self.gateway, total)));
        if gateways.is_empty() {
            models.remove(&self.key);
        }
        self.loads.1.notify();
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.set(Load::default());
    }
}

fn change(total: Load, old: Load, new: Load) -> Load {
    let part = |of: fn(&Load) -> u64| of(&total).saturating_sub(of(&old)).saturating_add(of(&new));
    Load {
        requests: part(|it| it.requests),
        prompt_tokens: part(|it| it.prompt_tokens),
        prefill_tokens: part(|it| it.prefill_tokens),
    }
}
