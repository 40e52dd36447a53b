//! What an encoder and the frontends that speak for it share: how a text, or a pair, becomes its input.

use std::{cmp::Ordering, sync::OnceLock};

use crate::mismatch;
use despina_tensor::{Error, ErrorCode, Result};

use crate::{Fields, Token, Tokenizer, portable::Identity, tokenizer::Frame};

/// Tokenising takes hundreds of times a text's size, so only this much of one is read.
const MAX_TEXT_BYTES: usize = 256 << 10;
/// A cut through a word changes fewer tokens than this.
const MARGIN_TOKENS: usize = 128;

const OWN_IDS: &str = "send text, or ids from the model's own tokenizer; LangChain sends text with check_embedding_ctx_length=False";

/// What a frontend needs in order to call a model that returns one vector for a text.
pub struct Encoding {
    pub tokenizer: Tokenizer,
    pub purpose: Purpose,
    /// The length of a vector.
    pub dimensions: usize,
    /// Whether a vector has a length of 1.
    pub is_normalized: bool,
    pub similarity: Similarity,
    /// The most tokens in an input, special ones included.
    pub context: usize,
    pub vocabulary: usize,
    /// Whether a text that is too long loses its beginning, and not its end.
    pub truncates_left: bool,
    /// Whether the tokens of a pair's second text are marked as such.
    pub has_segments: bool,
    /// What goes before each text.
    pub prompt: String,
    /// Other names for the model, such as its hub id.
    pub aliases: Vec<String>,
    /// Only a cluster's workers have one.
    pub identity: Option<Identity>,
}

#[derive(Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Purpose {
    Embeds,
    /// A cross-encoder, or any other classifier.
    Scores,
}

/// How two embeddings are compared. Distances are negated, so that a higher score is a closer pair.
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Similarity {
    #[default]
    Cosine,
    #[serde(alias = "dot_product")]
    Dot,
    Euclidean,
    Manhattan,
}

impl Similarity {
    /// May change the lengths of the vectors.
    pub fn between(self, first: &mut [f32], second: &mut [f32]) -> f32 {
        if matches!(self, Self::Cosine) {
            normalize(first);
            normalize(second);
        }
        let pairs = first.iter().zip(&*second);
        match self {
            Self::Cosine | Self::Dot => pairs.map(|(a, b)| a * b).sum(),
            Self::Euclidean => -pairs.map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt(),
            Self::Manhattan => -pairs.map(|(a, b)| (a - b).abs()).sum::<f32>(),
        }
    }
}

#[derive(Clone, Default)]
pub struct Input {
    pub tokens: Vec<Token>,
    /// Each token's segment.
    pub types: Vec<u8>,
}

/// A text's own tokens.
pub struct Words {
    tokens: Vec<Token>,
    /// The text, if it has more tokens than those.
    longer: Option<Box<str>>,
    /// Its count of tokens, once a pair has needed it.
    recount: OnceLock<Count>,
}

#[derive(Clone, Copy)]
enum Count {
    Exactly(usize),
    AtLeast(usize),
}

impl Count {
    fn of(tokens: &[Token], is_whole: bool) -> Self {
        match is_whole {
            true => Self::Exactly(tokens.len()),
            false => Self::AtLeast(tokens.len().saturating_sub(MARGIN_TOKENS)),
        }
    }

    /// The tokens in the part that was read.
    fn read(self) -> usize {
        match self {
            Self::Exactly(count) => count,
            Self::AtLeast(count) => count + MARGIN_TOKENS,
        }
    }

    /// `None` if it cannot be told.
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

/// Reads a request's texts. `truncation` is the length to cut an input to, in place of refusing it.
pub struct Reader<'a> {
    encoding: &'a Encoding,
    frames: [Frame; 2],
    truncation: Option<usize>,
}

impl Encoding {
    pub const MAX_TEXTS: usize = 2048;

    pub fn reader(&self, truncation: Option<usize>) -> Result<Reader<'_>> {
        let frames = [self.tokenizer.frame(false)?, self.tokenizer.frame(true)?]
            .map(|frame| if self.has_segments { frame } else { frame.without_segments() });
        Ok(Reader {
            encoding: self,
            frames,
            truncation: truncation.map(|most| most.min(self.context)),
        })
    }

    pub fn check_count(field: &str, count: usize) -> Result<()> {
        match count {
            1..=Self::MAX_TEXTS => Ok(()),
            _ => Err(Error::invalid_field(
                field,
                format_args!("has {count} texts, but must have 1 to {}", Self::MAX_TEXTS),
            )),
        }
    }
}

impl Reader<'_> {
    /// `field` is where the text came from. The first text of an input gets the model's prompt.
    pub fn words(&self, field: &str, text: &str, is_first: bool) -> Result<Words> {
        let Encoding { context, prompt, .. } = self.encoding;
        let prompted =
            if is_first && !prompt.is_empty() { &format!("{prompt}{text}") } else { text };
        // What would be cut off anyway is not read.
        let enough = context + MARGIN_TOKENS;
        let mut size = if self.truncation.is_some() { 8 * enough } else { MAX_TEXT_BYTES };
        let (tokens, is_whole) = loop {
            let (tokens, is_whole) = self.encode_part(prompted, size)?;
            if is_whole || tokens.len() > enough || size >= MAX_TEXT_BYTES {
                break (tokens, is_whole);
            }
            size *= 4;
        };
        if !is_whole && tokens.len() <= *context && self.truncation.is_none() {
            let size = text.len();
            return Err(Error::invalid_field(
                field,
                format_args!(
                    "has {size} bytes, over the limit of {MAX_TEXT_BYTES}; shorten it, or set 'truncate' to true"
                ),
            ));
        }
        Ok(Words { tokens, longer: (!is_whole).then(|| prompted.into()), recount: OnceLock::new() })
    }

    /// Reads up to `size` bytes from the side that truncation keeps. Tells whether that was all.
    fn encode_part(&self, text: &str, size: usize) -> Result<(Vec<Token>, bool)> {
        let size = size.min(MAX_TEXT_BYTES);
        let part = match self.encoding.truncates_left {
            true => &text[text.ceil_char_boundary(text.len().saturating_sub(size))..],
            false => &text[..text.floor_char_boundary(size)],
        };
        Ok((self.encoding.tokenizer.encode(part, false)?, part.len() == text.len()))
    }

    /// Puts the special tokens around one text, or around two.
    pub fn input(&self, field: &str, texts: &[&Words]) -> Result<Input> {
        let frame = &self.frames[texts.len() - 1];
        let mut lengths = Vec::from_iter(texts.iter().map(|text| text.tokens.len()));
        let count = frame.added() + lengths.iter().sum::<usize>();
        if let Some(room) = self.truncation.and_then(|most| most.checked_sub(frame.added())) {
            lengths = match *texts {
                [first, second] => self.share(room, [first, second])?.into(),
                _ => lengths.iter().map(|&length| length.min(room)).collect(),
            };
        }
        if frame.added() + lengths.iter().sum::<usize>()
            > self.truncation.unwrap_or(self.encoding.context)
        {
            return Err(self.overflow(
                field,
                count,
                texts.iter().all(|text| text.longer.is_none()),
            ));
        }
        let parts = Vec::from_iter(texts.iter().zip(lengths).map(|(text, length)| {
            let cut = if self.encoding.truncates_left { text.tokens.len() - length } else { 0 };
            &text.tokens[cut..][..length]
        }));
        let (tokens, types) = frame.around(&parts).unzip();
        self.checked(field, Input { tokens, types })
    }

    /// How many tokens each text of a pair keeps. As in `transformers`, the longer one gives way
    /// first, and gets an odd token.
    fn share(&self, room: usize, texts: [&Words; 2]) -> Result<[usize; 2]> {
        let [first, second] = texts.map(|text| text.tokens.len());
        let half = room / 2;
        if first <= half {
            return Ok([first, second.min(room - first)]);
        }
        if second <= half {
            return Ok([first.min(room - second), second]);
        }
        if room % 2 == 1 && self.compare(texts)?.is_gt() {
            return Ok([room - half, half]);
        }
        Ok([half, room - half])
    }

    /// Compares the lengths of two texts, and reads more of them only if it must.
    fn compare(&self, texts: [&Words; 2]) -> Result<Ordering> {
        let [first, second] = texts.map(|text| Count::of(&text.tokens, text.longer.is_none()));
        if let Some(order) = first.compare(second) {
            return Ok(order);
        }
        let first = self.recount(texts[0])?;
        if let Some(order) = first.compare(second) {
            return Ok(order);
        }
        let second = self.recount(texts[1])?;
        // What lies beyond the part that is read of a text does not count.
        Ok(first.compare(second).unwrap_or_else(|| first.read().cmp(&second.read())))
    }

    fn recount(&self, words: &Words) -> Result<Count> {
        let Some(text) = &words.longer else { return Ok(Count::Exactly(words.tokens.len())) };
        if let Some(&count) = words.recount.get() {
            return Ok(count);
        }
        let (tokens, is_whole) = self.encode_part(text, MAX_TEXT_BYTES)?;
        Ok(*words.recount.get_or_init(|| Count::of(&tokens, is_whole)))
    }

    pub fn text(&self, field: &str, text: &str) -> Result<Input> {
        self.input(field, &[&self.words(field, text, true)?])
    }

    /// Ids must have the special tokens around them that the model's tokenizer gives every input.
    /// If they are cut, those stay.
    pub fn ids(&self, field: &str, input: Input) -> Result<Input> {
        let mut input = self.checked(field, input)?;
        let Some([opening, closing]) = self.ends_of(&input.tokens) else {
            let [opening, closing] = self.frames[0].ends();
            let problem = format_args!(
                "cannot be this model's token ids, which begin with {opening:?} and end with \
                 {closing:?}; {OWN_IDS}"
            );
            return Err(Error::invalid_field(field, problem));
        };
        let count = input.tokens.len();
        let most = self.truncation.unwrap_or(self.encoding.context);
        if count <= most {
            return Ok(input);
        }
        if self.truncation.is_none() || most < opening + closing {
            return Err(self.overflow(field, count, true));
        }
        let start = if self.encoding.truncates_left { opening } else { most - closing };
        input.tokens.drain(start..start + count - most);
        input.types.drain(start..start + count - most);
        Ok(input)
    }

    /// How many special tokens open and close the ids, if they are the model's.
    fn ends_of(&self, tokens: &[Token]) -> Option<[usize; 2]> {
        // A tokenizer with no template for pairs adds nothing to one, which would fit any ids.
        let frames = self.frames.iter().filter(|frame| frame.added() >= self.frames[0].added());
        frames.map(Frame::ends).find_map(|[opening, closing]| {
            tokens.strip_prefix(&opening[..])?.strip_suffix(&closing[..])?;
            Some([opening.len(), closing.len()])
        })
    }

    fn checked(&self, field: &str, input: Input) -> Result<Input> {
        let last = self.encoding.vocabulary - 1;
        match input.tokens.iter().find(|&&token| token as usize > last) {
            _ if input.tokens.is_empty() => {
                Err(Error::invalid_field(field, "has no tokens; give at least one"))
            }
            Some(token) => Err(Error::invalid_field(
                field,
                format_args!("has token {token}, but the model's are 0 to {last}; {OWN_IDS}"),
            )),
            None => Ok(input),
        }
    }

    fn overflow(&self, field: &str, count: usize, is_exact: bool) -> Error {
        let (context, about) = (
            self.truncation.unwrap_or(self.encoding.context),
            if is_exact { "" } else { "at least " },
        );
        // Applications look for these first words.
        let error = Error::invalid(format!(
            "This model's maximum context length is {context} tokens, but '{field}' has {about}{count}; \
             shorten it, or set 'truncate' to true"
        ));
        error.with_field(field).with_code(ErrorCode::ContextLengthExceeded)
    }
}

/// Takes TEI's and Cohere's `truncate`, Voyage's `truncation`, and vLLM's `truncate_prompt_tokens`.
pub fn truncation(fields: &mut Fields) -> Result<Option<usize>> {
    fields.alias("truncation", "truncate");
    let is_cut = match fields.peek("truncate").and_then(|value| value.as_str()) {
        Some(side @ ("END" | "NONE")) => (side == "END", fields.take("truncate")).0,
        _ => fields.flag("truncate")?.unwrap_or(false),
    };
    match fields.integer("truncate_prompt_tokens", -1..=u32::MAX.into())? {
        Some(0) => Err(mismatch("truncate_prompt_tokens", "-1, or 1 or more", &0.into())),
        Some(most) => Ok(Some(usize::try_from(most).unwrap_or(usize::MAX))),
        None => Ok(is_cut.then_some(usize::MAX)),
    }
}

/// Gives a vector a length of 1, unless it has none.
pub fn normalize(vector: &mut [f32]) {
    let length =
        vector.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt().max(1e-12);
    vector.iter_mut().for_each(|value| *value /= length as f32);
}
