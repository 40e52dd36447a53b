use super::*;
use crate::tools::{
    Format::*,
    Reasoning::{Begun, Possible},
};

fn outline(format: Option<Format>, reasoning: Reasoning) -> Arc<Outline> {
    Arc::new(Outline {
        format,
        reasoning,
        names: vec!["f".into(), "g".into()],
        is_single: false,
        is_either: false,
    })
}

/// Reasoning in «», and each call as name(arguments).
fn parse(outline: &Arc<Outline>, cuts: &[&str]) -> String {
    let (mut parser, mut pieces) = (Parser::new(Arc::clone(outline)), Vec::new());
    for (at, cut) in cuts.iter().enumerate() {
        parser
            .read(cut, at + 1 == cuts.len())
            .into_iter()
            .for_each(|piece| append(&mut pieces, piece));
    }
    let show = |piece| match piece {
        Piece::Reasoning(text) => format!("«{text}»"),
        Piece::Text(text) => text,
        Piece::Call { index, name, .. } => format!("#{index} {name}"),
        Piece::Arguments { text, .. } => format!("({text})"),
    };
    pieces.into_iter().map(show).collect()
}

fn parse_every_way(outline: &Arc<Outline>, text: &str) -> String {
    let whole = parse(outline, &[text]);
    for (at, _) in text.char_indices() {
        assert_eq!(parse(outline, &[&text[..at], &text[at..], ""]), whole, "{text:?} cut at {at}");
    }
    let letters = Vec::from_iter(text.split_inclusive(|_| true).chain([""]));
    assert_eq!(parse(outline, &letters), whole, "{text:?} by letters");
    whole
}

#[track_caller]
fn check(format: Format, text: &str, expected: &str) {
    assert_eq!(parse_every_way(&outline(Some(format), Possible), text), expected);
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
    assert_eq!(
        parse_every_way(&outline(None, Begun), "a\n</think>\n\n<tool_call>{"),
        "«a»<tool_call>{"
    );
}

#[test]
fn without_parallel_calls_only_the_first_is_kept() {
    let outline = Outline {
        format: Some(Llama),
        reasoning: Reasoning::None,
        names: vec!["f".into()],
        is_single: true,
        is_either: false,
    };
    assert_eq!(
        parse(&Arc::new(outline), &[r#"{"name": "f"}; {"name": "f", "parameters": {"a": 1}}"#]),
        "#0 f({})"
    );
}

#[test]
fn no_cut_of_any_mixture_changes_the_result() {
    let parts = r#"<tool_call>|</tool_call>|<think>|</think>|[TOOL_CALLS]|[ARGS]|{"name": "f"|, "arguments": |{"a": 1}|{|}|[|]|"|\|,|;| |<|é|f"#;
    let (parts, mut random, mut calls) =
        (Vec::from_iter(parts.split('|')), fastrand::Rng::with_seed(1), 0);
    for turn in 0..1500 {
        let text =
            String::from_iter((0..random.usize(1..9)).map(|_| parts[random.usize(..parts.len())]));
        let format = [Hermes, Llama, Mistral][turn % 3];
        let text = format!("{}{text}", ["", format.opener()][turn % 2]);
        let text =
            if turn % 5 == 0 { format!(r#"{}{{"name": "f"{text}"#, format.opener()) } else { text };
        calls +=
            usize::from(parse_every_way(&outline(Some(format), Possible), &text).contains('#'));
    }
    assert!(calls > 15, "{calls}");
}

#[test]
fn a_marker_inside_a_json_answer_is_no_call() {
    let mut outline = Arc::into_inner(outline(Some(Hermes), Possible)).unwrap();
    outline.is_either = true;
    let (outline, call) = (Arc::new(outline), r#"<tool_call>{"name": "f"}"#);
    assert_eq!(parse_every_way(&outline, &format!("[\"{call}")), format!("[\"{call}"));
    assert_eq!(parse_every_way(&outline, call), "#0 f({})");
}
