//! The codec of `/v1/completions`.

use std::fmt::Write;

use despina_chat::{
    ChatEvent, ChatStream, CompletionPrompt, CompletionRequest, ContentDelta, Logprobs,
    character_count,
};
use despina_tensor::{Error, Result};
use despina_text::{
    Fields, TokenLogprobs, Tokenizer,
    json::{RawInput, RawInputs},
};
use serde_json::{Map, Value};

use crate::{
    choices::{ChoiceFormat, ChoicesRequest},
    context::DecodeContext,
    json_text::{token_text, write_array},
    options::{self, FormatField, OptionRules, PromptKind},
};

/// OpenAI's limit on a completion that sets no `max_tokens`.
const DEFAULT_MAX_TOKENS: usize = 16;
const PROMPT_FORMS: &str = "a string, an array of token ids, or an array of either";

/// Reads and prepares a completion.
pub fn read(
    context: &DecodeContext,
    fields: &mut Fields,
) -> Result<ChoicesRequest<CompletionFormat>> {
    let model = context.chat_model(fields)?;
    model.model.check_load()?;
    let rules = OptionRules {
        prompt: PromptKind::Raw,
        field_names: "prompt".into(),
        format: FormatField::take_response_format(fields),
    };
    let options = options::read(context, &model.language, fields, rules)?;
    let request = CompletionRequest {
        prompts: read_prompts(fields, model.language.vocabulary)?,
        echo: options.echo,
        default_max_tokens: (!options.is_unlimited).then_some(DEFAULT_MAX_TOKENS),
        options: options.generation,
    };
    let prepared = request.prepare(model, context.tenant, &context.state.warnings)?;
    context.warn_of_unknown(fields);
    let format = CompletionFormat::default();
    Ok(ChoicesRequest { prepared, include_usage: options.include_usage, format })
}

fn read_prompts(fields: &mut Fields, vocabulary: usize) -> Result<Vec<CompletionPrompt>> {
    let read = |prompt| match prompt {
        RawInput::Json(Value::String(text)) => Ok(CompletionPrompt::Text(text)),
        ids => ids.into_tokens("prompt", PROMPT_FORMS, vocabulary).map(CompletionPrompt::Tokens),
    };
    match fields.inputs("prompt") {
        // An empty array is one prompt of no tokens, which is refused as such.
        Some(RawInputs::List(prompts)) if prompts.is_empty() => {
            Ok(vec![CompletionPrompt::Tokens(Vec::new())])
        }
        Some(RawInputs::List(prompts)) => prompts.into_iter().map(read).collect(),
        Some(RawInputs::One(prompt)) => Ok(vec![read(prompt)?]),
        None => Err(Error::invalid_field("prompt", format_args!("is required: {PROMPT_FORMS}"))),
    }
}

/// The form of a completion's choice, which holds a `text`.
#[derive(Default)]
pub struct CompletionFormat {
    /// For each choice, the number of characters in the tokens whose log-probabilities have been
    /// written. It begins below zero if an echoed prompt's tokens spell more than its text.
    text_offsets: Vec<isize>,
}

impl ChoiceFormat for CompletionFormat {
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";
    const FINISHES_IN_OWN_CHUNK: bool = false;

    fn opening_choice(_: usize) -> Option<Value> {
        None
    }

    fn write_members(&mut self, out: &mut String, stream: &ChatStream, event: &ChatEvent) {
        // A completion is not searched for reasoning or calls, so it has one text at most.
        let text = match event.content.first() {
            Some(ContentDelta::Text(text)) => text.as_str(),
            _ => "",
        };
        let _ = write!(out, r#""text":{},"logprobs":"#, Value::from(text));
        if stream.has_logprobs() {
            self.text_offsets.resize(stream.choice_count(), 0);
            let text_offset = &mut self.text_offsets[event.choice];
            write_logprobs(out, stream.tokenizer(), &event.logprobs, text_offset);
        } else {
            *out += "null";
        }
    }
}

/// Writes log-probabilities in the legacy form, which has four parallel arrays. `text_offset` is
/// advanced past the tokens.
fn write_logprobs(
    out: &mut String,
    tokenizer: &Tokenizer,
    logprobs: &Logprobs,
    text_offset: &mut isize,
) {
    let text_of = |token| token_text(tokenizer.piece(token), "bytes:");
    // An echoed prompt's first token has null for its log-probabilities.
    let first = logprobs.first_prompt_token.into_iter();
    let tokens = first.clone().chain(logprobs.tokens.iter().map(|position| position.token));
    let positions = first.map(|_| None).chain(logprobs.tokens.iter().map(Some));
    let top_logprobs = |position: &TokenLogprobs| {
        let chosen = (position.token, position.logprob);
        let mut top = Map::new();
        for (token, logprob) in position.top.iter().copied().chain([chosen]) {
            top.entry(text_of(token)).or_insert(logprob.into());
        }
        top
    };
    let logprob =
        |position: Option<&TokenLogprobs>| Value::from(position.map(|chosen| chosen.logprob));

    *out += r#"{"tokens":"#;
    write_array(out, tokens.clone().map(|token| Value::from(text_of(token))));
    *out += r#","token_logprobs":"#;
    write_array(out, positions.clone().map(logprob));
    *out += r#","top_logprobs":"#;
    write_array(out, positions.map(|position| Value::from(position.map(top_logprobs))));
    *out += r#","text_offset":"#;
    *text_offset -= logprobs.hidden_characters as isize;
    let start_of = |token| {
        let start = 0.max(*text_offset);
        *text_offset += character_count(tokenizer.piece(token)) as isize;
        start
    };
    write_array(out, tokens.map(start_of));
    out.push('}');
}
