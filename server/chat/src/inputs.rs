//! Turns prompts and sampling parameters into requests of tensors, in the form that the model takes.
//!
//! Our own backend takes token ids and every option. Any other model takes text, and its inputs show
//! where it wants its options: in `sampling_parameters`, as Triton's vLLM backend does; in one tensor
//! each, as TensorRT-LLM does; or else in the request's parameters.

use despina_core::{Model, Name, NamedTensor, Request, TensorSpec};
use despina_tensor::{DataType, Error, ErrorCode, Result, Shape, Tensor};
use despina_text::{Language, SamplingParams, Token};
use serde_json::{Map, Value};

use crate::{OPTIONS_WITH_MODEL_DEFAULTS, WarningLog};

/// The limit on the options of all the requests together. Each request carries its own copy, which
/// the model parses.
const MAX_REPEATED_BYTES: usize = 1 << 20;

/// Our name and TensorRT-LLM's for the options whose names have changed between its releases.
const TENSORRT_LLM_NAMES: [(&str, &str); 3] =
    [("stop", "stop_words"), ("seed", "random_seed"), ("min_tokens", "min_length")];

/// A prompt that is known to fit in the model's context.
pub struct TokenizedPrompt {
    /// The prompt's text, unless the prompt came as tokens.
    pub text: Option<String>,
    pub tokens: Vec<Token>,
    /// The most tokens in each answer to this prompt.
    pub max_tokens: usize,
    /// The text that each choice begins with, which is empty unless the prompt is echoed.
    pub echo: String,
}

/// Builds the model's requests for one chat or completion.
pub struct RequestBuilder<'a> {
    pub model: &'a Model,
    pub language: &'a Language,
    pub sampling: &'a SamplingParams,
    /// Those of [`OPTIONS_WITH_MODEL_DEFAULTS`] that the caller left out.
    pub unset_options: &'a [&'static str],
    /// The caller's own `skip_special_tokens`, which may have been overridden for the parser's sake.
    pub caller_skips_special_tokens: bool,
    /// Whether an answer may go on to the model's own limit.
    pub uses_model_max_tokens: bool,
    pub stream: bool,
    pub warnings: &'a WarningLog,
}

impl RequestBuilder<'_> {
    /// Returns one request for each prompt if the model takes token ids, and otherwise one for each
    /// choice of each prompt.
    pub fn build(&self, prompts: &[TokenizedPrompt]) -> Result<Vec<Request>> {
        let takes_token_ids = self.language.takes_token_ids;
        let options = self.options_json();
        let count = prompts.len() * if takes_token_ids { 1 } else { self.sampling.n };
        if count > 1 && count * options.len() > MAX_REPEATED_BYTES {
            let cause = format!(
                "{count} prompts times {} bytes of stop, bad_words and logit_bias is over the limit \
                 of {MAX_REPEATED_BYTES}",
                options.len()
            );
            return Err(Error::invalid(cause).with_advice("send fewer at once"));
        }
        if takes_token_ids {
            self.token_requests(prompts, options)
        } else {
            self.text_requests(prompts)
        }
    }

    /// Returns the `sampling_parameters` that our own backend takes.
    fn options_json(&self) -> String {
        let mut options = to_map(self.sampling);
        options.retain(|name, _| !self.unset_options.contains(&name.as_str()));
        options.insert("use_model_max_tokens".to_owned(), self.uses_model_max_tokens.into());
        // The token that ends a turn is no part of the text, so its log-probability is not listed.
        let omits_end = !self.sampling.include_stop_str_in_output;
        options.insert("omit_end_logprob".to_owned(), omits_end.into());
        Value::from(options).to_string()
    }

    fn token_requests(&self, prompts: &[TokenizedPrompt], options: String) -> Result<Vec<Request>> {
        let options = NamedTensor {
            name: "sampling_parameters".into(),
            tensor: Tensor::of_strings([options])?,
        };
        // Requests with the same id get a single share of the model's batch between them.
        let id = if prompts.len() > 1 {
            Name::from(format!("prompts-{:x}", fastrand::u64(..)))
        } else {
            Name::default()
        };
        let request = |prompt: &TokenizedPrompt| {
            let ids = prompt.tokens.iter().map(|token| token.to_le_bytes());
            let ids = Tensor::of_elements(DataType::Int32, ids)?;
            let mut request = self.request_with_flags()?;
            request.id = id.clone();
            request
                .inputs
                .extend([NamedTensor { name: "input_ids".into(), tensor: ids }, options.clone()]);
            if !self.uses_model_max_tokens {
                self.try_add_input(&mut request, "max_tokens", &prompt.max_tokens.into())?;
            }
            Ok(request)
        };
        prompts.iter().map(request).collect()
    }

    fn text_requests(&self, prompts: &[TokenizedPrompt]) -> Result<Vec<Request>> {
        let unsupported = |field| {
            let problem = "is not supported for a model on another kind of server";
            Err(unsupported_option(field, problem))
        };
        if self.sampling.logprobs.is_some() {
            return unsupported("logprobs");
        }
        if !self.sampling.cache_salt.is_empty() {
            return unsupported("cache_salt");
        }
        let mut requests = Vec::with_capacity(prompts.len() * self.sampling.n);
        for prompt in prompts {
            for choice in 0..self.sampling.n {
                requests.push(self.text_request(prompt, choice)?);
            }
        }
        Ok(requests)
    }

    /// Returns the request for one choice, with only the options that the caller set or changed.
    fn text_request(&self, prompt: &TokenizedPrompt, choice: usize) -> Result<Request> {
        let mut request = self.request_with_flags()?;
        self.try_add_input(&mut request, "text_input", &self.prompt_text(prompt)?.into())?;
        // Each choice needs its own seed, which other servers keep in a signed integer.
        let seed =
            self.sampling.seed.map(|seed| seed.wrapping_add(choice as u64) & i64::MAX as u64);
        let sampling = SamplingParams {
            n: 1,
            seed,
            max_tokens: Some(prompt.max_tokens),
            ..self.sampling.clone()
        };
        let defaults = to_map(&SamplingParams::default());
        let overrides_model_default = |name: &str| {
            OPTIONS_WITH_MODEL_DEFAULTS.contains(&name) && !self.unset_options.contains(&name)
        };
        let mut options = to_map(&sampling);
        options.retain(|name, value| {
            overrides_model_default(name) || defaults.get(name) != Some(value)
        });

        let json = Value::from(options.clone()).to_string();
        if !self.try_add_input(&mut request, "sampling_parameters", &json.into())? {
            for (name, value) in options {
                let is_default = defaults.get(&name) == Some(&value);
                self.add_option(&mut request, name, value, is_default)?;
            }
        }
        Ok(request)
    }

    /// Adds one option as a tensor of its own, or else as a parameter.
    fn add_option(
        &self,
        request: &mut Request,
        name: String,
        value: Value,
        is_default: bool,
    ) -> Result<()> {
        if self.try_add_input(request, &name, &value)? {
            return Ok(());
        }
        if let Some((_, other_name)) = TENSORRT_LLM_NAMES.iter().find(|(ours, _)| *ours == name)
            && self.try_add_input(request, other_name, &value)?
        {
            return Ok(());
        }
        let is_for_parser = name == "skip_special_tokens" && self.caller_skips_special_tokens;
        // A model that takes its options as tensors reads no parameters.
        let ignores_parameters = self.input_spec("max_tokens").is_some();
        if ignores_parameters && !is_default && !is_for_parser {
            return Err(unsupported_option(
                &name,
                "is not supported, as the model has no input for it",
            ));
        }
        self.warnings.warn_once(format!(
            "model '{}' has no input for '{name}', so that goes to it as a parameter, which it may ignore",
            self.model.name()
        ));
        request.parameters.push((name.into(), value.into()));
        Ok(())
    }

    /// Returns a prompt's text without its BOS token, which the other server adds as it tokenises.
    fn prompt_text(&self, prompt: &TokenizedPrompt) -> Result<String> {
        let tokenizer = &self.language.tokenizer;
        let text = match &prompt.text {
            Some(text) => text.clone(),
            None => tokenizer.decode(&prompt.tokens, false)?,
        };
        if let Some(&bos) = tokenizer.encode("", true)?.first()
            && let Some(rest) = text.strip_prefix(&*String::from_utf8_lossy(tokenizer.piece(bos)))
        {
            return Ok(rest.to_owned());
        }
        Ok(text)
    }

    /// Returns a request with those of the flags that the model has inputs for.
    fn request_with_flags(&self) -> Result<Request> {
        let mut request = Request::default();
        let flags = [
            ("stream", self.stream && self.model.is_decoupled()),
            ("exclude_input_in_output", true),
            ("return_finish_reason", true),
            ("return_logprobs", self.sampling.logprobs.is_some()),
            ("return_num_output_tokens", true),
            ("return_num_cached_tokens", true),
        ];
        for (name, value) in flags {
            self.try_add_input(&mut request, name, &value.into())?;
        }
        Ok(request)
    }

    /// Adds `value` as the input `name`, if the model has such an input. Returns whether it has.
    fn try_add_input(&self, request: &mut Request, name: &str, value: &Value) -> Result<bool> {
        let Some(spec) = self.input_spec(name) else { return Ok(false) };
        let mut tensor = to_tensor(spec.data_type, value)
            .map_err(|error| error.context(format_args!("the model's input '{name}'")))?;
        let leading_ones = std::iter::repeat_n(1, spec.dims.len().saturating_sub(1));
        tensor.reshape(Shape::new(leading_ones.chain([tensor.shape().element_count()]))?)?;
        request.inputs.push(NamedTensor { name: spec.name.clone(), tensor });
        Ok(true)
    }

    fn input_spec(&self, name: &str) -> Option<&TensorSpec> {
        self.model.signature().inputs().iter().find(|spec| spec.name == name)
    }
}

fn unsupported_option(field: &str, problem: &str) -> Error {
    let error = Error::invalid_field(field, problem).with_advice("leave it out");
    error.with_code(ErrorCode::UnsupportedParameter)
}

/// Converts the parameters by way of JSON text, so that the `f32` 0.7 does not become 0.699999988.
fn to_map(sampling: &SamplingParams) -> Map<String, Value> {
    serde_json::to_string(sampling)
        .and_then(|json| serde_json::from_str(&json))
        .expect("the parameters are a JSON object")
}

/// Returns a tensor of one dimension that holds a JSON scalar, or the items of a JSON array.
fn to_tensor(data_type: DataType, value: &Value) -> Result<Tensor> {
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let wrong_type = || Error::invalid(format!("it is {data_type}, which cannot hold this value"));
    let Some(element_size) = data_type.byte_size() else {
        let strings = items.iter().map(|item| item.as_str().ok_or_else(wrong_type));
        return Tensor::of_strings(strings.collect::<Result<Vec<_>>>()?);
    };
    let element_bytes = |item: &Value| -> Option<Vec<u8>> {
        match data_type {
            DataType::Bool => Some(vec![item.as_bool()?.into()]),
            DataType::Fp32 => Some((item.as_f64()? as f32).to_le_bytes().into()),
            DataType::Fp64 => Some(item.as_f64()?.to_le_bytes().into()),
            DataType::Fp16 | DataType::Bf16 => None,
            _ => {
                // An integer whose top bit is clear reads the same as signed and as unsigned.
                let number =
                    item.as_u64().filter(|number| number >> (8 * element_size - 1) == 0)?;
                Some(number.to_le_bytes()[..element_size].into())
            }
        }
    };
    let mut bytes = Vec::with_capacity(items.len() * element_size);
    for item in items {
        bytes.extend(element_bytes(item).ok_or_else(wrong_type)?);
    }
    Tensor::new(data_type, Shape::new([items.len()])?, bytes)
}
