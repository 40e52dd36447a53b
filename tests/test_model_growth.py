"""Ten times the ensembles, steps, models or sequences cost about ten times as much.

Each case returns the CPU time of its work.
"""

import contextlib
import ctypes
import os
import time

import pytest
from harness import UNBATCHED, Server, floats, times, write_model
from pythons import streaming, write_ensemble

EXPLICIT = "--model-control-mode=explicit"
SEQUENCES = """max_batch_size: 0 sequence_batching {
    max_sequence_idle_microseconds: 600000000 oldest { max_candidate_sequences: %d } }"""


def cost(server, work):
    """Returns the CPU time of the work in seconds, including that of threads that have ended."""
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(server.process.pid, ctypes.byref(clock)) == 0
    before = time.clock_gettime(clock.value)
    work()
    return time.clock_gettime(clock.value) - before


def reload_of_a_step(start, repository, scale):
    for at in range(150 * scale):
        write_ensemble(repository, f"e{at}", ["m X > Y"])
    server = start(EXPLICIT, "--load-model=*")
    os.utime(repository / "m/1/model.onnx")
    return cost(server, lambda: server.grpc.load_model("m"))


def steps_of_an_ensemble(start, repository, scale):
    """Measures a chain of steps that is listed backwards and has an output from each step."""
    count = 1500 * scale
    wires = ["X", *(f"t{at}" for at in range(count))]
    steps = [f"m X={wires[at]} > Y={wires[at + 1]}" for at in reversed(range(count))]
    write_ensemble(repository, "e", steps, outputs=" ".join(wires[1:]))
    server = start(EXPLICIT, "--load-model=m")

    def work():
        server.grpc.load_model("e")
        for _ in range(3):
            assert server.grpc.infer("e", {"X": floats(2)}).as_numpy(wires[-1]) == 2

    return cost(server, work)


def models_in_a_repository(start, repository, scale):
    """Measures a repository in which one model in twenty is loaded."""
    for at in range(300 * scale):
        (repository / f"m{at}").symlink_to("m")
    server = start(EXPLICIT, "--load-model=m")
    return cost(server, lambda: [server.grpc.load_model(f"m{at}") for at in range(15 * scale)])


def open_sequences(start, repository, scale):
    write_model(repository, "m", times(1), SEQUENCES % 10_000)
    server = start()
    with streaming(server) as (client, arrival):
        inputs = client.tensors({"X": floats(1)})

        def work():
            for at in range(1000 * scale):
                client.async_stream_infer("m", inputs, sequence_id=at + 1, sequence_start=True)
                assert arrival().as_numpy("Y") == 1

        return cost(server, work)


@pytest.mark.parametrize(
    "case", [reload_of_a_step, steps_of_an_ensemble, models_in_a_repository, open_sequences]
)
def test_ten_times_the_size_costs_far_less_than_a_hundred_times(case, tmp_path):
    costs = []
    for scale in (1, 10):
        repository = tmp_path / str(scale)
        write_model(repository, "m", times(1), UNBATCHED)
        with contextlib.ExitStack() as stack:

            def start(*flags, repository=repository):
                server = Server(tmp_path, repository, ["--threads=1", *flags])
                return stack.enter_context(contextlib.closing(server)).wait_until_listening()

            costs.append(case(start, repository, scale))
    assert costs[1] < 30 * costs[0]
