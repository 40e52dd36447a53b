"""A reload that changes only `instance_group` keeps the Python instances that remain."""

import pytest
from harness import WAIT_SECONDS, eventually, floats
from pythons import reported, workers, write_python
from test_reloads import EXPLICIT, SEQUENCES, START, Model, add, instances
from tritonclient.utils import InferenceServerException


@pytest.mark.parametrize("scheduling", ["", "dynamic_batching { preserve_ordering: true }"])
def test_the_instances_that_remain_are_not_started_again(start, repository, tmp_path, scheduling):
    model = Model(repository, scheduling + instances(1))
    server = start(*EXPLICIT)
    (first,) = workers(server)
    model.reload(server, scheduling + instances(3))
    assert (first in workers(server), len(workers(server))) == (True, 3)
    calls = []
    for count in (1, 2, 3):
        calls.append(server.grpc.submit("m", {"X": floats(-1)}))
        eventually(lambda count=count: len(list(tmp_path.glob("holds-*"))) == count)
    model.reload(server, scheduling + instances(1))
    (tmp_path / "go").touch()
    assert len({reported(call.result(WAIT_SECONDS))[0] for call in calls}) == 3
    eventually(lambda: workers(server) == [first])
    assert (add(server, 0)[0], server.grpc.is_model_ready("m")) == (first, True)


def test_a_new_instance_that_fails_changes_nothing(start, repository, tmp_path):
    model = Model(repository, SEQUENCES + instances(1))
    server = start(*EXPLICIT)
    pid, _ = add(server, 1, **START)
    (tmp_path / "broken").touch()
    with pytest.raises(InferenceServerException, match="AssertionError"):
        model.reload(server, SEQUENCES + instances(2))
    assert server.http.get_model_config("m")["instance_group"][0]["count"] == 1
    assert add(server, 1) == [pid, 2]
    eventually(lambda: workers(server) == [pid])


def test_a_model_that_is_left_with_one_instance_cannot_call_itself(start, repository):
    code = """
    def answer(self, request):
        return call("m", read(request) - 1).exec() if read(request) else respond(Y=read(request))
    """
    config = write_python(repository, "m", code, instances(1)) / "config.pbtxt"
    server = start(*EXPLICIT)
    one = config.read_text()
    config.write_text(one.replace("count: 1", "count: 2"))
    server.grpc.load_model("m")
    assert server.grpc.y("m", floats(1)) == 0
    config.write_text(one)
    server.grpc.load_model("m")
    eventually(lambda: len(workers(server)) == 1)
    with pytest.raises(InferenceServerException, match="cannot call itself"):
        server.grpc.y("m", floats(1), client_timeout=WAIT_SECONDS)
