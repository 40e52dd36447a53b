//! The models that a worker offers, each with what a gateway must know of it.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use despina_core::kv_events::KvEventLog;
use despina_core::{Model, Models, TensorInterface, config, sequence::Statefulness};
use despina_proto::cluster::{Description, Labels, ModelKey};
use despina_tensor::{Error, Result};
use despina_text::portable;
use parking_lot::Mutex;
use prost::Message;
use sha2::{Digest, Sha256};
use tokio::task::spawn_blocking;

use super::{
    identity::{identity, parts},
    progress::{Part, Progress},
    transfer::Slots,
};

/// A model that has been replaced still takes requests for this long, until its gateways have heard.
pub const LINGER: Duration = Duration::from_millis(300);

pub struct Entry {
    pub model: Arc<Model>,
    /// The models that decide its answers, itself first.
    parts: Vec<Arc<Model>>,
    /// Differs between two loads of a model.
    pub serial: u64,
    pub key: ModelKey,
    pub context: usize,
    pub description: Description,
    pub ledger: Option<Arc<KvEventLog>>,
    pub progress: Arc<Progress>,
    pub transfer_slots: Slots,
}

#[derive(Default)]
pub struct Catalogue(Mutex<State>);

#[derive(Default)]
struct State {
    loaded: Vec<Arc<Entry>>,
    /// Those of them that are healthy.
    listed: Vec<Arc<Entry>>,
    /// The same, by key.
    by_key: HashMap<ModelKey, Arc<Entry>>,
    /// The names of the rest.
    down: Vec<String>,
    lingering: Vec<(Instant, Arc<Entry>)>,
}

impl Catalogue {
    /// The healthy ones, and the names of the rest.
    pub fn listed(&self) -> (Vec<Arc<Entry>>, Vec<String>) {
        let state = self.0.lock();
        (state.listed.clone(), state.down.clone())
    }

    pub fn find(&self, key: &ModelKey) -> Result<Arc<Entry>> {
        let state = self.0.lock();
        let lingering = || {
            let recent = state.lingering.iter().filter(|(since, _)| since.elapsed() < LINGER);
            recent.map(|(_, entry)| entry).find(|entry| entry.key == *key)
        };
        let found = state.by_key.get(key).or_else(lingering).cloned();
        found.ok_or_else(|| Error::unavailable("the worker no longer serves it; try again"))
    }

    /// How long it may still be until no replaced model takes requests.
    pub fn lingers_for(&self) -> Duration {
        let latest = self.0.lock().lingering.last().map(|(since, _)| *since);
        latest.map_or(Duration::ZERO, |since| LINGER.saturating_sub(since.elapsed()))
    }

    /// Gives whether there is news for the gateways. Calls must not overlap.
    pub async fn refresh(&self, models: &Models, stall_timeout: Duration) -> bool {
        let known = self.0.lock().loaded.clone();
        let served = models.all();
        let is_closed = models.is_closed();
        let is_unchanged = (known.iter().map(|entry| Arc::as_ptr(&entry.model)))
            .eq(served.iter().map(Arc::as_ptr));
        let loaded = if is_closed {
            // A stopping worker goes on offering the models that open sequences may need.
            let has_sequences = models.has_open_sequences();
            let is_needed = |entry: &&Arc<Entry>| has_sequences && entry.description.may_have_state;
            Vec::from_iter(known.iter().filter(is_needed).cloned())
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
        let changes = loaded.iter().filter(|entry| entry.review(now, stall_timeout)).count();
        let (listed, down): (Vec<_>, Vec<_>) =
            loaded.iter().cloned().partition(|it| it.is_healthy());
        let mut down = Vec::from_iter(down.iter().map(|entry| entry.key.name.clone()));
        let serials = HashSet::<u64>::from_iter(loaded.iter().map(|entry| entry.serial));
        let gone = Vec::from_iter(known.into_iter().filter(|old| !serials.contains(&old.serial)));

        let state = &mut *self.0.lock();
        if is_closed {
            // These have not been unloaded, so their callers are to hear "unavailable".
            down.extend(state.down.iter().chain(gone.iter().map(|entry| &entry.key.name)).cloned());
            down.sort();
            down.dedup();
        }
        state.lingering.retain(|(since, _)| since.elapsed() < LINGER);
        state.lingering.extend(gone.into_iter().map(|entry| (now, entry)));
        let has_changed = state.down != down
            || !state.listed.iter().map(|it| it.serial).eq(listed.iter().map(|it| it.serial));
        if has_changed {
            state.by_key = listed.iter().map(|it| (it.key.clone(), Arc::clone(it))).collect();
        }
        state.loaded = loaded;
        state.listed = listed;
        state.down = down;
        has_changed || changes > 0
    }
}

impl Entry {
    fn is_healthy(&self) -> bool {
        !self.model.health().is_down() && !self.ledger.as_ref().is_some_and(|it| it.is_stalled())
    }

    /// Gives whether its progress has another status now.
    fn review(&self, now: Instant, stall_timeout: Duration) -> bool {
        if self.progress.is_settled() {
            return false;
        }
        // An ensemble's requests wait in the queues of its steps.
        let queued = self.parts.iter().map(|part| part.statistics().pending()).sum();
        let parts = Vec::from_iter(self.parts.iter().map(|part| Part::of(part)));
        self.progress.review(now, &parts, queued, stall_timeout)
    }
}

/// Keeps each `known` entry whose parts are still the same.
fn describe_all(served: &[Arc<Model>], known: &[Arc<Entry>]) -> Vec<Arc<Entry>> {
    let known: HashMap<_, _> = known.iter().map(|it| (Arc::as_ptr(&it.model), it)).collect();
    let entry = |model: &Arc<Model>| {
        let parts = parts(model, served);
        let has_same_parts = |entry: &&&Arc<Entry>| {
            entry.parts.iter().map(Arc::as_ptr).eq(parts.iter().map(Arc::as_ptr))
        };
        match known.get(&Arc::as_ptr(model)).filter(has_same_parts) {
            Some(entry) => Arc::clone(entry),
            None => describe(parts),
        }
    };
    served.iter().map(entry).collect()
}

fn describe(parts: Vec<Arc<Model>>) -> Arc<Entry> {
    let model = Arc::clone(&parts[0]);
    let text = model.text().map(portable::pack).transpose().unwrap_or_else(|error| {
        tracing::warn!("gateways serve model '{}' over v2 only: {error}", model.name());
        None
    });
    let ledger = model.resumable().map(|model| Arc::clone(model.kv_events()));
    let is_generator = ledger.is_some() && text.is_some();
    let (text, TensorInterface { config, labels, takes_batch_of_one }) =
        (text.unwrap_or_default(), model.interface());
    let mut description = Description {
        labels: labels
            .into_iter()
            .map(|it| Labels { labels: it.iter().cloned().map(Into::into).collect() })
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
    (description.config, description.traits) = (config.encode_to_vec().into(), text.traits.into());
    let batchers = parts.iter().filter_map(|part| config::sequence_batching(part.config()));
    description.max_sequence_idle_micros =
        batchers.map(|batching| batching.max_sequence_idle_microseconds).max().unwrap_or(0);
    let interface = u64::from_le_bytes(std::array::from_fn(|at| digest[at]));
    let key = ModelKey { name: model.name().to_string(), version: model.version(), interface };
    let serial = despina_plane::random_id() as u64;
    Arc::new(Entry {
        model,
        parts,
        serial,
        key,
        context: text.context,
        description,
        ledger,
        progress: Arc::default(),
        transfer_slots: Slots::default(),
    })
}
