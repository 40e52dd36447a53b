//! Turns prompts into requests, in the terms that the model's inputs show it to understand.
//!
//! Our own models take token ids and every option. Any other takes text, and has its options in
//! `sampling_parameters` as on Triton's vLLM backend, in tensors as on TensorRT-LLM, or in parameters.

use despina_core::{Model, Name, Named, Request, TensorSpec};
use despina_tensor::{DataType, Error, ErrorCode, Result, Shape, Tensor};
use despina_text::{Language, Sampling};
use serde_json::{Map, Value};

use crate::{request::Prompt, unknown::Unknown};

/// Each request carries the options, and the model reads them once for each.
const MAX_REPEATED_BYTES: usize = 1 << 20;

/// TensorRT-LLM's names, which have changed between its releases.
const OTHER_NAMES: [(&str, &str); 3] =
    [("stop", "stop_words"), ("seed", "random_seed"), ("min_tokens", "min_length")];

/// The options that a model may have its own defaults for. Only the server that runs it knows them.
pub const MODEL_DEFAULTS: [&str; 5] =
    ["temperature", "top_p", "top_k", "min_p", "repetition_penalty"];

pub struct Dialect<'a> {
    pub model: &'a Model,
    pub language: &'a Language,
    pub sampling: &'a Sampling,
    /// Those of [`MODEL_DEFAULTS`] that the caller left out.
    pub left_out: &'a [&'static str],
    /// The caller's own `skip_special_tokens`, which the parser's needs may have overridden.
    pub asks_to_skip: bool,
    /// Whether an answer may go on to the model's own limit.
    pub is_unlimited: bool,
    pub stream: bool,
}

impl Dialect<'_> {
    /// Whether one request gives all of a prompt's choices, with their counts and their ends.
    pub fn is_ours(model: &Model) -> bool {
        model.language().is_some_and(|language| language.takes_token_ids)
    }

    /// One for each prompt, or else one for each choice of each.
    pub fn requests(&self, prompts: &[Prompt], unknown: &Unknown) -> Result<Vec<Request>> {
        let is_ours = Self::is_ours(self.model);
        let mut options = to_map(self.sampling);
        options.retain(|name, _| !self.left_out.contains(&name.as_str()));
        options.insert("use_model_max_tokens".to_owned(), self.is_unlimited.into());
        // The token that ends a turn is no part of the text, so OpenAI does not list it.
        let omits_end = !self.sampling.include_stop_str_in_output;
        options.insert("omit_end_logprob".to_owned(), omits_end.into());
        let options = Value::from(options).to_string();
        let count = prompts.len() * if is_ours { 1 } else { self.sampling.n };
        if count > 1 && count * options.len() > MAX_REPEATED_BYTES {
            return Err(Error::invalid(format!(
                "{count} prompts times {} bytes of stop, bad_words and logit_bias is over the limit of {MAX_REPEATED_BYTES}; send fewer at once",
                options.len()
            )));
        }
        if is_ours {
            let options = Named {
                name: "sampling_parameters".into(),
                tensor: Tensor::of_strings([options])?,
            };
            // The model gives the requests with one id a single share of its places.
            let id = Name::from(if count > 1 {
                format!("prompts-{:x}", fastrand::u64(..))
            } else {
                String::new()
            });
            return prompts
                .iter()
                .map(|prompt| {
                    Ok(Request { id: id.clone(), ..self.with_tokens(prompt, options.clone())? })
                })
                .collect::<Result<_>>();
        }
        let lacking = [
            ("logprobs", self.sampling.logprobs.is_some()),
            ("cache_salt", !self.sampling.cache_salt.is_empty()),
        ];
        if let Some((field, _)) = lacking.into_iter().find(|lacking| lacking.1) {
            return Err(Error::invalid_field(
                field,
                "is not supported for a model on another kind of server; leave it out",
            )
            .with_code(ErrorCode::UnsupportedParameter));
        }
        let choices = prompts
            .iter()
            .flat_map(|prompt| (0..self.sampling.n).map(move |choice| (prompt, choice)));
        choices.map(|(prompt, choice)| self.with_text(prompt, choice, unknown)).collect()
    }

    fn with_tokens(&self, prompt: &Prompt, options: Named) -> Result<Request> {
        let ids = Tensor::of_elements(
            DataType::Int32,
            prompt.tokens.iter().map(|token| token.to_le_bytes()),
        )?;
        let mut request = self.with_flags()?;
        request.inputs.extend([Named { name: "input_ids".into(), tensor: ids }, options]);
        if !self.is_unlimited {
            self.set(&mut request, "max_tokens", &prompt.max_tokens.into())?;
        }
        Ok(request)
    }

    fn with_text(&self, prompt: &Prompt, choice: usize, unknown: &Unknown) -> Result<Request> {
        let mut request = self.with_flags()?;
        self.set(&mut request, "text_input", &self.text(prompt)?.into())?;
        let seed =
            self.sampling.seed.map(|seed| seed.wrapping_add(choice as u64) & i64::MAX as u64);
        let options =
            Sampling { n: 1, seed, max_tokens: Some(prompt.max_tokens), ..self.sampling.clone() };
        let usual = to_map(&Sampling::default());
        let is_given =
            |name: &str| MODEL_DEFAULTS.contains(&name) && !self.left_out.contains(&name);
        let mut options = to_map(&options);
        options.retain(|name, value| is_given(name) || usual.get(name) != Some(value));
        if self.set(
            &mut request,
            "sampling_parameters",
            &Value::from(options.clone()).to_string().into(),
        )? {
            return Ok(request);
        }
        for (name, value) in options {
            let other = OTHER_NAMES.iter().find(|pair| pair.0 == name).map_or("", |pair| pair.1);
            if !self.set(&mut request, &name, &value)? && !self.set(&mut request, other, &value)? {
                let is_asked = usual.get(&name) != Some(&value)
                    && !(name == "skip_special_tokens" && self.asks_to_skip);
                // A model that takes its options as tensors reads no parameters.
                if input(self.model, "max_tokens").is_some() && is_asked {
                    let problem =
                        "is not supported, as the model has no input for it; leave it out";
                    let error = Error::invalid_field(&name, problem);
                    return Err(error.with_code(ErrorCode::UnsupportedParameter));
                }
                unknown.warn(format!("model '{}' has no input for '{name}', so that goes to it as a parameter, which it may ignore", self.model.name()));
                request.parameters.push((name.into(), value.into()));
            }
        }
        Ok(request)
    }

    /// The other server tokenises it, and adds the first token that its tokenizer would.
    fn text(&self, prompt: &Prompt) -> Result<String> {
        let tokenizer = &self.language.tokenizer;
        let text =
            prompt.text.clone().map_or_else(|| tokenizer.decode(&prompt.tokens, false), Ok)?;
        let opening = tokenizer
            .encode("", true)?
            .first()
            .map(|&token| String::from_utf8_lossy(tokenizer.piece(token)));
        Ok(opening
            .and_then(|opening| text.strip_prefix(&*opening).map(str::to_owned))
            .unwrap_or(text))
    }

    fn with_flags(&self) -> Result<Request> {
        let mut request = Request::default();
        let flags = [
            ("stream", self.stream && self.model.is_decoupled()),
            ("exclude_input_in_output", true),
            ("return_finish_reason", true),
            ("return_logprobs", self.sampling.logprobs.is_some()),
            ("return_num_output_tokens", true),
            ("return_num_cached_tokens", true),
        ];
        flags
            .into_iter()
            .try_for_each(|(name, value)| self.set(&mut request, name, &value.into()).map(drop))?;
        Ok(request)
    }

    /// Gives whether the model has such an input.
    fn set(&self, request: &mut Request, name: &str, value: &Value) -> Result<bool> {
        let Some(spec) = input(self.model, name) else { return Ok(false) };
        let mut tensor = tensor(spec.data_type, value)
            .map_err(|error| error.context(format_args!("the model's input '{name}'")))?;
        let ones = std::iter::repeat_n(1, spec.dims.len().saturating_sub(1));
        tensor.reshape(Shape::new(ones.chain([tensor.shape().element_count()]))?)?;
        request.inputs.push(Named { name: spec.name.clone(), tensor });
        Ok(true)
    }
}

fn input<'a>(model: &'a Model, name: &str) -> Option<&'a TensorSpec> {
    model.signature().inputs().iter().find(|spec| spec.name == name)
}

/// By way of the text, so that 0.7 stays 0.7.
fn to_map(sampling: &Sampling) -> Map<String, Value> {
    serde_json::to_string(sampling)
        .and_then(|json| serde_json::from_str(&json))
        .expect("it is an object")
}

fn tensor(data_type: DataType, value: &Value) -> Result<Tensor> {
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let misfit = || Error::invalid(format!("it is {data_type}, which cannot hold this value"));
    let Some(size) = data_type.byte_size() else {
        return Tensor::of_strings(
            items
                .iter()
                .map(|item| item.as_str().ok_or_else(misfit))
                .collect::<Result<Vec<_>>>()?,
        );
    };
    let element = |item: &Value| match data_type {
        DataType::Bool => Some(vec![item.as_bool()?.into()]),
        DataType::Fp32 => Some((item.as_f64()? as f32).to_le_bytes().into()),
        DataType::Fp64 => Some(item.as_f64()?.to_le_bytes().into()),
        DataType::Fp16 | DataType::Bf16 => None,
        _ => item
            .as_u64()
            .filter(|number| number >> (8 * size - 1) == 0)
            .map(|number| number.to_le_bytes()[..size].into()),
    };
    let bytes = items
        .iter()
        .map(|item| element(item).ok_or_else(misfit))
        .collect::<Result<Vec<Vec<u8>>>>()?;
    Tensor::new(data_type, Shape::new([items.len()])?, bytes.concat())
}
