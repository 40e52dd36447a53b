//! Finds the model that a request names, and lists those that it could.

use std::sync::Arc;

use despina_core::{Model, spelling};
use despina_tensor::{Error, ErrorKind, Quoted};
use despina_text::{Fault, Fields, Language};
use serde_json::{Value, json};

use crate::Shared;

pub struct Speaker {
    pub model: Arc<Model>,
    pub language: Arc<Language>,
    /// As the request spelt it.
    pub name: String,
}

pub fn list(shared: &Shared) -> Value {
    json!({"object": "list", "data": Vec::from_iter(all(shared).iter().map(|one| describe(shared, one)))})
}

pub fn retrieve(shared: &Shared, name: &str) -> Result<Value, Fault> {
    Ok(describe(shared, &find(shared, name)?))
}

pub fn named(shared: &Shared, fields: &mut Fields) -> Result<Speaker, Fault> {
    match fields.text("model")? {
        Some(name) => find(shared, &name),
        None => Err(Fault::new("model", format_args!("is required; {}", choices(shared)))),
    }
}

/// For the routes on which a server's only language model need not be named.
pub fn named_or_only(shared: &Shared, fields: &mut Fields) -> Result<Speaker, Fault> {
    match <[Speaker; 1]>::try_from(all(shared)) {
        Ok([only]) if fields.peek("model").is_none() => Ok(only),
        _ => named(shared, fields),
    }
}

fn find(shared: &Shared, name: &str) -> Result<Speaker, Fault> {
    let fault = |error, code| Fault { error, field: Some("model".to_owned()), code };
    let has_alias = |one: &Speaker| one.language.aliases.iter().any(|alias| alias == name);
    let model = match shared.models.resolve(name, None) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let found = all(shared).into_iter().find(has_alias);
            found.ok_or_else(|| fault(error, Some("model_not_found")))?.model
        }
        outcome => outcome?,
    };
    let language = model.attachment().ok_or_else(|| {
        let problem = format!("model {} does not generate text; {}", Quoted(name), choices(shared));
        fault(Error::invalid(problem), None)
    })?;
    Ok(Speaker { model, language, name: name.to_owned() })
}

/// The highest version of each language model.
fn all(shared: &Shared) -> Vec<Speaker> {
    let mut models = shared.models.all();
    models.reverse();
    models.dedup_by(|lower, higher| lower.name() == higher.name());
    let speaker = |model: Arc<Model>| {
        Some(Speaker { language: model.attachment()?, name: model.name().to_string(), model })
    };
    models.into_iter().rev().filter_map(speaker).collect()
}

fn choices(shared: &Shared) -> String {
    format!(
        "the language models are {}",
        spelling::list(all(shared).iter().map(|one| one.name.as_str()))
    )
}

fn describe(shared: &Shared, one: &Speaker) -> Value {
    json!({
        "id": one.name, "object": "model", "created": shared.started, "owned_by": "despina",
        "max_model_len": one.language.context,
    })
}
