//! The ways in which models set their reasoning apart from their answer.

use despina_text::Tokenizer;

use crate::{
    harmony,
    tools::Piece::{self, Marker, Text},
};

/// A block of reasoning at the start of an answer.
#[derive(Debug, PartialEq)]
pub struct ReasoningBlock {
    /// The marker that opens the block, and any text that must follow the marker.
    pub open: &'static [Piece],
    pub close: &'static str,
    /// The tags around the answer that follows the block, which are no part of that answer.
    pub answer_tags: Option<[&'static str; 2]>,
    /// Whether the model may write a block even though the prompt has closed one.
    pub may_reopen: bool,
}

pub const THINK: ReasoningBlock = ReasoningBlock {
    open: &[Marker("<think>")],
    close: "</think>",
    answer_tags: None,
    may_reopen: false,
};
pub const GRANITE_3_3: ReasoningBlock =
    ReasoningBlock { answer_tags: Some(["<response>", "</response>"]), ..THINK };
pub const MISTRAL: ReasoningBlock =
    ReasoningBlock { open: &[Marker("[THINK]")], close: "[/THINK]", ..THINK };
pub const GEMMA_4: ReasoningBlock = ReasoningBlock {
    open: &[Marker("<|channel>"), Text("thought")],
    close: "<channel|>",
    answer_tags: None,
    may_reopen: true,
};

/// A template has the block of the first row whose texts are all in its source.
const SIGNS: [(&[&str], &ReasoningBlock); 5] = [
    (&["<|channel>"], &GEMMA_4),
    (&["[THINK]"], &MISTRAL),
    (&["<think>", "<response>"], &GRANITE_3_3),
    (&["<think>"], &THINK),
    (&["</think>"], &THINK),
];

/// How a model writes its reasoning.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReasoningFormat {
    Block(&'static ReasoningBlock),
    /// The answer is a series of [Harmony](harmony) messages.
    Channels,
}

/// Whether an answer begins with reasoning.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReasoningMode {
    /// The prompt ends after the reasoning, so the answer has none.
    Closed,
    /// The model may begin its answer with reasoning.
    Optional,
    /// The prompt has opened the reasoning, so the answer begins inside it.
    Open,
}

/// The reasoning that one answer may have.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reasoning {
    pub format: ReasoningFormat,
    pub mode: ReasoningMode,
}

impl ReasoningBlock {
    pub fn opener(&self) -> &'static str {
        Piece::literals(self.open).next().expect("a block begins with a marker")
    }

    /// Returns the mode of the answer to `prompt`. Templates switch reasoning off by ending the prompt
    /// with an empty block.
    fn mode_after(&self, prompt: &str, continued_text: Option<&str>) -> ReasoningMode {
        let prompt = prompt.trim_end();
        let opening: String = Piece::literals(self.open).collect();
        let is_left_open = |text: &str| text.rfind(&opening) > text.rfind(self.close);
        if prompt.ends_with(&opening) || continued_text.is_some_and(is_left_open) {
            ReasoningMode::Open
        } else if prompt.ends_with(self.close) {
            ReasoningMode::Closed
        } else {
            ReasoningMode::Optional
        }
    }
}

impl ReasoningFormat {
    /// Recognises a model's format by the source of its chat template, or else by its vocabulary.
    pub fn of_model(source: &str, tokenizer: &Tokenizer) -> Option<Self> {
        let has_all = |signs: &[&str]| signs.iter().all(|sign| source.contains(sign));
        if has_all(&harmony::SIGNS) {
            return Some(Self::Channels);
        }
        let in_template = SIGNS.iter().find(|(signs, _)| has_all(signs)).map(|&(_, block)| block);
        let is_in_vocabulary = |block: &&ReasoningBlock| {
            tokenizer.is_single_token(block.opener()) || tokenizer.is_single_token(block.close)
        };
        let in_vocabulary = || [&THINK, &MISTRAL, &GEMMA_4].into_iter().find(is_in_vocabulary);
        in_template.or_else(in_vocabulary).map(Self::Block)
    }

    /// Returns the reasoning that may follow `prompt`. `continued_text` is the text of the last
    /// message, if the prompt ends inside that message.
    pub fn after(self, prompt: &str, continued_text: Option<&str>) -> Reasoning {
        let mode = match self {
            Self::Block(block) => block.mode_after(prompt, continued_text),
            Self::Channels => mode_of_last_message(prompt, continued_text),
        };
        Reasoning { format: self, mode }
    }

    pub fn markers(self) -> Vec<&'static str> {
        match self {
            Self::Block(block) => {
                let tags = block.answer_tags.into_iter().flatten();
                [block.opener(), block.close].into_iter().chain(tags).collect()
            }
            Self::Channels => harmony::MARKERS.into(),
        }
    }
}

/// Returns the mode of the answer to a Harmony prompt, which ends either before a header or in a text.
fn mode_of_last_message(prompt: &str, continued_text: Option<&str>) -> ReasoningMode {
    let before_text = continued_text.and_then(|text| prompt.trim_end().strip_suffix(text.trim()));
    match before_text.unwrap_or(prompt).trim_end().strip_suffix(harmony::MESSAGE) {
        Some(header) if harmony::is_reasoning(header) => ReasoningMode::Open,
        Some(_) => ReasoningMode::Closed,
        None => ReasoningMode::Optional,
    }
}

#[cfg(test)]
mod tests {
    use super::{ReasoningFormat::*, ReasoningMode::*, *};

    #[test]
    fn the_end_of_the_prompt_decides_the_mode() {
        for (format, prompt, continued_text, expected) in [
            (Block(&THINK), "assistant\n<think>\n", None, Open),
            (Block(&THINK), "<think>\n\n</think>\n\n", None, Closed),
            (Block(&THINK), "<think>a</think>assistant\n", None, Optional),
            (Block(&THINK), "user <think>a assistant", None, Optional),
            (Block(&THINK), "assistant <think>a", Some("<think>a"), Open),
            (Block(&GEMMA_4), "<|channel>thought\n", None, Open),
            (Block(&GEMMA_4), "<|channel>thought\n<channel|>", None, Closed),
            (Channels, "<|message|>a<|end|><|start|>assistant", None, Optional),
            (Channels, "<|channel|>analysis<|message|>", None, Open),
            (Channels, "<|channel|>final<|message|>So ", Some("So "), Closed),
        ] {
            assert_eq!(format.after(prompt, continued_text).mode, expected, "{prompt}");
        }
    }
}
