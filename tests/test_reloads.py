"""A reload keeps each version, instance and sequence that the change does not concern."""

import json
import os
import shutil

import pytest
from harness import UNBATCHED, WAIT_SECONDS, eventually, floats, times, write_model
from pythons import parameter, reported, workers, write_ensemble, write_python
from tritonclient.utils import InferenceServerException

EXPLICIT = ["--model-control-mode=explicit", "--load-model=*"]
POLL = ["--model-control-mode=poll", "--repository-poll-secs=1"]
SEQUENCES = "sequence_batching { max_sequence_idle_microseconds: 600000000 }\n"
ALL = "version_policy { all {} }\n"
START, END = {"sequence_start": True}, {"sequence_end": True}
# This model answers with its process id and its sequence's sum so far. A negative X waits for a
# file.
SUM = """
def initialize(self, args):
    self.sums, self.outside = {}, args["model_repository"] + "/../.."
    assert not os.path.exists(self.outside + "/broken")
def answer(self, request):
    x, key = read(request).item(), request.correlation_id()
    if x < 0:
        open(f"{self.outside}/holds-{os.getpid()}", "w").close()
        wait_for(self.outside + "/go")
    self.sums[key] = x + (0 if request.flags() & 1 else self.sums.get(key, 0))
    return report([os.getpid(), self.sums[key]])
"""


class Model:
    def __init__(self, repository, config, name="m"):
        self.name = name
        self.folder = write_python(repository, name, SUM, "", outputs="JSON")
        self.tensors = (self.folder / "config.pbtxt").read_text()
        self.configure(config)

    def configure(self, config):
        (self.folder / "config.pbtxt").write_text(self.tensors + config)

    def reload(self, server, config):
        self.configure(config)
        server.grpc.load_model(self.name)


def instances(count):
    return f"instance_group {{ count: {count} kind: KIND_CPU }}\n"


def add(server, key, x=1, model="m", **options):
    call = server.grpc.submit(model, {"X": floats(x)}, sequence_id=key, **options)
    return reported(call.result(WAIT_SECONDS))


def test_an_edit_that_changes_no_meaning_reloads_nothing(start, repository):
    model = Model(repository, SEQUENCES)
    called, polling = start(*EXPLICIT), start(*POLL)
    pids = [add(server, 1, **START)[0] for server in (called, polling)]
    (model.folder / ".config.pbtxt.swp").write_text("an editor's")
    model.reload(called, f'# A comment.\nname: "m"\n{SEQUENCES} version_policy {{ all {{}} }}')
    eventually(lambda: "all" in polling.http.get_model_config("m")["version_policy"])
    os.utime(model.folder / "config.pbtxt")
    called.grpc.load_model("m")
    called.grpc.load_model("m", config=json.dumps(called.http.get_model_config("m")))
    assert [add(server, 1) for server in (called, polling)] == [[pid, 2] for pid in pids]
    assert called.states("m") == {"1": "READY"}

    model.reload(called, SEQUENCES + parameter("meaning", "other"))
    with pytest.raises(InferenceServerException, match="not open"):
        add(called, 1)
    assert add(called, 1, **START)[0] != pids[0]


def test_documentation_reloads_only_a_model_that_could_read_it(start, repository):
    labelled = UNBATCHED + 'output { name: "Y" label_filename: "README.md" }'
    write_model(repository, "plain", times(2), UNBATCHED)
    (write_model(repository, "labelled", times(2), labelled) / "README.md").write_text("old")
    write_python(repository, "code")
    server = start(*EXPLICIT)
    names = ["plain", "labelled", "code"]
    for name in names:
        (repository / name / "README.md").write_text("new")
        server.grpc.load_model(name)
    assert [server.log().count(f"loaded model '{name}'") for name in names] == [1, 2, 2]


def test_other_versions_stay_as_versions_come_and_go(start, repository):
    two_slots = SEQUENCES.replace("}", "oldest { max_candidate_sequences: 2 } }")
    model = Model(repository, two_slots + ALL)
    server = start(*EXPLICIT)
    pid, _ = add(server, 1, model_version="1", **START)
    add(server, 2, **START)
    for version in "23":
        shutil.copytree(model.folder / "1", model.folder / version)
    server.grpc.load_model("m")
    with pytest.raises(InferenceServerException, match="not open"):
        add(server, 2)
    model.reload(server, two_slots + "version_policy { specific { versions: [1, 2] } }")
    shutil.rmtree(model.folder / "2")
    server.grpc.load_model("m")
    assert add(server, 1, model_version="1") == [pid, 2]
    assert server.statistics("m")["inference_count"] == 3
    # The step named no version, so the version that holds the sequence's state has missed it.
    with pytest.raises(InferenceServerException, match="not open"):
        add(server, 2)
    eventually(lambda: workers(server) == [pid])


def test_sequences_outlast_changes_to_the_instances(start, repository):
    model = Model(repository, SEQUENCES + instances(2))
    server = start(*EXPLICIT)
    pids = {key: add(server, key, **START)[0] for key in (1, 2)}
    backlogged = server.grpc.submit("m", {"X": floats(1)}, sequence_id=3, **START)
    eventually(lambda: server.pending("m") == 1)
    model.reload(server, SEQUENCES + instances(3))
    pids[3] = reported(backlogged.result(WAIT_SECONDS))[0]
    model.reload(server, SEQUENCES + instances(1))
    assert server.http.get_model_config("m")["instance_group"][0]["count"] == 1
    assert {key: add(server, key, **END) for key in pids} == {k: [v, 2] for k, v in pids.items()}
    eventually(lambda: len(workers(server)) == 1)
    assert [add(server, 4, **START)[0]] == workers(server)
    assert server.states("m") == {"1": "READY"}
    server.grpc.unload_model("m")
    eventually(lambda: server.states("m") == {"1": "UNAVAILABLE"} and not workers(server))


def test_implicit_state_outlasts_a_change_to_an_onnx_models_instances(start, repository):
    text = "(float[1] X, float[1] S) => (float[1] Y, float[1] T) { Y = Add(X, S) T = Identity(Y) }"
    config = """input { name: "X" } output { name: "Y" } sequence_batching {
        max_sequence_idle_microseconds: 600000000
        state { input_name: "S" output_name: "T" data_type: TYPE_FP32 dims: 1 } }"""
    write_model(repository, "m", text, config + instances(1))
    server = start(*EXPLICIT)
    assert server.grpc.y("m", floats(1), sequence_id=1, **START) == 1
    for total, count in enumerate([3, 2, 1], 2):
        (repository / "m/config.pbtxt").write_text(config + instances(count))
        server.grpc.load_model("m")
        assert server.grpc.y("m", floats(1), sequence_id=1) == total
        assert server.grpc.y("m", floats(7), sequence_id=2, **START, **END) == 7


def test_a_change_to_an_ensemble_or_one_step_keeps_the_sequences_in_the_others(start, repository):
    model = Model(repository, SEQUENCES)
    write_python(repository, "first")
    write_ensemble(repository, "all", ["first X > Y", "m X=Y > JSON"], outputs="JSON")
    server = start(*EXPLICIT)
    pid, _ = add(server, 1, model="all", **START)
    write_python(repository, "first", "def answer(self, it): return respond(Y=10 * read(it))")
    server.grpc.load_model("first")
    assert add(server, 1, model="all") == [pid, 11]
    model.configure(SEQUENCES + instances(2))
    write_ensemble(repository, "all", ["m X > JSON"], outputs="JSON")
    server.grpc.load_model("all")
    assert add(server, 1, model="all") == [pid, 12]
