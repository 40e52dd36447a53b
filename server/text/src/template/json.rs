//! The `tojson` of `transformers`, which is Python's `json.dumps` with `ensure_ascii` off.

use std::fmt::Write;

use minijinja::{
    Error, Value,
    value::{Rest, ValueKind, ValueOrKwargs},
};

use super::{
    MAX_PROMPT_BYTES,
    arguments::bind,
    printing::{float, to_text},
    python::invalid,
};

const MAX_DEPTH: usize = 200;

pub fn tojson(value: &Value, given: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let [ensure_ascii, indent, separators, sort_keys] =
        bind(&given.into_values(), ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent =
        indent.0.filter(|indent| !indent.is_none()).map(|indent| match indent.as_usize() {
            Some(spaces) => " ".repeat(spaces.min(256)),
            None => indent.to_string(),
        });
    let [comma, colon] = match separators.0.filter(|given| !given.is_none()) {
        Some(given) => Vec::from_iter(given.try_iter()?.map(|it| it.to_string()))
            .try_into()
            .map_err(|_| invalid("separators takes two strings".into()))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(str::to_owned),
    };
    let mut writer = Writer {
        json: String::new(),
        ensure_ascii: ensure_ascii.is_true(),
        sort_keys: sort_keys.is_true(),
        indent,
        comma,
        colon,
    };
    writer.value(value, 0)?;
    Ok(writer.json)
}

struct Writer {
    json: String,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
}

impl Writer {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH || self.json.len() > MAX_PROMPT_BYTES {
            return Err(invalid("the value is too large or too deep for tojson".into()));
        }
        match value.kind() {
            ValueKind::None => self.json += "null",
            ValueKind::Bool => self.json += if value.is_true() { "true" } else { "false" },
            ValueKind::Number if value.is_integer() => self.json += &value.to_string(),
            ValueKind::Number => {
                self.json += &float(f64::try_from(value.clone())?).replace("inf", "Infinity")
            }
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.members(value, depth)?,
            kind => return Err(invalid(format!("{kind} cannot be written as JSON"))),
        }
        Ok(())
    }

    fn members(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let (is_map, mut members) =
            (value.kind() == ValueKind::Map, Vec::from_iter(value.try_iter()?));
        if is_map && self.sort_keys {
            members.sort();
        }
        self.json.push(if is_map { '{' } else { '[' });
        for (at, member) in members.iter().enumerate() {
            if at > 0 {
                self.json += &self.comma;
            }
            self.new_line(depth + 1);
            if is_map {
                self.string(&match member.kind() {
                    ValueKind::None => "null".to_owned(),
                    ValueKind::Bool => member.is_true().to_string(),
                    _ => to_text(member),
                });
                self.json += &self.colon;
            }
            self.value(&if is_map { value.get_item(member)? } else { member.clone() }, depth + 1)?;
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

    fn string(&mut self, text: &str) {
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
