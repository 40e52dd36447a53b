//! Turns a request's texts, pairs of texts or token ids into an encoder's inputs.
//!
//! An input that is too long is refused, or truncated as `transformers` truncates it. Tokenising takes
//! hundreds of times a text's size in memory, so only as much of a text is tokenised as could be kept.

use std::{cmp::Ordering, sync::OnceLock};

use despina_tensor::{Error, ErrorCode, Result};

use super::Encoding;
use crate::{
    Fields, Token, mismatch,
    tokenizer::{InputShape, SpecialTokenLayout},
};

/// The most bytes of one text that are ever tokenised.
const MAX_TEXT_BYTES: usize = 256 << 10;
/// A cut through a word changes fewer tokens than this.
const MARGIN_TOKENS: usize = 128;

const FOREIGN_IDS_ADVICE: &str = "send text, or ids from the model's own tokenizer; LangChain \
                                  sends text with check_embedding_ctx_length=False";

/// One input of an encoder, with its special tokens.
#[derive(Clone, Default)]
pub struct EncoderInput {
    pub tokens: Vec<Token>,
    /// Each token's segment, which `transformers` calls its token type id.
    pub types: Vec<u8>,
}

/// A tokenised text, without special tokens and before truncation.
pub struct TokenizedText {
    /// The tokens of the text, or of the part of it that was tokenised.
    tokens: Vec<Token>,
    /// The whole text, if only a part of it was tokenised.
    whole_text: Option<Box<str>>,
    /// The count from tokenising as much as the limit allows, once a pair has needed that.
    full_count: OnceLock<TokenCount>,
}

impl TokenizedText {
    fn is_whole(&self) -> bool {
        self.whole_text.is_none()
    }
}

/// What is known about the number of tokens in a text.
#[derive(Clone, Copy)]
enum TokenCount {
    Exactly(usize),
    AtLeast(usize),
}

impl TokenCount {
    /// `is_whole` says whether the tokens are those of the whole text, or only of a part.
    fn new(tokens: &[Token], is_whole: bool) -> Self {
        if is_whole {
            Self::Exactly(tokens.len())
        } else {
            Self::AtLeast(tokens.len().saturating_sub(MARGIN_TOKENS))
        }
    }

    /// Returns the number of tokens in the part that was tokenised.
    fn tokenised(self) -> usize {
        match self {
            Self::Exactly(count) => count,
            Self::AtLeast(count) => count + MARGIN_TOKENS,
        }
    }

    /// Compares two counts, or returns `None` if what is known does not decide their order.
    fn compare(self, other: Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Exactly(ours), Self::Exactly(theirs)) => Some(ours.cmp(&theirs)),
            (Self::Exactly(ours), Self::AtLeast(theirs)) if ours < theirs => Some(Ordering::Less),
            (Self::AtLeast(ours), Self::Exactly(theirs)) if ours > theirs => {
                Some(Ordering::Greater)
            }
            _ => None,
        }
    }
}

/// Builds the inputs of one request. In each method, `field` is the part of the request that errors
/// name.
pub struct InputBuilder<'a> {
    encoding: &'a Encoding,
    /// The special tokens around a single text, and those around a pair.
    layouts: [SpecialTokenLayout; 2],
    /// The length that a longer input is cut to, or `None` if such an input is refused.
    truncation: Option<usize>,
}

impl Encoding {
    /// Returns a reader for one request. `truncation` is the length to cut an input to, in place of
    /// refusing it. The model's context length is used if that is less.
    pub fn reader(&self, truncation: Option<usize>) -> Result<InputBuilder<'_>> {
        let layout = |shape| -> Result<SpecialTokenLayout> {
            let layout = self.tokenizer.special_token_layout(shape)?;
            Ok(if self.has_segments { layout } else { layout.without_segments() })
        };
        Ok(InputBuilder {
            encoding: self,
            layouts: [layout(InputShape::Single)?, layout(InputShape::Pair)?],
            truncation: truncation.map(|length| length.min(self.context)),
        })
    }
}

impl InputBuilder<'_> {
    /// Builds the input for a single text.
    pub fn text(&self, field: &str, text: &str) -> Result<EncoderInput> {
        let is_first = true;
        self.input(field, &[&self.words(field, text, is_first)?])
    }

    /// Tokenises a text for [`Self::input`]. The first text of an input gets the model's prompt.
    pub fn words(&self, field: &str, text: &str, is_first: bool) -> Result<TokenizedText> {
        let Encoding { context, prompt, .. } = self.encoding;
        let prompted =
            if is_first && !prompt.is_empty() { &format!("{prompt}{text}") } else { text };
        // With truncation, ever larger parts are tried until one has more tokens than could be kept.
        let enough_tokens = context + MARGIN_TOKENS;
        let mut byte_size =
            if self.truncation.is_some() { 8 * enough_tokens } else { MAX_TEXT_BYTES };
        let (tokens, is_whole) = loop {
            let (tokens, is_whole) = self.encode_part(prompted, byte_size)?;
            if is_whole || tokens.len() > enough_tokens || byte_size >= MAX_TEXT_BYTES {
                break (tokens, is_whole);
            }
            byte_size *= 4;
        };
        // A text that has too many tokens gets its error later, from `input`.
        if !is_whole && tokens.len() <= *context && self.truncation.is_none() {
            let size = text.len();
            return Err(Error::invalid_field(
                field,
                format_args!(
                    "has {size} bytes, over the limit of {MAX_TEXT_BYTES}; shorten it, or set \
                     'truncate' to true"
                ),
            ));
        }
        let whole_text = if is_whole { None } else { Some(prompted.into()) };
        Ok(TokenizedText { tokens, whole_text, full_count: OnceLock::new() })
    }

    /// Tokenises up to `byte_size` bytes from the side of a text that truncation keeps. Returns the
    /// tokens, and whether that was the whole text.
    fn encode_part(&self, text: &str, byte_size: usize) -> Result<(Vec<Token>, bool)> {
        let byte_size = byte_size.min(MAX_TEXT_BYTES);
        let part = if self.encoding.truncates_left {
            &text[text.ceil_char_boundary(text.len().saturating_sub(byte_size))..]
        } else {
            &text[..text.floor_char_boundary(byte_size)]
        };
        let add_special_tokens = false;
        let tokens = self.encoding.tokenizer.encode(part, add_special_tokens)?;
        Ok((tokens, part.len() == text.len()))
    }

    /// Builds the input for one text or a pair: truncates them, and adds the special tokens.
    pub fn input(&self, field: &str, texts: &[&TokenizedText]) -> Result<EncoderInput> {
        let layout = &self.layouts[texts.len() - 1];
        let special_count = layout.special_token_count();
        let mut lengths: Vec<usize> = texts.iter().map(|text| text.tokens.len()).collect();
        let untruncated_count = special_count + lengths.iter().sum::<usize>();
        if let Some(room) = self.truncation.and_then(|length| length.checked_sub(special_count)) {
            lengths = match *texts {
                [first, second] => self.truncated_pair_lengths(room, [first, second])?.into(),
                _ => lengths.iter().map(|&length| length.min(room)).collect(),
            };
        }
        if special_count + lengths.iter().sum::<usize>() > self.max_tokens() {
            let count = if texts.iter().all(|text| text.is_whole()) {
                TokenCount::Exactly(untruncated_count)
            } else {
                TokenCount::AtLeast(untruncated_count)
            };
            return Err(self.too_long(field, count));
        }
        let kept_parts = texts.iter().zip(lengths).map(|(text, length)| {
            let start = if self.encoding.truncates_left { text.tokens.len() - length } else { 0 };
            &text.tokens[start..][..length]
        });
        let kept_parts: Vec<&[Token]> = kept_parts.collect();
        let (tokens, types): (Vec<Token>, Vec<u8>) = layout.fill(&kept_parts).unzip();
        self.check_ids(field, &tokens)?;
        Ok(EncoderInput { tokens, types })
    }

    /// Returns how many tokens each text of a pair keeps, of `room` for both. This is `longest_first`
    /// of `transformers`: the longer text is cut first, and keeps the odd token if both are cut.
    fn truncated_pair_lengths(
        &self,
        room: usize,
        texts: [&TokenizedText; 2],
    ) -> Result<[usize; 2]> {
        let [first, second] = texts.map(|text| text.tokens.len());
        let half = room / 2;
        if first <= half {
            return Ok([first, second.min(room - first)]);
        }
        if second <= half {
            return Ok([first.min(room - second), second]);
        }
        if room % 2 == 1 && self.compare_lengths(texts)?.is_gt() {
            return Ok([room - half, half]);
        }
        Ok([half, room - half])
    }

    /// Compares the token counts of two texts, and tokenises more of them only if it must.
    fn compare_lengths(&self, texts: [&TokenizedText; 2]) -> Result<Ordering> {
        let [first, second] = texts.map(|text| TokenCount::new(&text.tokens, text.is_whole()));
        if let Some(order) = first.compare(second) {
            return Ok(order);
        }
        let first = self.full_count(texts[0])?;
        if let Some(order) = first.compare(second) {
            return Ok(order);
        }
        let second = self.full_count(texts[1])?;
        // Whatever lies beyond the first `MAX_TEXT_BYTES` of a text does not count.
        Ok(first.compare(second).unwrap_or_else(|| first.tokenised().cmp(&second.tokenised())))
    }

    /// Counts a text's tokens as far as the limit allows. A query is in many pairs, so the count is
    /// remembered.
    fn full_count(&self, text: &TokenizedText) -> Result<TokenCount> {
        let Some(whole_text) = &text.whole_text else {
            return Ok(TokenCount::Exactly(text.tokens.len()));
        };
        if let Some(&count) = text.full_count.get() {
            return Ok(count);
        }
        let (tokens, is_whole) = self.encode_part(whole_text, MAX_TEXT_BYTES)?;
        Ok(*text.full_count.get_or_init(|| TokenCount::new(&tokens, is_whole)))
    }

    /// Checks and truncates an input that the caller has tokenised. The ids must begin and end with
    /// the special tokens that the model's tokenizer gives every input, and truncation keeps those.
    pub fn ids(&self, field: &str, mut input: EncoderInput) -> Result<EncoderInput> {
        self.check_ids(field, &input.tokens)?;
        let Some([prefix_length, suffix_length]) = self.special_lengths(&input.tokens) else {
            let [prefix, suffix] = self.layouts[0].prefix_and_suffix();
            let problem = format_args!(
                "cannot be this model's token ids, which begin with {prefix:?} and end with \
                 {suffix:?}; {FOREIGN_IDS_ADVICE}"
            );
            return Err(Error::invalid_field(field, problem));
        };
        let count = input.tokens.len();
        let max_tokens = self.max_tokens();
        if count <= max_tokens {
            return Ok(input);
        }
        if self.truncation.is_none() || max_tokens < prefix_length + suffix_length {
            return Err(self.too_long(field, TokenCount::Exactly(count)));
        }
        let start =
            if self.encoding.truncates_left { prefix_length } else { max_tokens - suffix_length };
        let end = start + count - max_tokens;
        input.tokens.drain(start..end);
        input.types.drain(start..end);
        Ok(input)
    }

    /// Returns how many special tokens begin and end the ids, or `None` if they fit neither layout.
    fn special_lengths(&self, tokens: &[Token]) -> Option<[usize; 2]> {
        // A tokenizer with no template for pairs adds nothing to a pair, which any ids would fit.
        let fewest = self.layouts[0].special_token_count();
        let layouts = self.layouts.iter().filter(|layout| layout.special_token_count() >= fewest);
        layouts.map(SpecialTokenLayout::prefix_and_suffix).find_map(|[prefix, suffix]| {
            tokens.strip_prefix(&prefix[..])?.strip_suffix(&suffix[..])?;
            Some([prefix.len(), suffix.len()])
        })
    }

    /// Refuses an input that is empty, or has an id that the model lacks.
    fn check_ids(&self, field: &str, tokens: &[Token]) -> Result<()> {
        let last = self.encoding.vocabulary - 1;
        if tokens.is_empty() {
            return Err(Error::invalid_field(field, "has no tokens; give at least one"));
        }
        if let Some(token) = tokens.iter().find(|&&token| token as usize > last) {
            let problem = format_args!(
                "has token {token}, but the model's are 0 to {last}; {FOREIGN_IDS_ADVICE}"
            );
            return Err(Error::invalid_field(field, problem));
        }
        Ok(())
    }

    /// Returns the most tokens that an input of this request may have.
    fn max_tokens(&self) -> usize {
        self.truncation.unwrap_or(self.encoding.context)
    }

    fn too_long(&self, field: &str, count: TokenCount) -> Error {
        let max_tokens = self.max_tokens();
        let count = match count {
            TokenCount::Exactly(count) => count.to_string(),
            TokenCount::AtLeast(count) => format!("at least {count}"),
        };
        // Applications look for the first words of this message, which are OpenAI's.
        let error = Error::invalid(format!(
            "This model's maximum context length is {max_tokens} tokens, but '{field}' has {count}; \
             shorten it, or set 'truncate' to true"
        ));
        error.with_field(field).with_code(ErrorCode::ContextLengthExceeded)
    }
}

/// Returns the length that a request wants its inputs cut to, where `usize::MAX` stands for the
/// model's context length. Takes TEI's and Cohere's `truncate`, Voyage's `truncation`, and vLLM's
/// `truncate_prompt_tokens`.
pub fn truncation(fields: &mut Fields) -> Result<Option<usize>> {
    fields.alias("truncation", "truncate");
    let truncates = match fields.peek("truncate").and_then(|value| value.as_str()) {
        // Cohere names a side, where the others have a flag.
        Some(side @ ("END" | "NONE")) => {
            let is_end = side == "END";
            fields.take("truncate");
            is_end
        }
        _ => fields.flag("truncate")?.unwrap_or(false),
    };
    match fields.integer("truncate_prompt_tokens", -1..=u32::MAX.into())? {
        Some(0) => Err(mismatch("truncate_prompt_tokens", "-1, or 1 or more", &0.into())),
        Some(-1) => Ok(Some(usize::MAX)),
        Some(length) => Ok(Some(length as usize)),
        None => Ok(truncates.then_some(usize::MAX)),
    }
}
