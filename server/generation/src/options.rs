//! A request's prompt and options, from its tensors and parameters.

use despina_core::{Named, Parameter, Parameters, Request, sequence::Sequence, spelling};
use despina_tensor::{DataType, Error, ErrorCode, Quoted, Result, strings};
use despina_text::mismatch;
use despina_text::{Fields, Language, Sampling, Token};
use serde_json::{Map, Value};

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

pub struct Options {
    pub sampling: Sampling,
    pub returns: Returns,
    pub stream: bool,
    /// The limit for a request that sets none, unless it asks for the model's own.
    pub usual_max_tokens: Option<usize>,
    pub echoes: bool,
    pub add_special_tokens: bool,
    pub end_tokens: Vec<Token>,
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

pub enum Prompt {
    Text(String),
    Ids(Vec<Token>),
}

impl Options {
    /// `is_named` tells whether the request names the output that a flag would ask for.
    pub fn read(
        mut request: Request,
        is_named: &dyn Fn(&str) -> bool,
        language: &Language,
    ) -> Result<(Prompt, Self)> {
        // These are the protocol's own, and mean nothing to a model that keeps no state.
        request.parameters.retain(|(key, _)| !Sequence::PARAMETERS.contains(&key.as_str()));
        if request.is_step {
            let has_own = request.inputs.iter().any(|input| input.name == "sampling_parameters");
            leave_to_other_steps(&mut request.parameters, has_own, language);
        }
        let (prompt, mut fields) = gather(request)?;
        let options = Self::take(&mut fields, is_named, language)?;
        if let Some(key) = fields.unknown().next() {
            let advice = spelling::advice(key, fields.known());
            return Err(Error::invalid_field(
                key,
                format_args!("is no option of a language model; {advice}"),
            ));
        }
        Ok((prompt, options))
    }

    fn take(
        fields: &mut Fields,
        is_named: &dyn Fn(&str) -> bool,
        language: &Language,
    ) -> Result<Self> {
        let sampling = language.defaults.read(fields, language.vocabulary)?;
        let mut flag = |name| Ok::<_, Error>(fields.flag(name)?.unwrap_or(is_named(name)));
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
            return Err(Error::invalid_field(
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
        Ok(Self {
            sampling,
            returns,
            stream,
            usual_max_tokens,
            echoes,
            add_special_tokens,
            end_tokens,
        })
    }
}

/// An ensemble gives all its parameters to each step. This drops those that are no option of ours, or
/// ask for what we lack. One with a bad value stays, to be refused, unless the step `has_own` options:
/// Triton's vLLM backend then reads no parameter, so its callers' may mean anything.
fn leave_to_other_steps(parameters: &mut Parameters, has_own: bool, language: &Language) {
    let try_alone = |fields: &mut Fields| Options::take(fields, &|_| false, language).map(drop);
    let mut none = Fields::default();
    let _ = try_alone(&mut none);
    parameters.retain(|(key, value)| {
        let name = own_name(key);
        if !none.known().any(|known| known == name) {
            return false;
        }
        let alone = Map::from_iter([(name.to_owned(), value.clone().into())]);
        match try_alone(&mut Fields::new(alone, true)) {
            Ok(()) => true,
            Err(error) => !has_own && error.code() != Some(ErrorCode::UnsupportedParameter),
        }
    });
}

fn own_name(key: &str) -> &str {
    ALIASES.iter().find(|alias| alias.0 == key).map_or(key, |alias| alias.1)
}

/// Puts every option into one object. A tensor wins over `sampling_parameters`, and that over the
/// request's parameters.
fn gather(request: Request) -> Result<(Prompt, Fields)> {
    let mut prompt = None;
    let mut options = Map::new();
    let mut set = |key: &str, value: Value| {
        options.insert(own_name(key).to_owned(), value);
    };
    for (key, value) in request.parameters {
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
                return Err(Error::invalid_field(
                    "input_ids",
                    "cannot go with text_input; send one of them",
                ));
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

fn option(name: &str, data_type: DataType, bytes: &[u8]) -> Result<Value> {
    small(name, bytes)?;
    let word = bytes.first_chunk().copied().unwrap_or_default();
    Ok(match data_type {
        DataType::Bytes => {
            // TensorRT-LLM's clients send one empty string for no words.
            let texts = strings::elements(bytes).filter(|element| !element.is_empty());
            if let count @ MAX_LISTED_TEXTS.. = strings::elements(bytes).count() {
                return Err(Error::invalid_field(
                    name,
                    format_args!("has {count} strings; send fewer"),
                ));
            }
            texts.map(|element| text(name, element)).collect::<Result<Vec<_>, _>>()?.into()
        }
        DataType::Bool => (bytes != [0]).into(),
        DataType::Fp32 => Parameter::Float(f32::from_le_bytes(word).into()).into(),
        DataType::Uint64 => bytes.first_chunk().copied().map(u64::from_le_bytes).into(),
        _ => i32::from_le_bytes(word).into(),
    })
}

fn text(name: &str, bytes: &[u8]) -> Result<String> {
    String::from_utf8(bytes.to_vec())
        .map_err(|error| Error::invalid_field(name, format_args!("must be UTF-8: {error}")))
}

pub fn ids(bytes: &[u8]) -> Result<Vec<Token>> {
    let id = |&word| {
        let id = i32::from_le_bytes(word);
        Token::try_from(id).map_err(|_| mismatch("input_ids", "token ids, 0 or more", &id.into()))
    };
    bytes.as_chunks().0.iter().map(id).collect()
}

fn small(name: &str, bytes: &[u8]) -> Result<()> {
    match bytes.len() {
        ..=MAX_OPTION_BYTES => Ok(()),
        size => Err(Error::invalid_field(
            name,
            format_args!("has {size} bytes, over the limit of {MAX_OPTION_BYTES}"),
        )),
    }
}
