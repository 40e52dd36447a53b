"""A tiny language model and a tiny encoder, whose right answers come from the reference server."""

import json
import shutil
import string

import encoders
import families
import llms
import numpy as np
from safetensors.numpy import load_file, save

from .call import Question
from .model import Model

DEFAULTS = {"none": {}, "greedy": {"do_sample": False}, "narrow": {"temperature": 0.6, "top_k": 5}}
FAMILIES = ["llama", "granite", "phi3-longrope", "smollm3"]
# These have experts, windows, latents or recurrent state.
FAMILIES += ["gpt_oss", "deepseek_v3", "gemma4_text", "lfm2", "qwen3_5_moe_text"]
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


def words(dice, count):
    return "".join(dice.choices(string.ascii_lowercase + " ", k=count))


def texts(*values):
    return np.array(values, object)


class TextModel(Model):
    # The weight that each edition rotates by one more place.
    varied_weight = ""

    def write_folder(self, folder):
        raise NotImplementedError

    def write(self, deployment):
        self.write_folder(deployment.folder / self.name)
        if deployment.scenario.gpus:
            settings = {"engine": "cuda", "max_num_batched_tokens": 256}
            (deployment.folder / self.name / "model.json").write_text(json.dumps(settings))
        shutil.copytree(deployment.folder / self.name, self.folder(deployment) / "1")

    def file(self, deployment, version, edition):
        weights = load_file(deployment.folder / self.name / "model.safetensors")
        weights[self.varied_weight] = np.roll(weights[self.varied_weight], edition)
        return "model.safetensors", save(weights)


class LanguageModel(TextModel):
    kind = "language model"
    is_decoupled = True
    weight = 2

    def __init__(self, dice, site):
        super().__init__(dice, site)
        self.defaults = DEFAULTS[dice.pick("sampling defaults", DEFAULTS)]
        self.family = dice.pick("family", FAMILIES)
        final_norm = "embedding_norm" if self.family == "lfm2" else "norm"
        self.varied_weight = f"model.{final_norm}.weight"

    def write_folder(self, folder):
        # Some prompts are longer than this, and some answers grow past it.
        changes = {"original_max_position_embeddings": 56} if self.family == "phi3-longrope" else {}
        options = {"template": TEMPLATE, "generation": self.defaults}
        families.write_model(folder, self.family, changes, **options)

    def question(self, dice):
        # It is long enough to fill pages of the prefix cache.
        prompt = words(dice, dice.randint(34, 60))
        options = {"max_tokens": dice.randint(1, 12), "seed": dice.randrange(1000)}
        extras = {
            "nothing": {},
            "temperature": {"temperature": dice.choice([0, 1.5])},
            "n": {"n": 2},
            # A fault is likely to come in the middle of this one.
            "long": {"max_tokens": 60},
            "penalties": {"frequency_penalty": 1.5, "repetition_penalty": 1.3},
            "truncation": {"top_p": 0.7, "top_k": 20},
            "stop": {"stop": dice.sample(string.ascii_letters, 30)},
        }
        options |= extras[dice.pick("sampling option", extras)]
        question = Question(f"{prompt!r} {options}", can_stream=True)
        if dice.pick("prompt", ["text", "chat"]) == "chat":
            system = {"role": "system", "content": prompt}
            question.path = "/v1/chat/completions"
            question.body = {"messages": [system, *llms.user("Go on.")]} | options
            return question
        question.path = "/v1/completions"
        question.body = {"prompt": prompt} | options
        if "n" not in options:
            question.inputs = {
                "text_input": texts(prompt),
                "sampling_parameters": texts(json.dumps(options)),
                "stream": np.array([dice.flip("text as a stream of tensors")]),
            }
            question.output = "text_output"
            question.is_flat = True
        return question

    def read(self, call):
        if call.error:
            return []
        if call.route.is_openai:
            return [read_choices(call.responses)]
        return ["".join(text for each in call.responses for text in each["text_output"].flat)]

    def expected(self, call, version, earlier, editions, reference):
        answer = read_choices([reference.ask(self, editions[self], call.question)])
        if call.route.is_openai:
            return [answer]
        # As in Triton's vLLM backend, text that is not streamed begins with its prompt.
        is_streamed = call.question.inputs["stream"].item()
        return [("" if is_streamed else call.question.body["prompt"]) + answer["choices"][0][0]]


def read_choices(events):
    """Returns each choice's text and finish reasons, and the token counts, streamed or not."""
    choices = {}
    counts = None
    for event in events:
        if usage := event.get("usage"):
            counts = (usage["prompt_tokens"], usage["completion_tokens"])
        for choice in event["choices"]:
            message = choice.get("message") or choice.get("delta") or {}
            text, reasons = choices.get(choice["index"], ("", []))
            text += choice.get("text") or message.get("content") or ""
            reasons += filter(None, [choice.get("finish_reason")])
            choices[choice["index"]] = (text, reasons)
    return {"choices": choices, "tokens": counts}


class Encoder(TextModel):
    kind = "encoder"
    varied_weight = "embeddings.LayerNorm.weight"

    def write_folder(self, folder):
        encoders.write_encoder(folder, "bert")

    def question(self, dice):
        batch = [words(dice, dice.randint(1, 60)) for _ in range(dice.randint(1, 3))]
        inputs = {"text_input": texts(*batch)}
        return Question(
            str(batch), inputs, "embedding", path="/v1/embeddings", body={"input": batch}
        )

    def read(self, call):
        if call.route.is_openai:
            return [read_valuess(response) for response in call.responses]
        return [response["embedding"].tolist() for response in call.responses]

    def expected(self, call, version, earlier, editions, reference):
        return [read_valuess(reference.ask(self, editions[self], call.question))]


def read_valuess(answer):
    return np.float32([entry["embedding"] for entry in answer["data"]]).tolist()
