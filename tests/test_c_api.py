"""Tests libdespina, the C library, through ctypes and from a C program."""

import collections
import importlib.util
import json
import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import EXAMPLES, ROOT, eventually
from llms import user, write_reciter

BUILD, SOURCES = EXAMPLES.parent, ROOT / "server/capi/examples"
specification = importlib.util.spec_from_file_location("example", SOURCES / "chat.py")
example = importlib.util.module_from_spec(specification)
specification.loader.exec_module(example)
library = example.open_library(str(BUILD / "libdespina.so"))
ENDLESS = {"messages": user("x"), "max_tokens": 30_000}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("c") / "recite"
    return {"model": str(write_reciter(folder, "1abc</s>", "2!", poison="!", context=32_768))}


class Engine:
    def __init__(self, react=lambda chunk: None):
        self.chunks, self.faults = collections.defaultdict(list), []

        def on_chunks(text, _):
            try:
                for chunk in json.loads(text):
                    self.chunks[chunk["id"]].append(chunk)
                    react(chunk)
            except BaseException as fault:
                self.faults.append(fault)

        self.callback = example.OnChunks(on_chunks)
        self.pointer = library.despina_engine_new(self.callback, None)

    def __call__(self, name, *arguments):
        texts = (
            json.dumps(argument) if isinstance(argument, dict) else argument
            for argument in arguments
        )
        raw = (text.encode() if isinstance(text, str) else text for text in texts)
        return getattr(library, f"despina_engine_{name}")(self.pointer, *raw)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self("free")
        assert self.faults == []

    def finished(self, name):
        """Returns a request's text, finish reasons and usage. The library then forgets its id."""
        eventually(lambda: self.chunks[name] and not self.chunks[name][-1]["choices"])
        *chunks, last = self.chunks.pop(name)
        assert not any("usage" in chunk for chunk in chunks)
        choices = [chunk["choices"][0] for chunk in chunks]
        text = "".join(choice["delta"].get("content", "") for choice in choices)
        return (
            text,
            [choice["finish_reason"] for choice in choices if choice["finish_reason"]],
            last["usage"],
        )


def threads():
    names = (task.read_text().strip() for task in Path("/proc/self/task").glob("*/comm"))
    return [name for name in names if name.startswith(("despina", "engine", "recite", "grammar"))]


def test_an_answer_and_each_way_to_fail(model):
    with Engine() as engine:
        assert not engine("chat_completion", {"messages": user("1")}, "a")
        assert "despina_engine_reload" in engine.finished("a")[0]
        assert engine("reload", model | {"device": "cpu", "threads": 2, "max_num_seqs": 4})
        assert engine("chat_completion", {"messages": user("1"), "stream": False}, 'é"')
        text, reasons, usage = engine.finished('é"')
        assert (text, reasons, usage["completion_tokens"]) == ("abc", ["stop"], 4)
        for request, words in [
            ("{", "not valid JSON"),
            (b'{"messages": "\xff"}', "not valid JSON"),
            ({"messages": user("1"), "model": "other"}, "'other' is not loaded"),
            ({"messages": user("1"), "guided_json": {"not": {}}}, '"not"'),
        ]:
            assert not engine("chat_completion", request, "a")
            message = engine("last_error").decode()
            assert (engine.finished("a")[:2], words in message) == ((message, ["error"]), True)
        assert engine("chat_completion", {"messages": user("2")}, "a")
        assert engine.finished("a")[1] == ["error"]
        for config, words in [
            ({"model": "/absent"}, "does not exist"),
            (model | {"max_num_seq": 1}, "did you mean 'max_num_seqs'"),
            (model | {"device": "cuda:0"}, "needs a GPU"),
            (model | {"device": "tpu"}, "auto, cpu"),
            ({}, "'model' is required"),
        ]:
            assert (engine("reload", config), words in engine("last_error").decode()) == (
                False,
                True,
            )
        assert engine("chat_completion", {"messages": user("1"), "guided_choice": ["z"]}, "a")
        assert engine.finished("a")[0] == "z"
    assert threads() == []


def test_an_abort_ends_the_wait_for_a_compiler_and_other_constraints_pass_it(model):
    costly = {"messages": user("1"), "guided_regex": "a?" * 2500}
    with Engine() as engine, ThreadPoolExecutor() as pool:
        assert engine("reload", model)
        call = pool.submit(engine, "chat_completion", costly, "costly")
        eventually(lambda: "grammar" in threads())
        assert engine("chat_completion", {"messages": user("1"), "guided_choice": ["z"]}, "a")
        assert (engine.finished("a")[0], call.done()) == ("z", False)
        assert engine("abort", "costly")
        assert call.result()
        assert engine.finished("costly")[:2] == ("", [])
    eventually(lambda: threads() == [])


def test_a_bad_pointer_or_id_sends_nothing(model):
    assert library.despina_engine_new(example.OnChunks(), None) is None
    assert not library.despina_engine_reset(None)
    assert library.despina_engine_last_error(None) == b"the engine is NULL"
    library.despina_engine_free(None)
    with Engine() as engine:
        assert (engine("reload", model), engine("chat_completion", ENDLESS, "a")) == (True, True)
        for request, name, words in [
            (None, "b", "request_json is NULL"),
            (ENDLESS, None, "request_id is NULL"),
            (ENDLESS, b"\xff", "must be UTF-8"),
            ("{", "a", "is in use"),
        ]:
            assert not engine("chat_completion", request, name)
            assert words in engine("last_error").decode()
        assert (engine("reload", None), engine("abort", None)) == (False, False)
    assert (engine.finished("a")[1], dict(engine.chunks)) == ([], {})


@pytest.mark.parametrize("call", [["abort", "a"], ["reset"], ["unload"], ["free"]])
def test_the_callback_may_end_its_own_request(model, call):
    called = []
    engine = Engine(lambda chunk: called or called.append(engine(*call)))
    assert (engine("reload", model), engine("chat_completion", ENDLESS, "a")) == (True, True)
    assert engine.finished("a")[2]["completion_tokens"] < 30_000
    assert (called, engine.faults) == ([None if call == ["free"] else True], [])
    if call != ["free"]:
        engine("free")
    eventually(lambda: threads() == [])


def test_a_reset_forgets_prompts_and_a_reload_loses_no_request(model):
    with Engine() as engine:
        engine("reload", model)

        def cached():
            engine("chat_completion", {"messages": user("x" * 40), "max_tokens": 1}, "a")
            return engine.finished("a")[2]["prompt_tokens_details"]["cached_tokens"]

        assert [cached(), cached(), engine("reset"), cached(), cached()] == [0, 32, True, 0, 32]
        engine("chat_completion", ENDLESS | {"max_tokens": 3000}, "a")
        assert engine("reload", model)
        assert engine.finished("a")[:2] == ("x" * 3000, ["length"])


@pytest.mark.parametrize("seed", range(4))
def test_any_mixture_of_calls_gives_each_request_one_last_chunk(model, seed):
    requests = [ENDLESS, {"messages": user("1"), "n": 2}, {"messages": user("2")}, "{", {"n": 0}]
    expected, lock = collections.Counter(), threading.Lock()

    def act(rng):
        name = str(rng.randrange(12))
        call = rng.choices(
            ["chat_completion", "abort", "reset", "unload", "reload"], [40, 12, 2, 1, 4]
        )[0]
        arguments = {
            "chat_completion": [rng.choice(requests), name],
            "abort": [name],
            "reload": [model],
        }
        is_taken = engine(call, *arguments.get(call, []))
        is_silent = not is_taken and any(
            words in engine("last_error") for words in (b"in use", b"freed")
        )
        assert is_taken or is_silent or call == "chat_completion"
        with lock:
            expected[name] += call == "chat_completion" and not is_silent

    def work(number):
        rng = random.Random(10 * seed + number)
        # While a model loads, most names are in use, so a slow load takes more calls.
        for turn in range(5000):
            if turn >= 150 and expected.total() > 100:
                break
            act(rng)
            threading.Event().wait(rng.random() / 300)

    inner = random.Random(seed)
    with (
        Engine(lambda _: inner.random() < 0.1 and act(inner)) as engine,
        ThreadPoolExecutor() as pool,
    ):
        list(pool.map(work, range(4)))
    assert (expected.total() > 100, threads()) == (True, [])
    for name, count in expected.items():
        chunks = engine.chunks[name]
        ends = [not chunk["choices"] for chunk in chunks]
        assert (sum(ends), ends[-1:]) == (count, [True][:count])
        assert ends == ["usage" in chunk for chunk in chunks]
        assert all(ends[at + 1] for at, chunk in enumerate(chunks) if "error" in chunk)


def test_the_examples(model, tmp_path):
    command = [sys.executable, SOURCES / "chat.py", BUILD / "libdespina.so", model["model"]]
    lines = subprocess.check_output(command, text=True, timeout=60).splitlines()
    assert sorted(line.split()[0] for line in lines) == ["question", "story"]

    flags = ["-Wall", "-Werror", f"-I{BUILD}", f"-L{BUILD}", "-ldespina", "-pthread"]
    subprocess.run(["cc", SOURCES / "chat.c", *flags, "-o", tmp_path / "chat"], check=True)
    checker = ["valgrind", "-q", "--leak-check=full", "--error-exitcode=9", "--fair-sched=yes"]
    # What libraries keep in statics for the life of the process is "possibly lost" to valgrind.
    checker += [f"--{option}-leak-kinds=definite,indirect" for option in ("show", "errors-for")]
    command = [*checker, tmp_path / "chat", json.dumps(model)]
    env = os.environ | {"LD_LIBRARY_PATH": str(BUILD)}
    lines = subprocess.check_output(command, env=env, timeout=200).splitlines()
    usage = {
        event["id"]: event["usage"]
        for line in lines
        for event in json.loads(line)
        if "usage" in event
    }
    assert (usage["question"]["completion_tokens"], len(usage)) == (12, 2)
