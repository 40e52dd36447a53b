//! Reads a request's tools and its `tool_choice`, for chats and for Responses.

use despina_chat::{ToolChoice, ToolFunction, ToolMode, ToolSet};
use despina_tensor::{Error, ErrorCode, Quoted, Result};
use despina_text::{Fields, mismatch};
use serde_json::{Value, json};

/// Reads the tools that may be called. `definitions` have the form that templates expect, with each
/// function under the key `function`. `function_path` is what follows `tools[N]` in the caller's own
/// path to that function, which errors use.
pub fn read(fields: &mut Fields, definitions: &[Value], function_path: &str) -> Result<ToolSet> {
    if definitions.len() > ToolSet::MAX_TOOLS {
        let problem =
            format!("has {}, over the limit of {}", definitions.len(), ToolSet::MAX_TOOLS);
        return Err(Error::invalid_field("tools", problem));
    }
    let mut functions = Vec::with_capacity(definitions.len());
    for (index, definition) in definitions.iter().enumerate() {
        functions.push(read_function(&format!("tools[{index}]"), function_path, definition)?);
    }
    ToolSet::new(functions, read_choice(fields)?)
}

fn read_function(path: &str, function_path: &str, definition: &Value) -> Result<ToolFunction> {
    if !definition.is_object() {
        return Err(mismatch(path, "an object", definition));
    }
    if let Some(kind) = definition["type"].as_str().filter(|kind| *kind != "function") {
        let problem = format!("has type {}, which is not supported", Quoted(kind));
        let error = Error::invalid_field(path, problem).with_advice("only 'function' is");
        return Err(error.with_code(ErrorCode::UnsupportedParameter));
    }
    let function = &definition["function"];
    let path_of = |key: &str| format!("{path}{function_path}.{key}");
    let name = match &function["name"] {
        Value::String(name) if name.is_empty() => {
            return Err(Error::invalid_field(&path_of("name"), "is empty"));
        }
        Value::String(name) => name.clone(),
        other => return Err(mismatch(&path_of("name"), "a string", other)),
    };
    let parameters = match &function["parameters"] {
        Value::Null => json!({}),
        schema @ Value::Object(_) => schema.clone(),
        other => return Err(mismatch(&path_of("parameters"), "a JSON schema", other)),
    };
    Ok(ToolFunction { name, parameters, is_strict: function["strict"] == true })
}

/// Reads `tool_choice`, which is a mode, one function, or a mode with a list of allowed tools. The
/// forms of both chats and Responses are accepted: a chat nests its objects one level deeper.
fn read_choice(fields: &mut Fields) -> Result<ToolChoice> {
    let allows_parallel_calls = fields.flag("parallel_tool_calls")?.unwrap_or(true);
    let Some(choice) = fields.take("tool_choice") else {
        return Ok(ToolChoice { mode: ToolMode::Auto, allowed_names: None, allows_parallel_calls });
    };
    Ok(match choice["type"].as_str() {
        Some("function") => ToolChoice {
            mode: ToolMode::Required,
            allowed_names: Some(vec![function_name(&choice)]),
            allows_parallel_calls: false,
        },
        Some("allowed_tools") => {
            let allowed = choice.get("allowed_tools").unwrap_or(&choice);
            let tools = allowed["tools"].as_array();
            ToolChoice {
                mode: read_mode(&allowed["mode"])?,
                allowed_names: tools.map(|tools| tools.iter().map(function_name).collect()),
                allows_parallel_calls,
            }
        }
        _ => ToolChoice { mode: read_mode(&choice)?, allowed_names: None, allows_parallel_calls },
    })
}

fn read_mode(mode: &Value) -> Result<ToolMode> {
    match mode.as_str() {
        Some("none") => Ok(ToolMode::None),
        Some("auto") => Ok(ToolMode::Auto),
        Some("required") => Ok(ToolMode::Required),
        _ => {
            let expected = "none, auto, required, or an object that names a function";
            Err(mismatch("tool_choice", expected, mode))
        }
    }
}

fn function_name(tool: &Value) -> String {
    let function = tool.get("function").unwrap_or(tool);
    function["name"].as_str().unwrap_or_default().to_owned()
}
