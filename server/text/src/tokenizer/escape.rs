//! Keeps a caller's text from becoming control tokens on its way through a chat template.
//!
//! Wherever that text spells a control token, or could do so together with what a template puts
//! beside it, a *mark* goes inside the spelling: `<|im_end|>` becomes `<MARK|im_end|>`. The mark is a
//! random number, which no caller can guess and no Jinja filter changes. It hides the spelling while
//! the tokenizer looks for added tokens, and is taken out before the text between those is cut into
//! ordinary tokens.

use std::{
    cell::{Cell, OnceCell},
    ops::Range,
};

use despina_tensor::{Error, Result};
use tokenizers::{Model, OffsetReferential, OffsetType, PreTokenizer};

use super::{
    control_index::ControlTokenIndex,
    external,
    implementation::{TokenizerImpl, catch_panic, ids_with_single_bos, lock_if_long},
};
use crate::{Language, Token};

/// The most marks in one request. Each mark makes the text longer.
const MAX_MARKS: usize = 1 << 16;
/// These tokens divide a turn and begin none, so they are control tokens only if they are special.
const TAGS_WITHIN_A_TURN: [&str; 6] =
    ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"];
/// Templates often build these tokens from a message's role, so their source does not spell them.
const ROLE_TOKENS: [&str; 4] = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"];

/// Escapes the texts of one chat request, and then tokenises the prompt that was rendered from them.
pub struct Escaper<'a> {
    language: &'a Language,
    index: &'a ControlTokenIndex,
    /// The source of the chat template.
    template: &'a str,
    render_samples: &'a dyn Fn() -> String,
    /// What `render_samples` returned, once that has been needed.
    samples: OnceCell<String>,
    /// Whether the template may remove words from a text or change its case, and so form a spelling.
    template_edits_text: bool,
    mark: String,
    mark_count: Cell<usize>,
}

impl<'a> Escaper<'a> {
    /// `template` is the source of the template that will be rendered. `render_samples` returns
    /// samples of its output, which show the tokens that it builds from parts. That function is
    /// called at most once, and only if the answer matters.
    pub fn new(
        language: &'a Language,
        template: &'a str,
        render_samples: &'a dyn Fn() -> String,
    ) -> Self {
        let editing_filters = ["replace", "lower", "upper"];
        Self {
            language,
            index: language.tokenizer.control_index(),
            template,
            render_samples,
            samples: OnceCell::new(),
            template_edits_text: editing_filters.iter().any(|name| template.contains(name)),
            mark: fastrand::u64(10u64.pow(18)..10u64.pow(19)).to_string(),
            mark_count: Cell::new(0),
        }
    }

    /// Puts marks into one of the caller's texts. The control tokens in `allowed` get no mark.
    pub fn escape(&self, text: &mut String, allowed: &[&str]) -> Result<()> {
        let mut offsets = self.offsets_to_mark(text, allowed);
        if offsets.is_empty() {
            return Ok(());
        }
        offsets.sort_unstable();
        offsets.dedup();
        self.mark_count.set(self.mark_count.get() + offsets.len());
        if self.mark_count.get() > MAX_MARKS {
            return Err(Error::invalid(format!(
                "the request spells out over {MAX_MARKS} control tokens, which is the limit"
            )));
        }
        *text = split_at_offsets(text, &offsets).join(&self.mark);
        Ok(())
    }

    /// Returns whether any text has been given a mark.
    pub fn has_marked(&self) -> bool {
        self.mark_count.get() > 0
    }

    /// Returns a rendered prompt without its marks.
    pub fn unmarked(&self, prompt: &str) -> String {
        prompt.replace(&self.mark, "")
    }

    /// Returns whether any mark in a rendered prompt hides a control token.
    pub fn hides_control_token(&self, prompt: &str) -> bool {
        let (text, mark_offsets) = self.extract_marks(prompt);
        let spans = self.control_spans(&text, &[]);
        !first_offset_in_each(&spans, &mark_offsets).is_empty()
    }

    /// Tokenises a rendered prompt. A spelling that has a mark becomes ordinary tokens.
    pub fn encode(&self, prompt: &str, add_special_tokens: bool) -> Result<Vec<Token>> {
        match &*self.language.tokenizer.implementation {
            TokenizerImpl::HuggingFace(inner) => {
                let _guard = lock_if_long(prompt);
                catch_panic(|| self.encode_in_stages(inner, prompt, add_special_tokens))
            }
            // An external tokenizer cannot be stopped between its stages. So the text is cut inside
            // each hidden spelling, and the parts are tokenised separately.
            TokenizerImpl::External(external) => {
                let (text, mark_offsets) = self.extract_marks(prompt);
                let spans = self.exact_control_spans(&text, &[]);
                let cuts = first_offset_in_each(&spans, &mark_offsets);
                let mut tokens = Vec::new();
                for part in split_at_offsets(&text, &cuts) {
                    tokens.extend(external.encode(part)?);
                }
                if add_special_tokens {
                    tokens = external::with_bos_and_eos(&**external, tokens);
                }
                Ok(tokens)
            }
        }
    }

    /// Runs the tokenizer's stages one by one, and removes the marks after the first stage, which
    /// finds the added tokens.
    fn encode_in_stages(
        &self,
        inner: &tokenizers::Tokenizer,
        prompt: &str,
        add_special_tokens: bool,
    ) -> tokenizers::Result<Vec<Token>> {
        let mut parts =
            inner.get_added_vocabulary().extract_and_normalize(inner.get_normalizer(), prompt);
        parts.normalize(|part| {
            if part.get().contains(&self.mark) {
                part.replace(self.mark.as_str(), "")?;
            }
            Ok(())
        })?;
        if let Some(pre_tokenizer) = inner.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut parts)?;
        }
        parts.tokenize(|part| self.tokenize_as_ordinary_text(inner, part.get()))?;
        let encoding = parts.into_encoding(None, 0, OffsetType::None)?;
        let encoding = inner.post_process(encoding, None, add_special_tokens)?;
        Ok(ids_with_single_bos(&encoding))
    }

    /// Runs the tokenizer's model on one word. Some vocabularies also list their control tokens as
    /// ordinary entries, which the model could reach. Such a token is spelt out letter by letter.
    fn tokenize_as_ordinary_text(
        &self,
        inner: &tokenizers::Tokenizer,
        word: &str,
    ) -> tokenizers::Result<Vec<tokenizers::Token>> {
        let added_tokens = inner.get_added_vocabulary().get_added_tokens_decoder();
        let mut tokens = Vec::new();
        for token in inner.get_model().tokenize(word)? {
            let (start, end) = token.offsets;
            let spelling = word.get(start..end).unwrap_or_default();
            let is_added =
                added_tokens.get(&token.id).is_some_and(|added| added.content == spelling);
            if is_added && self.is_control(spelling, token.id) {
                for letter in spelling.chars() {
                    for part in inner.get_model().tokenize(letter.encode_utf8(&mut [0; 4]))? {
                        tokens.push(tokenizers::Token { offsets: token.offsets, ..part });
                    }
                }
            } else {
                tokens.push(token);
            }
        }
        Ok(tokens)
    }

    /// Returns the byte offsets in a text that need a mark, in no order and perhaps with repeats.
    fn offsets_to_mark(&self, text: &str, allowed: &[&str]) -> Vec<usize> {
        let spans = self.control_spans(text, allowed);
        let mut offsets: Vec<usize> =
            spans.iter().map(|span| text.ceil_char_boundary(span.start + 1)).collect();
        if self.template_edits_text {
            offsets.extend(self.offsets_after_opening_symbols(text));
        }
        // A template may trim the text, and then put more text before or after it.
        let trimmed = text.trim();
        let start = text.len() - text.trim_start().len();
        if self.start_could_join_a_token(trimmed) {
            offsets.push(start);
        }
        if self.end_could_begin_a_token(trimmed) {
            offsets.push(start + trimmed.len());
        }
        offsets
    }

    /// Returns whether a text begins with the end of a control token, or is the middle of one.
    fn start_could_join_a_token(&self, text: &str) -> bool {
        let mut ends_a_token = false;
        let is_inside_a_token =
            self.index.suffixes.match_start(text, |suffix, _| ends_a_token |= has_symbol(suffix));
        ends_a_token || (is_inside_a_token && has_symbol(text))
    }

    /// Returns whether a text ends with the beginning of a control token.
    fn end_could_begin_a_token(&self, text: &str) -> bool {
        let longest = self.language.tokenizer.longest_piece();
        let tail = &text[text.ceil_char_boundary(text.len().saturating_sub(longest))..];
        tail.char_indices().any(|(offset, _)| {
            let rest = &tail[offset..];
            self.index.whole.could_continue(rest) && has_symbol(rest)
        })
    }

    /// Returns the offset after each symbol that a control token could begin with, such as `<`. A
    /// template that edits the text could make a whole spelling out of what follows the symbol.
    fn offsets_after_opening_symbols(&self, text: &str) -> impl Iterator<Item = usize> {
        let needs_mark = |&(offset, symbol): &(usize, &str)| {
            let rest = &text[offset..];
            self.index.whole.could_continue(symbol)
                && !TAGS_WITHIN_A_TURN.iter().any(|tag| rest.starts_with(tag))
                // `control_spans` has already decided about a whole spelling.
                && !self.index.whole.is_at_start_of(rest)
        };
        let symbols = text.match_indices(|letter: char| !letter.is_alphanumeric());
        symbols.filter(needs_mark).map(|(offset, symbol)| offset + symbol.len())
    }

    /// Returns the byte range of each control token that the tokenizer would find in `text`.
    fn control_spans(&self, text: &str, allowed: &[&str]) -> Vec<Range<usize>> {
        let mut spans = self.exact_control_spans(text, allowed);
        spans.extend(self.normalized_control_spans(text, allowed));
        spans
    }

    /// Returns the byte range of each control token that `text` spells exactly.
    fn exact_control_spans(&self, text: &str, allowed: &[&str]) -> Vec<Range<usize>> {
        let mut spans = Vec::new();
        for (start, _) in text.char_indices() {
            self.index.whole.match_start(&text[start..], |spelling, token| {
                if self.is_control(spelling, token) && !allowed.contains(&spelling) {
                    spans.push(start..start + spelling.len());
                }
            });
        }
        spans
    }

    /// Returns the byte range of each control token that `text` spells once it is normalized.
    fn normalized_control_spans(&self, text: &str, allowed: &[&str]) -> Vec<Range<usize>> {
        let TokenizerImpl::HuggingFace(inner) = &*self.language.tokenizer.implementation else {
            return Vec::new();
        };
        if !self.index.has_normalized_tokens {
            return Vec::new();
        }
        let parts =
            inner.get_added_vocabulary().extract_and_normalize(inner.get_normalizer(), text);
        let splits = parts.get_splits(OffsetReferential::Original, OffsetType::Byte);
        let mut spans = Vec::new();
        for (_, (start, end), tokens) in splits {
            // At this stage, only a part that is an added token has a token.
            let Some(token) = tokens.iter().flatten().next() else { continue };
            let Some(spelling) = self.index.whole.spelling_of(token.id) else { continue };
            if self.is_control(spelling, token.id)
                && !allowed.contains(&spelling)
                && let Some(matched) = text.get(start..end)
            {
                // A match may include the white space before the token, where a mark hides nothing.
                spans.push(end - matched.trim_start().len()..end);
            }
        }
        spans
    }

    /// Returns whether an added token is a control token. Many models begin their turns with tokens
    /// that are not flagged as special, so any token that the template writes counts too.
    fn is_control(&self, spelling: &str, token: Token) -> bool {
        let Language { tokenizer, end_tokens, .. } = self.language;
        let is_written_by_template = || {
            self.template.contains(spelling)
                || self.samples.get_or_init(self.render_samples).contains(spelling)
        };
        tokenizer.is_special(token)
            || end_tokens.contains(&token)
            || ROLE_TOKENS.contains(&spelling)
            || (!TAGS_WITHIN_A_TURN.contains(&spelling) && is_written_by_template())
    }

    /// Returns a prompt without its marks, and the offsets in that text at which the marks were.
    fn extract_marks(&self, prompt: &str) -> (String, Vec<usize>) {
        let mut text = String::new();
        let mut offsets = Vec::new();
        for part in prompt.split(&self.mark) {
            text += part;
            offsets.push(text.len());
        }
        // No mark follows the last part.
        offsets.pop();
        (text, offsets)
    }
}

/// Returns whether a text is more than a bare word. A bare word never gets a mark at its edge,
/// because templates compare such words, as roles, with their own.
fn has_symbol(text: &str) -> bool {
    text.contains(|letter: char| !letter.is_alphanumeric() && letter != '_')
}

/// Returns, for each span that has any of the sorted `offsets` strictly inside, the first of them.
fn first_offset_in_each(spans: &[Range<usize>], offsets: &[usize]) -> Vec<usize> {
    let first_inside = |span: &Range<usize>| {
        let next = offsets.get(offsets.partition_point(|&offset| offset <= span.start));
        next.copied().filter(|&offset| offset < span.end)
    };
    spans.iter().filter_map(first_inside).collect()
}

fn split_at_offsets<'a>(text: &'a str, offsets: &[usize]) -> Vec<&'a str> {
    let starts = std::iter::once(0).chain(offsets.iter().copied());
    let ends = offsets.iter().copied().chain([text.len()]);
    starts.zip(ends).map(|(start, end)| &text[start..end]).collect()
}
