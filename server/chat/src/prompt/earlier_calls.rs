//! Rewrites the calls of earlier turns, for a template that does not show them as they are.

use std::mem::take;

use serde_json::{Value, json};

use super::{
    own_markers::OwnMarkers,
    variables::{append_paragraph, items, role},
};
use crate::tools::{CallFormat, CallWriter, Placement, families};

/// How calls are spelt in a message's text.
pub struct CallStyle<'a> {
    /// The model's format. If the tools have to be described in a message, `None` becomes the plain
    /// format.
    pub format: Option<&'static CallFormat>,
    pub markers: &'a OwnMarkers,
}

impl CallStyle<'_> {
    /// Returns the model's format, if its calls can stand in a message's text and have markers. The
    /// model imitates its earlier turns, and any other format would not be read back as a call.
    pub fn own_format(&self) -> Option<&'static CallFormat> {
        self.format.filter(|format| format.placement == Placement::Anywhere)
    }

    /// Writes the calls of one turn.
    fn calls_as_text(&self, calls: &Value) -> String {
        let Some(format) = self.own_format() else {
            return items(calls).map(call_as_text).collect::<Vec<_>>().join("\n");
        };
        let functions = items(calls).map(|call| call.get("function").unwrap_or(call));
        let calls: Vec<_> = functions
            .map(|function| (function["name"].as_str().unwrap_or_default(), &function["arguments"]))
            .collect();
        CallWriter { format, spell_marker: &|marker| self.markers.stand_in(marker) }.calls(&calls)
    }

    /// Writes a call with blanks in it, and settles the format in which the model is asked to call.
    pub fn example(&mut self) -> String {
        let format = *self.format.get_or_insert(&families::PLAIN);
        CallWriter { format, spell_marker: &|marker| self.markers.stand_in(marker) }.example()
    }
}

/// Gives each call a turn of its own, followed by its result, for a template that shows only a turn's
/// first call. Returns whether anything changed.
pub fn split_parallel_calls(messages: &mut Vec<Value>) -> bool {
    let mut has_changed = false;
    let mut rest = take(messages).into_iter().peekable();
    while let Some(mut message) = rest.next() {
        let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut);
        let Some(calls) = calls.filter(|calls| calls.len() > 1).map(take) else {
            messages.push(message);
            continue;
        };
        has_changed = true;
        let mut results: Vec<_> =
            std::iter::from_fn(|| rest.next_if(|next| role(next) == "tool")).collect();
        for call in calls {
            let result = results.iter().position(|result| result["tool_call_id"] == call["id"]);
            message["tool_calls"] = vec![call].into();
            messages
                .push(std::mem::replace(&mut message, json!({"role": "assistant", "content": ""})));
            messages.extend(result.map(|index| results.remove(index)));
        }
        messages.extend(results);
    }
    has_changed
}

/// Moves a message's calls to the end of its text. Returns whether it had any.
pub fn inline_calls(message: &mut Value, style: &CallStyle<'_>) -> bool {
    let calls = message.as_object_mut().and_then(|members| members.shift_remove("tool_calls"));
    calls.inspect(|calls| append_paragraph(message, &style.calls_as_text(calls))).is_some()
}

/// Writes a call in the plain format, as the model is asked to write its own.
fn call_as_text(call: &Value) -> String {
    match call.get("function").filter(|function| function.is_object()) {
        Some(function) => {
            format!(r#"{{"name": {}, "arguments": {}}}"#, function["name"], function["arguments"])
        }
        None => call.to_string(),
    }
}
