"""Tests decoupled Python models whose callers leave, or do not read their responses."""

import contextlib
import queue
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import WAIT_SECONDS, eventually, floats, message
from limits import exceeds
from pythons import DECOUPLED, arenas, reported, streaming, write_python
from tritonclient.utils import InferenceServerException

# This model answers each request once, and ends only the requests whose input is 0.
KEEPS = """
kept = []
def execute(self, requests):
    for request in requests:
        self.kept.append(request.get_response_sender())
        self.kept[-1].send(respond(Y=read(request)), 0 if read(request)[0] else FINAL)
"""
# X is the number of responses and the floats in each. `sent` gets a byte for each response.
FLOODS = """
def flood(self, request):
    count, size = map(int, read(request))
    sender = request.get_response_sender()
    with open(pb.get_model_dir() + "/sent", "ab", buffering=0) as sent:
        for at in range(count):
            sender.send(respond(Y=np.full(size, at, np.float32)))
            sent.write(b".")
    sender.send(flags=FINAL)
"""
THREADS = {
    "execute": "def execute(self, requests): self.flood(*requests)",
    "loop": "async def execute(self, requests): self.flood(*requests)",
    "pool": """
import concurrent.futures
pool = concurrent.futures.ThreadPoolExecutor(1)
def execute(self, requests): self.pool.submit(self.flood, *requests)
""",
    "standing": """
def initialize(self, args):
    self.work = __import__("queue").Queue()
    threading.Thread(target=lambda: [*map(self.flood, iter(self.work.get, 0))]).start()
def execute(self, requests): self.work.put(*requests)
""",
}
MEBIBYTE = 1 << 18


@contextlib.contextmanager
def unread(server, model, x):
    """Opens a stream with one request. Nothing reads the stream until the test iterates over it."""
    requests = queue.Queue()
    requests.put(message(model, {"X": x}))
    call = server.client("grpc").inner._client_stub.ModelStreamInfer(
        iter(requests.get, None), timeout=2 * WAIT_SECONDS
    )
    try:
        yield call
    finally:
        requests.put(None)
        call.cancel()


def read_all(call):
    """Returns the first float of each response, and the error that ended the stream."""
    values = []
    for answer in call:
        if answer.error_message:
            return values, answer.error_message
        if answer.infer_response.parameters["triton_final_response"].bool_param:
            break
        values.append(np.frombuffer(answer.infer_response.raw_output_contents[0], np.float32)[0])
    return values, None


def write_flood(repository, thread):
    """Writes a model that floods its caller. Returns a function that counts the responses sent."""
    sent = write_python(repository, "m", FLOODS + THREADS[thread], DECOUPLED) / "1/sent"
    sent.touch()
    return lambda: sent.stat().st_size


def first_values(call, count):
    contents = (next(call).infer_response.raw_output_contents[0] for _ in range(count))
    return [np.frombuffer(content, np.float32)[0] for content in contents]


@exceeds("An instance's open decoupled requests")
def test_only_callers_who_are_still_there_take_an_instances_places(start, repository):
    write_python(repository, "m", KEEPS, DECOUPLED)
    server = start("--max-queue-size=2")
    for _ in range(3):
        with ThreadPoolExecutor() as pool:
            with streaming(server) as (client, arrival):
                for _ in range(2):
                    client.async_stream_infer("m", client.tensors({"X": floats(1)}))
                    assert arrival().as_numpy("Y") == 1
                third = pool.submit(server.stream, "m", {"X": floats(0)})
                eventually(lambda: server.pending("m") == 1)
            assert third.result() == [{"Y": [0]}]
    assert server.metric("request_failure", "m", 'reason="CANCELED"') == 6


@exceeds("Steps of sequences that an instance keeps")
def test_a_step_whose_caller_has_gone_takes_no_place_and_is_not_kept_for_ever(start, repository):
    batching = "sequence_batching { max_sequence_idle_microseconds: 600000000 oldest {"
    write_python(repository, "m", KEEPS, f"{DECOUPLED} {batching} max_candidate_sequences: 9 }} }}")
    server = start("--max-queue-size=600")
    for sequence in (1, 2):
        with streaming(server) as (client, arrival):
            for at in range(520):
                inputs = client.tensors({"X": floats(1)})
                client.async_stream_infer("m", inputs, sequence_id=sequence, sequence_start=not at)
                assert arrival().as_numpy("Y") == 1
    eventually(lambda: server.metric("request_failure", "m", 'reason="CANCELED"') == 1040 - 1024)


@exceeds("Responses that a decoupled model sends ahead of their reader", megabytes=400)
@pytest.mark.parametrize("thread", THREADS)
def test_an_unread_stream_holds_up_no_other_and_gives_all_that_it_held(start, repository, thread):
    write_flood(repository, thread)
    server = start()
    before = server.resources()["megabytes"]
    with unread(server, "m", floats(400, MEBIBYTE)) as call:
        assert first_values(call, 1) == [0]
        assert server.stream("m", {"X": floats(1, 1)}, enable_empty_final_response=True)[0] == {
            "Y": [0]
        }
        assert sum(arenas(server)) < 16
        assert server.resources()["megabytes"] - before < 256 + 48
        values, error = read_all(call)
    assert values == list(range(1, len(values) + 1))
    assert (len(values) >= 250, "read faster" in error) == (True, True)


@exceeds("Responses that a decoupled model sends ahead of their reader", megabytes=400)
@pytest.mark.parametrize("thread", ["execute", "loop"])
def test_a_stream_that_holds_up_nothing_waits_at_its_limit_and_loses_nothing(
    start, repository, thread
):
    sent = write_flood(repository, thread)
    server = start()
    with unread(server, "m", floats(450, MEBIBYTE)) as call:
        eventually(lambda: sent() >= 250)
        assert first_values(call, 450) == list(range(450))


@exceeds("Responses that a decoupled model sends ahead of their reader", megabytes=1400)
def test_a_models_unread_streams_have_a_limit_together_even_once_they_have_ended(start, repository):
    code = """
    def answer(self, request):
        streams = [call("m", read(request)).exec(decoupled=True) for _ in range(6)]
        list(call("m", np.float32([0, 0])).exec(decoupled=True))
        return report([sum(len(it.output_tensors()) for it in stream) for stream in streams])
    """
    write_flood(repository, "execute")
    write_python(repository, "reader", code, outputs="JSON")
    result = start().grpc.infer("reader", {"X": floats(200, MEBIBYTE)}, client_timeout=WAIT_SECONDS)
    *whole, cut = reported(result)
    assert (whole, 4 <= cut < 60) == ([200] * 5, True)


@exceeds("A request's unread responses", megabytes=500)
def test_many_threads_that_share_an_unread_stream_wait_and_lose_nothing(start, repository):
    threads = """
def execute(self, requests): threading.Thread(target=self.flood, args=requests).start()
"""
    sent = write_python(repository, "m", FLOODS + threads, DECOUPLED) / "1/sent"
    sent.touch()
    server = start()
    requests = [message("m", {"X": floats(24, MEBIBYTE // 16)})] * 500
    call = server.client("grpc").inner._client_stub.ModelStreamInfer(
        iter(requests), timeout=2 * WAIT_SECONDS
    )
    eventually(lambda: sent.stat().st_size >= 128 * 16)
    # The senders get time to pass the limit, which they must not use.
    time.sleep(2)
    assert sent.stat().st_size < 256 * 16
    assert [answer.error_message for answer in call] == [""] * (500 * 24)


@exceeds("Responses that a decoupled model sends ahead of their reader", megabytes=400)
def test_a_caller_that_reads_in_slow_bursts_is_not_taken_to_have_stopped(start, repository):
    sent = write_flood(repository, "execute")
    server = start()
    with ThreadPoolExecutor() as pool, unread(server, "m", floats(400, MEBIBYTE)) as call:
        eventually(lambda: sent() >= 250)
        time.sleep(4)
        values = first_values(call, 32)
        inputs = {"X": floats(1, 1)}
        other = pool.submit(server.stream, "m", inputs, enable_empty_final_response=True)
        # This is longer than a caller may pause who has not been seen to read slowly.
        time.sleep(3)
        assert values + first_values(call, 400 - 32) == list(range(400))
        assert other.result()[0] == {"Y": [0]}


def test_a_stream_that_is_slow_to_begin_does_not_stop_its_callers_event_loop(
    start, repository, tmp_path
):
    slow = f"""
    def execute(self, requests):
        threading.Thread(target=self.later, args=requests).start()
    def later(self, request):
        wait_for("{tmp_path}/go") if read(request)[0] else None
        request.get_response_sender().send(respond(Y=read(request)), FINAL)
    """
    caller = """
    async def execute(self, requests):
        for response in await call("slow", read(requests[0])).async_exec(decoupled=True):
            requests[0].get_response_sender().send(response, FINAL)
    """
    write_python(repository, "slow", slow, DECOUPLED)
    write_python(repository, "m", caller, DECOUPLED)
    server = start()
    with ThreadPoolExecutor() as pool:
        held = pool.submit(server.stream, "m", {"X": floats(1)})
        eventually((tmp_path / "go.waiting").exists)
        try:
            assert server.stream("m", {"X": floats(0)}) == [{"Y": [0]}]
        finally:
            (tmp_path / "go").touch()
        assert held.result() == [{"Y": [1]}]


def test_a_stream_that_is_no_longer_awaited_is_cancelled(start, repository):
    caller = """
    async def execute(self, requests):
        stream = call("silent", read(requests[0])).async_exec(decoupled=True)
        await asyncio.wait_for(stream, 0.01)
    """
    silent = "kept = []\ndef execute(self, requests): self.kept += requests"
    write_python(repository, "silent", silent, DECOUPLED)
    write_python(repository, "m", caller)
    server = start()
    with pytest.raises(InferenceServerException, match="TimeoutError"):
        server.grpc.y("m", floats(1), client_timeout=WAIT_SECONDS)
    eventually(lambda: server.metric("request_failure", "silent", 'reason="CANCELED"') == 1)
