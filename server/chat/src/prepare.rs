//! Prepares a typed request: renders and tokenises its prompts, builds its grammar, and checks
//! everything that the model would, so that an error comes before the answer's stream begins.

use std::{future::poll_fn, sync::Arc};

use despina_base::Tenant;
use despina_core::Request;
use despina_tensor::{Error, ErrorCode, Result};
use despina_text::{
    Compilation, Language, SamplingParams, Token, check_echo_bytes, check_logprob_count,
};

use crate::{
    ChatModel, ChatRequest, CompletionPrompt, CompletionRequest, GenerationOptions, ToolSet,
    WarningLog,
    grammar::{constrain_answer, unusable_constraint},
    inputs::{RequestBuilder, TokenizedPrompt},
    parser::ParserConfig,
    prompt::ChatPrompt,
    tools::families,
};

/// The most choices in one request, which is its number of prompts times `n`.
const MAX_CHOICES: usize = 2048;

/// A request that has passed every check, and is ready to [submit](Self::submit) once its grammar
/// has been compiled.
pub struct PreparedRequest {
    pub(crate) model: ChatModel,
    pub(crate) prompts: Vec<TokenizedPrompt>,
    /// The requests to the model: one for each prompt, or one for each choice of each prompt.
    pub(crate) model_requests: Vec<Request>,
    pub(crate) sampling: SamplingParams,
    pub(crate) stream: bool,
    pub(crate) tenant: Tenant,
    /// What to look for in the answer, or `None` if the answer is only prose.
    pub(crate) parser: Option<Arc<ParserConfig>>,
    pub(crate) grammar: Option<PendingGrammar>,
}

/// A request's grammar, which is compiled in the background.
pub(crate) struct PendingGrammar {
    /// While this is held, the model finds the compiled grammar in its cache.
    pub compilation: Compilation,
    /// The field that is blamed if the grammar cannot be compiled.
    field: String,
}

impl ChatRequest {
    /// Prepares the request. This takes milliseconds or more, so it must not run on an async worker.
    pub fn prepare(
        self,
        model: ChatModel,
        tenant: Tenant,
        warnings: &WarningLog,
    ) -> Result<PreparedRequest> {
        let Self { conversation, tools, mut options } = self;
        let language = &*model.language;
        let names = options.field_names;
        let check_size = |text: &str| language.check_size(names, text);
        let prompt = conversation.into_prompt(
            &model,
            names.prompt,
            options.add_special_tokens,
            check_size,
        )?;
        if prompt.has_escapes && !language.takes_token_ids {
            let problem = "spells out one of the model's control tokens, which a model on another \
                kind of server would obey";
            return Err(Error::invalid_field(names.prompt, problem).with_advice("take it out"));
        }

        let mut parser = parser_config(&prompt, &tools);
        if parser.call_format.is_none() && !tools.functions.is_empty() {
            warnings.warn_once(format!(
                "model '{}' has no format for calls that we know, so it calls a tool only where \
                 'tool_choice' forces it",
                model.model.name()
            ));
        }
        let content = options.response_format.take();
        options.response_format =
            constrain_answer(content, &tools, &mut parser, &language.tokenizer)?;
        check_enforceable(&options, language)?;

        let max_tokens = language.answer_limit(names, &prompt.tokens, &options.sampling, None)?;
        let prompts = vec![TokenizedPrompt {
            text: Some(prompt.text),
            tokens: prompt.tokens,
            max_tokens,
            echo: String::new(),
        }];
        let parser = (!parser.is_prose_only()).then_some(parser);
        let plan = GenerationPlan { model, prompts, options, default_max_tokens: None, parser };
        plan.prepare(tenant, warnings)
    }
}

impl CompletionRequest {
    /// Prepares the request. This takes milliseconds or more, so it must not run on an async worker.
    pub fn prepare(
        self,
        model: ChatModel,
        tenant: Tenant,
        warnings: &WarningLog,
    ) -> Result<PreparedRequest> {
        let Self { prompts, echo, default_max_tokens, options } = self;
        let language = &*model.language;
        let names = options.field_names;
        check_enforceable(&options, language)?;
        if prompts.len() * options.sampling.n > MAX_CHOICES {
            let problem = format!(
                "has {} prompts of {} choices, over the limit of {MAX_CHOICES} choices",
                prompts.len(),
                options.sampling.n
            );
            return Err(Error::invalid_field(names.prompt, problem));
        }
        let tokenize = |prompt| {
            let (tokens, text) = match prompt {
                CompletionPrompt::Text(text) => {
                    (language.encode(names, &text, options.add_special_tokens)?, Some(text))
                }
                CompletionPrompt::Tokens(tokens) => (tokens, None),
            };
            let max_tokens =
                language.answer_limit(names, &tokens, &options.sampling, default_max_tokens)?;
            let echo =
                if echo { echo_text(language, text.as_deref(), &tokens)? } else { String::new() };
            Ok(TokenizedPrompt { text, tokens, max_tokens, echo })
        };
        let prompts = prompts.into_iter().map(tokenize).collect::<Result<_>>()?;
        let plan = GenerationPlan { model, prompts, options, default_max_tokens, parser: None };
        plan.prepare(tenant, warnings)
    }
}

impl PreparedRequest {
    /// Waits until the request's grammar, if it has one, has been compiled.
    pub async fn compiled(self) -> Result<Self> {
        if let Some(PendingGrammar { compilation, field }) = &self.grammar {
            let outcome = poll_fn(|context| compilation.poll(context)).await;
            outcome.map_err(|error| unusable_constraint(error, field))?;
        }
        Ok(self)
    }

    /// Does the same as [`Self::compiled`] on a thread that may block, until `is_cancelled`.
    pub fn compiled_blocking(self, is_cancelled: impl Fn() -> bool) -> Result<Self> {
        if let Some(PendingGrammar { compilation, field }) = &self.grammar {
            compilation.wait(is_cancelled).map_err(|error| unusable_constraint(error, field))?;
        }
        Ok(self)
    }
}

/// A chat or a completion whose prompts are tokens. From here on, the two are treated alike.
struct GenerationPlan {
    model: ChatModel,
    prompts: Vec<TokenizedPrompt>,
    /// The request's options, whose `response_format` now constrains the whole answer.
    options: GenerationOptions,
    default_max_tokens: Option<usize>,
    parser: Option<ParserConfig>,
}

impl GenerationPlan {
    /// Checks the size of the answer, builds the model's requests, and begins to compile the grammar.
    fn prepare(self, tenant: Tenant, warnings: &WarningLog) -> Result<PreparedRequest> {
        let Self { model, prompts, options, default_max_tokens, parser } = self;
        let GenerationOptions { mut sampling, unset_options, response_format, stream, .. } =
            options;
        let language = &model.language;
        check_answer_size(&prompts, &sampling)?;

        let (constraint, constraint_field) =
            response_format.map(|format| (format.constraint, format.field)).unzip();
        sampling.constraint = constraint;
        let caller_skips_special_tokens = sampling.skip_special_tokens;
        if let Some(parser) = &parser {
            adjust_for_parser(&mut sampling, parser, language);
        }
        let builder = RequestBuilder {
            model: &model.model,
            language,
            sampling: &sampling,
            unset_options: &unset_options,
            caller_skips_special_tokens,
            uses_model_max_tokens: sampling.max_tokens.or(default_max_tokens).is_none(),
            stream,
            warnings,
        };
        let model_requests = builder.build(&prompts)?;

        let mut grammar = None;
        if let Some((constraint, field)) = sampling.constraint.take().zip(constraint_field) {
            let begun = language.compile(&constraint, tenant);
            let compilation = begun.map_err(|error| unusable_constraint(error, &field))?;
            grammar = Some(PendingGrammar { compilation, field });
        }
        let parser = parser.map(Arc::new);
        Ok(PreparedRequest {
            model,
            prompts,
            model_requests,
            sampling,
            stream,
            tenant,
            parser,
            grammar,
        })
    }
}

/// Returns what to look for in the answer to `prompt`. A model with no format of its own can still
/// be forced to call a tool, in the plain format.
fn parser_config(prompt: &ChatPrompt, tools: &ToolSet) -> ParserConfig {
    let call_format = prompt.call_format.or(tools.is_forced.then_some(&families::PLAIN));
    let config = ParserConfig::new(call_format, tools, prompt.reasoning);
    ParserConfig { earlier_call_count: prompt.call_count, ..config }
}

/// Keeps in the model's text the special tokens that the parser must find, and has the model stop
/// where its format ends an answer. Another kind of server can only be asked to keep all of them.
fn adjust_for_parser(sampling: &mut SamplingParams, parser: &ParserConfig, language: &Language) {
    let is_in_model = |token: &Token| (*token as usize) < language.vocabulary;
    let mut markers: Vec<_> = parser.marker_tokens(&language.tokenizer).into_values().collect();
    markers.retain(|&token| language.tokenizer.is_special(token));
    if sampling.skip_special_tokens && !markers.is_empty() {
        sampling.skip_special_tokens = false;
        if language.takes_token_ids {
            sampling.shown_special_tokens = markers.into_iter().filter(is_in_model).collect();
        }
    }
    if language.takes_token_ids && !sampling.ignore_eos {
        let is_missing = |token: &Token| is_in_model(token) && !language.end_tokens.contains(token);
        let end_tokens = parser.end_tokens(&language.tokenizer);
        sampling.stop_token_ids.extend(end_tokens.into_iter().filter(is_missing));
    }
}

/// Refuses a constraint for a model that takes text, since only our own backend enforces one.
fn check_enforceable(options: &GenerationOptions, language: &Language) -> Result<()> {
    let Some(format) = options.response_format.as_ref().filter(|_| !language.takes_token_ids)
    else {
        return Ok(());
    };
    let advice = match format.field.as_str() {
        "tools" => "leave out 'strict' and 'tool_choice'",
        _ => "leave it out",
    };
    let problem = "cannot be enforced for a model on another kind of server";
    let error = Error::invalid_field(&format.field, problem).with_advice(advice);
    Err(error.with_code(ErrorCode::UnsupportedParameter))
}

/// Refuses a request whose log-probabilities or echoed prompts could take too much memory.
fn check_answer_size(prompts: &[TokenizedPrompt], sampling: &SamplingParams) -> Result<()> {
    let mut logprob_count = 0;
    let mut echo_bytes = 0;
    for prompt in prompts {
        logprob_count += sampling.logprob_count(prompt.tokens.len(), prompt.max_tokens);
        echo_bytes += sampling.echo_bytes(prompt.tokens.len(), &prompt.echo);
    }
    check_logprob_count(logprob_count)?;
    check_echo_bytes(echo_bytes)
}

fn echo_text(language: &Language, text: Option<&str>, tokens: &[Token]) -> Result<String> {
    match text {
        Some(text) => Ok(text.to_owned()),
        None => language.tokenizer.decode(tokens, false),
    }
}
