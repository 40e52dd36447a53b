//! The formats in which model families write a tool call.
//!
//! A new format is a variant here, with its cases in `parser` and `grammar`.

/// The syntax of a model's tool calls.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ToolCallFormat {
    /// `<tool_call>{"name": ..., "arguments": ...}</tool_call>`, which Qwen uses too.
    Hermes,
    /// `{"name": ..., "parameters": ...}` as the whole answer.
    Llama,
    /// `[TOOL_CALLS][{"name": ..., "arguments": ...}]`
    Mistral,
    /// `[TOOL_CALLS]NAME[ARGS]{...}`
    MistralArgs,
    /// `{"name": ..., "arguments": ...}`, which is forced on a model with no format that we know.
    Plain,
}

impl ToolCallFormat {
    /// The marker that ends a call in Hermes's format.
    pub const HERMES_CLOSER: &str = "</tool_call>";
    /// The marker between a call's name and its arguments in Mistral's newer format.
    pub const MISTRAL_ARGS: &str = "[ARGS]";

    /// Recognises a model's format by the markers in the source of its chat template.
    pub fn of_template(source: &str) -> Option<Self> {
        let has = |text| source.contains(text);
        // Some families put XML, and not JSON, between Hermes's markers.
        let is_xml = has("<arg_key>") || has("<function=");
        if has(Self::Mistral.opener()) {
            Some(if has(Self::MISTRAL_ARGS) { Self::MistralArgs } else { Self::Mistral })
        } else if has(Self::Hermes.opener()) && !is_xml {
            Some(Self::Hermes)
        } else if has("tool_calls") && has("\"parameters\":") && has("ipython") {
            Some(Self::Llama)
        } else {
            None
        }
    }

    /// Returns the marker that begins a call. It is optional in a [bare](Self::is_bare) format.
    pub fn opener(self) -> &'static str {
        match self {
            Self::Hermes => "<tool_call>",
            Self::Mistral | Self::MistralArgs => "[TOOL_CALLS]",
            Self::Llama | Self::Plain => "<|python_tag|>",
        }
    }

    /// Returns the key under which a call's object has its arguments.
    pub fn arguments_key(self) -> &'static str {
        if self == Self::Llama { "parameters" } else { "arguments" }
    }

    /// Returns a call with blanks in it, which shows a model how to write one.
    pub fn example(self) -> String {
        let key = self.arguments_key();
        let call = format!(r#"{{"name": <its name>, "{key}": <a JSON object>}}"#);
        let opener = self.opener();
        match self {
            Self::Hermes => format!("{opener}\n{call}\n{}", Self::HERMES_CLOSER),
            Self::Mistral => format!("{opener}[{call}]"),
            Self::MistralArgs => format!("{opener}<its name>{}<a JSON object>", Self::MISTRAL_ARGS),
            Self::Llama | Self::Plain => call,
        }
    }

    /// Returns whether a call needs no opener, and so must be the whole answer.
    pub fn is_bare(self) -> bool {
        matches!(self, Self::Llama | Self::Plain)
    }

    pub fn is_mistral(self) -> bool {
        matches!(self, Self::Mistral | Self::MistralArgs)
    }

    /// Makes a random id for a call. When the caller sends the call back, Mistral's templates accept
    /// only an id of nine letters and digits.
    pub fn new_call_id(self) -> String {
        let letters = |count| (0..count).map(|_| fastrand::alphanumeric()).collect::<String>();
        if self.is_mistral() { letters(9) } else { format!("call_{}", letters(24)) }
    }
}

#[cfg(test)]
mod tests {
    use super::{ToolCallFormat::*, *};

    #[test]
    fn a_format_is_recognised_by_its_templates_markers() {
        for (source, expected) in [
            ("<tool_call>", Some(Hermes)),
            ("<tool_call><function=", None),
            ("[TOOL_CALLS]", Some(Mistral)),
            ("[TOOL_CALLS] [ARGS]", Some(MistralArgs)),
            (r#"tool_calls "parameters": ipython"#, Some(Llama)),
            ("tool_calls", None),
        ] {
            assert_eq!(ToolCallFormat::of_template(source), expected, "{source}");
        }
    }
}
