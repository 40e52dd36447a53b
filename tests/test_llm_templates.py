"""Compares chat templates with transformers, and tests the limits on a request's own template."""

import json
import time

import pytest
from llms import user, write_reciter
from transformers.utils.chat_template_utils import render_jinja_template

FLAGS = ["--trust-request-chat-template"]
ARGUMENTS = {"to": "Kraków <&>", "at": 1e-7, "by": [1, 2.0, None, True], "a": {}}
TOOLS = [{"type": "function", "function": {"name": "go", "description": 'It\'s "far" é'}}]
DOCUMENTS = [{"title": "一", "text": "a\tb"}]


def conversation(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "go", "arguments": arguments}}
    return [
        {"role": "system", "content": "  Be brief.\n"},
        {"role": "user", "content": "é <think>a</think> b,c,d"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "done", "tool_call_id": "1"},
    ]


CALL = "{% set call = messages[2].tool_calls[0].function %}"
TEXT = "{% set text = messages[1].content %}"
TEMPLATES = [
    "{{ messages[0].content.strip().upper() }}|{{ messages[0]['content'].lstrip(' B') | trim }}",
    TEXT + "{{ text.split('</think>')[-1].rsplit(',', 1) }}{{ text.find('a') }}{{ text[::-1] }}",
    TEXT + "{{ text.startswith(('x', 'é')) }}{{ text.partition(' ')[2].removeprefix('<t') }}",
    CALL + "{{ call.arguments | tojson }}{{ call.arguments | tojson(indent=2, sort_keys=true) }}",
    CALL + "{{ call | tojson(ensure_ascii=true, separators=(',', ':')) }}{{ call.arguments.by }}",
    CALL
    + "{% for key, value in call.arguments.items() %}{{ key }}={{ value is none }}{% endfor %}",
    "{{ tools }}{{ documents | tojson }}{{ bos_token }}{{ eos_token }}{{ mode }}{{ nothing }}",
    "{% for m in messages %}\n {% if loop.index > 2 %}{% break %}{% endif %}\n x\r\n{% endfor %}\n",
    "{% set ns = namespace(n=0) %}{% for m in messages if m.content %}{% set ns.n = ns.n + 1 %}"
    "{% endfor %}{{ ns.n }}{{ messages | selectattr('role', 'equalto', 'tool') | list | length }}",
    "{{ none is iterable }}{{ 'a' is sequence }}{{ nothing | length }}{{ add_generation_prompt }}",
    "a {%- generation %} b {% endgeneration -%} c{{ strftime_now('%Y') }}",
]


def populate(repository):
    write_reciter(repository / "m/1")
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    write_reciter(repository / "named/1", template=named)
    write_reciter(repository / "bare/1", template=None)


def apply(server, messages, **fields):
    status, answer = server.call("/apply-template", {"model": "m", "messages": messages} | fields)
    return answer["prompt"] if status == 200 else (status, answer["error"]["message"])


@pytest.mark.parametrize("template", TEMPLATES, ids=range(len(TEMPLATES)))
def test_a_template_renders_as_in_transformers(server, template):
    shared, own = {"tools": TOOLS, "documents": DOCUMENTS}, {"eos_token": "$", "mode": False}
    (expected,), _ = render_jinja_template(
        [conversation(ARGUMENTS)],
        chat_template=template,
        add_generation_prompt=True,
        bos_token="<s>",
        **shared | own,
    )
    messages = conversation(json.dumps(ARGUMENTS))
    ours = apply(server, messages, chat_template=template, chat_template_kwargs=own, **shared)
    assert ours == expected


def test_messages_take_the_form_that_templates_are_written_for(server):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": parts, "name": None, "tool_calls": []}]
    shown = apply(server, messages, chat_template="{{ messages | tojson }}")
    assert json.loads(shown) == [{"role": "system", "content": "a\nb"}]
    aware = "{{ messages[0].role == 'developer' }}"
    assert apply(server, messages, chat_template=aware) == "True"


def test_a_null_content_and_cut_off_arguments_do_not_ruin_a_conversation(server):
    messages = conversation('{"to": "Kra')
    call = json.dumps(messages[2]["tool_calls"][0]["function"], separators=(",", ":"))
    assert apply(server, messages) == f"<s>Be brief.é <think>a</think> b,c,d{call}done"
    listing = CALL + "{% for key, value in call.arguments | items %}{{ value }}{% endfor %}"
    assert apply(server, messages, chat_template=listing) == '{"to": "Kra'


def test_the_template_is_chosen_and_a_last_message_can_be_left_open(server):
    assert apply(server, user("a"), model="named") == "plain"
    assert apply(server, user("a"), model="named", tools=TOOLS) == "tools"
    assert "--chat-template FILE" in apply(server, user("a"), model="bare")[1]
    closing = {"chat_template": "[{{ messages[0].content }}]", "continue_final_message": True}
    for text in ["so", "]", "so "]:
        assert apply(server, user(text), **closing) == f"[{text}"
    assert apply(server, user("so "), continue_final_message=True) == "<s>so"


DOUBLING = "{% set ns = namespace(s='x') %}{% for i in range(60) %}{% set ns.s = ns.s ~ ns.s %}"
NESTED = "{% for i in range(99999) %}{% for j in range(99999) %}"


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        ("{{ raise_exception('No system role') }}", "refused the request: No system role"),
        ("a\n{% if %}", "at line 2: syntax error"),
        (DOUBLING + "{% endfor %}", "over its limit"),
        (NESTED + "{% endfor %}{% endfor %}", "over its limit"),
        (NESTED + "{{ 'x' * 99999 }}{% endfor %}{% endfor %}", "over its limit"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion limit"),
        ("{% include '/etc/hostname' %}", "not found"),
    ],
    ids=range(7),
)
def test_a_bad_template_is_refused_soon_and_costs_the_server_nothing(server, template, problem):
    began, before = time.monotonic(), server.resources()["megabytes"]
    status, message = apply(server, user("a"), chat_template=template)
    assert (status, problem in message) == (400, True), message
    assert time.monotonic() - began < 20
    assert server.resources()["megabytes"] < before + 50


def test_a_requests_template_needs_the_flag_and_the_operators_needs_none(server, start, tmp_path):
    (tmp_path / "own.jinja").write_text("own")
    other = start("--chat-template", tmp_path / "own.jinja", repository=server.repository)
    assert "--trust-request-chat-template" in apply(other, user("a"), chat_template="x")[1]
    assert apply(other, user("a"), model="bare") == "own"
