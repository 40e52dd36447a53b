//! From the body of a chat or completion request to prompts that are known to fit.

use std::{future::poll_fn, sync::Arc};

use despina_core::{Request, Tenant};
use despina_tensor::{Error, ErrorCode, Quoted, Result};
use despina_text::{
    Compilation, Constraint, Fields, Language, Sampling, Token, check_echo_bytes,
    check_logprob_count,
    json::{Input, Inputs},
};
use serde_json::Value;

use crate::{
    Shared,
    dialect::{Dialect, MODEL_DEFAULTS},
    foreign,
    messages::{ChatPrompt, Conversation},
    models::{self, Speaker},
    parser::THINK,
    tools::{self, Format, Outline, Reasoning, Tools},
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
    /// `None` if the answer is only prose.
    pub outline: Option<Arc<Outline>>,
    /// The field that the sampling's constraint came from.
    pub constrained_by: Option<String>,
    /// Takes the place of the sampling's constraint. While it is held, the model finds it compiled.
    pub grammar: Option<Compilation>,
}

impl Asked {
    /// The constraint is compiled here, so that a fault in it comes before the stream.
    pub fn begin_compiling(mut self, tenant: Tenant) -> Result<Self> {
        if let Some(constraint) = self.sampling.constraint.take() {
            let begun = self.speaker.language.compile(&constraint, tenant);
            self.grammar = Some(begun.map_err(|error| self.unusable(error))?);
        }
        Ok(self)
    }

    pub async fn compiled(self) -> Result<Self> {
        if let Some(grammar) = &self.grammar {
            poll_fn(|context| grammar.poll(context)).await.map_err(|error| self.unusable(error))?;
        }
        Ok(self)
    }

    pub fn unusable(&self, error: Error) -> Error {
        let field = self.constrained_by.clone();
        let name = Quoted(field.as_deref().unwrap_or_default());
        let error = error.context(format_args!("{name} cannot be used"));
        match field {
            Some(field) => error.with_field(&field),
            None => error,
        }
    }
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

enum Given {
    Chat(ChatPrompt),
    /// A completion's text or token ids, in which the caller may write control tokens.
    Raw(Input),
}

pub fn read(shared: &Shared, kind: Kind, fields: &mut Fields) -> Result<Asked> {
    let speaker = models::named(shared, fields)?;
    speaker.model.check_load()?;
    let language = &*speaker.language;
    let (stream, echoes) = (
        fields.flag("stream")?.unwrap_or(false),
        kind == Kind::Completion && fields.flag("echo")? == Some(true),
    );
    let include_usage = include_usage(shared, fields, stream)?;
    refuse_what_we_lack(fields)?;
    let is_endless = foreign::rename(fields)?;
    let (mut constraint, mut outline) = (tools::read_constraint(fields)?, None);
    let is_left_out = |name: &&str| fields.peek(name).is_none();
    let left_out = Vec::from_iter(MODEL_DEFAULTS.into_iter().filter(is_left_out));
    let mut sampling = sampling(kind, fields, language, echoes)?;
    foreign::refuse_for_generation(fields, &sampling)?;
    let add_special_tokens = fields.flag("add_special_tokens")?.unwrap_or(kind == Kind::Completion);
    let (field, usual, given) = match kind {
        Kind::Chat => {
            let prompt;
            (prompt, outline) =
                chat(shared, &speaker, fields, &mut constraint, add_special_tokens)?;
            ("messages", None, vec![Given::Chat(prompt)])
        }
        Kind::Completion => (
            "prompt",
            (!is_endless).then_some(USUAL_MAX_TOKENS),
            split_prompts(fields)?.into_iter().map(Given::Raw).collect(),
        ),
    };
    if let Some((field, _)) = constraint.as_ref().filter(|_| !Dialect::is_ours(&speaker.model)) {
        let advice = match field.as_str() {
            "tools" => "leave out 'strict' and 'tool_choice'",
            _ => "leave it out",
        };
        let error = Error::invalid_field(
            field,
            format_args!("cannot be enforced for a model on another kind of server; {advice}"),
        );
        return Err(error.with_code(ErrorCode::UnsupportedParameter));
    }
    let constrained_by;
    (constrained_by, sampling.constraint) = constraint.unzip();
    let asks_to_skip = sampling.skip_special_tokens;
    sampling.skip_special_tokens &=
        !outline.as_ref().is_some_and(|it| has_special_markers(it, language));
    if given.len() * sampling.n > MAX_CHOICES {
        let problem = format!(
            "has {} prompts of {} choices, over the limit of {MAX_CHOICES} choices",
            given.len(),
            sampling.n
        );
        return Err(Error::invalid_field(field, problem));
    }
    let prompt = |given: Given| {
        let (tokens, text) = match given {
            Given::Chat(ChatPrompt { tokens, text, .. }) => (tokens, Some(text)),
            Given::Raw(Input::Json(Value::String(text))) => {
                (language.encode(field, &text, add_special_tokens)?, Some(text))
            }
            Given::Raw(ids) => (ids.into_tokens(field, PROMPT_FORMS, language.vocabulary)?, None),
        };
        let max_tokens = language.limit(field, &tokens, &sampling, usual)?;
        let echo = match &text {
            _ if !echoes => String::new(),
            Some(text) => text.clone(),
            None => language.tokenizer.decode(&tokens, false)?,
        };
        Ok(Prompt { text, tokens, max_tokens, echo })
    };
    let prompts = given.into_iter().map(prompt).collect::<Result<Vec<_>>>()?;
    check_logprob_count(
        prompts.iter().map(|one| sampling.logprob_count(one.tokens.len(), one.max_tokens)).sum(),
    )?;
    check_echo_bytes(
        prompts.iter().map(|one| sampling.echo_bytes(one.tokens.len(), &one.echo)).sum(),
    )?;
    shared.unknown.report(fields);
    let dialect = Dialect {
        model: &speaker.model,
        language,
        sampling: &sampling,
        left_out: &left_out,
        asks_to_skip,
        is_unlimited: sampling.max_tokens.or(usual).is_none(),
        stream,
    };
    let requests = dialect.requests(&prompts, &shared.unknown)?;
    Ok(Asked {
        kind,
        speaker,
        prompts,
        requests,
        sampling,
        stream,
        include_usage,
        outline: outline.map(Arc::new),
        constrained_by,
        grammar: None,
    })
}

/// Gives the prompt, and makes `constraint` one for the whole answer.
fn chat(
    shared: &Shared,
    speaker: &Speaker,
    fields: &mut Fields,
    constraint: &mut Option<(String, Constraint)>,
    add_special_tokens: bool,
) -> Result<(ChatPrompt, Option<Outline>)> {
    let tools = Tools::read(fields)?;
    let prompt = Conversation::read(shared, speaker, fields)?
        .into_prompt(add_special_tokens, |text| speaker.language.check_size("messages", text))?;
    if prompt.has_escapes && !Dialect::is_ours(&speaker.model) {
        return Err(Error::invalid_field(
            "messages",
            "spells out one of the model's control tokens, which a model on another kind of server would obey; take it out",
        ));
    }
    let ChatPrompt { format, reasoning, .. } = prompt;
    let format =
        format.or(tools.is_forced.then_some(Format::Plain)).filter(|_| !tools.functions.is_empty());
    if format.is_none() && !tools.functions.is_empty() {
        shared.unknown.warn(format!(
            "model '{}' has no format for calls that we know, so it calls a tool only where 'tool_choice' forces it",
            speaker.model.name()
        ));
    }
    let names = tools.functions.iter().map(|function| function.name.clone()).collect();
    let is_single = tools.is_single;
    let mut outline = Outline { format, names, is_single, is_either: false, reasoning };
    *constraint =
        tools::constrain(constraint.take(), &tools, &mut outline, &speaker.language.tokenizer)?;
    Ok((prompt, (format.is_some() || outline.reasoning != Reasoning::None).then_some(outline)))
}

/// The parser must see those, so they cannot be skipped.
fn has_special_markers(outline: &Outline, Language { tokenizer, .. }: &Language) -> bool {
    let opener = outline.format.filter(|format| !format.is_bare()).map(Format::opener);
    let mut markers =
        opener.into_iter().chain((outline.reasoning != Reasoning::None).then_some(THINK[1]));
    markers.any(|marker| tokenizer.find(marker).is_some_and(|token| tokenizer.is_special(token)))
}

const PROMPT_FORMS: &str = "a string, an array of token ids, or an array of either";

fn split_prompts(fields: &mut Fields) -> Result<Vec<Input>> {
    match fields.inputs("prompt") {
        Some(Inputs::List(prompts)) if prompts.is_empty() => Ok(vec![Input::Ids(Vec::new())]),
        Some(Inputs::List(prompts)) => Ok(prompts),
        Some(Inputs::One(prompt)) => Ok(vec![prompt]),
        None => Err(Error::invalid_field("prompt", format_args!("is required: {PROMPT_FORMS}"))),
    }
}

/// Takes the options that OpenAI names or bounds in its own way, and then the rest.
fn sampling(
    kind: Kind,
    fields: &mut Fields,
    language: &Language,
    echoes: bool,
) -> Result<Sampling> {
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
            _ => return Err(Error::invalid_field("top_logprobs", "needs 'logprobs' to be true")),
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

fn include_usage(shared: &Shared, fields: &mut Fields, stream: bool) -> Result<bool> {
    let Some(options) = fields.object("stream_options")? else { return Ok(false) };
    let mut options = Fields::new(options, false);
    let include_usage = options.flag("include_usage")?.unwrap_or(false);
    if !stream {
        return Err(Error::invalid_field("stream_options", "needs 'stream' to be true"));
    }
    shared.unknown.report(&options);
    Ok(include_usage)
}

fn refuse_what_we_lack(fields: &mut Fields) -> Result<()> {
    const OUT: &str = "leave it out";
    let is_empty = |value: &Value| value == "" || value.as_array().is_some_and(Vec::is_empty);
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
