//! The block in which a reasoning model thinks before it answers.

pub const THINK_OPEN: &str = "<think>";
pub const THINK_CLOSE: &str = "</think>";
pub const THINK_MARKERS: [&str; 2] = [THINK_OPEN, THINK_CLOSE];

/// Whether an answer begins with a reasoning block.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReasoningMode {
    /// The answer has no reasoning block.
    Off,
    /// The model may open a block at the start of its answer.
    Optional,
    /// The prompt has opened the block, so the answer begins inside it.
    Open,
}

impl ReasoningMode {
    /// Returns the mode of a reasoning model's answer to `prompt`. Templates switch reasoning off by
    /// ending the prompt with an empty block.
    pub fn after(prompt: &str) -> Self {
        let prompt = prompt.trim_end();
        if prompt.ends_with(THINK_OPEN) {
            Self::Open
        } else if prompt.ends_with(THINK_CLOSE) {
            Self::Off
        } else {
            Self::Optional
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_end_of_the_prompt_decides_the_mode() {
        assert_eq!(ReasoningMode::after("assistant\n<think>\n"), ReasoningMode::Open);
        assert_eq!(ReasoningMode::after("<think>\n\n</think>\n\n"), ReasoningMode::Off);
        assert_eq!(ReasoningMode::after("<think>a</think>assistant\n"), ReasoningMode::Optional);
    }
}
