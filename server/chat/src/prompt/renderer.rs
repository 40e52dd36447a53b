//! Writes a typed conversation as a template's variables, and renders those.

use std::borrow::Cow;

use despina_tensor::{Error, Result};
use despina_text::{Language, json::JsonBudget};
use serde_json::{Value, json};

use super::{
    ChatTemplate,
    content_parts::ContentParts,
    variables::{Variables, append_paragraph, items, items_mut, messages_mut},
};
use crate::{ChatMessage, ContentPart, Conversation, MessageRole, PromptEnding, ToolCall};

/// A template, with everything about one request that each rendering of it needs.
pub struct Renderer<'a> {
    language: &'a Language,
    template: ChatTemplate<'a>,
    ending: PromptEnding,
    /// The field that is blamed if the template fails.
    blamed_field: &'a str,
    pub content_parts: ContentParts,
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
        };
        let variables = renderer.write_variables(conversation)?;
        // A template cannot read the text of a part without this word.
        if template.source.contains("text") {
            let roles = ContentParts::find_roles(&variables, &|tagged| renderer.render(tagged));
            renderer.content_parts.set_roles(roles);
        }
        Ok((renderer, variables))
    }

    fn write_variables(&mut self, conversation: Conversation) -> Result<Variables> {
        let knows_developer = self.template.knows_developer_role();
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
    fn write_message(&mut self, message: ChatMessage, budget: &JsonBudget) -> Result<Value> {
        let mut object = Value::Object(message.template_keys);
        object["role"] = message.role.name().into();
        if let Some(id) = message.tool_call_id {
            object["tool_call_id"] = id.into();
        }
        if let Some(parts) = message.content {
            let texts = parts.into_iter().map(|ContentPart::Text(text)| text).collect();
            object["content"] = self.content_parts.join(texts).into();
        }
        if let Some(reasoning) = message.reasoning {
            object["reasoning_content"] = reasoning.into();
        }
        if let Some(name) = message.name {
            object["name"] = name.into();
        }
        if !message.tool_calls.is_empty() {
            let calls = message.tool_calls.into_iter().map(|call| write_call(call, budget));
            object["tool_calls"] = calls.collect::<Result<_>>()?;
        }
        if let Some(refusal) = message.refusal.filter(|refusal| !refusal.is_empty()) {
            append_paragraph(&mut object, &refusal);
        }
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
        let continues = self.ending == PromptEnding::InsideLastMessage;
        let end_mark = continues.then(|| mark_end_of_last_message(variables.to_mut()));
        let mut outcome = self.template.run(&variables);
        if outcome.is_err() && simplify(variables.to_mut(), missing) {
            outcome = self.template.run(&variables);
        }
        let mut prompt = outcome.map_err(|error| error.with_field(self.blamed_field))?;
        if let Some(mark) = end_mark {
            cut_at_end_mark(&mut prompt, &mark)?;
        }
        Ok(prompt)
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

/// Replaces what the APIs allow and many templates fail on: content that is null, and arguments
/// that are not an object. Returns whether anything changed.
fn simplify(variables: &mut Variables, missing: MissingContent) -> bool {
    let mut has_changed = false;
    for message in messages_mut(variables) {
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
