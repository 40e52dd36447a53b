//! The models that a worker offers, each with what a gateway must know of it.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use despina_core::{
    Model, Models, TensorInterface, config, kv_events::KvEventLog, sequence::Statefulness,
};
use despina_proto::cluster::{Labels, ModelDescription, ModelKey};
use despina_tensor::{Error, Result};
use despina_text::serialization;
use parking_lot::Mutex;
use prost::Message;
use sha2::{Digest, Sha256};
use tokio::{sync::Semaphore, task::spawn_blocking};

use super::{
    identity::{identity, parts},
    stall::{ModelActivity, StallDetector},
};

/// A model that has been replaced still takes requests for this long, until its gateways have
/// heard.
pub const UNLOAD_GRACE_PERIOD: Duration = Duration::from_millis(300);
/// The most batches of KV pages that one model sends at once, and the most that it receives.
const MAX_TRANSFER_BATCHES: usize = 8;

/// A loaded model, as gateways see it.
pub struct OfferedModel {
    pub model: Arc<Model>,
    /// The models that decide this model's answers, with itself first.
    parts: Vec<Arc<Model>>,
    /// A random number that differs between two loads of a model.
    pub serial: u64,
    pub key: ModelKey,
    pub context_length: usize,
    pub description: ModelDescription,
    /// The log of KV events, if the model is a language model that can resume generations.
    pub kv_events: Option<Arc<KvEventLog>>,
    pub stall_detector: Arc<StallDetector>,
    pub transfer_permits: TransferPermits,
}

/// Bounds a model's KV transfers. Each model has its own permits, so that a model whose engine is
/// stuck holds up no other's transfers.
pub struct TransferPermits {
    pub exports: Arc<Semaphore>,
    pub imports: Semaphore,
}

impl Default for TransferPermits {
    fn default() -> Self {
        Self {
            exports: Arc::new(Semaphore::new(MAX_TRANSFER_BATCHES)),
            imports: Semaphore::new(MAX_TRANSFER_BATCHES),
        }
    }
}

/// The models that a worker offers, as of the last refresh.
#[derive(Default)]
pub struct ModelCatalog(Mutex<CatalogState>);

#[derive(Default)]
struct CatalogState {
    loaded: Vec<Arc<OfferedModel>>,
    /// The loaded models that are healthy, which are reported to gateways.
    listed: Vec<Arc<OfferedModel>>,
    /// The listed models, by key.
    by_key: HashMap<ModelKey, Arc<OfferedModel>>,
    /// The names of the loaded models that are not healthy.
    down: Vec<String>,
    /// The models that are in their grace period, each with the time when it was unloaded.
    retired: Vec<(Instant, Arc<OfferedModel>)>,
}

impl ModelCatalog {
    /// Returns the healthy models, and the names of the others.
    pub fn listed(&self) -> (Vec<Arc<OfferedModel>>, Vec<String>) {
        let state = self.0.lock();
        (state.listed.clone(), state.down.clone())
    }

    /// Returns the model with this key, if it is healthy or was unloaded only just now.
    pub fn find(&self, key: &ModelKey) -> Result<Arc<OfferedModel>> {
        let state = self.0.lock();
        let retired = || {
            let recent =
                state.retired.iter().filter(|(since, _)| since.elapsed() < UNLOAD_GRACE_PERIOD);
            recent.map(|(_, offered)| offered).find(|offered| offered.key == *key)
        };
        let found = state.by_key.get(key).or_else(retired).cloned();
        found.ok_or_else(|| Error::unavailable("the worker no longer serves it; try again"))
    }

    /// Returns how long it may still be until no replaced model takes requests.
    pub fn remaining_grace_period(&self) -> Duration {
        let latest = self.0.lock().retired.last().map(|(since, _)| *since);
        latest.map_or(Duration::ZERO, |since| UNLOAD_GRACE_PERIOD.saturating_sub(since.elapsed()))
    }

    /// Brings the catalog in line with the loaded models, and checks them for stalls. Returns
    /// whether there is something to report to gateways. Calls must not overlap.
    pub async fn refresh(&self, models: &Models, stall_timeout: Duration) -> bool {
        let known = self.0.lock().loaded.clone();
        let served = models.all();
        let is_closed = models.is_closed();
        let is_unchanged = (known.iter().map(|offered| Arc::as_ptr(&offered.model)))
            .eq(served.iter().map(Arc::as_ptr));
        let loaded = if is_closed {
            // A stopping worker goes on offering the models that open sequences may need.
            let has_sequences = models.has_open_sequences();
            let is_needed =
                |offered: &&Arc<OfferedModel>| has_sequences && offered.description.may_have_state;
            known.iter().filter(is_needed).cloned().collect()
        } else if is_unchanged {
            known.clone()
        } else {
            let known = known.clone();
            let Ok(loaded) = spawn_blocking(move || describe_all(&served, &known)).await else {
                return false;
            };
            loaded
        };
        let now = Instant::now();
        let mut has_stall_changed = false;
        for offered in &loaded {
            has_stall_changed |= offered.check_for_stall(now, stall_timeout);
        }
        let (listed, down): (Vec<_>, Vec<_>) =
            loaded.iter().cloned().partition(|offered| offered.is_healthy());
        let mut down: Vec<_> = down.iter().map(|offered| offered.key.name.clone()).collect();
        let serials: HashSet<_> = loaded.iter().map(|offered| offered.serial).collect();
        let gone: Vec<_> = known.into_iter().filter(|old| !serials.contains(&old.serial)).collect();

        let state = &mut *self.0.lock();
        if is_closed {
            // These models have not been unloaded, so their callers are to hear "unavailable".
            down.extend(state.down.iter().cloned());
            down.extend(gone.iter().map(|offered| offered.key.name.clone()));
            down.sort();
            down.dedup();
        }
        state.retired.retain(|(since, _)| since.elapsed() < UNLOAD_GRACE_PERIOD);
        state.retired.extend(gone.into_iter().map(|offered| (now, offered)));
        let serial = |offered: &Arc<OfferedModel>| offered.serial;
        let has_changed =
            state.down != down || !state.listed.iter().map(serial).eq(listed.iter().map(serial));
        if has_changed {
            state.by_key =
                listed.iter().map(|offered| (offered.key.clone(), Arc::clone(offered))).collect();
        }
        state.loaded = loaded;
        state.listed = listed;
        state.down = down;
        has_changed || has_stall_changed
    }
}

impl OfferedModel {
    fn is_healthy(&self) -> bool {
        !self.model.health().is_down()
            && !self.kv_events.as_ref().is_some_and(|log| log.is_stalled())
    }

    /// Returns whether the model's stall status has changed.
    fn check_for_stall(&self, now: Instant, stall_timeout: Duration) -> bool {
        if self.stall_detector.is_idle() {
            return false;
        }
        // An ensemble's requests wait in the queues of its steps.
        let queued = self.parts.iter().map(|part| part.statistics().pending()).sum();
        let parts: Vec<_> = self.parts.iter().map(|part| ModelActivity::of(part)).collect();
        self.stall_detector.check(now, &parts, queued, stall_timeout)
    }
}

/// Describes each served model, unless it is `known` and its parts are still the same.
fn describe_all(served: &[Arc<Model>], known: &[Arc<OfferedModel>]) -> Vec<Arc<OfferedModel>> {
    let known: HashMap<_, _> =
        known.iter().map(|offered| (Arc::as_ptr(&offered.model), offered)).collect();
    let offer = |model: &Arc<Model>| {
        let parts = parts(model, served);
        let has_same_parts = |offered: &&&Arc<OfferedModel>| {
            offered.parts.iter().map(Arc::as_ptr).eq(parts.iter().map(Arc::as_ptr))
        };
        match known.get(&Arc::as_ptr(model)).filter(has_same_parts) {
            Some(offered) => Arc::clone(offered),
            None => describe(parts),
        }
    };
    served.iter().map(offer).collect()
}

/// Describes the first of `parts`. This may read the models' files, so it runs on a blocking
/// thread.
fn describe(parts: Vec<Arc<Model>>) -> Arc<OfferedModel> {
    let model = Arc::clone(&parts[0]);
    let text = model.text().map(serialization::pack).transpose().unwrap_or_else(|error| {
        tracing::warn!("gateways serve model '{}' over v2 only: {error}", model.name());
        None
    });
    let kv_events = model.resumable().map(|model| Arc::clone(model.kv_events()));
    let is_generator = kv_events.is_some() && text.is_some();
    let text = text.unwrap_or_default();
    let TensorInterface { config, labels, takes_batch_of_one } = model.interface();
    let mut description = ModelDescription {
        labels: labels
            .into_iter()
            .map(|output| Labels { labels: output.iter().cloned().map(Into::into).collect() })
            .collect(),
        takes_batch_of_one,
        tokenizer: text.tokenizer.into(),
        is_generator,
        may_have_state: model.statefulness() > Statefulness::Stateless,
        ..Default::default()
    };
    let digest = Sha256::new_with_prefix(identity(&parts))
        .chain_update(description.encode_to_vec())
        .finalize();
    // These fields are set after the hash is taken, since workers may differ in parts of them. The
    // identity covers the parts that decide the model's answers.
    description.config = config.encode_to_vec().into();
    description.traits = text.traits.into();
    let batchers = parts.iter().filter_map(|part| config::sequence_batching(part.config()));
    description.max_sequence_idle_micros =
        batchers.map(|batching| batching.max_sequence_idle_microseconds).max().unwrap_or(0);
    let interface = u64::from_le_bytes(std::array::from_fn(|at| digest[at]));
    let key = ModelKey { name: model.name().to_string(), version: model.version(), interface };
    let serial = despina_plane::random_id() as u64;
    Arc::new(OfferedModel {
        model,
        parts,
        serial,
        key,
        context_length: text.context,
        description,
        kv_events,
        stall_detector: Arc::default(),
        transfer_permits: TransferPermits::default(),
    })
}
