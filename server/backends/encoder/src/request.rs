//! Turns a request's tensors and parameters into the encoder's inputs.
//!
//! A request has either texts (`text_input`, and `text_pair` for pairs) or token ids (`input_ids`,
//! with `input_lengths` if there are several inputs, and perhaps `token_type_ids`).

use bytes::Bytes;
use despina_base::spelling;
use despina_core::{Request, sequence::Sequence};
use despina_tensor::{Error, Result, strings};
use despina_text::{
    Encoding, Fields,
    encoding::{EncoderInput, InputBuilder, TokenizedText, truncation},
    mismatch,
};

/// Tokenises one request an input at a time, so that other requests can take turns in between.
pub struct RequestTokenizer<'a> {
    builder: InputBuilder<'a>,
    /// The texts of `text_input`. A single one may be paired with every second text, as a query is
    /// with its documents.
    first_texts: Vec<Bytes>,
    /// The texts of `text_pair`, if the request has pairs.
    second_texts: Vec<Bytes>,
    /// The first text that was tokenised last, which is kept for the pairs that share it.
    current_first: Option<TokenizedField>,
    /// The inputs that have been built so far.
    pub inputs: Vec<EncoderInput>,
}

/// A tokenised text, with its name for error messages, such as `text_input[3]`.
struct TokenizedField {
    name: String,
    text: TokenizedText,
}

/// Returns the number of inputs in a request, as far as the shapes of its tensors tell.
pub fn count_inputs(request: &Request) -> usize {
    // `input_ids` and `token_type_ids` have an element for each token, and not for each input.
    let tensors = request.inputs.iter().filter(|input| !input.name.ends_with("_ids"));
    tensors.map(|input| input.tensor.shape().element_count()).max().unwrap_or(1)
}

impl<'a> RequestTokenizer<'a> {
    /// Checks everything in a request but its texts. A request of token ids has nothing to
    /// tokenise, so all of its inputs are built at once.
    pub fn new(request: Request, encoding: &'a Encoding) -> Result<Self> {
        let input_count = count_inputs(&request);
        // The parameters of a sequence belong to the protocol, and mean nothing to a stateless
        // model.
        let parameters = request
            .parameters
            .into_iter()
            .filter(|(key, _)| !Sequence::PARAMETERS.contains(&key.as_str()))
            .map(|(key, value)| (key.to_string(), value.into()));
        let lenient = true;
        let mut fields = Fields::new(parameters.collect(), lenient);
        // An ensemble passes all its parameters to each step, so there a parameter that we cannot
        // use is taken to be for another model.
        let is_ensemble_step = request.is_step;
        let truncation = match truncation(&mut fields) {
            Err(_) if is_ensemble_step => None,
            outcome => outcome?,
        };
        let builder = encoding.reader(truncation)?;
        if !is_ensemble_step && let Some(key) = fields.unknown().next() {
            let advice = spelling::advice(key, fields.known());
            return Err(Error::invalid_field(
                key,
                format_args!("is no option of an encoder; {advice}"),
            ));
        }

        let tensor_bytes = |name: &str| {
            let input = request.inputs.iter().find(|input| input.name == name);
            input.map(|input| input.tensor.buffer().to_bytes())
        };
        let names = ["text_input", "text_pair", "input_ids", "input_lengths", "token_type_ids"];
        match names.map(tensor_bytes) {
            [Some(text_input), text_pair, None, None, None] => {
                Encoding::check_count("text_input", input_count)?;
                Self::for_texts(builder, &text_input, text_pair.as_ref())
            }
            [None, None, Some(ids), lengths, types] => {
                Encoding::check_count("input_lengths", input_count)?;
                let inputs = inputs_from_ids(&builder, &ids, lengths.as_deref(), types.as_deref())?;
                Ok(Self {
                    builder,
                    first_texts: Vec::new(),
                    second_texts: Vec::new(),
                    current_first: None,
                    inputs,
                })
            }
            _ => Err(Error::invalid(
                "the request must have either 'text_input', perhaps with 'text_pair', or \
                 'input_ids', perhaps with 'input_lengths' and 'token_type_ids'",
            )),
        }
    }

    /// Splits the BYTES tensors into their texts without copying, and checks that the texts pair
    /// up.
    fn for_texts(
        builder: InputBuilder<'a>,
        text_input: &Bytes,
        text_pair: Option<&Bytes>,
    ) -> Result<Self> {
        let split = |tensor: &Bytes| -> Vec<Bytes> {
            strings::elements(tensor).map(|text| tensor.slice_ref(text)).collect()
        };
        let first_texts = split(text_input);
        let second_texts = text_pair.map(split);
        let input_count = second_texts.as_ref().map_or(first_texts.len(), Vec::len);
        if input_count == 0 || ![1, input_count].contains(&first_texts.len()) {
            let problem = format_args!(
                "has {input_count} texts, so 'text_input' must have 1 or as many, not {}",
                first_texts.len()
            );
            return Err(Error::invalid_field("text_pair", problem));
        }
        let second_texts = second_texts.unwrap_or_default();
        Ok(Self { builder, first_texts, second_texts, current_first: None, inputs: Vec::new() })
    }

    /// Returns the bytes of text that the next input needs tokenised, or `None` if all inputs have
    /// been built.
    pub fn next_input_bytes(&self) -> Option<usize> {
        let index = self.inputs.len();
        match (self.first_texts.get(index), self.second_texts.get(index)) {
            (Some(first), Some(second)) => Some(first.len() + second.len()),
            (Some(text), None) | (None, Some(text)) => Some(text.len()),
            (None, None) => None,
        }
    }

    /// Builds the next input. Call this only while [`Self::next_input_bytes`] says that there is
    /// one.
    pub fn tokenize_next(&mut self) -> Result<()> {
        let index = self.inputs.len();
        if let Some(text) = self.first_texts.get(index) {
            self.current_first = Some(self.tokenize("text_input", index, text)?);
        }
        let first = self.current_first.as_ref().expect("there is at least one first text");
        let input = match self.second_texts.get(index) {
            Some(text) => {
                let second = self.tokenize("text_pair", index, text)?;
                self.builder.input(&second.name, &[&first.text, &second.text])?
            }
            None => self.builder.input(&first.name, &[&first.text])?,
        };
        self.inputs.push(input);
        Ok(())
    }

    /// Tokenises `bytes`, which is the element at `index` of the tensor called `tensor_name`.
    fn tokenize(&self, tensor_name: &str, index: usize, bytes: &[u8]) -> Result<TokenizedField> {
        let name = format!("{tensor_name}[{index}]");
        let text = str::from_utf8(bytes)
            .map_err(|error| Error::invalid_field(&name, format_args!("must be UTF-8: {error}")))?;
        let is_first = tensor_name == "text_input";
        let text = self.builder.words(&name, text, is_first)?;
        Ok(TokenizedField { name, text })
    }
}

/// Builds the inputs of a request of token ids, from the bytes of its tensors. The ids of all
/// inputs lie end to end. By default they are a single input, and every token's type is 0.
fn inputs_from_ids(
    builder: &InputBuilder<'_>,
    ids: &[u8],
    lengths: Option<&[u8]>,
    types: Option<&[u8]>,
) -> Result<Vec<EncoderInput>> {
    let ids = read_numbers("input_ids", ids, i32::MAX)?;
    let lengths = match lengths {
        Some(bytes) => read_numbers("input_lengths", bytes, i32::MAX)?,
        None => vec![ids.len() as u32],
    };
    let types = match types {
        Some(bytes) => read_numbers("token_type_ids", bytes, 1)?,
        None => vec![0; ids.len()],
    };
    let total_length: usize = lengths.iter().map(|&length| length as usize).sum();
    for (name, count) in [("input_lengths", total_length), ("token_type_ids", types.len())] {
        if count != ids.len() {
            return Err(Error::invalid_field(
                name,
                format_args!("is for {count} tokens, but 'input_ids' has {}", ids.len()),
            ));
        }
    }

    let mut inputs = Vec::new();
    let mut start = 0;
    for (index, &length) in lengths.iter().enumerate() {
        let end = start + length as usize;
        let input = EncoderInput {
            tokens: ids[start..end].to_vec(),
            types: types[start..end].iter().map(|&token_type| token_type as u8).collect(),
        };
        inputs.push(builder.ids(&format!("input_ids[{index}]"), input)?);
        start = end;
    }
    Ok(inputs)
}

/// Reads the INT32 tensor called `name`, whose numbers must each be from 0 to `max`.
fn read_numbers(name: &str, bytes: &[u8], max: i32) -> Result<Vec<u32>> {
    let numbers = bytes.as_chunks().0.iter().map(|&word| {
        let number = i32::from_le_bytes(word);
        if (0..=max).contains(&number) {
            Ok(number as u32)
        } else {
            Err(mismatch(name, format_args!("numbers from 0 to {max}"), &number.into()))
        }
    });
    numbers.collect()
}
