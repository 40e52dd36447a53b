//! Tests of what a typed conversation becomes under small templates.

use serde_json::json;

use super::*;
use crate::{
    ChatMessage, ContentPart,
    MessageRole::{Assistant, Developer, System, Tool, User},
    PromptEnding, ToolCall,
    testing::{END, END_TOKEN, Vocabulary, language, language_with},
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
    assert_eq!(prompt.call_format, Some(&families::PLAIN));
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

/// Returns a turn that has reasoning and two calls, between a question and the calls' results.
fn tool_use() -> Conversation {
    let mut turn = ChatMessage { reasoning: Some("Hm.".into()), ..ChatMessage::new(Assistant) };
    let call = |id: &str| ToolCall::new(id.into(), id.into(), r#"{"a":"<|tool_call|>"}"#.into());
    turn.tool_calls = vec![call("f"), call("g")];
    let result = |id: &str| ChatMessage { tool_call_id: Some(id.into()), ..say(Tool, id) };
    conversation([say(User, "Go."), turn, result("f"), result("g")])
}

#[test]
fn calls_that_a_template_leaves_out_are_written_in_the_models_format() {
    let source = format!("{{# <|tool_call|> #}}{TURNS}");
    let language = language_with(&["<|tool_call|>"], Vocabulary::Special);
    let template = ChatTemplate { source: &source, sandbox: None };
    let prompt = tool_use().render(&language, template, "input", false, |_| Ok(())).unwrap();
    let call = |name| format!(r#"{{"name": "{name}", "arguments": {{"a":"<|tool_call|>"}}}}"#);
    let calls = format!("<|tool_call|>[{}, {}]", call("f"), call("g"));
    assert_eq!(
        prompt.text,
        format!("[user]Go.<end>[assistant]{calls}<end>[tool]f<end>[tool]g<end>")
    );
    // The marker before the calls is a token, and those in the caller's arguments are text.
    assert_eq!(prompt.tokens.iter().filter(|&&token| token == END_TOKEN + 1).count(), 1);
}

#[test]
fn a_template_that_shows_one_call_gets_a_turn_for_each_and_its_own_key_for_reasoning() {
    let source = "{% for m in messages %}{{ m.thinking }}{{ m.content or '' }}\
        {% if m.tool_calls %}{{ m.tool_calls[0].function.values() | list }}{% endif %}|{% endfor %}";
    let call = |name| format!("['{name}', {{'a': '<|tool_call|>'}}]");
    check(source, tool_use(), &format!("Go.|Hm.{}|f|{}|g|", call("f"), call("g")));
}

#[test]
fn a_template_that_adds_arguments_to_a_string_gets_the_callers_text() {
    let source = "{% for m in messages %}{{ m.content or '' }}{% for call in m.tool_calls %}\
        {{ call.function.name + call.function.arguments }}{% endfor %}{% endfor %}";
    check(source, tool_use(), r#"Go.f{"a":"<|tool_call|>"}g{"a":"<|tool_call|>"}fg"#);
}

#[test]
fn reasoning_is_a_part_for_a_template_that_reads_such_parts() {
    let source = "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}\
        {% for p in m.content %}{{ '(' + p.thinking + ')' if p.type == 'thinking' else p.text }}\
        {% endfor %}{% endif %}{% endfor %}";
    let in_parts = || {
        let content = Some(vec![ContentPart::Thinking("a".into()), ContentPart::Text("b".into())]);
        conversation([ChatMessage { content, ..ChatMessage::new(Assistant) }])
    };
    let in_field = ChatMessage { reasoning: Some("a".into()), ..say(Assistant, "b") };
    check(source, in_parts(), "(a)b");
    check(source, conversation([in_field]), "(a)b");
    check("{{ messages[0].reasoning_content }}|{{ messages[0].content }}", in_parts(), "a|b");
}

#[test]
fn reasoning_has_both_usual_keys_unless_the_template_refuses_them() {
    let mut message = say(Assistant, "b");
    message.template_keys.insert("reasoning".to_owned(), "a".into());
    let keys = "{{ messages[0].keys() | join(' ') }}{{ messages[0].content }}";
    check(keys, conversation([message]), "thinking reasoning role content reasoning_contentb");

    let mut talkative = tool_use();
    talkative.messages[1].content = Some(vec![ContentPart::Text("So.".into())]);
    let picky = "{% for m in messages %}{{ raise_exception('no') if m.thinking and m.content }}\
        {{ m.content }}{{ m.tool_calls or '' }}{% endfor %}";
    assert!(render(picky, talkative).unwrap().text.starts_with("Go.So.[{'id': 'f'"));
}

#[test]
fn a_null_content_is_not_printed() {
    let source = "{% for m in messages %}{{ m.content }}{{ m.tool_calls or '' }}{% endfor %}";
    let mut conversation = tool_use();
    conversation.messages[1].place_key("content");
    assert!(render(source, conversation).unwrap().text.starts_with("Go.[{'id': 'f'"));
}

#[test]
fn gemmas_prompt_does_not_end_between_two_turns() {
    let source = "{# <|tool_call> #}{{ messages[0].content }}{{ '<turn|>\\n' }}";
    check(source, conversation([say(User, "a")]), "a<turn|>\n<|turn>model\n");
    let ending = PromptEnding::AfterLastMessage;
    check(source, Conversation { ending, ..conversation([say(User, "a")]) }, "a<turn|>\n");
}

#[test]
fn a_tool_gets_an_empty_description_if_the_template_fails_without_one() {
    let source = "{{ '// ' + tools[0].function.description }}{{ tools[0].function.name }}{{ messages[0].content }}";
    let tool_definitions = vec![json!({"type": "function", "function": {"name": "f"}})];
    check(source, Conversation { tool_definitions, ..conversation([say(User, "?")]) }, "// f?");
}
