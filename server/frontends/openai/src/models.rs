//! Finds the model that a request names, and lists those that it could.

use std::sync::Arc;

use despina_core::CallContext;
use despina_core::{Model, spelling};
use despina_tensor::{Error, ErrorCode, ErrorKind, Quoted, Result};
use despina_text::{Encoding, Fields, Language, encoding::Purpose};
use serde_json::{Value, json};

use crate::Shared;

pub struct Speaker {
    pub model: Arc<Model>,
    pub language: Arc<Language>,
    /// As the request spelt it.
    pub name: String,
}

pub struct Encoder {
    pub model: Arc<Model>,
    pub encoding: Arc<Encoding>,
    pub name: String,
}

/// What a route needs of a model.
#[derive(Clone, Copy)]
enum Skill {
    Generate,
    Embed,
    Score,
}

impl Skill {
    fn is_had_by(self, model: &Model) -> bool {
        match (self, model.encoding()) {
            (Self::Generate, _) => model.language().is_some(),
            (Self::Embed, encoding) => encoding.is_some_and(|it| it.purpose == Purpose::Embeds),
            (Self::Score, encoding) => encoding.is_some(),
        }
    }

    /// The verb, and the models that have it.
    fn words(self) -> [&'static str; 2] {
        match self {
            Self::Generate => ["generate text", "language models"],
            Self::Embed => ["make embeddings", "embedding models"],
            Self::Score => ["score documents", "cross-encoders and embedding models"],
        }
    }

    fn choices(self, shared: &Shared) -> String {
        let able = Vec::from_iter(all(shared).into_iter().filter(|model| self.is_had_by(model)));
        format!(
            "the {} are {}",
            self.words()[1],
            spelling::list(able.iter().map(|model| model.name().as_str()))
        )
    }
}

pub fn list(shared: &Shared) -> Value {
    let all = all(shared);
    let loaded = all.iter().filter_map(|one| describe(shared, one, one.name()));
    let dormant = shared.models.loadable_text_models().into_iter().map(|name| card(shared, &name));
    json!({"object": "list", "data": Vec::from_iter(loaded.chain(dormant))})
}

/// Where models load on demand, waits for this one, and keeps it while the result is held.
pub async fn ensure_loaded(
    shared: &Shared,
    name: &str,
    byte_size: usize,
    context: &CallContext,
) -> Result<Option<Arc<Model>>> {
    match shared.models.ensure_loaded(name, byte_size, context).await {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            by_alias(shared, name, error).map(Some)
        }
        outcome => Ok(outcome?),
    }
}

pub fn retrieve(shared: &Shared, name: &str) -> Result<Value> {
    describe(shared, &*resolve(shared, name)?, name)
        .ok_or_else(|| lacks(shared, name, Skill::Generate))
}

pub fn named(shared: &Shared, fields: &mut Fields) -> Result<Speaker> {
    let (model, name) = find(shared, fields, Skill::Generate)?;
    Ok(Speaker { language: model.language().cloned().expect("it has the skill"), model, name })
}

/// For the routes on which a server's only language model need not be named.
pub fn named_or_only(shared: &Shared, fields: &mut Fields) -> Result<Speaker> {
    let able =
        Vec::from_iter(all(shared).into_iter().filter(|model| Skill::Generate.is_had_by(model)));
    if let ([only], None) = (&able[..], fields.peek("model")) {
        fields.set("model", only.name().as_str().into());
    }
    named(shared, fields)
}

pub fn encoder(shared: &Shared, fields: &mut Fields, must_embed: bool) -> Result<Encoder> {
    let (model, name) = find(shared, fields, if must_embed { Skill::Embed } else { Skill::Score })?;
    Ok(Encoder { encoding: model.encoding().cloned().expect("it has the skill"), model, name })
}

fn find(shared: &Shared, fields: &mut Fields, skill: Skill) -> Result<(Arc<Model>, String)> {
    let missing =
        || Error::invalid_field("model", format_args!("is required; {}", skill.choices(shared)));
    let name = fields.text("model")?.ok_or_else(missing)?;
    let model = resolve(shared, &name)?;
    if skill.is_had_by(&model) { Ok((model, name)) } else { Err(lacks(shared, &name, skill)) }
}

fn lacks(shared: &Shared, name: &str, skill: Skill) -> Error {
    let problem =
        format!("model {} does not {}; {}", Quoted(name), skill.words()[0], skill.choices(shared));
    Error::invalid(problem).with_field("model")
}

fn resolve(shared: &Shared, name: &str) -> Result<Arc<Model>> {
    match shared.models.resolve(name, None) {
        Err(error) if error.kind() == ErrorKind::NotFound => by_alias(shared, name, error),
        outcome => Ok(outcome?),
    }
}

/// `error` is why no model has that name.
fn by_alias(shared: &Shared, name: &str, error: Error) -> Result<Arc<Model>> {
    let has_alias = |model: &Arc<Model>| {
        facts(model).is_some_and(|(_, aliases)| aliases.iter().any(|alias| alias == name))
    };
    let error = error.with_field("model").with_code(ErrorCode::ModelNotFound);
    all(shared).into_iter().find(has_alias).ok_or(error)
}

/// The highest version of each model.
fn all(shared: &Shared) -> Vec<Arc<Model>> {
    let mut models = shared.models.all();
    models.reverse();
    models.dedup_by(|lower, higher| lower.name() == higher.name());
    models.reverse();
    models
}

/// The context and the other names of a model that this API can speak for.
fn facts(model: &Model) -> Option<(usize, Vec<String>)> {
    model.text().map(|text| (text.context(), text.aliases().to_vec()))
}

fn describe(shared: &Shared, model: &Model, name: &str) -> Option<Value> {
    let mut card = card(shared, name);
    card["max_model_len"] = facts(model)?.0.into();
    Some(card)
}

fn card(shared: &Shared, name: &str) -> Value {
    json!({"id": name, "object": "model", "created": shared.started, "owned_by": "despina"})
}
