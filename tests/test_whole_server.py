"""Runs the fixed seeds of the whole-server test, and checks that the test can detect a fault."""

import pytest
from whole_server.judge import judge, sequences
from whole_server.reach import missing_features
from whole_server.report import describe
from whole_server.scenario import Scenario
from whole_server.seed import play
from whole_server.tensor_model import TensorModel

# `python tests/whole_server --choose` prints these seeds.
COVERING_SEEDS = [1, 12, 23, 66, 108, 116, 133, 224, 322, 351]
# The other seeds bring the time to about two minutes.
SEEDS = sorted({*range(1, 8), *COVERING_SEEDS})


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """played(seed) returns a run and its failures, and plays each seed only once."""
    outcomes = {}

    def played(seed):
        if seed not in outcomes:
            outcomes[seed] = play(seed, tmp_path_factory.mktemp(f"seed{seed}-"))
        return outcomes[seed]

    return played


@pytest.mark.parametrize("seed", SEEDS)
def test_each_request_gets_its_answer_or_an_allowed_error(played, seed):
    run, failures = played(seed)
    if failures:
        pytest.fail(describe(run, failures), pytrace=False)


def test_the_fixed_seeds_draw_every_feature():
    assert not missing_features(SEEDS), "set COVERING_SEEDS from `tests/whole_server --choose`"


def test_a_seed_always_draws_the_same():
    def drawn():
        scenario = Scenario(SEEDS[0])
        calls = [call for each in scenario.rounds for call in each.calls()]
        configs = [model.config for model in scenario.models]
        return configs, [(call.key, call.route, call.question.summary) for call in calls]

    assert drawn() == drawn()


def calm_calls(run, is_wanted):
    """Returns answered calls with different questions, from one task of the first round."""
    for task in run.scenario.rounds[0].tasks():
        calls = sequences(task)[0] if task.calls[0].step else task.calls
        calls = list({call.question.summary: call for call in calls if call.responses}.values())
        if len(calls) > 1 and is_wanted(calls[0].model):
            return calls
    raise AssertionError("the seed has no such task")


def is_plain(model):
    return isinstance(model, TensorModel) and not model.is_stateful


@pytest.mark.parametrize(
    ("verdict", "is_wanted", "forge"),
    [
        ("a wrong answer", is_plain, lambda call, other: {"responses": other.responses}),
        ("a wrong answer", is_plain, lambda call, other: {"responses": 2 * call.responses}),
        ("a wrong answer", is_plain, lambda call, other: {"responses": []}),
        ("a wrong version", is_plain, lambda call, other: {"reported_versions": {7}}),
        ("an error that nothing allows", is_plain, lambda call, other: {"error": "queue is full"}),
        ("a request that did not end in time", is_plain, lambda call, other: {"ended": 9999}),
        (
            "a wrong step of a sequence",
            lambda model: model.is_stateful,
            lambda call, other: {"responses": other.responses},
        ),
    ],
)
def test_a_forged_record_is_found(played, monkeypatch, verdict, is_wanted, forge):
    run, _ = played(SEEDS[0])
    other, call, *_ = calm_calls(run, is_wanted)
    for field, value in forge(call, other).items():
        monkeypatch.setattr(call, field, value)
    failures = [failure for failure in judge(run) if failure.call is call]
    assert verdict in [failure.verdict for failure in failures]
    report = describe(run, failures)
    for part in (f"Seed {SEEDS[0]} ", call.model.config.split("\n")[0], f" {call.id} "):
        assert part in report
