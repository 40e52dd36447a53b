//! Writes a typed conversation as a template's variables, and renders those.

use std::borrow::Cow;

use despina_tensor::{Error, Result};
use despina_text::{Language, json::JsonBudget};
use serde_json::{Value, json};

use super::{
    ChatTemplate,
    content_parts::ContentParts,
    earlier_reasoning,
    own_markers::OwnMarkers,
    variables::{Variables, append_paragraph, content, items, items_mut, messages_mut},
};
use crate::{
    ChatMessage, ContentPart, Conversation, MessageRole, PromptEnding, ToolCall, tools::CallFormat,
};

/// A template, with everything about one request that each rendering of it needs.
pub struct Renderer<'a> {
    language: &'a Language,
    template: ChatTemplate<'a>,
    ending: PromptEnding,
    /// The field that is blamed if the template fails.
    blamed_field: &'a str,
    pub content_parts: ContentParts,
    pub own_markers: OwnMarkers,
    /// Whether earlier reasoning becomes a part of its message's content.
    has_reasoning_as_part: bool,
    /// Whether the template gets the arguments of calls as JSON text, and not as an object.
    has_arguments_as_text: bool,
    /// See [`CallFormat::turn_boundary`].
    turn_boundary: Option<[&'static str; 2]>,
}

/// The text of an assistant's turn that has only tool calls, for a template that needs some text.
#[derive(Clone, Copy, PartialEq)]
enum MissingContent {
    Empty,
    /// The text is the JSON of the calls. A model that sees an empty turn of its own tends to answer
    /// with another.
    SpellCalls,
}

impl<'a> Renderer<'a> {
    /// Returns the renderer, and the variables that hold the conversation.
    pub fn new(
        language: &'a Language,
        template: ChatTemplate<'a>,
        conversation: Conversation,
        messages_field: &'a str,
    ) -> Result<(Self, Variables)> {
        let mut renderer = Self {
            language,
            template,
            ending: conversation.ending,
            blamed_field: if template.sandbox.is_some() { "chat_template" } else { messages_field },
            content_parts: ContentParts::default(),
            own_markers: OwnMarkers::default(),
            has_reasoning_as_part: false,
            has_arguments_as_text: false,
            turn_boundary: None,
        };
        let variables = renderer.write_variables(conversation)?;
        // A template cannot read the text of a part without this word.
        if template.source.contains("text") {
            let roles = ContentParts::find_roles(&variables, &|tagged| renderer.render(tagged));
            renderer.content_parts.set_roles(roles);
        }
        Ok((renderer, variables))
    }

    /// Turns on what a model's prompt has beyond what `transformers` renders: the markers of `format`
    /// in a message's text, an open turn after a tool's result, and earlier reasoning for a template
    /// that reads it only as a part.
    pub fn prepare_for_model(&mut self, format: Option<&CallFormat>) {
        self.own_markers = OwnMarkers::new(format.map(CallFormat::markers).unwrap_or_default());
        self.turn_boundary = format.and_then(|format| format.turn_boundary);
        self.has_reasoning_as_part = self.template.reads_thinking_parts()
            && !self.template.source.contains("reasoning_content");
    }

    fn write_variables(&mut self, conversation: Conversation) -> Result<Variables> {
        let knows_developer = self.template.knows_developer_role();
        let has_calls = conversation.messages.iter().any(|message| !message.tool_calls.is_empty());
        self.has_arguments_as_text = has_calls && self.needs_arguments_as_text();
        // The arguments of all calls share one limit, as the values of a request's body do.
        let budget = JsonBudget::default();
        let mut messages = Vec::with_capacity(conversation.messages.len());
        for mut message in conversation.messages {
            if message.role == MessageRole::Developer && !knows_developer {
                message.role = MessageRole::System;
            }
            messages.push(self.write_message(message, &budget)?);
        }
        let tools = Some(conversation.tool_definitions).filter(|tools| !tools.is_empty());
        let opens_turn = conversation.ending == PromptEnding::NewTurn;

        let mut variables = self.language.templates.special_tokens.clone();
        variables.insert("tools".to_owned(), tools.into());
        variables.insert("documents".to_owned(), conversation.documents.into());
        variables.insert("add_generation_prompt".to_owned(), opens_turn.into());
        if let Some(effort) = conversation.reasoning_effort {
            variables.insert("reasoning_effort".to_owned(), effort.into());
        }
        variables.extend(conversation.template_variables);
        variables.insert("messages".to_owned(), messages.into());
        Ok(variables)
    }

    /// Returns a message as the template sees it. A key that is there already keeps its position.
    fn write_message(&mut self, mut message: ChatMessage, budget: &JsonBudget) -> Result<Value> {
        let mut object = Value::Object(message.template_keys);
        object["role"] = message.role.name().into();
        if let Some(id) = message.tool_call_id {
            object["tool_call_id"] = id.into();
        }
        if let Some(parts) = message.content {
            let mut kept = Vec::new();
            for part in parts {
                match part {
                    ContentPart::Thinking(text) if !self.template.reads_thinking_parts() => {
                        match message.role {
                            MessageRole::Assistant => {
                                *message.reasoning.get_or_insert_default() += &text
                            }
                            _ => kept.push(ContentPart::Text(text)),
                        }
                    }
                    part => kept.push(part),
                }
            }
            object["content"] = self.content_parts.join(kept).into();
        }
        if let Some(reasoning) = message.reasoning {
            object["reasoning_content"] = reasoning.into();
        }
        if let Some(name) = message.name {
            object["name"] = name.into();
        }
        if !message.tool_calls.is_empty() {
            let calls = message.tool_calls.into_iter().map(|call| {
                if self.has_arguments_as_text {
                    Ok(write_call_with_text(call))
                } else {
                    write_call(call, budget)
                }
            });
            object["tool_calls"] = calls.collect::<Result<_>>()?;
        }
        if let Some(refusal) = message.refusal.filter(|refusal| !refusal.is_empty()) {
            append_paragraph(&mut object, &refusal);
        }
        earlier_reasoning::copy_to_usual_keys(&mut object);
        Ok(object)
    }

    /// Renders the variables. Any calls that the template leaves out are the job of `fallback`.
    pub fn render(&self, variables: &Variables) -> Result<String> {
        self.render_with(variables, MissingContent::Empty)
    }

    /// Renders the variables for a caller that does not go through `fallback`.
    pub fn render_unaided(&self, variables: &Variables) -> Result<String> {
        let shows_calls = self.template.source.contains("tool_calls");
        let missing = if shows_calls { MissingContent::Empty } else { MissingContent::SpellCalls };
        self.render_with(variables, missing)
    }

    fn render_with(&self, variables: &Variables, missing: MissingContent) -> Result<String> {
        let mut variables = Cow::Borrowed(variables);
        if self.content_parts.is_needed() {
            self.content_parts.apply(variables.to_mut());
        }
        if self.has_reasoning_as_part {
            earlier_reasoning::copy_to_parts(variables.to_mut());
        }
        let continues = self.ending == PromptEnding::InsideLastMessage;
        let end_mark = continues.then(|| mark_end_of_last_message(variables.to_mut()));
        let mut outcome = self.template.run(&variables);
        if outcome.is_err() && simplify(variables.to_mut(), missing, self.has_arguments_as_text) {
            outcome = self.template.run(&variables);
        }
        let mut prompt = outcome.map_err(|error| error.with_field(self.blamed_field))?;
        if let Some(mark) = end_mark {
            cut_at_end_mark(&mut prompt, &mark)?;
        }
        if let Some([turn_end, turn_start]) = self.turn_boundary
            && self.ending == PromptEnding::NewTurn
            && prompt.ends_with(turn_end)
        {
            prompt += turn_start;
        }
        Ok(self.own_markers.reveal(prompt))
    }

    /// Returns whether the template fails on arguments that are an object, and shows their JSON text.
    /// DeepSeek's templates add the arguments to a string.
    fn needs_arguments_as_text(&self) -> bool {
        let render = |arguments: Value, content: &Value| {
            let ToolCall(call) = ToolCall::new("a00000000".into(), "a".into(), arguments);
            let turn = json!({"role": "assistant", "content": content, "tool_calls": [call]});
            let mut variables = self.language.templates.special_tokens.clone();
            variables.insert("messages".into(), json!([{"role": "user", "content": "a"}, turn]));
            self.template.run(&variables)
        };
        let text = r#"{"key": 1}"#;
        let needs_text = |content: &Value| {
            render(json!({"key": 1}), content).is_err()
                && render(text.into(), content).is_ok_and(|prompt| prompt.contains(text))
        };
        // Some of these templates show calls only beside a null content, and others fail on one.
        self.template.source.contains("arguments")
            && [Value::Null, "".into()].iter().any(needs_text)
    }

    /// Renders small conversations that have each kind of message and none of the caller's text. They
    /// show which control tokens the template puts together from parts.
    pub fn render_samples(&self) -> String {
        let message = |role: &str| json!({"role": role, "content": "a"});
        let function = json!({"name": "a", "description": "a", "arguments": {},
            "parameters": {"type": "object", "properties": {}}});
        let calls = json!([{"id": "a00000000", "type": "function", "function": function}]);
        let call = json!({"role": "assistant", "content": "", "tool_calls": calls});
        let result =
            json!({"role": "tool", "content": "a", "name": "a", "tool_call_id": "a00000000"});
        let mut samples = Vec::new();
        for role in MessageRole::ALL.map(MessageRole::name) {
            samples.push(json!({"messages": [message(role), message("user")]}));
            samples.push(json!({"messages": [message("user"), message(role)]}));
        }
        samples.extend([
            json!({"messages": [message("user")]}),
            json!({"messages": [message("user")], "documents": [{"title": "a", "text": "a"}]}),
            json!({"messages": [message("user"), call, result], "tools": calls}),
        ]);
        let render = |sample: Value| {
            let mut variables = self.language.templates.special_tokens.clone();
            variables.insert("add_generation_prompt".to_owned(), true.into());
            variables.extend(sample.as_object()?.clone());
            self.content_parts.apply(&mut variables);
            self.template.run(&variables).ok()
        };
        samples.into_iter().filter_map(render).collect::<Vec<_>>().join("\n")
    }
}

/// Returns a call with its arguments as an object, which is what templates expect. Arguments that
/// are not a JSON object stay a string, so that one bad turn does not end a conversation.
fn write_call(ToolCall(mut call): ToolCall, budget: &JsonBudget) -> Result<Value> {
    if let Some(arguments) = call.pointer_mut("/function/arguments")
        && let Some(text) = arguments.as_str()
    {
        let text = if text.trim().is_empty() { "{}" } else { text };
        let parsed = budget.parse("the text of the calls' arguments", text)?;
        if let Some(object) = parsed.filter(Value::is_object) {
            *arguments = object;
        }
    }
    Ok(call)
}

/// Returns a call with its arguments as JSON text.
fn write_call_with_text(ToolCall(mut call): ToolCall) -> Value {
    if let Some(arguments) = call.pointer_mut("/function/arguments")
        && !arguments.is_string()
    {
        *arguments = arguments.to_string().into();
    }
    call
}

/// Replaces what the APIs allow and many templates fail on: content that is null, arguments that
/// are not an object, and a tool without a description or parameters. Returns whether anything changed.
/// With `keeps_text`, arguments stay as they are.
fn simplify(variables: &mut Variables, missing: MissingContent, keeps_text: bool) -> bool {
    let mut has_changed = false;
    for tool in items_mut(variables.get_mut("tools")) {
        let Some(function) = tool.get_mut("function").filter(|function| function.is_object())
        else {
            continue;
        };
        let no_parameters = json!({"type": "object", "properties": {}});
        for (key, empty) in [("description", "".into()), ("parameters", no_parameters)] {
            if function[key].is_null() {
                function[key] = empty;
                has_changed = true;
            }
        }
    }
    for message in messages_mut(variables) {
        // The template of gpt-oss shows the text beside a call as reasoning, and refuses to have both.
        if message["tool_calls"].is_array()
            && !content(message).is_empty()
            && let Some(members) = message.as_object_mut()
        {
            has_changed |= members.shift_remove("thinking").is_some();
        }
        if message["content"].is_null() {
            let mut lines = Vec::new();
            if missing == MissingContent::SpellCalls {
                lines
                    .extend(items(&message["tool_calls"]).map(|call| call["function"].to_string()));
            }
            message["content"] = lines.join("\n").into();
            has_changed = true;
        }
        for call in items_mut(message.get_mut("tool_calls")) {
            if let Some(arguments) = call.pointer_mut("/function/arguments")
                && !arguments.is_object()
                && !keeps_text
            {
                *arguments = json!({"arguments": arguments.take()});
                has_changed = true;
            }
        }
    }
    has_changed
}

/// Ends the last message with a random mark and a space, and returns the mark.
///
/// Searching for the message's own text would not do, since that may also occur in what the template
/// writes after it. The space shows whether the template trims the message.
fn mark_end_of_last_message(variables: &mut Variables) -> String {
    let mark = format!("END{:x}", fastrand::u128(..));
    if let Some(last) = messages_mut(variables).last_mut() {
        let text = match &mut last["content"] {
            Value::Array(parts) => parts.last_mut().map(|part| &mut part["text"]),
            text => Some(text),
        };
        if let Some(text) = text {
            *text = format!("{}{mark} ", text.as_str().unwrap_or_default()).into();
        }
    }
    mark
}

/// Removes the mark and all that follows it, and trims the message if the template would have.
fn cut_at_end_mark(prompt: &mut String, mark: &str) -> Result<()> {
    let Some((before, after)) = prompt.rsplit_once(mark) else {
        let problem = "needs a last message whose text the template keeps";
        return Err(Error::invalid_field("continue_final_message", problem));
    };
    let kept = if after.starts_with(' ') { before } else { before.trim_end() };
    prompt.truncate(kept.len());
    Ok(())
}
