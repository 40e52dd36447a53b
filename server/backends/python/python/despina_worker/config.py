"""What `auto_complete_config` is given. It may add to a config, and may not contradict it."""

from __future__ import annotations

import json
from typing import Any


class ModelConfig:
    def __init__(self, model_config: str) -> None:
        self._model_config: dict[str, Any] = json.loads(model_config)

    def __str__(self) -> str:
        return json.dumps(self._model_config)

    def as_dict(self) -> dict[str, Any]:
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (written := self._model_config["max_batch_size"]) > max_batch_size:
            raise clash("max_batch_size", written, max_batch_size)
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        if "sequence_batching" in self._model_config:
            raise clash("the scheduler", "sequence_batching", "dynamic_batching")
        self._model_config.setdefault("dynamic_batching", {})

    def add_input(self, input: dict[str, Any]) -> None:
        self._add("input", input, {"optional"})

    def add_output(self, output: dict[str, Any]) -> None:
        self._add("output", output, set())

    def set_model_transaction_policy(self, transaction_policy_dict: dict[str, bool]) -> None:
        policy = self._model_config.setdefault("model_transaction_policy", {})
        for key, value in transaction_policy_dict.items():
            if key != "decoupled":
                raise ValueError(f"a transaction policy has only 'decoupled', not {key!r}")
            if policy.setdefault(key, value) != value:
                raise clash(key, policy[key], value)

    def _add(self, side: str, tensor: dict[str, Any], extra: set[str]) -> None:
        needed = {"name", "data_type", "dims"}
        if not needed <= tensor.keys() <= needed | extra:
            raise ValueError(f"an {side} has the keys {sorted(needed | extra)}, unlike {tensor}")
        tensor = {**tensor, "dims": [int(dim) for dim in tensor["dims"]]}
        for written in self._model_config[side]:
            if written["name"] == tensor["name"]:
                for key, value in tensor.items():
                    if written.get(key, value) not in (value, "TYPE_INVALID", []):
                        raise clash(f"{key} of {side} '{tensor['name']}'", written[key], value)
                written.update(tensor)
                return
        self._model_config[side].append(tensor)


def clash(what: str, written: Any, given: Any) -> ValueError:
    return ValueError(f"{what} is {written} in the config, but {given} in auto_complete_config")
