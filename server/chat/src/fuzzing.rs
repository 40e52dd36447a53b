//! The entry point that `fuzz/` runs against the parser of answers.

use std::sync::Arc;

use serde_json::json;

use crate::{
    ContentDelta,
    parser::{AnswerParser, ParserConfig},
    reasoning::{
        GEMMA_4, GRANITE_3_3, MISTRAL, Reasoning,
        ReasoningFormat::{Block, Channels},
        ReasoningMode::{Closed, Open, Optional},
        THINK,
    },
    tools::families,
};

/// Checks that an answer parses the same whole and a character at a time. The first byte of `data`
/// picks the format of calls, the second the rest of the configuration, and the others are the answer.
pub fn tool_calls(data: &[u8]) {
    let [format, selector, text @ ..] = data else { return };
    let selector = usize::from(*selector);
    let text = String::from_utf8_lossy(text);
    let formats = families::all();
    let reasoning_formats =
        [Block(&THINK), Block(&MISTRAL), Block(&GEMMA_4), Block(&GRANITE_3_3), Channels];
    let mode = [Optional, Open, Closed][selector / 6 % 3];
    let properties = json!({"a": {"type": "string"}, "b": {"type": ["array", "null"]}});
    let config = Arc::new(ParserConfig {
        call_format: formats.get(usize::from(*format) % (formats.len() + 1)).copied(),
        reasoning: reasoning_formats.get(selector % 6).map(|&format| Reasoning { format, mode }),
        function_names: vec!["f".into(), "g".into()],
        schemas: vec![json!({"properties": properties}).into(), json!({}).into()],
        allows_parallel_calls: (selector / 18).is_multiple_of(2),
        earlier_call_count: 0,
        are_calls_constrained: selector / 36 % 2 == 1,
        is_content_constrained: selector / 72 % 2 == 1,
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
        let has_stopped = true;
        let deltas = if is_last { parser.finish(chunk, has_stopped) } else { parser.read(chunk) };
        for mut delta in deltas {
            if let ContentDelta::ToolCallStart { id, .. } = &mut delta {
                id.clear();
            }
            delta.append_to(&mut content);
        }
    }
    content
}
