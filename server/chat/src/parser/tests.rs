//! Tests of the answer parser, which cut each text in every way.

use serde_json::json;

use super::*;
use crate::{
    ToolMode,
    fuzzing::parse_chunks,
    reasoning::{self, ReasoningFormat::Block, THINK},
    testing::{calls_of, implied_reasoning, tools, write_calls},
    tools::families::{self, *},
};

fn schema() -> Value {
    json!({
        "$defs": {"code": {"type": "string"}},
        "properties": {
            "text": {"type": "string"},
            "by_ref": {"$ref": "#/$defs/code"},
            "optional": {"anyOf": [{"allOf": [{"$ref": "#/$defs/code"}]}, {"type": "null"}]},
            "either": {"type": ["string", "integer"]},
            "named": {"enum": ["1", 2]},
            "count": {"type": "integer"},
            "flag": {"type": "boolean"},
            "list": {"type": "array"},
            "inner": {"type": "object", "properties": {"zip": {"type": "string"}}},
            "xml:lang": {"type": "string"},
        },
    })
}

/// Returns a configuration for a model that may reason, and may call `f` and `g`.
fn config(format: &'static CallFormat) -> ParserConfig {
    let think = Reasoning { format: Block(&THINK), mode: ReasoningMode::Optional };
    let reasoning = implied_reasoning(format).unwrap_or(think);
    ParserConfig::new(Some(format), &tools(schema(), ToolMode::Auto, false), Some(reasoning))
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
fn check(format: &'static CallFormat, text: &str, expected: &str) {
    assert_eq!(parse_every_way(config(format), text), expected);
}

#[test]
fn hermes_calls_come_out_of_prose() {
    let call = |json: &str| format!("<tool_call>\n{json}\n</tool_call>");
    let first = call(r#"{"name": "f", "arguments": {"a": ["}\"</tool_call>", {}]}}"#);
    let second = call(r#"{"arguments": {"é": 1}, "name": "other"}"#);
    check(
        &HERMES,
        &format!("So.\n{first}\n{second}\n"),
        r#"So.#0 f({"a": ["}\"</tool_call>", {}]})#1 other({"é": 1})"#,
    );
    check(&HERMES, &(call(r#"{"name": "f"}"#) + " Done"), "#0 f({}) Done");
    check(&HERMES, &call(r#"{"name": "f", "arguments": null}"#), "#0 f({})");
    check(
        &HERMES,
        &call(r#"{"id": 7, "name": "f", "arguments": "{\"a\": 1}"}"#),
        r#"#0 f({"a": 1})"#,
    );
    check(&HERMES, &call(r#"{"name": "f", "arguments": {"a": 1"#), "#0 f({\"a\": 1\n)");
    check(&HERMES, r#"<tool_call>{"name": "f", "arguments": {"a": "b"#, r#"#0 f({"a": "b)"#);
}

#[test]
fn what_is_no_call_stays_as_it_was() {
    for format in [&HERMES, &LLAMA, &MISTRAL, &PLAIN] {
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
    check(&LLAMA, r#" {"name": "f", "parameters": {"a": 1}}"#, r#"#0 f({"a": 1})"#);
    check(
        &LLAMA,
        r#"<|python_tag|>{"type": "function", "name": "f", "parameters": {}}; {"name": "g"}"#,
        "#0 f({})#1 g({})",
    );
    check(
        &MISTRAL,
        r#"a[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "x"}, {"name": "g", "arguments": {"b": 2}}]"#,
        r#"a#0 f({})#1 g({"b": 2})"#,
    );
    check(
        &MISTRAL_ARGS,
        r#"[TOOL_CALLS]f[ARGS]{"a": "x"}[TOOL_CALLS]g[CALL_ID]1[ARGS]{}"#,
        r#"#0 f({"a": "x"})#1 g({})"#,
    );
}

#[test]
fn reasoning_is_apart_and_holds_no_calls() {
    check(&HERMES, "\n<think>\na <tool_call> </th\n</think>\n\nb ", "«a <tool_call> </th»b ");
    check(&LLAMA, "<think></think>\n{\"name\": \"f\"}", "#0 f({})");
    check(&HERMES, "<think>cut </thi", "«cut </thi»");
    let reasoning = Some(Reasoning { format: Block(&THINK), mode: ReasoningMode::Open });
    let open = ParserConfig { call_format: None, reasoning, ..config(&HERMES) };
    assert_eq!(parse_every_way(open, "a\n</think>\n\n<tool_call>{"), "«a»<tool_call>{");
}

#[test]
fn without_parallel_calls_only_the_first_is_kept() {
    let config = ParserConfig {
        reasoning: None,
        function_names: vec!["f".into()],
        allows_parallel_calls: false,
        ..config(&LLAMA)
    };
    let text = r#"{"name": "f"}; {"name": "f", "parameters": {"a": 1}}"#;
    assert_eq!(parse_every_way(config, text), "#0 f({})");
}

#[test]
fn no_cut_of_any_mixture_changes_the_result() {
    let common =
        r#"<think>|</think>|{"name": "f"|, "arguments": |{"a": 1}|{|}|[|]|(|)|"|'|\|,|=|:| |<|é|f"#;
    let mut random = fastrand::Rng::with_seed(1);
    for format in families::all() {
        let parts: Vec<_> = common.split('|').chain(format.markers()).collect();
        let call = write_calls(format, &[("f", &json!({"text": "a", "list": [1]}))]);
        let mut calls = 0;
        for _ in 0..25 {
            let mut text = call.clone();
            for _ in 0..random.usize(..4) {
                let at = text.floor_char_boundary(random.usize(..=text.len()));
                let end = text.ceil_char_boundary(at + random.usize(..3));
                text.replace_range(at..end, parts[random.usize(..parts.len())]);
            }
            let config = Arc::new(config(format));
            let whole = parse(&config, &[&text]);
            assert_eq!(parse(&config, &random_chunks(&text, &mut random)), whole, "{text:?}");
            calls += usize::from(whole.contains('#'));
        }
        assert!(calls > 3, "{format:?}");
    }
}

fn random_chunks<'a>(mut text: &'a str, random: &mut fastrand::Rng) -> Vec<&'a str> {
    let mut chunks = Vec::new();
    while !text.is_empty() {
        let (chunk, rest) = text.split_at(text.ceil_char_boundary(random.usize(..9)));
        chunks.push(chunk);
        text = rest;
    }
    chunks
}

/// Returns a text that looks like syntax or like another type.
fn random_text(random: &mut fastrand::Rng) -> String {
    let parts = r#"007|12|true|None|{"a": 1}|[1]|'|"|\|\n|, a=|)]|é🦀| |<|</parameter>.|</arg_value>.|</think>"#;
    let parts: Vec<_> = parts.split('|').chain(["\n", "\t", "<|end|>"]).collect();
    (0..random.usize(..4)).map(|_| parts[random.usize(..parts.len())]).collect()
}

fn random_value(random: &mut fastrand::Rng, depth: usize) -> Value {
    let count = random.usize(..3);
    match random.u8(..if depth < 3 { 7 } else { 5 }) {
        0 => Value::Null,
        1 => random.bool().into(),
        2 => random.i64(..).into(),
        3 => (random.f64() * 1e-6).into(),
        4 => random_text(random).into(),
        5 => (0..count).map(|_| random_value(random, depth + 1)).collect(),
        _ => {
            (0..count).map(|key| (format!("k ({key})"), random_value(random, depth + 1))).collect()
        }
    }
}

#[test]
fn any_call_in_any_format_is_parsed_back_in_any_chunks() {
    let mut random = fastrand::Rng::with_seed(2);
    // An unescaped string can be read in two ways, so that format has its own test.
    for format in families::all().into_iter().filter(|format| **format != LFM2_UNESCAPED) {
        let config = Arc::new(config(format));
        for _ in 0..60 {
            let mut calls = Vec::new();
            for _ in 0..if format.separator.is_some() { random.usize(1..4) } else { 1 } {
                let mut members = vec![
                    ("text", random_text(&mut random).into()),
                    ("by_ref", random_text(&mut random).into()),
                    ("count", random.i32(..).into()),
                    ("flag", random.bool().into()),
                    ("list", json!([random_value(&mut random, 0), random_value(&mut random, 0)])),
                    ("inner", json!({"zip": random_text(&mut random)})),
                ];
                random.shuffle(&mut members);
                members.truncate(random.usize(..=members.len()));
                calls.push(("f".to_owned(), members.into_iter().collect::<Value>()));
            }
            let borrowed: Vec<_> =
                calls.iter().map(|(name, arguments)| (&**name, arguments)).collect();
            let text = write_calls(format, &borrowed);
            let parsed = calls_of(&config, &random_chunks(&text, &mut random));
            assert_eq!(parsed, (String::new(), calls), "{text}");
        }
    }
}

#[test]
fn a_value_between_tags_takes_its_type_from_the_schema() {
    for (key, text, expected) in [
        ("text", "007", r#""007""#),
        ("text", "null", r#""null""#),
        ("by_ref", "12", r#""12""#),
        ("optional", "12", r#""12""#),
        ("optional", "None", "null"),
        ("either", "007", r#""007""#),
        ("either", "1.0", r#""1.0""#),
        ("either", "12", "12"),
        ("named", "1", r#""1""#),
        ("named", "2", "2"),
        ("count", "007", "7"),
        ("count", "123456789012345678901234567890", "123456789012345678901234567890"),
        ("count", "many", r#""many""#),
        ("flag", "True", "true"),
        ("list", "['a', (None,)]", r#"["a", [null]]"#),
        ("unlisted", "[1]", "[1]"),
        ("unlisted", "007", r#""007""#),
        ("unlisted", r#""a""#, r#""\"a\"""#),
    ] {
        let expected = format!(r#"#0 f({{"{key}": {expected}}})"#);
        let member = format!("<parameter={key}>\n{text}\n</parameter>");
        check(
            &QWEN_XML,
            &format!("<tool_call>\n<function=f>\n{member}\n</function>\n</tool_call>"),
            &expected,
        );
        let member = format!("<arg_key>{key}</arg_key><arg_value>{text}</arg_value>");
        check(&GLM, &format!("<tool_call>f{member}</tool_call>"), &expected);
    }
}

#[test]
fn calls_between_tags() {
    let member = "<parameter=text>\n\n a\n\n</parameter>";
    check(
        &QWEN_XML,
        &format!("So.\n\n<function=f>{member}</function>\n</tool_call> Done"),
        r#"So.#0 f({"text": "\n a\n"}) Done"#,
    );
    check(&QWEN_XML, "<tool_call>\n<function=f>\n<parameter=text>\nab", r#"#0 f({"text": "ab)"#);
    check(
        &GLM,
        "\n<think>a</think>\nSo.\n<tool_call>g\n</tool_call>\n<tool_call>h.i</tool_call>Done <b>",
        "«a»So.#0 g({})#1 h.i({})Done <b>",
    );
    check(
        &GLM,
        "<tool_call>f<arg_key>count</arg_key><arg_value>1</arg_value>",
        r#"#0 f({"count": 1})"#,
    );
    for text in
        ["<function=other>\n</function>", "<tool_call>\n<function=f>\n<b>", "#include <functional>"]
    {
        check(&QWEN_XML, text, text);
    }
}

#[test]
fn calls_in_gemmas_syntax() {
    let call = |arguments: &str| {
        format!("<|tool_call>call:f{{{}}}<tool_call|>", arguments.replace('~', "<|\"|>"))
    };
    check(
        &GEMMA_4,
        &call(r#"text:~a\n"},~,xml:lang:~en~"#),
        r#"#0 f({"text": "a\\n\"},", "xml:lang": "en"})"#,
    );
    check(
        &GEMMA_4,
        &call("~count~: ~5~, inner:{zip:1234,'a':None},"),
        r#"#0 f({"count": 5, "inner": {"zip": "1234", "a": null}})"#,
    );
    check(&GEMMA_4, &(call("") + "<|tool_response>"), "#0 f({})");
    check(&GEMMA_4, &call("list:[1"), r#"#0 f({"list": [)"#);
}

#[test]
fn calls_in_pythons_syntax() {
    let calls = |text: &str| format!("<|tool_call_start|>[{text}]<|tool_call_end|>");
    check(
        &LFM2,
        &(calls(r"f(text='\u00e9\ud83e\udd80\d', flag=False,), a.b()") + "So."),
        r#"#0 f({"text": "é🦀\\d", "flag": false})#1 a.b({})So."#,
    );
    check(&LFM2, &calls(r#"{"name": "g", "arguments": {}}"#), "#0 g({})");
    check(&LFM2, &calls("f('a')"), &calls("f('a')"));
    let config = Arc::new(config(&LFM2_UNESCAPED));
    let text_of =
        |text: &str| calls_of(&config, &[&calls(&format!("f(text='{text}', count=1)"))]).1;
    let call = |text: &str| vec![("f".to_owned(), json!({"text": text, "count": 1}))];
    for text in ["it's", r"C:\temp\new\", "print('a', end='')\n\\n", "[g('a'), g('b')]"] {
        assert_eq!(text_of(text), call(text));
    }
    assert_eq!(text_of(r"a\'\n\tb"), call("a'\n\tb"));
}

#[test]
fn calls_with_the_name_before_json() {
    let deepseek = "So.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>```";
    check(&DEEPSEEK_V3, deepseek, "So.#0 f({})```");
    let kimi = "<|tool_call_begin|>functions.a:b:12<|tool_call_argument_begin|>{}<|tool_call_end|>";
    check(&KIMI_K2, kimi, "#0 a:b({})");
    let config = ParserConfig { earlier_call_count: 3, ..config(&KIMI_K2) };
    let start = AnswerParser::new(config.into()).read(kimi).remove(0);
    assert!(matches!(start, ContentDelta::ToolCallStart { id, .. } if id == "functions.a:b:3"));
}

#[test]
fn granite_may_misspell_its_marker_or_leave_it_out() {
    for marker in ["<|tool_call|>", "<tool_call>", ""] {
        check(
            &GRANITE_3,
            &format!(r#"{marker}[{{"arguments": {{}}, "name": "f"}}, {{"name": "g"}}]"#),
            "#0 f({})#1 g({})",
        );
    }
    check(&GRANITE_3, r#"[{"name": "Ada"}]"#, r#"[{"name": "Ada"}]"#);
}

#[test]
fn a_harmony_header_decides_what_its_text_is() {
    let message =
        |header: &str, text: &str| format!("{header}<|message|>{text}<|end|><|start|>assistant");
    let thought = message("<|channel|>analysis", "a <|");
    check(
        &HARMONY,
        &format!("{thought}{thought}<|channel|>final<|message|> b<|return|>"),
        "«a <|\na <|» b",
    );
    for header in [
        " to=functions.f<|channel|>commentary json",
        "<|channel|>commentary to=functions.f <|constrain|>json",
        "<|channel|>analysis to=f<|channel|>commentary",
    ] {
        let remark = message("<|channel|>commentary", "So.");
        check(
            &HARMONY,
            &format!(r#"{remark}{header}<|message|>{{"a": "\"<|end|>"}}<|call|>"#),
            r#"So.#0 f({"a": "\"<|end|>"})"#,
        );
    }
    check(&HARMONY, " to=functions.g<|channel|>commentary<|message|>", "#0 g({})");
    check(&HARMONY, "<|channel|>analysis to=python code<|message|>1", "«1»");
    check(&HARMONY, &format!("{thought}<|channel|>fin"), "«a <|»");
    check(&HARMONY, "today <|", "today <|");
}

#[test]
fn each_familys_block_is_reasoning() {
    let check = |block, mode, text: &str, expected: &str| {
        let reasoning = Some(Reasoning { format: Block(block), mode });
        assert_eq!(
            parse_every_way(ParserConfig { reasoning, ..config(&MISTRAL_ARGS) }, text),
            expected
        );
    };
    let optional = ReasoningMode::Optional;
    check(&reasoning::MISTRAL, optional, "[THINK]a[/THINK]b[TOOL_CALLS]g[ARGS]{}", "«a»b#0 g({})");
    check(&reasoning::GEMMA_4, optional, "<|channel>thought\na\n<channel|>b", "«a»b");
    check(&reasoning::GEMMA_4, ReasoningMode::Closed, "<|channel>thought\n<channel|>b", "b");
    check(&reasoning::GEMMA_4, ReasoningMode::Closed, "<channel|>b", "b");
    check(&reasoning::GRANITE_3_3, optional, "<think>a</think><response>b</response>", "«a»b");
    check(&reasoning::GRANITE_3_3, optional, "<response>b</response>", "<response>b</response>");
}

#[test]
fn a_call_in_reasoning_counts_only_if_the_model_stops_after_it() {
    let call = write_calls(&QWEN_XML, &[("g", &json!({}))]);
    check(&QWEN_XML, &format!("<think>a\n{call}"), "«a»#0 g({})");
    check(&QWEN_XML, &format!("<think>a\n{call}\n</think>b"), &format!("«a\n{call}»b"));
    check(&QWEN_XML, &format!("<think>{call} No."), &format!("«{call} No.»"));
    let has_stopped = false;
    let cut =
        AnswerParser::new(config(&QWEN_XML).into()).finish(&format!("<think>{call}"), has_stopped);
    assert_eq!(cut, [ContentDelta::Reasoning(call)]);
}

#[test]
fn a_long_string_is_passed_on_before_it_ends() {
    for format in families::all() {
        let text = write_calls(format, &[("f", &json!({"optional": "first second"}))]);
        let mut parser = AnswerParser::new(config(format).into());
        let deltas = parser.read(&text[..text.find(" second").unwrap()]);
        let is_passed_on = matches!(deltas.last(), Some(ContentDelta::ToolCallArguments { text, .. }) if text.ends_with("first"));
        assert!(is_passed_on, "{deltas:?}");
    }
}

#[test]
fn a_marker_inside_a_json_answer_is_no_call() {
    let json_or_calls = || ParserConfig { is_content_constrained: true, ..config(&HERMES) };
    let call = r#"<tool_call>{"name": "f"}"#;
    let json = format!("[\"{call}");
    assert_eq!(parse_every_way(json_or_calls(), &json), json);
    assert_eq!(parse_every_way(json_or_calls(), call), "#0 f({})");
}
