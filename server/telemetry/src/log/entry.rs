//! Formats one entry of the log, as a line of text or of JSON.

use std::fmt::{Debug, Write};

use despina_core::{settings::LogSettings, trace::CallTrace};
use serde_json::{Map, Value};
use tracing::{
    Event, Level,
    field::{Field, Visit},
};

/// Returns an event's entry. An event within a call also gets that call's ids.
pub fn for_event(settings: &LogSettings, event: &Event<'_>) -> String {
    format_entry(settings, *event.metadata().level(), |fields| {
        event.record(fields);
        CallTrace::outside_log_scope(|call| {
            let Some(call) = call else { return };
            fields.insert("request_id", call.request_id().to_string());
            if let Some(trace_id) = call.trace_id() {
                fields.insert("trace_id", trace_id);
            }
        });
    })
}

/// Returns the entry that stands in for entries which were dropped.
pub fn for_gap(settings: &LogSettings, dropped: usize) -> String {
    let message =
        format!("{dropped} entries were dropped here, because the log was not being read");
    format_entry(settings, Level::WARN, |fields| fields.insert("message", message))
}

fn format_entry(
    settings: &LogSettings,
    level: Level,
    add_fields: impl FnOnce(&mut EntryFields),
) -> String {
    let (is_json, iso8601) = settings.read(|options| (options.is_json, options.iso8601));
    let now = jiff::Timestamp::now();
    let mut fields = EntryFields(Map::new());
    if is_json {
        fields.insert("time", now.strftime("%Y-%m-%dT%H:%M:%S%.6fZ").to_string());
        fields.insert("level", level.as_str());
        add_fields(&mut fields);
        format!("{}\n", Value::Object(fields.0))
    } else {
        let time = now.strftime(if iso8601 { "%Y-%m-%dT%H:%M:%SZ" } else { "%m%d %H:%M:%S%.6f" });
        add_fields(&mut fields);
        format!("{time} {level:>5} {}\n", fields.into_text())
    }
}

/// The fields of one entry, in the order in which they were added.
struct EntryFields(Map<String, Value>);

impl EntryFields {
    fn insert(&mut self, name: &str, value: impl Into<Value>) {
        self.0.insert(name.to_owned(), value.into());
    }

    /// Returns the message, followed by `name=value` for each other field.
    fn into_text(mut self) -> String {
        let message = self.0.shift_remove("message").unwrap_or_default();
        let mut text = message.as_str().unwrap_or_default().trim_end().to_owned();
        for (name, value) in &self.0 {
            let _ = write!(text, " {name}={value}");
        }
        escape_controls(&text)
    }
}

/// Indents further lines and escapes control characters, so that no client's text can pass for an
/// entry or drive a terminal.
fn escape_controls(text: &str) -> String {
    let mut escaped = String::new();
    for letter in text.chars() {
        match letter {
            '\n' => escaped.push_str("\n    "),
            '\u{2028}' | '\u{2029}' => escaped.extend(letter.escape_default()),
            _ if letter.is_control() && letter != '\t' => escaped.extend(letter.escape_default()),
            _ => escaped.push(letter),
        }
    }
    escaped
}

impl Visit for EntryFields {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.insert(field.name(), format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.insert(field.name(), value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.insert(field.name(), value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.insert(field.name(), value);
    }
}
