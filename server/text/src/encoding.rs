//! What an encoder and the frontends that speak for it share: how a text, or a pair, becomes its input.

use despina_tensor::Error;

use crate::{Fault, Fields, Token, Tokenizer, tokenizer::Frame};

/// Tokenising takes hundreds of times a text's size, so only this much of one is read.
const MAX_TEXT_BYTES: usize = 256 << 10;

pub const OWN_IDS: &str = "send text, or ids from the model's own tokenizer; LangChain sends text with check_embedding_ctx_length=False";

/// The attachment of a model that gives one vector for a text.
pub struct Encoding {
    pub tokenizer: Tokenizer,
    pub purpose: Purpose,
    /// The length of a vector.
    pub dimensions: usize,
    /// Whether a vector has a length of 1.
    pub is_normalized: bool,
    /// The most tokens in an input, special ones included.
    pub context: usize,
    pub vocabulary: usize,
    pub lowercases: bool,
    /// What goes before each text.
    pub prompt: String,
    /// Other names for the model, such as its hub id.
    pub aliases: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Purpose {
    Embeds,
    /// A cross-encoder, or any other classifier.
    Scores,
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
    /// If not, there are more.
    is_whole: bool,
}

/// Reads a request's texts. `truncation` is the length to cut an input to, in place of refusing it.
pub struct Reader<'a> {
    encoding: &'a Encoding,
    frames: [Frame; 2],
    truncation: Option<usize>,
}

impl Encoding {
    pub const MAX_TEXTS: usize = 2048;

    pub fn reader(&self, truncation: Option<usize>) -> Result<Reader<'_>, Error> {
        let frames = [self.tokenizer.frame(false)?, self.tokenizer.frame(true)?];
        Ok(Reader {
            encoding: self,
            frames,
            truncation: truncation.map(|most| most.min(self.context)),
        })
    }

    pub fn check_count(field: &str, count: usize) -> Result<(), Fault> {
        match count {
            1..=Self::MAX_TEXTS => Ok(()),
            _ => Err(Fault::new(
                field,
                format_args!("has {count} texts, but must have 1 to {}", Self::MAX_TEXTS),
            )),
        }
    }
}

impl Reader<'_> {
    /// `field` is where the text came from. The first text of an input gets the model's prompt.
    pub fn words(&self, field: &str, text: &str, is_first: bool) -> Result<Words, Fault> {
        let Encoding { tokenizer, context, lowercases, prompt, .. } = self.encoding;
        // What would be cut off anyway is not read. The margin is for a word that is cut in two.
        let enough = context + 128;
        let mut size = if self.truncation.is_some() { 8 * enough } else { MAX_TEXT_BYTES };
        let (tokens, is_whole) = loop {
            let part = &text[..text.floor_char_boundary(size.min(MAX_TEXT_BYTES))];
            let whole = format!("{}{part}", if is_first { prompt } else { "" });
            let whole = if *lowercases { whole.to_lowercase() } else { whole };
            let tokens = tokenizer.encode(&whole, false)?;
            if tokens.len() > enough || size >= text.len().min(MAX_TEXT_BYTES) {
                break (tokens, part.len() == text.len());
            }
            size *= 4;
        };
        if !is_whole && tokens.len() <= *context {
            let size = text.len();
            return Err(Fault::new(
                field,
                format_args!("has {size} bytes, over the limit of {MAX_TEXT_BYTES}"),
            ));
        }
        Ok(Words { tokens, is_whole })
    }

    /// Puts the special tokens around one text, or around two.
    pub fn input(&self, field: &str, texts: &[&Words]) -> Result<Input, Fault> {
        let frame = &self.frames[texts.len() - 1];
        let mut lengths = Vec::from_iter(texts.iter().map(|text| text.tokens.len()));
        let count = frame.added() + lengths.iter().sum::<usize>();
        if let Some(room) = self.truncation.and_then(|most| most.checked_sub(frame.added())) {
            shorten(&mut lengths, room);
        }
        if frame.added() + lengths.iter().sum::<usize>()
            > self.truncation.unwrap_or(self.encoding.context)
        {
            return Err(self.overflow(field, count, texts.iter().all(|text| text.is_whole)));
        }
        let parts =
            Vec::from_iter(texts.iter().zip(lengths).map(|(text, length)| &text.tokens[..length]));
        let (tokens, types) = frame.around(&parts).unzip();
        self.checked(field, Input { tokens, types })
    }

    pub fn text(&self, field: &str, text: &str) -> Result<Input, Fault> {
        self.input(field, &[&self.words(field, text, true)?])
    }

    /// Ids are taken as they are. If they are cut, the last stays, since it may mark the end.
    pub fn ids(&self, field: &str, mut input: Input) -> Result<Input, Fault> {
        let count = input.tokens.len();
        match self.truncation {
            Some(most) if count > most => {
                input.tokens.drain(most - 1..count - 1);
                input.types.drain(most - 1..count - 1);
            }
            _ if count > self.encoding.context => return Err(self.overflow(field, count, true)),
            _ => {}
        }
        self.checked(field, input)
    }

    /// Whether ids begin and end as the model's tokenizer would have them.
    pub fn is_framed(&self, tokens: &[Token]) -> bool {
        let marks = Vec::from_iter(self.frames[0].around(&[&[]]).map(|(token, _)| token));
        marks.iter().all(|mark| [tokens.first(), tokens.last()].contains(&Some(mark)))
    }

    fn checked(&self, field: &str, input: Input) -> Result<Input, Fault> {
        let last = self.encoding.vocabulary - 1;
        match input.tokens.iter().find(|&&token| token as usize > last) {
            _ if input.tokens.is_empty() => {
                Err(Fault::new(field, "has no tokens; give at least one"))
            }
            Some(token) => Err(Fault::new(
                field,
                format_args!("has token {token}, but the model's are 0 to {last}; {OWN_IDS}"),
            )),
            None => Ok(input),
        }
    }

    fn overflow(&self, field: &str, count: usize, is_exact: bool) -> Fault {
        let (context, about) = (
            self.truncation.unwrap_or(self.encoding.context),
            if is_exact { "" } else { "at least " },
        );
        // Applications look for these first words.
        let error = Error::invalid(format!(
            "This model's maximum context length is {context} tokens, but '{field}' has {about}{count}; \
             shorten it, or set 'truncate' to true"
        ));
        Fault { error, field: Some(field.to_owned()), code: Some("context_length_exceeded") }
    }
}

/// Takes TEI's and Cohere's `truncate`, Voyage's `truncation`, and vLLM's `truncate_prompt_tokens`.
pub fn truncation(fields: &mut Fields) -> Result<Option<usize>, Fault> {
    fields.alias("truncation", "truncate");
    let is_cut = match fields.peek("truncate").and_then(|value| value.as_str()) {
        Some(side @ ("END" | "NONE")) => (side == "END", fields.take("truncate")).0,
        _ => fields.flag("truncate")?.unwrap_or(false),
    };
    match fields.integer("truncate_prompt_tokens", -1..=u32::MAX.into())? {
        Some(0) => Err(Fault::mismatch("truncate_prompt_tokens", "-1, or 1 or more", &0.into())),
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

/// As `transformers` does: the longer text gives way first, and gets an odd token.
fn shorten(lengths: &mut [usize], room: usize) {
    match lengths {
        [first, second] => {
            let (short, long) = if first > second { (second, first) } else { (first, second) };
            *short = (*short).min(room / 2);
            *long = (*long).min(room - *short);
        }
        _ => lengths.iter_mut().for_each(|length| *length = room.min(*length)),
    }
}
