//! Finds the model that a request names, and describes models for `/v1/models`.

use std::sync::Arc;

use despina_base::spelling;
use despina_core::{CallContext, Model, Models};
use despina_tensor::{Error, ErrorCode, ErrorKind, Quoted, Result};
use despina_text::encoding::EncoderPurpose;
use serde_json::{Value, json};

use crate::json_text::unix_seconds;

/// The server's models, as this API sees them: only the highest version of each, under its own name
/// and its aliases.
pub struct ModelCatalog {
    models: Arc<Models>,
    /// The time at which the server started, which is given as each model's `created`.
    started: u64,
}

/// What an endpoint needs a model to be able to do.
#[derive(Clone, Copy)]
pub enum Capability {
    Generate,
    Embed,
    /// Score a document for a query, which an embedding model does by comparing their vectors.
    Score,
}

impl Capability {
    pub fn is_offered_by(self, model: &Model) -> bool {
        match self {
            Self::Generate => model.language().is_some(),
            Self::Embed => {
                model.encoding().is_some_and(|encoding| encoding.purpose == EncoderPurpose::Embeds)
            }
            Self::Score => model.encoding().is_some(),
        }
    }

    fn verb(self) -> &'static str {
        match self {
            Self::Generate => "generate text",
            Self::Embed => "make embeddings",
            Self::Score => "score documents",
        }
    }

    fn kinds_of_model(self) -> &'static str {
        match self {
            Self::Generate => "language models",
            Self::Embed => "embedding models",
            Self::Score => "cross-encoders and embedding models",
        }
    }
}

impl ModelCatalog {
    pub fn new(models: Arc<Models>) -> Self {
        Self { models, started: unix_seconds() }
    }

    pub fn loads_on_demand(&self) -> bool {
        self.models.is_on_demand()
    }

    /// Returns the model with this name or alias, and first waits for it where models load on demand.
    /// `byte_size` is the memory that the caller holds meanwhile.
    ///
    /// [`Models::get`] would not do here. It lets go of a model that was loaded by its alias, which
    /// could be evicted before the alias is resolved. It also still finds a model while the server
    /// stops, for the sake of sequences, which this API does not have.
    pub async fn get(
        &self,
        name: &str,
        byte_size: usize,
        context: &CallContext,
    ) -> Result<Arc<Model>> {
        match self.models.ensure_loaded(name, byte_size, context).await {
            Ok(_keeps_it_loaded) => self.resolve(name),
            Err(error) => self.resolve_alias(name, error),
        }
    }

    /// Returns the loaded model with this name or alias.
    pub fn resolve(&self, name: &str) -> Result<Arc<Model>> {
        self.models.resolve(name, None).or_else(|error| self.resolve_alias(name, error))
    }

    /// Looks for a model that has `name` as an alias, if `error` says that none has it as its name.
    fn resolve_alias(&self, name: &str, error: Error) -> Result<Arc<Model>> {
        if error.kind() != ErrorKind::NotFound {
            return Err(error);
        }
        let has_alias = |model: &Arc<Model>| {
            model.text().is_some_and(|text| text.aliases().iter().any(|alias| alias == name))
        };
        let found = self.highest_versions().into_iter().find(has_alias);
        found.ok_or_else(|| error.with_field("model").with_code(ErrorCode::ModelNotFound))
    }

    pub fn capable_of(&self, capability: Capability) -> Vec<Arc<Model>> {
        let mut models = self.highest_versions();
        models.retain(|model| capability.is_offered_by(model));
        models
    }

    /// Returns the advice that lists the models with a capability.
    pub fn alternatives(&self, capability: Capability) -> String {
        let models = self.capable_of(capability);
        let names = spelling::list(models.iter().map(|model| model.name().as_str()));
        format!("the {} are {names}", capability.kinds_of_model())
    }

    /// Returns the error for a model that lacks a capability.
    pub fn incapable(&self, name: &str, capability: Capability) -> Error {
        let error =
            Error::invalid(format!("model {} does not {}", Quoted(name), capability.verb()));
        error.with_advice(self.alternatives(capability)).with_field("model")
    }

    /// Returns the body of `/v1/models`: the text models that are loaded, or would be on demand.
    pub fn list(&self) -> Value {
        let models = self.highest_versions();
        let loaded = models.iter().filter_map(|model| self.loaded_object(model, model.name()));
        let loadable = self.models.loadable_text_models();
        let loadable = loadable.iter().map(|name| self.object(name));
        json!({"object": "list", "data": loaded.chain(loadable).collect::<Vec<_>>()})
    }

    /// Returns the body of `/v1/models/NAME`.
    pub fn describe(&self, model: &Model, name: &str) -> Result<Value> {
        self.loaded_object(model, name).ok_or_else(|| self.incapable(name, Capability::Generate))
    }

    /// Returns OpenAI's model object with the length of the context, or `None` for a tensor model.
    fn loaded_object(&self, model: &Model, name: &str) -> Option<Value> {
        let context = model.text()?.context();
        let mut object = self.object(name);
        object["max_model_len"] = context.into();
        Some(object)
    }

    fn object(&self, name: &str) -> Value {
        json!({"id": name, "object": "model", "created": self.started, "owned_by": "despina"})
    }

    fn highest_versions(&self) -> Vec<Arc<Model>> {
        // The models are sorted by name and then version, and `dedup_by` keeps the first of a run.
        let mut models = self.models.all();
        models.reverse();
        models.dedup_by(|lower, higher| lower.name() == higher.name());
        models.reverse();
        models
    }
}
