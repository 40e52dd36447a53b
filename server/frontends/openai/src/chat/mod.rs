//! The codec of `/v1/chat/completions`.

mod messages;
mod response;

use despina_chat::{ChatModel, ChatRequest, Conversation};
use despina_tensor::Result;
use despina_text::Fields;
use serde_json::Value;

pub use self::response::ChatFormat;
use crate::{
    choices::ChoicesRequest,
    context::DecodeContext,
    conversation,
    options::{self, FormatField, OptionRules, PromptKind},
    tools,
};

/// Reads and prepares a chat.
pub fn read(context: &DecodeContext, fields: &mut Fields) -> Result<ChoicesRequest<ChatFormat>> {
    let model = context.chat_model(fields)?;
    model.model.check_load()?;
    let rules = OptionRules {
        prompt: PromptKind::Messages,
        field_names: "messages".into(),
        format: FormatField::take_response_format(fields),
    };
    let options = options::read(context, &model.language, fields, rules)?;
    let tool_definitions = fields.array("tools")?.unwrap_or_default();
    let tools = tools::read(fields, &tool_definitions, ".function")?;
    let conversation = read_conversation(context, &model, fields, tool_definitions)?;

    let request = ChatRequest { conversation, tools, options: options.generation };
    let prepared = request.prepare(model, context.tenant, &context.state.warnings)?;
    context.warn_of_unknown(fields);
    Ok(ChoicesRequest { prepared, include_usage: options.include_usage, format: ChatFormat })
}

/// Reads the part of a chat that its template sees.
pub fn read_conversation(
    context: &DecodeContext,
    model: &ChatModel,
    fields: &mut Fields,
    tool_definitions: Vec<Value>,
) -> Result<Conversation> {
    conversation::read(context, model, fields, tool_definitions, "reasoning_effort", messages::read)
}
