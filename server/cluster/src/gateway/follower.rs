//! Follows one worker's reports. The worker gets requests for as long as its stream of reports
//! lasts.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use despina_proto::cluster::{ModelKey, WatchRequest};
use despina_tensor::{ErrorKind, Result};
use tokio::sync::mpsc;

use super::{Gateway, fleet::FleetRegistration, reconcile::Absence};
use crate::link::{WorkerPeer, root_cause};

const RECONNECT_DELAY: Duration = Duration::from_millis(250);

/// A starting gateway waits until all of these have been dropped. A follower that begins during the
/// start holds one until its first report or failure.
pub type StartupGuard = mpsc::Sender<()>;

/// The worker's registration for each of its models, or `None` if this gateway cannot serve the
/// model.
type Registrations = HashMap<ModelKey, Option<FleetRegistration>>;

/// Watches a worker, and reconnects after each failure, until the worker leaves or is given up.
pub async fn follow(
    gateway: Arc<Gateway>,
    peer: Arc<WorkerPeer>,
    mut startup: Option<StartupGuard>,
) {
    let name = &peer.name;
    let address = &peer.link.address;
    let mut has_warned = false;
    loop {
        let mut registrations = Registrations::new();
        let result = watch(&gateway, &peer, &mut registrations, &mut startup).await;
        gateway.connected.lock().remove(&peer.id);
        startup = None;
        if !registrations.is_empty() {
            // The worker had come back, so this is a new failure.
            has_warned = false;
        }
        for (key, registration) in registrations {
            drop(registration);
            gateway.reconcile(&key.name, Absence::Unavailable);
        }
        let Err(error) = result else {
            tracing::info!("worker '{name}' has left");
            break;
        };
        if !has_warned {
            has_warned = true;
            tracing::warn!(
                "worker '{name}' at {address} gets no requests until it answers: {error}"
            );
        } else if !gateway.membership.lock().may_return(peer.id) {
            break;
        }
        tokio::time::sleep(RECONNECT_DELAY).await;
    }
    gateway.membership.lock().forget(peer.id);
}

/// Applies the reports of one `Watch` call, which begins with a snapshot of the worker's KV blocks.
/// Returns `Ok` if the worker leaves.
async fn watch(
    gateway: &Arc<Gateway>,
    peer: &Arc<WorkerPeer>,
    registrations: &mut Registrations,
    startup: &mut Option<StartupGuard>,
) -> Result<()> {
    let request = peer.link.request(WatchRequest { gateway: gateway.id });
    let mut reports = peer.link.client().watch(request).await.map_err(root_cause)?.into_inner();
    gateway.connected.lock().insert(peer.id, Arc::clone(peer));
    while let Some(report) = reports.message().await.map_err(root_cause)? {
        let mut changed = Vec::new();
        for model in &report.models {
            let Some(key) = &model.key else { continue };
            if !registrations.contains_key(key) {
                let registration = register(gateway, peer, key).await?;
                registrations.insert(key.clone(), registration);
            }
            if let Some(registration) = &registrations[key]
                && registration.update(model)
            {
                changed.push(key.name.clone());
            }
        }
        let listed: HashSet<_> =
            report.models.iter().filter_map(|model| model.key.as_ref()).collect();
        for (key, registration) in registrations.extract_if(|key, _| !listed.contains(key)) {
            if let Some(registration) = registration {
                registration.retire();
            }
            changed.push(key.name);
        }
        let down: HashSet<_> = report.down.iter().collect();
        for name in &changed {
            let absence =
                if down.contains(name) { Absence::Unavailable } else { Absence::Unloaded };
            gateway.reconcile(name, absence);
        }
        for name in down {
            gateway.note_unavailable(name);
        }
        *startup = None;
    }
    Ok(())
}

/// Adds the worker to a model's fleet. Returns `None` if this gateway cannot serve the model, and
/// an error if the worker could not be asked to describe it.
async fn register(
    gateway: &Gateway,
    peer: &Arc<WorkerPeer>,
    key: &ModelKey,
) -> Result<Option<FleetRegistration>> {
    let name = &key.name;
    let worker = &peer.name;
    let registration = match gateway.fleet_for(key, peer).await {
        Ok(fleet) => fleet.register(Arc::clone(peer)),
        Err(error) if error.kind() == ErrorKind::Unavailable => return Err(error),
        Err(error) => {
            tracing::warn!("model '{name}' of worker '{worker}' is not served: {error}");
            None
        }
    };
    if registration.is_some() {
        tracing::info!("worker '{worker}' serves model '{name}' version {}", key.version);
    }
    Ok(registration)
}
