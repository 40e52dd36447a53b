"""A load that hangs harms only its own model, can be given up, and has an end."""

import contextlib
import json
import shutil
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import UNBATCHED, WAIT_SECONDS, eventually, floats, json_body, times, write_model
from limits import exceeds
from pythons import ECHO, write_ensemble, write_python

EXPLICIT = "--model-control-mode=explicit"
ON_DEMAND = "--model-control-mode=on-demand"
POLL = ["--model-control-mode=poll", "--repository-poll-secs=1"]
ONE_AT_A_TIME = "--model-load-thread-count=1"


def write_hung(repository, name="hung"):
    """Writes a model whose load hangs unless its config has the word "mended".

    Returns the path of a file that appears once the load hangs.
    """
    mark = repository.parent / f"{name}.begun"
    code = f"""
    def initialize(self, args):
        if "mended" not in args["model_config"]:
            open("{mark}", "a").write("x")
            time.sleep(600)
    {ECHO}
    """
    write_python(repository, name, code)
    return mark


def call(server, model, verb="load", **parameters):
    body = {"parameters": parameters}
    status, answer = server.request("POST", f"/v2/repository/models/{model}/{verb}", body)
    return status, answer.decode()


def tagged(word):
    """Returns a model config, in JSON, that contains the given word."""
    tensor = {"data_type": "TYPE_FP32", "dims": [-1]}
    config = {"input": [{"name": "X", **tensor}], "output": [{"name": "Y", **tensor}]}
    return json.dumps(config | {"backend": "python", "metric_tags": {"state": word}})


@pytest.fixture
def background():
    pool = ThreadPoolExecutor(16)
    yield pool.submit
    pool.shutdown(wait=False)


@pytest.mark.parametrize(("loads", "unloads"), [("hung", "hung"), ("all", "all"), ("all", "hung")])
def test_an_unload_gives_up_a_hung_load(start, repository, background, loads, unloads):
    mark = write_hung(repository)
    write_ensemble(repository, "all", ["hung X > Y"])
    write_model(repository, "other", times(2), UNBATCHED)
    server = start(EXPLICIT)
    waiting = [background(call, server, loads)]
    eventually(mark.exists)
    assert (call(server, "other")[0], server.states("hung")) == (200, {None: "LOADING"})
    assert call(server, unloads, "unload", unload_dependents=True)[0] == 200
    status, answer = waiting[0].result(WAIT_SECONDS)
    assert (status != 200, "LOADING" in server.states("hung").values()) == (True, False), answer
    assert "unloaded" in answer or loads != unloads
    assert server.grpc.y("other", floats(1)) == [2]


def test_a_hung_load_begins_again_when_its_files_change_or_are_sent(start, repository, background):
    marks = [write_hung(repository, name) for name in ("edited", "sent")]
    server = start(EXPLICIT)
    edited, replaced = (background(call, server, name) for name in ("edited", "sent"))
    eventually(lambda: all(mark.exists() for mark in marks))
    write_python(repository, "edited")
    assert call(server, "sent", config=tagged("mended"))[0] == 200
    assert replaced.result(WAIT_SECONDS)[0] == 200
    assert edited.result(WAIT_SECONDS)[0] == 200
    assert [server.grpc.y(name, floats(3)) for name in ("edited", "sent")] == [3, 3]


def test_no_caller_fails_because_a_later_call_replaces_its_load(start, repository, background):
    marks = {name: repository.parent / f"{name}.begun" for name in ("again", "broken", "step")}
    for name, mark in marks.items():
        code = f"""
        def initialize(self, args):
            assert "faulty" not in args["model_config"]
            if not os.path.exists("{mark}"):
                open("{mark}", "w").close()
                time.sleep(600)
        """
        write_python(repository, name, textwrap.dedent(code) + textwrap.dedent(ECHO))
    write_ensemble(repository, "all", ["step X > Y"])
    marks["asked"] = write_hung(repository, "asked")
    server = start(ON_DEMAND)
    calls = [background(call, server, name) for name in ("again", "broken", "all")]
    calls.append(background(server.post, "asked", json_body([1])))
    eventually(lambda: all(mark.exists() for mark in marks.values()))
    faulty = background(call, server, "broken", config=tagged("faulty"))
    for name in ("again", "step", "asked"):
        calls.append(background(call, server, name, config=tagged("mended")))
    calls.append(background(call, server, "again"))
    assert [call.result(WAIT_SECONDS)[0] for call in calls] == [200] * 8
    assert "AssertionError" in faulty.result(WAIT_SECONDS)[1]
    assert [server.grpc.y(name, floats(3)) for name in ("again", "broken", "all")] == [3, 3, 3]


@pytest.mark.parametrize("flags", [[ON_DEMAND], POLL], ids=["on-demand", "poll"])
def test_a_line_of_hung_loads_does_not_hold_up_a_later_one(start, repository, flags):
    server = start(*flags, ONE_AT_A_TIME)
    marks = [write_hung(repository, f"hung{at}") for at in range(20)]
    if ON_DEMAND in flags:
        _waiting = [server.grpc.submit(mark.stem, {"X": floats(1)}) for mark in marks]
    eventually(lambda: any(mark.exists() for mark in marks))
    write_model(repository, "other", times(2), UNBATCHED)
    eventually(lambda: server.post("other", json_body([1]))[0] == 200)
    assert sum(mark.exists() for mark in marks) < 10


def test_a_poll_goes_on_around_hung_loads_and_follows_their_files(start, repository):
    server = start(*POLL)
    marks = [write_hung(repository, name) for name in ("deleted", "hung")]
    write_ensemble(repository, "whole", ["hung X > Y"])
    eventually(lambda: all(mark.exists() for mark in marks))
    write_model(repository, "other", times(2), UNBATCHED)
    eventually(lambda: server.grpc.is_model_ready("other"))
    shutil.rmtree(repository / "deleted")
    write_python(repository, "hung")
    eventually(lambda: server.grpc.is_model_ready("whole") and not server.states("deleted"))


def test_a_start_that_hangs_goes_on_once_the_file_is_mended(start, repository):
    mark = write_hung(repository)
    write_ensemble(repository, "all", ["hung X > Y"])
    server = start(wait=False)
    eventually(mark.exists)
    write_python(repository, "hung")
    eventually(lambda: "\nMetrics " in server.log() or server.process.poll() is not None)
    assert server.wait_until_listening().grpc.y("all", floats(3)) == 3


def test_a_hung_load_on_demand_keeps_no_other_model_waiting(start, repository):
    mark = write_hung(repository)
    write_model(repository, "other", times(2), UNBATCHED)
    server = start(ON_DEMAND, ONE_AT_A_TIME)
    waiting = server.grpc.submit("hung", {"X": floats(1)})
    eventually(mark.exists)
    assert server.post("other", json_body([1]))[0] == 200
    server.process.terminate()
    assert "UNAVAILABLE" in str(waiting.exception(WAIT_SECONDS))
    assert server.process.wait(WAIT_SECONDS) == 0


@exceeds("Time for a load")
def test_a_load_ends_at_its_time_limit(start, repository):
    write_hung(repository)
    write_ensemble(repository, "all", ["hung X > Y"])
    limit = "--model-load-timeout-secs=1"
    failed = start(limit, wait=False)
    server = start(limit, ON_DEMAND, "--load-model=hung", "--exit-on-error=false")
    assert not server.http.is_server_ready()
    for status, answer in [call(server, "hung"), server.post("all", json_body([1]))]:
        assert (status, "raise --model-load-timeout-secs" in str(answer)) == (503, True)
    assert (failed.process.wait(WAIT_SECONDS), "did not end in 1s" in failed.log()) == (1, True)


def test_a_slow_load_that_writes_into_its_own_folder_is_not_given_up(start, repository):
    code = f"""
    def initialize(self, args):
        for name in ("weights.bin", "new.py"):
            open(f"{{pb.get_model_dir()}}/{{name}}", "a").write("#")
        time.sleep(1.5)
    {ECHO}
    """
    weights = write_python(repository, "m", code) / "1/weights.bin"
    weights.touch()
    assert (start().grpc.y("m", floats(1)), weights.read_text()) == ([1], "#")


def test_waiting_load_calls_hold_no_threads_and_share_a_load(start, repository, tmp_path):
    code = f"""
    def initialize(self, args):
        open("{tmp_path}/starts", "a").write("x")
        wait_for("{tmp_path}/go")
        1 / 0
    """
    write_python(repository, "slow", code)
    write_model(repository, "other", times(2), UNBATCHED)
    server = start(EXPLICIT, "--threads=1")
    before = server.resources()["threads"]
    connections = []
    for _ in range(200):
        connections.append(server.cleanup.enter_context(contextlib.closing(server.connect())))
        connections[-1].request("POST", "/v2/repository/models/slow/load", b"{}")
    eventually((tmp_path / "go.waiting").exists)
    assert call(server, "other")[0] == 200
    assert server.post("other", json_body([1] * 50_000))[0] == 200
    assert server.states("slow") == {None: "LOADING"}
    assert server.resources()["threads"] < before + 30
    (tmp_path / "go").touch()
    assert {connection.getresponse().status for connection in connections} == {500}
    assert len((tmp_path / "starts").read_text()) <= 2


@exceeds("Configs and files of the load calls")
def test_what_waiting_load_calls_have_sent_is_bounded(start, repository, background):
    mark = write_hung(repository)
    server = start(EXPLICIT, "--max-queue-bytes=1000", "--threads=1")
    background(call, server, "hung")
    eventually(mark.exists)
    # Whichever of these runs first hangs too, so two of them wait together.
    config = {"backend": "python", "input": [{"name": "X", "data_type": "TYPE_FP32", "dims": [1]}]}
    config["output"] = config["input"]
    sent = [json.dumps(config) + " " * count for count in range(600, 606)]
    calls = [background(call, server, "hung", config=text) for text in sent]
    eventually(
        lambda: any("--max-queue-bytes" in call.result()[1] for call in calls if call.done())
    )
    assert {call.result()[0] for call in calls if call.done()} == {503}
    server.close()
