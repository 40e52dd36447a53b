//! What a chat's answer may hold besides prose: reasoning, calls of the request's tools, or JSON.

mod format;
mod grammar;

use despina_core::spelling;
use despina_tensor::{Error, ErrorCode, Quoted, Result};
use despina_text::mismatch;
use despina_text::{Constraint, Fields};
use serde_json::{Value, json};

pub use self::{format::Format, grammar::constrain};
use crate::parser::THINK;

const MAX_TOOLS: usize = 512;

/// How to read an answer.
pub struct Outline {
    /// `None` if no call is looked for.
    pub format: Option<Format>,
    pub names: Vec<String>,
    pub is_single: bool,
    /// The answer is JSON or calls, so a marker inside the JSON begins none.
    pub is_either: bool,
    pub reasoning: Reasoning,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Reasoning {
    None,
    Possible,
    /// The prompt ends inside the block.
    Begun,
}

impl Reasoning {
    pub fn after(prompt: &str, can_reason: bool) -> Self {
        match prompt.trim_end() {
            end if can_reason && end.ends_with(THINK[0]) => Self::Begun,
            end if can_reason && !end.ends_with(THINK[1]) => Self::Possible,
            _ => Self::None,
        }
    }
}

pub struct Tools {
    /// Those that may be called.
    pub functions: Vec<Function>,
    pub is_forced: bool,
    /// The model sees more tools than it may call.
    pub is_narrowed: bool,
    pub is_single: bool,
}

pub struct Function {
    pub name: String,
    parameters: Value,
    pub is_strict: bool,
}

impl Tools {
    /// Leaves `tools` for the template.
    pub fn read(fields: &mut Fields) -> Result<Self> {
        let listed = fields.peek("tools").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
        if listed.len() > MAX_TOOLS {
            return Err(Error::invalid_field(
                "tools",
                format_args!("has {}, over the limit of {MAX_TOOLS}", listed.len()),
            ));
        }
        let functions = listed
            .iter()
            .enumerate()
            .map(|(at, tool)| Function::read(&format!("tools[{at}]"), tool));
        let mut functions = functions.collect::<Result<Vec<_>, _>>()?;
        let mut is_single = fields.flag("parallel_tool_calls")? == Some(false);
        let choice = fields.take("tool_choice").unwrap_or("auto".into());
        let allowed = choice.get("allowed_tools").unwrap_or(&choice);
        let (mode, chosen) = match choice["type"].as_str() {
            Some("function") => (&json!("required"), Some(std::slice::from_ref(&choice))),
            Some("allowed_tools") => {
                (&allowed["mode"], allowed["tools"].as_array().map(Vec::as_slice))
            }
            _ => (&choice, None),
        };
        let seen = functions.len();
        if let Some(chosen) = chosen {
            // The Responses API has the name one level up.
            let name = |one: &Value| {
                one.get("function").unwrap_or(one)["name"].as_str().unwrap_or_default().to_owned()
            };
            let names = Vec::from_iter(chosen.iter().map(name));
            if let Some(absent) =
                names.iter().find(|name| functions.iter().all(|it| it.name != **name))
            {
                let known = spelling::list(functions.iter().map(|function| function.name.as_str()));
                return Err(Error::invalid_field(
                    "tool_choice",
                    format_args!("names {}, but the tools are {known}", Quoted(absent)),
                ));
            }
            functions.retain(|function| names.contains(&function.name));
            is_single |= choice["type"] == "function";
        }
        match mode.as_str() {
            Some("none") => functions.clear(),
            Some("required") if functions.is_empty() => {
                return Err(Error::invalid_field(
                    "tool_choice",
                    "is 'required', so 'tools' must have one",
                ));
            }
            Some("auto" | "required") => {}
            _ => {
                return Err(mismatch(
                    "tool_choice",
                    "none, auto, required, or an object that names a function",
                    mode,
                ));
            }
        }
        let is_narrowed = functions.len() < seen;
        Ok(Self { functions, is_forced: mode == "required", is_narrowed, is_single })
    }
}

impl Function {
    fn read(path: &str, tool: &Value) -> Result<Self> {
        if !tool.is_object() {
            return Err(mismatch(path, "an object", tool));
        } else if let Some(kind) = tool["type"].as_str().filter(|kind| *kind != "function") {
            let error = Error::invalid_field(
                path,
                format_args!(
                    "has type {}, which is not supported; only 'function' is",
                    Quoted(kind)
                ),
            );
            return Err(error.with_code(ErrorCode::UnsupportedParameter));
        }
        let Value::String(name) = &tool["function"]["name"] else {
            return Err(mismatch(
                &format!("{path}.function.name"),
                "a string",
                &tool["function"]["name"],
            ));
        };
        let parameters = match &tool["function"]["parameters"] {
            _ if name.is_empty() => {
                return Err(Error::invalid_field(&format!("{path}.function.name"), "is empty"));
            }
            Value::Null => json!({}),
            schema @ Value::Object(_) => schema.clone(),
            other => {
                return Err(mismatch(
                    &format!("{path}.function.parameters"),
                    "a JSON schema",
                    other,
                ));
            }
        };
        let is_strict = tool["function"]["strict"] == true;
        Ok(Self { name: name.clone(), parameters, is_strict })
    }

    /// Arguments are an object, and have no names but those that the schema gives.
    fn schema(&self) -> Constraint {
        let mut schema = self.parameters.clone();
        let is_listed = |name: &Value| {
            name.as_str().is_some_and(|name| schema["properties"].get(name).is_some())
        };
        let others = [
            "additionalProperties",
            "patternProperties",
            "minProperties",
            "allOf",
            "anyOf",
            "oneOf",
            "$ref",
        ];
        let is_closed = others.iter().all(|key| schema.get(key).is_none())
            && schema["required"].as_array().into_iter().flatten().all(is_listed);
        if is_closed {
            schema["additionalProperties"] = false.into();
        }
        if schema["type"].is_null() {
            schema["type"] = "object".into();
        }
        if self.is_strict { Constraint::Json(schema) } else { Constraint::Json(schema).lenient() }
    }
}

/// Takes a request's one constraint, with the name of its field.
pub fn read_constraint(fields: &mut Fields) -> Result<Option<(String, Constraint)>> {
    const NAME: &str = "response_format";
    let mut format = fields.object(NAME)?.map(Value::Object).unwrap_or(json!({"type": "text"}));
    let own = match format["type"].as_str() {
        Some("text") => None,
        // llama-server takes a schema here.
        Some("json_object") => {
            Constraint::schema(format["schema"].take()).or(Some(Constraint::any_object()))
        }
        Some("json_schema") => {
            let schema = &format["json_schema"]["schema"];
            let mismatch =
                || mismatch("response_format.json_schema.schema", "a JSON schema", schema);
            Some(Constraint::schema(schema.clone()).ok_or_else(mismatch)?)
        }
        _ => {
            return Err(mismatch(
                "response_format.type",
                "text, json_object or json_schema",
                &format["type"],
            ));
        }
    };
    match (own, Constraint::read(fields)?) {
        (Some(_), Some((other, _))) => {
            Err(Error::invalid_field(&other, format_args!("cannot go with '{NAME}'; send one")))
        }
        (own, other) => Ok(own.map(|own| (NAME.to_owned(), own)).or(other)),
    }
}
