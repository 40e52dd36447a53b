//! Chooses the chat template for a request, and runs it.

use despina_tensor::{Error, Quoted, Result};
use despina_text::template;
use serde_json::Value;

use super::{Sandbox, variables::Variables};
use crate::{ChatModel, CustomTemplate};

/// The Jinja template that a request's conversation is rendered with.
#[derive(Clone, Copy)]
pub struct ChatTemplate<'a> {
    pub(crate) source: &'a str,
    /// The sandbox to run in, if the template came with the request.
    pub(crate) sandbox: Option<Sandbox>,
}

impl<'a> ChatTemplate<'a> {
    /// Returns the request's own template, or else the model's. A model may have a second template
    /// for requests with tools.
    pub fn choose(
        model: &'a ChatModel,
        custom: Option<&'a CustomTemplate>,
        tool_definitions: &[Value],
    ) -> Result<Self> {
        if let Some(custom) = custom {
            return Ok(Self { source: &custom.source, sandbox: Some(custom.sandbox) });
        }
        match model.language.templates.choose(!tool_definitions.is_empty()) {
            Some(source) => Ok(Self { source, sandbox: None }),
            None => {
                let cause = format!("model {} has no chat template", Quoted(&model.name));
                let advice = "use /v1/completions, or start the server with --chat-template FILE";
                Err(Error::invalid(cause).with_advice(advice))
            }
        }
    }

    /// Returns whether a reasoning effort can have any effect on the prompt.
    pub fn reads_reasoning_effort(&self) -> bool {
        self.source.contains("reasoning_effort")
    }

    pub(crate) fn knows_developer_role(&self) -> bool {
        self.source.contains("'developer'") || self.source.contains("\"developer\"")
    }

    /// Returns whether the template takes reasoning as a part of a message's content, as Mistral's do.
    pub(crate) fn reads_thinking_parts(&self) -> bool {
        self.source.contains("== 'thinking'") || self.source.contains("== \"thinking\"")
    }

    pub(crate) fn run(&self, variables: &Variables) -> Result<String> {
        match self.sandbox {
            Some(sandbox) => sandbox.render(self.source, variables),
            None => template::render(self.source, variables),
        }
    }
}
