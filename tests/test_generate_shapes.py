"""Tests the tensor shapes that /generate infers from nested JSON arrays."""

import json

import pytest
from pythons import write_python

SHAPE = "def answer(self, request): return report(read(request).shape)"


def populate(repository):
    for name, dims in {"free": "-1", "fixed": "4", "grid": "-1,-1"}.items():
        write_python(repository, name, SHAPE, "max_batch_size: 4", f"X:FP32:{dims}", "JSON")


@pytest.mark.parametrize(
    ("model", "given", "shape"),
    [
        ("free", [1, 2, 3, 4], [1, 4]),
        ("free", [[1, 2], [3, 4]], [2, 2]),
        ("free", [[1], [2]], [2, 1]),
        ("free", [[[1, 2]]], [1, 2]),
        ("free", [[1, 2], [3]], None),
        ("free", [[[1, 2], [3, 4]], [[5, 6], [7, 8]]], None),
        ("fixed", [1, 2, 3, 4] * 2, [2, 4]),
        ("fixed", [[1, 2], [3, 4]], None),
        ("grid", [[1, 2, 3], [4, 5, 6]], [1, 2, 3]),
    ],
)
def test_rows_are_kept_or_the_request_is_refused(server, model, given, shape):
    status, answer = server.call(f"/v2/models/{model}/generate", {"X": given})
    assert (json.loads(answer["JSON"]) if status == 200 else status) == (shape or 400)
