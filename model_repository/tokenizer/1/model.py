"""BERT's uncased WordPiece. It is written out so that the example needs only NumPy."""

from __future__ import annotations

import json
import string
import unicodedata
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

MAX_TOKENS, MAX_WORD = 256, 100


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        description = json.loads(Path(args["file:tokenizer.json"]).read_bytes())
        self.ids: dict[str, int] = description["model"]["vocab"]

    def execute(
        self, requests: list[pb_utils.InferenceRequest]
    ) -> list[pb_utils.InferenceResponse]:
        return [self.answer(request.inputs()[0]) for request in requests]

    def answer(self, texts: pb_utils.Tensor) -> pb_utils.InferenceResponse:
        rows = [self.encode(text.decode(errors="replace")) for text in texts.as_numpy()[:, 0]]
        ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
        for at, row in enumerate(rows):
            ids[at, : len(row)] = row
        arrays = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}
        return pb_utils.InferenceResponse([pb_utils.Tensor(*item) for item in arrays.items()])

    def encode(self, text: str) -> list[int]:
        words = "".join(map(normalise, unicodedata.normalize("NFD", text.lower()))).split()
        pieces = [piece for word in words[:MAX_TOKENS] for piece in self.split(word)]
        return [self.ids[piece] for piece in ["[CLS]", *pieces[: MAX_TOKENS - 2], "[SEP]"]]

    def split(self, word: str) -> list[str]:
        """Into the longest known pieces, from the left."""
        pieces: list[str] = []
        while word:
            mark = "##" if pieces else ""
            ends = range(len(word), 0, -1) if len(word) <= MAX_WORD else range(0)
            end = next((end for end in ends if mark + word[:end] in self.ids), None)
            if end is None:
                return ["[UNK]"]
            pieces.append(mark + word[:end])
            word = word[end:]
        return pieces


def normalise(letter: str) -> str:
    """Drops accents and controls, and makes a word of each punctuation mark and ideograph."""
    kind = unicodedata.category(letter)
    if kind == "Mn" or letter == "\ufffd" or (kind[0] == "C" and letter not in "\t\n\r"):
        return ""
    is_ideograph = unicodedata.name(letter, "").startswith(("CJK UNIFIED", "CJK COMPATIBILITY ID"))
    return (
        f" {letter} " if kind[0] == "P" or letter in string.punctuation or is_ideograph else letter
    )
