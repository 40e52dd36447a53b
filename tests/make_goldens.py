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
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

import families
import torch
import transformers
from encoders import ENCODERS, QUERY, REAL, TEXTS, write_encoder
from families.quantization import dequantize
from llms import ARCHITECTURES, AROUND_SWITCH, PROMPT, architecture, write_folder

GOLDENS = Path(__file__).with_name("goldens.json")

# The least gap between a chosen expert's score and another's, in standard deviations of the scores.
# It is about twenty times the noise of keys and values in F16, or of inputs in 8 bits.
MARGIN, QUANTIZED_MARGIN = 0.01, 0.06


def prompt_logprobs(model, prompt):
    """Returns the log-probability of each token of the prompt after the first."""
    with torch.no_grad():
        scores = model(torch.tensor([prompt])).logits[0].log_softmax(-1)
    return [round(scores[at, token].item(), 4) for at, token in enumerate(prompt[1:])]


def logprobs(name, prompt=PROMPT):
    with tempfile.TemporaryDirectory() as folder:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            write_folder(Path(folder, name), *architecture(name)), dtype=torch.float32
        )
        return prompt_logprobs(model, prompt)


class NearTies(torch.overrides.TorchFunctionMode):
    """Collects the positions at which a router's choice of experts, or of groups, is close."""

    def __init__(self, margin):
        super().__init__()
        self.margin = margin
        self.positions = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.topk, torch.Tensor.topk) and args[0].ndim == 2:
            self.check(args[0], kwargs.get("k") or args[1])
        return function(*args, **kwargs)

    def check(self, scores, count):
        if count == scores.shape[1]:
            return
        is_softmax = (scores.sum(dim=1) - 1).abs().max() < 1e-4
        scores = scores.log() if is_softmax else scores
        ranked = scores.sort(descending=True).values
        gaps = (ranked[:, count - 1] - ranked[:, count]) / scores[scores.isfinite()].std()
        self.positions += (gaps < self.margin).nonzero().ravel().tolist()


def load_family_model(name):
    """Quantised weights are given to transformers as their exact values, which need no GPU."""
    seeded = families.MODELS[name]
    config, stored = families.text_model(name)
    weights = dequantize(config, stored)
    config.pop("quantization_config", None)
    loader = transformers.AutoModelForCausalLM
    if seeded.wrapper:
        loader = transformers.AutoModelForImageTextToText
    with tempfile.TemporaryDirectory() as folder:
        model, report = loader.from_pretrained(
            write_folder(Path(folder, name), *seeded.wrap(config, weights)),
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            output_loading_info=True,
        )
    # Only a vision tower may lack weights, since transformers would draw them at random.
    missing = [key for key in report["missing_keys"] if not re.search("vis|projector", key)]
    assert not missing, missing
    return model


def family_golden(name):
    """Changes the prompt's tokens, from the first on, until rounding cannot change an expert."""
    model = load_family_model(name)
    is_quantized = "quantization_config" in families.MODELS[name].config
    changed = []
    while True:
        with NearTies(QUANTIZED_MARGIN if is_quantized else MARGIN) as ties:
            values = prompt_logprobs(model, families.changed_prompt(changed))
        if not ties.positions:
            return {"changed": changed, "logprobs": values}
        changed.append(min(ties.positions))
        assert len(changed) < 2 * len(PROMPT), f"the routers of {name} are tied too often"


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
    makers |= {name: partial(family_golden, name) for name in families.MODELS}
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
