//! The models that a worker offers, each with what a gateway must know of it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use despina_core::{Interface, Model, Models, sequence::Statefulness};
use despina_llm::Ledger;
use despina_proto::cluster::{Description, Labels, ModelKey};
use despina_tensor::{Error, Result};
use despina_text::portable;
use parking_lot::Mutex;
use prost::Message;
use sha2::{Digest, Sha256};

use super::identity::{identity, parts};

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
    pub ledger: Option<Arc<Ledger>>,
}

#[derive(Default)]
pub struct Catalogue(Mutex<State>);

#[derive(Default)]
struct State {
    loaded: Vec<Arc<Entry>>,
    /// Those of them that are healthy.
    listed: Vec<Arc<Entry>>,
    lingering: Vec<(Instant, Arc<Entry>)>,
}

impl Catalogue {
    /// The healthy ones, and the names of the rest.
    pub fn listed(&self) -> (Vec<Arc<Entry>>, Vec<String>) {
        let State { loaded, listed, .. } = &*self.0.lock();
        let down = loaded.iter().filter(|entry| listed.iter().all(|it| it.serial != entry.serial));
        (listed.clone(), down.map(|entry| entry.key.name.clone()).collect())
    }

    pub fn find(&self, key: &ModelKey) -> Result<Arc<Entry>> {
        let state = self.0.lock();
        let lingering = state.lingering.iter().filter(|(since, _)| since.elapsed() < LINGER);
        let mut all = state.listed.iter().chain(lingering.map(|it| &it.1));
        let found = all.find(|entry| entry.key == *key).cloned();
        found.ok_or_else(|| Error::unavailable("the worker no longer serves it; try again"))
    }

    /// How long it may still be until no replaced model takes requests.
    pub fn lingers_for(&self) -> Duration {
        let latest = self.0.lock().lingering.last().map(|(since, _)| *since);
        latest.map_or(Duration::ZERO, |since| LINGER.saturating_sub(since.elapsed()))
    }

    /// Gives whether the list has changed. Calls must not overlap.
    pub async fn refresh(&self, models: &Models) -> bool {
        let (known, mut loaded) = (self.0.lock().loaded.clone(), Vec::new());
        let served = models.all();
        for parts in served.iter().map(|model| parts(model, &served)) {
            let addresses = || parts.iter().map(Arc::as_ptr);
            let same = known.iter().find(|it| it.parts.iter().map(Arc::as_ptr).eq(addresses()));
            match same {
                Some(entry) => loaded.push(Arc::clone(entry)),
                None => loaded.extend(tokio::task::spawn_blocking(|| describe(parts)).await),
            }
        }
        let is_healthy = |it: &&Arc<Entry>| {
            !it.model.health().is_down() && !it.ledger.as_ref().is_some_and(|it| it.is_stalled())
        };
        let listed = Vec::from_iter(loaded.iter().filter(is_healthy).cloned());
        let gone =
            known.into_iter().filter(|old| loaded.iter().all(|new| new.serial != old.serial));
        let mut state = self.0.lock();
        state.lingering.retain(|(since, _)| since.elapsed() < LINGER);
        state.lingering.extend(gone.map(|entry| (Instant::now(), entry)));
        let has_changed =
            !state.listed.iter().map(|it| it.serial).eq(listed.iter().map(|it| it.serial));
        (state.loaded, state.listed) = (loaded, listed);
        has_changed
    }
}

fn describe(parts: Vec<Arc<Model>>) -> Arc<Entry> {
    let model = Arc::clone(&parts[0]);
    let text = portable::pack(&model).unwrap_or_else(|error| {
        tracing::warn!("gateways serve model '{}' over v2 only: {error}", model.name());
        None
    });
    let ledger = model.scheduler::<despina_llm::Worker>().and_then(|worker| worker.ledger());
    let is_generator = ledger.is_some() && text.is_some();
    let (text, Interface { config, labels, takes_batch_of_one }) =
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
    let interface = u64::from_le_bytes(std::array::from_fn(|at| digest[at]));
    let key = ModelKey { name: model.name().to_string(), version: model.version(), interface };
    let serial = despina_plane::random_id() as u64;
    Arc::new(Entry { model, parts, serial, key, context: text.context, description, ledger })
}
