//! Turns a conversation into the text and the tokens of its prompt.
//!
//! `variables` builds what the template reads, and `renderer` runs the template. Two promises go
//! beyond what `transformers` does: `fallback` makes sure that the prompt holds all of the
//! conversation, and `escape` that only the template writes control tokens.

mod content_parts;
mod earlier_calls;
mod earlier_reasoning;
mod escape;
mod fallback;
mod omissions;
mod own_markers;
mod renderer;
mod sandbox;
mod template;
#[cfg(test)]
mod tests;
mod variables;

use despina_tensor::Result;
use despina_text::{Escaper, Language, Token};

use self::{
    earlier_calls::CallStyle,
    renderer::Renderer,
    variables::{Variables, content, items},
};
pub use self::{
    sandbox::{Sandbox, render_for_parent},
    template::ChatTemplate,
};
use crate::{
    ChatModel, Conversation, PromptEnding,
    reasoning::{Reasoning, ReasoningFormat},
    tools::{CallFormat, families},
};

/// A chat's prompt, with what its template shows about the form of the answer.
pub struct ChatPrompt {
    pub text: String,
    pub tokens: Vec<Token>,
    /// Whether `text` spells out control tokens that are ordinary text in `tokens`.
    pub has_escapes: bool,
    /// The format in which the model has been told to write calls, if it is one that we know.
    pub call_format: Option<&'static CallFormat>,
    /// The number of calls in the conversation.
    pub call_count: usize,
    /// The reasoning that the answer may have, or `None` if the model does not reason.
    pub reasoning: Option<Reasoning>,
}

/// In each of these methods, `field` is the caller's name for the messages, which errors use.
impl Conversation {
    /// Returns what the template alone makes of the conversation, as `transformers` would.
    pub fn apply_template(mut self, model: &ChatModel, field: &str) -> Result<String> {
        let custom = self.custom_template.take();
        let template = ChatTemplate::choose(model, custom.as_ref(), &self.tool_definitions)?;
        let (renderer, variables) = Renderer::new(&model.language, template, self, field)?;
        renderer.render_unaided(&variables)
    }

    /// Returns the tokens that the model would get. `check_size` may refuse the prompt's text before
    /// that is tokenised.
    pub fn tokenize(
        self,
        model: &ChatModel,
        field: &str,
        add_special_tokens: bool,
        check_size: impl Fn(&str) -> Result<()>,
    ) -> Result<Vec<Token>> {
        Ok(self.into_prompt(model, field, add_special_tokens, check_size)?.tokens)
    }

    pub(crate) fn into_prompt(
        mut self,
        model: &ChatModel,
        field: &str,
        add_special_tokens: bool,
        check_size: impl Fn(&str) -> Result<()>,
    ) -> Result<ChatPrompt> {
        let custom = self.custom_template.take();
        let template = ChatTemplate::choose(model, custom.as_ref(), &self.tool_definitions)?;
        self.render(&model.language, template, field, add_special_tokens, check_size)
    }

    fn render(
        self,
        language: &Language,
        template: ChatTemplate<'_>,
        field: &str,
        add_special_tokens: bool,
        check_size: impl Fn(&str) -> Result<()>,
    ) -> Result<ChatPrompt> {
        let continues = self.ending == PromptEnding::InsideLastMessage;
        let call_count = self.messages.iter().map(|message| message.tool_calls.len()).sum();
        let (mut renderer, mut variables) = Renderer::new(language, template, self, field)?;
        let last_message = items(&variables["messages"]).last().filter(|_| continues);
        let continued_text = last_message.map(|message| content(message).to_owned());
        let reasoning_format = ReasoningFormat::of_model(template.source, &language.tokenizer);
        let format = families::of_template(template.source);
        renderer.prepare_for_model(format);

        let mut calls = CallStyle { format, markers: &renderer.own_markers };
        let render = |variables: &Variables| renderer.render(variables);
        let mut text = fallback::render_all(&mut variables, &mut calls, field, &render)?;
        check_size(&text)?;

        // If the caller's text could spell a control token, the prompt is rendered again with marks
        // in that text, which show where the spelling came from.
        let samples = || renderer.render_samples();
        let escaper = Escaper::new(language, template.source, &samples);
        renderer.content_parts.apply(&mut variables);
        escape::mark_variables(&escaper, language, reasoning_format, field, &mut variables)?;
        let marked = escaper.has_marked().then(|| renderer.render(&variables)).transpose()?;
        let marked = marked.filter(|marked| escaper.hides_control_token(marked));
        let tokens = match &marked {
            Some(marked) => {
                text = escaper.unmarked(marked);
                check_size(&text)?;
                escaper.encode(marked, add_special_tokens)?
            }
            None => language.tokenizer.encode(&text, add_special_tokens)?,
        };

        Ok(ChatPrompt {
            reasoning: reasoning_format
                .map(|format| format.after(&text, continued_text.as_deref())),
            text,
            tokens,
            has_escapes: marked.is_some(),
            call_format: calls.format,
            call_count,
        })
    }
}
