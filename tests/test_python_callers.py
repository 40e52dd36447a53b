"""Tests what a Python model sees of its callers: their tensors' order, keys and sequences."""

import itertools
import os
import queue
import runpy
import signal

import pytest
from clusters import await_workers
from harness import ROOT, WAIT_SECONDS, eventually, floats
from pythons import (
    DECOUPLED,
    parameter,
    reported,
    streaming,
    texts,
    workers,
    write_config,
    write_ensemble,
    write_python,
)
from tritonclient.utils import InferenceServerException

KEYS = ["--api-key=a", "--api-key=b"]
A, B = ({"authorization": f"Bearer {key}"} for key in "ab")
CACHE = "--cache-config=local,size=1000000"
CACHED = "response_cache { enable: true }\n"
ORDER = """
def answer(self, request):
    seen = report([it.name() for it in request.inputs()]).output_tensors()
    z, y = (pb.Tensor(name, np.float32([0])) for name in "ZY")
    return pb.InferenceResponse([z, *seen, y])
"""
COUNTER = """
def initialize(self, args): self.count = 0
def answer(self, request):
    self.count += 1
    return respond(Y=np.float32([self.count]))
"""


def test_tensors_keep_their_order_by_every_route(cluster, start, repository, tmp_path):
    write_python(repository, "m", ORDER, CACHED, "c a b", "Y JSON Z")
    write_ensemble(repository, "chain", ["m a b c > JSON"], inputs="b a c", outputs="JSON")
    worker = cluster.worker("w", CACHE)
    gateway = cluster.gateway()
    await_workers(gateway, 1)
    config = 'backend: "remote"\n' + parameter("url", worker.address["gRPC"])
    write_config(tmp_path / "front", "m", config, "", "")
    front = start(repository=tmp_path / "front")
    for server, names in itertools.product([worker, gateway, front], itertools.permutations("abc")):
        inputs = dict.fromkeys(names, floats(1))
        for wanted, expected in [("", "Z JSON Y"), ("Y JSON", "JSON Y")]:
            result = server.grpc.infer("m", inputs, outputs=server.grpc.wanted(*wanted.split()))
            assert reported(result) == list(names)
            assert [output.name for output in result.get_response().outputs] == expected.split()
        assert reported(server.http.infer("m", inputs)) == list(names)
    assert reported(worker.grpc.infer("chain", dict.fromkeys("abc", floats(1)))) == list("cab")


def test_a_batch_joins_any_orders_and_only_one_keys_requests(start, repository):
    code = """
    def execute(self, requests):
        raise ValueError(sorted(int(read(it)[0, 0]) for it in requests))
    """
    batching = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 600000000 }"
    write_python(repository, "m", code, batching, "X W")
    server = start(*KEYS)
    futures = []
    for value, key, names in [(1, A, "XW"), (2, B, "XW"), (3, B, "WX")]:
        futures.append(server.grpc.submit("m", dict.fromkeys(names, floats([value])), headers=key))
        if value == 1:
            eventually(lambda: server.pending("m") == 1)
    errors = [future.exception(WAIT_SECONDS).message().rpartition(": ")[2] for future in futures]
    assert errors == ["[1]", "[2, 3]", "[2, 3]"]


CALLS = """
def execute(self, requests):
    for request in requests:
        how = request.request_id()
        if how == "direct":
            self.forward(request, {})
        else:
            options = {"trace": request.trace()} if how == "traced" else {}
            options |= {"correlation_id": 1, "flags": 3} if how == "sequence" else {}
            threading.Thread(target=self.forward, args=(request, options)).start()
def forward(self, request, options):
    request.get_response_sender().send(call("counter", read(request), **options).exec(), FINAL)
"""
ASYNC_CALLS = """
async def execute(self, requests):
    for request in requests:
        await asyncio.sleep(0)
        request.get_response_sender().send(await call("counter", read(request)).async_exec(), FINAL)
"""


def test_a_call_to_another_model_is_made_for_the_callers_key(start, repository):
    write_python(repository, "counter", COUNTER, CACHED)
    write_python(repository, "m", CALLS, DECOUPLED)
    write_python(repository, "async", ASYNC_CALLS, DECOUPLED)
    server = start(*KEYS, CACHE)

    def ask(key, how, model="m"):
        client, arrivals = server.client("grpc"), queue.Queue()
        client.start_stream(lambda result, error: arrivals.put(error or result), headers=key)
        client.async_stream_infer(model, client.tensors({"X": floats(0)}), request_id=how)
        result = arrivals.get(timeout=WAIT_SECONDS)
        return str(result) if isinstance(result, Exception) else result.as_numpy("Y").item()

    assert [server.grpc.y("counter", floats(0), headers=key) for key in (A, B)] == [1, 2]
    # While the model has had only one caller, any thread works for that caller.
    assert ask(A, "thread") == 1
    for how, model in [("direct", "m"), ("traced", "m"), ("", "async")]:
        assert [ask(key, how, model) for key in (A, B)] == [1, 2]
    assert [ask(key, "thread") for key in (A, B)] == [3, 4]
    assert "trace=request.trace()" in ask(A, "sequence")


def write_vllm(repository, folder):
    """Writes a model on a mock of vLLM, which answers with the request's cache salt and
    `max_tokens`.
    """
    (folder / "vllm").mkdir()
    (folder / "vllm/__init__.py").write_text(f"""
from types import SimpleNamespace as Fields
AsyncEngineArgs = dict
def SamplingParams(max_tokens=16, output_kind=0):
    return Fields(n=1, max_tokens=max_tokens)
sampling_params = Fields(SamplingParams=SamplingParams, RequestOutputKind=Fields(DELTA=1))
class AsyncLLMEngine:
    errored = False
    model_config = Fields(tokenizer="{folder}", max_model_len=9, get_vocab_size=lambda: 9)
    from_engine_args = classmethod(lambda kind, _: kind())
    async def generate(self, prompt, sampling, *_, **__):
        text = prompt.get("cache_salt", "none") + " " + str(sampling.max_tokens)
        output = Fields(index=0, text=text, token_ids=[], finish_reason="stop",
                        cumulative_logprob=None, logprobs=None)
        yield Fields(outputs=[output], finished=True, prompt_token_ids=[])
""")
    config = 'backend: "vllm" instance_group { kind: KIND_MODEL }'
    (write_config(repository, "m", config, "", "") / "1/model.json").write_text("{}")


def test_vllm_is_not_stopped_by_parameters_for_another_step(start, repository, tmp_path):
    write_vllm(repository, tmp_path)
    inputs = "text_input:STRING:1 sampling_parameters?:STRING:1"
    step = "m text_input sampling_parameters > text_output"
    write_ensemble(repository, "whole", [step], "", inputs, "text_output:STRING")
    server = start(env={"PYTHONPATH": str(tmp_path)})

    def ask(**inputs):
        inputs = {name: texts(value) for name, value in {"text_input": "", **inputs}.items()}
        options = {
            "parameters": {"language": "en", "max_tokens": 3},
            "enable_empty_final_response": True,
        }
        options |= {"sequence_id": 1, "sequence_start": True, "sequence_end": True}
        return server.stream("whole", inputs, **options)[0]["text_output"]

    assert [ask(), ask(), ask(sampling_parameters="{}")] == [[b"none 3"], [b"none 3"], [b"none 16"]]
    eventually(lambda: server.log().count("parameter 'language' is not vLLM's") == 1)
    with pytest.raises(InferenceServerException, match="language"):
        ask(sampling_parameters='{"language": "en"}')


def test_vllm_gets_a_cache_salt_for_each_key(start, repository, tmp_path):
    write_vllm(repository, tmp_path)
    server = start(*KEYS, env={"PYTHONPATH": str(tmp_path)})
    answers = [
        server.request("POST", "/v2/models/m/generate", {"text_input": ""}, key)
        for key in (A, B, A)
    ]
    assert [status for status, _ in answers] == [200] * 3, answers
    assert answers[0] == answers[2] != answers[1]


def test_no_step_runs_on_a_process_that_lacks_its_sequence(start, repository):
    code = """
    def initialize(self, args): self.steps = {}
    def answer(self, request):
        key = request.correlation_id()
        self.steps[key] = self.steps.get(key, 0) + 1
        return respond(Y=np.float32([self.steps[key]]))
    """
    write_python(repository, "m", code, "sequence_batching {}")
    server = start()
    for sequence in range(1, 6):
        assert server.grpc.y("m", floats(0), sequence_id=sequence, sequence_start=True) == 1
        with streaming(server) as (client, arrival):
            (worker,) = workers(server)
            os.kill(worker, signal.SIGKILL)
            for _ in range(3):
                client.async_stream_infer(
                    "m", client.tensors({"X": floats(0)}), sequence_id=sequence
                )
            assert all(isinstance(arrival(), InferenceServerException) for _ in range(3))
        eventually(lambda old=worker: workers(server) not in ([], [old]))
        eventually(lambda: server.grpc.is_model_ready("m"))


def pick(names, result, states=(), is_flattened=False):
    file = ROOT / "server/backends/python/python/despina_backends/naming.py"
    outputs = runpy.run_path(str(file))["OutputMapper"](names.split(), list(states), is_flattened)
    return "".join(outputs.pick(result).values())


def test_pytorch_outputs_are_numbered_as_in_triton():
    assert pick("a__1 b", ("x", "y")) == "xy"
    assert pick("a__1 b__0", ("x", "y")) == "yx"
    assert pick("a__b__1 c__0", ("x", "y")) == "xy"
    assert pick("a", ("x", "y", "z"), states=["s__2"]) == "xz"
    assert pick("b a", {"a": "x", "b": "y"}) == "yx"
    nested = ("a", ("b", "c"), "d")
    assert pick("RESULT[2] RESULT[1][0]", nested) == "db"
    assert pick("O__2", nested, is_flattened=True) == "c"
    for names, result in [("O__0 O__2", nested), ("b other", {"a": "x", "b": "y"})]:
        with pytest.raises(LookupError, match="name each output"):
            pick(names, result)
