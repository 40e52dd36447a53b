//! The engine behind the C functions: its model, and what each call does to the model and to the
//! open requests.

use std::{
    io,
    sync::Arc,
    thread::{self, JoinHandle},
};

use despina_llm::ModelThreads;
use despina_openai::{ChatChunks, InProcessChat};
use despina_tensor::{Error, Result};
use despina_text::Fields;
use parking_lot::Mutex;

use crate::{config, requests::OpenRequests};

/// The limit on a request's JSON, which is the same as over HTTP.
const MAX_REQUEST_BYTES: usize = 16 << 20;

/// One model at most, its open requests, and the thread that delivers their chunks.
pub struct ChatEngine {
    requests: Arc<OpenRequests>,
    state: Mutex<EngineState>,
    /// The threads of every model that has been loaded. The lock is held for all of a reload or an
    /// unload, so that those take turns.
    model_threads: Mutex<ModelThreads>,
    delivery_thread: Mutex<Option<JoinHandle<()>>>,
}

/// What a new request needs. Each request takes a copy, so that it holds no lock while it starts.
#[derive(Clone, Default)]
struct EngineState {
    model: Option<Arc<EngineModel>>,
    /// The number of resets so far, which salts the prefix cache.
    reset_count: u64,
}

struct EngineModel {
    chat: InProcessChat,
    name: String,
}

impl ChatEngine {
    /// Starts an engine with no model. `deliver` is called with each JSON array of chunks.
    pub fn start(deliver: impl Fn(String) + Send + 'static) -> io::Result<Self> {
        let requests = Arc::<OpenRequests>::default();
        let thread_requests = Arc::clone(&requests);
        let delivery_thread = thread::Builder::new()
            .name("despina-chunks".to_owned())
            .spawn(move || thread_requests.deliver(deliver))?;
        Ok(Self {
            requests,
            state: Mutex::default(),
            model_threads: Mutex::default(),
            delivery_thread: Mutex::new(Some(delivery_thread)),
        })
    }

    /// Loads a model, which replaces the old one only once it is ready.
    pub fn reload(&self, json: &[u8]) -> Result<()> {
        let threads = self.model_threads.lock();
        self.requests.check_open()?;
        let (models, name) = config::load(json, &threads)?;
        let model = EngineModel { chat: InProcessChat::new(models), name };
        self.state.lock().model = Some(Arc::new(model));
        Ok(())
    }

    /// Ends every request, and waits until the model's threads have freed it.
    pub fn unload(&self) -> Result<()> {
        let threads = self.model_threads.lock();
        // In this order, a new request either finds no model or is among those that are ended.
        self.state.lock().model = None;
        self.requests.end_all();
        threads.join();
        Ok(())
    }

    /// Ends every request, and keeps later ones from finding earlier prompts in the prefix cache.
    pub fn reset(&self) -> Result<()> {
        self.state.lock().reset_count += 1;
        self.requests.end_all();
        Ok(())
    }

    pub fn abort(&self, id: &str) {
        self.requests.end(id);
    }

    /// Starts a chat completion. Once `id` has been accepted, the request gets its last chunk even if
    /// it is refused.
    pub fn chat(&self, json: &[u8], id: &str) -> Result<()> {
        let reservation = self.requests.reserve(id)?;
        let state = self.state.lock().clone();
        let model_name = state.model.as_ref().map_or("", |model| &model.name);
        let outcome = state.start_chat(json, id, || self.requests.was_ended_while_starting(id));
        reservation.fill(model_name, outcome)
    }

    /// Ends every request, frees the model, and waits for the last chunks to be delivered.
    pub fn close(&self) {
        self.requests.close();
        let _ = self.unload();
        let delivery_thread = self.delivery_thread.lock().take();
        // The callback may free the engine, and its thread cannot wait for itself.
        if let Some(handle) = delivery_thread
            && handle.thread().id() != thread::current().id()
        {
            let _ = handle.join();
        }
    }
}

impl EngineState {
    fn start_chat(&self, json: &[u8], id: &str, is_ended: impl Fn() -> bool) -> Result<ChatChunks> {
        if json.len() > MAX_REQUEST_BYTES {
            let size = json.len();
            return Err(Error::invalid(format!(
                "request_json has {size} bytes, over the limit of {MAX_REQUEST_BYTES}"
            )));
        }
        let mut fields = Fields::parse_request("request_json", json, None)?;
        let Some(model) = &self.model else {
            let error = Error::not_found("no model is loaded");
            return Err(error.with_advice("call despina_engine_reload"));
        };
        if fields.peek("model").is_none() {
            fields.set("model", model.name.as_str().into());
        }
        if self.reset_count > 0 {
            let salt = fields.text("cache_salt")?.unwrap_or_default();
            fields.set("cache_salt", format!("{}\0{salt}", self.reset_count).into());
        }
        model.chat.start(id, fields, is_ended)
    }
}
