"""Checks accuracy and invariance on matrices of a real size, with long prompts and wide batches."""

import dataclasses
import random

import gpu_models
import llms
import torch
import transformers

from .accuracy import REAL_GPU_SLACK, check_close
from .invariance import REFERENCE_FLAGS, check_invariance, requests
from .results import check
from .server import serving

# Every layer has the same shapes, so two of the larger model's are enough.
SHAPES = {"1B": gpu_models.LLAMA_1B, "8B": dataclasses.replace(gpu_models.LLAMA_8B, layers=2)}
FLAGS = ["--engine=cuda", "--kv-cache-memory-bytes=2G", "--threads=4"]


def logprobs(folder, prompt, dtype, device):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    tokens = torch.tensor(prompt, device=device)
    with torch.no_grad():
        scores = model(tokens[None]).logits[0, :-1].float().log_softmax(-1)
    return scores.gather(1, tokens[1:, None]).ravel().cpu().numpy()


def check_accuracy(server, folder, prompt, device):
    exact, rounded = (
        logprobs(folder, prompt, dtype, device) for dtype in (torch.float32, torch.bfloat16)
    )
    errors = check_close(
        llms.prompt_logprobs(server, folder.parent.name, prompt), exact, REAL_GPU_SLACK
    )
    return f"{errors}; the mean of transformers in BF16 is {abs(rounded - exact).mean():.4f}"


def run(setup):
    # The reference must not be computed in TF32.
    torch.set_float32_matmul_precision("highest")
    repository = setup.folder / "models"
    shapes = {"tiny": gpu_models.TINY} if setup.stand_in else SHAPES
    for name, shape in shapes.items():
        gpu_models.write(repository / name / "1", shape, setup.torch_device)
    flags = [*FLAGS[:1], "--kv-cache-memory-bytes=8M"] if setup.stand_in else FLAGS
    with (
        serving(setup, repository, *flags, *REFERENCE_FLAGS) as reference,
        serving(setup, repository, *flags) as server,
    ):
        for name, shape in shapes.items():
            prompt = random.Random(1).choices(
                range(shape.vocabulary), k=70 if setup.stand_in else 4200
            )
            folder = repository / name / "1"
            check(
                f"the {name} shape is accurate",
                check_accuracy,
                server,
                folder,
                prompt,
                setup.torch_device,
            )
            bodies = requests(name, *((4, 40, 8) if setup.stand_in else (72, 2500, 24)))
            check(f"the {name} shape is invariant", check_invariance, reference, server, bodies)
