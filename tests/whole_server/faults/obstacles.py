"""Faults that hang or hog a resource, and must harm only themselves.

None of them allows any error. Most are put in place as a round begins, and removed only once its
traffic has ended. So a call that waits for an obstacle hangs, however fast the machine is.
"""

import asyncio
import contextlib
import gzip
import json
import signal

import numpy as np
from clusters import write_llm
from harness import UNBATCHED, identity, message, write_model
from pythons import write_ensemble, write_python

from ..call import CallError, Violation
from ..connection import Stream, credentials
from ..deployment import ADMIN_KEY, QUEUE_SIZE, until
from ..text_models import LanguageModel
from .fault import Fault, fault
from .processes import KillWorker


def expect(is_right, what, got):
    if not is_right:
        raise Violation(what, str(got)[:300])


class Obstacle(Fault):
    """An obstacle uses models of its own, which it writes before the servers start."""

    def __init__(self, scenario):
        super().__init__(scenario)
        self.delay = 0
        self.site = scenario.sites[0]
        self.key = scenario.keys[0]
        self.name = f"{type(self).__name__.lower()}{next(scenario.traffic.numbers)}"

    def meets_a_kill(self, run):
        """Returns whether a worker is killed in this round, which its sequences may notice."""
        [faults] = [each.faults for each in run.scenario.rounds if self in each.faults]
        return any(isinstance(each, KillWorker) for each in faults)

    async def post(self, run, path, **content):
        async with run.deployment.connection(self.site).post(self.key, path, **content) as response:
            return await response.read()


@fault
class HungLoad(Obstacle):
    """A model never leaves `initialize`, and a controller asks for it again and again."""

    async def strike(self, run):
        deployment = run.deployment
        begun = deployment.signal("held", self.name)
        # Only the first load hangs, so that a worker which starts later does not.
        hang = f"def initialize(self, args): os.path.exists('{begun}') or self.hang()\n"
        hang += f"def hang(self): open('{begun}', 'w').close(); time.sleep(9999)"
        async with deployment.lock:
            write_python(deployment.repository(self.site), self.name, hang)
            self.member = deployment.holders[self.site][0]
            self.loads = [asyncio.create_task(deployment.load(self.member, self)) for _ in range(8)]
            await until(begun.exists, "a load to begin")

    async def recover(self, run):
        path = f"/v2/repository/models/{self.name}/unload"
        async with run.deployment.connections[self.member].post(ADMIN_KEY, path, json={}):
            await asyncio.gather(*self.loads)


@fault
class BlockedLog(Obstacle):
    """Nothing reads the servers' standard error, and they have more to say than a pipe holds."""

    def prepare(self, deployment):
        deployment.has_log_readers = True

    async def strike(self, run):
        deployment = run.deployment
        self.members = {deployment.entry(self.site), deployment.holders[self.site][0]}
        for member in self.members:
            member.log_reader.send_signal(signal.SIGSTOP)
            await self.set_verbosity(run, member, 1)
            for _ in range(40):
                with contextlib.suppress(CallError):
                    async with deployment.connections[member].post(self.key, "/v2/" + "x" * 4000):
                        pass

    async def recover(self, run):
        for member in self.members:
            await self.set_verbosity(run, member, 0)
            member.log_reader.send_signal(signal.SIGCONT)

    async def set_verbosity(self, run, member, level):
        connection = run.deployment.connections[member]
        async with connection.post(ADMIN_KEY, "/v2/logging", json={"log_verbose_level": level}):
            pass


@fault
class UnreadStream(Obstacle):
    """A client writes more than any window holds, and reads only when the round is over."""

    COUNT = QUEUE_SIZE // 2
    FLOATS = 1 << 18

    def prepare(self, deployment):
        write_model(deployment.repository(self.site), self.name, identity(), UNBATCHED)

    def x(self, at):
        return np.full(self.FLOATS, at, np.float32)

    async def strike(self, run):
        stub = run.deployment.connection(self.site).stub
        self.rpc = stub.ModelStreamInfer(metadata=[*credentials(self.key).items()])
        for at in range(self.COUNT):
            await self.rpc.write(message(self.name, {"X": self.x(at)}))
        await self.rpc.done_writing()

    async def recover(self, run):
        answers = [each async for each in self.rpc]
        expect(len(answers) == self.COUNT, "an unread stream that lost answers", len(answers))
        for at, answer in enumerate(answers):
            is_right = answer.infer_response.raw_output_contents == [self.x(at).tobytes()]
            expect(is_right, "a wrong answer on an unread stream", answer.error_message)


@fault
class LargeBodies(Obstacle):
    """Small compressed bodies grow to megabytes of JSON."""

    def prepare(self, deployment):
        write_model(deployment.repository(self.site), self.name, identity(), UNBATCHED)

    async def strike(self, run):
        await asyncio.gather(*(self.send(run, value) for value in range(4)))

    async def send(self, run, value):
        tensor = {"name": "X", "datatype": "FP32", "shape": [50_000], "data": [value] * 50_000}
        body = gzip.compress(json.dumps({"inputs": [tensor]}, indent=10).encode(), 1)
        path = f"/v2/models/{self.name}/infer"
        answer = await self.post(run, path, data=body, headers={"Content-Encoding": "gzip"})
        data = json.loads(answer)["outputs"][0]["data"]
        expect(data == tensor["data"], "a wrong answer to a large body", data[:9])


@fault
class FatalArithmetic(Obstacle):
    """A request's numbers make the CPU trap. The server must outlive it, and go on dividing."""

    def prepare(self, deployment):
        divide = "(int32[n] A, int32[n] B) => (int32[n] Y) { Y = Div(A, B) }"
        write_model(deployment.repository(self.site), self.name, divide, UNBATCHED)

    async def strike(self, run):
        path = f"/v2/models/{self.name}/generate"
        for dividend, divisor in [(-(1 << 31), -1), (1, 0)]:
            with contextlib.suppress(CallError):
                await self.post(run, path, json={"A": dividend, "B": divisor})
        answer = json.loads(await self.post(run, path, json={"A": 6, "B": 3}))
        expect(answer["Y"] == 2, "a wrong quotient", answer)


@fault
class CrowdedStream(Obstacle):
    """More live calls share a stream than the model has slots. Each waits for its last answer."""

    CALLS = 5
    STEPS = 6
    SUM = """(float[n, 1] X, float[n, 1] PAST) => (float[n, 1] Y, float[n, 1] NEXT)
        { Y = Add(X, PAST)  NEXT = Identity(Y) }"""
    CONFIG = """max_batch_size: 2
        input { name: "X" data_type: TYPE_FP32 dims: 1 }
        output { name: "Y" data_type: TYPE_FP32 dims: 1 }
        instance_group { count: 1 }
        sequence_batching { max_sequence_idle_microseconds: 3600000000 state {
          input_name: "PAST" output_name: "NEXT" data_type: TYPE_FP32 dims: 1
          initial_state { name: "zeros" data_type: TYPE_FP32 dims: 1 zero_data: true } } }"""

    def prepare(self, deployment):
        write_model(deployment.repository(self.site), self.name, self.SUM, self.CONFIG)

    async def strike(self, run):
        stream = Stream(run.deployment.connection(self.site), self.key)
        calls = [self.speak(stream, number) for number in range(1, self.CALLS + 1)]
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            if outcome and not (isinstance(outcome, CallError) and self.meets_a_kill(run)):
                raise outcome
        await stream.end()

    async def speak(self, stream, number):
        for at in range(self.STEPS):
            request = message(self.name, {"X": np.float32([[number]])}, id=f"{number}/{at}")
            request.parameters["sequence_id"].int64_param = number
            request.parameters["sequence_start"].bool_param = at == 0
            request.parameters["sequence_end"].bool_param = at == self.STEPS - 1
            [response] = [each async for each in stream.responses(request)]
            total = np.frombuffer(response.raw_output_contents[0], np.float32).item()
            expect(total == number * (at + 1), "a wrong step on a crowded stream", total)


class TextObstacle(Obstacle):
    """An obstacle that targets the language model that the round's traffic is using."""

    @classmethod
    def fits(cls, scenario):
        return any(isinstance(model, LanguageModel) for model in scenario.sites[0].models)

    def __init__(self, scenario):
        super().__init__(scenario)
        [self.model] = [each for each in self.site.models if isinstance(each, LanguageModel)]

    async def complete(self, run, **options):
        body = {"model": self.model.name, "prompt": "a", "max_tokens": 2} | options
        try:
            return json.loads(await self.post(run, "/v1/completions", json=body))
        except CallError as error:
            # Another fault of the round may have flooded the model, or left callers who gave up.
            if "queue is full" in str(error) or "is overloaded" in str(error):
                return None
            raise


@fault
class ManyChoices(TextObstacle):
    """One request asks for as many choices as the model has slots."""

    async def strike(self, run):
        if answer := await self.complete(run, n=128, max_tokens=6):
            expect(len(answer["choices"]) == 128, "too few choices", len(answer["choices"]))


@fault
class CostlySchema(TextObstacle):
    """Callers send schemas that take long to compile, and leave. A cheap one must still work."""

    async def strike(self, run):
        for count in (99, 100):
            patterns = {f"^k{at}_[a-z]+$": {"type": "string"} for at in range(count)}
            schema = {"type": "object", "patternProperties": patterns}
            with contextlib.suppress(CallError, TimeoutError):
                await asyncio.wait_for(self.complete(run, guided_json=schema), 0.3)
        if answer := await self.complete(run, guided_choice=["y", "n"]):
            text = answer["choices"][0]["text"]
            expect(text in ("y", "n"), "an answer outside its constraint", text)


@fault
class RivalEnsembles(Obstacle):
    """Two ensembles that each fit an on-demand site's budget, but not together, are asked at once.

    Their steps are language models, and the requests carry a parameter that is not for those.
    """

    @classmethod
    def fits(cls, scenario):
        return scenario.sites[0].is_on_demand

    def prepare(self, deployment):
        repository = deployment.repository(self.site)
        for rival in "ab":
            steps = []
            for output in "YZ":
                name = f"{self.name}{rival}{output}"
                folder = write_llm(repository, name)
                (folder / "model.json").write_text('{"kv_cache_memory_bytes": "400M"}')
                steps.append(f"{name} text_input=X > text_output={output}")
            decoupled = "model_transaction_policy { decoupled: true }"
            write_ensemble(
                repository, self.name + rival, steps, decoupled, "X:STRING:1", "Y:STRING Z:STRING"
            )

    async def strike(self, run):
        body = {"X": "a", "parameters": {"language": "en", "max_tokens": 2}}
        paths = [f"/v2/models/{self.name}{rival}/generate_stream" for rival in "ab"]
        for answer in await asyncio.gather(*(self.post(run, path, json=body) for path in paths)):
            is_whole = b'"Y":' in answer and b'"Z":' in answer and b'"error":' not in answer
            expect(is_whole, "an ensemble without its whole answer", answer)
