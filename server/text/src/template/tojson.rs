//! The `tojson` filter of `transformers`, which is Python's `json.dumps` with `ensure_ascii` off.

use std::fmt::Write;

use minijinja::{
    Error, Value,
    value::{Rest, ValueKind, ValueOrKwargs},
};

use super::{
    arguments::bind,
    errors::{MAX_PROMPT_BYTES, invalid},
    printing::{float_repr, python_str},
};

const MAX_DEPTH: usize = 200;
const MAX_INDENT_SPACES: usize = 256;

pub fn tojson(value: &Value, args: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let [ensure_ascii, indent, separators, sort_keys] =
        bind(&args.into_values(), ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = indent.given().map(|indent| match indent.as_usize() {
        Some(spaces) => " ".repeat(spaces.min(MAX_INDENT_SPACES)),
        None => indent.to_string(),
    });
    let [comma, colon] = match separators.given() {
        Some(pair) => {
            let pair: Vec<String> =
                pair.try_iter()?.map(|separator| separator.to_string()).collect();
            pair.try_into().map_err(|_| invalid("separators takes two strings"))?
        }
        None if indent.is_some() => [",", ": "].map(str::to_owned),
        None => [", ", ": "].map(str::to_owned),
    };
    let mut writer = JsonWriter {
        json: String::new(),
        ensure_ascii: ensure_ascii.is_true(),
        sort_keys: sort_keys.is_true(),
        indent,
        comma,
        colon,
    };
    writer.write_value(value, 0)?;
    Ok(writer.json)
}

/// Returns the string that `json.dumps` makes of a dict's key, which may be of another type.
fn key_text(key: &Value) -> String {
    match key.kind() {
        ValueKind::None => "null".to_owned(),
        ValueKind::Bool => key.is_true().to_string(),
        _ => python_str(key),
    }
}

/// The JSON so far, and the options of `json.dumps`.
struct JsonWriter {
    json: String,
    ensure_ascii: bool,
    sort_keys: bool,
    /// The indentation of one level, or `None` to write everything on one line.
    indent: Option<String>,
    comma: String,
    colon: String,
}

impl JsonWriter {
    fn write_value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH || self.json.len() > MAX_PROMPT_BYTES {
            return Err(invalid("the value is too large or too deep for tojson"));
        }
        match value.kind() {
            ValueKind::None => self.json += "null",
            ValueKind::Bool => self.json += if value.is_true() { "true" } else { "false" },
            ValueKind::Number if value.is_integer() => self.json += &value.to_string(),
            ValueKind::Number => {
                self.json += &float_repr(f64::try_from(value.clone())?).replace("inf", "Infinity")
            }
            ValueKind::String => self.write_string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => {
                self.write_container(value, depth)?
            }
            kind => return Err(invalid(format!("{kind} cannot be written as JSON"))),
        }
        Ok(())
    }

    fn write_container(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        // The members of a map are its keys.
        let mut members: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            members.sort();
        }
        self.json.push(if is_map { '{' } else { '[' });
        for (index, member) in members.iter().enumerate() {
            if index > 0 {
                self.json += &self.comma;
            }
            self.new_line(depth + 1);
            if is_map {
                self.write_string(&key_text(member));
                self.json += &self.colon;
                self.write_value(&value.get_item(member)?, depth + 1)?;
            } else {
                self.write_value(member, depth + 1)?;
            }
        }
        if !members.is_empty() {
            self.new_line(depth);
        }
        self.json.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.json.push('\n');
            self.json += &indent.repeat(depth);
        }
    }

    fn write_string(&mut self, text: &str) {
        for letter in serde_json::Value::from(text).to_string().chars() {
            if letter < '\x7f' || !self.ensure_ascii {
                self.json.push(letter);
            } else {
                for unit in letter.encode_utf16(&mut [0; 2]) {
                    let _ = write!(self.json, "\\u{unit:04x}");
                }
            }
        }
    }
}
