"""Tells the server which files the model itself adds to its folder.

A file that another program adds must be hidden from a restarted worker. The model's own files need
not be hidden.
"""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

from . import messages
from .errors import to_text

MAX_PATHS = 10_000

# These are the absolute paths of the modules that this process has written, in any folder.
generated_modules: set[str] = set()


def watch(folders: list[str]) -> None:
    """Installs an audit hook, which sees writes by Python's functions but not by native code."""
    # The model may reach a folder with or without its links resolved.
    folders_by_prefix = {
        resolve(folder) + os.sep: folder
        for folder in folders
        for resolve in (os.path.abspath, os.path.realpath)
    }
    reported_paths: set[str] = set()

    def record_write(target: Any, replaces_content: bool) -> None:
        path = os.path.abspath(os.fsdecode(target))
        if path.endswith(".py") and len(generated_modules) < MAX_PATHS:
            generated_modules.add(path)
        fits_in_json = to_text(path) == path
        if path in reported_paths or len(reported_paths) >= MAX_PATHS or not fits_in_json:
            return
        for prefix, folder in folders_by_prefix.items():
            if path.startswith(prefix) and (replaces_content or not os.path.lexists(path)):
                reported_paths.add(path)
                messages.send_if_connected({"created": os.path.join(folder, path[len(prefix) :])})

    def audit_hook(event: str, arguments: tuple[Any, ...]) -> None:
        # Exceptions are suppressed, since they would fail the model's own call.
        if event == "open":
            with contextlib.suppress(TypeError, ValueError, OSError):
                path, _mode, flags = arguments
                if flags & os.O_CREAT:
                    record_write(path, replaces_content=bool(flags & os.O_TRUNC))
        elif event == "os.rename":
            with contextlib.suppress(TypeError, ValueError, OSError):
                destination = arguments[1]
                record_write(destination, replaces_content=True)

    sys.addaudithook(audit_hook)
