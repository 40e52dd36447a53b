//! Counts the load that each gateway has put on a worker.
//!
//! A gateway knows its own share at once. It is therefore told only of the other gateways' shares,
//! and nothing is counted twice.

use std::{collections::HashMap, sync::Arc};

use despina_proto::cluster::{Load, ModelKey};
use parking_lot::Mutex;

use crate::changes::ChangeNotifier;

/// The loads of all of a worker's models.
pub struct GatewayLoads {
    /// The totals, by model and then by the gateway's id.
    totals: Mutex<HashMap<ModelKey, HashMap<u64, Load>>>,
    changes: ChangeNotifier,
}

/// Counts one request in its gateway's total, until it is dropped.
pub struct RequestLoad {
    loads: Arc<GatewayLoads>,
    key: ModelKey,
    gateway: u64,
    load: Load,
}

impl GatewayLoads {
    pub fn new(changes: ChangeNotifier) -> Arc<Self> {
        Arc::new(Self { totals: Mutex::default(), changes })
    }

    pub fn add(self: &Arc<Self>, key: &ModelKey, gateway: u64, load: Option<Load>) -> RequestLoad {
        let loads = Arc::clone(self);
        let mut request = RequestLoad { loads, key: key.clone(), gateway, load: Load::default() };
        request.set(load.unwrap_or_default());
        request
    }

    /// Returns the load on a model from every gateway except this one.
    pub fn of_other_gateways(&self, key: &ModelKey, gateway: u64) -> Load {
        let totals = self.totals.lock();
        let others = totals.get(key).into_iter().flatten().filter(|(id, _)| **id != gateway);
        others.fold(Load::default(), |sum, (_, load)| replace_part(sum, Load::default(), *load))
    }
}

impl RequestLoad {
    /// Notes that the request's prompt has been computed.
    pub fn mark_prefill_complete(&mut self) {
        self.set(Load { prefill_tokens: 0, ..self.load });
    }

    fn set(&mut self, load: Load) {
        let old = std::mem::replace(&mut self.load, load);
        if old == load {
            return;
        }
        let mut totals = self.loads.totals.lock();
        let gateways = totals.entry(self.key.clone()).or_default();
        let total = replace_part(gateways.remove(&self.gateway).unwrap_or_default(), old, load);
        if total.requests > 0 {
            gateways.insert(self.gateway, total);
        }
        if gateways.is_empty() {
            totals.remove(&self.key);
        }
        self.loads.changes.notify();
    }
}

impl Drop for RequestLoad {
    fn drop(&mut self) {
        self.set(Load::default());
    }
}

/// Returns `total - old + new`, saturating.
fn replace_part(total: Load, old: Load, new: Load) -> Load {
    let replace = |field: fn(&Load) -> u64| {
        field(&total).saturating_sub(field(&old)).saturating_add(field(&new))
    };
    Load {
        requests: replace(|load| load.requests),
        prompt_tokens: replace(|load| load.prompt_tokens),
        prefill_tokens: replace(|load| load.prefill_tokens),
    }
}
