//! The ways in which models write a call.

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    /// `<tool_call>{"name": ..., "arguments": ...}</tool_call>`, as Qwen has it too.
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

impl Format {
    pub const CLOSER: &str = "</tool_call>";
    pub const ARGS: &str = "[ARGS]";

    pub fn of_template(source: &str) -> Option<Self> {
        let has = |text| source.contains(text);
        // These put XML between the same markers.
        let is_xml = has("<arg_key>") || has("<function=");
        match () {
            () if has(Self::Mistral.opener()) && has(Self::ARGS) => Some(Self::MistralArgs),
            () if has(Self::Mistral.opener()) => Some(Self::Mistral),
            () if has(Self::Hermes.opener()) && !is_xml => Some(Self::Hermes),
            () if has("tool_calls") && has("\"parameters\":") && has("ipython") => {
                Some(Self::Llama)
            }
            () => None,
        }
    }

    pub fn opener(self) -> &'static str {
        match self {
            Self::Hermes => "<tool_call>",
            Self::Mistral | Self::MistralArgs => "[TOOL_CALLS]",
            Self::Llama | Self::Plain => "<|python_tag|>",
        }
    }

    /// A call with blanks, to show a model how to write one.
    pub fn pattern(self) -> String {
        let key = if self == Self::Llama { "parameters" } else { "arguments" };
        let call = format!(r#"{{"name": <its name>, "{key}": <a JSON object>}}"#);
        match self {
            Self::Hermes => format!("{}\n{call}\n{}", self.opener(), Self::CLOSER),
            Self::Mistral => format!("{}[{call}]", self.opener()),
            Self::MistralArgs => {
                format!("{}<its name>{}<a JSON object>", self.opener(), Self::ARGS)
            }
            Self::Llama | Self::Plain => call,
        }
    }

    /// Whether a call needs no opener, and so must be the whole answer.
    pub fn is_bare(self) -> bool {
        matches!(self, Self::Llama | Self::Plain)
    }

    /// Mistral's templates take back only nine letters and digits.
    pub fn new_id(self) -> String {
        let letters = |count| String::from_iter((0..count).map(|_| fastrand::alphanumeric()));
        match self {
            Self::Mistral | Self::MistralArgs => letters(9),
            _ => format!("call_{}", letters(24)),
        }
    }
}
