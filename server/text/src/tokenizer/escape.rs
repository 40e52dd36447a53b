//! Keeps a caller's text from becoming control tokens on its way through a chat template.
//!
//! Wherever that text spells a control token, or could do so together with what a template puts
//! beside it, a mark goes inside the spelling. The mark is a random number, which no caller can
//! guess and no filter changes. It hides the spelling while the tokenizer looks for added tokens,
//! and is taken out before the text between those is cut into tokens.

use std::cell::{Cell, OnceCell};

use despina_tensor::{Error, Result};
use tokenizers::{Model, OffsetReferential, OffsetType, PreTokenizer, Token as Word};

use super::{Rules, contain, lexicon, markers::Markers, turn_for, without_doubled_opening};
use crate::{Language, Token};

/// In one request. Each makes the text longer.
const MAX_MARKS: usize = 1 << 16;
/// These divide a turn and begin none, so they are control tokens only where they are special.
const WITHIN_A_TURN: [&str; 6] =
    ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"];
/// Templates often put such a token together from a message's role.
const ROLE_TOKENS: [&str; 4] = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"];

/// For one request.
pub struct Escaper<'a> {
    language: &'a Language,
    markers: &'a Markers,
    template: &'a str,
    probe: &'a dyn Fn() -> String,
    probed: OnceCell<String>,
    /// The template may take words out of a text or change its case, and so form a spelling.
    edits_text: bool,
    mark: String,
    marks: Cell<usize>,
}

impl<'a> Escaper<'a> {
    /// `template` is the source of the one that will be rendered. `probe` gives samples of what it
    /// writes, which show the tokens that it puts together, and is called only if that matters.
    pub fn new(language: &'a Language, template: &'a str, probe: &'a dyn Fn() -> String) -> Self {
        let tokenizer = &language.tokenizer;
        Self {
            language,
            markers: tokenizer.markers.get_or_init(|| Markers::of(tokenizer)),
            template,
            probe,
            probed: OnceCell::new(),
            edits_text: ["replace", "lower", "upper"].iter().any(|name| template.contains(name)),
            mark: fastrand::u64(10u64.pow(18)..10u64.pow(19)).to_string(),
            marks: Cell::new(0),
        }
    }

    /// Marks a text of the caller's. The control tokens that are `allowed` stay what they are.
    pub fn escape(&self, text: &mut String, allowed: &[&str]) -> Result<()> {
        // The prompt's size has been checked, but a template need not show each text.
        self.language.check_bytes("messages", text)?;
        let mut places = self.places(text, allowed);
        if places.is_empty() {
            return Ok(());
        }
        places.sort_unstable();
        places.dedup();
        self.marks.set(self.marks.get() + places.len());
        if self.marks.get() > MAX_MARKS {
            return Err(Error::invalid(format!(
                "the request spells out over {MAX_MARKS} control tokens, which is the limit"
            )));
        }
        *text = cut_at(text, &places).join(&self.mark);
        Ok(())
    }

    pub fn has_marked(&self) -> bool {
        self.marks.get() > 0
    }

    /// The text of a prompt that was rendered from marked texts.
    pub fn unmarked(&self, prompt: &str) -> String {
        prompt.replace(&self.mark, "")
    }

    /// Whether any mark in a rendered prompt hides a control token.
    pub fn hides_control_token(&self, prompt: &str) -> bool {
        let (text, places) = self.split(prompt);
        let mut spans = self.control_spans(&text, &[]);
        spans.extend(self.normalized_control_spans(&text, &[]));
        !places_inside(&places, &spans).is_empty()
    }

    /// Tokenises a rendered prompt, in which what is marked is ordinary text.
    pub fn encode(&self, prompt: &str, add_special_tokens: bool) -> Result<Vec<Token>> {
        match &*self.language.tokenizer.rules {
            Rules::Json(inner) => {
                let _turn = turn_for(prompt);
                contain(|| self.encode_with(inner, prompt, add_special_tokens))
            }
            // The other library cannot be stopped halfway, so it gets the text in parts.
            Rules::Lexicon(rules) => {
                let (text, places) = self.split(prompt);
                let cuts = places_inside(&places, &self.control_spans(&text, &[]));
                let mut tokens = Vec::new();
                for part in cut_at(&text, &cuts) {
                    tokens.extend(rules.encode(part)?);
                }
                Ok(if add_special_tokens { lexicon::framed(&**rules, tokens) } else { tokens })
            }
        }
    }

    fn encode_with(
        &self,
        inner: &tokenizers::Tokenizer,
        prompt: &str,
        add_special_tokens: bool,
    ) -> tokenizers::Result<Vec<Token>> {
        let mut parts =
            inner.get_added_vocabulary().extract_and_normalize(inner.get_normalizer(), prompt);
        parts.normalize(|part| match part.get().contains(&self.mark) {
            true => part.replace(self.mark.as_str(), ""),
            false => Ok(()),
        })?;
        if let Some(pre_tokenizer) = inner.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut parts)?;
        }
        parts.tokenize(|part| self.words(inner, part.get()))?;
        let encoding = parts.into_encoding(None, 0, OffsetType::None)?;
        Ok(without_doubled_opening(&inner.post_process(encoding, None, add_special_tokens)?))
    }

    /// Some vocabularies also have their control tokens as ordinary entries. Those are spelt out.
    fn words(&self, inner: &tokenizers::Tokenizer, text: &str) -> tokenizers::Result<Vec<Word>> {
        let added = inner.get_added_vocabulary().get_added_tokens_decoder();
        let mut words = Vec::new();
        for word in inner.get_model().tokenize(text)? {
            let spelt = text.get(word.offsets.0..word.offsets.1).unwrap_or_default();
            let is_control = added.get(&word.id).is_some_and(|token| token.content == spelt)
                && self.is_control(spelt, word.id);
            if !is_control {
                words.push(word);
                continue;
            }
            for letter in spelt.chars() {
                let letters = inner.get_model().tokenize(letter.encode_utf8(&mut [0; 4]))?;
                words.extend(letters.into_iter().map(|it| Word { offsets: word.offsets, ..it }));
            }
        }
        Ok(words)
    }

    /// Where the marks go.
    fn places(&self, text: &str, allowed: &[&str]) -> Vec<usize> {
        let mut spans = self.control_spans(text, allowed);
        spans.extend(self.normalized_control_spans(text, allowed));
        let mut places =
            Vec::from_iter(spans.iter().map(|&(start, _)| text.ceil_char_boundary(start + 1)));
        if self.edits_text {
            places.extend(self.after_openings(text));
        }
        // A template may trim the text, and then put more before or after it.
        let core = text.trim();
        let start = text.len() - text.trim_start().len();
        // A bare word is left alone, since templates compare those with their own.
        let has_sign = |part: &str| part.contains(|it: char| !it.is_alphanumeric() && it != '_');
        let mut ends_a_token = false;
        let is_inside_a_token =
            self.markers.suffixes.match_start(core, |suffix, _| ends_a_token |= has_sign(suffix));
        if ends_a_token || (is_inside_a_token && has_sign(core)) {
            places.push(start);
        }
        let longest = self.language.tokenizer.longest_piece();
        let tail = core.ceil_char_boundary(core.len().saturating_sub(longest));
        let begins_a_token = core[tail..].char_indices().any(|(at, _)| {
            let rest = &core[tail + at..];
            self.markers.whole.match_start(rest, |_, _| ()) && has_sign(rest)
        });
        if begins_a_token {
            places.push(start + core.len());
        }
        places
    }

    /// The place after each sign that a control token could begin with, such as `<`.
    fn after_openings(&self, text: &str) -> impl Iterator<Item = usize> {
        text.match_indices(|letter: char| !letter.is_alphanumeric())
            .filter(|(_, sign)| self.markers.whole.match_start(sign, |_, _| ()))
            .filter(|(at, _)| !WITHIN_A_TURN.iter().any(|marker| text[*at..].starts_with(marker)))
            .filter(|(at, _)| {
                let mut is_whole = false;
                self.markers.whole.match_start(&text[*at..], |_, _| is_whole = true);
                !is_whole
            })
            .map(|(at, sign)| at + sign.len())
    }

    /// The start and the end of each control token that `text` spells exactly.
    fn control_spans(&self, text: &str, allowed: &[&str]) -> Vec<(usize, usize)> {
        let mut spans = Vec::new();
        for (at, _) in text.char_indices() {
            self.markers.whole.match_start(&text[at..], |spelling, token| {
                if self.is_control(spelling, token) && !allowed.contains(&spelling) {
                    spans.push((at, at + spelling.len()));
                }
            });
        }
        spans
    }

    /// As [`Self::control_spans`], for those that only the tokenizer's normalizer brings out.
    fn normalized_control_spans(&self, text: &str, allowed: &[&str]) -> Vec<(usize, usize)> {
        let Rules::Json(inner) = &*self.language.tokenizer.rules else { return Vec::new() };
        if !self.markers.are_normalized {
            return Vec::new();
        }
        let parts =
            inner.get_added_vocabulary().extract_and_normalize(inner.get_normalizer(), text);
        let mut spans = Vec::new();
        for (_, (start, end), words) in
            parts.get_splits(OffsetReferential::Original, OffsetType::Byte)
        {
            let Some(token) = words.iter().flatten().next().map(|word| word.id) else { continue };
            let is_control = (self.markers.whole.spelling_of(token))
                .is_some_and(|it| self.is_control(it, token) && !allowed.contains(&it));
            if let Some(spelt) = text.get(start..end).filter(|_| is_control) {
                spans.push((end - spelt.trim_start().len(), end));
            }
        }
        spans
    }

    /// Many models begin their turns with added tokens that are not flagged as special.
    fn is_control(&self, spelling: &str, token: Token) -> bool {
        let Language { tokenizer, end_tokens, .. } = self.language;
        tokenizer.is_special(token)
            || end_tokens.contains(&token)
            || ROLE_TOKENS.contains(&spelling)
            || (!WITHIN_A_TURN.contains(&spelling)
                && (self.template.contains(spelling)
                    || self.probed.get_or_init(self.probe).contains(spelling)))
    }

    /// A prompt without its marks, and where they were.
    fn split(&self, prompt: &str) -> (String, Vec<usize>) {
        let mut text = String::new();
        let mut places = Vec::new();
        for part in prompt.split(&self.mark) {
            text += part;
            places.push(text.len());
        }
        places.pop();
        (text, places)
    }
}

/// The first of the sorted `places` inside each span, in order.
fn places_inside(places: &[usize], spans: &[(usize, usize)]) -> Vec<usize> {
    let first_inside = |&(start, end): &(usize, usize)| {
        let next = places.get(places.partition_point(|&place| place <= start));
        next.copied().filter(|&place| place < end)
    };
    spans.iter().filter_map(first_inside).collect()
}

fn cut_at<'a>(text: &'a str, places: &[usize]) -> Vec<&'a str> {
    let starts = std::iter::once(0).chain(places.iter().copied());
    let ends = places.iter().copied().chain([text.len()]);
    starts.zip(ends).map(|(start, end)| &text[start..end]).collect()
}
