//! What one request asks for, read from its tensors and parameters.

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use despina_core::{
    Name, Named, Parameter, Request, RequestedOutput, Tenant, sequence::Sequence, spelling,
};
use despina_tensor::{DataType, Error, Quoted, Result, strings};
use despina_text::{
    Compilation, Constraint, Fault, Fields, Language, Sampling, Token, check_echo_bytes,
    check_logprob_count,
};
use serde_json::{Map, Value};

use crate::relay::Leg;

/// vLLM's, for a request that sets no limit.
const USUAL_MAX_TOKENS: usize = 16;
/// Of everything but the prompt.
const MAX_OPTION_BYTES: usize = 8 << 20;
/// No option takes nearly this many, and each costs far more than its bytes once it is read.
const MAX_LISTED_TEXTS: usize = 4096;

/// TensorRT-LLM's names, and vLLM's.
const ALIASES: [(&str, &str); 4] = [
    ("min_length", "min_tokens"),
    ("stop_words", "stop"),
    ("random_seed", "seed"),
    ("num_return_sequences", "n"),
];

pub struct Order {
    pub tenant: Tenant,
    pub id: Name,
    /// What its sequences have in common with others that count as one request's.
    pub group: Option<u64>,
    pub prompt: Vec<Token>,
    pub sampling: Sampling,
    pub seed: u64,
    pub max_tokens: usize,
    /// The tokens that end a choice.
    pub end_tokens: Vec<Token>,
    /// No choice may generate one of these sequences.
    pub banned: Vec<Vec<Token>>,
    pub stream: bool,
    /// What each choice's text begins with.
    pub echo: String,
    pub returns: Returns,
    /// Takes the place of the sampling's constraint where the request is to run.
    pub grammar: Option<Compilation>,
    /// Our part, if it is a gateway's.
    pub leg: Option<Leg>,
}

/// Which outputs go with the text.
#[derive(Clone, Copy, Default)]
pub struct Returns {
    pub finish_reason: bool,
    pub cumulative_logprob: bool,
    pub logprobs: bool,
    pub num_input_tokens: bool,
    pub num_output_tokens: bool,
    pub num_cached_tokens: bool,
    pub output_ids: bool,
    /// The token that ends a choice has no entry in `logprobs`, as in OpenAI's API.
    pub omits_end_logprob: bool,
}

enum Prompt {
    Text(String),
    Ids(Vec<Token>),
}

impl Order {
    pub fn read(
        request: Request,
        outputs: &[RequestedOutput],
        language: &Language,
    ) -> Result<Self, Fault> {
        let tenant = request.tenant;
        let id = request.id.clone();
        let names_outputs = request.names_outputs;
        let (prompt, mut fields) = gather(request)?;
        let mut sampling = language.defaults.read(&mut fields, language.vocabulary)?;
        // A request that names no outputs has them all listed, and one that names some means them.
        let is_named = |flag: &str| {
            names_outputs
                && outputs.iter().any(|output| flag.strip_prefix("return_") == Some(&output.name))
        };
        let mut flag = |name| Ok::<_, Fault>(fields.flag(name)?.unwrap_or(is_named(name)));
        let returns = Returns {
            finish_reason: flag("return_finish_reason")?,
            cumulative_logprob: flag("return_cumulative_logprob")?,
            logprobs: flag("return_logprobs")?,
            num_input_tokens: flag("return_num_input_tokens")?,
            num_output_tokens: flag("return_num_output_tokens")?,
            num_cached_tokens: flag("return_num_cached_tokens")?,
            output_ids: flag("return_output_ids")?,
            omits_end_logprob: flag("omit_end_logprob")?,
        };
        let stream = flag("stream")?;
        let usual_max_tokens = (!flag("use_model_max_tokens")?).then_some(USUAL_MAX_TOKENS);
        let echoes = !fields.flag("exclude_input_in_output")?.unwrap_or(stream);
        if stream && echoes {
            return Err(Fault::new(
                "exclude_input_in_output",
                "cannot be false for a stream; leave it out",
            ));
        }
        let add_special_tokens = fields.flag("add_special_tokens")?.unwrap_or(true);
        let mut end_tokens = match fields.integer("end_id", -1..=language.vocabulary as i128 - 1)? {
            _ if sampling.ignore_eos => Vec::new(),
            Some(end) => Vec::from_iter(Token::try_from(end)),
            None => language.end_tokens.clone(),
        };
        end_tokens.extend(&sampling.stop_token_ids);
        // Nothing is ever padded.
        fields.take("pad_id");
        if let Some(key) = fields.unknown().next() {
            let advice = spelling::advice(key, fields.known());
            return Err(Fault::new(
                key,
                format_args!("is no option of a language model; {advice}"),
            ));
        }
        let grammar = sampling.constraint.as_ref().map(Constraint::to_grammar).transpose();
        sampling.constraint = grammar.map_err(unusable)?;
        sampling.logprobs = sampling.logprobs.or(returns.logprobs.then_some(0));

        let (field, prompt, text) = match prompt {
            Prompt::Text(text) => (
                "text_input",
                language.encode("text_input", &text, add_special_tokens)?,
                Some(text),
            ),
            Prompt::Ids(ids) => ("input_ids", ids, None),
        };
        let max_tokens = language.limit(field, &prompt, &sampling, usual_max_tokens)?;
        check_logprob_count(sampling.logprob_count(prompt.len(), max_tokens))?;
        let returns = Returns { output_ids: returns.output_ids || text.is_none(), ..returns };
        let echo = match text {
            _ if !echoes => String::new(),
            Some(text) => text,
            None => language.tokenizer.decode(&prompt, sampling.skip_special_tokens)?,
        };
        check_echo_bytes(sampling.echo_bytes(prompt.len(), &echo))?;
        let spellings = sampling
            .bad_words
            .iter()
            .flat_map(|word| [word.clone(), format!(" {}", word.trim_start())]);
        let banned =
            spellings.map(|word| language.tokenizer.encode(&word, false)).collect::<Result<_>>()?;
        let seed = sampling.seed.unwrap_or_else(|| fastrand::u64(..));
        Ok(Self {
            tenant,
            id,
            group: None,
            prompt,
            sampling,
            seed,
            max_tokens,
            end_tokens,
            banned,
            stream,
            echo,
            returns,
            grammar: None,
            leg: None,
        })
    }

    /// Makes it ready for the engine. Requests with one id are one group, which is how the prompts
    /// of a caller's one request to OpenAI's routes are known.
    pub fn begin(mut self, language: &Arc<Language>, groups: &RandomState) -> Result<Self> {
        self.group = match self.id.is_empty() {
            true => (self.sampling.n > 1).then(|| fastrand::u64(..)),
            false => Some(groups.hash_one((self.tenant, &self.id))),
        };
        if let Some(constraint) = self.sampling.constraint.take() {
            self.grammar = Some(language.compile(&constraint, self.tenant).map_err(unusable)?);
        }
        Ok(self)
    }

    /// Requests share pages of the prefix cache only if this is equal. The tenant's part has a fixed
    /// length, so no `cache_salt` reaches another tenant's pages.
    pub fn prefix_salt(&self) -> Vec<u8> {
        [&self.tenant.cache_scope(), self.sampling.cache_salt.as_bytes()].concat()
    }

    /// What a choice has generated elsewhere. `None` if it has finished there.
    pub fn earlier(&self, choice: usize) -> Option<&[Token]> {
        self.leg.as_ref().map_or(Some(&[]), |leg| leg.earlier[choice].as_deref())
    }

    /// How many of the likeliest tokens to list, if the chosen ones are scored at all.
    pub fn scores(&self) -> Option<usize> {
        self.sampling.logprobs.or(self.returns.cumulative_logprob.then_some(0))
    }
}

pub fn unusable(error: Error) -> Error {
    error.context("the constraint cannot be used")
}

/// Puts every option into one object. A tensor wins over `sampling_parameters`, and that over the
/// request's parameters.
fn gather(request: Request) -> Result<(Prompt, Fields), Fault> {
    let (mut prompt, mut options) = (None, Map::new());
    let mut set = |key: &str, value: Value| {
        let alias = ALIASES.iter().find(|alias| alias.0 == key);
        options.insert(alias.map_or(key, |alias| alias.1).to_owned(), value);
    };
    for (key, value) in request.parameters {
        // These are the protocol's own, and mean nothing to a model that keeps no state.
        if Sequence::PARAMETERS.contains(&key.as_str()) {
            continue;
        }
        if let Parameter::Text(text) = &value {
            small(&key, text.as_bytes())?;
        }
        set(&key, value.into());
    }
    // They come in the config's order, which has `sampling_parameters` before the other options.
    for Named { name, tensor } in request.inputs {
        let bytes = tensor.buffer().to_bytes();
        let first = strings::elements(&bytes).next().unwrap_or_default();
        match name.as_str() {
            "text_input" => prompt = Some(Prompt::Text(text(&name, first)?)),
            "input_ids" if prompt.is_some() => {
                return Err(Fault::new("input_ids", "cannot go with text_input; send one of them"));
            }
            "input_ids" => prompt = Some(Prompt::Ids(ids(&bytes)?)),
            "sampling_parameters" if first.is_empty() => {}
            "sampling_parameters" => {
                small(&name, first)?;
                let given = Fields::parse_options(&Quoted(&name).to_string(), first)?;
                given.into_iter().for_each(|(key, value)| set(&key, value));
            }
            _ => set(&name, option(&name, tensor.data_type(), &bytes)?),
        }
    }
    let prompt = prompt.ok_or_else(|| {
        Error::invalid("the request lacks input 'text_input', or 'input_ids' in its place")
    })?;
    Ok((prompt, Fields::new(options, true)))
}

fn option(name: &str, data_type: DataType, bytes: &[u8]) -> Result<Value, Fault> {
    small(name, bytes)?;
    let word = bytes.first_chunk().copied().unwrap_or_default();
    Ok(match data_type {
        DataType::Bytes => {
            // TensorRT-LLM's clients send one empty string for no words.
            let texts = strings::elements(bytes).filter(|element| !element.is_empty());
            if let count @ MAX_LISTED_TEXTS.. = strings::elements(bytes).count() {
                return Err(Fault::new(name, format_args!("has {count} strings; send fewer")));
            }
            texts.map(|element| text(name, element)).collect::<Result<Vec<_>, _>>()?.into()
        }
        DataType::Bool => (bytes != [0]).into(),
        DataType::Fp32 => Parameter::Float(f32::from_le_bytes(word).into()).into(),
        DataType::Uint64 => bytes.first_chunk().copied().map(u64::from_le_bytes).into(),
        _ => i32::from_le_bytes(word).into(),
    })
}

fn text(name: &str, bytes: &[u8]) -> Result<String, Fault> {
    String::from_utf8(bytes.to_vec())
        .map_err(|error| Fault::new(name, format_args!("must be UTF-8: {error}")))
}

pub fn ids(bytes: &[u8]) -> Result<Vec<Token>, Fault> {
    let id = |&word| {
        let id = i32::from_le_bytes(word);
        Token::try_from(id)
            .map_err(|_| Fault::mismatch("input_ids", "token ids, 0 or more", &id.into()))
    };
    bytes.as_chunks().0.iter().map(id).collect()
}

fn small(name: &str, bytes: &[u8]) -> Result<(), Fault> {
    match bytes.len() {
        ..=MAX_OPTION_BYTES => Ok(()),
        size => Err(Fault::new(
            name,
            format_args!("has {size} bytes, over the limit of {MAX_OPTION_BYTES}"),
        )),
    }
}

#[cfg(test)]
impl Order {
    pub fn of(prompt: Vec<Token>, sampling: Sampling) -> Self {
        Self {
            tenant: Tenant::default(),
            id: Name::default(),
            group: None,
            prompt,
            seed: sampling.seed.unwrap_or(0),
            max_tokens: sampling.max_tokens.unwrap_or(0),
            sampling,
            end_tokens: Vec::new(),
            banned: Vec::new(),
            stream: false,
            echo: String::new(),
            returns: Returns::default(),
            grammar: None,
            leg: None,
        }
    }
}
