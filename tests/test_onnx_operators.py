"""Compares the built-in engine with ONNX Runtime, on every operator of its allowlist.

Set DESPINA_OPERATOR_CASES for a longer run, and DESPINA_OPERATOR_SEED for different cases.
"""

import collections
import itertools
import os
import shutil
import warnings
import zlib

import numpy as np
import onnx
import onnxruntime
import pytest
from harness import UNBATCHED, write_model
from onnx.backend.test.case.node import collect_testcases
from onnx_operators import Case, declare, entries
from tritonclient.utils import InferenceServerException

FIX = "despina install onnxruntime"
CASES = int(os.environ.get("DESPINA_OPERATOR_CASES", "10"))
SEED = int(os.environ.get("DESPINA_OPERATOR_SEED", "0"))
MAX_DRAWS = 100 * CASES


class Engine:
    """A server without ONNX Runtime, which loads each model for one request."""

    def __init__(self, server):
        self.server, self.names = server, (f"m{at}" for at in itertools.count())

    def run(self, model, feeds):
        name, client = next(self.names), self.server.grpc
        folder = write_model(self.server.repository, name, model.SerializeToString(), UNBATCHED)
        try:
            client.load_model(name)
            result = client.infer(name, {key: np.atleast_1d(array) for key, array in feeds.items()})
            client.unload_model(name)
        finally:
            shutil.rmtree(folder)
        return [result.as_numpy(output.name) for output in model.graph.output]


@pytest.fixture
def engine(start, without_onnxruntime):
    server = start("--model-control-mode=explicit", "--threads=2", env=without_onnxruntime)
    yield Engine(server)
    assert "panicked" not in server.log()


def difference(answers, expected):
    """Describes how two lists of outputs differ, or returns `None` if only by rounding."""
    for answer, wanted in zip(answers, map(np.atleast_1d, expected), strict=True):
        if (answer.dtype, answer.shape) != (wanted.dtype, wanted.shape):
            return f"{answer.dtype}{answer.shape} for {wanted.dtype}{wanted.shape}"
        tolerance = {"rtol": 1e-3, "atol": 1e-4} if wanted.dtype.kind == "f" else {}
        is_close = np.isclose(answer, wanted, equal_nan=True, **tolerance)
        if not (is_close if tolerance else answer == wanted).all():
            return f"{answer[~is_close][:4]} for {wanted[~is_close][:4]}"
    return None


def reference(model, feeds):
    """Returns ONNX Runtime's outputs, or `None` if it refuses the case.

    The outputs' types are also added to the model's declarations.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        outputs = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    except Exception:  # Its errors have no other base class.
        return None
    for port, output in zip(model.graph.output, outputs, strict=True):
        port.CopyFrom(declare(port.name, output.dtype, [None] * output.ndim))
    return outputs


def compare(engine, entry):
    """Yields each disagreement for one entry of the allowlist.

    It draws cases until each claim of the entry has been seen to hold.
    """
    random = np.random.default_rng([SEED, zlib.crc32(entry.operator.encode())])
    unseen = entry.features()
    for draw in range(MAX_DRAWS):
        if draw >= CASES and not unseen:
            return
        case = Case(entry, random, awkward=draw < CASES and draw % 2 == 1)
        if draw >= CASES and not unseen & case.features():
            continue
        model, feeds = case.model()
        if (expected := reference(model, feeds)) is None:
            continue
        try:
            answers = engine.run(model, feeds)
        except InferenceServerException as error:
            # Only a guard may fail a valid request. Ordinary numbers overflow only in a product.
            may_fail = case.awkward or entry.operator == "ReduceProd"
            is_foreseen = "cannot compute" in str(error) or "an empty constant" in str(error)
            if not (may_fail and is_foreseen and FIX in str(error)):
                yield f"{error} from {case}"
            continue
        if problem := difference(answers, expected):
            yield f"{problem} from {case}"
        unseen -= case.features()
    yield f"{entry.operator} was never compared with {unseen}"


def test_each_entry_of_the_allowlist_agrees_with_onnx_runtime(engine):
    problems = [problem for entry in entries() for problem in compare(engine, entry)]
    assert not problems, "\n".join(problems)


def test_each_of_onnxs_own_cases_is_answered_rightly_or_refused(engine):
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    counts, wrong = collections.Counter(), {}
    for case in cases:
        inputs, expected = ([*map(as_array, side)] for side in case.data_sets[0])
        feeds = {
            port.name: array for port, array in zip(case.model.graph.input, inputs, strict=True)
        }
        try:
            answers = engine.run(case.model, feeds)
        except InferenceServerException as error:
            is_named = FIX in str(error) or "v2 protocol" in str(error) or "no output" in str(error)
            counts["refused"] += 1
            problem = None if is_named else str(error)
        else:
            counts["answered"] += 1
            problem = difference(answers, expected)
        if problem:
            wrong[case.name] = problem
    print(dict(counts))
    assert not wrong
    assert counts["answered"] >= 600


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
