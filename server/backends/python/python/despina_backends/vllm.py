"""The `vllm` backend, which has the inputs and outputs of Triton's vLLM backend.

A model's folder holds a `model.json` with the arguments of vLLM's engine.
"""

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
# These map each tensor's name to its data type. An output other than `text_output` is sent only if
# the request sets the input `return_NAME`.
OUTPUTS = {
    "text_output": "STRING",
    "finish_reason": "STRING",
    "cumulative_logprob": "FP32",
    "logprobs": "STRING",
    "num_input_tokens": "UINT32",
    "num_output_tokens": "UINT32",
}
INPUTS = {
    "text_input": "STRING",
    "image": "STRING",
    "sampling_parameters": "STRING",
    "stream": "BOOL",
    "exclude_input_in_output": "BOOL",
    **{f"return_{name}": "BOOL" for name in OUTPUTS if name != "text_output"},
}
CONFIG_PARAMETERS = {"EXECUTION_ENV_PATH", "EXECUTION_TIMEOUT_SECONDS", "ENABLE_VLLM_HEALTH_CHECK"}
# For these sampling parameters, a string is the value itself and is not parsed as JSON.
STRING_SAMPLING_PARAMETERS = {"stop", "bad_words", "lora_name"}
# A request parameter that vLLM does not know gets one warning, for up to this many names.
MAX_WARNINGS = 100


@dataclass
class PendingChoice:
    """What one of a request's `n` choices has generated since the last response."""

    text: str = ""
    token_count: int = 0
    logprobs: list[Any] | None = None
    # These two describe the whole choice so far, and carry over from one response to the next.
    finish_reason: str | None = None
    cumulative_logprob: float | None = None

    def add(self, output: Any) -> None:
        """Adds one of vLLM's `CompletionOutput`s, which holds only what is new."""
        self.text += output.text
        self.token_count += len(output.token_ids)
        self.finish_reason = output.finish_reason
        self.cumulative_logprob = output.cumulative_logprob
        if output.logprobs is not None:
            self.logprobs = self.logprobs or []
            for candidates in output.logprobs:
                self.logprobs.append(
                    {token: logprob_fields(logprob) for token, logprob in candidates.items()}
                )

    def after_response(self) -> PendingChoice:
        return PendingChoice(
            finish_reason=self.finish_reason, cumulative_logprob=self.cumulative_logprob
        )


class TritonPythonModel:
    """Runs one vLLM engine, which does its own batching."""

    @staticmethod
    def auto_complete_config(config: pb_utils.ModelConfig) -> pb_utils.ModelConfig:
        written = config.as_dict()
        for name, data_type in INPUTS.items():
            if not pb_utils.get_input_config_by_name(written, name):
                config.add_input(
                    {
                        "name": name,
                        "data_type": f"TYPE_{data_type}",
                        "optional": name != "text_input",
                        "dims": [-1 if name == "image" else 1],
                    }
                )
        for name, data_type in OUTPUTS.items():
            if not pb_utils.get_output_config_by_name(written, name):
                dims = [1 if name == "num_input_tokens" else -1]
                config.add_output({"name": name, "data_type": f"TYPE_{data_type}", "dims": dims})
        config.set_model_transaction_policy({"decoupled": True})
        config.set_max_batch_size(0)
        return config

    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        folder = Path(pb_utils.get_model_dir())
        if not pb_utils.using_decoupled_model_transaction_policy(config):
            raise pb_utils.TritonModelException(
                "write model_transaction_policy { decoupled: true }"
            )
        for name in sorted(config["parameters"].keys() - CONFIG_PARAMETERS):
            pb_utils.Logger.log_warn(f"parameter '{name}' is not supported, and has no effect")
        engine_args = json.loads((folder / "model.json").read_text())
        if args["model_instance_kind"] == "GPU":
            restrict_to_gpu(args["model_instance_device_id"], engine_args)
        # This process has threads, so a fork of it could hang.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        from vllm import AsyncEngineArgs, AsyncLLMEngine, sampling_params

        vllm_names = set(inspect.signature(sampling_params.SamplingParams).parameters)
        self.sampling_names = (vllm_names - {"output_kind"}) | {"lora_name"}
        self.warned_names: set[str] = set()

        # Newer versions of vLLM log no requests by default, and no longer have this argument.
        if not hasattr(AsyncEngineArgs, "disable_log_requests"):
            engine_args.pop("disable_log_requests", None)
        self.lora_paths: dict[str, str] = {}
        if str(engine_args.get("enable_lora")).lower() == "true":
            engine_args["enable_lora"] = True
            self.lora_paths = json.loads((folder / "multi_lora.json").read_text())
        self.engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(**engine_args))
        model_config = self.engine.model_config
        # The server reads this attribute, in order to serve the model over OpenAI's API.
        self.despina_language = (
            tokenizer_folder(model_config),
            model_config.max_model_len,
            model_config.get_vocab_size(),
        )

    def is_ready(self) -> bool:
        if self.engine.errored:
            pb_utils.Logger.log_error("vLLM's engine has died")
            # The server then restarts this worker process, with a new engine.
            os._exit(1)
        return True

    def finalize(self) -> None:
        self.engine.shutdown()

    async def execute(self, requests: list[pb_utils.InferenceRequest]) -> None:
        await asyncio.gather(*map(self.handle_request, requests))

    async def handle_request(self, request: pb_utils.InferenceRequest) -> None:
        """Runs a request, and answers with an error if the request is invalid."""
        try:
            await self.generate(request)
        except Exception as error:
            # Classes are compared by name, since only some versions of vLLM have the last one.
            class_names = {base.__name__ for base in type(error).__mro__}
            if class_names.isdisjoint({"ValueError", "TypeError", "VLLMClientError"}):
                raise
            invalid = pb_utils.TritonError(str(error), pb_utils.TritonError.INVALID_ARG)
            request.get_response_sender().send(pb_utils.InferenceResponse(error=invalid), FINAL)

    async def generate(self, request: pb_utils.InferenceRequest) -> None:
        inputs = {tensor.name(): tensor.as_numpy().ravel().tolist() for tensor in request.inputs()}
        scalars = {name: values[0] for name, values in inputs.items() if values}
        text = scalars["text_input"].decode()
        is_streaming = scalars.get("stream", False)
        excludes_input = scalars.get("exclude_input_in_output")
        if is_streaming and excludes_input is False:
            raise ValueError("a stream cannot repeat its input; leave exclude_input_in_output out")
        echoed_text = "" if is_streaming or excludes_input else text
        if "sampling_parameters" in scalars:
            options = json.loads(scalars["sampling_parameters"] or "{}")
        else:
            options = self.sampling_options_from_parameters(request)
        if not isinstance(options, dict):
            raise ValueError("sampling_parameters must be a JSON object")
        lora_request = self.lora_request(options.pop("lora_name", None))
        sampling = make_sampling_params(options)
        prompt = make_prompt(text, inputs.get("image"), request._cache_salt)

        output_names = [
            name for name in OUTPUTS if name == "text_output" or scalars.get(f"return_{name}")
        ]
        choices = [PendingChoice(echoed_text) for _ in range(sampling.n)]
        sender = request.get_response_sender()
        request_id = uuid.uuid4().hex
        async for update in self.engine.generate(
            prompt, sampling, request_id, lora_request=lora_request
        ):
            if sender.is_cancelled():
                await self.engine.abort(request_id)
                sender.send(flags=FINAL)
                return
            for output in update.outputs:
                choices[output.index].add(output)
            if is_streaming or update.finished:
                response = make_response(choices, len(update.prompt_token_ids or ()), output_names)
                sender.send(response, FINAL if update.finished else 0)
                choices = [choice.after_response() for choice in choices]

    def sampling_options_from_parameters(
        self, request: pb_utils.InferenceRequest
    ) -> dict[str, Any]:
        """Returns those of a request's parameters that vLLM knows.

        The others are not an error, since in an ensemble a request's parameters reach every step.
        """
        parameters = json.loads(request.parameters())
        unknown_names = {name[:100] for name in parameters.keys() - self.sampling_names}
        for name in sorted(unknown_names):
            if name not in self.warned_names and len(self.warned_names) < MAX_WARNINGS:
                self.warned_names.add(name)
                pb_utils.Logger.log_warn(
                    f"request parameter {name!r} is not vLLM's, and is ignored"
                )
        return {name: value for name, value in parameters.items() if name in self.sampling_names}

    def lora_request(self, name: str | None) -> Any:
        """Returns vLLM's `LoRARequest` for an adapter's name, or None for no name."""
        if name is None:
            return None
        if name not in self.lora_paths:
            raise ValueError(
                f"there is no LoRA {name!r}; multi_lora.json has {list(self.lora_paths)}"
            )
        from vllm.lora.request import LoRARequest

        lora_id = list(self.lora_paths).index(name) + 1
        return LoRARequest(name, lora_id, self.lora_paths[name])


def restrict_to_gpu(device_id: str, engine_args: dict[str, Any]) -> None:
    """Hides all GPUs but the instance's own. `device_id` counts among those that are visible."""
    tensor_parallel_size = engine_args.get("tensor_parallel_size", 1)
    pipeline_parallel_size = engine_args.get("pipeline_parallel_size", 1)
    if tensor_parallel_size * pipeline_parallel_size > 1:
        raise pb_utils.TritonModelException("a model on several GPUs needs KIND_MODEL")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    device = visible.split(",")[int(device_id)] if visible else device_id
    os.environ["CUDA_VISIBLE_DEVICES"] = device


def tokenizer_folder(model_config: Any) -> str:
    """Returns the folder of the engine's tokenizer, or else the model's version folder."""
    if os.path.isdir(model_config.tokenizer):
        return str(model_config.tokenizer)
    from huggingface_hub import try_to_load_from_cache

    try:
        file = try_to_load_from_cache(
            model_config.tokenizer, "tokenizer.json", revision=model_config.tokenizer_revision
        )
    except ValueError:
        file = None
    return os.path.dirname(file) if isinstance(file, str) else pb_utils.get_model_dir()


def make_prompt(text: str, base64_images: list[bytes] | None, cache_salt: str) -> dict[str, Any]:
    prompt: dict[str, Any] = {"prompt": text}
    # The salt keeps tenants from sharing entries in vLLM's prefix cache.
    if cache_salt:
        prompt["cache_salt"] = cache_salt
    if base64_images:
        from PIL import Image

        files = (io.BytesIO(base64.b64decode(image)) for image in base64_images)
        prompt["multi_modal_data"] = {"image": [Image.open(file).convert("RGB") for file in files]}
    return prompt


def make_sampling_params(options: dict[str, Any]) -> Any:
    from vllm import sampling_params

    for name, value in options.items():
        # Triton's clients write numbers, flags and objects as strings.
        if isinstance(value, str) and name not in STRING_SAMPLING_PARAMETERS:
            as_json = value.lower() if value in ("True", "False") else value
            try:
                options[name] = json.loads(as_json)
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


def logprob_fields(logprob: Any) -> dict[str, Any]:
    """Returns one of vLLM's `Logprob`s in the form that the `logprobs` output has."""
    return {
        "logprob": logprob.logprob,
        "rank": logprob.rank,
        "decoded_token": logprob.decoded_token,
    }


def make_response(
    choices: list[PendingChoice], prompt_tokens: int, output_names: list[str]
) -> pb_utils.InferenceResponse:
    values: dict[str, list[Any]] = {
        "text_output": [choice.text for choice in choices],
        "finish_reason": [str(choice.finish_reason) for choice in choices],
        "cumulative_logprob": [choice.cumulative_logprob for choice in choices],
        "logprobs": [json.dumps(choice.logprobs) for choice in choices],
        "num_input_tokens": [prompt_tokens],
        "num_output_tokens": [choice.token_count for choice in choices],
    }
    tensors = []
    for name in output_names:
        dtype = pb_utils.triton_string_to_numpy(f"TYPE_{OUTPUTS[name]}")
        tensors.append(pb_utils.Tensor(name, np.array(values[name], dtype)))
    return pb_utils.InferenceResponse(tensors)
