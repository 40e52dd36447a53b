//! The entry point that `fuzz/` runs against the parser of answers.

use std::sync::Arc;

use crate::{
    ContentDelta,
    parser::{AnswerParser, ParserConfig},
    reasoning::ReasoningMode::{Off, Open, Optional},
    tools::ToolCallFormat::{Hermes, Llama, Mistral, MistralArgs, Plain},
};

/// Checks that an answer parses the same whole and a character at a time. The first byte of `data`
/// picks the parser's configuration, and the rest is the answer.
pub fn tool_calls(data: &[u8]) {
    let Some((&selector, text)) = data.split_first() else { return };
    let selector = usize::from(selector);
    let text = String::from_utf8_lossy(text);
    let config = Arc::new(ParserConfig {
        call_format: [Hermes, Llama, Mistral, MistralArgs, Plain].get(selector % 6).copied(),
        reasoning: [Off, Optional, Open][selector / 6 % 3],
        function_names: vec!["f".into(), "g".into()],
        allows_parallel_calls: (selector / 18).is_multiple_of(2),
        is_json_or_calls: selector / 36 % 2 == 1,
    });
    let characters: Vec<_> = text.split_inclusive(|_| true).chain([""]).collect();
    assert_eq!(parse_chunks(&config, &[&text]), parse_chunks(&config, &characters));
}

/// Parses an answer that arrives in `chunks`, and returns its content without the random ids of calls.
pub(crate) fn parse_chunks(config: &Arc<ParserConfig>, chunks: &[&str]) -> Vec<ContentDelta> {
    let mut parser = AnswerParser::new(Arc::clone(config));
    let mut content = Vec::new();
    for (index, chunk) in chunks.iter().enumerate() {
        let is_last = index + 1 == chunks.len();
        let deltas = if is_last { parser.finish(chunk) } else { parser.read(chunk) };
        for mut delta in deltas {
            if let ContentDelta::ToolCallStart { id, .. } = &mut delta {
                id.clear();
            }
            delta.append_to(&mut content);
        }
    }
    content
}
