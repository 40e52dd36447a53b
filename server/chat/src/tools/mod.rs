//! The tools that a model may call, and the request's choice among them.

pub mod families;
mod format;
mod schema;
mod writer;

use despina_base::spelling;
use despina_tensor::{Error, Quoted, Result};
use serde_json::Value;

pub use self::{
    format::{ArgumentSyntax, CallFormat, CallIds, Literal, Piece, Placement, Strings, Tags},
    schema::{Case, JsonType, PathStep, Schema, ValueTypes},
    writer::{CallWriter, python_string},
};

/// A function that the caller offers to the model.
pub struct ToolFunction {
    pub name: String,
    /// The JSON schema of the arguments. It must be an object.
    pub parameters: Value,
    /// Whether the arguments must follow the schema even in a call that the request did not force.
    pub is_strict: bool,
}

/// The caller's rules for which tools the model calls.
pub struct ToolChoice {
    pub mode: ToolMode,
    /// The names of the only functions that may be called, or `None` to allow all.
    pub allowed_names: Option<Vec<String>>,
    /// Whether one answer may hold several calls.
    pub allows_parallel_calls: bool,
}

/// Whether the model calls a tool.
#[derive(Clone, Copy, PartialEq)]
pub enum ToolMode {
    /// The model sees the tools, but its answer is not searched for calls.
    None,
    /// The model decides.
    Auto,
    /// A grammar forces a call.
    Required,
}

/// The functions that an answer may call, once the tool choice has been applied.
pub struct ToolSet {
    pub(crate) functions: Vec<ToolFunction>,
    pub(crate) is_forced: bool,
    /// Whether the model sees more tools than it may call.
    pub(crate) is_restricted: bool,
    pub(crate) allows_parallel_calls: bool,
}

impl ToolSet {
    /// The most tools in one request.
    pub const MAX_TOOLS: usize = 512;

    /// Keeps the functions that `choice` allows, and refuses a choice that cannot be met.
    pub fn new(mut functions: Vec<ToolFunction>, choice: ToolChoice) -> Result<Self> {
        let offered_count = functions.len();
        if let Some(names) = &choice.allowed_names {
            let is_offered = |name: &str| functions.iter().any(|function| function.name == name);
            if let Some(absent) = names.iter().find(|name| !is_offered(name)) {
                let known = spelling::list(functions.iter().map(|function| function.name.as_str()));
                let problem = format!("names {}, but the tools are {known}", Quoted(absent));
                return Err(Error::invalid_field("tool_choice", problem));
            }
            functions.retain(|function| names.contains(&function.name));
        }
        match choice.mode {
            ToolMode::None => functions.clear(),
            ToolMode::Required if functions.is_empty() => {
                let problem = "is 'required', so 'tools' must have one";
                return Err(Error::invalid_field("tool_choice", problem));
            }
            ToolMode::Auto | ToolMode::Required => {}
        }
        Ok(Self {
            is_forced: choice.mode == ToolMode::Required,
            is_restricted: functions.len() < offered_count,
            allows_parallel_calls: choice.allows_parallel_calls,
            functions,
        })
    }

    /// Returns whether the grammar holds a function's arguments to its schema.
    pub(crate) fn enforces_schema_of(&self, function: &ToolFunction) -> bool {
        self.is_forced || function.is_strict
    }
}

impl ToolFunction {
    /// Returns the schema that a grammar holds the arguments to. Unless the caller's says otherwise, they
    /// are an object that has only the properties that the schema lists.
    pub(crate) fn arguments_schema(&self) -> Value {
        /// With any of these keywords, a schema may mean to allow properties that it does not list.
        const OPEN_KEYWORDS: [&str; 7] = [
            "additionalProperties",
            "patternProperties",
            "minProperties",
            "allOf",
            "anyOf",
            "oneOf",
            "$ref",
        ];
        let mut schema = self.parameters.clone();
        let is_listed = |name: &Value| {
            name.as_str().is_some_and(|name| schema["properties"].get(name).is_some())
        };
        let is_closed = OPEN_KEYWORDS.iter().all(|keyword| schema.get(keyword).is_none())
            && schema["required"].as_array().into_iter().flatten().all(is_listed);
        if is_closed {
            schema["additionalProperties"] = false.into();
        }
        if schema["type"].is_null() {
            schema["type"] = "object".into();
        }
        schema
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn function(name: &str, parameters: Value) -> ToolFunction {
        ToolFunction { name: name.to_owned(), parameters, is_strict: true }
    }

    fn choose(mode: ToolMode, allowed: Option<&[&str]>) -> Result<ToolSet> {
        let allowed_names = allowed.map(|names| names.iter().map(|&name| name.into()).collect());
        let functions = vec![function("f", json!({})), function("g", json!({}))];
        ToolSet::new(functions, ToolChoice { mode, allowed_names, allows_parallel_calls: true })
    }

    #[test]
    fn a_choice_restricts_the_functions() {
        let all = choose(ToolMode::Auto, None).unwrap();
        assert_eq!((all.functions.len(), all.is_restricted, all.is_forced), (2, false, false));
        let one = choose(ToolMode::Required, Some(&["g"])).unwrap();
        assert_eq!((&*one.functions[0].name, one.is_restricted, one.is_forced), ("g", true, true));
        assert!(choose(ToolMode::None, None).unwrap().functions.is_empty());
    }

    #[test]
    fn a_choice_that_cannot_be_met_is_refused() {
        for allowed in [&["h"][..], &[]] {
            let error = choose(ToolMode::Required, Some(allowed)).err().unwrap();
            assert_eq!(error.field(), Some("tool_choice"));
        }
    }

    #[test]
    fn arguments_are_closed_unless_the_schema_needs_more() {
        let enforced = |schema| function("f", schema).arguments_schema();
        let closed = json!({"additionalProperties": false, "type": "object"});
        assert_eq!(enforced(json!({})), closed);
        let open = json!({"required": ["unlisted"], "type": "object"});
        assert_eq!(enforced(open.clone()), open);
    }
}
