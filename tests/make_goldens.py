"""Writes goldens.json: what transformers and sentence-transformers compute for each seeded model,
and the start of what the latter gives for the real ones, in float32.

It computes only the entries that the file lacks, so delete an entry to have it computed again. For
language models, the two environments that tests/setup makes have all that it needs between them:

    PYTHONPATH=$(echo target/venv/lib/*/site-packages) \\
        target/venv-torch/bin/python tests/make_goldens.py

For encoders it needs sentence-transformers too:

    uv run --no-project --with ml-dtypes --with gguf --with sentence-transformers \\
        tests/make_goldens.py
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from encoders import ENCODERS, QUERY, REAL, TEXTS, write_encoder
from llms import ARCHITECTURES, AROUND_SWITCH, PROMPT, architecture, write_folder

GOLDENS = Path(__file__).with_name("goldens.json")


def logprobs(name, prompt=PROMPT):
    """Returns the log-probability of each token of the prompt after the first."""
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(
            write_folder(Path(folder, name), *architecture(name)), dtype=torch.float32
        )
        scores = model(torch.tensor([prompt])).logits[0].log_softmax(-1)
    return [round(scores[at, token].item(), 4) for at, token in enumerate(prompt[1:])]


def outputs(source, name):
    """Returns an encoder's vectors or scores. The last pair of texts is too long, and is cut."""
    import sentence_transformers

    if "cross" in name:
        model = sentence_transformers.CrossEncoder(source)
        values = [model.predict((QUERY, text)) for text in TEXTS]
    else:
        model = sentence_transformers.SentenceTransformer(source)
        values = [model.encode(text)[: 16 if name in REAL else None] for text in TEXTS]
    return torch.tensor([value.tolist() for value in values]).double().round(decimals=5).tolist()


def seeded_outputs(name):
    with tempfile.TemporaryDirectory() as folder:
        return outputs(str(write_encoder(Path(folder, name), name)), name)


if __name__ == "__main__":
    makers = {name: partial(logprobs, name) for name in ARCHITECTURES}
    for side, prompt in AROUND_SWITCH.items():
        makers[f"phi3-longrope-{side}"] = partial(logprobs, "phi3-longrope", prompt)
    makers |= {name: partial(seeded_outputs, name) for name in ENCODERS}
    makers |= {name: partial(outputs, source, name) for name, source in REAL.items()}
    known = json.loads(GOLDENS.read_text()) if GOLDENS.exists() else {}
    values = {name: known.get(name) or make() for name, make in makers.items()}
    versions = {
        name: sys.modules[name].__version__ if name in sys.modules else known[name]
        for name in ("transformers", "sentence_transformers")
    }
    goldens = versions | values
    lines = [f'"{name}": {json.dumps(values)}' for name, values in goldens.items()]
    GOLDENS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print("Computed:", ", ".join(name for name in makers if name not in known) or "nothing")
