"""Tests tool calls and reasoning, over chat completions and the Responses API."""

import json

import jsonschema
import openai
import pytest
from llms import TEMPLATE, architecture, user, write_folder, write_reciter
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from tokenizers import Tokenizer

MARKS = {
    "hermes": "<tool_call> </think>",
    "llama": 'tool_calls ipython "parameters":',
    "mistral": "[TOOL_CALLS]",
    "mistral-args": "[TOOL_CALLS] [ARGS]",
    "plain": "",
}
CITY = {"properties": {"city": {"enum": ["Oslo", "Bonn"]}}, "required": ["city"]}
FUNCTIONS = [{"name": "go", "parameters": CITY}, {"name": "wait"}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
FLAT = [{"type": "function", **function} for function in FUNCTIONS]
# Each word is a token. From "1" the model thinks, speaks and calls twice, and from "2" it errs.
SCRIPT = ["<think>", "Hm.", "</th", "ink>\n\n", "So.", "\n<tool_", 'call>\n{"name": "go", ']
SCRIPT += ['"arguments": {"city": ', '"Oslo"}}\n</tool_call>', '<tool_call>{"name": "wait"}']
MISTAKE = ['<tool_call>\n{"name": "go", "arguments": {"city": "', 'Rome"}}']
HISTORY = "{{ messages | tojson }}{{ tools | tojson }}"


def template(name, ending=""):
    return f"{{# {MARKS[name]} #}}{TEMPLATE}{ending}"


def populate(repository):
    for name in MARKS:
        folder = write_folder(
            repository / name / "1", *architecture("llama"), template=template(name)
        )
        if "mistral" in name:
            tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
            tokenizer.add_special_tokens(MARKS[name].split())
            tokenizer.save(str(folder / "tokenizer.json"))
    scripts = [f"{at}{''.join(words)}</s>" for at, words in [(1, SCRIPT), (2, MISTAKE)]]
    for name, ending in [("recite", ""), ("begun", "<think>")]:
        options = {"words": SCRIPT + MISTAKE, "template": template("hermes", ending)}
        write_reciter(repository / name / "1", *scripts, **options)
    words = ["<think>", "<tool_call>?", "</think>", "No."]
    write_reciter(
        repository / "muser/1", f"1{''.join(words)}</s>", words=words, template=template("hermes")
    )
    words = [
        '{"type": "function", "name":"go',
        '", "parameters": {"city": "',
        'Rome"}}',
        '{"name": "Ada"}',
    ]
    scripts = [f"1{''.join(words[:3])}</s>", f"2{words[3]}</s>"]
    write_reciter(repository / "typed/1", *scripts, words=words, template=template("llama"))
    items = "{% for m in messages %}{{ m.content or '' }}{% endfor %}"
    items += "{% for m in messages %}{% for c in m.tool_calls %}{{ c.function.name }}"
    items += (
        "{% for k, v in c.function.arguments.items() %}{{ v }}{% endfor %}{% endfor %}{% endfor %}"
    )
    write_reciter(repository / "picky/1", template=items)
    write_reciter(repository / "counter/1", template=HISTORY, context=2048)


def chat(server, model, prompt="a", **options):
    """Returns a chat completion's choice, after checking that its stream adds up to the same."""
    completions = server.openai().chat.completions
    options = {"model": model, "messages": user(prompt), "seed": 1, "max_tokens": 200} | options
    whole = completions.create(**options).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in completions.create(**options, stream=True):
        state.handle_chunk(chunk)
    assert summary(state.current_completion_snapshot.choices[0]) == summary(whole)
    return whole


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
    reasoning = getattr(message, "reasoning_content", None)
    return reasoning, message.content or None, calls, choice.finish_reason


def test_a_models_own_reasoning_and_calls(server):
    calls = [("go", '{"city": "Oslo"}'), ("wait", "{}")]
    choice = chat(server, "recite", "1", tools=TOOLS)
    assert summary(choice) == ("Hm.", "So.", calls, "tool_calls")
    assert len({call.id for call in choice.message.tool_calls}) == 2
    assert summary(chat(server, "begun", tools=TOOLS)) == summary(choice)
    assert (
        summary(chat(server, "recite", "1", tools=TOOLS, parallel_tool_calls=False))[2] == calls[:1]
    )
    cut = summary(chat(server, "recite", "1", tools=TOOLS, max_tokens=8))
    assert cut[2:] == ([("go", '{"city": ')], "length")
    for options in ({}, {"tools": TOOLS, "tool_choice": "none"}):
        assert summary(chat(server, "recite", "1", **options))[1:3] == ("".join(SCRIPT[4:]), [])


def test_a_strict_tool_is_held_to_its_schema_once_the_model_calls_it(server):
    assert summary(chat(server, "recite", "2", tools=TOOLS))[2] == [("go", '{"city": "Rome"}')]
    strict = [{"type": "function", "function": FUNCTIONS[0] | {"strict": True}}]
    choice = chat(server, "recite", "2", tools=strict, parallel_tool_calls=False)
    jsonschema.validate(json.loads(choice.message.tool_calls[0].function.arguments), CITY)
    assert summary(chat(server, "recite", "x", tools=strict, max_tokens=3))[1] == "xxx"
    for name in MARKS:
        assert chat(server, name, tools=strict, max_tokens=9).message.content


def test_a_strict_tool_leaves_reasoning_free_and_holds_however_a_call_opens(server):
    strict = [{"type": "function", "function": FUNCTIONS[0] | {"strict": True}}]
    assert summary(chat(server, "muser", "1", tools=strict)) == ("<tool_call>?", "No.", [], "stop")
    (call,) = summary(chat(server, "typed", "1", tools=strict))[2]
    jsonschema.validate(json.loads(call[1]), CITY)
    assert summary(chat(server, "typed", "2", tools=strict))[1] == '{"name": "Ada"}'


def test_only_allowed_tools_are_called(server):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    # The reciter would go on with "go", and once it is kept from that it may say anything.
    options = {"tools": TOOLS, "tool_choice": choice, "max_tokens": 40}
    assert summary(chat(server, "recite", "2", tools=TOOLS))[2][0][0] == "go"
    assert "go" not in [name for name, _ in summary(chat(server, "recite", "2", **options))[2]]


def test_a_tool_that_is_not_strict_may_have_keywords_that_are_not_enforced(server):
    parameters = {"properties": {"a": {"const": [], "uniqueItems": True}}, "required": ["a"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    (call,) = summary(chat(server, "plain", tools=tools, tool_choice="required"))[2]
    assert json.loads(call[1]) == {"a": []}


@pytest.mark.parametrize("name", MARKS)
def test_a_forced_call_fits_its_schema_in_every_format(server, name):
    # Against a "t" after the "<" that could begin reasoning or a call.
    options = {"tools": TOOLS, "logit_bias": {ord("h"): -100}, "max_tokens": 250}
    for seed in range(4):
        choice = chat(server, name, tool_choice="required", seed=seed, **options)
        _, content, calls, reason = summary(choice)
        assert (content, reason) in [(None, "tool_calls"), (content, "length")]
        function, arguments = calls[0]
        jsonschema.validate(json.loads(arguments), CITY if function == "go" else {"const": {}})
    named = chat(
        server, name, tool_choice={"type": "function", "function": {"name": "wait"}}, **options
    )
    assert (named.message.content, *summary(named)[2:]) == (None, [("wait", "{}")], "tool_calls")
    assert ("mistral" in name) == (len(named.message.tool_calls[0].id) == 9)


def test_a_constraint_comes_after_reasoning_and_beside_calls(server):
    answer = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": [1]}}}
    for model in ("recite", "begun"):
        assert summary(chat(server, model, "1", response_format=answer)) == (
            "Hm.",
            "[1]",
            [],
            "stop",
        )
    assert summary(chat(server, "begun", extra_body={"guided_choice": ["no"]}))[:2] == ("Hm.", "no")
    assert summary(chat(server, "begun", extra_body={"grammar": 'start: "no"'}))[:2] == (None, "no")
    both = {"response_format": answer, "tools": TOOLS, "parallel_tool_calls": False}
    assert summary(chat(server, "recite", "2", **both))[2] == [("go", '{"city": "Rome"}')]


def test_a_history_with_cut_off_arguments_is_served(server):
    call = {"id": "1", "type": "function", "function": {"name": "go", "arguments": '{"city": "Os'}}
    messages = [*user("a"), {"role": "assistant", "content": None, "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "1", "content": "what?"})
    assert chat(server, "picky", messages=messages, max_tokens=2).message.content == "ss"
    items = [{"type": "function_call", "call_id": "1", **call["function"]}]
    assert respond(server, model="picky", input=items, max_output_tokens=2).output_text == "ss"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"tool_choice": "required"}, "'tools' must have one"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "'go'"),
        ({"tools": TOOLS, "tool_choice": "always"}, "none, auto, required"),
        ({"tools": [{"type": "custom"}]}, "only 'function' is"),
        ({"tools": [{"type": "function"}]}, "'tools[0].function.name'"),
        (
            {
                "tools": [{"function": {"name": "f", "parameters": {"if": {}}, "strict": True}}],
                "tool_choice": "required",
            },
            '"if"',
        ),
    ],
)
def test_bad_tools_are_refused(server, body, words):
    status, answer = server.call(
        "/v1/chat/completions", {"model": "plain", "messages": user("a")} | body
    )
    assert (status, words in answer["error"]["message"]) == (400, True), answer


def respond(server, **body):
    """Returns a response, after checking its types and that its stream's events build the same."""
    status, raw = server.request("POST", "/v1/responses", body | {"seed": 1})
    assert status == 200, raw
    whole = Response.model_validate_json(raw, strict=True)
    raw = server.request("POST", "/api/responses", body | {"seed": 1, "stream": True})[1]
    lines = [line[6:] for line in raw.decode().split("\n") if line.startswith("data: ")]
    events = [EVENT.validate_json(line, strict=True) for line in lines]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    last, texts = events[-1].response, {}
    for event in (event for event in events if event.type.endswith(".delta")):
        assert event.item_id == last.output[event.output_index].id
        texts[event.output_index] = texts.get(event.output_index, "") + event.delta
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert (done, events[-1].type) == (last.output, f"response.{whole.status}")
    assert list(texts.values()) == contents(last) == contents(whole)
    return whole


EVENT = TypeAdapter(ResponseStreamEvent)


def contents(response):
    return [getattr(item, "arguments", None) or item.content[0].text for item in response.output]


def test_a_response_has_an_item_for_each_part(server):
    response = respond(server, model="recite", input="1", tools=FLAT, temperature=0.1)
    assert [item.type for item in response.output] == [
        "reasoning",
        "message",
        *["function_call"] * 2,
    ]
    assert contents(response) == ["Hm.", "So.", '{"city": "Oslo"}', "{}"]
    assert (response.usage.output_tokens_details.reasoning_tokens, response.temperature) == (1, 0.1)
    cut = respond(server, model="recite", input="1", max_output_tokens=2)
    assert (cut.incomplete_details.reason, cut.output[0].status) == (
        "max_output_tokens",
        "incomplete",
    )
    text = {"format": {"type": "json_schema", "name": "n", "schema": {"const": 5}}}
    assert respond(server, model="plain", input="a", text=text).output_text == "5"
    named = respond(
        server,
        model="plain",
        input="a",
        tools=FLAT,
        tool_choice={"type": "function", "name": "wait"},
    )
    assert [item.name for item in named.output] == ["wait"]


def test_items_become_the_same_prompt_as_a_chats_messages(server):
    items = [
        item.to_dict() for item in respond(server, model="recite", input="1", tools=FLAT).output
    ]
    calls = [
        {
            "id": item["call_id"],
            "type": "function",
            "function": {k: item[k] for k in ("name", "arguments")},
        }
        for item in items[2:]
    ]
    turn = {"role": "assistant", "content": "So.", "reasoning_content": "Hm.", "tool_calls": calls}
    messages = [{"role": "system", "content": "Be."}, *user("1"), turn]
    messages.append({"role": "tool", "tool_call_id": "7", "content": "ok"})
    items = [*user([{"type": "input_text", "text": "1"}]), *items]
    items.append({"type": "function_call_output", "call_id": "7", "output": "ok"})
    usage = (
        server.openai()
        .chat.completions.create(model="counter", messages=messages, tools=TOOLS, max_tokens=1)
        .usage
    )
    body = {"model": "counter", "input": items, "instructions": "Be.", "tools": FLAT}
    own = respond(server, **body, max_output_tokens=1).usage
    # The cache has it, so the prompts are the same text and not only the same length.
    assert own.input_tokens == usage.prompt_tokens <= own.input_tokens_details.cached_tokens + 16


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "c"}, "conversation"),
        ({"store": True}, "store"),
        ({"background": True}, "background"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input[0]"),
        ({"input": [{"id": "1"}]}, "input[0]"),
        ({"input": user([{"type": "input_image"}])}, "input[0].content[0]"),
        ({"input": [{"role": "robot", "content": "a"}]}, "input[0].role"),
        ({"input": None}, "input"),
        ({"input": "a" * 600}, "input"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, "text.format"),
    ],
)
def test_a_response_refuses_by_name(server, body, param):
    status, answer = server.call(
        "/v1/responses", {"model": "plain", "input": "a", "stream": True} | body
    )
    assert (status, answer["error"]["param"]) == (400, param)
