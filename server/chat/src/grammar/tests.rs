//! Tests of the grammars, which follow them token by token as a model would.

use serde_json::{Value, json};

use super::*;
use crate::{
    ToolMode::{self, Auto, Required},
    reasoning::{
        GEMMA_4 as THOUGHT, MISTRAL as BRACKETS,
        ReasoningFormat::{Block, Channels},
        ReasoningMode::{Closed, Open, Optional},
        THINK,
    },
    testing::{Setup, Vocabulary, calls_of, tools, write_calls},
    tools::families::{self, GEMMA_4, GLM, HARMONY, HERMES, LFM2, LLAMA, MISTRAL_ARGS, QWEN_XML},
};

const VOCABULARIES: [Vocabulary; 3] = [Vocabulary::Special, Vocabulary::Added, Vocabulary::Bytes];
const NOT_JSON: [&CallFormat; 4] = [&QWEN_XML, &GLM, &GEMMA_4, &LFM2];

fn schema() -> Value {
    json!({
        "$defs": {"node": {"type": "object", "properties": {
            "id": {"type": "integer", "minimum": 1},
            "next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]},
        }, "required": ["id"], "additionalProperties": false}},
        "properties": {
            "code": {"type": "string", "pattern": "^[0-9]{3}$"},
            "note": {"type": ["string", "null"], "maxLength": 12},
            "size": {"type": ["string", "integer"], "maxLength": 4},
            "unit": {"enum": ["1", "it's", 2]},
            "day": {"type": "string", "format": "date"},
            "flags": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
            "node": {"$ref": "#/$defs/node"},
        },
        "required": ["code"],
    })
}

fn forced(format: &'static CallFormat, vocabulary: Vocabulary) -> Setup {
    Setup::new(Some(format), None, vocabulary, tools(schema(), Required, true))
}

#[test]
fn a_forced_call_may_be_what_the_format_writes() {
    let first = json!({"code": "007", "note": "a <b>\n'c'", "size": 12, "unit": "it's"});
    let node = json!({"id": 1, "next": {"id": 2, "next": null}});
    let second = json!({"code": "100", "day": "2024-02-29", "flags": [true], "node": node});
    for format in families::all() {
        let calls = [("f", &first), ("g", &json!({})), ("f", &second)];
        let calls = &calls[..if format.separator.is_some() { 3 } else { 1 }];
        for vocabulary in VOCABULARIES {
            let text = write_calls(format, calls);
            assert!(
                forced(format, vocabulary).constrain(None).accepts(&text),
                "{vocabulary:?} {text}"
            );
        }
    }
}

#[test]
fn arguments_that_are_not_json_come_in_any_order_and_fit_the_schema() {
    let good = [
        json!({"note": null, "code": "000"}),
        json!({"size": "1x", "unit": 2, "code": "000"}),
        json!({"node": {"next": null, "id": 3}, "code": "000", "flags": [false, true]}),
    ];
    let bad = [
        json!({}),
        json!({"code": "0000"}),
        json!({"code": "000", "other": 1}),
        json!({"code": "000", "unit": "3"}),
        json!({"code": "000", "day": "2023-02-29"}),
        json!({"code": "000", "flags": []}),
        json!({"code": "000", "flags": [true, true, true]}),
        json!({"code": "000", "node": {"id": 0}}),
        json!({"code": "000", "node": {"id": 1, "next": {}}}),
    ];
    for format in NOT_JSON {
        for vocabulary in VOCABULARIES {
            let setup = forced(format, vocabulary).constrain(None);
            for arguments in good.iter().chain(&bad) {
                let text = write_calls(format, &[("f", arguments)]);
                assert_eq!(setup.accepts(&text), good.contains(arguments), "{vocabulary:?} {text}");
            }
            let twice = write_calls(format, &[("f", &json!({"code": "000", "edoc": "000"}))]);
            assert!(!setup.accepts(&twice.replace("edoc", "code")));
        }
    }
}

#[test]
fn whatever_a_grammar_allows_is_parsed_as_calls_that_the_schema_allows() {
    let mut random = fastrand::Rng::with_seed(1);
    let as_json = Setup::new(None, None, Vocabulary::Bytes, tools(json!({}), Auto, false));
    let function = &tools(schema(), Required, true).functions[0];
    let judge = as_json.constrain(Some(Constraint::Json(function.arguments_schema())));
    for format in families::all() {
        for vocabulary in VOCABULARIES {
            let setup = forced(format, vocabulary).constrain(None);
            let texts: Vec<_> = (0..6).filter_map(|_| setup.random_answer(&mut random)).collect();
            assert!(!texts.is_empty(), "{format:?}");
            for text in texts {
                let (content, calls) = calls_of(&setup.parser(), &[&text]);
                let prose = content.rsplit('»').next().unwrap();
                assert!(prose.is_empty() && !calls.is_empty(), "{text}");
                for (name, arguments) in calls {
                    let json = in_schema_order(&arguments).to_string();
                    assert!(
                        if name == "f" { judge.accepts(&json) } else { json == "{}" },
                        "{text} {json}"
                    );
                }
            }
        }
    }
}

/// Returns a value with its keys in the order of [`schema`], which llguidance's JSON insists on.
fn in_schema_order(value: &Value) -> Value {
    let order = ["code", "note", "size", "unit", "day", "flags", "node", "id", "next"];
    let Value::Object(members) = value else { return value.clone() };
    let mut members: Vec<_> = members.iter().collect();
    members.sort_by_key(|(key, _)| order.iter().position(|known| known == key));
    members.into_iter().map(|(key, value)| (key.clone(), in_schema_order(value))).collect()
}

#[test]
fn an_object_may_have_more_members_than_a_rule_has_bits() {
    let keys: Vec<_> = (0..70).map(|index| format!("k{index}")).collect();
    let all = |value: Value| keys.iter().map(|key| (key.clone(), value.clone())).collect::<Value>();
    let schema = json!({"properties": all(json!({"type": "integer"})), "required": keys[..66]});
    let setup =
        Setup::new(Some(&GEMMA_4), None, Vocabulary::Special, tools(schema, Required, false));
    let setup = setup.constrain(None);
    let text = write_calls(&GEMMA_4, &[("f", &all(1.into()))]);
    let in_order = text.replace(",k64:1,k65:1", "").replace('}', ",k64:1,k65:1}");
    assert!(setup.accepts(&in_order));
    assert!(!setup.accepts(&in_order.replace(",k65:1", "")));
    assert!(!setup.accepts(&in_order.replace(",k63:1", "")));
}

#[test]
fn a_string_may_have_a_large_limit_on_its_length() {
    let text = json!({"type": ["string", "integer"], "minLength": 2, "maxLength": 100_000});
    for format in NOT_JSON {
        for vocabulary in VOCABULARIES {
            let tools = tools(json!({"properties": {"a": text}}), Required, false);
            let setup = Setup::new(Some(format), None, vocabulary, tools).constrain(None);
            for value in [json!("a <|\"| </parameter </arg_value é"), json!(12)] {
                assert!(setup.accepts(&write_calls(format, &[("f", &json!({"a": value}))])));
            }
        }
    }
}

#[test]
fn without_parallel_calls_a_second_is_ruled_out() {
    for format in families::all() {
        let tools = ToolSet { allows_parallel_calls: false, ..tools(schema(), Required, false) };
        let setup = Setup::new(Some(format), None, Vocabulary::Special, tools).constrain(None);
        let call = ("g", &json!({}));
        assert!(setup.accepts(&write_calls(format, &[call])));
        assert!(!setup.accepts(&write_calls(format, &[call, call])), "{format:?}");
    }
}

#[test]
fn a_strict_tool_leaves_prose_free_and_holds_a_call_to_its_schema() {
    for format in NOT_JSON.into_iter().chain([&HERMES, &MISTRAL_ARGS]) {
        for vocabulary in VOCABULARIES {
            let reasoning = Some(Reasoning { format: Block(&THINK), mode: Optional });
            let setup =
                Setup::new(Some(format), reasoning, vocabulary, tools(schema(), Auto, true));
            let setup = setup.constrain(None);
            let call = |code| write_calls(format, &[("f", &json!({"code": code}))]);
            for before in ["", "a < b [c]\n", "\n<think>a</think>\n\nSo."] {
                assert!(setup.accepts(&format!("{before}.")), "{before}");
                assert!(setup.accepts(&format!("{before}{}", call("123"))), "{before}");
                assert!(!setup.accepts(&format!("{before}{}", call("12"))), "{before}");
            }
        }
    }
}

/// Checks that the grammar allows each of `good` and none of `bad`, however markers are tokenised.
#[track_caller]
fn check(
    (format, reasoning, mode): (&'static CallFormat, ReasoningFormat, ReasoningMode),
    (content, tool_mode): (Option<Constraint>, ToolMode),
    good: &[&str],
    bad: &[&str],
) {
    for vocabulary in VOCABULARIES {
        let reasoning = Some(Reasoning { format: reasoning, mode });
        let setup =
            Setup::new(Some(format), reasoning, vocabulary, tools(schema(), tool_mode, true));
        let setup = setup.constrain(content.clone());
        for text in good.iter().chain(bad) {
            assert_eq!(setup.accepts(text), good.contains(text), "{vocabulary:?} {text}");
        }
    }
}

#[test]
fn a_schema_leaves_room_for_reasoning_and_calls() {
    let json = || (Some(Constraint::any_object()), Auto);
    let call = r#"{"name": "g", "parameters": {}}"#;
    check((&LLAMA, Block(&THINK), Closed), json(), &[r#"{"a": 1}"#, call], &["a"]);
    check(
        (&GLM, Block(&THINK), Optional),
        json(),
        &["{}", "\n<think>a</think>\n{}", "\n<think></think>\n<tool_call>g\n</tool_call>"],
        &["<think>a", "<think>a</think>b</think>{}"],
    );
    check((&MISTRAL_ARGS, Block(&BRACKETS), Optional), json(), &["[THINK]a[/THINK]{}"], &["a{}"]);
    let thought = "<|channel>thought\na<channel|>{}";
    check((&GEMMA_4, Block(&THOUGHT), Optional), json(), &[thought], &[]);
    check((&GEMMA_4, Block(&THOUGHT), Closed), json(), &["{}"], &[thought]);
    check((&QWEN_XML, Block(&THINK), Open), json(), &["a\n</think>\n\n{}"], &["{}"]);
}

#[test]
fn a_constraint_applies_to_harmonys_final_message() {
    let model = (&HARMONY, Channels, Optional);
    let thought = "<|channel|>analysis<|message|>a<|end|><|start|>assistant";
    let answer = |text: &str| format!("{thought}<|channel|>final<|message|>{text}");
    let typed = "<|channel|>final <|constrain|>json<|message|>{}";
    check(
        model,
        (Some(Constraint::any_object()), Auto),
        &[&answer("{}"), typed],
        &["{}", &answer("a")],
    );
    for constraint in [
        Constraint::Regex("no".into()),
        Constraint::Choice(vec!["no".into()]),
        Constraint::Grammar("start: NO\nNO: \"no\"".into()),
    ] {
        check(model, (Some(constraint), Auto), &[&answer("no")], &["no", &answer("yes")]);
    }
    let before = format!("{thought} to=functions.g<|channel|>commentary json<|message|>{{}}");
    let after = "<|channel|>commentary to=functions.g <|constrain|>json<|message|>{}";
    let remark = format!("<|channel|>commentary<|message|>So.<|end|><|start|>assistant{after}");
    let wrong = after.replace(".g", ".f");
    check(model, (None, Required), &[&before, after], &[&answer("a"), &remark, &wrong]);
    check(model, (None, Auto), &[&before, after, &answer("a"), &remark], &[&wrong]);
}

#[test]
fn a_pattern_is_the_whole_answer() {
    let pattern = Constraint::Regex("a+".into());
    let reasoning = Some(Reasoning { format: Block(&THINK), mode: Optional });
    let setup = |mode| {
        Setup::new(Some(&HERMES), reasoning, Vocabulary::Bytes, tools(json!({}), mode, false))
    };
    let free = setup(Auto).constrain(Some(pattern.clone()));
    assert!(free.accepts("aa") && !free.accepts("<think></think>a"));
    assert_eq!(free.parser().reasoning, None);
    let error = setup(Required).try_constrain(Some(pattern)).err().unwrap();
    assert_eq!(error.field(), Some("text.format"));
}

#[test]
fn what_cannot_be_enforced_is_refused_only_for_a_strict_tool() {
    for (property, word) in [
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (json!({"type": "string", "format": "colour"}), "colour"),
        (json!({"type": "object", "maxProperties": 1}), "maxProperties"),
    ] {
        let outcome = |is_strict| {
            let tools = tools(json!({"properties": {"a": property}}), Required, is_strict);
            Setup::new(Some(&GEMMA_4), None, Vocabulary::Special, tools).try_constrain(None)
        };
        assert!(outcome(false).is_ok());
        let error = outcome(true).err().unwrap().to_string();
        assert!(error.contains(word), "{error}");
    }
}

// Exceeds the limit "Cases of the tools' schemas".
#[test]
fn a_schema_with_too_many_cases_is_refused() {
    let choice = json!({"anyOf": [{"minimum": 1}, {"minimum": 2}]});
    let tools = tools(json!({"properties": {"a": {"allOf": vec![choice; 40]}}}), Required, false);
    let outcome = Setup::new(Some(&GLM), None, Vocabulary::Bytes, tools).try_constrain(None);
    let error = outcome.err().unwrap().to_string();
    assert!(error.contains("too many cases"), "{error}");
}
