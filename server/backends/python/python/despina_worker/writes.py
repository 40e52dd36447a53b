"""Tells the server which files the model itself adds to its folder.

A file that anybody else adds must be hidden from a restarted worker, and these need not be.
"""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

from . import side
from .errors import text

MAX_PATHS = 10_000

# The absolute paths of the modules that this process has written, wherever they are.
generated: set[str] = set()


def watch(folders: list[str]) -> None:
    """Sees what goes through Python's own functions, and not what native code writes."""
    spellings = (os.path.abspath, os.path.realpath)
    prefixes = {spell(folder) + os.sep: folder for folder in folders for spell in spellings}
    told: set[str] = set()

    def note(target: Any, replaces: bool) -> None:
        path = os.path.abspath(os.fsdecode(target))
        if path.endswith(".py") and len(generated) < MAX_PATHS:
            generated.add(path)
        if path in told or len(told) >= MAX_PATHS or text(path) != path:
            return
        for prefix, folder in prefixes.items():
            if path.startswith(prefix) and (replaces or not os.path.lexists(path)):
                told.add(path)
                side.tell_if_ours({"created": os.path.join(folder, path[len(prefix) :])})

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        # An exception here would fail the model's own call.
        if event == "open":
            with contextlib.suppress(TypeError, ValueError, OSError):
                if arguments[2] & os.O_CREAT:
                    note(arguments[0], bool(arguments[2] & os.O_TRUNC))
        elif event == "os.rename":
            with contextlib.suppress(TypeError, ValueError, OSError):
                note(arguments[1], True)

    sys.addaudithook(audit)
