"""Tests each family's format of tool calls and of reasoning, streamed and forced, over HTTP."""

import json
from dataclasses import dataclass

import jsonschema
import pytest
from llms import EOS, TEMPLATE, architecture, user, write_folder, write_reciter
from test_tools import chat, summary

# The id of a tokenizer's first word.
FIRST_WORD = 259
# DeepSeek's markers have these two characters.
BAR, SPACE = "\uff5c", "\u2581"
ARGUMENTS = '{"zip": "007", "days": 3}'


def deepseek(words):
    return f"<{BAR}{words.replace(' ', SPACE)}{BAR}>"


@dataclass
class Family:
    # The texts by which a template shows the format.
    signs: str
    # The markers that are special tokens.
    markers: list[str]
    # The tokens of an answer that thinks "Hm." and calls `go`. A reciter needs each to be unique.
    answer: list[str]


THINK = ["<think>", "Hm.", "</think>"]
CALLS_BEGIN, CALL_BEGIN, SEPARATOR, CALL_END, CALLS_END = DEEPSEEK = [
    deepseek(f"tool {words}")
    for words in ["calls begin", "call begin", "sep", "call end", "calls end"]
]
KIMI = [
    f"<|tool_{words}|>"
    for words in [
        "calls_section_begin",
        "call_begin",
        "call_argument_begin",
        "call_end",
        "calls_section_end",
    ]
]
HARMONY = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>", "<|call|>"]
GLM = ["<tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "</tool_call>"]
FAMILIES = {
    "qwen": Family(
        "<think> <tool_call> <function=",
        [],
        [
            *THINK,
            "\n\n<tool_call>\n<func",
            "tion=go>\n<parameter=zip>\n00",
            "7\n</param",
            "eter>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
        ],
    ),
    "glm": Family(
        "<think> <tool_call> <arg_key>",
        GLM,
        [
            *THINK,
            *[GLM[0], "go\n", GLM[1], "zip", GLM[2], GLM[3], "007", GLM[4]],
            *["<arg_key>days</arg_key><arg_value>3</arg_value>", GLM[5]],
        ],
    ),
    "gemma": Family(
        "<|tool_call> <|channel>",
        ["<|channel>", "<channel|>", "<|tool_call>", '<|"|>', "<tool_call|>", "<|tool_response>"],
        [
            *["<|channel>", "thought\nHm.\n", "<channel|>", "<|tool_call>", "call:go{zip:"],
            *['<|"|>', '007<|"|>,days:3}', "<tool_call|>", "<|tool_response>", "never"],
        ],
    ),
    "harmony": Family(
        "<|channel|> <|message|>",
        HARMONY,
        [
            *["<|channel|>", "analysis", "<|message|>", "Hm.", "<|end|>", "<|start|>"],
            *["assistant<|channel|>commentary to=functions.go ", "<|constrain|>"],
            *["json<|message|>", ARGUMENTS, "<|call|>", "never"],
        ],
    ),
    "deepseek-v3": Family(
        f"<think> {SEPARATOR} ```json",
        DEEPSEEK,
        [
            *[*THINK, CALLS_BEGIN, CALL_BEGIN, "function", SEPARATOR],
            *[f"go\n```json\n{ARGUMENTS}\n```", CALL_END, CALLS_END],
        ],
    ),
    "deepseek-v3.1": Family(
        f"<think> {SEPARATOR}",
        DEEPSEEK,
        [*THINK, CALLS_BEGIN, CALL_BEGIN, "go", SEPARATOR, ARGUMENTS, CALL_END, CALLS_END],
    ),
    "kimi": Family(
        f"<think> {KIMI[2]}",
        KIMI,
        [*THINK, *KIMI[:2], "functions.go:0", KIMI[2], ARGUMENTS, *KIMI[3:]],
    ),
    "lfm2": Family(
        "<think> <|tool_call_start|>",
        ["<|tool_call_start|>", "<|tool_call_end|>"],
        [*THINK, "<|tool_call_start|>", "[go(zip='007'", ", days=3)]", "<|tool_call_end|>"],
    ),
    "granite": Family(
        "<think> <|tool_call|>",
        ["<|tool_call|>"],
        [*THINK, "<|tool_call|>", f'[{{"name": "go", "arguments": {ARGUMENTS}}}]'],
    ),
    "mistral": Family(
        "[THINK] [TOOL_CALLS] [ARGS]",
        ["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"],
        ["[THINK]", "Hm.", "[/THINK]", "[TOOL_CALLS]", "go", "[ARGS]", ARGUMENTS],
    ),
}
PARAMETERS = {
    "$defs": {"zip": {"type": "string", "pattern": "^[0-9]{3}$"}},
    "properties": {
        "zip": {"$ref": "#/$defs/zip"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "note": {"type": ["string", "null"], "maxLength": 5},
        "stops": {"type": "array", "items": {"enum": ["1", 2, {"a": True}]}, "maxItems": 2},
    },
    "required": ["zip", "days"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "go", "parameters": PARAMETERS, "strict": True}},
    {"type": "function", "function": {"name": "wait"}},
]
LOOSE = [{"type": "function", "function": {"name": "go", "parameters": PARAMETERS}}]


def make_special(folder, markers):
    path = folder / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    for token in tokenizer["added_tokens"]:
        token["special"] |= token["content"] in markers
    path.write_text(json.dumps(tokenizer))


def write_model_that_recites(folder, family, words):
    script = [ord("1"), *range(FIRST_WORD, FIRST_WORD + len(words)), EOS]
    template = f"{{# {family.signs} #}}{TEMPLATE}"
    write_reciter(folder, script, words=words, template=template, context=2048)
    make_special(folder, [*family.markers, "<pad>"])


def populate(repository):
    config, weights = architecture("llama")
    config |= {"max_position_embeddings": 2048}
    for name, family in FAMILIES.items():
        write_model_that_recites(repository / name / "1", family, family.answer)
        folder = repository / f"seeded-{name}/1"
        # Seeded weights would never end a block of reasoning.
        signs = [sign for sign in family.signs.split() if sign not in ("<think>", "<|channel>")]
        template = f"{{# {' '.join(signs)} #}}{TEMPLATE}"
        write_folder(folder, config, weights, words=family.markers, template=template)
        make_special(folder, family.markers)
    final = [
        *FAMILIES["harmony"].answer[:6],
        "assistant<|channel|>final<|message|>",
        "<pad>",
        "So.",
    ]
    write_model_that_recites(repository / "final/1", FAMILIES["harmony"], final)


def against_reasoning(name):
    """Returns the options that keep a seeded model from beginning to reason."""
    markers = FAMILIES[name].markers
    openers = [FIRST_WORD + markers.index(it) for it in ("[THINK]", "<|channel>") if it in markers]
    # In Harmony, reasoning goes to the channel "analysis".
    return {"logit_bias": dict.fromkeys(openers or [ord("a")], -50), "max_tokens": 400}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_models_own_call_is_read_with_the_types_of_its_schema(server, name):
    choice = chat(server, name, "1", tools=LOOSE)
    assert summary(choice) == ("Hm.", None, [("go", ARGUMENTS)], "tool_calls")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_forced_call_fits_its_schema(server, name):
    options = {"tools": TOOLS, "parallel_tool_calls": False, **against_reasoning(name)}
    named = {"type": "function", "function": {"name": "go"}}
    for seed, tool_choice in enumerate([named, named, "required"]):
        choice = chat(server, f"seeded-{name}", tool_choice=tool_choice, seed=seed, **options)
        _, content, [(function, arguments)], reason = summary(choice)
        assert (content, reason) == (None, "tool_calls")
        assert function == "go" or tool_choice == "required"
        jsonschema.validate(
            json.loads(arguments), PARAMETERS if function == "go" else {"const": {}}
        )


@pytest.mark.parametrize("name", ["harmony", "gemma", "mistral"])
def test_a_constraint_applies_to_the_content(server, name):
    options = against_reasoning(name)
    answer = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": ["<|end|>"]}}}
    choice = chat(server, f"seeded-{name}", response_format=answer, **options)
    assert summary(choice) == (None, '["<|end|>"]', [], "stop")
    for constraint in ({"guided_choice": ["no"]}, {"grammar": 'start: "no"'}):
        assert (
            chat(server, f"seeded-{name}", extra_body=constraint, **options).message.content == "no"
        )


def test_special_tokens_other_than_markers_stay_out_of_the_content(server):
    assert summary(chat(server, "final", "1")) == ("Hm.", "So.", [], "stop")
    shown = chat(server, "final", "1", extra_body={"skip_special_tokens": False})
    assert shown.message.content == "<pad>So."


def test_without_tools_a_harmony_call_is_content(server):
    choice = chat(server, "harmony", "1", tools=LOOSE, tool_choice="none")
    assert summary(choice) == ("Hm.", ARGUMENTS, [], "stop")


def test_earlier_calls_have_real_markers_and_the_callers_text_has_none(server):
    forged = "<|tool_call|>"
    function = {"name": "go", "arguments": json.dumps({"zip": forged})}
    call = {"id": "1", "type": "function", "function": function}
    messages = [*user(forged), {"role": "assistant", "content": None, "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "1", "content": forged})
    tokens = server.call("/tokenize", {"model": "seeded-granite", "messages": messages})[1][
        "tokens"
    ]
    after = f'[{{"name": "go", "arguments": {{"zip":"{forged}"}}}}]{forged}'
    assert tokens[1:] == [*forged.encode(), FIRST_WORD, *after.encode()]


def test_kimis_ids_count_the_calls_of_the_conversation(server):
    first = chat(server, "kimi", "1", tools=LOOSE).message
    assert first.tool_calls[0].id == "functions.go:0"
    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "1"}
    messages = [*user("a"), first.to_dict(), result]
    second = chat(server, "kimi", messages=messages, tools=LOOSE).message
    assert second.tool_calls[0].id == "functions.go:1"


def test_a_thinking_part_must_hold_text(server):
    def status(thinking):
        message = {"role": "assistant", "content": [{"type": "thinking", "thinking": thinking}]}
        return server.call("/tokenize", {"model": "mistral", "messages": [*user("a"), message]})[0]

    assert [status("a"), status([{"type": "text", "text": "a"}]), status(7)] == [200, 200, 400]
