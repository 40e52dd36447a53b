"""Says how close a GPU's log-probabilities must be to those of float32 arithmetic."""

import json
from pathlib import Path

import families
import numpy as np

GOLDENS = json.loads((Path(__file__).parent.parent / "goldens.json").read_text())
# Products take F16 operands, and keys and values are kept in F16. On the stand-in driver, the most
# sensitive seeded model comes close to these.
MAX_ERROR, MEAN_ERROR = 0.04, 0.005
# A real GPU sums in its own order, and so rounds otherwise.
REAL_GPU_SLACK = 2


def check_close(found, expected, slack=1):
    """Returns the errors in words."""
    assert len(found) == len(expected) > 0
    errors = abs(np.asarray(found) - expected)
    words = f"the largest error is {errors.max():.4f}, and the mean {errors.mean():.4f}"
    assert errors.max() < slack * MAX_ERROR, (
        f"{words}; the largest is at token {errors.argmax() + 1}"
    )
    assert errors.mean() < slack * MEAN_ERROR, words
    return words


def golden(name):
    """Returns a seeded model's prompt, and the log-probabilities that were recorded for it."""
    entry = GOLDENS[name]
    if isinstance(entry, list):
        return families.changed_prompt([]), np.array(entry)
    return families.changed_prompt(entry["changed"]), np.array(entry["logprobs"])
