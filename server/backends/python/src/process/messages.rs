//! The messages that a worker process may send at any time, and what the server does with each.

use std::{path::PathBuf, sync::Arc, time::Instant};

use despina_base::threads;
use despina_core::{
    NamedTensor, Request,
    metrics::custom::Labels,
    repository::{Overrides, Repository},
};
use despina_tensor::{Error, Quoted, Result};
use serde::Deserialize;

use super::{
    MessageId, RequestKey, WorkerProcess, bls::BlsTarget, metrics::SeriesId, readiness::Readiness,
};
use crate::wire::{ReceivedFrame, WireRequest, WireResponse, WireTensor};

/// A message from a worker process. On the wire it is `{"variant_name": value}`, and named fields
/// are an array in the order in which they are declared here.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum WorkerMessage {
    /// A response sender sends a response, the final flag, or both.
    Respond { key: RequestKey, response: Option<WireResponse>, is_final: bool },
    /// A response sender was garbage-collected without having sent the final flag.
    Dropped(RequestKey),
    /// Asks for an answer once the request's caller has read enough.
    Room(RequestKey),
    /// Asks for a `BacklogReport` on a request that is about to send `byte_size` more.
    Backlog { key: RequestKey, byte_size: usize },
    /// The request is at its limit of unread bytes, and is holding up other requests.
    Overflow(RequestKey),
    /// A response sender that cannot wait, as in a finaliser, is about to send `byte_size` more.
    NoWait { key: RequestKey, byte_size: usize },
    /// Asks whether the request is cancelled, and to be told if it is cancelled later.
    Watch(RequestKey),

    /// Starts a BLS request. A negative `version` lets the server choose.
    Infer { model_name: String, version: i64, is_stream: bool, request: Box<WireRequest> },
    /// Asks for the next response to the BLS request that the given message began.
    Next(MessageId),
    /// Cancels the BLS request that the given message began.
    Cancel(MessageId),

    /// `pb_utils.load_model`. An empty `config` keeps the model's own.
    Load { model_name: String, config: String, files: Vec<WireTensor> },
    /// `pb_utils.unload_model`.
    Unload { model_name: String, unload_dependents: bool },
    /// `pb_utils.is_model_ready`.
    IsReady { model_name: String, version: i64 },

    /// Creates a `MetricFamily`.
    Family { name: String, description: String, kind: u8 },
    /// Creates a `Metric`, and asks for its id.
    Series { family: String, labels: Labels, buckets: Option<Vec<f64>> },
    /// Adds to a metric or, with `replaces`, sets it.
    Record { series: SeriesId, replaces: bool, value: String },
    /// Asks for a metric's value.
    Read(SeriesId),
    /// A `Metric` object was garbage-collected.
    Release(SeriesId),

    /// A line for the log. `level` is one of `pb_utils.Logger`'s levels.
    Log { level: u8, text: String },
    /// The model has an `is_ready` method, which is about to be called for the first time.
    ExpectReadiness(()),
    /// Why the model is not ready, or `None` if its `is_ready` has returned `True`.
    Readiness(Option<String>),
    /// Asks for the source of a module from outside the model's folder.
    Source(PathBuf),
    /// The model is adding this file or folder to its own folder.
    Created(PathBuf),
}

impl WorkerProcess {
    /// Handles one message on the listener thread. It must not wait for a model or for a caller,
    /// since that would hold up every later message.
    pub(super) fn handle_message(
        self: &Arc<Self>,
        id: MessageId,
        message: WorkerMessage,
        frame: &ReceivedFrame<'_>,
    ) {
        let services = &self.services;
        match message {
            WorkerMessage::Respond { key, response, is_final } => {
                let response = response.map(|response| frame.decode_response(response));
                self.respond(key, response, is_final);
            }
            WorkerMessage::Dropped(key) => self.end_dropped_request(key),
            WorkerMessage::Room(key) => self.answer_when_room(id, key),
            WorkerMessage::Backlog { key, byte_size } => {
                self.answer(id, |_| Ok(self.backlog_report(key, byte_size)));
            }
            WorkerMessage::Overflow(key) => self.fail_with_overflow(key),
            WorkerMessage::NoWait { key, byte_size } => self.fail_if_at_limit(key, byte_size),
            WorkerMessage::Watch(key) => self.answer(id, |_| Ok(self.watch_for_cancellation(key))),

            WorkerMessage::Infer { model_name, version, is_stream, request } => {
                let target = BlsTarget { model_name, version: version.try_into().ok(), is_stream };
                self.start_bls_request(id, target, self.decode_bls_request(*request, frame));
            }
            WorkerMessage::Next(request_id) => self.answer_with_next_response(id, request_id),
            WorkerMessage::Cancel(request_id) => self.cancel_bls_request(request_id),

            WorkerMessage::Load { model_name, config, files } => {
                let overrides =
                    frame.decode_tensors(files).and_then(|files| load_overrides(config, files));
                self.change_repository(id, model_name, |repository, name| {
                    repository.load(name, overrides?)
                });
            }
            WorkerMessage::Unload { model_name, unload_dependents } => {
                self.change_repository(id, model_name, move |repository, name| {
                    repository.unload(name, unload_dependents)
                });
            }
            WorkerMessage::IsReady { model_name, version } => self.answer(id, |_| {
                let version = version.try_into().ok();
                let model = services.repository()?.models().resolve_for_model(&model_name, version);
                Ok(model.is_ok_and(|model| model.health().problem().is_none()))
            }),

            WorkerMessage::Family { name, description, kind } => self.answer(id, |_| {
                let repository = services.repository()?;
                let registry = repository.models().custom_metrics();
                services.metrics.lock().add_family(registry, name, description, kind)
            }),
            WorkerMessage::Series { family, labels, buckets } => {
                self.answer(id, |_| services.metrics.lock().add_series(&family, labels, buckets));
            }
            WorkerMessage::Record { series, replaces, value } => {
                services.metrics.lock().record(series, replaces, &value);
            }
            WorkerMessage::Read(series) => {
                self.answer(id, |_| services.metrics.lock().read(series));
            }
            WorkerMessage::Release(series) => services.metrics.lock().release(series),

            WorkerMessage::Log { level, text } => log(&services.model_name, level, &text),
            WorkerMessage::ExpectReadiness(()) => self.status.lock().readiness = Readiness::Pending,
            WorkerMessage::Readiness(problem) => {
                self.status.lock().readiness = Readiness::Reported { at: Instant::now(), problem };
            }
            WorkerMessage::Source(path) => {
                self.answer(id, |_| services.modules.lock().source(&path));
            }
            WorkerMessage::Created(path) => services.record_created_path(path),
        }
    }

    /// Decodes a BLS request, and gives it a tenant if the worker has named none.
    fn decode_bls_request(&self, wire: WireRequest, frame: &ReceivedFrame<'_>) -> Result<Request> {
        let (request, tenant) = frame.decode_request(wire)?;
        let tenant = match tenant {
            Some(tenant) => tenant,
            None => self.services.seen_tenants.lock().tenant_for(&request)?,
        };
        Ok(Request { tenant, ..request })
    }

    /// Loads or unloads a model on a new thread, and then answers message `id`. The number of such
    /// threads is bounded by the worker's own, since each keeps one of those waiting.
    fn change_repository(
        self: &Arc<Self>,
        id: MessageId,
        model_name: String,
        change: impl FnOnce(&Repository, &str) -> Result<()> + Send + 'static,
    ) {
        let process = Arc::clone(self);
        let started = self.services.repository().and_then(|repository| {
            let is_own_model = model_name == self.services.model_name;
            if is_own_model && repository.models().versions(&model_name).is_err() {
                return Err(Error::invalid(
                    "a model that is not served cannot load or unload itself",
                ));
            }
            threads::spawn("python-load", move || {
                let outcome = change(&repository, &model_name);
                process.answer(id, |_| outcome);
            })
        });
        if let Err(error) = started {
            self.answer_with_error(id, error);
        }
    }
}

fn log(model: &str, level: u8, text: &str) {
    match level {
        0 => tracing::info!("model '{model}': {text}"),
        1 => tracing::warn!("model '{model}': {text}"),
        2 => tracing::error!("model '{model}': {text}"),
        _ => tracing::debug!("model '{model}': {text}"),
    }
}

/// Converts the arguments of `load_model`. Each file arrives as a tensor named `file:PATH`.
fn load_overrides(config: String, files: Vec<NamedTensor>) -> Result<Overrides> {
    let path_and_bytes = |NamedTensor { name, tensor }| match name.strip_prefix("file:") {
        Some(path) => Ok((path.to_owned(), tensor.buffer().to_bytes())),
        None => Err(Error::invalid(format!(
            "a file's key is 'file:' and its path, unlike {}",
            Quoted(&name)
        ))),
    };
    Ok(Overrides {
        config: Some(config).filter(|config| !config.is_empty()),
        files: files.into_iter().map(path_and_bytes).collect::<Result<_>>()?,
    })
}
