//! Tests of the answer parser, which cut each text in every way.

use super::*;
use crate::{fuzzing::parse_chunks, tools::ToolCallFormat::*};

/// Returns a configuration for a model that may reason, and may call `f` and `g`.
fn config(call_format: ToolCallFormat) -> ParserConfig {
    ParserConfig {
        call_format: Some(call_format),
        reasoning: ReasoningMode::Optional,
        function_names: vec!["f".into(), "g".into()],
        allows_parallel_calls: true,
        is_json_or_calls: false,
    }
}

/// Returns the content as one text, with reasoning in «» and each call as `#index name(arguments)`.
fn parse(config: &Arc<ParserConfig>, chunks: &[&str]) -> String {
    let show = |delta| match delta {
        ContentDelta::Reasoning(text) => format!("«{text}»"),
        ContentDelta::Text(text) => text,
        ContentDelta::ToolCallStart { index, name, .. } => format!("#{index} {name}"),
        ContentDelta::ToolCallArguments { text, .. } => format!("({text})"),
    };
    parse_chunks(config, chunks).into_iter().map(show).collect()
}

/// Parses `text`, after checking that no way of cutting it changes the result.
fn parse_every_way(config: ParserConfig, text: &str) -> String {
    let config = &Arc::new(config);
    let whole = parse(config, &[text]);
    for (at, _) in text.char_indices() {
        assert_eq!(parse(config, &[&text[..at], &text[at..], ""]), whole, "{text:?} cut at {at}");
    }
    let characters: Vec<_> = text.split_inclusive(|_| true).chain([""]).collect();
    assert_eq!(parse(config, &characters), whole, "{text:?} by characters");
    whole
}

#[track_caller]
fn check(format: ToolCallFormat, text: &str, expected: &str) {
    assert_eq!(parse_every_way(config(format), text), expected);
}

#[test]
fn hermes_calls_come_out_of_prose() {
    let call = |json: &str| format!("<tool_call>\n{json}\n</tool_call>");
    let first = call(r#"{"name": "f", "arguments": {"a": ["}\"</tool_call>", {}]}}"#);
    let second = call(r#"{"arguments": {"é": 1}, "name": "other"}"#);
    check(
        Hermes,
        &format!("So.\n{first}\n{second}\n"),
        r#"So.#0 f({"a": ["}\"</tool_call>", {}]})#1 other({"é": 1})"#,
    );
    check(Hermes, &(call(r#"{"name": "f"}"#) + " Done"), "#0 f({}) Done");
    check(Hermes, &call(r#"{"name": "f", "arguments": null}"#), "#0 f({})");
    check(
        Hermes,
        &call(r#"{"id": 7, "name": "f", "arguments": "{\"a\": 1}"}"#),
        r#"#0 f({"a": 1})"#,
    );
    check(Hermes, &call(r#"{"name": "f", "arguments": {"a": 1"#), "#0 f({\"a\": 1\n)");
    check(Hermes, r#"<tool_call>{"name": "f", "arguments": {"a": "b"#, r#"#0 f({"a": "b)"#);
}

#[test]
fn what_is_no_call_stays_as_it_was() {
    for format in [Hermes, Llama, Mistral, Plain] {
        for text in [
            "  a < b <tool <<tool_cal \n",
            "<tool_call>no</tool_call>",
            "<tool_call>\n{\"nam",
            r#"<tool_call>{"arguments": {}}</tool_call>"#,
            r#" {"name": "Ada", "parameters": {}}"#,
            r#"{"city": "Oslo"} {"name": "f", "parameters": {}}"#,
            "[TOOL_CALLS] is a marker, and so is [TOOL",
            "<thin",
            "a <think>b</think>",
        ] {
            check(format, text, text);
        }
    }
}

#[test]
fn llama_and_mistral_calls() {
    check(Llama, r#" {"name": "f", "parameters": {"a": 1}}"#, r#"#0 f({"a": 1})"#);
    check(
        Llama,
        r#"<|python_tag|>{"type": "function", "name": "f", "parameters": {}}; {"name": "g"}"#,
        "#0 f({})#1 g({})",
    );
    check(
        Mistral,
        r#"a[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "x"}, {"name": "g", "arguments": {"b": 2}}]"#,
        r#"a#0 f({})#1 g({"b": 2})"#,
    );
    check(
        MistralArgs,
        r#"[TOOL_CALLS]f[ARGS]{"a": "x"}[TOOL_CALLS]g[CALL_ID]1[ARGS]{}"#,
        r#"#0 f({"a": "x"})#1 g({})"#,
    );
}

#[test]
fn reasoning_is_apart_and_holds_no_calls() {
    check(Hermes, "\n<think>\na <tool_call> </th\n</think>\n\nb ", "«a <tool_call> </th»b ");
    check(Llama, "<think></think>\n{\"name\": \"f\"}", "#0 f({})");
    check(Hermes, "<think>cut </thi", "«cut </thi»");
    let open = ParserConfig { call_format: None, reasoning: ReasoningMode::Open, ..config(Hermes) };
    assert_eq!(parse_every_way(open, "a\n</think>\n\n<tool_call>{"), "«a»<tool_call>{");
}

#[test]
fn without_parallel_calls_only_the_first_is_kept() {
    let config = ParserConfig {
        reasoning: ReasoningMode::Off,
        function_names: vec!["f".into()],
        allows_parallel_calls: false,
        ..config(Llama)
    };
    let text = r#"{"name": "f"}; {"name": "f", "parameters": {"a": 1}}"#;
    assert_eq!(parse_every_way(config, text), "#0 f({})");
}

#[test]
fn no_cut_of_any_mixture_changes_the_result() {
    let parts = r#"<tool_call>|</tool_call>|<think>|</think>|[TOOL_CALLS]|[ARGS]|{"name": "f"|, "arguments": |{"a": 1}|{|}|[|]|"|\|,|;| |<|é|f"#;
    let parts: Vec<_> = parts.split('|').collect();
    let mut random = fastrand::Rng::with_seed(1);
    let mut calls = 0;
    for round in 0..1500 {
        let length = random.usize(1..9);
        let mut text: String = (0..length).map(|_| parts[random.usize(..parts.len())]).collect();
        let format = [Hermes, Llama, Mistral][round % 3];
        if round % 2 == 1 {
            text.insert_str(0, format.opener());
        }
        if round % 5 == 0 {
            text = format!(r#"{}{{"name": "f"{text}"#, format.opener());
        }
        calls += usize::from(parse_every_way(config(format), &text).contains('#'));
    }
    assert!(calls > 15, "{calls}");
}

#[test]
fn a_marker_inside_a_json_answer_is_no_call() {
    let json_or_calls = || ParserConfig { is_json_or_calls: true, ..config(Hermes) };
    let call = r#"<tool_call>{"name": "f"}"#;
    let json = format!("[\"{call}");
    assert_eq!(parse_every_way(json_or_calls(), &json), json);
    assert_eq!(parse_every_way(json_or_calls(), call), "#0 f({})");
}
