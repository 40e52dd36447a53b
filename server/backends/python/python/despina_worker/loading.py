"""Imports a model as Triton does."""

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

# The version folder.
model_dir = ""


def load(script: str, package: str, folders: list[list[str]]) -> Any:
    """`script` is a file's path, or a module of our own that needs `package`."""
    if package:
        require(package)
        return importlib.import_module(script).TritonPythonModel
    file, root = Path(script), os.path.dirname(model_dir)
    imports.install(folders)
    # A model, unlike a backend, is in its version's package, so relative imports work.
    is_model = file.is_relative_to(root)
    sys.path += map(str, [file.parent, file.parent.parent][: 1 + is_model])
    module = importlib.import_module(f"{file.parent.name}.{file.stem}" if is_model else file.stem)
    if not hasattr(getattr(module, "TritonPythonModel", None), "execute"):
        raise TritonModelException(
            f"{script} needs a class TritonPythonModel with a method execute"
        )
    return module.TritonPythonModel


def check(script: str, package: str) -> bool:
    """Runs none of it. Gives whether it may complete its config."""
    if package:
        require(package)
        return True
    source = Path(script).read_bytes()
    ast.parse(source, script)
    return b"auto_complete_config" in source


def require(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise TritonModelException(
            f"this backend needs the package '{package}'; run `{sys.executable} -m pip install "
            f"{package}`, or name another interpreter with --python"
        )
