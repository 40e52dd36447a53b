"""Looks for requests that end or hang the server inside an ONNX engine, and so need a guard.

It serves ONNX's own cases for each operator, with every dimension made variable, and sends each
with empty tensors and extreme numbers. Run it when an engine's version changes:

    ORT_DYLIB_PATH=... target/venv/bin/python tests/onnx_faults.py [OPERATOR...]

Without ONNX Runtime in reach of the server, it tries the built-in engine.
"""

import collections
import contextlib
import itertools
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
from harness import UNBATCHED, Server, write_model
from onnx.backend.test.case.node import collect_testcases
from tritonclient.utils import InferenceServerException

CASES_PER_OPERATOR = 4
MAX_ELEMENTS = 5000
HANG_SECONDS = 20
FLAGS = [
    "--model-control-mode=explicit",
    f"--backend-config=onnxruntime,max-working-bytes={1 << 23}",
]
FLOATS = [0, -1, 1e9, -1e9, 1e-30, np.inf, np.nan]
INTEGERS = [0, -1, 1_000_003, -1_000_003, 2**31 - 1, -(2**31), 2**62, 2**63 - 1, -(2**63)]


def cases():
    """For each operator, a few models and their inputs. A scalar input comes as a list of one."""
    by_operator = collections.defaultdict(list)
    for case in collect_testcases(None):
        graph = case.model.graph
        inputs = case.data_sets[0][0]
        arrays = [np.atleast_1d(it) for it in inputs if isinstance(it, np.ndarray | np.generic)]
        is_plain = all(it.dtype.kind in "fiubO" and 0 < it.size <= MAX_ELEMENTS for it in arrays)
        if len(graph.node) == 1 and arrays and len(arrays) == len(inputs) and is_plain:
            for port in [*graph.input, *graph.output]:
                for dim in port.type.tensor_type.shape.dim:
                    dim.Clear()
            feeds = dict(zip((port.name for port in graph.input), arrays, strict=True))
            by_operator[graph.node[0].op_type].append((case.name, case.model, feeds))
    return {name: all[:: -(len(all) // -CASES_PER_OPERATOR)] for name, all in by_operator.items()}


def resized(array, change):
    return np.resize(array, [change(axis, size) for axis, size in enumerate(array.shape)])


def extremes(array):
    if array.dtype.kind in "iu":
        limits = np.iinfo(array.dtype)
        return [value for value in INTEGERS if limits.min <= value <= limits.max]
    return FLOATS if array.dtype.kind == "f" else []


def mutations(feeds):
    """Yields the inputs that differ from the valid ones."""
    for gone in {size for array in feeds.values() for size in array.shape}:
        yield {
            name: resized(array, lambda _, size, gone=gone: 0 if size == gone else size)
            for name, array in feeds.items()
        }
    for name, array in feeds.items():
        for at, new in itertools.product(range(array.ndim), (0, 1)):
            yield {
                name: resized(array, lambda axis, old, at=at, new=new: new if axis == at else old)
            }
        for value in extremes(array):
            yield {name: np.full_like(array, value)}
            for at in range(array.size) if 1 < array.size <= 4 else ():
                changed = array.copy()
                changed.flat[at] = value
                yield {name: changed}
    signed = [name for name, array in feeds.items() if array.dtype.kind == "i"]
    for first, second in itertools.permutations(signed, 2):
        lowest = np.full_like(feeds[first], np.iinfo(feeds[first].dtype).min)
        yield {first: lowest, second: np.full_like(feeds[second], -1)}


def first_fault(server, name, feeds):
    for change in mutations(feeds):
        try:
            server.grpc.infer(name, feeds | change, client_timeout=HANG_SECONDS)
        except InferenceServerException as error:
            if error.status() == "StatusCode.DEADLINE_EXCEEDED":
                return f"hangs on {change}"
            if error.status() == "StatusCode.UNAVAILABLE" and "max-working" not in str(error):
                return f"ends the server on {change}"
    return None


def main(operators):
    counts = collections.Counter()
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as servers:
        repository = Path(name, "models")
        repository.mkdir()

        def start():
            servers.close()
            server = Server(repository.parent, repository, FLAGS)
            return servers.enter_context(contextlib.closing(server)).wait_until_listening()

        server = start()
        for operator, drawn in cases().items():
            # A loop may rightly take long.
            is_wanted = operator in operators if operators else operator != "Loop"
            for case, model, feeds in drawn if is_wanted else ():
                model.ir_version = min(model.ir_version, onnx.IR_VERSION_2023_5_5)
                write_model(repository, case, model.SerializeToString(), UNBATCHED)
                try:
                    server.grpc.load_model(case)
                except InferenceServerException:
                    counts["not loaded"] += 1
                    continue
                counts["tried"] += 1
                if fault := first_fault(server, case, feeds):
                    counts["faults"] += 1
                    print(case, fault, flush=True)
                    server = start()
                server.grpc.unload_model(case)
    print(dict(counts))
    return 1 if counts["faults"] else 0


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"), np.printoptions(threshold=8, linewidth=200):
        sys.exit(main(sys.argv[1:]))
