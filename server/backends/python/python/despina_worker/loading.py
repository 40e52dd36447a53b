"""Imports a model's script as Triton does, or checks the script without running it.

A script is a file's path, or the name of a built-in backend's module. Only a built-in backend comes
with a `package`, which is the Python package that it needs.
"""

from __future__ import annotations

import ast
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

from . import imports
from .errors import TritonModelException

# This is what `pb_utils.get_model_dir` returns. The `load` command sets it.
version_folder = ""


def import_model_class(script: str, package: str, import_folders: list[list[str]]) -> Any:
    """Imports the script, and returns its `TritonPythonModel`."""
    if package:
        require_package(package)
        return importlib.import_module(script).TritonPythonModel
    file = Path(script)
    model_folder = os.path.dirname(version_folder)
    imports.install_snapshot_hook(import_folders)
    sys.path.append(str(file.parent))
    if file.is_relative_to(model_folder):
        # A model, unlike a backend, is imported in its version's package, so relative imports work.
        sys.path.append(str(file.parent.parent))
        module = importlib.import_module(f"{file.parent.name}.{file.stem}")
    else:
        module = importlib.import_module(file.stem)
    model_class = getattr(module, "TritonPythonModel", None)
    if not hasattr(model_class, "execute"):
        raise TritonModelException(
            f"{script} needs a class TritonPythonModel with a method execute"
        )
    return model_class


def check_script(script: str, package: str) -> bool:
    """Checks the script's syntax, and returns whether the script may complete its config."""
    if package:
        require_package(package)
        return True
    source = Path(script).read_bytes()
    ast.parse(source, script)
    return b"auto_complete_config" in source


def require_package(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise TritonModelException(
            f"this backend needs the package '{package}'; run `{sys.executable} -m pip install "
            f"{package}`, or name another interpreter with --python"
        )
