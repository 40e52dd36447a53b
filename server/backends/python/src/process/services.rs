//! What a worker may say on its side socket, and what its model's workers share for that.

use std::{
    collections::HashSet,
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::Instant,
};

use despina_base::threads;
use despina_core::{
    Model, Named, Request,
    metrics::custom::Labels,
    repository::{Overrides, Repository},
    sequence::SequenceGate,
};
use despina_tensor::{Error, Quoted, Result};
use parking_lot::Mutex;
use serde::Deserialize;

use super::{Callers, Process, metrics::Metrics, readiness::Readiness, unread::Tally};
use crate::{
    Host,
    modules::Modules,
    wire::{Frame, Packed, PackedRequest, PackedResponse},
};

/// Further files that a model creates are taken for somebody else's.
const MAX_CREATED_PATHS: usize = 10_000;

/// One that has a number gets an answer.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Message {
    /// With a request's key, and whether this ends it.
    Respond(u64, Option<PackedResponse>, bool),
    Forsake(u64),
    /// It is answered once the request's caller has read enough.
    Room(u64),
    /// Asks whether a request has room, or else may run ahead by so many bytes.
    Backlog(u64, usize),
    /// The request has run ahead as far as it may, and is holding up others.
    Overflow(u64),
    /// A sender that cannot wait, such as a finaliser, is about to send so many bytes.
    Unpaced(u64, usize),
    Watch(u64),
    Log(u8, String),
    /// The model has an `is_ready`, which is about to be called.
    ExpectReadiness(()),
    Readiness(Option<String>),
    /// A model, its version, and whether the call is a stream.
    Infer(String, i64, bool, Box<PackedRequest>),
    Next(u64),
    HangUp(u64),
    Load(String, String, Vec<Packed>),
    Unload(String, bool),
    IsReady(String, i64),
    Family(String, String, u8),
    Series(String, Labels, Option<Vec<f64>>),
    /// With whether the value replaces the last.
    Record(usize, bool, String),
    Read(usize),
    Release(usize),
    /// Asks for the text of a module from outside the model's folder.
    Source(PathBuf),
    /// The model is adding this file or folder to its own.
    Created(PathBuf),
}

pub struct Services {
    pub model: String,
    /// Where the steps of its callers' sequences wait.
    pub gate: OnceLock<Arc<SequenceGate>>,
    pub callers: Mutex<Callers>,
    pub modules: Mutex<Modules>,
    /// What the model's own code has added to its folder.
    pub created: Mutex<HashSet<PathBuf>>,
    /// What its streams hold beyond their room, all together.
    pub(super) run_ahead: Arc<Tally>,
    host: Host,
    metrics: Mutex<Metrics>,
}

impl Services {
    pub fn new(model: &str, host: Host) -> Arc<Self> {
        Arc::new(Self {
            model: model.to_owned(),
            gate: OnceLock::new(),
            callers: Mutex::default(),
            modules: Mutex::default(),
            created: Mutex::default(),
            run_ahead: Arc::default(),
            host,
            metrics: Mutex::default(),
        })
    }

    pub(super) fn repository(&self) -> Result<Arc<Repository>> {
        self.host
            .0
            .get()
            .and_then(|it| it.upgrade())
            .ok_or_else(|| Error::unavailable("no server is running"))
    }

    pub(super) fn would_wait_for_itself(self: &Arc<Self>, model: &Model) -> bool {
        model.scheduler::<crate::plan::Serving>().is_some_and(|it| it.is_lone_instance_of(self))
            && !model.is_decoupled()
    }
}

impl Process {
    /// Waits for no model and no caller, or the messages behind this one would never be heard.
    pub(super) fn act(self: &Arc<Self>, number: u64, message: Message, frame: &Frame<'_>) {
        let (services, model) = (&self.services, &self.services.model);
        match message {
            Message::Respond(key, response, is_final) => {
                self.respond(key, response.map(|it| frame.response(it)), is_final)
            }
            Message::Forsake(key) => self.forsake(key),
            Message::Room(key) => self.await_room(number, key),
            Message::Backlog(key, byte_size) => {
                self.answer(number, |_| Ok(self.backlog(key, byte_size)))
            }
            Message::Overflow(key) => self.overflow(key),
            Message::Unpaced(key, byte_size) => self.overflow_if_full(key, byte_size),
            Message::Watch(key) => self.answer(number, |_| Ok(self.watch(key))),
            Message::Log(0, text) => tracing::info!("model '{model}': {text}"),
            Message::Log(1, text) => tracing::warn!("model '{model}': {text}"),
            Message::Log(2, text) => tracing::error!("model '{model}': {text}"),
            Message::Log(_, text) => tracing::debug!("model '{model}': {text}"),
            Message::ExpectReadiness(()) => self.life.lock().readiness = Readiness::Awaited,
            Message::Readiness(problem) => {
                self.life.lock().readiness = Readiness::Heard { at: Instant::now(), problem }
            }
            Message::Infer(name, version, is_stream, request) => {
                let request = frame.request(*request).and_then(|(request, tenant)| {
                    let inferred = || services.callers.lock().tenant_for(&request);
                    Ok(Request { tenant: tenant.map_or_else(inferred, Ok)?, ..request })
                });
                self.infer(number, (name, version), is_stream, request)
            }
            Message::Next(key) => self.next(number, key),
            Message::HangUp(key) => self.cancel_call(key),
            Message::Load(name, config, files) => {
                let overrides = frame.tensors(files).and_then(|files| overrides(config, files));
                self.change(number, name, |repository, name| repository.load(name, overrides?));
            }
            Message::Unload(name, with_steps) => {
                self.change(number, name, move |repository, name| {
                    repository.unload(name, with_steps)
                })
            }
            Message::IsReady(name, version) => self.answer(number, |_| {
                let model = services
                    .repository()?
                    .models()
                    .resolve_for_model(&name, version.try_into().ok());
                Ok(model.is_ok_and(|model| model.health().problem().is_none()))
            }),
            Message::Family(name, help, kind) => self.answer(number, |_| {
                let repository = services.repository()?;
                services.metrics.lock().family(
                    repository.models().custom_metrics(),
                    name,
                    help,
                    kind,
                )
            }),
            Message::Series(family, labels, buckets) => {
                self.answer(number, |_| services.metrics.lock().series(&family, labels, buckets))
            }
            Message::Record(series, replaces, value) => {
                _ = services.metrics.lock().record(series, replaces, &value)
            }
            Message::Read(series) => self.answer(number, |_| services.metrics.lock().read(series)),
            Message::Release(series) => services.metrics.lock().release(series),
            Message::Source(path) => self.answer(number, |_| services.modules.lock().source(&path)),
            Message::Created(path) => {
                let mut created = services.created.lock();
                if created.len() < MAX_CREATED_PATHS {
                    created.insert(path);
                }
            }
        }
    }

    /// On a thread of its own, of which each keeps one of the worker's waiting.
    fn change(
        self: &Arc<Self>,
        number: u64,
        name: String,
        change: impl FnOnce(&Repository, &str) -> Result<()> + Send + 'static,
    ) {
        let process = Arc::clone(self);
        let started = self.services.repository().and_then(|repository| {
            if name == self.services.model && repository.models().versions(&name).is_err() {
                return Err(Error::invalid(
                    "a model that is not served cannot load or unload itself",
                ));
            }
            threads::spawn("python-load", move || {
                let outcome = change(&repository, &name);
                process.answer(number, |_| outcome);
            })
        });
        if started.is_err() {
            self.answer(number, |_| started);
        }
    }
}

fn overrides(config: String, files: Vec<Named>) -> Result<Overrides> {
    let file = |Named { name, tensor }| match name.strip_prefix("file:") {
        Some(path) => Ok((path.to_owned(), tensor.buffer().to_bytes())),
        None => Err(Error::invalid(format!(
            "a file's key is 'file:' and its path, unlike {}",
            Quoted(&name)
        ))),
    };
    Ok(Overrides {
        config: Some(config).filter(|it| !it.is_empty()),
        files: files.into_iter().map(file).collect::<Result<_>>()?,
    })
}
