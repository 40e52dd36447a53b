//! Spells calls in a model's format, for a prompt whose template has no place for them.

use serde_json::{Value, json};

use super::format::{ArgumentSyntax, CallFormat, Literal, Piece, Strings, Tags};

/// Writes calls in one format.
pub struct CallWriter<'a> {
    pub format: &'a CallFormat,
    /// Returns the text that stands for a marker.
    pub spell_marker: &'a dyn Fn(&'static str) -> String,
}

impl CallWriter<'_> {
    /// Writes the calls of one turn, each of which is a function's name and its arguments.
    pub fn calls(&self, calls: &[(&str, &Value)]) -> String {
        let call = |&(name, arguments): &(&str, &Value)| {
            self.call(name, &Value::from(name).to_string(), &self.arguments(arguments))
        };
        let calls: Vec<_> = calls.iter().map(call).collect();
        let separator = self.format.separator.map_or("\n".into(), |pieces| self.pieces(pieces, ""));
        self.section(&calls.join(&separator))
    }

    /// Writes a call with blanks in it, which shows a model how to write one.
    pub fn example(&self) -> String {
        let arguments = match self.format.arguments {
            ArgumentSyntax::Json | ArgumentSyntax::JsonWithName { .. } => "<a JSON object>".into(),
            _ => self.arguments(&json!({"<an argument>": "<its value>"})),
        };
        self.section(&self.call("<its name>", "<its name>", &arguments))
    }

    fn section(&self, calls: &str) -> String {
        self.pieces(self.format.start, "") + calls + &self.pieces(self.format.end, "")
    }

    fn call(&self, name: &str, name_as_json: &str, arguments: &str) -> String {
        let head = self.pieces(self.format.head, name);
        let tail = self.pieces(self.format.tail, name);
        match self.format.arguments {
            ArgumentSyntax::JsonWithName { key } => {
                format!(r#"{head}{{"name": {name_as_json}, "{key}": {arguments}}}{tail}"#)
            }
            _ => format!("{head}{arguments}{tail}"),
        }
    }

    fn pieces(&self, pieces: &[Piece], name: &str) -> String {
        let spell = |piece: &Piece| match *piece {
            Piece::Marker(marker) => (self.spell_marker)(marker),
            Piece::Text(text) | Piece::Gap(text) | Piece::Word { example: text, .. } => text.into(),
            Piece::Name => name.into(),
            Piece::Either(choices) => self.pieces(choices[0], name),
            Piece::Skippable(pieces) => self.pieces(pieces, name),
        };
        pieces.iter().map(spell).collect()
    }

    fn arguments(&self, arguments: &Value) -> String {
        // Arguments that were cut off are a string, for which only JSON has a place.
        let members = || match arguments {
            Value::Object(members) => members.iter().map(|(key, value)| (&**key, value)).collect(),
            other => vec![("arguments", other)],
        };
        match &self.format.arguments {
            ArgumentSyntax::Json | ArgumentSyntax::JsonWithName { .. } => arguments.to_string(),
            ArgumentSyntax::Tagged(tags) => {
                members().into_iter().map(|(key, value)| self.tagged(tags, key, value)).collect()
            }
            ArgumentSyntax::Literal(literal) => {
                let Literal { open, close, assign, separator, .. } = literal;
                let member = |(key, value)| format!("{key}{assign}{}", self.value(literal, value));
                let members: Vec<_> = members().into_iter().map(member).collect();
                format!("{open}{}{close}", members.join(separator))
            }
        }
    }

    fn tagged(&self, tags: &Tags, key: &str, value: &Value) -> String {
        let spell = self.spell_marker;
        let key = spell(tags.key_open) + key + &spell(tags.key_close);
        let open = tags.value_open.map(|tag| format!("\n{}", spell(tag))).unwrap_or_default();
        let padding = tags.padding();
        let value = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        format!("{key}{open}{padding}{value}{padding}{}\n", spell(tags.value_close))
    }

    fn value(&self, literal: &Literal, value: &Value) -> String {
        let join = |items: Vec<String>| items.join(literal.separator);
        match (literal.strings, value) {
            (Strings::Delimited(marker), Value::String(text)) => {
                let quote = (self.spell_marker)(marker);
                format!("{quote}{text}{quote}")
            }
            (Strings::Delimited(_), Value::Array(items)) => {
                format!("[{}]", join(items.iter().map(|item| self.value(literal, item)).collect()))
            }
            (Strings::Delimited(_), Value::Object(members)) => {
                let member = |(key, value)| format!("{key}:{}", self.value(literal, value));
                format!("{{{}}}", join(members.iter().map(member).collect()))
            }
            (Strings::Delimited(_), _) => value.to_string(),
            (_, Value::String(text)) => python_string(text, '"'),
            (_, Value::Bool(true)) => "True".into(),
            (_, Value::Bool(false)) => "False".into(),
            (_, Value::Null) => "None".into(),
            _ => value.to_string(),
        }
    }
}

/// Returns a text between two of `quote`, with only the escapes that Python needs.
pub fn python_string(text: &str, quote: char) -> String {
    let escaped = text.replace('\\', r"\\").replace('\n', r"\n").replace('\r', r"\r");
    format!("{quote}{}{quote}", escaped.replace(quote, &format!("\\{quote}")))
}
