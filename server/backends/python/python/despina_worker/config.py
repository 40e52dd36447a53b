"""The `ModelConfig` that `auto_complete_config` gets, and the look-up of a config's tensors."""

from __future__ import annotations

import json
import threading
from collections.abc import Sequence
from typing import Any


class TensorIndex:
    """Finds a tensor by name in a config's inputs or outputs, without searching the whole list.

    The model may change the list at any time, so each look-up checks that the index still fits.
    """

    def __init__(self) -> None:
        self.tensors: Sequence[dict[str, Any]] = ()
        self.indexed_count = 0
        self.positions: dict[str, int] = {}

    def find(self, tensors: Sequence[dict[str, Any]], name: str) -> dict[str, Any] | None:
        """Returns the named tensor. It may miss one renamed or replaced since the last call."""
        known = self.positions.get(name)
        has_moved = known is not None and (known >= len(tensors) or tensors[known]["name"] != name)
        if tensors is not self.tensors or len(tensors) < self.indexed_count or has_moved:
            self.tensors = tensors
            self.indexed_count = 0
            self.positions = {}
        for position in range(self.indexed_count, len(tensors)):
            self.positions.setdefault(tensors[position]["name"], position)
        self.indexed_count = len(tensors)
        return tensors[self.positions[name]] if name in self.positions else None


class ThreadIndexes(threading.local):
    """The indexes of the last inputs and the last outputs that the current thread has searched."""

    def __init__(self) -> None:
        self.by_field = {"input": TensorIndex(), "output": TensorIndex()}


thread_indexes = ThreadIndexes()


def find_tensor(config: dict[str, Any], field: str, name: str) -> dict[str, Any] | None:
    """Returns the named tensor from the config's `field`, which is "input" or "output"."""
    tensors = config.get(field, ())
    if found := thread_indexes.by_field[field].find(tensors, name):
        return found
    # The index may be out of date, so only a search can show that there is no such tensor.
    return next((tensor for tensor in tensors if tensor["name"] == name), None)


class ModelConfig:
    """A config that the model may add to, but may not contradict."""

    def __init__(self, model_config: str) -> None:
        self._model_config: dict[str, Any] = json.loads(model_config)
        self._indexes = {"input": TensorIndex(), "output": TensorIndex()}

    def __str__(self) -> str:
        return json.dumps(self._model_config)

    def as_dict(self) -> dict[str, Any]:
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (written := self._model_config["max_batch_size"]) > max_batch_size:
            raise conflict_error("max_batch_size", written, max_batch_size)
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        if "sequence_batching" in self._model_config:
            raise conflict_error("the scheduler", "sequence_batching", "dynamic_batching")
        self._model_config.setdefault("dynamic_batching", {})

    def add_input(self, input: dict[str, Any]) -> None:
        self._add("input", input, optional_keys={"optional"})

    def add_output(self, output: dict[str, Any]) -> None:
        self._add("output", output, optional_keys=set())

    def set_model_transaction_policy(self, transaction_policy_dict: dict[str, bool]) -> None:
        policy = self._model_config.setdefault("model_transaction_policy", {})
        for key, value in transaction_policy_dict.items():
            if key != "decoupled":
                raise ValueError(f"a transaction policy has only 'decoupled', not {key!r}")
            if policy.setdefault(key, value) != value:
                raise conflict_error(key, policy[key], value)

    def _add(self, field: str, tensor: dict[str, Any], optional_keys: set[str]) -> None:
        """Adds an input or an output, or fills in what the config's tensor of that name lacks."""
        required_keys = {"name", "data_type", "dims"}
        allowed_keys = required_keys | optional_keys
        if not required_keys <= tensor.keys() <= allowed_keys:
            raise ValueError(f"an {field} has the keys {sorted(allowed_keys)}, unlike {tensor}")
        tensor = {**tensor, "dims": [int(dim) for dim in tensor["dims"]]}
        written = self._indexes[field].find(self._model_config[field], tensor["name"])
        if written is None:
            self._model_config[field].append(tensor)
            return
        for key, value in tensor.items():
            # The last two are how an unset data type and unset dims appear.
            if written.get(key, value) not in (value, "TYPE_INVALID", []):
                raise conflict_error(f"{key} of {field} '{tensor['name']}'", written[key], value)
        written.update(tensor)


def conflict_error(what: str, written: Any, given: Any) -> ValueError:
    return ValueError(f"{what} is {written} in the config, but {given} in auto_complete_config")
