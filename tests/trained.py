"""Holds a trained model's chats to `transformers`, through the `openai` client.

Run it with PyTorch: `PYTHONPATH=$(echo target/venv/lib/*/site-packages)
target/venv-torch/bin/python tests/trained.py [HUB_ID]`.
"""

import contextlib
import sys
import tempfile
from pathlib import Path
from statistics import mean

import torch
from harness import Server
from llms import user
from transformers import AutoModelForCausalLM, AutoTokenizer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOLERANCE = 0.02
TOKENS = 16
SYSTEM = [{"role": "system", "content": "You answer in one sentence."}]
CHATS = [
    SYSTEM + user("Which river flows through Cairo?"),
    SYSTEM + user("Übersetze ins Englische: Der Zug fährt um 7 Uhr ab."),
    [*SYSTEM, *user("Name a prime."), {"role": "assistant", "content": "Seven."}, *user("Why?")],
]


def reference(model, tokenizer, messages):
    """Returns the length of the prompt, the greedy answer and each token's log-probability."""
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(**inputs, max_new_tokens=TOKENS, **options)
    length = inputs["input_ids"].shape[1]
    text = tokenizer.decode(result.sequences[0, length:], skip_special_tokens=True)
    return length, text, [logits.log_softmax(-1).max().item() for logits in result.logits]


def main(source=GRANITE):
    tokenizer = AutoTokenizer.from_pretrained(source)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    expected = [reference(model, tokenizer, messages) for messages in CHATS]
    del model
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Server(Path(folder), None, [source])) as server,
    ):
        chats = server.wait_until_listening().openai().chat.completions
        for messages, (length, text, logprobs) in zip(CHATS, expected, strict=True):
            options = {"temperature": 0, "max_tokens": TOKENS, "logprobs": True}
            answer = chats.create(model=source, messages=messages, **options)
            choice = answer.choices[0]
            # The answer's log-probabilities leave out an end token.
            pairs = zip(choice.logprobs.content, logprobs, strict=False)
            errors = [abs(ours.logprob - theirs) for ours, theirs in pairs]
            print(f"mean {mean(errors):.4f}, most {max(errors):.4f}: {choice.message.content!r}")
            assert (answer.usage.prompt_tokens, choice.message.content) == (length, text)
            # Rounding decides between nearly tied experts, so one token may be further off.
            assert mean(errors) < TOLERANCE


if __name__ == "__main__":
    main(*sys.argv[1:])
