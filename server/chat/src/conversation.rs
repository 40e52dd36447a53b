//! A conversation: everything in a chat request that the chat template turns into the prompt.

use serde_json::{Map, Value, json};

use crate::Sandbox;

/// The messages, tools and documents of a chat, with the options of its template.
#[derive(Default)]
pub struct Conversation {
    pub messages: Vec<ChatMessage>,
    /// The tools as the template sees them. Most templates expect `{"type": "function", "function":
    /// {...}}`, and print each definition whole, so the order of its keys is part of the prompt.
    pub tool_definitions: Vec<Value>,
    /// The documents of retrieval-augmented generation, each a JSON object.
    pub documents: Option<Vec<Value>>,
    pub ending: PromptEnding,
    /// How hard the model should think. See [`crate::ChatTemplate::reads_reasoning_effort`].
    pub reasoning_effort: Option<String>,
    /// More variables for the template, such as `enable_thinking`. They override all the usual
    /// variables except `messages`.
    pub template_variables: Map<String, Value>,
    /// A template that came with the request, and replaces the model's.
    pub custom_template: Option<CustomTemplate>,
}

/// A chat template that came with a request. It is not trusted, so it runs in a sandbox.
pub struct CustomTemplate {
    pub source: String,
    pub sandbox: Sandbox,
}

/// Where the prompt ends, and so what the model writes next.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum PromptEnding {
    /// The prompt opens a new turn of the assistant, which `transformers` calls the generation prompt.
    #[default]
    NewTurn,
    /// The prompt ends inside the last message, which the model continues.
    InsideLastMessage,
    /// The prompt ends after the last message, and opens no turn.
    AfterLastMessage,
}

/// One message of a conversation.
pub struct ChatMessage {
    pub role: MessageRole,
    /// The message's content. Only a message of the assistant or of a function may have none.
    pub content: Option<Vec<ContentPart>>,
    /// The text with which the assistant declined to answer. Templates see it as more content.
    pub refusal: Option<String>,
    /// The reasoning that came before an assistant's answer.
    pub reasoning: Option<String>,
    pub tool_calls: Vec<ToolCall>,
    /// The id of the call whose result this message holds.
    pub tool_call_id: Option<String>,
    /// The name of the speaker.
    pub name: Option<String>,
    /// The object that the template sees, before the members above are written into it.
    ///
    /// Some templates print a message whole, or read keys that no API defines. So this object holds
    /// any other keys that the caller sent, and a null under the key of each member above whose
    /// position matters. Members that have no such placeholder go last.
    pub template_keys: Map<String, Value>,
}

impl ChatMessage {
    /// Makes a message that has only a role.
    pub fn new(role: MessageRole) -> Self {
        Self {
            role,
            content: None,
            refusal: None,
            reasoning: None,
            tool_calls: Vec::new(),
            tool_call_id: None,
            name: None,
            template_keys: Map::new(),
        }
    }

    /// Makes a message whose content is one text.
    pub fn with_text(role: MessageRole, text: String) -> Self {
        Self { content: Some(vec![ContentPart::Text(text)]), ..Self::new(role) }
    }

    /// Puts `key` after the keys that have a position so far, unless it has one already.
    pub fn place_key(&mut self, key: &str) {
        self.template_keys.entry(key).or_insert(Value::Null);
    }
}

/// The author of a message.
#[derive(Clone, Copy, PartialEq)]
pub enum MessageRole {
    System,
    /// The newer name of the system role. A template that does not know it sees `system`.
    Developer,
    User,
    Assistant,
    /// The role of a tool call's result.
    Tool,
    /// The older name of the tool role.
    Function,
}

impl MessageRole {
    pub const ALL: [Self; 6] =
        [Self::System, Self::Developer, Self::User, Self::Assistant, Self::Tool, Self::Function];

    /// Returns the name that templates know the role by.
    pub fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::Developer => "developer",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
            Self::Function => "function",
        }
    }
}

/// One part of a message's content.
pub enum ContentPart {
    Text(String),
    /// Reasoning, as Mistral's API and templates have it among a message's parts.
    Thinking(String),
}

/// A call that the assistant made in an earlier turn, in the form that templates read.
pub struct ToolCall(pub(crate) Value);

impl ToolCall {
    /// Makes a call of a function. `arguments` is an object, or a string that should hold one.
    pub fn new(id: Value, name: Value, arguments: Value) -> Self {
        let mut call = json!({"id": null, "type": "function", "function": {"name": null}});
        call["id"] = id;
        call["function"]["name"] = name;
        call["function"]["arguments"] = arguments;
        Self(call)
    }

    /// Makes a call from an object that the caller has written in the templates' form already. The
    /// template sees all of its keys, in their order.
    pub fn verbatim(call: Value) -> Self {
        Self(call)
    }

    /// Returns the name of the function, which is either under `function` or at the top level.
    pub fn name(&self) -> Option<&str> {
        self.0["function"]["name"].as_str().or(self.0["name"].as_str())
    }
}
