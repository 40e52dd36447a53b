//! Reads the options that chats, completions and Responses have in common: streaming, sampling and
//! the format of the answer.

use despina_chat::{GenerationOptions, OPTIONS_WITH_MODEL_DEFAULTS, ResponseFormat};
use despina_tensor::{Error, Result};
use despina_text::{Constraint, FieldNames, Fields, Language, SamplingParams, mismatch};
use serde_json::{Value, json};

use crate::{context::DecodeContext, foreign_options};

/// The ways in which one endpoint's options differ from another's.
pub struct OptionRules {
    pub prompt: PromptKind,
    pub field_names: FieldNames<'static>,
    pub format: FormatField,
}

/// What an endpoint's prompt is made of.
#[derive(Clone, Copy, PartialEq)]
pub enum PromptKind {
    /// The prompt is a conversation, and its template writes any special tokens.
    Messages,
    /// The prompt is text or tokens, which may be echoed.
    Raw,
}

/// The field that gives the format of the answer, as the request has it.
pub struct FormatField {
    pub value: Option<Value>,
    /// The path of the field in the request.
    pub path: &'static str,
    /// The keys that lead from the field to its JSON schema.
    pub schema_keys: &'static [&'static str],
}

impl FormatField {
    /// Takes the field in which chats and completions have their format.
    pub fn take_response_format(fields: &mut Fields) -> Self {
        let path = "response_format";
        Self { value: fields.take(path), path, schema_keys: &["json_schema", "schema"] }
    }
}

/// A request's options: those for the chat layer, and those that only its codec needs.
pub struct RequestOptions {
    pub generation: GenerationOptions,
    /// Whether a stream ends with a chunk of token counts.
    pub include_usage: bool,
    /// Whether each choice begins with its prompt.
    pub echo: bool,
    /// Whether the request asks in so many words for an answer of any length.
    pub is_unlimited: bool,
}

pub fn read(
    context: &DecodeContext,
    language: &Language,
    fields: &mut Fields,
    rules: OptionRules,
) -> Result<RequestOptions> {
    let OptionRules { prompt, field_names, format } = rules;
    let stream = fields.flag("stream")?.unwrap_or(false);
    let echo = prompt == PromptKind::Raw && fields.flag("echo")? == Some(true);
    let include_usage = read_include_usage(context, fields, stream)?;
    refuse_unsupported(fields)?;
    let is_unlimited = foreign_options::translate(fields)?;
    let response_format = read_response_format(fields, format)?;
    let is_unset = |name: &&str| fields.peek(name).is_none();
    let unset_options = OPTIONS_WITH_MODEL_DEFAULTS.into_iter().filter(is_unset).collect();
    let sampling = read_sampling(fields, language, prompt, echo)?;
    sampling.check_lengths(field_names.max_tokens)?;
    foreign_options::refuse_for_generation(fields, &sampling)?;
    let add_special_tokens =
        fields.flag("add_special_tokens")?.unwrap_or(prompt == PromptKind::Raw);
    let generation = GenerationOptions {
        sampling,
        unset_options,
        response_format,
        add_special_tokens,
        stream,
        field_names,
    };
    Ok(RequestOptions { generation, include_usage, echo, is_unlimited })
}

fn read_include_usage(context: &DecodeContext, fields: &mut Fields, stream: bool) -> Result<bool> {
    let Some(options) = fields.object("stream_options")? else { return Ok(false) };
    let mut options = Fields::new(options, false);
    let include_usage = options.flag("include_usage")?.unwrap_or(false);
    if !stream {
        return Err(Error::invalid_field("stream_options", "needs 'stream' to be true"));
    }
    context.warn_of_unknown(&options);
    Ok(include_usage)
}

/// Refuses the options of OpenAI's that we do not implement, unless they are switched off.
fn refuse_unsupported(fields: &mut Fields) -> Result<()> {
    let is_empty = |value: &Value| value == "" || value.as_array().is_some_and(Vec::is_empty);
    fields.refuse_unless("modalities", |list| *list == json!(["text"]), "only 'text' is")?;
    fields.refuse_unless("store", |store| store == false, "nothing is stored, so leave it out")?;
    fields.refuse_unless("echo", |echo| echo == false, "it is for /v1/completions")?;
    let advice = "use /v1/completions with 'echo' and 'logprobs'";
    fields.refuse_unless("prompt_logprobs", |_| false, advice)?;
    fields.refuse_unless("functions", is_empty, "use 'tools'")?;
    let forces_no_call = |call: &Value| call == "none" || call == "auto";
    fields.refuse_unless("function_call", forces_no_call, "use 'tools'")?;
    for name in ["suffix", "audio", "web_search_options"] {
        fields.refuse_unless(name, is_empty, "leave it out")?;
    }
    Ok(())
}

/// Reads a request's one constraint, from OpenAI's format field or from one of vLLM's.
fn read_response_format(
    fields: &mut Fields,
    format: FormatField,
) -> Result<Option<ResponseFormat>> {
    let path = format.path;
    match (format.into_constraint()?, Constraint::read(fields)?) {
        (Some(_), Some((other_field, _))) => {
            let error = Error::invalid_field(&other_field, format_args!("cannot go with '{path}'"));
            Err(error.with_advice("send one"))
        }
        (Some(constraint), None) => Ok(Some(ResponseFormat { constraint, field: path.to_owned() })),
        (None, Some((field, constraint))) => Ok(Some(ResponseFormat { constraint, field })),
        (None, None) => Ok(None),
    }
}

impl FormatField {
    fn into_constraint(self) -> Result<Option<Constraint>> {
        let Self { value, path, schema_keys } = self;
        let Some(mut format) = value else { return Ok(None) };
        if !format.is_object() {
            return Err(mismatch(path, "an object", &format));
        }
        match format["type"].as_str() {
            Some("text") => Ok(None),
            Some("json_object") => {
                // llama-server takes a schema here.
                let schema = Constraint::schema(format["schema"].take());
                Ok(Some(schema.unwrap_or_else(Constraint::any_object)))
            }
            Some("json_schema") => {
                let schema = schema_keys.iter().fold(&format, |value, &key| &value[key]);
                let Some(constraint) = Constraint::schema(schema.clone()) else {
                    let path = format!("{path}.{}", schema_keys.join("."));
                    return Err(mismatch(&path, "a JSON schema", schema));
                };
                Ok(Some(constraint))
            }
            _ => {
                let expected = "text, json_object or json_schema";
                Err(mismatch(&format!("{path}.type"), expected, &format["type"]))
            }
        }
    }
}

/// Reads the sampling options that OpenAI names or bounds in its own way, and then vLLM's others.
fn read_sampling(
    fields: &mut Fields,
    language: &Language,
    prompt: PromptKind,
    echo: bool,
) -> Result<SamplingParams> {
    let temperature = fields.number("temperature", 0.0..=2.0)?;
    // A request that echoes its prompt may ask for no new tokens, in order to score the prompt.
    let lengths = usize::from(!echo)..=usize::MAX;
    let legacy_max_tokens = fields.count("max_tokens", lengths.clone())?;
    let max_tokens = fields.count("max_completion_tokens", lengths)?.or(legacy_max_tokens);
    let logprobs = read_top_logprobs(fields, prompt)?;
    let others = language.defaults.read(fields, language.vocabulary)?;
    Ok(SamplingParams {
        temperature: temperature.unwrap_or(others.temperature),
        max_tokens,
        logprobs,
        prompt_logprobs: logprobs.filter(|_| echo),
        ..others
    })
}

/// Returns the number of top log-probabilities for each token, or `None` if none are asked for. A
/// completion has that number in `logprobs`, where a chat has a flag.
fn read_top_logprobs(fields: &mut Fields, prompt: PromptKind) -> Result<Option<usize>> {
    let range = 0..=SamplingParams::MAX_TOP_LOGPROBS;
    if prompt == PromptKind::Raw {
        return fields.count("logprobs", range);
    }
    match (fields.flag("logprobs")?, fields.count("top_logprobs", range)?) {
        (Some(true), top_count) => Ok(Some(top_count.unwrap_or(0))),
        (_, None | Some(0)) => Ok(None),
        _ => Err(Error::invalid_field("top_logprobs", "needs 'logprobs' to be true")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the message of the error for a `text.format` beside the other fields in `body`.
    fn refusal(format: Value, body: &str) -> String {
        let mut fields = Fields::parse_request("the body", body.as_bytes(), None).unwrap();
        let format =
            FormatField { value: Some(format), path: "text.format", schema_keys: &["schema"] };
        read_response_format(&mut fields, format).err().unwrap().message().to_owned()
    }

    #[test]
    fn errors_name_the_format_as_the_caller_does() {
        assert_eq!(
            refusal(json!({"type": "json_schema"}), "{}"),
            "'text.format.schema' must be a JSON schema, not null"
        );
        assert_eq!(
            refusal(json!({"type": "json_object"}), r#"{"guided_regex": "a"}"#),
            "'guided_regex' cannot go with 'text.format'; send one"
        );
    }
}
