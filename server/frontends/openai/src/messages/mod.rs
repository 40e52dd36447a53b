//! From a chat request's messages to the text and the tokens of its prompt.

mod general;
mod normalize;
mod parts;
mod tags;

use std::borrow::Cow;

use despina_tensor::{Error, Quoted, Result};
use despina_text::mismatch;
use despina_text::{Escaper, Fields, Language, Token, json::Budget, template};
use serde_json::{Map, Value, json};

use self::{
    normalize::{ROLES, normalize, simplify},
    parts::Parts,
};
use crate::{
    Sandbox, Shared,
    models::Speaker,
    parser::THINK,
    tools::{Format, Reasoning},
};

type Variables = Map<String, Value>;

/// A request's messages, tools and documents, with the template that they are for.
pub struct Conversation<'a> {
    language: &'a Language,
    source: Cow<'a, str>,
    /// For a template that came with the request.
    sandbox: Option<&'a Sandbox>,
    /// Whether the prompt ends inside the last message.
    continues: bool,
    variables: Variables,
    parts: Parts,
}

/// What the model is given, with what the template shows of the answer.
pub struct ChatPrompt {
    pub text: String,
    pub tokens: Vec<Token>,
    /// Whether `text` spells control tokens that are ordinary text in `tokens`.
    pub has_escapes: bool,
    pub format: Option<Format>,
    pub reasoning: Reasoning,
}

impl<'a> Conversation<'a> {
    pub fn read(shared: &'a Shared, speaker: &'a Speaker, fields: &mut Fields) -> Result<Self> {
        let templates = &speaker.language.templates;
        let tools = objects(fields, "tools")?.filter(|tools| !tools.is_empty());
        let foreign = fields.text("chat_template")?;
        let (source, sandbox) = match (foreign, &shared.sandbox, templates.choose(tools.is_some()))
        {
            (Some(source), Some(sandbox), _) => (Cow::Owned(source), Some(sandbox)),
            (Some(_), None, _) => {
                return Err(Error::invalid_field(
                    "chat_template",
                    "needs a server that was started with --trust-request-chat-template",
                ));
            }
            (None, _, Some(source)) => (Cow::Borrowed(source), None),
            (None, _, None) => {
                return Err(Error::invalid(format!(
                    "model {} has no chat template; use /v1/completions, or start the server with --chat-template FILE",
                    Quoted(&speaker.name)
                )));
            }
        };
        let given = fields.array("messages")?.filter(|messages| !messages.is_empty());
        let given = given.ok_or_else(|| {
            Error::invalid_field("messages", "is required: an array of at least one message")
        })?;
        let knows_developer = source.contains("'developer'") || source.contains("\"developer\"");
        let mut parts = Parts::default();
        let budget = Budget::default();
        let messages = given.into_iter().enumerate().map(|(at, message)| {
            normalize(&format!("messages[{at}]"), message, knows_developer, &mut parts, &budget)
        });
        let messages = messages.collect::<Result<Vec<_>, _>>()?;

        let continues = fields.flag("continue_final_message")?.unwrap_or(false);
        let opens_turn = fields.flag("add_generation_prompt")?.unwrap_or(!continues);
        if continues && opens_turn {
            return Err(Error::invalid_field(
                "continue_final_message",
                "cannot go with 'add_generation_prompt'",
            ));
        }

        let mut variables = templates.special_tokens.clone();
        variables.insert("tools".to_owned(), tools.into());
        variables.insert("documents".to_owned(), objects(fields, "documents")?.into());
        variables.insert("add_generation_prompt".to_owned(), opens_turn.into());
        if source.contains("reasoning_effort") {
            variables.extend(
                fields
                    .text("reasoning_effort")?
                    .map(|effort| ("reasoning_effort".to_owned(), effort.into())),
            );
        }
        variables.extend(fields.object("chat_template_kwargs")?.unwrap_or_default());
        variables.insert("messages".to_owned(), messages.into());

        let language = &speaker.language;
        let mut this = Self { language, source, sandbox, continues, variables, parts };
        // No template can read a part without this word.
        if this.source.contains("text") {
            let roles = Parts::choose_roles(&this.variables, &|it| this.render(it));
            this.parts.set_roles(roles);
        }
        Ok(this)
    }

    /// What the template alone makes of it.
    pub fn apply_template(&self) -> Result<String> {
        self.render_with(&self.variables, !self.source.contains("tool_calls"))
    }

    /// The prompt holds all of the conversation, and only the template writes control tokens in it.
    /// `check_size` sees the text before that is tokenised.
    pub fn into_prompt(
        mut self,
        add_special_tokens: bool,
        check_size: impl Fn(&str) -> Result<()>,
    ) -> Result<ChatPrompt> {
        let mut variables = std::mem::take(&mut self.variables);
        let mut format = Format::of_template(&self.source);
        let mut text = general::render(&mut variables, &mut format, &|it| self.render(it))?;
        check_size(&text)?;

        let tokenizer = &self.language.tokenizer;
        let probe = || self.probe();
        let escaper = Escaper::new(self.language, &self.source, &probe);
        self.parts.apply(&mut variables);
        self.escape(&escaper, &mut variables)?;
        let marked = escaper.has_marked().then(|| self.render(&variables)).transpose()?;
        let marked = marked.filter(|marked| escaper.hides_control_token(marked));
        let tokens = match &marked {
            Some(marked) => {
                text = escaper.unmarked(marked);
                check_size(&text)?;
                escaper.encode(marked, add_special_tokens)?
            }
            None => tokenizer.encode(&text, add_special_tokens)?,
        };
        let can_reason =
            THINK.iter().any(|marker| self.source.contains(marker) || tokenizer.has_added(marker));
        let reasoning = Reasoning::after(&text, can_reason);
        Ok(ChatPrompt { text, tokens, has_escapes: marked.is_some(), format, reasoning })
    }

    /// What the template writes around each kind of message, with none of the caller's text.
    fn probe(&self) -> String {
        let say = |role: &str| json!({"role": role, "content": "a"});
        let function = json!({"name": "a", "description": "a", "arguments": {},
            "parameters": {"type": "object", "properties": {}}});
        let calls = json!([{"id": "a00000000", "type": "function", "function": function}]);
        let call = json!({"role": "assistant", "content": "", "tool_calls": calls});
        let result =
            json!({"role": "tool", "content": "a", "name": "a", "tool_call_id": "a00000000"});
        let plain = ROLES
            .into_iter()
            .flat_map(|role| [json!([say(role), say("user")]), json!([say("user"), say(role)])])
            .map(|messages| json!({"messages": messages}));
        let others = [
            json!({"messages": [say("user")]}),
            json!({"messages": [say("user")], "documents": [{"title": "a", "text": "a"}]}),
            json!({"messages": [say("user"), call, result], "tools": calls}),
        ];
        let render = |request: Value| {
            let mut variables = self.language.templates.special_tokens.clone();
            variables.insert("add_generation_prompt".to_owned(), true.into());
            variables.extend(request.as_object()?.clone());
            self.parts.apply(&mut variables);
            self.run(&variables).ok()
        };
        Vec::from_iter(plain.chain(others).filter_map(render)).join("\n")
    }

    fn run(&self, variables: &Variables) -> Result<String> {
        match self.sandbox {
            Some(sandbox) => sandbox.render(&self.source, variables),
            None => template::render(&self.source, variables),
        }
    }

    fn escape(&self, escaper: &Escaper<'_>, variables: &mut Variables) -> Result<()> {
        let Language { templates, tokenizer, .. } = self.language;
        for (name, value) in variables {
            // A request may choose another token as `bos_token` or the like, but only one.
            let is_one_token = name.ends_with("_token")
                && value.as_str().is_some_and(|text| tokenizer.has_added(text));
            if is_one_token || templates.special_tokens.get(name) == Some(value) {
                continue;
            }
            let Some(messages) = value.as_array_mut().filter(|_| name == "messages") else {
                escape(escaper, value, &[])?;
                continue;
            };
            for message in messages {
                // Templates look for the reasoning block in the model's own turns.
                let allowed = if message["role"] == "assistant" { &THINK[..] } else { &[] };
                escape(escaper, message, allowed)?;
            }
        }
        Ok(())
    }

    fn render(&self, variables: &Variables) -> Result<String> {
        self.render_with(variables, false)
    }

    /// With `spells_calls`, a turn that has only calls may get those as its text.
    fn render_with(&self, variables: &Variables, spells_calls: bool) -> Result<String> {
        let mut variables = Cow::Borrowed(variables);
        if self.parts.is_needed() {
            self.parts.apply(variables.to_mut());
        }
        // The text itself could also occur in what the template puts after it. The space shows
        // whether the template trims.
        let mark = self.continues.then(|| format!("END{:x}", fastrand::u128(..)));
        if let Some(mark) = &mark
            && let Some(last) = general::messages(variables.to_mut()).last_mut()
        {
            let text = match &mut last["content"] {
                Value::Array(parts) => parts.last_mut().map(|part| &mut part["text"]),
                text => Some(text),
            };
            if let Some(text) = text {
                *text = format!("{}{mark} ", text.as_str().unwrap_or_default()).into();
            }
        }
        let mut outcome = self.run(&variables);
        if outcome.is_err() && simplify(variables.to_mut(), !spells_calls) {
            outcome = self.run(&variables);
        }
        let field = if self.sandbox.is_some() { "chat_template" } else { "messages" };
        let mut prompt = outcome.map_err(|error| error.with_field(field))?;
        if let Some(mark) = mark {
            let (kept, rest) = prompt.rsplit_once(&mark).ok_or_else(|| {
                Error::invalid_field(
                    "continue_final_message",
                    "needs a last message whose text the template keeps",
                )
            })?;
            prompt.truncate(if rest.starts_with(' ') { kept } else { kept.trim_end() }.len());
        }
        Ok(prompt)
    }
}

/// Marks each string and each key.
fn escape(escaper: &Escaper<'_>, value: &mut Value, allowed: &[&str]) -> Result<()> {
    match value {
        Value::String(text) => escaper.escape(text, allowed)?,
        Value::Array(items) => {
            items.iter_mut().try_for_each(|item| escape(escaper, item, allowed))?
        }
        Value::Object(members) => {
            for (mut key, mut member) in std::mem::take(members) {
                escaper.escape(&mut key, allowed)?;
                escape(escaper, &mut member, allowed)?;
                members.insert(key, member);
            }
        }
        _ => {}
    }
    Ok(())
}

fn objects(fields: &mut Fields, name: &'static str) -> Result<Option<Vec<Value>>> {
    let items = fields.array(name)?;
    match items.iter().flatten().enumerate().find(|(_, item)| !item.is_object()) {
        Some((at, other)) => Err(mismatch(&format!("{name}[{at}]"), "an object", other)),
        None => Ok(items),
    }
}
