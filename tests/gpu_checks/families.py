"""Compares a tiny seeded model of each family with transformers in float32."""

import json

import families
import llms
import make_goldens
import torch
import transformers

from .accuracy import GOLDENS, REAL_GPU_SLACK, check_close, golden
from .quantizable import LEVELS, write_exactly_quantizable
from .results import check
from .server import ON_GPU, serving

NAMES = [*llms.ARCHITECTURES, *families.MODELS]
# The tests run every model on the stand-in, so these are enough to try this part there.
NAMES_ON_STAND_IN = ["llama3", "gpt_oss-mxfp4"]


def folder_logprobs(folder, prompt):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return make_goldens.prompt_logprobs(model, prompt)


def reference(name):
    """Returns a prompt, transformers' log-probabilities for it, and a remark on their source.

    An older transformers may lack a model or compute it otherwise. The values that the tests have
    recorded from a newer one are then taken.
    """
    prompt, recorded = golden(name)
    try:
        if name in llms.ARCHITECTURES:
            computed = make_goldens.logprobs(name)
        else:
            computed = make_goldens.prompt_logprobs(make_goldens.load_family_model(name), prompt)
    except Exception as error:
        problem = f"raises {type(error).__name__}"
    else:
        if abs(computed - recorded).max() < 0.002:
            return prompt, computed, ""
        problem = "gives other values"
    remark = f" (against the record of transformers {GOLDENS['transformers']}"
    return prompt, recorded, f"{remark}, since {transformers.__version__} {problem})"


def check_family(server, name):
    prompt, expected, remark = reference(name)
    return (
        check_close(llms.prompt_logprobs(server, name, prompt), expected, REAL_GPU_SLACK) + remark
    )


def check_quantized(server, repository, name):
    expected = folder_logprobs(repository / name / "1", llms.PROMPT)
    return check_close(llms.prompt_logprobs(server, name), expected, REAL_GPU_SLACK)


def run(setup):
    torch.set_num_threads(2)
    repository = setup.folder / "models"
    names = NAMES_ON_STAND_IN if setup.stand_in else NAMES
    for name in names:
        families.write_model(repository / name / "1", name)
    for quantize in LEVELS:
        write_exactly_quantizable(repository / quantize / "1", quantize)
        (repository / quantize / "1/model.json").write_text(json.dumps({"quantize": quantize}))
    with serving(setup, repository, *ON_GPU) as server:
        for name in names:
            check(name, check_family, server, name)
        for quantize in LEVELS:
            check(f"llama in {quantize}", check_quantized, server, repository, quantize)
