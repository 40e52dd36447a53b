"""Matches a config's tensors to a PyTorch model's arguments and results, by Triton's conventions.

A tensor may be named by its index, as in `OUTPUT__1`, or by its path, as in `RESULT[1][logits]`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def index_suffix(name: str) -> int | None:
    """Returns the index in a name such as `INPUT__0`. As in Triton, it follows the first `__`."""
    digits = name.partition("__")[2]
    return int(digits) if digits.isascii() and digits.isdigit() else None


def tensor_indices(names: list[str]) -> dict[str, int]:
    """Returns each name's index suffix or, as in Triton, its position if any name has no suffix."""
    suffixes = {name: suffix for name in names if (suffix := index_suffix(name)) is not None}
    if len(suffixes) == len(names):
        return suffixes
    return {name: position for position, name in enumerate(names)}


def leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yields each leaf of nested dicts, tuples and lists, with its path.

    A list of strings is one leaf, since that is how TorchScript returns a BYTES tensor.
    """
    is_nested_list = isinstance(value, list) and value and type(value[0]) is not str
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, f"{path}[{key}]")
    elif isinstance(value, tuple) or is_nested_list:
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]")
    else:
        yield path, value


class OutputMapper:
    """Finds the config's outputs, and those that carry a sequence's state, in a model's result."""

    def __init__(self, output_names: list[str], state_names: list[str], is_flattened: bool) -> None:
        """With `is_flattened`, an index counts leaves, as it does for an exported program."""
        self.is_flattened = is_flattened
        self.indices = tensor_indices(output_names)
        for name in state_names:
            if name not in self.indices:
                suffix = index_suffix(name)
                self.indices[name] = len(self.indices) if suffix is None else suffix

    def pick(self, result: Any) -> dict[str, Any]:
        """Returns each output's value. Raises LookupError if an output is missing or ambiguous."""
        values_by_path = dict(leaves(result, "RESULT"))
        paths = list(values_by_path)
        # An output's name may be a key of the result, or a whole path.
        paths_by_name = {
            name: path
            for name in self.indices
            for path in (f"RESULT[{name}]", name)
            if path in values_by_path
        }
        is_nested = not self.is_flattened and any("][" in path for path in paths)
        claimed_paths = set(paths_by_name.values())
        outputs = {}
        for name, index in self.indices.items():
            if name in paths_by_name:
                outputs[name] = values_by_path[paths_by_name[name]]
            elif name.startswith("RESULT[") or index >= len(paths):
                raise LookupError(f"the model gave {paths}, and none is '{name}'")
            elif is_nested or paths[index] in claimed_paths:
                raise LookupError(
                    f"the model gave {paths}, and its place does not tell which is '{name}'; "
                    "name each output by one of those paths"
                )
            else:
                outputs[name] = values_by_path[paths[index]]
        return outputs
