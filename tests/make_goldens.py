"""Writes goldens.json: what transformers and sentence-transformers compute for each seeded model,
and the start of what the latter gives for the real ones, in float32.

It needs PyTorch, which the tests themselves do not:

    uv run --no-project --with ml-dtypes --with gguf --with sentence-transformers \\
        tests/make_goldens.py
"""

import json
import tempfile
from pathlib import Path

import sentence_transformers
import torch
import transformers
from encoders import ENCODERS, QUERY, REAL, TEXTS, write_encoder
from llms import ARCHITECTURES, PROMPT, architecture, write_folder


def logprobs(name):
    """Of each token of the prompt after the first."""
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(
            write_folder(Path(folder, name), *architecture(name)), dtype=torch.float32
        )
        scores = model(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    return [round(scores[at, token].item(), 4) for at, token in enumerate(PROMPT[1:])]


def outputs(source, name):
    """The last pair is too long, and is cut."""
    if "cross" in name:
        model = sentence_transformers.CrossEncoder(source)
        values = [model.predict((QUERY, text)) for text in TEXTS]
    else:
        model = sentence_transformers.SentenceTransformer(source)
        values = [model.encode(text)[: 16 if name in REAL else None] for text in TEXTS]
    return torch.tensor([value.tolist() for value in values]).double().round(decimals=5).tolist()


if __name__ == "__main__":
    goldens = {
        module.__name__: module.__version__ for module in (transformers, sentence_transformers)
    }
    goldens |= {name: logprobs(name) for name in ARCHITECTURES}
    with tempfile.TemporaryDirectory() as folder:
        for name in ENCODERS:
            goldens[name] = outputs(str(write_encoder(Path(folder, name), name)), name)
    goldens |= {name: outputs(source, name) for name, source in REAL.items()}
    lines = [f'"{name}": {json.dumps(values)}' for name, values in goldens.items()]
    Path(__file__).with_name("goldens.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
