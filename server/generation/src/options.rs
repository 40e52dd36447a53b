//! A request's prompt and options, from its tensors and parameters.

use despina_base::spelling;
use despina_core::{NamedTensor, Parameter, Parameters, Request, sequence::Sequence};
use despina_tensor::{DataType, Error, ErrorCode, Quoted, Result, strings};
use despina_text::mismatch;
use despina_text::{Fields, Language, SamplingParams, Token};
use serde_json::{Map, Value};

/// vLLM's `max_tokens` for a request that sets none.
const USUAL_MAX_TOKENS: usize = 16;
/// The limit on each input and parameter other than the prompt.
const MAX_OPTION_BYTES: usize = 8 << 20;
/// The limit on the strings of one input. No option takes nearly this many, and each costs far more than its bytes once it is read.
const MAX_LISTED_TEXTS: usize = 4096;

/// Triton's tools send numbers and flags as strings, so those are accepted.
const LENIENT: bool = true;

/// TensorRT-LLM's names for options, each with vLLM's name, which is also ours.
const ALIASES: [(&str, &str); 4] = [
    ("min_length", "min_tokens"),
    ("stop_words", "stop"),
    ("random_seed", "seed"),
    ("num_return_sequences", "n"),
];

/// All that a request says besides its prompt.
pub struct GenerateOptions {
    pub sampling: SamplingParams,
    pub returns: Returns,
    pub stream: bool,
    /// The `max_tokens` for a request that sets none, or `None` if it asks for the model's own limit.
    pub usual_max_tokens: Option<usize>,
    /// Whether each choice's text begins with the prompt.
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
    /// Whether the token that ends a choice has no entry in `logprobs`, as in OpenAI's API.
    pub omits_end_logprob: bool,
}

/// A prompt as it came, in `text_input` or in `input_ids`.
pub enum PromptInput {
    Text(String),
    Ids(Vec<Token>),
}

impl GenerateOptions {
    /// Reads a request's prompt and options. An unknown option is refused.
    ///
    /// `is_named` tells whether the request names the output that a flag would ask for.
    pub fn read(
        mut request: Request,
        is_named: &dyn Fn(&str) -> bool,
        language: &Language,
    ) -> Result<(PromptInput, Self)> {
        // These are the protocol's own, and mean nothing to a model that keeps no state.
        request.parameters.retain(|(key, _)| !Sequence::PARAMETERS.contains(&key.as_str()));
        if request.is_step {
            let has_sampling_parameters =
                request.inputs.iter().any(|input| input.name == "sampling_parameters");
            leave_to_other_steps(&mut request.parameters, has_sampling_parameters, language);
        }
        let (prompt, mut fields) = merge_options(request)?;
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

    /// Takes each known option out of `fields`.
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
            // An `end_id` of -1 means that no token ends a choice.
            Some(end) => Token::try_from(end).into_iter().collect(),
            None => language.end_tokens.clone(),
        };
        end_tokens.extend(&sampling.stop_token_ids);
        // TensorRT-LLM's clients send this, but nothing is ever padded.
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

/// Drops the parameters that must be meant for another step, since an ensemble passes all of its
/// parameters to each step. Those are the ones that are no option of ours, or ask for what we lack.
///
/// A parameter with a bad value stays, to be refused, unless the step has `sampling_parameters`.
/// Triton's vLLM backend then reads no parameter, so its callers' parameters may mean anything.
fn leave_to_other_steps(
    parameters: &mut Parameters,
    has_sampling_parameters: bool,
    language: &Language,
) {
    let try_alone =
        |fields: &mut Fields| GenerateOptions::take(fields, &|_| false, language).map(drop);
    // Reading no fields at all leaves the list of the names that were looked for.
    let mut probe = Fields::default();
    let _ = try_alone(&mut probe);
    parameters.retain(|(key, value)| {
        let name = own_name(key);
        if !probe.known().any(|known| known == name) {
            return false;
        }
        let alone = Map::from_iter([(name.to_owned(), value.clone().into())]);
        match try_alone(&mut Fields::new(alone, LENIENT)) {
            Ok(()) => true,
            Err(error) => {
                !has_sampling_parameters && error.code() != Some(ErrorCode::UnsupportedParameter)
            }
        }
    });
}

/// Returns our name for an option that may have come under one of the [`ALIASES`].
fn own_name(key: &str) -> &str {
    ALIASES.iter().find(|(alias, _)| *alias == key).map_or(key, |(_, own)| own)
}

/// Puts every option into one object. A tensor wins over `sampling_parameters`, and that over the
/// request's parameters.
fn merge_options(request: Request) -> Result<(PromptInput, Fields)> {
    let mut prompt = None;
    let mut options = Map::new();
    let mut set = |key: &str, value: Value| {
        options.insert(own_name(key).to_owned(), value);
    };
    for (key, value) in request.parameters {
        if let Parameter::Text(text) = &value {
            check_size(&key, text.as_bytes())?;
        }
        set(&key, value.into());
    }
    // The inputs come in the config's order, which has `sampling_parameters` before the other options.
    for NamedTensor { name, tensor } in request.inputs {
        let bytes = tensor.buffer().to_bytes();
        let first = strings::elements(&bytes).next().unwrap_or_default();
        match name.as_str() {
            "text_input" => prompt = Some(PromptInput::Text(read_text(&name, first)?)),
            "input_ids" if prompt.is_some() => {
                return Err(Error::invalid_field(
                    "input_ids",
                    "cannot go with text_input; send one of them",
                ));
            }
            "input_ids" => prompt = Some(PromptInput::Ids(read_ids(&bytes)?)),
            "sampling_parameters" if first.is_empty() => {}
            "sampling_parameters" => {
                check_size(&name, first)?;
                let given = Fields::parse_options(&Quoted(&name).to_string(), first)?;
                for (key, value) in given {
                    set(&key, value);
                }
            }
            _ => set(&name, read_option(&name, tensor.data_type(), &bytes)?),
        }
    }
    let prompt = prompt.ok_or_else(|| {
        Error::invalid("the request lacks input 'text_input', or 'input_ids' in its place")
    })?;
    Ok((prompt, Fields::new(options, LENIENT)))
}

/// Converts an input tensor to the JSON value of the option with its name.
fn read_option(name: &str, data_type: DataType, bytes: &[u8]) -> Result<Value> {
    check_size(name, bytes)?;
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
            texts.map(|element| read_text(name, element)).collect::<Result<Vec<_>, _>>()?.into()
        }
        DataType::Bool => (bytes != [0]).into(),
        DataType::Fp32 => Parameter::Float(f32::from_le_bytes(word).into()).into(),
        DataType::Uint64 => bytes.first_chunk().copied().map(u64::from_le_bytes).into(),
        _ => i32::from_le_bytes(word).into(),
    })
}

fn read_text(name: &str, bytes: &[u8]) -> Result<String> {
    String::from_utf8(bytes.to_vec())
        .map_err(|error| Error::invalid_field(name, format_args!("must be UTF-8: {error}")))
}

/// Reads the INT32 elements of `input_ids`.
fn read_ids(bytes: &[u8]) -> Result<Vec<Token>> {
    let id = |&word| {
        let id = i32::from_le_bytes(word);
        Token::try_from(id).map_err(|_| mismatch("input_ids", "token ids, 0 or more", &id.into()))
    };
    bytes.as_chunks().0.iter().map(id).collect()
}

fn check_size(name: &str, bytes: &[u8]) -> Result<()> {
    let size = bytes.len();
    if size <= MAX_OPTION_BYTES {
        return Ok(());
    }
    Err(Error::invalid_field(
        name,
        format_args!("has {size} bytes, over the limit of {MAX_OPTION_BYTES}"),
    ))
}
