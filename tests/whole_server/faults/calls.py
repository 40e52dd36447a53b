"""Faults of callers and of single calls."""

import asyncio
import dataclasses

from ..call import Violation
from ..deployment import QUEUE_SIZE, until
from ..routes import generate, generate_stream, own_stream, shared_memory, shared_stream
from ..tensor_model import TensorModel
from .fault import Fault, fault, says


class CallFault(Fault):
    """A fault of single calls, which takes one call from about every third task."""

    takes_single_calls = True

    def can_take(self, task, call):
        return True

    def take(self, call, dice):
        call.fault = self

    def single_out(self, task, dice):
        calls = [call for call in task.calls[:-1] if self.can_take(task, call)]
        is_free = not any(call.fault for call in task.calls)
        if calls and is_free and self.reaches(calls[0].model) and dice.random() < 0.4:
            self.take(dice.choice(calls), dice)


@fault
class Cancel(CallFault):
    """A caller hangs up after a moment, wherever the call then is."""

    def can_take(self, task, call):
        return not call.step or (task.waits and not call.step.is_start and not call.step.is_end)

    def single_out(self, task, dice):
        super().single_out(task, dice)
        # The last call asks again, and must not get what was left of the cancelled one.
        for call in task.calls:
            if call.fault is self and not call.step:
                last = task.calls[-1]
                last.question, last.version, last.route = call.question, call.version, call.route

    def take(self, call, dice):
        super().take(call, dice)
        if call.route is shared_stream:
            call.route = own_stream

    async def make(self, run, call, request):
        request = asyncio.create_task(request)
        await asyncio.wait([request], timeout=0.002 * (int(call.id[1:]) % 8))
        call.may_be_lost = request.cancel()
        await self.wait(call, request)

    async def wait(self, call, request):
        await asyncio.wait([request])
        if request.cancelled():
            call.error = "cancelled by its caller"
        else:
            request.result()

    def allows(self, call):
        # OpenAI's routes turn requests away while callers give up in a long queue.
        if call.route.is_openai and says(call, "is overloaded"):
            return True
        return call.fault is self and call.error == "cancelled by its caller"


@fault
class CancelHeld(Cancel):
    """A caller hangs up while a Python model holds the call, so the server surely has it."""

    def reaches(self, model):
        return model.has_python()

    async def make(self, run, call, request):
        held = run.deployment.signal("held", call.id)
        with run.deployment.holding([call.id]):
            request = asyncio.create_task(request)
            await until(lambda: held.exists() or request.done(), f"{call.id} to reach its model")
            request.cancel()
            await asyncio.sleep(0.03)
        await self.wait(call, request)


@fault
class Malformed(CallFault):
    """A call has a flaw, and must be refused. Some flaws are found before a model is asked."""

    is_refused = True

    def reaches(self, model):
        return isinstance(model, TensorModel)

    def take(self, call, dice):
        super().take(call, dice)
        flaw = dice.pick("flaw", FLAWS)
        call.question = flaw(call.question)
        call.question.summary += f" with {flaw.__name__.replace('_', ' ')}"
        # /generate has no shapes or outputs, and takes an unknown input for a parameter.
        if call.route in (generate, generate_stream, shared_memory):
            call.route = own_stream

    async def make(self, run, call, request):
        await request
        raise Violation("an answer to a malformed request", call.question.summary)

    def allows(self, call):
        return call.fault is self and says(call, "shape|'Z'")


def a_column_too_few(question):
    return dataclasses.replace(question, inputs={"X": question.inputs["X"][:, :-1]})


def an_unknown_input(question):
    return dataclasses.replace(question, inputs={"Z": question.inputs["X"]})


def an_unknown_output(question):
    return dataclasses.replace(question, output="Z")


def too_little_data(question):
    x = question.inputs["X"]
    return dataclasses.replace(question, inputs={"X": x[:, :-1]}, claimed_shape=x.shape)


FLAWS = [a_column_too_few, an_unknown_input, an_unknown_output, too_little_data]


@fault
class ModelError(CallFault):
    """A Python model answers one call with an error."""

    signal = "fail"

    def reaches(self, model):
        return model.has_python()

    async def make(self, run, call, request):
        run.deployment.signal(self.signal, call.id).touch()
        await request

    def allows(self, call):
        return call.fault is self and f"<{call.id}>" in call.error


@fault
class ModelException(ModelError):
    """A Python model raises an exception, which fails the whole of its batch."""

    signal = "raise"

    def __init__(self, scenario):
        super().__init__(scenario)
        self.culprits = []

    def take(self, call, dice):
        super().take(call, dice)
        self.culprits.append(call)

    def allows(self, call):
        return says(call, "cannot digest|batch") and any(
            culprit.sent is not None
            and culprit.sent < call.ended
            and culprit.model.shares_a_part_with(call.model)
            for culprit in self.culprits
        )


@fault
class FullQueue(Fault):
    """One caller floods a model. A Python part of the model pauses until the queue overflows."""

    def __init__(self, scenario):
        super().__init__(scenario)
        held = scenario.dice.pick("flood", ["of a model that is held", "of any model"])
        models = [each for each in scenario.models if each.has_python() or held == "of any model"]
        self.model = scenario.dice.choice(models)
        self.tasks = [scenario.traffic.flood(self.model, 2 * QUEUE_SIZE)]

    def reaches(self, model):
        return model.shares_a_part_with(self.model)

    async def strike(self, run):
        names = [part.name for part in self.model.parts() if part.is_python]
        # The last calls come once there is room again, where a sequence might wrongly go on.
        [task] = self.tasks
        first = dataclasses.replace(task, calls=task.calls[:-8])
        with run.deployment.holding(names):
            flood = asyncio.create_task(run.perform(first, is_limited=False))
            await until(lambda: first.calls[-1].sent, "the flood to be sent")
            await asyncio.wait([flood], timeout=0.3)
        await flood
        await run.perform(dataclasses.replace(task, calls=task.calls[-8:]), is_limited=False)

    def allows(self, call):
        return self.reaches(call.model) and says(call, "queue is full")
