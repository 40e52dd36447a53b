"""The model.py of each Python model. The test steers it through files in a folder of signals.

hold-X   While it exists, the request whose id is X waits, or every request if X is the model.
held-X   The model makes it when it begins to wait.
fail-X   The request gets an error of its own.
raise-X  `execute` raises an exception that quotes the request.
ran      The model adds the id of each request that it runs.
pid-M-N  Process N is a worker of model M.
"""

import os
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb

# A line that is added to each copy of this file fills these in.
SETTINGS = {}
START = 1


def signal(*words):
    return Path(SETTINGS["signals"], "-".join(map(str, words)))


def read(request, name):
    return pb.get_input_tensor_by_name(request, name).as_numpy()


def respond(**arrays):
    return pb.InferenceResponse([pb.Tensor(name, np.float32(y)) for name, y in arrays.items()])


def obey(request):
    """Follows the signals that act before a request runs."""
    name = request.request_id()
    with signal("ran").open("a") as ran:
        ran.write(f"{name}\n")
    for subject in (name, SETTINGS["name"]):
        while signal("hold", subject).exists():
            signal("held", subject).touch()
            time.sleep(0.003)
    if signal("raise", name).exists():
        raise ValueError(f"cannot digest <{name}>")


def own_error(request):
    name = request.request_id()
    if signal("fail", name).exists():
        return pb.InferenceResponse(error=pb.TritonError(f"will not answer <{name}>"))
    return None


class TritonPythonModel:
    def initialize(self, args):
        self.stamp = np.float32(SETTINGS["stamp"])
        self.memories = {}
        signal("pid", SETTINGS["name"], os.getpid()).touch()

    def execute(self, requests):
        if SETTINGS["behaviour"] != "repeat":
            return [self.answer(request) for request in requests]
        for request in requests:
            obey(request)
            sender = request.get_response_sender()
            if not (error := own_error(request)):
                self.repeat(request, sender)
            sender.send(error, pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        return None

    def answer(self, request):
        obey(request)
        response = getattr(self, SETTINGS["behaviour"])(request)
        # The step has run even if its answer is an error, so state that the model keeps has it.
        return own_error(request) or response

    def add(self, request):
        x = read(request, "X")
        # Uneven times let one instance overtake another.
        time.sleep(0.002 * (int(x[0, 0]) % 2))
        # A model may cut its work short for a caller who has gone.
        return respond(Y=0 * x if request.is_cancelled() else x + self.stamp)

    def repeat(self, request, sender):
        x = read(request, "X")
        # Without the prime, two earlier steps that double would always leave the same count.
        for at in range(int(x[0, 0]) % 101 % 4):
            sender.send(respond(Y=x + self.stamp + at))
            time.sleep(0.001)

    def delegate(self, request):
        response = pb.InferenceRequest(
            model_name=SETTINGS["target"],
            request_id=request.request_id(),
            correlation_id=request.correlation_id(),
            flags=request.flags(),
            inputs=[pb.get_input_tensor_by_name(request, "X")],
            requested_output_names=["Y"],
        ).exec()
        if response.has_error():
            return pb.InferenceResponse(error=response.error())
        return respond(Y=pb.get_output_tensor_by_name(response, "Y").as_numpy() + self.stamp)

    def remember(self, x, past):
        memory = np.concatenate([x[:, :1], past[:, :-1]], axis=1)
        return memory, np.concatenate([memory, x[:, -1:]], axis=1) + self.stamp

    def implicit_state(self, request):
        memory, y = self.remember(read(request, "X"), read(request, "PAST"))
        return respond(Y=y, NEXT=memory)

    def own_state(self, request):
        x = read(request, "X")
        if not read(request, "READY").item():
            return respond(Y=x)
        sequence = request.correlation_id()
        if request.flags() & START or sequence not in self.memories:
            self.memories[sequence] = 0 * x[:, 1:]
        self.memories[sequence], y = self.remember(x, self.memories[sequence])
        return respond(Y=y)
