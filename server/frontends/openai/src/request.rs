//! From the body of a chat or completion request to prompts that are known to fit.

use despina_core::Request;
use despina_text::{Fault, Fields, Language, Sampling, Token, check_logprob_count};
use serde_json::Value;

use crate::{
    Shared,
    dialect::Dialect,
    messages,
    models::{self, Speaker},
};

/// For a completion with no `max_tokens`.
const USUAL_MAX_TOKENS: usize = 16;
/// Prompts times `n`.
const MAX_CHOICES: usize = 2048;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Chat,
    Completion,
}

pub struct Asked {
    pub kind: Kind,
    pub speaker: Speaker,
    pub prompts: Vec<Prompt>,
    pub requests: Vec<Request>,
    pub sampling: Sampling,
    pub stream: bool,
    pub include_usage: bool,
}

#[derive(Clone)]
pub struct Prompt {
    /// Unless it came as tokens.
    pub text: Option<String>,
    pub tokens: Vec<Token>,
    pub max_tokens: usize,
    /// What each of its choices begins with.
    pub echo: String,
}

pub fn read(shared: &Shared, kind: Kind, fields: &mut Fields) -> Result<Asked, Fault> {
    let speaker = models::named(shared, fields)?;
    let language = &*speaker.language;
    let (stream, echoes) = (
        fields.flag("stream")?.unwrap_or(false),
        kind == Kind::Completion && fields.flag("echo")? == Some(true),
    );
    let include_usage = include_usage(shared, fields, stream)?;
    refuse_what_we_lack(fields)?;
    let sampling = sampling(kind, fields, language, echoes)?;
    let add_special_tokens = fields.flag("add_special_tokens")?.unwrap_or(kind == Kind::Completion);
    let (field, usual, given) = match kind {
        Kind::Chat => {
            let has_tools = fields
                .peek("tools")
                .and_then(Value::as_array)
                .is_some_and(|tools| !tools.is_empty());
            if has_tools && fields.peek("tool_choice").is_none_or(|choice| choice != "none") {
                let warning = "a request's 'tools' reach its template, but calls come back as text, not as 'tool_calls'";
                shared.unknown.warn(warning.to_owned());
            }
            let is_free = |choice: &Value| choice == "auto" || choice == "none";
            fields.refuse_unless("tool_choice", is_free, "only 'auto' and 'none' are")?;
            ("messages", None, vec![messages::render(shared, &speaker, fields)?.into()])
        }
        Kind::Completion => ("prompt", Some(USUAL_MAX_TOKENS), split_prompts(fields)?),
    };
    if given.len() * sampling.n > MAX_CHOICES {
        let problem = format!(
            "has {} prompts of {} choices, over the limit of {MAX_CHOICES} choices",
            given.len(),
            sampling.n
        );
        return Err(Fault::new(field, problem));
    }
    let prompt = |given: Value| {
        let (tokens, text) = match given {
            Value::String(text) => (language.encode(field, &text, add_special_tokens)?, Some(text)),
            Value::Array(ids) => (Fields::read_tokens(field, &ids, language.vocabulary)?, None),
            other => return Err(Fault::mismatch(field, PROMPT_FORMS, &other)),
        };
        let max_tokens = language.limit(field, &tokens, &sampling, usual)?;
        let echo = match &text {
            _ if !echoes => String::new(),
            Some(text) => text.clone(),
            None => language.tokenizer.decode(&tokens, false)?,
        };
        Ok(Prompt { text, tokens, max_tokens, echo })
    };
    let prompts = given.into_iter().map(prompt).collect::<Result<Vec<_>, Fault>>()?;
    check_logprob_count(
        prompts.iter().map(|one| sampling.logprob_count(one.tokens.len(), one.max_tokens)).sum(),
    )?;
    shared.unknown.report(fields);
    let dialect = Dialect { model: &speaker.model, language, sampling: &sampling, stream };
    let requests = dialect.requests(&prompts, &shared.unknown)?;
    Ok(Asked { kind, speaker, prompts, requests, sampling, stream, include_usage })
}

const PROMPT_FORMS: &str = "a string, an array of token ids, or an array of either";

fn split_prompts(fields: &mut Fields) -> Result<Vec<Value>, Fault> {
    match fields.take("prompt") {
        Some(Value::Array(items)) if items.first().is_some_and(|first| !first.is_number()) => {
            Ok(items)
        }
        Some(one) => Ok(vec![one]),
        None => Err(Fault::new("prompt", format_args!("is required: {PROMPT_FORMS}"))),
    }
}

/// Takes the options that OpenAI names or bounds in its own way, and then the rest.
fn sampling(
    kind: Kind,
    fields: &mut Fields,
    language: &Language,
    echoes: bool,
) -> Result<Sampling, Fault> {
    let temperature = fields.number("temperature", 0.0..=2.0)?;
    let lengths = usize::from(!echoes)..=usize::MAX;
    let older = fields.count("max_tokens", lengths.clone())?;
    let max_tokens = fields.count("max_completion_tokens", lengths)?.or(older);
    let tops = 0..=Sampling::MAX_TOP_LOGPROBS;
    let logprobs = match kind {
        Kind::Completion => fields.count("logprobs", tops)?,
        Kind::Chat => match (fields.flag("logprobs")?, fields.count("top_logprobs", tops)?) {
            (Some(true), top) => Some(top.unwrap_or(0)),
            (_, None | Some(0)) => None,
            _ => return Err(Fault::new("top_logprobs", "needs 'logprobs' to be true")),
        },
    };
    let rest = language.defaults.read(fields, language.vocabulary)?;
    let sampling = Sampling {
        temperature: temperature.unwrap_or(rest.temperature),
        max_tokens,
        logprobs,
        prompt_logprobs: logprobs.filter(|_| echoes),
        ..rest
    };
    sampling.check_lengths().map(|()| sampling)
}

fn include_usage(shared: &Shared, fields: &mut Fields, stream: bool) -> Result<bool, Fault> {
    let Some(options) = fields.object("stream_options")? else { return Ok(false) };
    let mut options = Fields::new(options, false);
    let include_usage = options.flag("include_usage")?.unwrap_or(false);
    if !stream {
        return Err(Fault::new("stream_options", "needs 'stream' to be true"));
    }
    shared.unknown.report(&options);
    Ok(include_usage)
}

fn refuse_what_we_lack(fields: &mut Fields) -> Result<(), Fault> {
    const OUT: &str = "leave it out";
    let is_empty = |value: &Value| value == "" || value.as_array().is_some_and(Vec::is_empty);
    fields.refuse_unless(
        "response_format",
        |format| format["type"] == "text",
        "only type 'text' is",
    )?;
    fields.refuse_unless(
        "modalities",
        |all| *all == serde_json::json!(["text"]),
        "only 'text' is",
    )?;
    fields.refuse_unless("store", |store| store == false, "nothing is stored, so leave it out")?;
    fields.refuse_unless("echo", |echo| echo == false, "it is for /v1/completions")?;
    fields.refuse_unless(
        "prompt_logprobs",
        |_| false,
        "use /v1/completions with 'echo' and 'logprobs'",
    )?;
    fields.refuse_unless("functions", is_empty, "use 'tools'")?;
    fields.refuse_unless(
        "function_call",
        |call| call == "none" || call == "auto",
        "use 'tools'",
    )?;
    ["suffix", "audio", "web_search_options"]
        .into_iter()
        .try_for_each(|name| fields.refuse_unless(name, is_empty, OUT))
}
