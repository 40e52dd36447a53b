"""What `auto_complete_config` is given. It may add to a config, and may not contradict it."""

from __future__ import annotations

import json
import threading
from collections.abc import Sequence
from typing import Any


class Places:
    """Finds a tensor by name in one of a config's lists, which the model may change at any time."""

    def __init__(self) -> None:
        self.tensors: Sequence[dict[str, Any]] = ()
        self.counted = 0
        self.by_name: dict[str, int] = {}

    def find(self, tensors: Sequence[dict[str, Any]], name: str) -> dict[str, Any] | None:
        """It may miss a tensor that has been renamed or replaced since the last call."""
        at = self.by_name.get(name)
        has_moved = at is not None and (at >= len(tensors) or tensors[at]["name"] != name)
        if tensors is not self.tensors or len(tensors) < self.counted or has_moved:
            self.tensors = tensors
            self.counted = 0
            self.by_name = {}
        for place in range(self.counted, len(tensors)):
            self.by_name.setdefault(tensors[place]["name"], place)
        self.counted = len(tensors)
        return tensors[self.by_name[name]] if name in self.by_name else None


class RecentPlaces(threading.local):
    """For each side, those of the last config that a thread has looked into."""

    def __init__(self) -> None:
        self.sides = {"input": Places(), "output": Places()}


recent = RecentPlaces()


def find_tensor(config: dict[str, Any], side: str, name: str) -> dict[str, Any] | None:
    tensors = config.get(side, ())
    found = recent.sides[side].find(tensors, name)
    return found or next((tensor for tensor in tensors if tensor["name"] == name), None)


class ModelConfig:
    def __init__(self, model_config: str) -> None:
        self._model_config: dict[str, Any] = json.loads(model_config)
        self._places = {"input": Places(), "output": Places()}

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
        written = self._places[side].find(self._model_config[side], tensor["name"])
        if written is None:
            self._model_config[side].append(tensor)
            return
        for key, value in tensor.items():
            if written.get(key, value) not in (value, "TYPE_INVALID", []):
                raise clash(f"{key} of {side} '{tensor['name']}'", written[key], value)
        written.update(tensor)


def clash(what: str, written: Any, given: Any) -> ValueError:
    return ValueError(f"{what} is {written} in the config, but {given} in auto_complete_config")
