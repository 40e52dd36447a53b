//! A tiny language for the unit tests, which needs no model and no files, and a way to follow an
//! answer through its grammar and its parser.

use std::sync::Arc;

use despina_tensor::Result;
use despina_text::{Constraint, ExternalTokenizer, Grammar, Language, Token, Tokenizer};
use serde_json::{Value, json};

use crate::{
    ContentDelta, ResponseFormat, ToolChoice, ToolFunction, ToolMode, ToolSet,
    fuzzing::parse_chunks,
    grammar::constrain_answer,
    parser::ParserConfig,
    reasoning::{Reasoning, ReasoningFormat, ReasoningMode},
    tools::{CallFormat, CallWriter, Placement},
};

/// The text of the token that ends an answer.
pub const END: &str = "<end>";
pub const END_TOKEN: Token = 256;

/// What a model's markers are in its vocabulary.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Vocabulary {
    Special,
    /// Each is one token that is not special, as in many GGUF files.
    Added,
    /// They are spelt byte by byte.
    Bytes,
}

/// A vocabulary in which each byte's id is its value. [`END`] comes next, and then some markers.
struct ByteLexicon {
    words: Vec<&'static str>,
    are_markers_special: bool,
}

impl ExternalTokenizer for ByteLexicon {
    fn encode(&self, text: &str) -> Result<Vec<Token>> {
        let mut rest = text.as_bytes();
        let mut tokens = Vec::new();
        while let Some(&byte) = rest.first() {
            let word =
                (END_TOKEN..).zip(&self.words).find(|(_, word)| rest.starts_with(word.as_bytes()));
            let (token, length) =
                word.map_or((byte.into(), 1), |(token, word)| (token, word.len()));
            tokens.push(token);
            rest = &rest[length..];
        }
        Ok(tokens)
    }

    fn pieces(&self) -> Vec<(Vec<u8>, bool)> {
        let words =
            self.words.iter().map(|&word| (word.into(), word == END || self.are_markers_special));
        (0..=u8::MAX).map(|byte| (vec![byte], false)).chain(words).collect()
    }

    fn bos_and_eos(&self) -> [Option<Token>; 2] {
        [None, None]
    }

    fn end_tokens(&self) -> Vec<Token> {
        vec![END_TOKEN]
    }
}

pub fn language() -> Language {
    language_with(&[], Vocabulary::Bytes)
}

pub fn language_with(markers: &[&'static str], vocabulary: Vocabulary) -> Language {
    let mut words = vec![END];
    for &marker in markers.iter().filter(|_| vocabulary != Vocabulary::Bytes) {
        // A part of a tag, such as `<parameter=`, is a token in no model.
        if marker.len() > 1 && marker.ends_with(['>', ']']) && !words.contains(&marker) {
            words.push(marker);
        }
    }
    let lexicon = ByteLexicon { words, are_markers_special: vocabulary == Vocabulary::Special };
    Language {
        vocabulary: END_TOKEN as usize + lexicon.words.len(),
        tokenizer: Tokenizer::from_external(Box::new(lexicon)),
        templates: Default::default(),
        context: 512,
        end_tokens: vec![END_TOKEN],
        defaults: Default::default(),
        default_max_tokens: None,
        aliases: Vec::new(),
        grammars: Default::default(),
        takes_token_ids: true,
        long_rope_after: None,
        identity: None,
    }
}

/// Returns the functions `f`, which has `parameters`, and `g`, which has none.
pub fn tools(parameters: Value, mode: ToolMode, is_strict: bool) -> ToolSet {
    let functions = [("f", parameters), ("g", json!({}))].map(|(name, parameters)| ToolFunction {
        name: name.into(),
        parameters,
        is_strict,
    });
    let choice = ToolChoice { mode, allowed_names: None, allows_parallel_calls: true };
    ToolSet::new(functions.into(), choice).unwrap()
}

pub fn write_calls(format: &CallFormat, calls: &[(&str, &Value)]) -> String {
    CallWriter { format, spell_marker: &str::to_owned }.calls(calls)
}

/// Returns the reasoning that a format's calls cannot be read without.
pub fn implied_reasoning(format: &CallFormat) -> Option<Reasoning> {
    let channels = Reasoning { format: ReasoningFormat::Channels, mode: ReasoningMode::Optional };
    (format.placement == Placement::OwnMessage).then_some(channels)
}

/// Parses an answer, and returns its text, with reasoning in «», and its calls.
pub fn calls_of(config: &Arc<ParserConfig>, chunks: &[&str]) -> (String, Vec<(String, Value)>) {
    let mut content = String::new();
    let mut calls: Vec<(String, Value)> = Vec::new();
    for delta in parse_chunks(config, chunks) {
        match delta {
            ContentDelta::Reasoning(text) => content += &format!("«{text}»"),
            ContentDelta::Text(text) => content += &text,
            ContentDelta::ToolCallStart { name, .. } => calls.push((name, Value::Null)),
            ContentDelta::ToolCallArguments { index, text } => {
                calls[index].1 = serde_json::from_str(&text).unwrap_or(text.into());
            }
        }
    }
    (content, calls)
}

/// A request to a model, before its grammar has been built.
pub struct Setup {
    language: Arc<Language>,
    parser: ParserConfig,
    tools: ToolSet,
}

/// A request with its compiled grammar.
pub struct Constrained {
    language: Arc<Language>,
    parser: Arc<ParserConfig>,
    grammar: Arc<Grammar>,
}

impl Setup {
    pub fn new(
        format: Option<&'static CallFormat>,
        reasoning: Option<Reasoning>,
        vocabulary: Vocabulary,
        tools: ToolSet,
    ) -> Self {
        let reasoning = reasoning.or(format.and_then(implied_reasoning));
        let mut markers = format.map(CallFormat::markers).unwrap_or_default();
        markers.extend(reasoning.iter().flat_map(|reasoning| reasoning.format.markers()));
        let parser = ParserConfig::new(format, &tools, reasoning);
        Self { language: language_with(&markers, vocabulary).into(), parser, tools }
    }

    #[track_caller]
    pub fn constrain(self, content: Option<Constraint>) -> Constrained {
        self.try_constrain(content).unwrap()
    }

    pub fn try_constrain(self, content: Option<Constraint>) -> Result<Constrained> {
        let Self { language, mut parser, tools } = self;
        let content =
            content.map(|constraint| ResponseFormat { constraint, field: "text.format".into() });
        let whole = constrain_answer(content, &tools, &mut parser, &language.tokenizer)?;
        let compilation = language.compile(&whole.unwrap().constraint, Default::default())?;
        compilation.wait(|| false)?;
        let grammar = compilation.outcome().unwrap().clone()?;
        Ok(Constrained { language, parser: parser.into(), grammar })
    }
}

impl Constrained {
    pub fn parser(&self) -> Arc<ParserConfig> {
        Arc::clone(&self.parser)
    }

    /// Follows the grammar with the token that `choose` picks from those allowed. Returns the text,
    /// or `None` if `choose` gives up.
    fn follow(&self, mut choose: impl FnMut(&[Token]) -> Option<Token>) -> Option<String> {
        let mut matcher = self.grammar.guide();
        let mut tokens = Vec::new();
        let mut is_complete = false;
        loop {
            let mut logits = vec![0.0; self.language.vocabulary];
            if !is_complete {
                matcher.restrict(&mut logits, &[END_TOKEN]).unwrap();
            }
            let is_allowed = |&token: &Token| {
                if is_complete { token == END_TOKEN } else { logits[token as usize] == 0.0 }
            };
            let allowed: Vec<_> = (0..logits.len() as Token).filter(is_allowed).collect();
            match choose(&allowed)? {
                END_TOKEN => return self.language.tokenizer.decode(&tokens, false).ok(),
                token => {
                    tokens.push(token);
                    is_complete = matcher.advance(token).unwrap();
                }
            }
        }
    }

    /// Returns whether the grammar allows a whole answer.
    pub fn accepts(&self, text: &str) -> bool {
        let mut tokens =
            self.language.tokenizer.encode(&format!("{text}{END}"), false).unwrap().into_iter();
        self.follow(|allowed| tokens.next().filter(|token| allowed.contains(token))).is_some()
    }

    /// Returns an answer of random tokens, unless that gets too long. It favours markers and signs.
    pub fn random_answer(&self, random: &mut fastrand::Rng) -> Option<String> {
        let is_sign = |token: &Token| {
            *token >= END_TOKEN || b"<>/'\"\\\n{}[](),:=1".contains(&(*token as u8))
        };
        let mut length = 0;
        self.follow(|allowed| {
            length += 1;
            let signs: Vec<_> = allowed.iter().copied().filter(is_sign).collect();
            let choices = if signs.is_empty() || random.u8(..4) == 0 { allowed } else { &signs };
            Some(*random.choice(choices).expect("the grammar has no dead end"))
                .filter(|_| length < 600)
        })
    }
}
