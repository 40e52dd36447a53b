"""The `vllm` backend: a `model.json` of engine arguments, with the tensors of Triton's."""

from __future__ import annotations

import asyncio
import base64
import inspect
import io
import json
import os
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
# Each but the text comes only if the input "return_" and its name is true.
OUTPUTS = {
    "text_output": "STRING",
    "finish_reason": "STRING",
    "cumulative_logprob": "FP32",
    "logprobs": "STRING",
    "num_input_tokens": "UINT32",
    "num_output_tokens": "UINT32",
}
INPUTS = dict.fromkeys(["text_input", "image", "sampling_parameters"], "STRING")
INPUTS |= dict.fromkeys(["stream", "exclude_input_in_output"], "BOOL")
INPUTS |= {f"return_{name}": "BOOL" for name in list(OUTPUTS)[1:]}
PARAMETERS = {"EXECUTION_ENV_PATH", "EXECUTION_TIMEOUT_SECONDS", "ENABLE_VLLM_HEALTH_CHECK"}
TEXTS = {"stop", "bad_words", "lora_name"}
# So many request parameters that are not vLLM's get a warning, once each.
MAX_WARNINGS = 100


@dataclass
class Choice:
    """What has not been sent yet."""

    text: str = ""
    tokens: int = 0
    logprobs: list[Any] | None = None
    # These two are as they stand.
    reason: str | None = None
    total: float | None = None


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config: pb_utils.ModelConfig) -> pb_utils.ModelConfig:
        written = config.as_dict()
        for name in (it for it in INPUTS if not pb_utils.get_input_config_by_name(written, it)):
            tensor = {
                "name": name,
                "data_type": f"TYPE_{INPUTS[name]}",
                "optional": name != "text_input",
            }
            config.add_input(tensor | {"dims": [-1 if name == "image" else 1]})
        for name in (it for it in OUTPUTS if not pb_utils.get_output_config_by_name(written, it)):
            dims = [1 if name == "num_input_tokens" else -1]
            config.add_output({"name": name, "data_type": f"TYPE_{OUTPUTS[name]}", "dims": dims})
        config.set_model_transaction_policy({"decoupled": True})
        config.set_max_batch_size(0)
        return config

    def initialize(self, args: dict[str, str]) -> None:
        config, folder = json.loads(args["model_config"]), Path(pb_utils.get_model_dir())
        if not pb_utils.using_decoupled_model_transaction_policy(config):
            raise pb_utils.TritonModelException(
                "write model_transaction_policy { decoupled: true }"
            )
        for name in sorted(config["parameters"].keys() - PARAMETERS):
            pb_utils.Logger.log_warn(f"parameter '{name}' is not supported, and has no effect")
        options = json.loads((folder / "model.json").read_text())
        if args["model_instance_kind"] == "GPU":
            if (
                options.get("tensor_parallel_size", 1) * options.get("pipeline_parallel_size", 1)
                > 1
            ):
                raise pb_utils.TritonModelException("a model on several GPUs needs KIND_MODEL")
            at, visible = args["model_instance_device_id"], os.environ.get("CUDA_VISIBLE_DEVICES")
            os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[int(at)] if visible else at
        # This process has threads, so a fork of it could hang.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        from vllm import AsyncEngineArgs, AsyncLLMEngine, sampling_params

        self.sampling_names = set(inspect.signature(sampling_params.SamplingParams).parameters)
        self.sampling_names = (self.sampling_names - {"output_kind"}) | {"lora_name"}
        self.ignored_names: set[str] = set()

        # Newer versions are quiet unless asked, and no longer know this.
        if not hasattr(AsyncEngineArgs, "disable_log_requests"):
            options.pop("disable_log_requests", None)
        self.adapters: dict[str, str] = {}
        if str(options.get("enable_lora")).lower() == "true":
            options["enable_lora"] = True
            self.adapters = json.loads((folder / "multi_lora.json").read_text())
        self.engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(**options))
        model = self.engine.model_config
        self.despina_language = (
            tokenizer_folder(model),
            model.max_model_len,
            model.get_vocab_size(),
        )

    def is_ready(self) -> bool:
        if self.engine.errored:
            pb_utils.Logger.log_error("vLLM's engine has died")
            # The server then starts another.
            os._exit(1)
        return True

    def finalize(self) -> None:
        self.engine.shutdown()

    async def execute(self, requests: list[pb_utils.InferenceRequest]) -> None:
        await asyncio.gather(*map(self.answer, requests))

    async def answer(self, request: pb_utils.InferenceRequest) -> None:
        try:
            await self.generate(request)
        except Exception as error:
            names = [kind.__name__ for kind in type(error).__mro__]
            if not {"ValueError", "TypeError", "VLLMClientError"} & set(names):
                raise
            refusal = pb_utils.TritonError(str(error), pb_utils.TritonError.INVALID_ARG)
            request.get_response_sender().send(pb_utils.InferenceResponse(error=refusal), FINAL)

    async def generate(self, request: pb_utils.InferenceRequest) -> None:
        given = {tensor.name(): tensor.as_numpy().ravel().tolist() for tensor in request.inputs()}
        first = {name: values[0] for name, values in given.items() if values}
        text, streams = first["text_input"].decode(), first.get("stream", False)
        if streams and first.get("exclude_input_in_output") is False:
            raise ValueError("a stream cannot repeat its input; leave exclude_input_in_output out")
        opening = "" if streams or first.get("exclude_input_in_output") else text
        if "sampling_parameters" in first:
            options = json.loads(first["sampling_parameters"] or "{}")
        else:
            options = self.own_parameters(request)
        if not isinstance(options, dict):
            raise ValueError("sampling_parameters must be a JSON object")
        adapter, sampling = self.adapter(options.pop("lora_name", None)), read_sampling(options)
        prompt: dict[str, Any] = {"prompt": text}
        if request._cache_salt:
            prompt["cache_salt"] = request._cache_salt
        if given.get("image"):
            from PIL import Image

            files = (io.BytesIO(base64.b64decode(it)) for it in given["image"])
            prompt["multi_modal_data"] = {"image": [Image.open(it).convert("RGB") for it in files]}

        wanted = [name for name in OUTPUTS if name == "text_output" or first.get(f"return_{name}")]
        choices = [Choice(opening) for _ in range(sampling.n)]
        sender, name = request.get_response_sender(), uuid.uuid4().hex
        async for step in self.engine.generate(prompt, sampling, name, lora_request=adapter):
            if sender.is_cancelled():
                await self.engine.abort(name)
                return sender.send(flags=FINAL)
            for output in step.outputs:
                add(choices[output.index], output)
            if streams or step.finished:
                response = respond(choices, len(step.prompt_token_ids or ()), wanted)
                sender.send(response, FINAL if step.finished else 0)
                choices = [Choice(reason=it.reason, total=it.total) for it in choices]

    def own_parameters(self, request: pb_utils.InferenceRequest) -> dict[str, Any]:
        """In an ensemble, a request's parameters reach every step, so some may be another's."""
        given = json.loads(request.parameters())
        for name in sorted({name[:100] for name in given.keys() - self.sampling_names}):
            if name not in self.ignored_names and len(self.ignored_names) < MAX_WARNINGS:
                self.ignored_names.add(name)
                pb_utils.Logger.log_warn(
                    f"request parameter {name!r} is not vLLM's, and is ignored"
                )
        return {name: value for name, value in given.items() if name in self.sampling_names}

    def adapter(self, name: str | None) -> Any:
        if name is None:
            return None
        if name not in self.adapters:
            raise ValueError(
                f"there is no LoRA {name!r}; multi_lora.json has {list(self.adapters)}"
            )
        from vllm.lora.request import LoRARequest

        return LoRARequest(name, list(self.adapters).index(name) + 1, self.adapters[name])


def tokenizer_folder(model: Any) -> str:
    if os.path.isdir(model.tokenizer):
        return str(model.tokenizer)
    from huggingface_hub import try_to_load_from_cache

    try:
        file = try_to_load_from_cache(
            model.tokenizer, "tokenizer.json", revision=model.tokenizer_revision
        )
    except ValueError:
        file = None
    return os.path.dirname(file) if isinstance(file, str) else pb_utils.get_model_dir()


def read_sampling(options: dict[str, Any]) -> Any:
    from vllm import sampling_params

    for name, value in options.items():
        # Triton's clients write numbers, flags and objects as strings.
        if isinstance(value, str) and name not in TEXTS:
            try:
                options[name] = json.loads({"True": "true", "False": "false"}.get(value, value))
            except ValueError:
                raise ValueError(f"'{name}' cannot be the string {value!r}") from None
    if options.get("logit_bias"):
        options["logit_bias"] = {
            int(token): bias for token, bias in dict(options["logit_bias"]).items()
        }
    if options.get("structured_outputs"):
        options["structured_outputs"] = sampling_params.StructuredOutputsParams(
            **options["structured_outputs"]
        )
    return sampling_params.SamplingParams(
        **options, output_kind=sampling_params.RequestOutputKind.DELTA
    )


def add(choice: Choice, output: Any) -> None:
    choice.text += output.text
    choice.tokens += len(output.token_ids)
    choice.reason, choice.total = output.finish_reason, output.cumulative_logprob
    if output.logprobs is not None:
        choice.logprobs = choice.logprobs or []
        for place in output.logprobs:
            keys = ("logprob", "rank", "decoded_token")
            choice.logprobs.append(
                {token: {key: getattr(it, key) for key in keys} for token, it in place.items()}
            )


def respond(
    choices: list[Choice], prompt_tokens: int, wanted: list[str]
) -> pb_utils.InferenceResponse:
    values: dict[str, list[Any]] = {
        "text_output": [it.text for it in choices],
        "finish_reason": [str(it.reason) for it in choices],
        "cumulative_logprob": [it.total for it in choices],
        "logprobs": [json.dumps(it.logprobs) for it in choices],
        "num_input_tokens": [prompt_tokens],
        "num_output_tokens": [it.tokens for it in choices],
    }
    types = {name: pb_utils.triton_string_to_numpy(f"TYPE_{OUTPUTS[name]}") for name in wanted}
    return pb_utils.InferenceResponse(
        pb_utils.Tensor(name, np.array(values[name], types[name])) for name in wanted
    )
