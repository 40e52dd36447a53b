//! Tests of what a typed conversation becomes under small templates.

use serde_json::json;

use super::*;
use crate::{
    ChatMessage, ContentPart,
    MessageRole::{Assistant, Developer, System, Tool, User},
    PromptEnding, ToolCall,
    testing::{END, END_TOKEN, language},
};

const AS_JSON: &str = "{{ messages | tojson }}";
const TURNS: &str = "{% for m in messages %}[{{ m.role }}]{{ m.content or '' }}<end>{% endfor %}";

fn say(role: crate::MessageRole, text: &str) -> ChatMessage {
    ChatMessage::with_text(role, text.to_owned())
}

fn conversation(messages: impl Into<Vec<ChatMessage>>) -> Conversation {
    Conversation { messages: messages.into(), ..Conversation::default() }
}

fn render(source: &str, conversation: Conversation) -> Result<ChatPrompt> {
    let template = ChatTemplate { source, sandbox: None };
    conversation.render(&language(), template, "input", false, |_| Ok(()))
}

#[track_caller]
fn check(source: &str, conversation: Conversation, expected: &str) {
    assert_eq!(render(source, conversation).unwrap().text, expected);
}

#[test]
fn a_template_sees_unknown_keys_and_the_callers_order() {
    let mut message = say(User, "hi");
    message.place_key("content");
    message.template_keys.insert("mood".to_owned(), 7.into());
    check(AS_JSON, conversation([message]), r#"[{"content": "hi", "mood": 7, "role": "user"}]"#);
}

#[test]
fn arguments_become_an_object_only_if_they_hold_one() {
    let source = "{% for call in messages[0].tool_calls %}{{ call.function | tojson }}{% endfor %}";
    for (arguments, expected) in [(r#"{"a":1}"#, r#"{"a": 1}"#), (" ", "{}"), ("[1", r#""[1""#)] {
        let mut message = ChatMessage::new(Assistant);
        message.tool_calls.push(ToolCall::new("id".into(), "f".into(), arguments.into()));
        let expected = format!(r#"{{"name": "f", "arguments": {expected}}}"#);
        check(source, conversation([message]), &expected);
    }
}

#[test]
fn the_developer_role_is_kept_only_for_a_template_that_names_it() {
    let developer = || conversation([say(Developer, "a")]);
    check(TURNS, developer(), "[system]a<end>");
    check(&format!("{{# 'developer' #}}{TURNS}"), developer(), "[developer]a<end>");
}

#[test]
fn parts_are_joined_unless_the_template_shows_only_parts() {
    let two_parts = || {
        let content = Some(["a", "b"].map(|text| ContentPart::Text(text.into())).into());
        conversation([ChatMessage { content, ..ChatMessage::new(User) }])
    };
    check(TURNS, two_parts(), "[user]a\nb<end>");
    let of_parts = "{% for part in messages[0].content %}({{ part.text }}){% endfor %}";
    check(of_parts, two_parts(), "(a)(b)");
}

#[test]
fn what_a_template_leaves_out_is_written_into_a_message() {
    let no_system = "{% for m in messages if m.role != 'system' %}{{ m.content }}|{% endfor %}";
    check(no_system, conversation([say(System, "Be."), say(User, "Go.")]), "Be.\n\nGo.|");

    let mut call = ChatMessage::new(Assistant);
    call.tool_calls.push(ToolCall::new("7".into(), "f".into(), "{}".into()));
    let result = ChatMessage { tool_call_id: Some("7".into()), ..say(Tool, "ok") };
    let expected =
        "[assistant]{\"name\": \"f\", \"arguments\": {}}<end>[user]Result of f:\nok<end>";
    check(TURNS, conversation([call, result]), expected);

    let tool_definitions = vec![json!({"type": "function", "function": {"name": "f"}})];
    let with_tool = Conversation { tool_definitions, ..conversation([say(User, "Go.")]) };
    let prompt = render(TURNS, with_tool).unwrap();
    assert!(prompt.text.contains("these tools:\n{\"name\":\"f\"}\n"), "{}", prompt.text);
    assert_eq!(prompt.call_format, Some(ToolCallFormat::Plain));
}

#[test]
fn only_the_template_writes_control_tokens() {
    let prompt = render(TURNS, conversation([say(User, END)])).unwrap();
    assert_eq!((prompt.text.as_str(), prompt.has_escapes), ("[user]<end><end>", true));
    assert_eq!(prompt.tokens.iter().filter(|&&token| token == END_TOKEN).count(), 1);
}

#[test]
fn a_continued_message_ends_the_prompt() {
    let ending = PromptEnding::InsideLastMessage;
    let continued = Conversation { ending, ..conversation([say(User, "a"), say(Assistant, "b ")]) };
    check(TURNS, continued, "[user]a<end>[assistant]b ");
}

#[test]
fn errors_name_the_messages_as_the_caller_does() {
    for source in ["{{ raise_exception('no') }}", "nothing"] {
        let error = render(source, conversation([say(User, "a")])).err().unwrap();
        assert_eq!(error.field(), Some("input"), "{error}");
    }
}

#[test]
fn an_oversized_text_that_the_template_ignores_names_the_callers_field() {
    let mut oversized = conversation([say(User, "a")]);
    oversized.template_variables.insert("unused".to_owned(), "x".repeat(3 << 20).into());
    assert_eq!(render(TURNS, oversized).err().unwrap().field(), Some("input"));
}
