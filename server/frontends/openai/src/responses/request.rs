//! Reads a request of the Responses API into a [`ChatRequest`].

use despina_chat::{ChatRequest, PreparedRequest};
use despina_tensor::Result;
use despina_text::{FieldNames, Fields};
use serde_json::{Map, Value, json};

use super::{STATELESS, input};
use crate::{
    context::DecodeContext,
    conversation,
    options::{self, FormatField, OptionRules, PromptKind},
    tools,
};

const FIELD_NAMES: FieldNames<'static> =
    FieldNames { prompt: "input", max_tokens: "max_output_tokens" };

/// A request that has been read and prepared.
pub struct ResponsesRequest {
    pub prepared: PreparedRequest,
    /// The object of settings that each response repeats. It is JSON text, since a tree would take
    /// many times the memory for as long as the answer runs.
    pub settings: String,
}

pub fn read(context: &DecodeContext, fields: &mut Fields) -> Result<ResponsesRequest> {
    refuse_unsupported(fields)?;
    let mut settings = repeated_settings(fields);
    let messages = input::read(fields)?;
    let given_tools = fields.array("tools")?.unwrap_or_default();
    let tool_definitions: Vec<_> = given_tools.into_iter().map(tool_definition).collect();
    // The limit is checked under its own name, and then wins over a chat's names for it.
    let max_tokens = fields.count("max_output_tokens", 1..=usize::MAX)?;
    fields.set("max_completion_tokens", max_tokens.into());
    let format = take_member(context, fields, "text", "format")?;
    let effort_field = lift_reasoning_effort(context, fields)?;

    let model = context.chat_model(fields)?;
    model.model.check_load()?;
    let rules = OptionRules {
        prompt: PromptKind::Messages,
        field_names: FIELD_NAMES,
        format: FormatField { value: format, path: "text.format", schema_keys: &["schema"] },
    };
    let options = options::read(context, &model.language, fields, rules)?.generation;
    let tools = tools::read(fields, &tool_definitions, "")?;
    let messages = |_: &mut Fields| {
        if messages.is_empty() { Err(conversation::no_messages("input")) } else { Ok(messages) }
    };
    let conversation =
        conversation::read(context, &model, fields, tool_definitions, effort_field, messages)?;
    settings.insert("temperature".to_owned(), shortest_number(options.sampling.temperature));
    settings.insert("top_p".to_owned(), shortest_number(options.sampling.top_p));

    let request = ChatRequest { conversation, tools, options };
    let prepared = request.prepare(model, context.tenant, &context.state.warnings)?;
    context.warn_of_unknown(fields);
    Ok(ResponsesRequest { prepared, settings: Value::from(settings).to_string() })
}

/// Refuses what needs stored state, and the options of a chat that a response has no place for.
fn refuse_unsupported(fields: &mut Fields) -> Result<()> {
    const STATEFUL: [&str; 6] = [
        "previous_response_id",
        "conversation",
        "prompt",
        "background",
        "store",
        "context_management",
    ];
    const USE_CHAT: &str = "use /v1/chat/completions";
    for name in STATEFUL {
        fields.refuse_unless(name, |value| value == false, STATELESS)?;
    }
    fields.refuse_unless("truncation", |mode| mode == "disabled", "shorten the input yourself")?;
    let lacks_logprobs = |list: &Value| {
        list.as_array().is_some_and(|list| !list.contains(&"message.output_text.logprobs".into()))
    };
    let advice = "for log-probabilities, use /v1/chat/completions";
    fields.refuse_unless("include", lacks_logprobs, advice)?;
    fields.refuse_unless("top_logprobs", |count| count == 0, USE_CHAT)?;
    fields.refuse_unless("logprobs", |on| on == false, USE_CHAT)?;
    fields.refuse_unless("n", |count| count == 1, USE_CHAT)?;
    fields.refuse_unless("messages", |_| false, "send 'input'")?;
    fields.refuse_unless("response_format", |_| false, "send 'text.format'")
}

/// Returns the settings that a response repeats, as the request has them or else by default.
fn repeated_settings(fields: &Fields) -> Map<String, Value> {
    let defaults = [
        ("instructions", Value::Null),
        ("max_output_tokens", Value::Null),
        ("metadata", json!({})),
        ("parallel_tool_calls", true.into()),
        ("text", json!({"format": {"type": "text"}})),
        ("tool_choice", "auto".into()),
        ("tools", json!([])),
        ("reasoning", Value::Null),
        ("previous_response_id", Value::Null),
        ("store", false.into()),
        ("truncation", "disabled".into()),
    ];
    let setting = |(key, default): (&str, Value)| {
        (key.to_owned(), fields.peek(key).cloned().unwrap_or(default))
    };
    defaults.into_iter().map(setting).collect()
}

/// Returns a tool in the form that chat templates expect, which has its function one level down.
fn tool_definition(mut tool: Value) -> Value {
    let is_flat_function = tool["type"] == "function" && tool.get("function").is_none();
    match tool.as_object_mut() {
        Some(members) if is_flat_function => {
            members.retain(|key, value| key != "type" && !value.is_null());
            json!({"type": "function", "function": tool})
        }
        _ => tool,
    }
}

/// Takes the object `name`, returns its member `key`, and warns of its other members.
fn take_member(
    context: &DecodeContext,
    fields: &mut Fields,
    name: &'static str,
    key: &'static str,
) -> Result<Option<Value>> {
    let mut members = Fields::new(fields.object(name)?.unwrap_or_default(), false);
    let value = members.take(key);
    context.warn_of_unknown(&members);
    Ok(value)
}

/// Returns the field that holds the reasoning effort. `reasoning.effort` becomes a top-level field
/// with that path as its name, and wins over a chat's `reasoning_effort`.
fn lift_reasoning_effort(context: &DecodeContext, fields: &mut Fields) -> Result<&'static str> {
    let Some(effort) = take_member(context, fields, "reasoning", "effort")? else {
        return Ok("reasoning_effort");
    };
    // Taking a field that is absent would make it a suggestion in the warnings about unknown fields.
    if fields.peek("reasoning_effort").is_some() {
        fields.take("reasoning_effort");
    }
    fields.set("reasoning.effort", effort);
    Ok("reasoning.effort")
}

/// Converts a number by way of its text, so that the `f32` 0.7 does not become 0.699999988.
fn shortest_number(value: f32) -> Value {
    value.to_string().parse::<f64>().map_or(Value::Null, Value::from)
}
