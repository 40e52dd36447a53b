//! Reads the fields that chats and Responses pass to the chat template beside their messages. Most
//! are vLLM's extensions to OpenAI's API.

use despina_chat::{
    ChatMessage, ChatModel, ChatTemplate, Conversation, CustomTemplate, PromptEnding,
};
use despina_tensor::{Error, Result};
use despina_text::{Fields, mismatch};
use serde_json::Value;

use crate::context::DecodeContext;

/// Reads a conversation. Each endpoint has its own form of tools and of messages, and its own field
/// for the reasoning effort. `read_messages` is called only once a template has been found.
pub fn read(
    context: &DecodeContext,
    model: &ChatModel,
    fields: &mut Fields,
    tool_definitions: Vec<Value>,
    effort_field: &'static str,
    read_messages: impl FnOnce(&mut Fields) -> Result<Vec<ChatMessage>>,
) -> Result<Conversation> {
    let custom_template = read_custom_template(context, fields)?;
    let template = ChatTemplate::choose(model, custom_template.as_ref(), &tool_definitions)?;
    let messages = read_messages(fields)?;
    let ending = read_ending(fields)?;
    let documents = read_objects(fields, "documents")?;
    // An effort that the template would ignore stays in `fields`, and so gets a warning.
    let reasoning_effort =
        if template.reads_reasoning_effort() { fields.text(effort_field)? } else { None };
    let template_variables = fields.object("chat_template_kwargs")?.unwrap_or_default();
    Ok(Conversation {
        messages,
        tool_definitions,
        documents,
        ending,
        reasoning_effort,
        template_variables,
        custom_template,
    })
}

/// Returns the error for a conversation that has no messages in `field`.
pub fn no_messages(field: &str) -> Error {
    Error::invalid_field(field, "is required: an array of at least one message")
}

/// Takes a field that must be an array of objects.
pub fn read_objects(fields: &mut Fields, name: &'static str) -> Result<Option<Vec<Value>>> {
    let items = fields.array(name)?;
    for (index, item) in items.iter().flatten().enumerate() {
        if !item.is_object() {
            return Err(mismatch(&format!("{name}[{index}]"), "an object", item));
        }
    }
    Ok(items)
}

fn read_custom_template(
    context: &DecodeContext,
    fields: &mut Fields,
) -> Result<Option<CustomTemplate>> {
    let Some(source) = fields.text("chat_template")? else { return Ok(None) };
    let Some(sandbox) = context.state.sandbox else {
        let problem = "needs a server that was started with --trust-request-chat-template";
        return Err(Error::invalid_field("chat_template", problem));
    };
    Ok(Some(CustomTemplate { source, sandbox }))
}

fn read_ending(fields: &mut Fields) -> Result<PromptEnding> {
    let continues = fields.flag("continue_final_message")?.unwrap_or(false);
    let opens_turn = fields.flag("add_generation_prompt")?.unwrap_or(!continues);
    match (continues, opens_turn) {
        (false, true) => Ok(PromptEnding::NewTurn),
        (false, false) => Ok(PromptEnding::AfterLastMessage),
        (true, false) => Ok(PromptEnding::InsideLastMessage),
        (true, true) => {
            let problem = "cannot go with 'add_generation_prompt'";
            Err(Error::invalid_field("continue_final_message", problem))
        }
    }
}
