"""Which part of what a PyTorch model returns is which of the config's outputs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def number(name: str) -> int | None:
    """As in Triton, it is all that follows the first `__`."""
    digits = name.partition("__")[2]
    return int(digits) if digits.isascii() and digits.isdigit() else None


def indices(names: list[str]) -> dict[str, int]:
    """As in Triton, numbers count only if every name has one. Otherwise the order does."""
    numbers = {name: at for name in names if (at := number(name)) is not None}
    return numbers if len(numbers) == len(names) else {name: at for at, name in enumerate(names)}


def leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """A list of strings is one leaf."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, f"{path}[{key}]")
    elif isinstance(value, tuple) or (
        isinstance(value, list) and value and type(value[0]) is not str
    ):
        for at, item in enumerate(value):
            yield from leaves(item, f"{path}[{at}]")
    else:
        yield path, value


class Outputs:
    """The config's outputs, and those that only carry a sequence's state."""

    def __init__(self, listed: list[str], states: list[str], is_flattened: bool) -> None:
        """With `is_flattened`, an index counts leaves, as it does for an exported program."""
        self.is_flattened = is_flattened
        self.indices = indices(listed)
        for name in states:
            if name not in self.indices:
                numbered = number(name)
                self.indices[name] = len(self.indices) if numbered is None else numbered

    def pick(self, result: Any) -> dict[str, Any]:
        """Raises LookupError rather than guess."""
        found = dict(leaves(result, "RESULT"))
        paths = list(found)
        named = {
            name: path
            for name in self.indices
            for path in (f"RESULT[{name}]", name)
            if path in found
        }
        is_nested = not self.is_flattened and any("][" in path for path in paths)
        taken = set(named.values())
        picked = {}
        for name, index in self.indices.items():
            if name in named:
                picked[name] = found[named[name]]
            elif name.startswith("RESULT[") or index >= len(paths):
                raise LookupError(f"the model gave {paths}, and none is '{name}'")
            elif is_nested or paths[index] in taken:
                raise LookupError(
                    f"the model gave {paths}, and its place does not tell which is '{name}'; "
                    "name each output by one of those paths"
                )
            else:
                picked[name] = found[paths[index]]
        return picked
