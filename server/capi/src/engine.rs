//! The model, and what each call does to it and to its requests.

use std::{
    io,
    sync::Arc,
    thread::{self, JoinHandle},
};

use despina_llm::Threads;
use despina_openai::{Chat, Connector};
use despina_tensor::{Error, Result};
use despina_text::Fields;
use parking_lot::Mutex;

use crate::{config, requests::Requests};

/// As over HTTP.
const MAX_REQUEST_BYTES: usize = 16 << 20;

pub struct Engine {
    requests: Arc<Requests>,
    current: Mutex<Current>,
    /// Held for all of a reload or an unload, so that they take turns.
    model_threads: Mutex<Threads>,
    courier: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Clone, Default)]
struct Current {
    /// With its name.
    model: Option<Arc<(Connector, String)>>,
    resets: u64,
}

impl Engine {
    pub fn start(deliver: impl Fn(String) + Send + 'static) -> io::Result<Self> {
        let requests = Arc::<Requests>::default();
        let own = Arc::clone(&requests);
        let courier = thread::Builder::new()
            .name("despina-chunks".to_owned())
            .spawn(move || own.deliver(deliver))?;
        Ok(Self {
            requests,
            current: Mutex::default(),
            model_threads: Mutex::default(),
            courier: Mutex::new(Some(courier)),
        })
    }

    pub fn reload(&self, json: &[u8]) -> Result<()> {
        let threads = self.model_threads.lock();
        self.requests.check_open()?;
        let (models, name) = config::load(json, &threads)?;
        self.current.lock().model = Some(Arc::new((Connector::new(models), name)));
        Ok(())
    }

    pub fn unload(&self) -> Result<()> {
        let threads = self.model_threads.lock();
        // In this order, a request either finds no model or is among those that are ended.
        self.current.lock().model = None;
        self.requests.end_all();
        threads.join();
        Ok(())
    }

    pub fn reset(&self) -> Result<()> {
        self.current.lock().resets += 1;
        self.requests.end_all();
        Ok(())
    }

    pub fn abort(&self, id: &str) {
        self.requests.end(id);
    }

    pub fn chat(&self, json: &[u8], id: &str) -> Result<()> {
        let place = self.requests.reserve(id)?;
        let current = self.current.lock().clone();
        let name = current.model.as_ref().map_or("", |model| &model.1);
        place.fill(name, current.chat(json, id, || self.requests.is_ended(id)))
    }

    pub fn close(&self) {
        self.requests.close();
        let _ = self.unload();
        let courier = self.courier.lock().take();
        if let Some(courier) = courier.filter(|it| it.thread().id() != thread::current().id()) {
            let _ = courier.join();
        }
    }
}

impl Current {
    fn chat(&self, json: &[u8], id: &str, is_ended: impl Fn() -> bool) -> Result<Chat> {
        if json.len() > MAX_REQUEST_BYTES {
            let size = json.len();
            return Err(Error::invalid(format!(
                "request_json has {size} bytes, over the limit of {MAX_REQUEST_BYTES}"
            )));
        }
        let mut fields = Fields::parse_request("request_json", json, None)?;
        let model = self
            .model
            .as_ref()
            .ok_or_else(|| Error::not_found("no model is loaded; call despina_engine_reload"))?;
        if fields.peek("model").is_none() {
            fields.set("model", model.1.as_str().into());
        }
        if self.resets > 0 {
            let salt = fields.text("cache_salt")?.unwrap_or_default();
            fields.set("cache_salt", format!("{}\0{salt}", self.resets).into());
        }
        model.0.chat(id, fields, is_ended)
    }
}
