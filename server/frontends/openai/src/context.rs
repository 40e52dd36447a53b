//! What a codec needs, besides the body, in order to read a request.

use std::sync::Arc;

use despina_base::{Tenant, spelling};
use despina_chat::{ChatModel, Sandbox, WarningLog};
use despina_core::{Model, Models};
use despina_tensor::{Error, Quoted, Result};
use despina_text::Fields;

use crate::models::{Capability, ModelCatalog};

/// These fields label a request, or ask for what is always so. No answer could depend on them.
const HARMLESS_FIELDS: [&str; 6] = [
    "user",
    "metadata",
    "safety_identifier",
    "service_tier",
    "prompt_cache_key",
    "include_obfuscation",
];

/// The state that all requests share.
pub struct ApiState {
    pub catalog: ModelCatalog,
    /// The sandbox for a request's own chat template, or `None` if a request may not bring one.
    pub sandbox: Option<Sandbox>,
    pub warnings: WarningLog,
}

impl ApiState {
    pub fn new(models: Arc<Models>, sandbox: Option<Sandbox>) -> Self {
        Self { catalog: ModelCatalog::new(models), sandbox, warnings: WarningLog::default() }
    }
}

/// The context in which one request is decoded.
pub struct DecodeContext {
    pub state: Arc<ApiState>,
    pub tenant: Tenant,
    /// In on-demand mode, the model that the body names. It is loaded before the body is parsed.
    pub loaded_model: Option<Arc<Model>>,
}

impl DecodeContext {
    /// Takes the field `model`, and returns that model with its name as the request spelt it.
    pub fn model(&self, fields: &mut Fields, needed: Capability) -> Result<(Arc<Model>, String)> {
        let catalog = &self.state.catalog;
        let Some(name) = fields.text("model")? else {
            let error = Error::invalid_field("model", "is required");
            return Err(error.with_advice(catalog.alternatives(needed)));
        };
        let model = match &self.loaded_model {
            Some(model) => Arc::clone(model),
            None => catalog.resolve(&name)?,
        };
        if !needed.is_offered_by(&model) {
            return Err(catalog.incapable(&name, needed));
        }
        Ok((model, name))
    }

    /// Takes the field `model`, which must name a language model.
    pub fn chat_model(&self, fields: &mut Fields) -> Result<ChatModel> {
        let (model, name) = self.model(fields, Capability::Generate)?;
        let language = Arc::clone(model.language().expect("its capability was checked"));
        Ok(ChatModel { model, language, name })
    }

    /// Does the same as [`Self::chat_model`], but a server's only language model need not be named.
    pub fn chat_model_or_default(&self, fields: &mut Fields) -> Result<ChatModel> {
        if fields.peek("model").is_none()
            && let [only] = &self.state.catalog.capable_of(Capability::Generate)[..]
        {
            fields.set("model", only.name().as_str().into());
        }
        self.chat_model(fields)
    }

    /// Warns of each field that nothing has taken. This only warns, since clients add fields all
    /// the time. `foreign_options` refuses the fields that are known to change an answer.
    pub fn warn_of_unknown(&self, fields: &Fields) {
        let unknown = fields.unknown().filter(|name| !HARMLESS_FIELDS.contains(name));
        for name in unknown.take(WarningLog::MAX_WARNINGS) {
            let advice = match spelling::nearest(name, fields.known()) {
                Some(meant) => format!("; did you mean '{meant}'?"),
                None => String::new(),
            };
            self.state.warnings.warn_once(format!(
                "a request's field {} is not supported, and has no effect{advice}",
                Quoted(name)
            ));
        }
    }
}
