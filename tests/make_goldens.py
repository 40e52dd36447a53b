"""Writes goldens.json: what transformers computes for each seeded model, in float32.

It needs PyTorch, which the tests themselves do not:

    uv run --no-project --with torch --with ml-dtypes --with gguf --with transformers \\
        tests/make_goldens.py
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from llms import ARCHITECTURES, PROMPT, architecture, write_folder


def logprobs(name):
    """Of each token of the prompt after the first."""
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(
            write_folder(Path(folder, name), *architecture(name)), dtype=torch.float32
        )
        scores = model(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    return [round(scores[at, token].item(), 4) for at, token in enumerate(PROMPT[1:])]


if __name__ == "__main__":
    lines = [f'"{name}": {json.dumps(logprobs(name))}' for name in ARCHITECTURES]
    lines.insert(0, f'"transformers": "{transformers.__version__}"')
    Path(__file__).with_name("goldens.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
