//! Keeps the gateway's proxy models in line with the fleets that its workers form.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
};

use despina_core::Model;
use despina_proto::cluster::ModelKey;
use despina_tensor::{Error, Result};

use super::{
    Gateway,
    fleet::Fleet,
    proxy::{ProxyModel, VersionState},
};
use crate::link::WorkerPeer;

/// All the fleets of one model name, whatever their version or interface.
#[derive(Default)]
pub struct ModelFleets {
    fleets: Vec<Weak<Fleet>>,
    /// The state of each version. It outlasts the workers, so that counters never fall.
    versions: BTreeMap<u64, VersionState>,
}

/// What callers are told of a model that has no worker left.
#[derive(Clone, Copy)]
pub enum Absence {
    /// The model is unavailable, since its worker has gone or lists it as down.
    Unavailable,
    /// The model is not found, since its worker has unloaded it.
    Unloaded,
}

impl Absence {
    fn error(self) -> Error {
        match self {
            Self::Unavailable => Error::unavailable("has no healthy worker; try again later"),
            Self::Unloaded => Error::not_found("is no longer served by any worker"),
        }
    }
}

impl Gateway {
    /// Notes that some worker has this model. If no worker has served it here yet, callers are then
    /// told that it is unavailable, and not that it is unknown.
    pub(super) fn note_unavailable(&self, name: &str) {
        let mut fleets = self.fleets.lock();
        if !fleets.contains_key(name) {
            fleets.insert(name.to_owned(), ModelFleets::default());
            self.models.set_proxy_models(name, Vec::new(), Absence::Unavailable.error());
        }
    }

    /// Returns the fleet for a key. If there is none yet, `peer` is asked to describe the model.
    pub(super) async fn fleet_for(&self, key: &ModelKey, peer: &WorkerPeer) -> Result<Arc<Fleet>> {
        if let Some(fleet) = self.find_fleet(key) {
            return Ok(fleet);
        }
        let lock = self.description_lock(key);
        let _describing = lock.lock().await;
        if let Some(fleet) = self.find_fleet(key) {
            return Ok(fleet);
        }
        let fleet = Fleet::describe(key.clone(), &peer.link, self.policy).await?;
        let mut by_name = self.fleets.lock();
        let fleets = &mut by_name.entry(key.name.clone()).or_default().fleets;
        fleets.retain(|fleet| fleet.strong_count() > 0);
        fleets.push(Arc::downgrade(&fleet));
        Ok(fleet)
    }

    fn find_fleet(&self, key: &ModelKey) -> Option<Arc<Fleet>> {
        let by_name = self.fleets.lock();
        let fleets = &by_name.get(&key.name)?.fleets;
        fleets.iter().filter_map(Weak::upgrade).find(|fleet| fleet.key == *key)
    }

    fn description_lock(&self, key: &ModelKey) -> Arc<tokio::sync::Mutex<()>> {
        let mut locks = self.description_locks.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(key).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(key.clone(), Arc::downgrade(&lock));
        lock
    }

    /// Installs a proxy model for each version of a model that has workers, and removes the rest.
    pub(super) fn reconcile(self: &Arc<Self>, name: &str, absence: Absence) {
        let mut by_name = self.fleets.lock();
        let Some(ModelFleets { fleets, versions }) = by_name.get_mut(name) else { return };
        let mut models = Vec::new();
        for (version, fleet) in self.best_fleet_of_each_version(name, fleets) {
            let is_up_to_date = |model: &Arc<Model>| {
                proxy_for(model, &fleet)
                    .is_some_and(|proxy| proxy.context_length == fleet.context_length())
            };
            if let Some(model) = self.installed(name, version).filter(is_up_to_date) {
                models.push(model);
                continue;
            }
            match ProxyModel::model(self, &fleet, versions.entry(version).or_default().clone()) {
                Ok(model) => models.push(Arc::new(model)),
                Err(error) => tracing::warn!("model '{name}': {error}"),
            }
        }
        self.models.set_proxy_models(name, models, absence.error());
    }

    /// Workers that compute different answers cannot replace each other, so only one fleet serves
    /// each version. That is the largest one that can answer. The others get a warning in the log.
    fn best_fleet_of_each_version(
        &self,
        name: &str,
        fleets: &[Weak<Fleet>],
    ) -> BTreeMap<u64, Arc<Fleet>> {
        let live = fleets.iter().filter_map(Weak::upgrade);
        let mut fleets: Vec<_> =
            live.filter(|fleet| fleet.size() > 0 || fleet.is_leaving()).collect();
        // The best fleet comes last, and so replaces the others in the map.
        fleets.sort_by_cached_key(|fleet| {
            let installed = self.installed(name, fleet.key.version);
            let is_installed = installed.is_some_and(|model| proxy_for(&model, fleet).is_some());
            (
                fleet.size() > 0,
                fleet.has_decoder(),
                fleet.size(),
                fleet.has_responsive_worker(&[]),
                is_installed,
            )
        });
        let mut best = BTreeMap::new();
        for fleet in fleets {
            if let Some(unused) = best.insert(fleet.key.version, fleet)
                && unused.size() > 0
                && unused.size_at_last_warning.swap(unused.size(), Relaxed) != unused.size()
            {
                tracing::warn!(
                    "model '{name}' has other weights, files, tensors, settings or hardware on {}, so it is not used there",
                    unused.worker_names()
                );
            }
        }
        best
    }

    fn installed(&self, name: &str, version: u64) -> Option<Arc<Model>> {
        self.models.resolve(name, Some(version)).ok()
    }
}

/// Returns the model's scheduler, if the model is a proxy for this fleet.
fn proxy_for<'a>(model: &'a Model, fleet: &Arc<Fleet>) -> Option<&'a ProxyModel> {
    model.scheduler::<ProxyModel>().filter(|proxy| proxy.forwards_to(fleet))
}
