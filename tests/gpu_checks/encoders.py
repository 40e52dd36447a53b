"""Compares tiny seeded encoders with what sentence-transformers has computed for them."""

import numpy as np
from encoders import ENCODERS, QUERY, TEXTS, write_encoder

from .accuracy import GOLDENS
from .results import check
from .server import ON_GPU, ask, serving

NAMES_ON_STAND_IN = ["mpnet"]
# The largest error, as a share of the largest value.
TOLERANCE = 0.01


def outputs(server, name, texts):
    if "cross" in name:
        body = {"model": name, "query": QUERY, "documents": texts, "truncate": True}
        return ask(server, "beta/relevance", body)["data"]
    return [
        item["embedding"]
        for item in ask(server, "embeddings", {"model": name, "input": texts})["data"]
    ]


def check_encoder(server, name):
    together = outputs(server, name, TEXTS)
    expected = np.array(GOLDENS[name])
    error = abs(together - expected).max() / abs(expected).max()
    assert error < TOLERANCE, f"the largest error is {error:.2%} of the largest value"
    alone = [outputs(server, name, [text])[0] for text in TEXTS]
    assert alone == together, "a text has other results alone than in a batch"
    return f"the largest error is {error:.2%}, and no text depends on its batch"


def run(setup):
    repository = setup.folder / "models"
    names = NAMES_ON_STAND_IN if setup.stand_in else ENCODERS
    for name in names:
        write_encoder(repository / name / "1", name)
    with serving(setup, repository, *ON_GPU) as server:
        for name in names:
            check(name, check_encoder, server, name)
